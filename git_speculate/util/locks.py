"""Advisory file locks between threads and processes. The kernel releases a dead holder's locks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from git_speculate.util.cancellation import wait_until
from git_speculate.util.errors import SpeculateError

LOCK_TIMEOUT_SECONDS = 3600  # a holder can run a git command, which has this timeout
_POLL_SECONDS = 0.01


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock `descriptor` without waiting. Return False if a conflicting lock is held."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def acquire_lock(
    descriptor: int, path: Path, *, shared: bool = False, timeout: float = LOCK_TIMEOUT_SECONDS
) -> None:
    """Lock `descriptor`, which is open on `path`, or raise after `timeout` seconds."""
    if not wait_until(lambda: try_lock(descriptor, shared=shared), timeout, _POLL_SECONDS):
        raise SpeculateError(
            "io",
            f"another process has held the lock on {path} for {timeout:g}s; "
            "resume or end that git-speculate process, then try again",
        )


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the existing file or directory at `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        acquire_lock(descriptor, path)
        yield
    finally:
        os.close(descriptor)
