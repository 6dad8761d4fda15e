"""Extracting an attempt's work from its workspace after the sandbox has closed.

This needs no base, provider or open workspace, and can be repeated after a crash.
"""

from collections.abc import Callable
from pathlib import Path

from git_speculate.race.result import Uncommitted
from git_speculate.race.state import Attempt, Race
from git_speculate.repo.changes import diff_trees
from git_speculate.repo.import_limits import (
    CANCELLED_ATTEMPT_LIMIT,
    DEFAULT_LIMIT,
    ImportLimitError,
    LimitedQuarantine,
)
from git_speculate.repo.objects import retry_on_missing_object
from git_speculate.repo.secret_detection import AttemptRefWriter
from git_speculate.repo.store.branches import advance_attempt_branch
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.worktree import Worktree
from git_speculate.repo.worktree_snapshot import PreexistingFiles
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import has_no_symlink_parent, remove_path
from git_speculate.util.logs import get_logger
from git_speculate.util.text import format_list

logger = get_logger(__name__)

# A file in an attempt's scratch directory. The agent's commits can contain the base's corruption.
CORRUPTED_BASE_MARKER = "base-was-altered"


class WorkExtractor:
    """The extraction of one attempt's work. The public attributes are its results so far."""

    def __init__(self, ref_writer: AttemptRefWriter, local_race: LocalRace) -> None:
        self._ref_writer = ref_writer
        self._repo = ref_writer.object_store.repo
        self._race = ref_writer.race
        self._attempt = attempt = ref_writer.attempt
        self._scratch_directory = local_race.scratch_directory / attempt.name
        self._git_dir = self._scratch_directory / "git"
        self._worktree = Worktree(self._repo, local_race, attempt)
        self.commit = attempt.commit  # the tip of the attempt's branch
        self.uncommitted = attempt.uncommitted
        self.unsaved_paths = list(attempt.unsaved)
        self.errors: list[tuple[str, Exception]] = []  # where unsaved work remains, and the cause

    @property
    def is_worktree_retained(self) -> bool:
        return self._worktree.exists

    def run(self, should_retain_worktree: Callable[[str], bool]) -> None:
        """Save the work. Keep the worktree after an error, or if `should_retain_worktree(tip)`."""
        worktree = self._worktree
        try:
            retry_on_missing_object(self._import_refs)
        except (SpeculateError, OSError) as error:
            message = f"not all of its commits could be imported; they remain in {self._git_dir}"
            self.errors.append((message, error))
        tip = self.commit or self._race.baseline
        if self._git_dir.exists():
            advance_attempt_branch(self._ref_writer.object_store, self._race, self._attempt, tip)
        if not worktree.exists or not (self.errors or should_retain_worktree(tip)):
            worktree.remove()
            return
        try:
            self._remove_dependencies()
            worktree.release_to_user(self._race.baseline, tip)
        except (SpeculateError, OSError) as error:
            message = f"its files are in {worktree.path}, but git cannot be trusted there"
            self.errors.append((message, error))
            return
        if not is_last_turn_committed(self._attempt):
            try:
                retry_on_missing_object(lambda: self._save_worktree_changes(tip))
            except (SpeculateError, OSError) as error:
                self.errors.append((f"its uncommitted work is only in {worktree.path}", error))

    def _import_refs(self) -> None:
        baseline = self._race.baseline
        limit = CANCELLED_ATTEMPT_LIMIT if self._race.winner or self._race.stop else DEFAULT_LIMIT
        quarantine = LimitedQuarantine(self._repo, self._git_dir, limit)
        refs = quarantine.read_side_refs()
        head = quarantine.read_head_commit()
        limit_error = None
        if head and head not in (self.commit, baseline):
            try:  # separately, so that a corrupt ref cannot block it
                quarantine.import_objects([head], baseline)
            except ImportLimitError as error:
                limit_error = error
            else:
                refs["head"] = head
                if self._should_replace_recorded_commit(head):
                    self._ref_writer.write_ref("commit", head)
                    self.commit = head

        known_commits = (self._attempt.commit, self.commit, baseline)
        refs = {name: oid for name, oid in refs.items() if oid not in known_commits}
        imported_refs = quarantine.import_valid_refs(refs, baseline)
        for name, oid in imported_refs.items():
            self._ref_writer.write_ref(name, oid)
        if limit_error:
            raise limit_error
        if names := format_list(sorted(refs.keys() - imported_refs.keys())):
            raise SpeculateError("git", f"git cannot read its {names}, or it is too large")

    def _should_replace_recorded_commit(self, head: str) -> bool:
        """Return whether the sandbox's `head` replaces the attempt's recorded commit, if any."""
        has_corrupted_base = (self._scratch_directory / CORRUPTED_BASE_MARKER).exists()
        if self._attempt.verdict == "accepted" or has_corrupted_base:
            return False
        return self.commit is None or self._repo.is_ancestor(self.commit, head)

    def _remove_dependencies(self) -> None:
        """Remove a plain workspace's full copy of the lent dependencies."""
        if not self._attempt.layered:
            for path in PreexistingFiles.load_record(self._scratch_directory).dependencies:
                if has_no_symlink_parent(self._worktree.path / path):
                    remove_path(self._worktree.path / path)

    def _save_worktree_changes(self, tip: str) -> None:
        tree, self.unsaved_paths = self._worktree.snapshot_agent_changes()
        if diff_trees(self._repo, tip, tree):
            self.uncommitted = save_uncommitted_changes(self._ref_writer, tip, tree)


def is_last_turn_committed(attempt: Attempt) -> bool:
    """Return whether `attempt`'s last turn produced a commit and saved its uncommitted changes."""
    if attempt.verdict == "rejected":
        return attempt.turn.reason_code not in ("no-answer", "submodule")
    return attempt.is_mergeable


def save_uncommitted_changes(ref_writer: AttemptRefWriter, commit: str, tree: str) -> Uncommitted:
    """Commit `tree` on top of `commit`, under the attempt's `uncommitted` ref."""
    store = ref_writer.object_store
    saved = store.write_commit(tree, [commit], f"Uncommitted changes of {ref_writer.attempt.key}")
    ref = ref_writer.write_ref("uncommitted", saved)
    return Uncommitted(ref, saved, len(diff_trees(store.repo, commit, tree)))


def remove_attempt_scratch_directory(local_race: LocalRace, attempt: Attempt) -> None:
    """Remove `attempt`'s HOME and private git directory. Call this after it is saved as closed."""
    directory = local_race.scratch_directory / attempt.name
    # After a cleanup error, the git directory can contain the only copy of a commit.
    _try_remove_path(directory / "home" if attempt.cleanup_error else directory)


def remove_temporary_workspaces(local_race: LocalRace, race: Race) -> None:
    """Remove the scratch directories that belong to no attempt. No sandbox may be open."""
    attempt_names = {attempt.name for attempt in race.attempts}
    for directory in local_race.scratch_directory.glob("*"):
        if directory.name not in attempt_names:
            _try_remove_path(directory)


def _try_remove_path(path: Path) -> None:
    try:
        remove_path(path)
    except SpeculateError as error:
        logger.debug("cannot remove %s, which `clean` will try again: %s", path, error)
