"""The data of a race that is local to this clone: its lock, owners, logs and worktrees directory.

The worktrees directory is outside every checkout. It and the race's directory, in the git
directory, each record the other's path. A copy of the repository has the same path on record but is
not the recorded owner, so it gets a worktrees directory of its own.
"""

import hashlib
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
lazy import platformdirs

from git_speculate.race.state import Attempt, Owner
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.migrations import find_legacy_worktrees
from git_speculate.util.cancellation import wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import copy_directory_contents, write_file_durably
from git_speculate.util.locks import lock_path, try_lock

WORKTREE_OWNER_FILE = ".owner"
_LOCK_TIMEOUT_SECONDS = 0.3  # `is_running` holds the lock briefly


class _LocalRaceRecord(msgspec.Struct, omit_defaults=True):
    """The file local.json, which shows that the race has run in this clone."""

    options: str  # a digest of the options that the user gave
    owners: list[Owner]
    checkout: str | None = None  # only in records of 0.1.0: see `find_legacy_worktrees`


class LocalRace:
    """One race's directory in the git directory. As a context manager, the race's lock."""

    def __init__(self, repo: Repository, race_id: str) -> None:
        self.id = race_id
        self._repo = repo
        self.directory = repo.local_dir / "races" / race_id
        self.events_path = self.directory / "events.jsonl"
        self.log_directory = self.directory / "logs"
        self.abort_request_path = self.directory / "abort"
        self.scratch_directory = self.directory / "sandboxes"
        self._worktrees_locator = _WorktreesLocator(self.directory, repo.root.name)
        self._record_path = self.directory / "local.json"
        self._lock_path = self.directory / "lock"
        self._lock_descriptor: int | None = None

    def get_log_path(self, name: str) -> Path:
        return self.log_directory / f"{name}.log"

    @cached_property
    def worktrees_directory(self) -> Path:
        """The directory for the race's worktrees, which need not exist yet."""
        return self._worktrees_locator.resolve_path()

    def create_worktrees_directory(self) -> None:
        try:
            self.worktrees_directory = self._worktrees_locator.create_directory()
        except OSError as error:
            hint = "set XDG_DATA_HOME to a writable directory"
            message = f"cannot create a directory for the worktrees: {error}; {hint}"
            raise SpeculateError("io", message) from None

    def remove_empty_worktrees_directory(self) -> None:
        with suppress(OSError):
            self._worktrees_locator.remove_if_empty()
        if self._legacy_worktrees_directory:
            with suppress(OSError):
                self._legacy_worktrees_directory.rmdir()

    def get_worktree_path(self, attempt: Attempt) -> Path:
        legacy_directory = self._legacy_worktrees_directory
        if legacy_directory and os.path.lexists(legacy_directory / attempt.worktree_name):
            return legacy_directory / attempt.worktree_name
        return self.worktrees_directory / attempt.worktree_name

    @property
    def has_local_record(self) -> bool:
        return self._record_path.exists()

    def get_last_output_time(self, attempt: Attempt) -> float:
        log = self.get_log_path(attempt.name)
        return max(attempt.started_at, log.stat().st_mtime if log.exists() else 0)

    def has_published_notes(self, revision: str) -> bool:
        return (self.directory / f"noted-{revision}").exists()

    def mark_notes_published(self, revision: str) -> None:
        self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        (self.directory / f"noted-{revision}").touch()

    def is_running(self) -> bool:
        """Return whether a coordinator holds the lock. It does until it exits, even if stopped."""
        with suppress(FileNotFoundError), self._lock_path.open() as file:
            return not try_lock(file.fileno(), shared=True)
        return False

    def __enter__(self) -> LocalRace:
        self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor = self._lock_descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT)
        if wait_until(lambda: try_lock(descriptor), _LOCK_TIMEOUT_SECONDS, interval=0.01):
            return self
        self.__exit__()
        raise SpeculateError(
            "owned",
            f"race {self.id} has a coordinator: it is running; follow it with "
            f"`git speculate show --watch {self.id}`, or `git speculate abort {self.id}`",
        )

    def __exit__(self, *_: object) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
        self._lock_descriptor = None

    def register_owner(self, options_json: bytes) -> Owner:
        """Create an owner, and record it here before any ref names it."""
        owner = create_owner()
        record = self._load_record()
        record.options = _hash_options(options_json)
        record.owners.append(owner)
        write_file_durably(self._record_path, msgspec.json.encode(record))
        self.abort_request_path.unlink(missing_ok=True)
        return owner

    def is_local_owner(self, owner: Owner) -> bool:
        """Return whether `owner` held this clone's lock, which then shows whether it is alive."""
        return owner in self._load_record().owners and owner.machine == os.uname().nodename

    def is_own_sandbox(self, sandbox_name: str) -> bool:
        """Return whether this repository created `sandbox_name`, and not one it was copied from."""
        prefixes = tuple(owner.get_sandbox_name("") for owner in self._load_record().owners)
        is_match = sandbox_name.startswith(prefixes) and re.fullmatch(r"[\w.-]+", sandbox_name)
        return bool(is_match) and not self._worktrees_locator.is_owned_by_other_repository

    def has_trusted_options(self, options_json: bytes) -> bool:
        """Return whether the user gave `options_json` in this clone."""
        return self.has_local_record and self._load_record().options == _hash_options(options_json)

    @cached_property
    def _legacy_worktrees_directory(self) -> Path | None:
        checkout = self._load_record().checkout
        return find_legacy_worktrees(self._repo, self.id, checkout) if checkout else None

    def _load_record(self) -> _LocalRaceRecord:
        try:
            return msgspec.json.decode(self._record_path.read_bytes(), type=_LocalRaceRecord)
        except FileNotFoundError, msgspec.DecodeError:
            return _LocalRaceRecord("", [])


def create_owner() -> Owner:
    return Owner(os.uname().nodename, os.urandom(5).hex())


class _DirectoryOwner(NamedTuple):
    """The race directory that owns a worktrees directory. A move keeps `inode`; a copy does not."""

    race_directory: Path
    inode: int


class _WorktreesLocator:
    """Resolves and creates the worktrees directory of the race in `race_directory`."""

    def __init__(self, race_directory: Path, project_name: str) -> None:
        self._race_directory = race_directory
        self._project_name = project_name

    @property
    def is_owned_by_other_repository(self) -> bool:
        """Whether this repository is a copy, and the race's files are the original's."""
        directory = _read_worktrees_directory_path(self._race_directory)
        owner = _read_directory_owner(directory) if directory else None
        if owner is None or owner.race_directory == self._race_directory:
            return False
        return _read_worktrees_directory_path(owner.race_directory) == directory

    def resolve_path(self) -> Path:
        """Return this repository's directory, which need not exist."""
        if not self._race_directory.is_dir():
            return self._generate_path()
        with lock_path(self._race_directory):
            return self._resolve_path_under_lock()

    def create_directory(self) -> Path:
        self._race_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        with lock_path(self._race_directory):
            directory = self._resolve_path_under_lock()
            if not directory.exists():
                self._claim_directory(directory)
            return directory

    def remove_if_empty(self) -> None:
        directory = self.resolve_path()
        if directory.exists() and os.listdir(directory) == [WORKTREE_OWNER_FILE]:
            (directory / WORKTREE_OWNER_FILE).unlink()
            directory.rmdir()

    def _resolve_path_under_lock(self) -> Path:
        directory = _read_worktrees_directory_path(self._race_directory)
        if directory is None or self.is_owned_by_other_repository:
            return self._generate_path()
        owner = _read_directory_owner(directory)
        if owner is None:
            is_unused = directory.parent == _get_worktrees_root() and not os.path.lexists(directory)
            return directory if is_unused else self._generate_path()
        if owner.race_directory == self._race_directory:
            return directory
        if owner.inode == self._race_directory.stat().st_ino:
            self._claim_directory(directory)
            return directory
        # Either this repository was moved to another disk, or it is a copy and the original was
        # moved. The cases are indistinguishable, and copying the worktrees is correct for both.
        new_directory = self._generate_path()
        copy_directory_contents(directory, new_directory)
        self._claim_directory(new_directory)
        return new_directory

    def _claim_directory(self, directory: Path) -> None:
        directory.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        ignore_file = directory.with_name(".gitignore")  # $HOME may be a checkout
        if not ignore_file.exists():
            ignore_file.write_text("*\n")
        directory.mkdir(exist_ok=True)
        owner = b"%d %s" % (self._race_directory.stat().st_ino, bytes(self._race_directory))
        write_file_durably(directory / WORKTREE_OWNER_FILE, owner)
        write_file_durably(self._race_directory / "worktrees", bytes(directory))

    def _generate_path(self) -> Path:
        # An overlay's paths cannot hold a comma, a colon and the like.
        project = re.sub(r"[^A-Za-z0-9_-]+", "-", self._project_name).strip("-")[:40] or "project"
        name = f"{project}-{self._race_directory.name}-{os.urandom(3).hex()}"
        return _get_worktrees_root() / name


def _get_worktrees_root() -> Path:
    return (platformdirs.user_data_path("git-speculate") / "worktrees").resolve()


def _read_worktrees_directory_path(race_directory: Path) -> Path | None:
    try:
        return Path(os.fsdecode((race_directory / "worktrees").read_bytes())).resolve()
    except OSError:
        return None


def _read_directory_owner(directory: Path) -> _DirectoryOwner | None:
    try:
        inode, _, path = (directory / WORKTREE_OWNER_FILE).read_bytes().partition(b" ")
        return _DirectoryOwner(Path(os.fsdecode(path)), int(inode))
    except OSError, ValueError:
        return None


def _hash_options(options_json: bytes) -> str:
    return hashlib.sha256(msgspec.json.format(options_json, indent=-1)).hexdigest()
