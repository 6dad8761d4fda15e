"""Directory listings: the format in which the hub stores a directory, as blobs by SHA-256."""

from __future__ import annotations

import hashlib
import io
import json
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from git_speculate.sandboxes.kubernetes.pod_runtime.rpc import RpcConnection

# A path beyond these limits could not be created or removed under the host's directory.
_MAX_PATH_BYTES = 3000
_MAX_PATH_DEPTH = 250


class EntryKind:
    """The wire values of `ListingEntry.kind`."""

    FILE = "file"
    SYMLINK = "link"
    DIRECTORY = "folder"
    DELETED = "gone"


class ListingEntry(NamedTuple):
    """The metadata of one path."""

    kind: str
    mode: int = 0
    mtime_ns: int = 0  # git's index and build tools depend on it
    content: str = ""  # a symlink's target or, in a listing, a file's SHA-256


class DirectoryListing(NamedTuple):
    """The `digest` of a serialized listing, and each blob's path or bytes by its digest."""

    digest: str
    sources: Mapping[str, str | bytes]


def walk_volume(root: str, skipped_paths: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative path and stat of each file, symlink and directory under `root`.

    Directories are entered in reverse order, so that git's refs are scanned before its objects.
    """
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            names = sorted(os.listdir(f"{root}/{prefix}"))
        except (FileNotFoundError, NotADirectoryError):  # a running command has removed it
            continue
        for path in (prefix + name for name in names):
            is_too_long = len(os.fsencode(path)) > _MAX_PATH_BYTES
            if path in skipped_paths or is_too_long or path.count("/") > _MAX_PATH_DEPTH:
                continue
            try:
                file_stat = os.lstat(f"{root}/{path}")
            except (FileNotFoundError, NotADirectoryError):
                continue
            if stat.S_IFMT(file_stat.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                yield path, file_stat
            if stat.S_ISDIR(file_stat.st_mode):
                pending.append(f"{path}/")


def build_entry(path: str, file_stat: os.stat_result) -> ListingEntry:
    mode = file_stat.st_mode & 0o777
    if stat.S_ISDIR(file_stat.st_mode):
        return ListingEntry(EntryKind.DIRECTORY, mode)
    if stat.S_ISLNK(file_stat.st_mode):
        return ListingEntry(EntryKind.SYMLINK, 0, file_stat.st_mtime_ns, os.readlink(path))
    return ListingEntry(EntryKind.FILE, mode, file_stat.st_mtime_ns)


def compute_file_sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def build_directory_listing(
    scanned_paths: Iterable[tuple[str, str, os.stat_result]],
    hash_file: Callable[[str, os.stat_result], str],
) -> DirectoryListing:
    """Build a listing of `scanned_paths`, each with its name in the listing, path and stat."""
    entries = {}
    sources: dict[str, str | bytes] = {}
    for name, path, file_stat in scanned_paths:
        entry = build_entry(path, file_stat)
        if entry.kind == EntryKind.FILE:
            entry = entry._replace(content=hash_file(path, file_stat))
            sources[entry.content] = path
        entries[name] = entry
    data = json.dumps(entries, sort_keys=True).encode()
    digest = hashlib.sha256(data).hexdigest()
    sources[digest] = data
    return DirectoryListing(digest, sources)


def parse_directory_listing(data: bytes) -> dict[str, ListingEntry]:
    return {path: ListingEntry(*fields) for path, fields in json.loads(data).items()}


def upload_blobs(rpc: RpcConnection, sources: Mapping[str, str | bytes]) -> None:
    """Complete a `store` request, by sending those of `sources` that the hub does not have."""
    rpc.send_message(list(sources))
    for digest in rpc.receive_message():
        source = sources[digest]
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            rpc.send_file(file)
    rpc.receive_message()
