"""Caches in the user's cache directory: small content-addressed file trees, and directory scans."""

import hashlib
import marshal
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from git_speculate.util.files import write_file_atomically

_MAX_COPY_BYTES = 1 << 20
# This is short, since a tree's hard links keep old versions of large programs on the disk.
_TREE_RETENTION_SECONDS = 3 * 24 * 3600

type FileTreeEntry = bytes | Symlink | EmptyDirectory | HostFile
type FileTree = Mapping[str, FileTreeEntry]  # keyed by relative path


class Symlink(NamedTuple):
    target: str


class EmptyDirectory(NamedTuple):
    mode: int = 0o755


class HostFile(NamedTuple):
    """One version of a host file, identified by its inode, size, modification time and mode."""

    path: Path
    stat_signature: tuple[int, int, int, int]


def ensure_cache_directory(name: str) -> Path:
    directory = platformdirs.user_cache_path("git-speculate") / name
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    return directory


def get_host_file_entry(path: Path) -> HostFile | None:
    """Return the entry for `path`, or None if it can be neither copied cheaply nor hard-linked."""
    status = path.stat()
    if not os.access(path, os.R_OK):
        return None
    if status.st_size > _MAX_COPY_BYTES:
        cache_status = ensure_cache_directory("trees").stat()
        if (status.st_dev, status.st_uid) != (cache_status.st_dev, cache_status.st_uid):
            return None
    return HostFile(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode))


def build_cached_file_tree(tree: FileTree) -> Path:
    """Return a shared directory that contains `tree`. Nothing may write to it."""
    cache_directory = ensure_cache_directory("trees")
    root = cache_directory / hashlib.sha256(repr(sorted(tree.items())).encode()).hexdigest()[:24]
    if root.exists():
        if all(os.path.lexists(f"{root}/{name}") for name, _ in _iter_entries_parents_first(tree)):
            os.utime(root)
            return root
        shutil.rmtree(root, ignore_errors=True)  # a cache cleaner has removed part of it
    for directory in cache_directory.iterdir():
        with suppress(FileNotFoundError):  # another race can remove it concurrently
            if directory.stat().st_mtime < time.time() - _TREE_RETENTION_SECONDS:
                shutil.rmtree(directory)
    temporary_directory = Path(tempfile.mkdtemp(dir=cache_directory))
    temporary_directory.chmod(0o755)
    write_file_tree(temporary_directory, tree)
    try:
        temporary_directory.rename(root)
    except OSError:  # another race built it first
        shutil.rmtree(temporary_directory)
    return root


def write_file_tree(directory: Path, tree: FileTree) -> None:
    for name, entry in _iter_entries_parents_first(tree):
        path = directory / name
        match entry:
            case bytes():
                path.write_bytes(entry)
            case Symlink(target):
                path.symlink_to(target)
            case EmptyDirectory(mode):
                path.mkdir()
                path.chmod(mode)
            case HostFile(source, _):
                if source.stat().st_size > _MAX_COPY_BYTES:
                    with suppress(OSError):  # for example, between two mounts of one file system
                        os.link(source, path)
                        continue
                shutil.copy2(source, path)


def scan_tree_cached(
    root: Path, cache_namespace: str, read_directory: Callable[[str], tuple[list[str], list[str]]]
) -> list[str]:
    """Return the results of `read_directory` under `root`, at one `stat` per unchanged directory.

    `read_directory` returns a directory's results, and the subdirectories to read next.
    """
    name = hashlib.sha256(os.fsencode(f"{cache_namespace} {root}")).hexdigest()[:16]
    cache_path = ensure_cache_directory("folders") / name
    try:  # unlike JSON and MessagePack, marshal can store a file name that is not UTF-8
        cached_records = dict(marshal.loads(cache_path.read_bytes()))
    except OSError, EOFError, ValueError, TypeError:
        cached_records = {}
    records = {}  # for each directory: its change time, results and subdirectories
    results: list[str] = []
    pending = [str(root)]
    while pending:
        directory = pending.pop()
        try:
            change_time = os.lstat(directory).st_ctime_ns
        except OSError:
            continue
        record = cached_records.get(directory)
        if record is None or record[0] != change_time:
            record = (change_time, *read_directory(directory))
        records[directory] = record
        results += record[1]
        pending += record[2]
    if records != cached_records:
        write_file_atomically(cache_path, marshal.dumps(records))
    return results


def list_directory_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, or none if it is missing or unreadable."""
    try:
        return list(os.scandir(directory))
    except OSError:
        return []


def _iter_entries_parents_first(tree: FileTree) -> Iterator[tuple[str, FileTreeEntry]]:
    """Yield each entry after its parents. Skip those below a symlink, to never write through it."""
    directories: set[str] = set()
    non_directories: set[str] = set()
    for name, entry in sorted(tree.items()):
        parents = [name[:index] for index, character in enumerate(name) if character == "/"]
        if non_directories.isdisjoint(parents):
            yield from ((path, EmptyDirectory()) for path in parents if path not in directories)
            directories.update(parents)
            (directories if isinstance(entry, EmptyDirectory) else non_directories).add(name)
            yield name, entry
