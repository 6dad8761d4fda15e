"""Detection of a sandbox's file changes from metadata alone, and their conversion to a tree.

`git add` is not used, since it runs git in nested repositories.
"""

import json
import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from git_speculate.repo.git import Git
from git_speculate.repo.import_limits import (
    ImportLimit,
    is_file_too_large,
    stage_files_within_limit,
)
from git_speculate.util.files import (
    compute_blob_id,
    is_readable_or_symlink,
    is_under_any_prefix,
    walk_directory,
)

_OPAQUE_MARKER = ".wh..wh..opq"  # fuse-overlayfs creates this as well as the attribute
_OPAQUE_ATTRIBUTES = {"trusted.overlay.opaque", "user.overlay.opaque", "user.fuseoverlayfs.opaque"}
_PREEXISTING_FILES_RECORD = "foreign.json"


@dataclass
class DirectoryScan:
    """The entries of a workspace's directory, classified by their effect on a commit.

    file_fingerprints:    the written files, each with a hash that changes when the file does
    removed:              paths under which the base's files are hidden or deleted
    special_files:        whiteouts, sockets and other entries that git cannot store
    nested_repositories:  nested .git entries, whose config git on the host would apply
    unreadable:           paths that cannot be examined or listed
    """

    file_fingerprints: dict[str, int] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    special_files: list[str] = field(default_factory=list)
    nested_repositories: list[str] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)

    def get_changes_since(self, previous_scan: DirectoryScan) -> DirectoryScan:
        """Subtract `previous_scan`, for a plain workspace, which has every file from the start."""
        old, new = previous_scan.file_fingerprints, self.file_fingerprints
        old_repositories = previous_scan.nested_repositories
        missing = old.keys() - new.keys()
        return DirectoryScan(
            {path: value for path, value in new.items() if old.get(path) != value},
            {path for path in missing if not is_under_any_prefix(path, self.unreadable)},
            self.special_files,
            [path for path in self.nested_repositories if path not in old_repositories],
            self.unreadable - previous_scan.unreadable,
        )


def scan_workspace_directory(
    root: Path, *, layered: bool, restore_permissions: bool = True
) -> DirectoryScan:
    """Classify the entries under `root`, which is an overlay's upper directory if `layered`."""
    scan = DirectoryScan()
    for path, entry in walk_directory(
        root,
        skipped_name=".git",
        restore_permissions=restore_permissions,
        on_unreadable=scan.unreadable.add,
    ):
        try:
            status = entry.stat(follow_symlinks=False)
        except OSError:
            scan.unreadable.add(path)
            continue
        is_whiteout = stat.S_ISCHR(status.st_mode)
        if entry.name.lower() == ".git" and not is_whiteout:
            if path != ".git":
                scan.nested_repositories.append(path)
        elif stat.S_ISDIR(status.st_mode):
            if layered and _is_opaque_directory(entry.path):
                scan.removed.add(path)
        elif entry.name == _OPAQUE_MARKER and os.path.dirname(path) in scan.removed:
            scan.special_files.append(path)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            metadata = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            scan.file_fingerprints[path] = hash(metadata)
        else:
            scan.removed.add(path)
            scan.special_files.append(path)
    return scan


class PreexistingFiles(NamedTuple):
    """The files that a workspace had before its agent started, saved to survive a crash."""

    untracked: list[str] = []  # paths under which nothing is the agent's
    dependencies: list[str] = []  # those of them that are copies of what the user has installed
    lent: list[str] = []  # the files from .worktreeinclude
    modified: dict[str, str] = {}  # the tracked files that `setup` changed, with their blob ids

    def save_record(self, scratch_directory: Path) -> None:
        scratch_directory.mkdir(parents=True, exist_ok=True)
        (scratch_directory / _PREEXISTING_FILES_RECORD).write_text(json.dumps(self._asdict()))

    @classmethod
    def load_record(cls, scratch_directory: Path) -> PreexistingFiles:
        try:
            return cls(**json.loads((scratch_directory / _PREEXISTING_FILES_RECORD).read_text()))
        except OSError, ValueError:
            return cls()

    def is_unchanged_since_setup(self, root: Path, path: str, object_format: str) -> bool:
        """Return whether the tracked file `path` has the content that `setup` gave it."""
        file = root / path
        if path not in self.modified or not is_readable_or_symlink(file) or is_file_too_large(file):
            return False
        return compute_blob_id(file, object_format) == self.modified[path]


class TreeSnapshot(NamedTuple):
    """A tree of a worktree's files, except the ignored ones."""

    tree: str
    unsaved_paths: list[str]  # those that are too large or unreadable, and so not in the tree


class WorktreeEdits(NamedTuple):
    """The differences between a worktree's files and its index."""

    modified: list[str]
    deleted: list[str]
    untracked: list[str]  # not the ignored ones


def list_skip_worktree_paths(git: Git) -> list[str]:
    """Return the files that a layered workspace left in its base."""
    records = git.read_records("ls-files", "-z", "-t")
    return [record[2:] for record in records if record.startswith("S")]


def update_index(git: Git, flag: str, paths: list[str]) -> None:
    git.run_on_paths("update-index", flag, paths=paths)


def filter_untracked_paths(git: Git, paths: list[str]) -> list[str]:
    """Return those of `paths` that are neither in the index nor ignored."""
    if not paths:
        return []
    # A nested repository is listed as one directory, but its files count as ordinary files.
    records = git.read_records("ls-files", "-z", "--others", "--exclude-standard")
    untracked = {path.removesuffix("/") for path in records}
    return [path for path in paths if is_under_any_prefix(path, untracked)]


def find_worktree_edits(git: Git, scan: DirectoryScan) -> WorktreeEdits:
    """Compare the files in `scan` with the index of `git`, which must be a temporary one."""
    files = scan.file_fingerprints
    written_paths = [path for path in list_skip_worktree_paths(git) if path in files]
    update_index(git, "--no-skip-worktree", written_paths)
    changed_paths = git.read_records("diff-files", "-z", "--name-only", "--ignore-submodules")
    missing_paths = [path for path in changed_paths if path not in files]
    return WorktreeEdits(
        modified=[path for path in changed_paths if path in files],
        deleted=[path for path in missing_paths if not is_under_any_prefix(path, scan.unreadable)],
        untracked=filter_untracked_paths(git, list(files)),
    )


def write_tree_snapshot(git: Git, edits: WorktreeEdits, limit: ImportLimit) -> TreeSnapshot:
    """Apply `edits` to the index of `git`, up to `limit`, and write it as a tree."""
    update_index(git, "--force-remove", edits.deleted)
    paths = [*edits.modified, *edits.untracked]
    unsaved_paths = stage_files_within_limit(git, paths, set(edits.modified), limit)
    return TreeSnapshot(git.read_text("write-tree"), unsaved_paths)


def _is_opaque_directory(directory: str) -> bool:
    """Return whether `directory` was deleted and recreated, and so hides the lower layer's."""
    with suppress(OSError):
        names = _OPAQUE_ATTRIBUTES.intersection(os.listxattr(directory))
        return any(os.getxattr(directory, name) == b"y" for name in names)
    return False
