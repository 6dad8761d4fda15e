"""Sandbox mounts, and the file systems that support overlay mounts."""

import os
import re
import stat
import sys
from dataclasses import dataclass
from pathlib import Path

SANDBOX_HOME = "/home/speculate"
_SUPPORTED_FILE_SYSTEMS = frozenset({"ext3", "ext4", "xfs", "btrfs", "f2fs", "tmpfs"})
_MIN_KERNEL_VERSION = (5, 11)  # for the mount options `userxattr` and `volatile`
_MODULE_PARAMETERS_DIRECTORY = Path("/sys/module/overlay/parameters")


@dataclass(frozen=True)
class Mount:
    """A host path, `source`, that is mounted at `target` in a sandbox.

    disposable:  writable, but `source` never changes; read-only where that is unsupported
    lower:       the lower directory of an overlay, whose upper directory is `source`
    work:        with `lower`, the overlay's empty work directory, beside `source`
    changes:     with `lower`, the `source` of an earlier overlay, as a layer above `lower`
    """

    source: Path
    target: str
    writable: bool = False
    disposable: bool = False
    lower: Path | None = None
    work: Path | None = None
    changes: Path | None = None


def can_be_overlay_layer(directory: Path) -> bool:
    """Return whether Podman can use `directory` as a layer of an overlay."""
    if re.search(r'[,:\\"=]', str(directory)):  # Podman does not escape paths in mount options
        return False
    if os.getuid() == 0:
        return True
    # A rootless runtime mounts as one of the user's subordinate IDs. Its capabilities apply only
    # to files that have both the user's UID and the user's primary GID.
    return all(
        parent.stat().st_mode & stat.S_IXOTH or _is_owned_by_user(parent)
        for parent in directory.parents
    ) and _is_owned_by_user(directory)


def is_overlay_supported(directory: Path) -> bool:
    """Return whether the kernel and the file system of `directory` support our overlays."""
    if sys.platform != "linux" or not can_be_overlay_layer(directory):
        return False
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _MIN_KERNEL_VERSION:
        return False
    if os.getuid() == 0 and _is_metacopy_or_redirect_enabled():
        return False
    return _get_file_system_type(directory) in _SUPPORTED_FILE_SYSTEMS


def _is_owned_by_user(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.getuid() and status.st_gid == os.getgid()


def _is_metacopy_or_redirect_enabled() -> bool:
    """Return whether a chmod or a rename stores only a reference in the upper directory."""
    paths = [_MODULE_PARAMETERS_DIRECTORY / name for name in ("metacopy", "redirect_dir")]
    return any(path.exists() and path.read_text().startswith("Y") for path in paths)


def _get_file_system_type(directory: Path) -> str | None:
    types = {}
    for line in Path("/proc/mounts").read_bytes().splitlines():
        _, mount_point, type_name, *_ = os.fsdecode(line).split(" ")
        types[Path(mount_point.replace(r"\040", " "))] = type_name
    return next((types[path] for path in (directory, *directory.parents) if path in types), None)
