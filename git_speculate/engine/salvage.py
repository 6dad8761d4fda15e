"""Saves an attempt's work when it ends, or after a crash. The caller holds the race's lock."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from git_speculate.config.options import Options
from git_speculate.execution.context import RaceContext
from git_speculate.execution.events import Events
from git_speculate.execution.journal import Journal
from git_speculate.execution.plan import Plan
from git_speculate.race.result import Commit, Uncommitted
from git_speculate.race.state import Race
from git_speculate.race.transitions.attempts import (
    close_attempt,
    record_committed_work,
    record_uncommitted_work,
)
from git_speculate.race.transitions.races import close_orphaned_attempt, mark_race_interrupted
from git_speculate.repo.changes import describe_commit_range
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.secret_detection import AttemptRefWriter, AttemptSecrets
from git_speculate.repo.store.branches import advance_attempt_branch, rename_first_attempt_branch
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.migrations import may_have_leaked_secrets, repair_non_commit_branches
from git_speculate.repo.store.races import (
    StoredRace,
    list_race_ref_prefixes,
    load_race_options,
    read_options_file,
)
from git_speculate.repo.worktree import Worktree
from git_speculate.repo.worktree_snapshot import PreexistingFiles
from git_speculate.sandboxes.protocol import RecoverableProvider
from git_speculate.util.cancellation import run_with_timeout
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.redaction import redact_diagnostic
from git_speculate.util.text import strip_control_characters, truncate_line
from git_speculate.workspaces.work_extraction import (
    WorkExtractor,
    remove_attempt_scratch_directory,
    remove_temporary_workspaces,
)

_MAX_UNSAVED_PATH_COUNT = 50

type Redactor = Callable[[str], str]

logger = get_logger(__name__)


def record_commit(journal: Journal, name: str, commit: str, redact: Redactor) -> None:
    work = describe_commit_range(journal.objects.repo, journal.race.baseline, commit)
    work.changes.tests = [redact(path) for path in work.changes.tests]
    work = work._replace(commits=tuple(Commit(c.oid, redact(c.subject)) for c in work.commits))
    journal.apply_transition(f"{name}: commit", record_committed_work, name, work)


def record_uncommitted_files(
    journal: Journal,
    name: str,
    uncommitted: Uncommitted | None,
    unsaved_paths: Sequence[str],
    redact: Redactor,
) -> None:
    paths = [redact(truncate_line(path)) for path in unsaved_paths[:_MAX_UNSAVED_PATH_COUNT]]
    journal.apply_transition(None, record_uncommitted_work, name, uncommitted, paths)


def finalize_attempt(context: RaceContext, should_retain: Callable[[str], bool]) -> None:
    """Close an attempt that has its verdict. Keep its worktree if `should_retain(commit)`."""
    journal, local, attempt = context.journal, context.local, context.attempt
    if attempt.cleanup == "pending":
        # Its sandbox can still write, so its files are imported by `resume`.
        advance_attempt_branch(context.objects, context.race, attempt, context.attempt_commit)
        context.update_attempt("close", close_attempt, time.time(), True, None)
        journal.save_state()
        return
    lent_paths = PreexistingFiles.load_record(local.scratch_directory / attempt.name).lent
    secrets = AttemptSecrets(context.secrets.values, lent_paths)
    writer = AttemptRefWriter(context.objects, context.race, attempt, secrets)
    redact = context.secrets.redact_secrets
    is_retained, error_message = _extract_work(journal, local, writer, redact, should_retain)
    context.update_attempt("close", close_attempt, time.time(), is_retained, error_message)
    journal.save_state()
    remove_attempt_scratch_directory(local, context.attempt)


def remove_sandboxes(local: LocalRace, race: Race, plan: Plan) -> None:
    # A fetched race can name any container, so only names that this clone generated count.
    names = [name for name in race.sandboxes if local.is_own_sandbox(name)]
    if not names or not isinstance(provider := plan.create_provider(), RecoverableProvider):
        return
    timeout = plan.options.parsed.cleanup_timeout.seconds
    for name in names:
        if cause := run_with_timeout(partial(provider.remove, name), timeout):
            message = f"cannot remove the sandbox {name}: {cause}; remove it, then try again"
            raise SpeculateError("sandbox", message)


def close_crashed_attempts(local: LocalRace, journal: Journal) -> None:
    """Import the commits and worktrees of a crashed race, whose sandboxes have been removed."""
    repo = journal.objects.repo
    race = journal.record_transition("Interrupt", mark_race_interrupted)
    options = load_race_options(repo, StoredRace(race, str(journal.revision)))
    repair_non_commit_branches(journal.objects, race)
    for attempt in race.attempts:
        worktree = Worktree(repo, local, attempt)
        if attempt.is_finalized or not worktree.exists:  # finalizing registers the others
            worktree.repair_registration(race.baseline)
    for key in {attempt.key for attempt in race.attempts if attempt.number > 1}:
        rename_first_attempt_branch(journal.objects, race, key)
    for attempt in race.attempts:
        if not attempt.is_finalized:
            _finalize_crashed_attempt(journal, local, attempt.name, options)
    remove_temporary_workspaces(local, race)


def salvage_race(objects: ObjectStore, local: LocalRace, stored: StoredRace) -> StoredRace:
    """Make the files of a recovered race available without resuming it. It stays resumable."""
    if not stored.race.needs_cleanup:
        return stored
    remove_sandboxes(local, stored.race, Plan(load_race_options(objects.repo, stored)))
    journal = open_journal(objects, stored)
    close_crashed_attempts(local, journal)
    return StoredRace(journal.race, str(journal.revision))


def open_journal(objects: ObjectStore, stored: StoredRace) -> Journal:
    """Return a journal for changing a race that is not running."""
    # We hold the race's lock, so any process that left a lock on its refs is dead.
    objects.remove_stale_ref_locks(*list_race_ref_prefixes(stored.race.id))
    options = read_options_file(objects.repo, stored)
    return Journal(objects, stored.race, stored.revision, options, Events())


def _finalize_crashed_attempt(
    journal: Journal, local: LocalRace, name: str, options: Options
) -> None:
    """Close attempt `name` after a crash, and keep its worktree.

    Only the dead coordinator knew its credentials, which may have changed since. If it had any,
    its commits stay out of the shared refs and its text stays out of the state.
    """
    attempt = journal.race.get_attempt(name)
    had_secrets = _may_have_had_secrets(journal, local, name, options)
    redact: Redactor = (lambda _: "[withheld]") if had_secrets else (lambda text: text)
    secrets = AttemptSecrets(None if had_secrets else [])
    writer = AttemptRefWriter(journal.objects, journal.race, attempt, secrets)
    ended_at = local.get_last_output_time(attempt)
    is_retained, error_message = _extract_work(journal, local, writer, redact, lambda _: True)
    race = journal.record_transition(
        f"{name}: salvage", close_orphaned_attempt, name, ended_at, is_retained, error_message
    )
    remove_attempt_scratch_directory(local, race.get_attempt(name))


def _may_have_had_secrets(journal: Journal, local: LocalRace, name: str, options: Options) -> bool:
    race = journal.race
    agent = race.agents[race.get_attempt(name).key]
    lent_paths = PreexistingFiles.load_record(local.scratch_directory / name).lent
    if options.sandbox.env or race.needs_python or lent_paths:
        return True
    # The gateway keeps every credential on the host, except a user-defined agent's `env`.
    definition = options.agents.get(agent.partition(":")[0]) if agent else None
    has_own_env = bool(definition and definition.env)
    return has_own_env or may_have_leaked_secrets(journal.objects.repo, race, agent)


def _extract_work(
    journal: Journal,
    local: LocalRace,
    writer: AttemptRefWriter,
    redact: Redactor,
    should_retain: Callable[[str], bool],
) -> tuple[bool, str | None]:
    """Import the attempt's files. Return whether its worktree stays, and any error message."""
    attempt, name = writer.attempt, writer.attempt.name

    def format_error(error: object) -> str:  # it can quote a name that the agent chose
        return redact_diagnostic(redact(strip_control_characters(str(error))))

    try:
        extractor = WorkExtractor(writer, local)
        extractor.run(should_retain)
        if extractor.commit and extractor.commit != attempt.commit:
            record_commit(journal, name, extractor.commit, redact)
        record_uncommitted_files(
            journal, name, extractor.uncommitted, extractor.unsaved_paths, redact
        )
    except Exception as error:  # a candidate's files must not prevent the race from finishing
        logger.warning("cannot import the work of %s: %s", name, type(error).__name__)
        paths = f"{attempt.directory} and {local.scratch_directory / name}"
        return True, f"its work could not be saved, and remains in {paths}: {format_error(error)}"
    messages = [f"{step}: {format_error(error)}" for step, error in extractor.errors]
    return extractor.is_worktree_retained, "\n".join(messages) or None
