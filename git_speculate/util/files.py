"""File operations that follow no symbolic link, since a sandbox may have created any."""

import os
import re
import stat
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
lazy import filecmp
lazy import hashlib
lazy import shutil

from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

_COMMAND_TIMEOUT_SECONDS = 3600  # for copying or deleting millions of files
_MAX_ERROR_LENGTH = 1000


def read_user_file(path: Path, max_bytes: int) -> str:
    """Return the UTF-8 text of `path`, which may have a byte-order mark or CRLF line endings."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_bytes + 1)
    except UnicodeError:
        raise SpeculateError("config", f"{path} is not UTF-8; save it with that encoding") from None
    except OSError as error:
        raise SpeculateError("config", f"cannot read {path}: {error.strerror}") from None
    if len(text) > max_bytes:
        message = f"{path} is over the limit of {max_bytes >> 20} MiB; shorten it"
        raise SpeculateError("config", message)
    return text


def walk_directory(
    root: Path,
    *,
    skipped_name: str | None = None,
    restore_permissions: bool = True,
    on_unreadable: Callable[[str], None] = lambda _: None,
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield each entry under `root` with its relative path, parents first.

    A directory named `skipped_name` is not entered. With `restore_permissions`, the owner's
    permissions are first restored on a directory that lacks them.
    """
    pending = [""]
    while pending:
        prefix = pending.pop()
        directory = f"{root}/{prefix}"
        if restore_permissions and not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
            with suppress(OSError):
                os.chmod(directory, os.stat(directory).st_mode | stat.S_IRWXU)
        try:
            entries = list(os.scandir(directory))
        except OSError:
            if not prefix:
                raise
            on_unreadable(prefix.removesuffix("/"))
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and entry.name.lower() != skipped_name:
                pending.append(f"{prefix}{entry.name}/")
            yield prefix + entry.name, entry


def iter_path_prefixes(path: str) -> Iterator[str]:
    """Yield the relative `path`, then each of its parent directories."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def is_under_any_prefix(path: str, prefixes: Set[str]) -> bool:
    return not prefixes.isdisjoint(iter_path_prefixes(path))


def has_no_symlink_parent(path: Path) -> bool:
    return os.path.realpath(path.parent) == str(path.parent)


def is_readable_or_symlink(path: Path) -> bool:
    return os.access(path, os.R_OK) or path.is_symlink()


def restore_read_permission(path: Path) -> None:
    """Make `path` readable by its owner, if that is the current user."""
    with suppress(OSError):
        if not is_readable_or_symlink(path):
            path.chmod(path.stat().st_mode | stat.S_IRUSR)


def compute_blob_id(path: Path, object_format: str) -> str:
    """Return git's object id for the file or symlink at `path`, ignoring git attributes."""
    status = path.lstat()
    digest = hashlib.new(object_format, b"blob %d\0" % status.st_size)
    if stat.S_ISLNK(status.st_mode):
        digest.update(os.readlink(bytes(path)))
        return digest.hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def get_git_file_mode(path: Path) -> str:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return "120000"
    return "100755" if mode & stat.S_IXUSR else "100644"


def has_same_content_and_mode(path: Path, original: Path) -> bool:
    """Return whether git would see no difference between `path` and `original`."""
    with suppress(OSError):
        has_same_mode = get_git_file_mode(path) == get_git_file_mode(original)
        if has_same_mode and has_no_symlink_parent(original):
            if path.is_symlink():
                return path.readlink() == original.readlink()
            filecmp.clear_cache()  # the cache trusts modification times
            return filecmp.cmp(path, original, shallow=False)
    return False


def resolve_git_dir(checkout: Path) -> Path | None:
    """Return the git directory that `checkout`/.git is or points to. It need not exist."""
    entry = checkout / ".git"
    try:
        if entry.is_dir():
            return entry.resolve()
        target = os.fsdecode(entry.read_bytes()).removeprefix("gitdir: ").removesuffix("\n")
        return (checkout / target).resolve()
    except OSError, ValueError:
        return None


def remove_path(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    if _run_command("rm", "-rf", path).returncode == 0:
        return
    _run_command("chmod", "-R", "u+rwX", path)
    process = _run_command("rm", "-rf", path)
    is_rootless = sys.platform == "linux" and os.getuid() != 0 and shutil.which("podman")
    if process.returncode and is_rootless:
        # A rootless overlay leaves files that belong to one of the user's subordinate ids.
        unshare = ("env", "-u", "CONTAINER_HOST", "podman", "unshare")
        process = _run_command(*unshare, "rm", "-rf", path)
    _check_exit_status(process)


def copy_directory_contents(source: Path, target: Path) -> None:
    """Copy the entries of `source` into `target`, by reflink if the file system supports it."""
    target.mkdir(parents=True, exist_ok=True)
    reflink = "-c" if sys.platform == "darwin" else "--reflink=auto"
    _check_exit_status(_run_command("cp", "-a", reflink, f"{source}/.", target))


def rewrite_embedded_paths(paths: Iterable[Path], path_mapping: Mapping[Path, Path]) -> None:
    """Apply `path_mapping` to the text files and symlink targets under `paths`."""
    targets = {bytes(old): bytes(new) for old, new in path_mapping.items()}
    longest_first = sorted(targets, key=len, reverse=True)
    pattern = re.compile(rb"(%s)(?![\w.-])" % b"|".join(map(re.escape, longest_first)))

    def get_new_path(match: re.Match[bytes]) -> bytes:
        return targets[match[1]]

    for path in paths:
        if not has_no_symlink_parent(path) or path.is_symlink() or not path.exists():
            continue
        for _, entry in list(walk_directory(path)) if path.is_dir() else ():
            if entry.is_symlink() and pattern.match(target := os.readlink(os.fsencode(entry))):
                os.unlink(entry)
                os.symlink(pattern.sub(get_new_path, target, count=1), entry)
        grep = _run_command("grep", "-rlIF", "--null", *(f"-e{old}" for old in path_mapping), path)
        for file in map(Path, os.fsdecode(grep.stdout).split("\0")[:-1]):
            file.chmod(file.stat().st_mode | stat.S_IWUSR)
            file.write_bytes(pattern.sub(get_new_path, file.read_bytes()))


def measure_disk_usage(path: Path) -> int:
    fields = _run_command("du", "-sk", path).stdout.split()
    return int(fields[0]) * 1024 if fields else 0


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield an unused path beside `path`, and rename it to `path` unless the block raises."""
    # `git fsck` ignores this prefix, and `git gc` prunes it.
    temporary_path = path.with_name(f"tmp_obj_{os.urandom(6).hex()}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except BaseException:
        remove_path(temporary_path)
        raise


def write_file_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with `data`, so that a concurrent reader sees the old or the new content."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_file_durably(path: Path, data: bytes, *, mode: int = 0o666) -> None:
    """Replace `path` with `data`, so that a power loss leaves the old or the new content."""
    with (
        replace_atomically(path) as temporary_path,
        open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as file,
    ):
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    fsync_directory(path.parent)


def fsync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _run_command(*command: str | Path) -> subprocess.CompletedProcess[bytes]:
    description = " ".join(map(str, command))
    try:
        process = subprocess.run(
            command,
            input=b"",
            capture_output=True,
            start_new_session=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        message = f"`{description}` timed out after {_COMMAND_TIMEOUT_SECONDS:g}s"
        raise SpeculateError("io", f"{message}; check that the file system responds") from None
    logger.debug("%s: status %d", description, process.returncode)
    return process


def _check_exit_status(process: subprocess.CompletedProcess[bytes]) -> None:
    if process.returncode:
        stderr = process.stderr.decode(errors="replace").strip()
        raise SpeculateError("io", stderr[:_MAX_ERROR_LENGTH])
