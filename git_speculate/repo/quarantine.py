"""Import of commits from a sandbox's untrusted git directory.

Git never runs in that directory. Its refs are read as text, and its objects are linked into a
quarantine directory, from which git packs them and then checks each as for an untrusted push.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from git_speculate.repo.git import Git, GitError, encode_lines, encode_revision_range
from git_speculate.repo.objects import retry_on_missing_object
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import replace_atomically, walk_directory
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

# Beside the git directory, out of the sandbox's reach: the packed-refs that it started with.
INITIAL_REFS_FILE = "seed-refs"
_MAX_SIDE_REF_COUNT = 256

_OID_PATTERN = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_OBJECT_PATH_PATTERN = re.compile(r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/[\w-]+\.(pack|idx))")
_LFS_OBJECT_PATH_PATTERN = re.compile(r"lfs/objects/[0-9a-f]{2}/[0-9a-f]{2}/([0-9a-f]{64})")
_PACKED_REF_PATTERN = re.compile(rf"^({_OID_PATTERN}) (refs/.+)$", re.MULTILINE)
_STASH_ENTRY_PATTERN = re.compile(rf"^{_OID_PATTERN} ({_OID_PATTERN}) ", re.MULTILINE)
_MAX_REF_FILE_BYTES = 1000
_MAX_REF_LIST_BYTES = 64 << 20
_MISSING_OBJECT_TYPE = "missing"


class Quarantine:
    """The regular files of a git directory in which no process runs, read only as data."""

    def __init__(self, repo: Repository, git_dir: Path) -> None:
        self._repo = repo
        self._git_dir = git_dir
        self._object_directory = git_dir.with_name("quarantine")
        self._object_types: dict[str, str] = {}
        self._regular_files: set[str] = set()
        if git_dir.is_dir() and not git_dir.is_symlink():
            for path, entry in walk_directory(git_dir):
                if entry.is_file(follow_symlinks=False):
                    self._regular_files.add(path)

    def read_head_commit(self) -> str | None:
        """Return the commit at HEAD, or None if HEAD is unborn, corrupt or not a commit."""
        value = self._read_loose_ref("HEAD")
        if value.startswith("ref: "):
            ref = value.removeprefix("ref: ")
            value = self._read_loose_ref(ref) or self._packed_refs.get(ref, "")
        if not re.fullmatch(_OID_PATTERN, value):
            return None
        self._load_object_types([value])
        return value if self._object_types[value] == "commit" else None

    def read_side_refs(self) -> dict[str, str]:
        """Return the agent's stashes and the refs that it created or moved, by sanitized names.

        A ref to a missing object is omitted, and so is a branch or stash that is not a commit.
        """
        stashes = _STASH_ENTRY_PATTERN.findall(self._read_file("logs/refs/stash"))
        refs = {f"stash/{index}": oid for index, oid in enumerate(reversed(stashes))}
        for ref, oid in self._find_changed_refs().items():
            if ref != "refs/stash" or not stashes:
                name = _sanitize_ref_name(ref)
                while name in refs:
                    name += f"-{len(refs)}"
                refs[name] = oid
        refs = dict(list(refs.items())[:_MAX_SIDE_REF_COUNT])
        self._load_object_types(refs.values())
        types = self._object_types
        return {
            name: oid
            for name, oid in refs.items()
            if types[oid] == "commit"
            or (types[oid] != _MISSING_OBJECT_TYPE and not name.startswith(("heads/", "stash/")))
        }

    def import_objects(self, tips: Collection[str], baseline: str) -> None:
        """Import what `tips` add to `baseline`. Raise if an object is missing or corrupt."""
        self._load_object_types(tips)
        git = self._repo.git.with_config("core.fsync=loose-object", "core.fsyncMethod=batch")
        with (self._object_directory / "outgoing").open("w+b") as pack:
            command = ("pack-objects", "-q", "--revs", "--local", "--stdout", "--window=0")
            self._git.run(*command, stdin=encode_revision_range(tips, baseline), stdout=pack)
            pack.seek(0)
            git.run("unpack-objects", "-q", "--strict", stdin=pack)
        # A sandbox can store any content under any id, so the types are unverified until now.
        typed_tips = [f"{tip}^{{{self._object_types[tip]}}}" for tip in tips]
        revisions = encode_revision_range(typed_tips, baseline)
        git.run("rev-list", "--objects", "--quiet", "--stdin", stdin=revisions)
        self._import_lfs_objects()

    def import_valid_refs(self, refs: Mapping[str, str], baseline: str) -> dict[str, str]:
        """Import those of `refs` whose objects are valid, and return them."""
        if not refs:
            return {}
        with suppress(SpeculateError):
            self.import_objects(set(refs.values()), baseline)
            return dict(refs)
        imported_refs = {}
        for name, oid in refs.items():
            try:
                retry_on_missing_object(partial(self.import_objects, [oid], baseline))
                imported_refs[name] = oid
            except SpeculateError as error:
                logger.debug("cannot import ref %s from %s: %s", name, self._git_dir, error)
        return imported_refs

    @cached_property
    def _git(self) -> Git:
        """Git for the sandbox's objects, with the repository's as an alternate."""
        shutil.rmtree(self._object_directory, ignore_errors=True)
        (self._object_directory / "info").mkdir(parents=True)
        alternates = encode_lines([f"{self._repo.common_dir}/objects"])
        (self._object_directory / "info/alternates").write_bytes(alternates)
        for path in filter(_OBJECT_PATH_PATTERN.fullmatch, self._regular_files):
            link = self._object_directory / path.removeprefix("objects/")
            link.parent.mkdir(exist_ok=True)
            link.hardlink_to(self._git_dir / path)
        return self._repo.git.with_env(GIT_OBJECT_DIRECTORY=str(self._object_directory))

    def _load_object_types(self, oids: Collection[str]) -> None:
        """Cache the type of each of `oids`. A corrupt object counts as missing."""
        # A partial clone would ask its remote for any id that a sandbox invented.
        git = self._git.with_env(GIT_ALLOW_PROTOCOL="none")
        unknown_oids = set(oids) - self._object_types.keys()
        if len(unknown_oids) > 1:
            with suppress(GitError):  # one corrupt object can abort the whole batch
                self._object_types |= git.read_object_types(unknown_oids)
        for oid in unknown_oids - self._object_types.keys():
            self._object_types[oid] = _MISSING_OBJECT_TYPE
            with suppress(GitError):
                self._object_types |= git.read_object_types([oid])

    @cached_property
    def _packed_refs(self) -> dict[str, str]:
        return _parse_packed_refs(self._read_file("packed-refs"))

    def _find_changed_refs(self) -> dict[str, str]:
        """Return the changed refs, branches first. Those in refs/remotes are only fetched."""
        file = self._git_dir.with_name(INITIAL_REFS_FILE)
        initial_refs = _parse_packed_refs(os.fsdecode(file.read_bytes())) if file.exists() else {}
        loose_refs = (path for path in self._regular_files if path.startswith("refs/"))
        refs = self._packed_refs | {ref: self._read_loose_ref(ref) for ref in loose_refs}
        return {
            ref: refs[ref]
            for ref in sorted(refs, key=lambda ref: (not ref.startswith("refs/heads/"), ref))
            if refs[ref] != initial_refs.get(ref)
            and re.fullmatch(_OID_PATTERN, refs[ref])
            and not ref.startswith("refs/remotes/")
        }

    def _import_lfs_objects(self) -> None:
        for match in filter(None, map(_LFS_OBJECT_PATH_PATTERN.fullmatch, self._regular_files)):
            oid = match[1]
            source = self._git_dir / match[0]
            target = self._repo.lfs_objects_dir / oid[:2] / oid[2:4] / oid
            if target.exists() or not os.access(source, os.R_OK):
                continue
            with source.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != oid:
                    continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(target) as temporary_path:
                shutil.copyfile(source, temporary_path)

    def _read_loose_ref(self, ref: str) -> str:
        return self._read_file(ref, _MAX_REF_FILE_BYTES).strip()

    def _read_file(self, path: str, max_bytes: int = _MAX_REF_LIST_BYTES) -> str:
        if path not in self._regular_files or not os.access(self._git_dir / path, os.R_OK):
            return ""
        with (self._git_dir / path).open("rb") as file:
            return os.fsdecode(file.read(max_bytes))


def _parse_packed_refs(text: str) -> dict[str, str]:
    return {ref: oid for oid, ref in _PACKED_REF_PATTERN.findall(text)}


def _sanitize_ref_name(ref: str) -> str:
    """Return `ref` as `heads/`, `tags/` or `other/` followed by one ASCII path component."""
    namespace, _, name = ref.removeprefix("refs/").partition("/")
    component = re.sub(r"[^A-Za-z0-9_-]", "-", name or namespace)[:200]
    return f"{namespace if namespace in ('heads', 'tags') else 'other'}/{component}"
