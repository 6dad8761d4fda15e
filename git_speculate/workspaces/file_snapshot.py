"""Snapshots of a workspace's files, which read only the paths that differ from the base."""

import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from git_speculate.repo.changes import ABSENT_MODE, PathChange, diff_trees
from git_speculate.repo.git import Git, encode_nul_terminated
from git_speculate.repo.import_limits import (
    DEFAULT_LIMIT,
    ImportLimit,
    is_file_too_large,
    stage_files_within_limit,
)
from git_speculate.repo.repository import Repository
from git_speculate.repo.worktree_snapshot import DirectoryScan, filter_untracked_paths, update_index
from git_speculate.util.files import (
    compute_blob_id,
    get_git_file_mode,
    has_same_content_and_mode,
    is_readable_or_symlink,
    is_under_any_prefix,
    restore_read_permission,
)
from git_speculate.workspaces.base import Base
from git_speculate.workspaces.protocol import WorkspaceContents

type PathChanges = Mapping[str, PathChange]


@dataclass(frozen=True)
class TrackedPaths:
    """The paths of a commit, stored as `changes` to the baseline's paths, which can be many."""

    baseline_paths: frozenset[str]
    changes: PathChanges

    def __contains__(self, path: str) -> bool:
        change = self.changes.get(path)
        return change.new_mode != ABSENT_MODE if change else path in self.baseline_paths

    def __iter__(self) -> Iterator[str]:
        return (path for path in chain(self.baseline_paths, self.changes) if path in self)


class TrackedFileSnapshot:
    """The tracked files in `directory`, taken without git. `scan` lists its changes to the base."""

    def __init__(
        self, base_directory: Path, directory: Path, scan: DirectoryScan, tracked: TrackedPaths
    ) -> None:
        self._base_directory = base_directory
        self._directory = directory
        self._scan = scan
        paths = [path for path in scan.file_fingerprints if path in tracked]
        self._digests = {path: _compute_size_and_digest(directory / path) for path in paths}

    def list_changed_paths(self, scan: DirectoryScan, tracked: TrackedPaths) -> list[str]:
        """Return the `tracked` files that were removed or modified since the snapshot."""
        old_files, new_files = self._scan.file_fingerprints, scan.file_fingerprints
        written = {path for path in new_files if old_files.get(path) != new_files[path]}
        changed = {path for path in written if path in tracked and not self._is_unchanged(path)}
        hidden = (scan.removed - self._scan.removed) | (old_files.keys() - new_files.keys())
        # A file that replaces a directory of the base hides that directory's files.
        untracked = (path for path in written if path not in tracked)
        hidden.update(path for path in untracked if (self._base_directory / path).is_dir())
        if hidden:
            unwritten = (path for path in tracked if path not in new_files)
            changed.update(path for path in unwritten if is_under_any_prefix(path, hidden))
        return sorted(changed)

    def _is_unchanged(self, path: str) -> bool:
        expected = self._digests.get(path) or _compute_size_and_digest(self._base_directory / path)
        file = self._directory / path
        return file.lstat().st_size == expected[0] and _compute_size_and_digest(file) == expected


@dataclass(frozen=True)
class TreeBuilder:
    """A writer of git trees from `directory`. It runs on the host, with its own `index_path`."""

    repo: Repository
    base: Base
    baseline: str
    directory: Path
    index_path: Path

    def write_tree(
        self,
        scan: DirectoryScan,
        commit: str,
        limit: ImportLimit,
        check_cancelled: Callable[[], None],
    ) -> WorkspaceContents:
        """Write the base with the changes in `scan` as a tree, unless that equals `commit`'s."""
        committed = diff_trees(self.repo, self.baseline, commit)
        unreadable = sorted(scan.unreadable)
        if self._has_only_committed_changes(scan, committed):
            return WorkspaceContents(None, scan.nested_repositories, unreadable)

        self.index_path.unlink(missing_ok=True)
        shutil.copyfile(self.base.skip_worktree_index, self.index_path)
        git = self.repo.create_hardened_git(self.directory, self.index_path)
        tracked, written = self.base.tracked_paths, scan.file_fingerprints.keys()
        hidden = scan.removed | written  # a file hides a directory of the same name
        deleted = [path for path in tracked - written if is_under_any_prefix(path, hidden)]
        update_index(git, "--force-remove", deleted)
        edited, ignored = self._partition_written_paths(git, scan, committed)
        for path in edited:
            restore_read_permission(self.directory / path)
        update_index(git, "--no-skip-worktree", [path for path in edited if path in tracked])
        # The commit's files are already within the limits, and must not count against `limit`.
        in_commit = [path for path in edited if path in committed]
        uncommitted = [path for path in edited if path not in committed]
        unsaved = stage_files_within_limit(git, in_commit, tracked, DEFAULT_LIMIT, check_cancelled)
        restored = [*unsaved, *self._iter_committed_setup_changes(scan, committed)]
        _restore_index_entries(git, restored, committed)
        unsaved += stage_files_within_limit(git, uncommitted, tracked, limit, check_cancelled)

        tree = git.read_text("write-tree")
        is_same = tree == self.repo.resolve_tree(commit)
        ignored += scan.nested_repositories
        return WorkspaceContents(None if is_same else tree, ignored, unsaved + unreadable)

    def _has_only_committed_changes(self, scan: DirectoryScan, committed: PathChanges) -> bool:
        """Return whether `scan` has exactly the `committed` changes, without reading an index."""
        written = {path for path, change in committed.items() if change.new_mode != ABSENT_MODE}
        if scan.file_fingerprints.keys() != written or scan.removed != committed.keys() - written:
            return False
        return all(
            get_git_file_mode(self.directory / path) == committed[path].new_mode
            and self._has_blob_id(self.directory / path, committed[path].new_oid)
            for path in written
        )

    def _has_blob_id(self, file: Path, blob_id: str) -> bool:
        can_hash = is_readable_or_symlink(file) and not is_file_too_large(file)
        return can_hash and compute_blob_id(file, self.repo.object_format) == blob_id

    def _partition_written_paths(
        self, git: Git, scan: DirectoryScan, committed: PathChanges
    ) -> tuple[list[str], list[str]]:
        """Return the written paths that belong in the tree, and those that are ignored."""
        edited, new = [], []
        modified_by_setup = set(self.base.manifest.modified)
        for path in scan.file_fingerprints:
            if path in committed:
                edited.append(path)
            elif path not in self.base.tracked_paths:
                new.append(path)
            # An agent that runs the installer again rewrites a lock file with setup's content.
            elif path not in modified_by_setup or not has_same_content_and_mode(
                self.directory / path, self.base.tree_directory / path
            ):
                edited.append(path)
        preexisting = self.base.preexisting_paths
        untracked = filter_untracked_paths(git, new)
        added = {path for path in untracked if not is_under_any_prefix(path, preexisting)}
        return [*edited, *added], [path for path in new if path not in added]

    def _iter_committed_setup_changes(
        self, scan: DirectoryScan, committed: PathChanges
    ) -> Iterator[str]:
        """Yield the files that `setup` modified and the agent committed without writing them."""
        for path in committed.keys() & self.base.manifest.modified:
            is_touched = path in scan.file_fingerprints or is_under_any_prefix(path, scan.removed)
            base_file = self.base.tree_directory / path
            if not is_touched and self._has_blob_id(base_file, committed[path].new_oid):
                yield path


def _compute_size_and_digest(path: Path) -> tuple[int, bytes]:
    """Fingerprint the file or symlink at `path`. An unreadable one matches no readable one."""
    try:
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return status.st_size, os.readlink(bytes(path))
        with path.open("rb") as file:
            return status.st_size, hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return -1, b""


def _restore_index_entries(git: Git, paths: list[str], changes: PathChanges) -> None:
    """Set the index entries of `paths` to their new side in `changes`."""
    if entries := [f"{changes[path].new_mode} {changes[path].new_oid}\t{path}" for path in paths]:
        git.run("update-index", "-z", "--index-info", stdin=encode_nul_terminated(entries))
