"""Builds the candidate's commit from its workspace, and saves uncommitted changes separately."""

import posixpath
import re
import textwrap

from git_speculate.engine.salvage import record_commit, record_uncommitted_files
from git_speculate.execution.context import RaceContext
from git_speculate.race.result import Uncommitted
from git_speculate.race.state import Outcome, create_rejected_outcome
from git_speculate.race.transitions.attempts import record_stashed_changes
from git_speculate.repo.changes import ABSENT_MODE, PathChange, diff_trees, write_tree_with_changes
from git_speculate.repo.import_limits import ImportLimit, ImportLimitError
from git_speculate.repo.objects import retry_on_missing_object
from git_speculate.repo.secret_detection import AttemptRefWriter, AttemptSecrets
from git_speculate.util.text import format_count, format_list, truncate_line
from git_speculate.workspaces.protocol import Workspace, WorkspaceContents
from git_speculate.workspaces.work_extraction import (
    is_last_turn_committed,
    save_uncommitted_changes,
)

_SAMPLE_LIMIT = ImportLimit(1 << 20, 100)  # enough to tell whether any file differs
_CACHE_PATH = re.compile(r"(^|/)(__pycache__|\.[\w-]*cache|\.git|\.coverage|\.DS_Store)(/|$)")
_MESSAGE_WIDTH = 72
_MAX_SUBJECT_PATH_COUNT = 3
_MAX_TASK_LENGTH = 1000


class CommitBuilder:
    """Keeps an attempt's commit consistent with its `workspace` through all its turns."""

    def __init__(self, context: RaceContext, workspace: Workspace) -> None:
        self._context = context
        self._workspace = workspace
        self._repo = context.repo
        self._redact = context.secrets.redact_secrets
        # The state after the last turn.
        self._contents = WorkspaceContents(None)
        self._uncommitted: Uncommitted | None = None
        self._uncommitted_edits: dict[str, PathChange] = {}

    @property
    def _commit(self) -> str:
        return self._context.attempt_commit

    @property
    def omitted_paths(self) -> list[str]:
        """The agent's files that its commit lacks: uncommitted, then too large, then ignored."""
        ignored = [path for path in self._contents.ignored_paths if not _CACHE_PATH.search(path)]
        ignored.sort(key=lambda path: (path.count("/"), path))
        return [*self._uncommitted_edits, *self._contents.unsaved_paths, *ignored]

    def commit_turn(self) -> Outcome | None:
        """Update the attempt's commit after a turn. Return a rejection if that is impossible."""
        has_committed = self._import_head(self._workspace)
        if paths := self._workspace.list_modified_submodule_files(self._commit):
            message = f"it changed {format_list(paths)} inside a submodule"
            return create_rejected_outcome("submodule", f"{message}, which it cannot commit")
        retry_on_missing_object(lambda: self._import_files(has_committed))
        return None

    def adopt_validation_commit(self, workspace: Workspace) -> bool:
        """If the validation committed in `workspace`, as a formatter can, adopt that commit."""
        if not self._import_head(workspace):
            return False
        if workspace is not self._workspace:
            self._workspace.checkout_commit(self._commit, tree_ish=self._write_agent_tree())
        return True

    def prepare_repair(self) -> None:
        """Restore the files as the agent left them, with HEAD at the attempt's commit."""
        if self._context.attempt.phase == "agent":
            return  # the turn was rejected before `commit_turn`
        if self._context.options.uses_fresh_validation:
            tree = self._workspace.write_tree(self._commit).tree
        else:  # without the validation's output
            tree = self._write_agent_tree()
        self._workspace.checkout_commit(self._commit, tree_ish=tree)

    def has_uncommitted_work(self, commit: str) -> bool:
        """Return whether the worktree has files of the agent's that `commit` lacks."""
        attempt, last = self._context.attempt, self._contents
        if attempt.stash or self._uncommitted or last.ignored_paths or last.unsaved_paths:
            return True
        current = self._workspace.write_tree(commit, _SAMPLE_LIMIT)
        # After `commit_turn`, new ignored files are the validation's.
        has_ignored_work = current.ignored_paths and not is_last_turn_committed(attempt)
        return bool(current.tree or current.unsaved_paths or has_ignored_work)

    def _import_head(self, workspace: Workspace) -> bool:
        """Make the HEAD of `workspace` the attempt's commit. Return whether it has moved."""
        previous_commit = self._commit

        def import_commits() -> bool:
            if head := workspace.import_head(previous_commit):
                self._record_commit(head)
            return bool(head)

        try:
            return retry_on_missing_object(import_commits)
        except ImportLimitError as error:
            # Treat the files as uncommitted, so that they get a commit without the large ones.
            self._context.log.write_heading(self._redact(f"{error}, and are left out"))
            return False

    def _import_files(self, has_committed: bool) -> None:
        context = self._context
        check_cancelled = context.token.raise_if_cancelled
        self._contents = self._workspace.write_tree(self._commit, check_cancelled=check_cancelled)
        self._uncommitted = None
        self._uncommitted_edits = {}
        if (tree := self._contents.tree) and has_committed:
            self._commit_hidden_edits(tree)
            self._save_uncommitted_edits(tree)
        elif tree:
            self._commit_tree(tree)
        unsaved_paths = self._contents.unsaved_paths
        record_uncommitted_files(
            context.journal, context.attempt_name, self._uncommitted, unsaved_paths, self._redact
        )

    def _commit_hidden_edits(self, tree: str) -> None:
        """Commit the edits to files that `setup` modified, which the sandbox's git ignores."""
        if hidden_paths := set(self._context.workspaces.base.manifest.modified):
            edits = diff_trees(self._repo, self._commit, tree)
            if hidden_edits := {path: edits[path] for path in edits if path in hidden_paths}:
                self._commit_tree(write_tree_with_changes(self._repo, self._commit, hidden_edits))

    def _commit_tree(self, tree: str) -> None:
        context, key = self._context, self._context.attempt.key
        # Two trees with equal files can have different ids.
        if changes := diff_trees(self._repo, self._commit, tree):
            brief = self._redact(context.options.get_brief(key))
            message = build_commit_message(changes, brief, context.race.agents[key] or key)
            self._record_commit(context.objects.write_commit(tree, [self._commit], message))

    def _record_commit(self, commit: str) -> None:
        self._create_ref_writer().write_ref("commit", commit)
        record_commit(self._context.journal, self._context.attempt_name, commit, self._redact)

    def _save_uncommitted_edits(self, tree: str) -> None:
        context, commit = self._context, self._commit
        self._uncommitted_edits = diff_trees(self._repo, commit, tree)
        if not self._uncommitted_edits:
            return
        self._uncommitted = save_uncommitted_changes(self._create_ref_writer(), commit, tree)
        if not context.options.uses_fresh_validation:
            step = "stash uncommitted changes"
            context.update_attempt(step, record_stashed_changes, commit, self._uncommitted.commit)
            context.journal.save_state()

    def _write_agent_tree(self) -> str:
        """Write the tree of the attempt's commit with the agent's uncommitted edits applied."""
        return write_tree_with_changes(self._repo, self._commit, self._uncommitted_edits)

    def _create_ref_writer(self) -> AttemptRefWriter:
        context = self._context
        secrets = AttemptSecrets(context.secrets.values, context.workspaces.included_paths)
        return AttemptRefWriter(context.objects, context.race, context.attempt, secrets)


def build_commit_message(changes: dict[str, PathChange], brief: str, agent: str) -> str:
    """Return a message with `changes` in its subject, `brief` in its body, `agent` in a trailer."""
    paragraphs = [_build_subject(changes)]
    if task := brief.strip().partition("\n\n")[0]:
        text = f"The task was: {truncate_line(task, _MAX_TASK_LENGTH)}"
        paragraphs.append(textwrap.fill(text, _MESSAGE_WIDTH))
    return "\n\n".join([*paragraphs, f"Speculate-Agent: {truncate_line(agent)}"])


def _build_subject(changes: dict[str, PathChange]) -> str:
    """Return the most specific subject that fits in _MESSAGE_WIDTH."""
    verb = "Update"
    if all(change.old_mode == ABSENT_MODE for change in changes.values()):
        verb = "Add"
    elif all(change.new_mode == ABSENT_MODE for change in changes.values()):
        verb = "Remove"
    paths = [truncate_line(path) for path in changes]
    fallback = f"{verb} {format_count(len(paths), 'file')}"
    subjects = []
    if len(paths) <= _MAX_SUBJECT_PATH_COUNT:
        base_names = dict.fromkeys(map(posixpath.basename, paths))
        for *names, last in (paths, base_names):
            subjects.append(f"{verb} {', '.join(names)} and {last}" if names else f"{verb} {last}")
    if directory := posixpath.commonpath(map(posixpath.dirname, changes)):
        subjects.append(f"{fallback} in {truncate_line(directory)}")
    return next((subject for subject in subjects if len(subject) <= _MESSAGE_WIDTH), fallback)
