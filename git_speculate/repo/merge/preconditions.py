"""Hazards of a merge without conflicts: overwritten files, dropped commits, lossy strategies."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from git_speculate.race.state import Race
from git_speculate.repo.changes import ABSENT_MODE, GITLINK_MODE, PathChange
from git_speculate.repo.git import encode_lines
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.uncommitted_changes import CheckoutStatus
from git_speculate.util.files import is_under_any_prefix, iter_path_prefixes

_SUPPORTED_STRATEGIES = ("ort", "recursive", "resolve")


class CheckoutInspector:
    """A comparison of the user's files with the `incoming_changes` of a merge."""

    def __init__(self, repo: Repository, incoming_changes: dict[str, PathChange]) -> None:
        self._repo = repo
        self._incoming_changes = incoming_changes
        self._ignores_case = repo.is_config_enabled("core.ignorecase")
        # `git status` examines only the files whose tag is H.
        records = repo.git.read_records("ls-files", "-z", "-v")
        self._index_tags = {self._normalize_case(record[2:]): record[0] for record in records}

    def find_overwritten_untracked_files(self) -> list[str]:
        """Return untracked files that the merge would replace. Git overwrites ignored ones."""
        untracked_paths = []
        for path, change in self._incoming_changes.items():
            if change.new_mode == ABSENT_MODE:
                continue
            for file in self._iter_obstructing_files(path, change.new_mode == GITLINK_MODE):
                if self._normalize_case(file) not in self._index_tags:
                    untracked_paths.append(file)
                    break
        return list(dict.fromkeys(untracked_paths))

    def find_conflicting_local_changes(self, status: CheckoutStatus) -> list[str]:
        """Return the paths with uncommitted changes for which git would refuse the merge."""
        incoming = self._incoming_changes.keys()
        prefixes = {*iter_path_prefixes(path) for path in incoming}
        edited = dict.fromkeys([*status.staged, *status.unstaged, *self._iter_hidden_edits()])
        return [path for path in edited if path in prefixes or is_under_any_prefix(path, incoming)]

    def find_unwritable_directories(self) -> list[str]:
        """Return the directories that the merge must write in, and cannot."""
        unwritable = set()
        for directory in {(self._repo.root / path).parent for path in self._incoming_changes}:
            while not os.path.isdir(directory):
                directory = directory.parent
            if not os.access(directory, os.W_OK | os.X_OK):
                unwritable.add(str(directory))
        return sorted(unwritable)

    def _iter_obstructing_files(self, path: str, is_submodule: bool) -> Iterator[str]:
        """Yield the files that must be removed before `path` can be written."""
        root = self._repo.root
        for prefix in reversed(list(iter_path_prefixes(path))):
            if not os.path.lexists(root / prefix):
                return
            if os.path.islink(root / prefix) or not os.path.isdir(root / prefix):
                yield prefix
                return
        if is_submodule:  # git keeps an existing directory for a submodule
            return
        for directory, subdirectories, names in os.walk(root / path):
            links = [name for name in subdirectories if os.path.islink(Path(directory, name))]
            for name in names + links:
                yield str(Path(directory, name).relative_to(root))

    def _iter_hidden_edits(self) -> Iterator[str]:
        """Yield the edited files that are marked assume-unchanged or skip-worktree."""
        for path, change in self._incoming_changes.items():
            is_hidden = self._index_tags.get(self._normalize_case(path), "H") != "H"
            if is_hidden and (self._repo.root / path).is_file():
                oid = self._repo.git.read_text("hash-object", "--", path)
                if oid != change.old_oid:
                    yield path

    def _normalize_case(self, path: str) -> str:
        return path.casefold() if self._ignores_case else path


def find_dropped_commits(
    repo: Repository, status: CheckoutStatus, race: Race, inherited_commits: list[str]
) -> list[str]:
    """Return those of `inherited_commits` that were removed from a branch, in the same order.

    `inherited_commits` are the ancestors of the baseline that HEAD lacks. HEAD may only be behind,
    or on another branch, so a commit counts as dropped only by a reflog or the race's record.
    """
    # By branch, the former tips that its reflog may lack.
    former_tips: dict[str | None, list[str]] = {status.snapshot.branch: []}
    if LocalRace(repo, race.id).has_local_record:
        former_tips[race.host.before.branch] = [race.host.before.head]
    refs = {f"refs/heads/{branch}": tips for branch, tips in former_tips.items() if branch}
    # With a forced push, a teammate may have dropped commits that this branch never had.
    query = ("rev-parse", "--symbolic-full-name", "@{upstream}")
    if upstream := repo.git.try_read_text(*query, allowed_statuses=(0, 128)):
        refs.setdefault(upstream, [])
    dropped = {*_list_removed_commits(repo, ref, tips) for ref, tips in refs.items()}
    return [commit for commit in inherited_commits if commit in dropped]


def find_unsupported_strategy(repo: Repository, branch: str) -> str | None:
    """Return a strategy configured for `branch`, such as `ours`, that may drop merged changes."""
    try:
        options = iter(shlex.split(repo.config.get(f"branch.{branch}.mergeoptions", "")))
    except ValueError:  # `git merge` reports the unbalanced quote
        return None
    strategies = []
    for option in options:
        name, _, value = option.partition("=")
        if name == "--strategy":
            strategies.append(value or next(options, ""))
        elif option.startswith("-s"):
            strategies.append(option[2:] or next(options, ""))
    strategies = strategies or repo.config.get("pull.twohead", "").split()
    return next((name for name in strategies if name not in _SUPPORTED_STRATEGIES), None)


def _list_removed_commits(repo: Repository, ref: str, former_tips: list[str]) -> list[str]:
    """Return what `former_tips` or the reflog of `ref` reach, and neither HEAD nor `ref` does."""
    reflog = repo.git.run("rev-list", "--walk-reflogs", ref, "--", allowed_statuses=(0, 128))
    # The commits of a deleted or renamed branch may be on any other branch.
    current = [ref] if repo.resolve_commit(ref) else ["--exclude=outpost/*", "--branches"]
    options = ("--ignore-missing", "--stdin", "--not", "HEAD", *current, "--")
    tips = reflog.stdout + encode_lines(former_tips)
    return repo.git.read_lines("rev-list", *options, stdin=tips)
