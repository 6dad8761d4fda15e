"""The Python API, which the command line calls. Lazy imports keep its start-up time short.

`repo` is any directory in the checkout. `race` is an id or a unique prefix of one, by default the
latest race. `sandbox` is a provider's name, by default the race's. `config` is a trusted file that
replaces the repository's speculate.toml.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, Unpack

from git_speculate.config.options import Budget
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
lazy from git_speculate.agents.registry import BUILT_IN_AGENTS
lazy from git_speculate.engine.lifecycle import Lifecycle
lazy from git_speculate.execution.events import Events, OnEvent
lazy from git_speculate.execution.plan import Plan, Settings
lazy from git_speculate.operations.batch import BatchResult, BatchRunner, TaskEvent
lazy from git_speculate.operations.candidate_workspace import ensure_worktree, run_on_candidate
lazy from git_speculate.operations.check import check_mergeability, validate_merged_tree
lazy from git_speculate.operations.clean import CleanResult, RaceCleaner
lazy from git_speculate.operations.diff import Comparison, build_comparison
lazy from git_speculate.operations.doctor import Finding, run_diagnostics
lazy from git_speculate.operations.init import InitResult, write_initial_config
lazy from git_speculate.operations.inspect import (
    RaceSummary,
    list_race_summaries,
    load_race_result,
    stream_log,
    stream_race_events,
)
lazy from git_speculate.operations.plan_builder import (
    build_plan_from_arguments,
    build_plan_from_stored_race,
    load_restricted_options,
)
lazy from git_speculate.operations.race_control import recover_race, request_race_abort, resume_race
lazy from git_speculate.operations.report import render_race_report, write_race_report
lazy from git_speculate.operations.select import Validated, pick_branch_tip, validate_branch_tip
lazy from git_speculate.operations.start import execute_dry_run, start_follow_up, start_race
lazy from git_speculate.operations.stats import Stats, compute_race_stats
lazy from git_speculate.race.events import Event
lazy from git_speculate.race.result import BaselineCheck, Integration, SpeculationResult
lazy from git_speculate.repo.hooks import (
    HookStatus,
    get_guard_hook_status,
    install_guard_hooks,
    uninstall_guard_hooks,
)
lazy from git_speculate.repo.store.races import find_race
lazy from git_speculate.repo.trust import approve_project_files

StrPath = str | os.PathLike[str]


def speculate(
    brief: str | None = None,
    *,
    repo: StrPath = ".",
    id: str | None = None,
    resume: Literal["retry-incomplete"] | None = None,
    config: StrPath | None = None,
    on_event: OnEvent | None = None,
    signal: threading.Event | None = None,
    **settings: Unpack[Settings],
) -> SpeculationResult:
    """Race candidates on `brief` from the HEAD of `repo`, with `settings` overriding `config`.

    `id` names the race, and `resume` replays it if it exists. Setting `signal`, or Ctrl-C, aborts
    it. `on_event` is called on its own thread, and the race never waits for it.
    """
    if resume not in (None, "retry-incomplete") or (resume and not id):
        message = 'resume can only be "retry-incomplete", together with the id of the race'
        raise SpeculateError("usage", message)
    repository = Repository(repo)
    with Events(on_event) as events:
        plan = _build_plan(repository, {"brief": brief, **settings}, config, events)
        return start_race(Lifecycle(repository, plan, events, signal), id, retry=bool(resume))


def dry_run(
    brief: str | None = None,
    *,
    repo: StrPath = ".",
    config: StrPath | None = None,
    on_event: OnEvent | None = None,
    **settings: Unpack[Settings],
) -> BaselineCheck:
    """Run only the setup and the validation in `repo`. No agent starts and no race is saved.

    `brief`, `config`, `on_event` and `settings` are as for `speculate`.
    """
    repository = Repository(repo)
    with Events(on_event) as events:
        plan = _build_plan(repository, {"brief": brief, **settings}, config, events)
        return execute_dry_run(repository, plan, events)


def continue_candidate(
    key: str,
    brief: str,
    *,
    repo: StrPath = ".",
    config: StrPath | None = None,
    on_event: OnEvent | None = None,
    signal: threading.Event | None = None,
    **settings: Unpack[Settings],
) -> SpeculationResult:
    """Race candidate `key` alone on `brief`, starting from its work and its conversation.

    `settings` override those of its race, which their key `race` names. `repo`, `config`,
    `on_event` and `signal` are as for `speculate`.
    """
    config_file = _convert_path(config)
    with Events(on_event) as events:
        return start_follow_up(Repository(repo), key, brief, settings, config_file, events, signal)


def run_batch(
    file: StrPath,
    *,
    repo: StrPath = ".",
    wait: bool = False,
    config: StrPath | None = None,
    on_event: Callable[[TaskEvent], None] | None = None,
    signal: threading.Event | None = None,
    **settings: Unpack[Settings],
) -> BatchResult:
    """Race each task in `file`, or resume those that an earlier call left unfinished.

    With `wait`, sleep until usage limits reset. `on_event` is called from several threads. `repo`,
    `config`, `signal` and `settings` are as for `speculate`.
    """
    batch = BatchRunner(Repository(repo), Path(file), settings, _convert_path(config), on_event)
    return batch.run(signal, wait=wait)


def run_in_candidate(
    key: str,
    command: Sequence[str] = (),
    race: str | None = None,
    *,
    repo: StrPath = ".",
    sandbox: str | None = None,
    config: StrPath | None = None,
    on_event: OnEvent | None = None,
) -> int:
    """Run `command`, or a shell, in a `sandbox` on the commit of `key` in `race`.

    It uses this process's standard streams, and its exit status is returned. `repo`, `config` and
    `on_event` are as for `speculate`.
    """
    repository = Repository(repo)
    stored_race = find_race(repository, race)
    plan = Plan(load_restricted_options(repository, stored_race, sandbox, _convert_path(config)))
    with Events(on_event) as events:
        return run_on_candidate(repository, stored_race.race, key, command, plan, events)


def resume_speculation(
    race: str | None = None,
    *,
    repo: StrPath = ".",
    budget: Budget | None = None,
    wait: bool = False,
    sandbox: str | None = None,
    config: StrPath | None = None,
    on_event: OnEvent | None = None,
    signal: threading.Event | None = None,
) -> SpeculationResult:
    """Replay in a `sandbox` the attempts of `race` that were interrupted or stopped by a limit.

    `budget` sets new totals. With `wait`, first sleep until the earliest usage limit resets.
    `repo`, `config`, `on_event` and `signal` are as for `speculate`.
    """
    repository = Repository(repo)
    stored_race = find_race(repository, race)
    plan = build_plan_from_stored_race(repository, stored_race, sandbox, _convert_path(config))
    with Events(on_event) as events:
        lifecycle = Lifecycle(repository, plan, events, signal)
        return resume_race(lifecycle, stored_race, budget or Budget(), wait=wait)


def recover_speculation(
    race: str | None = None,
    *,
    repo: StrPath = ".",
    coordinator_stopped: bool = False,
    revision: str | None = None,
) -> SpeculationResult:
    """Release `race` in `repo` from its dead coordinator. No work is deleted.

    If another clone owns it, pass `coordinator_stopped` and the race's current `revision`.
    """
    race_id = recover_race(Repository(repo), race, coordinator_stopped, revision)
    return show_speculation(race_id, repo=repo)


def abort_speculation(
    race: str | None = None, *, repo: StrPath = ".", candidate: str | None = None
) -> SpeculationResult:
    """Stop `race` in `repo`, by default the latest running one, or only its `candidate`.

    Another process or thread is running it. Return once it has stopped.
    """
    return show_speculation(request_race_abort(Repository(repo), race, candidate), repo=repo)


def check_integration(
    race: str | None = None,
    *,
    repo: StrPath = ".",
    branch: str | None = None,
    commit: str | None = None,
    validate: bool = False,
    sandbox: str | None = None,
    config: StrPath | None = None,
    on_event: OnEvent | None = None,
) -> Integration:
    """Check whether the winner of `race`, or `branch` at `commit`, merges into the HEAD of `repo`.

    With `validate`, the merged tree must also pass the race's validation in a `sandbox`. `config`
    and `on_event` are as for `speculate`.
    """
    repository = Repository(repo)
    integration, stored_race = check_mergeability(repository, race, branch, commit)
    if not validate:
        return integration
    if stored_race is None:
        message = f"{branch} belongs to no race, so there is no validation to run"
        raise SpeculateError("usage", message)
    plan = build_plan_from_stored_race(repository, stored_race, sandbox, _convert_path(config))
    with Events(on_event) as events:
        return validate_merged_tree(repository, integration, stored_race.race, plan, events)


def validate_candidate(
    key: str,
    race: str | None = None,
    *,
    repo: StrPath = ".",
    validate: str | None = None,
    sandbox: str | None = None,
    config: StrPath | None = None,
    on_event: OnEvent | None = None,
) -> Validated:
    """Validate the branch tip of `key` in `race`. If it passes, the guard lets it be merged.

    The command `validate` replaces the race's validation, and runs in a `sandbox`. `repo`, `config`
    and `on_event` are as for `speculate`.
    """
    repository, config_file = Repository(repo), _convert_path(config)
    with Events(on_event) as events:
        return validate_branch_tip(repository, race, key, validate, sandbox, config_file, events)


def pick_candidate(
    key: str, race: str | None = None, *, repo: StrPath = ".", force: bool = False
) -> SpeculationResult:
    """Make `key` the winner of `race` in `repo`. A commit that never passed requires `force`."""
    return show_speculation(pick_branch_tip(Repository(repo), race, key, force=force), repo=repo)


def show_speculation(race: str | None = None, *, repo: StrPath = ".") -> SpeculationResult:
    """Return the result of `race`, with its winner checked against the current state of `repo`."""
    return load_race_result(Repository(repo), race)


def watch_speculation(race: str | None = None, *, repo: StrPath = ".") -> Iterator[Event]:
    """Yield the events of `race` in `repo`, ending with its result."""
    return stream_race_events(Repository(repo), race)


def list_speculations(
    *, repo: StrPath = ".", on_error: Callable[[SpeculateError], None] | None = None
) -> list[RaceSummary]:
    """Return the races in `repo`, newest first. Call `on_error` for each unreadable one."""
    return list_race_summaries(Repository(repo), on_error)


def speculation_stats(*, repo: StrPath = ".") -> Stats:
    """Return each agent's statistics over the finished races in `repo`."""
    return compute_race_stats(Repository(repo))


def read_log(
    key: str, race: str | None = None, *, repo: StrPath = ".", follow: bool = False
) -> Iterator[str]:
    """Yield the log of `key` in `race` of `repo`, in blocks of whole, printable lines.

    With `follow`, continue until the candidate ends.
    """
    return stream_log(Repository(repo), race, key, follow=follow)


def compare_candidates(*keys: str, race: str | None = None, repo: StrPath = ".") -> Comparison:
    """Compare two `keys` of `race` in `repo`, or one (by default the winner) with the baseline."""
    return build_comparison(Path(repo), race, keys)


def render_report(race: str | None = None, *, repo: StrPath = ".", format: str = "html") -> str:
    """Return the report of `race` in `repo`. `format` is "html" or "markdown"."""
    return render_race_report(Repository(repo), race, format)


def write_report(
    race: str | None = None,
    *,
    repo: StrPath = ".",
    format: str = "html",
    path: StrPath | None = None,
) -> Path:
    """Write the report of `race` in `repo`, in `format`, to `path` or else beside its logs."""
    return write_race_report(Repository(repo), race, format, _convert_path(path))


def open_worktree(key: str, race: str | None = None, *, repo: StrPath = ".") -> Path:
    """Return the worktree of `key` in `race` of `repo`, after populating or recreating it."""
    return ensure_worktree(Repository(repo), race, key)


def clean_speculations(
    race: str | None = None,
    *,
    repo: StrPath = ".",
    everything: bool = False,
    older_than: float | None = None,
    branches: bool = False,
    forget: bool = False,
    force: bool = False,
    dry_run: bool = False,
) -> CleanResult:
    """Remove the worktrees and logs of `race`, or else of the latest race and `repo`'s caches.

    `everything` selects all races, and `older_than` those at least that many seconds old.
    `branches` also deletes their branches, and `forget` their records. `force` deletes unsaved or
    unmerged work. `dry_run` only reports.
    """
    cleaner = RaceCleaner(Repository(repo), dry_run, branches, force, forget)
    return cleaner.clean_races(race, all_races=everything, min_age_seconds=older_than)


def init_project(
    *, repo: StrPath = ".", containerfile: bool | None = None, force: bool = False
) -> InitResult:
    """Write a speculate.toml in `repo`. Replacing an existing file requires `force`.

    `containerfile` adds a Containerfile, which is the default except on Linux.
    """
    return write_initial_config(Repository(repo), containerfile=containerfile, force=force)


def diagnose(
    *,
    repo: StrPath = ".",
    config: StrPath | None = None,
    progress: Callable[[str], None] = lambda _: None,
    **settings: Unpack[Settings],
) -> Iterator[Finding]:
    """Check that a race with `config` and `settings` can run in `repo`, without using tokens.

    `progress` is called with a message for each slow step.
    """
    return run_diagnostics(Path(repo), settings, _convert_path(config), progress)


def trust_checkout(*, repo: StrPath = ".") -> list[str]:
    """Approve the current .worktreeinclude and speculate.toml of `repo`; return those it has."""
    return approve_project_files(Repository(repo))


def install_hook(*, repo: StrPath = ".") -> HookStatus:
    """Install the merge guard in `repo`, beside any existing hooks."""
    install_guard_hooks(Repository(repo))
    return hook_status(repo=repo)


def uninstall_hook(*, repo: StrPath = ".") -> HookStatus:
    """Remove the merge guard from `repo`, leaving other hooks unchanged."""
    uninstall_guard_hooks(Repository(repo))
    return hook_status(repo=repo)


def hook_status(*, repo: StrPath = ".") -> HookStatus:
    """Return whether the merge guard is installed in `repo`."""
    return get_guard_hook_status(Repository(repo))


def built_in_agents() -> list[str]:
    """Return the names of the agents that need no definition."""
    return list(BUILT_IN_AGENTS)


def _convert_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def _build_plan(
    repo: Repository, arguments: Mapping[str, object], config: StrPath | None, events: Events
) -> Plan:
    config_file = _convert_path(config)
    return build_plan_from_arguments(repo.root, arguments, config_file, events.emit_message)
