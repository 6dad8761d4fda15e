"""Copying a directory of an overlay to the upper layer, so that it can be renamed.

The sandbox can modify the tree concurrently. So each operation is relative to a directory
descriptor, follows no symbolic link, and stays in the overlay's directories that the user owns.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def copy_up_directory(parent_fd: int, name: bytes, should_stop: Callable[[], bool]) -> None:
    """Copy up the directory `name`. No path changes, even if this raises OSError."""
    with _open_owned_directory(parent_fd, name):
        pass  # which rejects a mount point, and another user's directory
    temporary_name = f".speculate-{os.urandom(6).hex()}".encode()
    if _can_be_renamed(parent_fd, name, temporary_name):
        return
    try:
        _move_entry(parent_fd, name, parent_fd, temporary_name, should_stop)
    finally:
        # After a failure, this restores the entries that were moved.
        _move_entry(parent_fd, temporary_name, parent_fd, name, lambda: False)


def _can_be_renamed(parent_fd: int, name: bytes, temporary_name: bytes) -> bool:
    """Try a rename onto a non-empty directory. An overlay checks the source before the target."""
    os.mkdir(temporary_name, dir_fd=parent_fd)
    try:
        with _open_owned_directory(parent_fd, temporary_name) as target_fd:
            os.mkdir("filler", dir_fd=target_fd)
            try:
                os.rename(name, temporary_name, src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
            except OSError as error:
                return error.errno != errno.EXDEV
            finally:
                os.rmdir("filler", dir_fd=target_fd)
    finally:
        os.rmdir(temporary_name, dir_fd=parent_fd)
    return True


def _move_entry(
    old_parent_fd: int,
    old_name: bytes,
    new_parent_fd: int,
    new_name: bytes,
    should_stop: Callable[[], bool],
) -> None:
    """Rename an entry, which copies a file up. If that fails for a directory, move its entries."""
    if should_stop():
        raise InterruptedError
    try:
        os.rename(old_name, new_name, src_dir_fd=old_parent_fd, dst_dir_fd=new_parent_fd)
        return
    except OSError as error:
        # The directory is in the lower layer, was partly moved, or is read-only.
        if error.errno not in (errno.EXDEV, errno.ENOTEMPTY, errno.EACCES):
            raise
    with _open_owned_directory(old_parent_fd, old_name) as source_fd:
        with suppress(FileExistsError):
            os.mkdir(new_name, dir_fd=new_parent_fd)
        with _open_owned_directory(new_parent_fd, new_name) as target_fd:
            _move_entries(source_fd, target_fd, should_stop)
    os.rmdir(old_name, dir_fd=old_parent_fd)


def _move_entries(source_fd: int, target_fd: int, should_stop: Callable[[], bool]) -> None:
    status = os.fstat(source_fd)
    try:
        for directory_fd in (source_fd, target_fd):
            os.chmod(directory_fd, stat.S_IRWXU)
        for entry in map(os.fsencode, os.listdir(source_fd)):
            _move_entry(source_fd, entry, target_fd, entry, should_stop)
    finally:
        for directory_fd in (source_fd, target_fd):
            os.chmod(directory_fd, stat.S_IMODE(status.st_mode))
            os.utime(directory_fd, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def _open_owned_directory(parent_fd: int, name: bytes) -> Iterator[int]:
    directory_fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
    try:
        status = os.fstat(directory_fd)
        if status.st_dev != os.fstat(parent_fd).st_dev or status.st_uid != os.getuid():
            raise PermissionError
        yield directory_fd
    finally:
        os.close(directory_fd)
