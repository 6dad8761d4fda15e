"""In-memory merges: whether a validated commit can be merged now, and by which command.

No file, index or ref is modified. `check_merge_readiness` serves `git speculate check` and the
summary, `get_merge_rejection_reason` the guard, and `plan_merge_order` a batch.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from git_speculate.race.result import Integration, SpeculationResult
from git_speculate.race.state import Race
from git_speculate.repo.changes import diff_trees
from git_speculate.repo.git import GitError
from git_speculate.repo.merge.preconditions import (
    CheckoutInspector,
    find_dropped_commits,
    find_unsupported_strategy,
)
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import find_attempt_for_branch
from git_speculate.repo.uncommitted_changes import (
    UNBORN_HEAD,
    CheckoutStatus,
    create_bridge_commit,
    find_snapshot_commit,
    predict_status_at_bridge,
    read_checkout_status,
)
from git_speculate.util.text import format_count, format_list, truncate_line

# The file that exists while each command is in progress. `am` and `rebase` share a directory.
_IN_PROGRESS_MARKERS = (
    ("MERGE_HEAD", "merge"),
    ("rebase-apply/applying", "am"),
    ("rebase-apply", "rebase"),
    ("rebase-merge", "rebase"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
)
_MAX_PAIRWISE_MERGE_COUNT = 20  # for each winner that conflicts


class WinnerConflict(NamedTuple):
    """A winner that does not merge after those in the merge order."""

    name: str
    rivals: list[str]  # the winners with which it conflicts pairwise
    paths: list[str]


class _MergeResult(NamedTuple):
    """The outcome of an in-memory merge."""

    tree: str
    conflicts: list[str]


class _MergeBlockedError(Exception):
    """A merge that cannot or must not be made. The message gives the cause and the fix."""


def check_merge_readiness(
    repo: Repository,
    status: CheckoutStatus,
    branch: str,
    commit: str | None,
    *,
    require_branch: bool = True,
    race: Race | None = None,
) -> Integration:
    """Return whether `commit`, by default the tip of `branch`, can be merged into HEAD.

    A fetched race may lack its branches, hence `require_branch`. `race` is the one that `branch`
    belongs to, and is loaded if it is None.
    """
    host = status.snapshot
    try:
        name, tip = _find_branch(repo, branch, commit, require_branch)
        commit = commit or tip
        _check_tip_is_validated(name, tip, commit)
        _check_checkout_state(repo, status, name)
        if not race and (stored_race := find_attempt_for_branch(repo, branch)[0]):
            race = stored_race.race
        merge = _MergePlan(repo, status, name, commit, race)
        merge.check_dropped_commits()
        if conflicts := merge.merge_result.conflicts:
            reason = f"{name} conflicts with {host.branch or 'HEAD'} in {format_list(conflicts)}"
            return Integration("conflict", host, conflicts, commit, reason)
        merge.check_merge_preconditions()
        if host.branch is None:
            raise _MergeBlockedError(
                f"HEAD is detached; take the winner with `{merge.command}`, here or after "
                f"`git switch -c BRANCH`, or publish it with `git push origin {shlex.quote(name)}`"
            )
    except _MergeBlockedError as error:
        return Integration("blocked", host, [], commit, str(error))
    return Integration("clean", host, [], commit, None, merge.command, merge.prepare_command)


def get_merge_rejection_reason(
    repo: Repository, race: Race, branch: str, tip: str, validated_commit: str
) -> str | None:
    """Return why git must not proceed with its merge of `tip`, or None if it may."""
    try:
        _check_tip_is_validated(branch, tip, validated_commit)
        merge = _MergePlan(repo, read_checkout_status(repo), branch, validated_commit, race)
        merge.check_dropped_commits()
        if merge.bridge_commit:
            return (
                f"{branch} builds on changes that you had not committed, and this would merge "
                f"them twice; `git speculate check {race.id}` prints the command to use"
            )
        if conflicts := merge.merge_result.conflicts:
            return f"{branch} now conflicts with HEAD in {format_list(conflicts)}"
        merge.check_untracked_files()
    except _MergeBlockedError as error:
        return str(error)
    return None


def compute_merged_tree(repo: Repository, status: CheckoutStatus, commit: str, race: Race) -> str:
    """Return the tree that merging `commit` gives. Its readiness must be `clean`."""
    return _MergePlan(repo, status, commit, commit, race).merge_result.tree


def build_merge_commands(repo: Repository, results: Iterable[SpeculationResult]) -> list[str]:
    """Return the shell commands that merge the winners of `results` in order, without an editor."""
    commands = []
    is_prepared = False
    for result in results:
        assert result.winner
        assert result.integration
        if result.integration.prepare_command and not is_prepared:  # once for all races
            commands.append(result.integration.prepare_command)
            is_prepared = True
        name, _ = _find_branch(repo, result.winner.branch, result.winner.commit, False)
        commands.append(f"git merge --no-edit {shlex.quote(name)}")
    return commands


def plan_merge_order(
    object_store: ObjectStore, commits: Mapping[str, str]
) -> tuple[list[str], list[WinnerConflict]]:
    """Merge `commits` into HEAD in turn. Return the names that merge, and the others' conflicts."""
    repo = object_store.repo
    head = tip = repo.get_head_commit()
    conflicting_paths = {}
    for name, commit in commits.items():
        result = _try_merge(repo, tip, commit)
        if result and not result.conflicts:
            tip = object_store.write_commit(result.tree, [tip, commit], "Try the merge")
        else:
            conflicting_paths[name] = result.conflicts if result else []

    if not conflicting_paths:
        return list(commits), []

    def has_conflict(first: str, second: str) -> bool:
        result = _try_merge(repo, commits[first], commits[second])
        return not result or bool(result.conflicts)

    names_by_path = defaultdict(list)
    for name, commit in commits.items():
        for path in diff_trees(repo, head, commit):
            names_by_path[path].append(name)
    conflicts = []
    for name, paths in conflicting_paths.items():
        overlapping = dict.fromkeys([*names_by_path[path] for path in paths])
        others = [other for other in overlapping if other != name][:_MAX_PAIRWISE_MERGE_COUNT]
        rivals = [other for other in others if has_conflict(other, name)]
        conflicts.append(WinnerConflict(name, rivals, paths))
    return [name for name in commits if name not in conflicting_paths], conflicts


@dataclass
class _MergePlan:
    """The merge into HEAD of a validated `commit`, which the user knows as `name`."""

    repo: Repository
    status: CheckoutStatus
    name: str
    commit: str
    race: Race | None

    @cached_property
    def bridge_commit(self) -> str | None:
        """The commit that the branch must move to before the merge, or None."""
        if (snapshot := self._snapshot_commit) is None:
            return None
        hint = self._format_cherry_pick_hint(snapshot)
        if not self.repo.is_ancestor(f"{snapshot}^", self._head):
            # A bridge would make the missing commits look merged, without their changes.
            raise _MergeBlockedError(
                f"{self.name} builds on uncommitted changes to a commit that HEAD lacks; switch "
                f"to the branch that its race started on, or {hint}"
            )
        if (bridge := create_bridge_commit(self.repo, self.status, snapshot)) is None:
            raise _MergeBlockedError(
                f"{self.name} would bring back the uncommitted changes that its race started "
                f"from, which you have since stashed or discarded; restore them, or {hint}"
            )
        is_committed = not diff_trees(self.repo, self._head, bridge)
        if is_committed and self._merge_in_memory(self._head) == self._merge_in_memory(bridge):
            return None
        return bridge

    @cached_property
    def merge_result(self) -> _MergeResult:
        return self._merge_in_memory(self._target_commit)

    @property
    def command(self) -> str:
        merge = f"git merge {shlex.quote(self.name)}"
        return f"{self.prepare_command} && {merge}" if self.prepare_command else merge

    @property
    def prepare_command(self) -> str | None:
        if self.bridge_commit is None:
            return None
        # Given the old value, update-ref fails if the user has committed since this was printed.
        new, old = _abbreviate_oid(self.bridge_commit), _abbreviate_oid(self._head)
        return f"git update-ref HEAD {new} {old} && git reset -q"

    def check_dropped_commits(self) -> None:
        """Raise if the merge would reintroduce commits that the user has dropped."""
        commits = [commit for commit in self._inherited_commits if commit != self._snapshot_commit]
        if not self.race or not commits:
            return
        if dropped := find_dropped_commits(self.repo, self.status, self.race, commits):
            hint = self._format_cherry_pick_hint(self._snapshot_commit or dropped[0])
            raise _MergeBlockedError(
                f"{self.name} would bring back {format_count(len(dropped), 'commit')} since "
                f"amended or dropped ({format_list(map(_abbreviate_oid, dropped))}); {hint}"
            )

    def check_untracked_files(self) -> None:
        """Raise if the merge would overwrite a file that git does not track."""
        paths = self._inspector.find_overwritten_untracked_files()
        # What a bridge adds is tracked by the time of the merge.
        bridge_changes = diff_trees(self.repo, self._head, self._target_commit)
        if paths := [path for path in paths if path not in bridge_changes]:
            raise _MergeBlockedError(
                f"{self.name} would overwrite your ignored or untracked {format_list(paths)}; "
                "move the files that you want to keep"
            )

    def check_merge_preconditions(self) -> None:
        """Raise if `command` would lose changes, or fail because of the checkout's files."""
        can_fast_forward = self.repo.is_ancestor(self._target_commit, self.commit)
        if not can_fast_forward and self.repo.is_ancestor(self.commit, self._target_commit):
            return  # "Already up to date."
        if strategy := find_unsupported_strategy(self.repo, self.status.snapshot.branch or "HEAD"):
            raise _MergeBlockedError(
                f"your settings merge with the strategy {truncate_line(strategy)}, which may drop "
                "validated changes; remove it from mergeOptions or pull.twohead"
            )
        status = self._predict_status_at_merge()
        paths = self._inspector.find_conflicting_local_changes(status)
        if not can_fast_forward:  # a true merge needs a clean index
            paths = (status.staged + status.intent_to_add) or paths
        if paths:
            raise _MergeBlockedError(
                f"your local changes to {format_list(paths)} would stop the merge of {self.name}; "
                "commit or stash them"
            )
        self.check_untracked_files()
        if names := format_list(self._inspector.find_unwritable_directories()):
            raise _MergeBlockedError(f"the merge cannot write in {names}; change the permissions")

    @property
    def _head(self) -> str:
        return self.status.snapshot.head

    @property
    def _target_commit(self) -> str:
        return self.bridge_commit or self._head

    @cached_property
    def _inherited_commits(self) -> list[str]:
        """The ancestors of the race's baseline that the merge would add, newest first."""
        if self.race is None or self.race.baseline == self._head:
            return []
        revisions = (self.race.baseline, f"^{self._head}")
        return self.repo.git.read_lines("rev-list", "--topo-order", "--ignore-missing", *revisions)

    @cached_property
    def _snapshot_commit(self) -> str | None:
        """The commit of the user's uncommitted changes, if the merge would add one."""
        return find_snapshot_commit(self.repo, self._inherited_commits)

    @cached_property
    def _inspector(self) -> CheckoutInspector:
        incoming_changes = diff_trees(self.repo, self._target_commit, self.merge_result.tree)
        return CheckoutInspector(self.repo, incoming_changes)

    def _predict_status_at_merge(self) -> CheckoutStatus:
        """Return the uncommitted changes that `git merge` would find, after any bridge."""
        if not (self.bridge_commit and self._snapshot_commit):
            return self.status
        status = predict_status_at_bridge(self.repo, self.status, self._snapshot_commit)
        edited_paths = {*self.status.unstaged, *self.status.deleted}
        if paths := sorted(edited_paths.intersection(self.status.staged, status.unstaged)):
            raise _MergeBlockedError(
                f"the staged version of {format_list(paths)} exists only in the index, and would "
                "be lost; commit it, or stage the rest"
            )
        return status

    def _merge_in_memory(self, target: str) -> _MergeResult:
        if result := _try_merge(self.repo, target, self.commit):
            return result
        if not self.repo.resolve_commit(self.commit):
            raise _MergeBlockedError(
                f"the commit {_abbreviate_oid(self.commit)} is not here; it stays with whoever ran "
                "the race if it may hold a secret, and otherwise comes with refs/outpost/*"
            )
        if self.repo.git.try_read_text("merge-base", target, self.commit):
            raise _MergeBlockedError(
                f"{self.name} conflicts with HEAD in no one file, as when it adds to a "
                "directory that you have split; cherry-pick its commits, and resolve that"
            )
        hint = "fetch more of it, or switch branch"
        raise _MergeBlockedError(f"{self.name} shares no history with HEAD here; {hint}")

    def _format_cherry_pick_hint(self, range_start: str) -> str:
        revisions = f"{_abbreviate_oid(range_start)}..{_abbreviate_oid(self.commit)}"
        return f"take its own commits with `git cherry-pick {revisions}`"


def _abbreviate_oid(oid: str) -> str:
    return oid[:12]


def _try_merge(repo: Repository, target: str, commit: str) -> _MergeResult | None:
    """Merge `commit` into `target`. Return None for unrelated histories or a pathless conflict."""
    command = ("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", target, commit)
    process = repo.git.run(*command, allowed_statuses=(0, 1, 128))
    if not process.stdout:
        if repo.resolve_commit(commit) and repo.git.try_read_text("merge-base", target, commit):
            raise GitError(command, process.returncode, process.stderr)
        return None
    tree, *conflicts = os.fsdecode(process.stdout).split("\0")[:-1]
    if process.returncode and not conflicts:
        return None
    return _MergeResult(tree, [path.encode(errors="replace").decode() for path in conflicts])


def _find_branch(
    repo: Repository, branch: str, commit: str | None, require_branch: bool
) -> tuple[str, str]:
    """Return a name for `git merge` and its tip: a local or remote `branch`, or else `commit`."""
    local, tag = f"refs/heads/{branch}", f"refs/tags/{branch}"
    refs = repo.list_refs(local, tag, f"refs/remotes/{branch}", f"refs/remotes/*/{branch}")
    if local in refs:
        # To git, the short name would mean the tag.
        return local if tag in refs else branch, refs[local]
    for ref, tip in refs.items():
        if ref.startswith("refs/remotes/") and ref.endswith(f"/{branch}"):
            return ref.removeprefix("refs/remotes/"), tip
    if not commit:
        raise _MergeBlockedError(f"the branch {branch} is gone; check its name")
    if require_branch:
        command = f"git branch {shlex.quote(branch)} {commit}"
        raise _MergeBlockedError(f"the branch {branch} is gone; restore it with `{command}`")
    return commit, commit


def _check_tip_is_validated(name: str, tip: str, validated_commit: str) -> None:
    if tip != validated_commit:
        raise _MergeBlockedError(
            f"{name} moved since it was validated, or this is another of its commits; "
            "run `git speculate validate` on it, or merge the validated commit with "
            f"`git merge {validated_commit}`"
        )


def _check_checkout_state(repo: Repository, status: CheckoutStatus, name: str) -> None:
    """Raise if the checkout's state would prevent any merge."""
    for marker, command in _IN_PROGRESS_MARKERS:
        if (repo.git_dir / marker).exists():
            hint = f"finish it, or run `git {command} --abort`"
            raise _MergeBlockedError(f"git {command} is in progress; {hint}")
    if paths := format_list(status.unmerged):
        raise _MergeBlockedError(f"there are unresolved conflicts in {paths}; resolve them")
    branch = status.snapshot.branch
    if branch is None and (repo.root / ".jj").is_dir():
        # To jj the branch is a bookmark, which needs quotes unless it is an identifier.
        bookmark = name if re.fullmatch(r"[\w/]+([.-][\w/]+)*", name) else f'"{name}"'
        hint = f"take the winner with `jj new @ {shlex.quote(bookmark)}`"
        raise _MergeBlockedError(f"HEAD is detached, as jj keeps it; {hint}")
    if status.snapshot.head == UNBORN_HEAD:
        hint = "switch to the branch that should take the merge"
        raise _MergeBlockedError(f"{branch} has no commits; {hint}")
    branch_lock = repo.common_dir / f"refs/heads/{branch}.lock"
    for lock in (repo.git_dir / "index.lock", repo.git_dir / "HEAD.lock", branch_lock):
        if lock.exists():
            raise _MergeBlockedError(f"{lock} exists; if no git command is running, delete it")
