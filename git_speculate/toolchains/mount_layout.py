"""The host paths that a sandbox sees, and the minimal set of mounts for them."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

import platformdirs

from git_speculate.toolchains.checkout import HostCheckout, is_in_directory
from git_speculate.toolchains.directory_cache import (
    EmptyDirectory,
    FileTreeEntry,
    Symlink,
    build_cached_file_tree,
    get_host_file_entry,
)
from git_speculate.toolchains.secret_scan import (
    find_potential_secrets,
    find_top_level_potential_secrets,
    get_sanitized_content,
)
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.mounts import Mount, can_be_overlay_layer, is_overlay_supported

logger = get_logger(__name__)

_MAX_MASK_COUNT = 1000  # each mask is a mount in every sandbox
_MAX_SYMLINK_DEPTH = 40  # Linux's limit
_KERNEL_DIRECTORIES = ("/proc/", "/sys/", "/dev/")  # a sandbox has its own

type SecretScanDepth = Literal["deep", "top", "none"]


class MountLayout:
    """The lent paths. Each appears at its real path, and symlinks are preserved.

    Directories are mounted. Single files and symlinks go into the sandbox's root file system,
    which needs no mount. Read `mounts` and `rootfs_entries` only after adding everything.
    """

    def __init__(self, checkout: HostCheckout) -> None:
        self._checkout = checkout
        self._home = Path.home().resolve()
        self._has_overlays = is_overlay_supported(checkout.root)
        self._lent_directories: dict[Path, SecretScanDepth] = {}
        self._writable_directories: set[Path] = set()
        self._root_entries: dict[Path, FileTreeEntry] = {}
        self._mounted_files: set[Path] = set()
        self._masked_paths: set[Path] = set()
        self._empty_directories: set[Path] = set()
        self._real_paths = {"/": "/"}

    def resolve_path(self, path: Path) -> Path:
        """Return the real path of `path`, and add each traversed symlink to the sandbox."""
        return Path(self._resolve_symlinks(str(path), _MAX_SYMLINK_DEPTH))

    def contains_user_data(self, directory: Path) -> bool:
        """Return whether the real path `directory` contains the user's home or repository."""
        user_paths = (self._home, self._checkout.root, self._checkout.common_dir)
        return any(is_in_directory(path, directory) for path in user_paths)

    def is_mounted(self, path: Path) -> bool:
        return not self._lent_directories.keys().isdisjoint((path, *path.parents))

    def is_writable(self, path: Path) -> bool:
        return not self._writable_directories.isdisjoint(path.parents)

    def can_overlay(self, directory: Path) -> bool:
        """Return whether `directory` can be mounted copy-on-write instead of read-only."""
        return self._has_overlays and can_be_overlay_layer(directory)

    def lend_path(
        self, path: Path, *, writable: bool = False, scan_depth: SecretScanDepth = "deep"
    ) -> None:
        """Lend the file or directory at `path`, if it exists. Writes never reach the host."""
        path = self.resolve_path(path)
        if self._checkout.contains_path(path) or str(path).startswith(_KERNEL_DIRECTORIES):
            return
        if os.path.isdir(path):
            self._lent_directories[path] = scan_depth
            if writable:
                self._writable_directories.add(path)
        elif os.path.isfile(path) and not self.is_mounted(path):
            if entry := get_host_file_entry(path):
                self._root_entries.setdefault(path, entry)
            else:
                self._mounted_files.add(path)

    def override_file(self, path: Path, content: bytes) -> None:
        """Show `content` instead of the host's file at `path`."""
        self._root_entries[self.resolve_path(path)] = content

    def mask_path(self, path: Path) -> None:
        """Show the file or directory at `path` as empty, if a mounted directory contains it."""
        self._masked_paths.add(Path(os.path.realpath(path)))

    def add_empty_directory(self, directory: Path) -> None:
        """Show `directory` as empty and writable, whatever the host has there."""
        if self._has_overlays:
            self._empty_directories.add(self.resolve_path(directory))
        else:
            self._root_entries[self.resolve_path(directory)] = EmptyDirectory()

    @cached_property
    def mounts(self) -> list[Mount]:
        """The mounts, parents first."""
        mounts: dict[Path, Mount] = {}
        for path in sorted(self._lent_directories):
            parent_mount = _find_enclosing_mount(path, mounts)
            writable = path in self._writable_directories
            if not parent_mount or (writable and not parent_mount.disposable):
                logger.debug("lending %s %s", path, "copy-on-write" if writable else "read-only")
                mounts[path] = Mount(path, str(path), disposable=writable)
        masks = self._build_mask_mounts(mounts)
        for path in self._mounted_files:
            if not _find_enclosing_mount(path, mounts):
                mounts[path] = Mount(path, str(path))
        for path in self._empty_directories:
            if not _find_enclosing_mount(path, mounts) and not self._checkout.contains_path(path):
                source = _create_placeholder(EmptyDirectory())
                mounts[path] = Mount(source, str(path), disposable=True)
        mounts.update(masks)
        return [mounts[path] for path in sorted(mounts) if not _find_enclosing_mount(path, masks)]

    @cached_property
    def rootfs_entries(self) -> dict[str, FileTreeEntry]:
        """The entries of the root file system, by relative path."""
        mounts = {Path(mount.target): mount for mount in self.mounts}
        entries = dict(self._root_entries)
        # A rootless runtime would create a mount point's parents as unwritable for the user.
        for path, mount in mounts.items():
            entries[path] = EmptyDirectory() if mount.source.is_dir() else b""
        return {
            str(path).lstrip("/"): entry
            for path, entry in entries.items()
            if not _find_enclosing_mount(path, mounts) and not self._checkout.contains_path(path)
        }

    def _resolve_symlinks(self, path: str, max_depth: int) -> str:
        if path not in self._real_paths:
            parent, name = os.path.split(path.rstrip("/"))
            parent = self._resolve_symlinks(parent or "/", max_depth)
            resolved = os.path.normpath(os.path.join(parent, name))
            is_kernel_path = resolved.startswith(_KERNEL_DIRECTORIES)
            if max_depth and not is_kernel_path and os.path.islink(resolved):
                target = os.readlink(resolved)
                self._root_entries[Path(resolved)] = Symlink(target)
                target = os.path.join(os.path.dirname(resolved), target)
                resolved = self._resolve_symlinks(target, max_depth - 1)
            self._real_paths[path] = resolved
        return self._real_paths[path]

    def _build_mask_mounts(self, mounts: dict[Path, Mount]) -> dict[Path, Mount]:
        """Return the mounts that hide or replace the private content of `mounts`."""
        masks: dict[Path, FileTreeEntry] = {}
        for path in self._iter_potential_secrets():
            content = EmptyDirectory() if path.is_dir() else get_sanitized_content(path)
            if content is not None:
                masks[path] = content
        for path in (*self._masked_paths, *self._list_private_directories()):
            if os.path.isfile(path):
                masks[path] = b""
            elif os.path.isdir(path) and not is_in_directory(self._checkout.root, path):
                masks[path] = EmptyDirectory()
        for path, entry in self._root_entries.items():
            is_override = isinstance(entry, bytes) and _find_enclosing_mount(path, mounts)
            is_readable = is_override and os.access(path, os.R_OK) and path.is_file()
            if is_readable and path.read_bytes() != entry:
                masks[path] = entry
        paths = [path for path in masks if _find_enclosing_mount(path, mounts)]
        paths = [path for path in paths if not self._checkout.contains_path(path)]
        if len(paths) > _MAX_MASK_COUNT:
            directory = Counter(path.parent for path in paths).most_common(1)[0][0]
            raise SpeculateError(
                "sandbox",
                f"cannot mask the {len(paths)} private files in the lent directories, many in "
                f"{directory}; move them, or use --mount, which masks nothing, instead of --lend",
            )
        for path in paths:
            logger.debug("withholding or replacing %s", path)
        return {path: Mount(_create_placeholder(masks[path]), str(path)) for path in paths}

    def _iter_potential_secrets(self) -> Iterator[Path]:
        deep_roots = {path for path, depth in self._lent_directories.items() if depth == "deep"}
        for directory, depth in self._lent_directories.items():
            is_scanned_by_parent = not deep_roots.isdisjoint(directory.parents)
            if depth == "deep" and not is_scanned_by_parent:
                yield from find_potential_secrets(directory)
            elif depth == "top" and not is_scanned_by_parent:
                yield from find_top_level_potential_secrets(directory)

    def _list_private_directories(self) -> list[Path]:
        """Return the repository, HOME and git-speculate's directories, which have rivals' work."""
        app = platformdirs.PlatformDirs("git-speculate")
        paths = map(Path.resolve, (app.user_cache_path, app.user_data_path, app.user_config_path))
        return [*self._checkout.worktree_roots, self._checkout.common_dir, self._home, *paths]


def _find_enclosing_mount(path: Path, mounts: dict[Path, Mount]) -> Mount | None:
    """Return the innermost of the `mounts` above `path`."""
    return next((mounts[parent] for parent in path.parents if parent in mounts), None)


def _create_placeholder(content: FileTreeEntry) -> Path:
    return build_cached_file_tree({"content": content}) / "content"
