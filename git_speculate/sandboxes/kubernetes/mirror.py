"""The download of a pod's changes into a host directory. All data from the pod is untrusted."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from git_speculate.sandboxes.kubernetes.pod_runtime.listing import EntryKind, ListingEntry
from git_speculate.sandboxes.kubernetes.pod_runtime.rpc import RpcConnection, RpcError
from git_speculate.sandboxes.kubernetes.pod_session import PodSession
from git_speculate.sandboxes.kubernetes.volumes import ChangeSelector
from git_speculate.util.files import is_under_any_prefix, iter_path_prefixes, remove_path

_MAX_BATCH_FILE_COUNT = 5000  # an interrupted download resumes after its last complete batch
_ByteCount = Annotated[int, msgspec.Meta(ge=0)]


class VolumeMirror(NamedTuple):
    """The host `directory` that receives a volume's changes. `PodRecord` stores it as an array.

    With `lower_directory`, it contains only the differences, like an overlay's upper directory.
    A socket marks a deleted path, since creating an overlay's whiteout requires privileges.
    No symlink is followed, and nothing under `nested_mount_paths` is modified.
    """

    volume_index: int
    directory: str
    lower_directory: str | None
    nested_mount_paths: list[str]
    excluded_paths: list[str]  # from `RemoteMount.get_excluded_paths`

    def receive_change(self, rpc: RpcConnection, path: str, max_bytes: int) -> None:
        """Receive the change to `path` from `rpc`, and apply it atomically."""
        is_normalized = not {"", ".", ".."} & set(path.split("/"))
        mount_paths = {mount_path.casefold() for mount_path in self.nested_mount_paths}
        if not is_normalized or is_under_any_prefix(path.casefold(), mount_paths):
            raise RpcError(f"it sent the path {path!r}, which is outside its volume")
        try:
            entry = msgspec.convert(rpc.receive_message(), ListingEntry | None)
            if entry and self._receive_to_temporary_path(rpc, entry, max_bytes):
                self._apply_entry(path, entry)
        except msgspec.ValidationError, ValueError, OverflowError:
            raise RpcError(f"it sent an invalid entry for {path}") from None
        finally:
            remove_path(self._temporary_path)

    @property
    def _temporary_path(self) -> Path:
        directory = Path(self.directory)
        return directory.with_name(f".{directory.name}.incoming")

    def _receive_to_temporary_path(
        self, rpc: RpcConnection, entry: ListingEntry, max_bytes: int
    ) -> bool:
        """Return False if a command modified the file during the transfer."""
        path = self._temporary_path
        remove_path(path)  # a crash may have left it
        if entry.kind in (EntryKind.DIRECTORY, EntryKind.DELETED):
            return True
        is_consistent = True
        if entry.kind == EntryKind.SYMLINK:
            path.symlink_to(entry.content)
        elif entry.kind == EntryKind.FILE:
            with path.open("xb") as file:
                rpc.receive_file(file, max_bytes)
            path.chmod(entry.mode & 0o777 | stat.S_IRUSR)
            is_consistent = bool(rpc.receive_message())
        else:
            raise ValueError(entry.kind)
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        return is_consistent

    def _apply_entry(self, path: str, entry: ListingEntry) -> None:
        for parent in reversed(list(iter_path_prefixes(os.path.dirname(path)))):
            self._ensure_directory(parent)
        target = Path(self.directory, path)
        if entry.kind == EntryKind.DIRECTORY:
            self._ensure_directory(path)
            target.chmod(entry.mode & 0o777 | stat.S_IRWXU)
            return
        if entry.kind == EntryKind.DELETED:
            if not self._get_lower_file_type(path):
                remove_path(target)
                return
            _create_whiteout(self._temporary_path)
        if _get_file_type(target) == stat.S_IFDIR:
            remove_path(target)
        self._temporary_path.replace(target)

    def _ensure_directory(self, path: str) -> None:
        target = Path(self.directory, path)
        if (upper_type := _get_file_type(target)) == stat.S_IFDIR:
            return
        lower_type = self._get_lower_file_type(path)
        if not (upper_type or lower_type):
            target.mkdir()
            return
        replacement = self._temporary_path.with_suffix(".directory")
        remove_path(replacement)
        replacement.mkdir()
        if lower_type == stat.S_IFDIR:
            if upper_type:  # it hid the lower directory's entries, which must stay hidden
                for name in os.listdir(f"{self.lower_directory}/{path}"):
                    _create_whiteout(replacement / name)
        elif lower_type:
            with suppress(OSError):  # the directory's entries also imply the lower file's deletion
                os.setxattr(replacement, "user.overlay.opaque", b"y")
        target.unlink(missing_ok=True)
        replacement.rename(target)

    def _get_lower_file_type(self, path: str) -> int:
        """Return the type of `path` in `lower_directory`, or 0 if absent or behind a symlink."""
        lower = self.lower_directory
        parents = iter_path_prefixes(os.path.dirname(path))
        if lower and all(_get_file_type(Path(lower, parent)) == stat.S_IFDIR for parent in parents):
            return _get_file_type(Path(lower, path))
        return 0


def download_pod_changes(
    session: PodSession, mirrors: list[VolumeMirror], change_selectors: Sequence[ChangeSelector]
) -> bool:
    """Download the changes that each mirror's selector yields. Return whether the pod has any."""
    if not mirrors:
        return False
    with session.open_request("changes", numbers=[item.volume_index for item in mirrors]) as rpc:
        try:
            changes = msgspec.convert(rpc.receive_message(), list[dict[str, _ByteCount]])
        except msgspec.ValidationError:
            raise RpcError("it sent an invalid list of changes") from None
    for mirror, select_changes, sizes in zip(mirrors, change_selectors, changes, strict=True):
        for paths in select_changes(sizes):
            # Sorting puts a directory before its entries, and git's objects before its refs.
            for batch in batched(sorted(paths), _MAX_BATCH_FILE_COUNT, strict=False):
                with session.open_request("send", number=mirror.volume_index, paths=batch) as rpc:
                    for path in batch:
                        mirror.receive_change(rpc, path, sizes[path])
                    rpc.send_message("received")
                    rpc.receive_message()
    return any(changes)


def _get_file_type(path: Path) -> int:
    """Return the S_IFMT bits of `path`, or 0 if it does not exist."""
    try:
        return stat.S_IFMT(path.lstat().st_mode)
    except FileNotFoundError, NotADirectoryError:
        return 0


def _create_whiteout(path: Path) -> None:
    os.mknod(path, stat.S_IFSOCK | 0o600)  # not a FIFO: git would block on one named .gitignore
