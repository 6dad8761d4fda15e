"""`open` and `run`: access to a candidate's files, in a worktree or in a sandbox."""

import shlex
from collections.abc import Sequence
from copy import replace
from pathlib import Path

from git_speculate.race.state import Attempt, Race
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.races import find_attempt, find_race
from git_speculate.repo.worktree import Worktree
from git_speculate.util.cancellation import interrupt_on_signals
from git_speculate.util.errors import SpeculateError
lazy from git_speculate.engine.salvage import salvage_race
lazy from git_speculate.execution.commands import run_services
lazy from git_speculate.execution.events import Events
lazy from git_speculate.execution.plan import Plan
lazy from git_speculate.execution.setup import open_trial
lazy from git_speculate.verdict.validation import get_validation_role, open_validation_workspace
lazy from git_speculate.workspaces.work_extraction import is_last_turn_committed

_INTERACTIVE_SHELL_COMMAND = "command -v bash >/dev/null && exec bash; exec sh"


def ensure_worktree(repo: Repository, race_name: str | None, key: str) -> Path:
    """Return the worktree of `key` with all its files, recreating it if it was removed."""
    stored_race = find_race(repo, race_name)
    race = stored_race.race
    attempt = find_attempt(race, key)
    local_race = LocalRace(repo, race.id)
    if not attempt.is_finalized:
        if race.owner:
            hint = f"run `git speculate recover {race.id}` first"
            if local_race.is_running():
                hint = f"wait for it, or run `git speculate diff {attempt.key} --race {race.id}`"
            message = f"the sandbox of {attempt.key} may still be writing to its worktree; {hint}"
            raise SpeculateError("owned", message)
        with local_race:
            stored_race = salvage_race(ObjectStore(repo), local_race, stored_race)
        attempt = stored_race.race.get_attempt(attempt.name)
    worktree = Worktree(repo, local_race, attempt)
    if relocated_path := worktree.relocated_path:
        return relocated_path
    worktree.repair_registration(race.baseline)
    if not worktree.exists:
        return _recreate_worktree(repo, local_race, attempt, attempt.commit or race.baseline)
    worktree.checkout_skipped_files()
    return worktree.path


def run_on_candidate(
    repo: Repository, race: Race, key: str, command: Sequence[str], plan: Plan, events: Events
) -> int:
    """Run `command`, or a shell if it is empty, on the commit of `key`. Return its exit status."""
    attempt = find_attempt(race, key)
    commit = repo.resolve_commit(f"refs/heads/{attempt.branch}") or race.baseline
    if commit == race.baseline:  # the branch of a running candidate has not moved yet
        commit = attempt.commit or commit
    if commit == race.baseline:
        events.emit_message(f"{key} has no commit, so these are the baseline's files")
    store = ObjectStore(repo)
    with open_trial(store, plan, events, race.id, race.baseline, race.has_user_baseline) as context:
        context = replace(context, show_activity=events.show_progress)
        with open_validation_workspace(context, get_validation_role(attempt), commit) as prepared:
            if prepared.failed_setup:
                message = prepared.failed_setup.format_error(f"with the changes of {key}, setup")
                raise SpeculateError("setup", message)
            with run_services(context, prepared.workspace), interrupt_on_signals():
                return prepared.workspace.attach(shlex.join(command) or _INTERACTIVE_SHELL_COMMAND)


def _recreate_worktree(
    repo: Repository, local_race: LocalRace, attempt: Attempt, commit: str
) -> Path:
    if not repo.resolve_commit(commit):
        message = f"the commit of {attempt.key} is not here; fetch {attempt.branch}"
        raise SpeculateError("not-found", message)
    local_race.create_worktrees_directory()
    worktree = Worktree(repo, local_race, attempt)
    worktree.remove()
    store, ref = ObjectStore(repo), f"refs/heads/{attempt.branch}"
    store.compare_and_swap_ref(ref, None, commit, "restore")
    worktree.recreate_from_branch()
    # An agent that was stopped may have only uncommitted work.
    work = None if is_last_turn_committed(attempt) else attempt.uncommitted
    if work and repo.resolve_commit(f"{work.commit}^") == store.read_ref(ref):
        worktree.restore_uncommitted_changes(commit, work.commit)
    return worktree.path
