"""Runs the validation command on a commit."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from git_speculate.execution.commands import CommandExit, run_command, run_services
from git_speculate.execution.context import TaskContext
from git_speculate.race.state import Attempt, Race, Reason, ValidationRecord
from git_speculate.repo.changes import write_tree_with_changes
from git_speculate.util.cancellation import CancelledError
from git_speculate.util.text import format_duration
from git_speculate.verdict.selection import TreeEdits
from git_speculate.workspaces.protocol import Workspace, WorkspaceRole

# A bug can make a test hang, so code that is expected to fail gets a shorter timeout.
_MIN_TIMEOUT_SECONDS = 60
_TIMEOUT_FACTOR = 10

type WorkspaceOpener = Callable[[str], AbstractContextManager[ValidationWorkspace]]
type TimeoutGetter = Callable[[], float | None]  # in seconds; polled, as it can change during a run


class ValidationWorkspace(NamedTuple):
    """A workspace with the files of `commit`, ready for the validation."""

    context: TaskContext
    commit: str
    workspace: Workspace
    failed_setup: CommandExit | None = None  # set if `setup` failed on this commit


class ValidationResult(NamedTuple):
    """One run of the validation."""

    record: ValidationRecord
    status: int | None = None
    error_message: str | None = None  # None if it passed
    long_tail: str = ""  # more of the output than `record` has
    is_setup_failure: bool = False

    @property
    def explanation(self) -> str:
        return f"{self.error_message}\n{self.record.output}".rstrip()


def get_validation_role(attempt: Attempt) -> WorkspaceRole:
    return WorkspaceRole("validation", attempt.key, attempt.number, attempt.branch)


@contextmanager
def open_validation_workspace(
    context: TaskContext, role: WorkspaceRole, commit: str
) -> Iterator[ValidationWorkspace]:
    """Yield a new workspace on `commit`, in which no agent has run."""
    context.token.raise_if_cancelled()
    with context.workspaces.open_temporary_workspace(role, commit) as workspace:
        failed_setup = None
        if context.workspaces.needs_setup(commit):
            context.log.write_heading(f"setup: {context.options.setup}")
            result = run_command(context, workspace, str(context.options.setup))
            failed_setup = result if result.error_message else None
        yield ValidationWorkspace(context, commit, workspace, failed_setup)


def run_validation(
    target: ValidationWorkspace, get_timeout: TimeoutGetter = lambda: None
) -> ValidationResult:
    """Run the validation command once in `target`."""
    context, commit, workspace, setup = target
    if setup:
        record = ValidationRecord(commit, False, time.time(), 0, setup.output.tail)
        message = f"with its changes, setup {setup.error_message}"
        return ValidationResult(record, setup.status, message, setup.output.long_tail, True)
    context.log.write_heading(f"validate: {context.options.validate}")
    with run_services(context, workspace):
        context.show_activity("validating")
        started_at = time.time()
        result = _run_with_timeout(context, workspace, get_timeout)
    seconds = round(time.time() - started_at, 3)
    if result is None:
        message = f"validation was still running after {format_duration(seconds)}"
        return ValidationResult(ValidationRecord(commit, False, started_at, seconds), None, message)
    status, error_message, output = result
    record = ValidationRecord(commit, not error_message, started_at, seconds, output.tail)
    if record.passed:
        return ValidationResult(record, 0)
    return ValidationResult(record, status, f"validation {error_message}", output.long_tail)


def repeat_validation(
    open_workspace: WorkspaceOpener,
    commit: str,
    run_count: int,
    get_timeout: TimeoutGetter = lambda: None,
) -> list[ValidationResult]:
    """Validate `commit` `run_count` times, each in its own workspace, or until a run fails."""
    results = []
    for _ in range(run_count):
        with open_workspace(commit) as target:
            results.append(run_validation(target, get_timeout))
        if results[-1].error_message:
            break
    return results


def get_validation_timeout(race: Race) -> float | None:
    """Return 10 times the slowest passing validation of `race` in seconds, if any passed."""
    runs = [*attempt.turn.validations for attempt in race.attempts]
    timeouts = [_TIMEOUT_FACTOR * run.seconds for run in runs if run.passed]
    return max(_MIN_TIMEOUT_SECONDS, *timeouts) if timeouts else None


def commit_test_edits(context: TaskContext, commit: str, edits: TreeEdits, subject: str) -> str:
    """Write an unreferenced child of `commit` with `edits` applied, and return its id."""
    tree = write_tree_with_changes(context.repo, commit, edits)
    return context.objects.write_commit(tree, [commit], subject)


def _run_with_timeout(
    context: TaskContext, workspace: Workspace, get_timeout: TimeoutGetter
) -> CommandExit | None:
    """Run the validation command. Return None if it exceeds `get_timeout()`."""
    start_time = time.monotonic()

    def get_timeout_reason() -> Reason | None:
        timeout = get_timeout()
        has_expired = timeout and time.monotonic() > start_time + timeout
        return Reason("validation-failed", "it timed out") if has_expired else None

    try:
        limited_context = context.with_cancellation(get_timeout_reason)
        return run_command(limited_context, workspace, context.options.validate)
    except CancelledError:
        context.token.raise_if_cancelled()
        return None
