"""A pod's volumes, which are copies of a sandbox's mounts, and the listings of their sources."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from git_speculate.sandboxes.kubernetes.pod_runtime.listing import (
    DirectoryListing,
    build_directory_listing,
    compute_file_sha256,
    walk_volume,
)
from git_speculate.util.mounts import Mount

MAX_SYNC_FILE_BYTES = 1 << 30  # a larger file is not downloaded, unless `setup` created it
_SINGLE_FILE_NAME = "file"  # the volume of a file's mount is a directory with only this entry
_MIN_CACHED_HASH_FILE_BYTES = 1 << 16  # a smaller file is cheaper to hash again

# Takes the size of each changed path, and yields batches of the paths to download.
# Each batch is written to the mount's source before the next is requested.
type ChangeSelector = Callable[[Mapping[str, int]], Iterable[Iterable[str]]]


def select_all_changes(sizes: Mapping[str, int]) -> Iterable[Iterable[str]]:
    return [sizes]


@dataclass(frozen=True)
class RemoteMount(Mount):
    """A mount with the settings that reduce the cost of copying it.

    version:             changes whenever the source does; with None, it is scanned each time
    select_changes:      selects the changes to download
    get_excluded_paths:  returns the paths that `select_changes` last omitted; `recover` does too
    is_persistent:       its changes are a candidate's work, which is retained for `recover`
    """

    version: object = None
    select_changes: ChangeSelector = select_all_changes
    get_excluded_paths: Callable[[], list[str]] = list
    is_persistent: bool = False


@dataclass(frozen=True)
class PodVolume:
    """A pod's copy of `mount`."""

    index: int
    mount: RemoteMount
    nested_mounts: Mapping[str, bool]  # each mount point inside it, and whether that is a file

    @property
    def is_file(self) -> bool:
        return self.mount.source.is_file()

    @property
    def is_read_only(self) -> bool:
        return not (self.mount.writable or self.mount.disposable)

    @property
    def sub_path(self) -> str:
        return f"{self.index}/{_SINGLE_FILE_NAME}" if self.is_file else str(self.index)


def build_pod_volumes(mounts: Sequence[Mount]) -> list[PodVolume]:
    mounts_by_target = {PurePosixPath(os.path.normpath(mount.target)): mount for mount in mounts}
    volumes = []
    for index, (target, mount) in enumerate(mounts_by_target.items()):
        nested_mounts = {
            str(other_target.relative_to(target)): other_mount.source.is_file()
            for other_target, other_mount in mounts_by_target.items()
            if target in other_target.parents
        }
        remote_mount = mount if isinstance(mount, RemoteMount) else RemoteMount(**vars(mount))
        volumes.append(PodVolume(index, remote_mount, nested_mounts))
    return volumes


class ListingCache:
    """A cache of listings and file hashes, so that a file is read only once. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file_hashes: dict[object, str] = {}
        self._listings: dict[object, tuple[object, DirectoryListing]] = {}  # with their versions

    def get_listing(self, volume: PodVolume) -> DirectoryListing:
        """Return the listing of the files that `volume` must contain when its pod starts."""
        mount = volume.mount
        source = (mount.lower or mount.source).resolve()
        if mount.version is None:
            return self._build_listing(source, volume)
        key = (source, *volume.nested_mounts)
        with self._lock:
            if key not in self._listings or self._listings[key][0] != mount.version:
                self._listings[key] = (mount.version, self._build_listing(source, volume))
            return self._listings[key][1]

    def _build_listing(self, source: Path, volume: PodVolume) -> DirectoryListing:
        if volume.is_file:
            entries = [(_SINGLE_FILE_NAME, str(source), source.stat())]
        else:
            stats = walk_volume(str(source), volume.nested_mounts)
            entries = [(path, f"{source}/{path}", file_stat) for path, file_stat in stats]
        return build_directory_listing(entries, self._get_file_hash)

    def _get_file_hash(self, path: str, file_stat: os.stat_result) -> str:
        if file_stat.st_size < _MIN_CACHED_HASH_FILE_BYTES:
            return compute_file_sha256(path)
        # Each race hard-links git's packs into its own directory, which changes their ctime.
        name = os.path.basename(path) if file_stat.st_nlink > 1 else (path, file_stat.st_ctime_ns)
        key = (file_stat.st_dev, file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, name)
        if key not in self._file_hashes:
            self._file_hashes[key] = compute_file_sha256(path)
        return self._file_hashes[key]
