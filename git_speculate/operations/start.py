"""`start` and `continue`: choosing a race's origin, and starting or rerunning the race."""

import re
import threading
from collections.abc import Callable, Mapping, Set
from copy import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from git_speculate.agents.registry import BUILT_IN_AGENTS
from git_speculate.config.options import Budget, Options
from git_speculate.config.validation import check_identifier, check_race_options
from git_speculate.engine.lifecycle import Lifecycle, Origin
from git_speculate.engine.salvage import salvage_race
from git_speculate.execution.conversations import get_conversation_directory
from git_speculate.execution.events import Events
from git_speculate.execution.plan import Plan
from git_speculate.execution.setup import open_trial
from git_speculate.operations.config_loading import convert_to_options
from git_speculate.operations.plan_builder import build_plan_from_stored_race, normalize_tables
from git_speculate.operations.race_control import (
    emit_saved_result,
    require_unowned_race,
    resume_race,
)
from git_speculate.race.prompts import build_follow_up_brief
from git_speculate.race.result import BaselineCheck, SpeculationResult
from git_speculate.race.result_builder import get_race_status
from git_speculate.race.state import Attempt, Race
from git_speculate.race.test_files import can_contain_test_sections, replace_test_sections
from git_speculate.race.transitions.races import build_ancestry
from git_speculate.repo.objects import ObjectStore, read_blobs
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.races import (
    StoredRace,
    find_attempt,
    find_race,
    format_attempt_ref,
    load_race,
    load_race_options,
)
from git_speculate.repo.trust import (
    PROJECT_CONFIG_FILE,
    WORKTREE_INCLUDE_FILE,
    is_include_file_trusted,
)
from git_speculate.repo.uncommitted_changes import (
    create_snapshot_commit,
    list_uncommitted_paths,
    read_checkout_status,
)
from git_speculate.util.errors import SpeculateError
from git_speculate.util.tables import merge_tables
from git_speculate.util.text import format_list
from git_speculate.verdict.baseline import check_baseline
from git_speculate.verdict.selection import SuiteEditor

# A named race may be rerun with other values of these, which do not affect its task or verdicts.
_MUTABLE_OPTIONS = frozenset(
    ("concurrency", "timeout", "idle_timeout", "cleanup_timeout", "cache_limit", "prices")
)
# If the validation could not run, the user is told to correct one of these.
_CORRECTABLE_OPTIONS = frozenset(("validate", "setup", "setup_inputs", "services", "sandbox.image"))
_OPTION_LABELS = frozendict(
    from_="from",
    validate="validation (validate)",
    candidates="set of candidates (agents, commands or briefs)",
)
# Files that test runners and editors create, and that the project may not ignore.
_TEMPORARY_FILE_PATTERN = re.compile(
    r"(^|/)(__pycache__/|\.DS_Store$|\.#)|(\.(pyc|sw[a-p]|orig|rej|log)|~)$"
)


def start_race(lifecycle: Lifecycle, race_id: str | None, *, retry: bool) -> SpeculationResult:
    """Start a race. If `race_id` exists, return its result, or with `retry`, resume it."""
    repo, options = lifecycle.repo, lifecycle.plan.options
    check_race_options(options)
    stored_race = None
    if race_id is not None:
        check_identifier("race id", race_id)
        stored_race = load_race(repo, race_id)
    if stored_race is None or has_failed_setup(stored_race.race):
        get_origin = partial(resolve_origin, repo, options, lifecycle.events.emit_message)
        result = lifecycle.start_race(race_id, get_origin, stored_race)
    else:
        result = _rerun_race(reconcile_options(lifecycle, stored_race), stored_race, retry)
    for candidate in result.candidates:  # the state stores typed answers as plain JSON
        answer_type = lifecycle.plan.answers.get(candidate.key)
        if answer_type and candidate.result and candidate.result.value is not None:
            candidate.result.value = msgspec.convert(candidate.result.value, answer_type)
    return result


def start_follow_up(
    repo: Repository,
    key: str,
    brief: str,
    arguments: Mapping[str, Any],
    config_file: Path | None,
    events: Events,
    signal: threading.Event | None,
) -> SpeculationResult:
    """Race `key` alone on `brief`. `arguments` override the settings of `arguments["race"]`."""
    overrides = merge_tables(normalize_tables(msgspec.to_builtins(arguments)))
    parent = find_race(repo, overrides.pop("race", None))
    provider = overrides.get("sandbox", {}).get("provider")
    options = build_plan_from_stored_race(repo, parent, provider, config_file).options
    attempt = find_attempt(parent.race, key)
    candidate = replace(options.get_candidate(attempt.key), brief="")
    conversation = get_conversation_directory(LocalRace(repo, parent.race.id), attempt.name)
    if (candidate.agent or "").partition(":")[0] in BUILT_IN_AGENTS and not conversation.exists():
        brief = build_follow_up_brief(options.get_brief(attempt.key), brief)
    options = replace(options, brief=brief, candidates=[candidate], variant=[], judge=None)
    options = replace(options, from_=key, race=parent.race.id, dirty=None, version=None)
    settings = msgspec.to_builtins(replace(options, budget=parent.race.budget))
    plan = Plan(convert_to_options(merge_tables(settings, overrides)))
    lifecycle = Lifecycle(repo, plan, events, signal, conversation=conversation)
    return start_race(lifecycle, None, retry=False)


def execute_dry_run(repo: Repository, plan: Plan, events: Events) -> BaselineCheck:
    if plan.validate or not plan.options.validate.strip():
        raise SpeculateError("usage", "a dry run needs a validation command; add --validate CMD")
    origin = resolve_origin(repo, plan.options, events.emit_message)
    store = ObjectStore(repo)
    with open_trial(store, plan, events, "dry-run", origin.commit, not origin.parent) as context:
        return check_baseline(context)


def has_failed_setup(race: Race) -> bool:
    """Return whether `race` failed before its first attempt, so a new race may reuse its id."""
    return race.stop == "error" and not race.attempts and not race.owner


def reconcile_options(
    lifecycle: Lifecycle, stored_race: StoredRace, mutable_names: Set[str] = frozenset()
) -> Lifecycle:
    """Return `lifecycle` with the defaults of `stored_race`, or raise if their options differ.

    The options in `mutable_names` and `_MUTABLE_OPTIONS` may differ.
    """
    race = stored_race.race
    saved = load_race_options(lifecycle.repo, stored_race)
    options = lifecycle.plan.options.inherit_defaults(saved)
    ignored_names = _MUTABLE_OPTIONS.union(mutable_names)
    if race.error_code == "cannot-run":
        ignored_names |= _CORRECTABLE_OPTIONS
    if options.budget == race.budget:  # the budget that `resume` last set
        ignored_names |= {"budget"}
    names = [name for name in Options.__struct_fields__ if name not in ("budget", "sandbox")]
    labels = [
        _OPTION_LABELS.get(name, name.replace(".", " "))
        for name in (*names, "budget", "sandbox.provider", "sandbox.image")
        if name not in ignored_names and attrgetter(name)(saved) != attrgetter(name)(options)
    ]
    if labels:
        message = f"race {race.id} exists with a different {', '.join(labels)}"
        raise SpeculateError("mismatch", f"{message}; give the same options, or another id")
    return replace(lifecycle, plan=replace(lifecycle.plan, options=options))


def resolve_origin(
    repo: Repository, options: Options, emit_message: Callable[[str], None]
) -> Origin:
    """Return a new race's origin: HEAD, the user's uncommitted changes, or a candidate's work."""
    head = repo.get_head_commit()
    status = read_checkout_status(repo)
    if (repo.root / WORKTREE_INCLUDE_FILE).is_file() and not is_include_file_trusted(repo):
        emit_message(
            f"{WORKTREE_INCLUDE_FILE} is tracked, so it gives no file to a sandbox until you have "
            "read it and run `git speculate trust`"
        )
    if options.from_:
        parent, attempt = _find_finalized_attempt(repo, options.race, options.from_)
        commit = _find_latest_work_commit(repo, parent.race, attempt)
        emit_message(f"continuing from the work of {options.from_} in race {parent.race.id}")
        ancestry = build_ancestry(parent.race, load_race_options(repo, parent), attempt)
        return Origin(commit, status.snapshot, ancestry)
    paths = list_uncommitted_paths(status)
    if options.dirty:
        if paths:
            emit_message(f"racing with your uncommitted changes to {format_list(paths)}")
        return Origin(create_snapshot_commit(repo, status), status.snapshot)
    if options.dirty is None and (tests := _find_uncommitted_tests(repo, options, head, paths)):
        message = f"your uncommitted changes to {format_list(tests)} would not be in the race"
        hint = "pass --dirty to race with them, or --no-dirty to race from HEAD without them"
        raise SpeculateError("usage", f"{message}; {hint}")
    if paths:
        message = "your uncommitted changes are not in the race"
        emit_message(f"{message}; it starts without {format_list(paths)}")
    return Origin(head, status.snapshot)


def _rerun_race(lifecycle: Lifecycle, stored_race: StoredRace, retry: bool) -> SpeculationResult:
    race = stored_race.race
    status = get_race_status(race, is_running=False)
    if retry or status == "quota" or race.error_code == "cannot-run":
        return resume_race(lifecycle, stored_race, Budget(), wait=False)
    if race.finished:
        return emit_saved_result(lifecycle, race)
    require_unowned_race(lifecycle.repo, race)
    hint = f"continue it with `git speculate resume {race.id}`"
    raise SpeculateError("owned", f"race {race.id} was interrupted; {hint}")


def _find_uncommitted_tests(
    repo: Repository, options: Options, head: str, changed_paths: list[str]
) -> list[str]:
    """Return the `changed_paths` that are tests or test settings, or have changed inline tests."""
    classify_path = SuiteEditor(repo, head, options).path_kinds.classify_path
    paths = [path for path in changed_paths if not _TEMPORARY_FILE_PATTERN.search(path)]
    paths = [path for path in paths if path != PROJECT_CONFIG_FILE]
    tests = [path for path in paths if classify_path(path) in ("test", "settings")]
    sources = [path for path in paths if can_contain_test_sections(path) and "\n" not in path]
    blobs = read_blobs(repo, [f"HEAD:{path}" for path in sources])
    for path, old_content in zip(sources, blobs, strict=True):
        if path not in tests:
            file = repo.root / path
            content = file.read_bytes() if file.is_file() else b""
            if replace_test_sections(file.name, content, old_content) != content:
                tests.append(path)
    return tests


def _find_finalized_attempt(
    repo: Repository, race_name: str | None, key: str
) -> tuple[StoredRace, Attempt]:
    """Return the race and the attempt of `key`, salvaging its work first if it was interrupted."""
    stored_race = find_race(repo, race_name)
    if not find_attempt(stored_race.race, key).is_finalized:
        require_unowned_race(repo, stored_race.race)
        with LocalRace(repo, stored_race.race.id) as local_race:
            stored_race = salvage_race(ObjectStore(repo), local_race, stored_race)
    return stored_race, find_attempt(stored_race.race, key)


def _find_latest_work_commit(repo: Repository, race: Race, attempt: Attempt) -> str:
    """Return the branch tip of `attempt`, or its uncommitted work if that is the tip's child."""
    commit = repo.resolve_commit(f"refs/heads/{attempt.branch}") or attempt.commit or race.baseline
    if attempt.uncommitted and repo.resolve_commit(f"{attempt.uncommitted.commit}^") == commit:
        commit = attempt.uncommitted.commit
    # Sharing a race publishes its baseline, which is never scanned for secrets.
    local_refs = repo.list_refs(format_attempt_ref(race.id, attempt, "", is_local=True))
    private_oids = [oid for ref, oid in local_refs.items() if not ref.endswith("/validated")]
    if any(repo.is_ancestor(oid, commit) for oid in private_oids if oid != race.baseline):
        raise SpeculateError(
            "usage",
            f"the work of {attempt.key} may hold a credential or a lent file; copy what you need "
            f"from `git speculate open {attempt.key} --race {race.id}` to a branch of your own, "
            "and race there",
        )
    return commit
