"""Prepares the base of a race's workspaces, or of a trial's."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import replace
from pathlib import Path

from git_speculate.execution.commands import run_command
from git_speculate.execution.context import TaskContext, create_task_context
from git_speculate.execution.events import Events
from git_speculate.execution.plan import Plan
from git_speculate.execution.runtime import start_runtime
from git_speculate.race.state import Reason
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.secret_detection import extract_lent_strings
from git_speculate.repo.store.local_race import create_owner
from git_speculate.util.cancellation import CancellationToken, CancelledError, abort_on_signals
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import remove_path
from git_speculate.util.text import format_duration, truncate_line
from git_speculate.workspaces.protocol import SandboxShell


def prepare_workspaces(context: TaskContext, worktrees_directory: Path) -> None:
    """Get the base from the cache, or run `setup`. The caller releases it, even after an error."""
    events, workspaces = context.events, context.workspaces
    context.secrets.add_lent_values(extract_lent_strings(context.repo, workspaces.included_paths))
    command = str(context.options.setup)

    def show_activity(line: str) -> None:
        events.show_progress(f"setup: {truncate_line(line)}")

    def run_setup(shell: SandboxShell) -> None:
        events.emit_message(f"setup: {truncate_line(command)}")
        context.log.write_heading(f"setup: {command}")
        start_time = time.monotonic()
        result = run_command(replace(context, show_activity=show_activity), shell, command)
        if result.error_message:
            raise SpeculateError("setup", result.format_error("setup"))
        events.emit_message(f"setup took {format_duration(time.monotonic() - start_time)}")

    check_cancelled = context.token.raise_if_cancelled
    workspaces.prepare_base(worktrees_directory, run_setup, check_cancelled, events.emit_message)


@contextmanager
def open_trial(
    objects: ObjectStore,
    plan: Plan,
    events: Events,
    race_id: str,
    baseline: str,
    has_user_baseline: bool = True,
) -> Iterator[TaskContext]:
    """Yield a context with workspaces on `baseline`, outside any running race, as for a dry run.

    Nothing is saved: if the process is killed, its sandboxes end and remove themselves. A signal
    closes them, and then raises KeyboardInterrupt.
    """
    repo = objects.repo
    runtime = start_runtime(repo.root, plan, [], events.show_progress)
    for warning in runtime.platform.warnings:
        events.emit_message(warning)
    repo.local_dir.mkdir(exist_ok=True)
    with abort_on_signals() as abort_event, ExitStack() as cleanup:
        scratch_directory = Path(tempfile.mkdtemp(prefix="trial-", dir=repo.local_dir))
        cleanup.callback(remove_path, scratch_directory)
        reason = Reason("aborted", "interrupted")
        context = create_task_context(
            objects,
            plan,
            runtime,
            events,
            CancellationToken(condition=lambda: reason if abort_event.is_set() else None),
            race_id=race_id,
            baseline=baseline,
            has_user_baseline=has_user_baseline,
            owner=create_owner(),
            scratch_directory=scratch_directory,
            journal=None,
        )
        cleanup.callback(context.workspaces.release_base)
        try:
            prepare_workspaces(context, scratch_directory)
            yield context
        except CancelledError:
            raise KeyboardInterrupt from None
