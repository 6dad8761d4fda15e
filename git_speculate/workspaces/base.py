"""The base: the baseline, checked out and set up once, from which every workspace starts."""

import json
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from git_speculate.repo.changes import diff_trees
from git_speculate.repo.clone import Submodule, checkout_submodule
from git_speculate.repo.git import Git, encode_nul_terminated
from git_speculate.repo.ignored_files import filter_ignored_paths
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import (
    has_no_symlink_parent,
    is_under_any_prefix,
    iter_path_prefixes,
    measure_disk_usage,
    remove_path,
    walk_directory,
)
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

MANIFEST_VERSION = 3  # a base with another version, or with none, is rebuilt
_MANIFEST_NAME = "manifest.json"
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
_FIND_TIMEOUT_SECONDS = 1800
# pnpm creates a store in the project when it cannot hard-link from the user's store.
_PACKAGE_STORES = (".pnpm-store",)
_INSTALLER_DIRECTORY_SUFFIXES = ("node_modules", "__pycache__", ".egg-info", ".tox", ".nox")
_INSTALLER_MARKER_NAMES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".git")


class BaseManifest(msgspec.Struct):
    """The description of a base. It is written last, and is missing during an update."""

    version: int
    family: str  # equal for bases of one checkout and `setup`, which can be updated to each other
    recipe: str  # a digest of all other inputs, except tracked files that `setup` does not read
    tree: str
    boot: str = ""
    file_count: int = 0
    size: int = 0
    lent: list[str] = []  # the paths of the user's installed dependencies
    setup_outputs: list[str] = []  # the other untracked paths, from `setup` or .worktreeinclude
    modified: list[str] = []  # the tracked files that `setup` changed
    submodules: list[str] = []


def read_boot_id() -> str:
    """Return the kernel's boot id. A base is not synced to disk, so a reboot invalidates it."""
    return _BOOT_ID_PATH.read_text() if _BOOT_ID_PATH.exists() else ""


def read_manifest(base_directory: Path) -> BaseManifest | None:
    """Return the manifest in `base_directory`, unless it is missing, invalid or outdated."""
    try:
        fields = json.loads((base_directory / _MANIFEST_NAME).read_bytes())
        manifest = msgspec.convert(fields, BaseManifest)
    except OSError, ValueError, msgspec.ValidationError:
        return None
    is_current = manifest.version == MANIFEST_VERSION and manifest.boot == read_boot_id()
    return manifest if is_current else None


class Base:
    """One directory of the base cache, which the caller has locked through `lock_descriptor`."""

    manifest: BaseManifest

    def __init__(self, directory: Path, lock_descriptor: int) -> None:
        self.directory = directory
        self.lock_descriptor = lock_descriptor
        self.is_corrupted = False  # modified by another program during this race
        self.tree_directory = directory / "tree"
        self.home_directory = directory / "home"
        self.cache_changes_directory = directory / "cache-changes"  # setup's writes to lent caches
        self.overlay_work_directory = directory / "work"  # exists only while `setup` runs
        self.index_path = directory / "index"
        self.skip_worktree_index = directory / "skip-worktree-index"  # for a tree without files
        self.submodule_index_directory = directory / "submodule-indexes"
        self._tracked_list_path = directory / "tracked"
        self._submodule_list_path = directory / "submodule-files"
        self._manifest_path = directory / _MANIFEST_NAME
        self._integrity_lock = threading.Lock()
        self._last_check_time = 0.0

    @cached_property
    def tracked_paths(self) -> frozenset[str]:
        return _read_path_list(self._tracked_list_path)

    @cached_property
    def submodule_files(self) -> frozenset[str]:
        return _read_path_list(self._submodule_list_path)

    @property
    def untracked_paths(self) -> list[str]:
        """The untracked path prefixes that are excluded from a candidate's commit."""
        return [*self.manifest.lent, *self.manifest.setup_outputs, *_PACKAGE_STORES]

    @property
    def preexisting_paths(self) -> set[str]:
        """All path prefixes that are excluded from a candidate's commit."""
        return {*self.untracked_paths, *self.manifest.submodules}

    def get_worktree_index(self, *, layered: bool) -> Path:
        """Return the index for a worktree in use. Git enters no skip-worktree submodule."""
        return self.skip_worktree_index if layered or self.manifest.submodules else self.index_path

    def release_lock(self) -> None:
        os.close(self.lock_descriptor)

    def invalidate_manifest(self) -> None:
        self._manifest_path.unlink(missing_ok=True)

    def is_intact(self, manifest: BaseManifest) -> bool:
        """Return whether nothing, such as a cache cleaner, changed the base after `manifest`.

        This compares inode change times, which no program can set back. Lent files are exempt:
        they can be hard links, whose change times advance when the user reinstalls.
        """
        required_paths = [self.tree_directory, self.home_directory, self._manifest_path]
        required_paths += [self.index_path, self.skip_worktree_index]
        required_paths += [self._tracked_list_path, self._submodule_list_path]
        if not all(map(Path.exists, required_paths)):
            logger.debug("base %s is incomplete", self.directory)
            return False
        lent_prefixes = tuple(f"tree/{path}/" for path in manifest.lent)
        changed_path = _search_changed_path_with_find(self.directory, lent_prefixes)
        if changed_path is None:
            changed_path = _search_changed_path_with_scandir(self.directory, lent_prefixes)
        if changed_path:
            logger.debug("base %s was modified at %s", self.directory, changed_path)
        return not changed_path and self._manifest_path.exists()

    def verify_integrity(self) -> None:
        """Raise if the base was modified, which invalidates all results on it. Thread-safe."""
        request_time = time.monotonic()
        with self._integrity_lock:
            # A check reads every inode, so it serves all requests that preceded its start.
            if self._last_check_time <= request_time and not self.is_corrupted:
                self._last_check_time = time.monotonic()
                self.is_corrupted = not self.is_intact(self.manifest)
        if self.is_corrupted:
            self.invalidate_manifest()
            raise SpeculateError(
                "io",
                f"another program changed {self.directory} while the race was using it; "
                "race again, which rebuilds it",
            )

    def update_cache_entry(
        self,
        repo: Repository,
        manifest: BaseManifest,
        submodules: list[Submodule],
        add_untracked_files: Callable[[Base], bool],
    ) -> None:
        """Update this base to `manifest`, reusing as much of its content as possible.

        `add_untracked_files` returns whether it may have added paths outside `manifest.lent`.
        """
        cached = read_manifest(self.directory)
        if cached and not self.is_intact(cached):
            cached = None
        self.invalidate_manifest()
        self.manifest = manifest
        git = repo.create_hardened_git(self.tree_directory, self.index_path)
        git = git._replace(lock_descriptors=(self.lock_descriptor,))
        git = git.with_config("checkout.workers=0")
        if cached and not _can_reuse_checkout(repo, cached.tree, manifest.tree):
            cached = None
        if cached and cached.recipe == manifest.recipe and self._try_advance_tree(git, cached):
            logger.debug("updated only the tracked files of base %s", self.directory)
            self._write_index_files(git)
            manifest.modified = cached.modified
            manifest.size = cached.size
            if cached.setup_outputs:  # the new tree can track or ignore other paths
                manifest.setup_outputs = self._find_setup_outputs(git)
        else:
            logger.debug("rebuilding base %s", self.directory)
            if not (cached and self._try_reset_tree(git, cached)):
                self._checkout_clean_tree(git)
            self._checkout_submodules(repo, submodules)
            self._write_index_files(git)
            if add_untracked_files(self):
                manifest.setup_outputs = self._find_setup_outputs(git)
                manifest.modified = git.read_records("ls-files", "-z", "--modified")
            manifest.size = measure_disk_usage(self.directory)
        # Unlike msgspec, json round-trips the surrogates in a path that is not UTF-8.
        self._manifest_path.write_text(json.dumps(msgspec.structs.asdict(manifest)))

    def _try_advance_tree(self, git: Git, cached: BaseManifest) -> bool:
        """Update only the tracked files. Return False if they collide with setup's outputs."""
        try:
            git.run("read-tree", "-m", "-u", cached.tree, self.manifest.tree)
        except SpeculateError as error:
            logger.debug("cannot update the tracked files in place: %s", error)
            return False
        return True

    def _try_reset_tree(self, git: Git, cached: BaseManifest) -> bool:
        """Remove all untracked files and update the tracked ones. Return False on failure."""
        try:
            for path in cached.submodules:
                if has_no_symlink_parent(self.tree_directory / path):
                    remove_path(self.tree_directory / path)
            git.run("clean", "-ffdxq")
            git.run("read-tree", "--reset", "-u", self.manifest.tree)
        except SpeculateError as error:
            logger.debug("cannot reset the cached checkout: %s", error)
            return False
        remove_path(self.cache_changes_directory)
        remove_path(self.home_directory)
        self.home_directory.mkdir()
        return True

    def _checkout_clean_tree(self, git: Git) -> None:
        for path in self.directory.iterdir():
            remove_path(path)
        self.tree_directory.mkdir()
        self.home_directory.mkdir()
        git.run("read-tree", "--reset", "-u", self.manifest.tree)

    def _checkout_submodules(self, repo: Repository, submodules: list[Submodule]) -> None:
        directories = (self.tree_directory, self.submodule_index_directory)
        paths = [*checkout_submodule(repo, submodule, *directories) for submodule in submodules]
        self._submodule_list_path.write_bytes(encode_nul_terminated(paths))

    def _write_index_files(self, git: Git) -> None:
        tracked_paths = git.read_records("ls-files", "-z")
        self.manifest.file_count = len(tracked_paths)
        self._tracked_list_path.write_bytes(encode_nul_terminated(tracked_paths))
        shutil.copyfile(self.index_path, self.skip_worktree_index)
        git = git.with_env(GIT_INDEX_FILE=str(self.skip_worktree_index))
        git.run_on_paths("update-index", "--skip-worktree", paths=tracked_paths)

    def _find_setup_outputs(self, git: Git) -> list[str]:
        """Return the untracked paths that are not lent.

        A directory is listed as one path only if git ignores it or an installer created it.
        An agent can add source files to any other, so its files are listed individually.
        """
        root = self.tree_directory
        lent_paths = set(self.manifest.lent)
        lent_ancestors = {*iter_path_prefixes(path) for path in lent_paths}
        options = ("--others", "--directory", "--no-empty-directory")
        paths = [path.rstrip("/") for path in git.read_records("ls-files", "-z", *options)]
        outputs = []
        while paths:  # breadth-first, for one git call per depth
            paths = [path for path in paths if not is_under_any_prefix(path, lent_paths)]
            parents = {path for path in paths if _is_potential_source_directory(root / path)}
            parents -= set(filter_ignored_paths(git, sorted(parents - lent_ancestors)))
            outputs += [path for path in paths if path not in parents]
            paths = [f"{parent}/{name}" for parent in parents for name in os.listdir(root / parent)]
        return sorted(outputs)


def _search_changed_path_with_find(directory: Path, lent_prefixes: tuple[str, ...]) -> str | None:
    """Return a path that changed after the manifest, "" if none did, or None if `find` fails.

    `find` is faster than a scan in Python, but POSIX and BusyBox lack `-cnewer`.
    """
    command = ["find", ".", "-mindepth", "1", "!", "-path", f"./{_MANIFEST_NAME}"]
    for prefix in lent_prefixes:
        pattern = re.sub(r"([\\*?\[])", r"\\\1", prefix)
        command += ["(", "-type", "d", "-o", "!", "-path", f"./{pattern}*", ")"]
    command += ["-cnewer", _MANIFEST_NAME, "-print", "-quit"]
    try:
        process = subprocess.run(
            command,
            cwd=directory,
            capture_output=True,
            check=True,
            start_new_session=True,
            timeout=_FIND_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        message = f"checking {directory} for changes took more than {_FIND_TIMEOUT_SECONDS}s"
        raise SpeculateError("io", f"{message}; set XDG_CACHE_HOME to a local disk") from None
    except (OSError, subprocess.CalledProcessError) as error:
        logger.debug("cannot check base %s with find: %s", directory, error)
        return None
    return os.fsdecode(process.stdout).removesuffix("\n")


def _search_changed_path_with_scandir(directory: Path, lent_prefixes: tuple[str, ...]) -> str:
    """Return a path that changed after the manifest, or "" if none did."""
    path = _MANIFEST_NAME
    try:
        manifest_time = (directory / path).stat().st_mtime_ns
        for path, entry in walk_directory(directory, restore_permissions=False):
            is_lent = path.startswith(lent_prefixes) and not entry.is_dir(follow_symlinks=False)
            if not is_lent and path != _MANIFEST_NAME:
                with suppress(PermissionError):  # `setup` can leave an unsearchable directory
                    if entry.stat(follow_symlinks=False).st_ctime_ns > manifest_time:
                        return path
    except FileNotFoundError:
        return path
    return ""


def _can_reuse_checkout(repo: Repository, old_tree: str, new_tree: str) -> bool:
    """Return whether the files common to both trees are checked out with the same attributes."""
    try:
        changed_paths = diff_trees(repo, old_tree, new_tree)
    except SpeculateError as error:  # `old_tree` can have been pruned
        logger.debug("cannot compare the cached tree %s: %s", old_tree, error)
        return False
    return not any(path.endswith(".gitattributes") for path in changed_paths)


def _read_path_list(path: Path) -> frozenset[str]:
    return frozenset(os.fsdecode(path.read_bytes()).split("\0")[:-1])


def _is_potential_source_directory(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        return False
    has_marker = any(os.path.lexists(path / marker) for marker in _INSTALLER_MARKER_NAMES)
    return not has_marker and not path.name.endswith(_INSTALLER_DIRECTORY_SUFFIXES)
