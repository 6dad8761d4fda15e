"""Batched reads of blobs, and durable writes of objects and refs.

The merge guard imports this module, so dulwich is imported lazily.
"""

import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

lazy from dulwich.file import FileLocked
lazy from dulwich.object_format import get_object_format
lazy from dulwich.objects import Blob, Commit, ObjectID, ShaFile, Tree
lazy from dulwich.reflog import format_reflog_line
lazy from dulwich.refs import DiskRefsContainer, Ref

from git_speculate.repo.git import GitError, encode_lines, encode_revision_range
from git_speculate.repo.repository import Repository
from git_speculate.util.cancellation import wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import fsync_directory, write_file_durably
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

REGULAR_FILE_MODE = 0o100644
TREE_MODE = 0o040000
_REF_LOCK_TIMEOUT_SECONDS = 3
_MAX_MISSING_OBJECT_RETRIES = 4


def read_blobs(repo: Repository, object_names: Sequence[str]) -> list[bytes]:
    """Return the content of each of `object_names`, which is empty if it does not exist.

    Raise GitError if an object exists but cannot be read or fetched.
    """
    contents = {}
    # A diff gives an id of zeros for a missing file, and a partial clone would try to fetch that.
    if names := [name for name in object_names if name.strip("0")]:
        process = repo.git.run("cat-file", "--batch", "--buffer", stdin=encode_lines(names))
        output = io.BytesIO(process.stdout)
        for name in names:
            size = output.readline().rstrip().rpartition(b" ")[2]
            if size.isdigit():
                contents[name] = output.read(int(size))
                output.readline()  # git appends a newline
    return [contents.get(name, b"") for name in object_names]


def retry_on_missing_object[T](operation: Callable[[], T]) -> T:
    """Call `operation`, and again if a concurrent prune may have deleted its new objects."""
    for _ in range(_MAX_MISSING_OBJECT_RETRIES):
        try:
            return operation()
        except GitError as error:
            if not error.may_be_caused_by_prune:
                raise
            logger.debug("retrying after a possible prune: %s", error)
    return operation()


class ObjectStore:
    """A writer of objects and refs, which starts no git process wherever dulwich is safe."""

    def __init__(self, repo: Repository) -> None:
        self.repo = repo
        self._object_format = get_object_format(repo.object_format)
        self._refs = DiskRefsContainer(repo.common_dir)
        self._refs_lock = threading.Lock()  # dulwich's cache of packed refs is not thread-safe
        # `protect_from_prune` writes these again if a prune has deleted them.
        self._recent_objects: deque[tuple[Path, ShaFile]] = deque(maxlen=32)

    def write_blob(self, data: bytes) -> str:
        return self._write_object(Blob.from_string(data))

    def write_tree(self, entries: Mapping[str, tuple[int, str]]) -> str:
        """Write a tree from `entries`, which maps each name to its mode and object id."""
        tree = Tree()
        tree.object_format = self._object_format
        for name, (mode, oid) in entries.items():
            tree.add(name.encode(), mode, _encode_oid(oid))
        return self._write_object(tree)

    def write_commit(
        self, tree: str, parents: Sequence[str], message: str, *, author_time: float | None = None
    ) -> str:
        commit = Commit()
        commit.tree = _encode_oid(tree)
        commit.parents = [_encode_oid(parent) for parent in parents]
        commit.author = commit.committer = self.repo.committer_identity.encode()
        commit.author_time = int(author_time or time.time())
        commit.commit_time = int(time.time())
        commit.author_timezone = commit.commit_timezone = 0
        commit.message = f"{message}\n".encode()
        return self._write_object(commit)

    def protect_from_prune(self, commit: str, parent: str | None) -> None:
        """Protect the objects in `parent..commit` from `git gc`, after a ref points to `commit`.

        `git gc --prune=now` lists what is reachable, and then deletes every other loose object,
        even one that has since become reachable. It keeps a pack that is newer than the ref.
        """
        is_gc_running = (self.repo.common_dir / "gc.pid").exists()
        revisions = encode_revision_range([commit], *filter(None, [parent]))
        options = ("-q", "--revs", "--non-empty", f"{self.repo.common_dir}/objects/pack/pack")

        def restore_objects() -> None:
            for path, git_object in self._recent_objects.copy():
                _write_loose_object(path, git_object)
            if is_gc_running:
                self.repo.git.run("pack-objects", *options, stdin=revisions)

        retry_on_missing_object(restore_objects)

    def set_ref_and_verify(self, ref: str, commit: str, baseline: str) -> None:
        """Set `ref` to `commit`. Raise GitError if an object in `baseline..commit` was pruned."""
        self.set_ref(ref, commit)
        self.protect_from_prune(commit, baseline)
        self.repo.git.run("rev-list", "--objects", "--quiet", commit, f"^{baseline}")

    def read_ref(self, ref: str) -> str | None:
        if self.repo.is_reftable:
            return self.repo.list_refs(ref).get(ref)
        with self._refs_lock:
            value = self._refs.read_ref(Ref(os.fsencode(ref)))
        return value.decode() if value else None

    def compare_and_swap_ref(
        self, ref: str, expected_oid: str | None, new_oid: str | None, reflog_message: str
    ) -> bool:
        """Set `ref` to `new_oid`, or return False if it is not `expected_oid`. None is no ref."""
        message = f"speculate: {reflog_message}"
        if self.repo.is_reftable:  # which dulwich misreads, and loses writes to
            return self._swap_ref_with_git(ref, expected_oid, new_oid, message)
        lock_file = f"{self.repo.common_dir}/{ref}.lock"
        is_swapped = False

        def try_swap() -> bool:
            nonlocal lock_file, is_swapped
            try:
                is_swapped = self._swap_ref_file(ref, expected_oid, new_oid, message)
                return True
            except FileLocked as error:
                lock_file = os.fsdecode(error.lockfilename)
            except FileNotFoundError:  # git is packing refs, and has removed the directory
                pass
            return False

        if not wait_until(try_swap, _REF_LOCK_TIMEOUT_SECONDS, interval=0.01):
            hint = "if no git command is running, delete that file and try again"
            raise SpeculateError("state", f"{ref} is locked by {lock_file}; {hint}")
        return is_swapped

    def set_ref(self, ref: str, new_oid: str, reflog_message: str = "keep") -> None:
        """Set `ref`, which only the caller writes, to `new_oid`."""
        while (old_oid := self.read_ref(ref)) != new_oid:
            if self.compare_and_swap_ref(ref, old_oid, new_oid, reflog_message):
                return

    def remove_stale_ref_locks(self, *refs: str) -> None:
        """Remove the locks on and under `refs`. The caller must know that their holder is dead."""
        if self.repo.is_reftable:  # it has one lock for all refs, which any process may hold
            return
        for path in (self.repo.common_dir / ref for ref in refs):
            for lock_file in (Path(f"{path}.lock"), *path.glob("**/*.lock")):
                with suppress(FileNotFoundError, NotADirectoryError):
                    lock_file.unlink()

    def _write_object(self, git_object: ShaFile) -> str:
        oid = git_object.get_id(self._object_format).decode()
        path = self.repo.common_dir / "objects" / oid[:2] / oid[2:]
        self._recent_objects.append((path, git_object))
        _write_loose_object(path, git_object)
        return oid

    def _swap_ref_file(
        self, ref: str, expected_oid: str | None, new_oid: str | None, message: str
    ) -> bool:
        name = Ref(os.fsencode(ref))
        old, new = _encode_oid(expected_oid or ""), _encode_oid(new_oid or "")
        reflog_path = self.repo.common_dir / "logs" / ref
        with self._refs_lock:
            if new_oid is None:
                # The reflog goes first: left by a crash, it would block the creation of `ref`/1.
                if self._refs.read_ref(name) == old:
                    reflog_path.unlink(missing_ok=True)
                return self._refs.remove_if_equals(name, old)
            refs = self._refs
            if not (refs.set_if_equals(name, old, new) if old else refs.add_if_new(name, new)):
                return False
        fsync_directory((self.repo.common_dir / ref).parent)
        if ref.startswith("refs/heads/"):
            old = old or _encode_oid("0" * len(new))
            identity = self.repo.committer_identity.encode()
            line = format_reflog_line(old, new, identity, int(time.time()), 0, message.encode())
            reflog_path.parent.mkdir(parents=True, exist_ok=True)
            with reflog_path.open("ab") as file:
                file.write(line + b"\n")
        return True

    def _swap_ref_with_git(
        self, ref: str, expected_oid: str | None, new_oid: str | None, message: str
    ) -> bool:
        git = self.repo.git.with_config("core.fsync=reference", "reftable.lockTimeout=3000")
        update = (ref, new_oid) if new_oid else ("-d", ref)
        try:
            git.run("update-ref", "-m", message, *update, expected_oid or "")
        except GitError:
            if self.read_ref(ref) == expected_oid:  # no concurrent update caused the error
                raise
            return False
        return True


def _write_loose_object(path: Path, git_object: ShaFile) -> None:
    # dulwich does not sync the directory, and if killed it leaves a lock that blocks the object.
    while not path.exists():
        with suppress(FileExistsError):
            path.parent.mkdir()
            fsync_directory(path.parent.parent)
        with suppress(FileNotFoundError):  # a prune removes temporary files and empty directories
            write_file_durably(path, git_object.as_legacy_object(), mode=0o444)


def _encode_oid(oid: str) -> ObjectID:
    return ObjectID(oid.encode())
