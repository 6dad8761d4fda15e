"""The dependencies that are installed inside the user's checkout, and their copies in a base.

The copies are ordinary files of each workspace: a candidate can remove them, and the user can
reinstall during a race.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from git_speculate.repo.ignored_files import (
    filter_ignored_paths,
    find_manifest_directories,
    list_ignored_paths,
)
from git_speculate.repo.repository import Repository
from git_speculate.toolchains.checkout import EditableInstall, HostCheckout, resolve_lent_path
from git_speculate.toolchains.config_files import read_tool_config, strip_lock_file_passwords
from git_speculate.toolchains.directory_cache import list_directory_entries, scan_tree_cached
from git_speculate.toolchains.ecosystems import (
    ALLOWED_KEYS_BY_FILE_NAME,
    BUNDLER_KEYS,
    ECOSYSTEMS,
    ENVIRONMENT_KINDS,
)
from git_speculate.toolchains.secret_scan import find_potential_secrets, get_sanitized_content
from git_speculate.util.files import has_no_symlink_parent, is_under_any_prefix
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

_MANIFEST_NAMES = [*ecosystem.manifests.split() for ecosystem in ECOSYSTEMS]
# Caches in node_modules, which build tools derive from the user's sources and variables.
_BUILD_CACHE_NAMES = {".cache", ".vite", ".vite-temp", ".vitest", ".tmp"}
_ENVIRONMENT_METADATA_NAMES = (*ALLOWED_KEYS_BY_FILE_NAME, ".gitignore", "CACHEDIR.TAG")
# A path dependency in the syntax of Cargo, uv, Bundler, Go, npm or pip.
_PATH_DEPENDENCY_PATTERN = re.compile(
    r"""(?:\bpath\s*[=:]>?\s*["']|=>\s*|file:|link:|-e\s+)(\.\./[\w./@-]+)"""
)
# Files that installing a Python project generates among its sources. Compiled code is excluded,
# since a validation must never run a stale build.
_GENERATED_FILE_PATTERN = re.compile(r"(.*/)?(_{0,2}version_{0,2}\.py|[^/]+\.mo|[^/]+\.egg-info)")
_MAX_GENERATED_FILE_COUNT = 1000


class LentDependency:
    """One lent file or directory, at `path` in the checkout or else at `source`.

    `is_explicit` means that --lend names it.
    """

    def __init__(
        self,
        checkout: HostCheckout,
        path: str,
        *,
        is_explicit: bool = False,
        source: Path | None = None,
    ) -> None:
        self.path = path
        self._checkout = checkout
        self._is_explicit = is_explicit
        self._original_path = source.resolve() if source else checkout.root / path
        self._real_path = Path(os.path.realpath(self._original_path))

    def compute_fingerprint(self, *, use_hard_links: bool) -> str:
        """Return a digest that changes when the copy would. Hard links share in-place edits."""
        digest = hashlib.sha256(os.fsencode(self._real_path))
        paths: Sequence[str | Path] = [self._real_path]
        if self._is_copied_recursively and use_hard_links:
            digest.update(os.fsencode("\0".join(self._scan_records)))
            record_paths = [install.record_path for install in self._list_editable_installs()]
            paths = find_potential_secrets(self._real_path) + record_paths
        elif self._is_copied_recursively:
            paths = list(_iter_lendable_files(str(self._real_path)))
        for path in paths:
            with suppress(OSError):
                status = os.lstat(path)
                digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}\0"))
        return digest.hexdigest()

    def copy_to(self, tree_directory: Path, *, use_hard_links: bool) -> None:
        """Copy this into `tree_directory`. Never write to a copy made with `use_hard_links`."""
        target = tree_directory / self.path
        if os.path.lexists(target) or not has_no_symlink_parent(target):
            logger.debug("not lending %s: the baseline has a symlink on that path", self.path)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if self._is_copied_recursively:
            self._copy_tree(target, use_hard_links)
        elif self._real_path.is_dir():
            target.symlink_to(self._real_path)
        elif self._is_explicit:
            _copy_file(str(self._real_path), str(target), use_hard_links=False)
        elif self._real_path.name == target.name and os.access(self._real_path, os.R_OK):
            target.write_bytes(self._read_sanitized_file())
        else:
            logger.debug("withholding %s: unreadable, or a symlink to another name", self.path)

    def find_external_references(self) -> list[tuple[Path, Path]]:
        """Return (referring file, target) for each package that is outside the repository."""
        references = []
        for symlink in [Path(record) for record in self._scan_records if record.startswith("/")]:
            target = Path(os.path.realpath(symlink))
            if target.is_dir() and not target.is_relative_to(self._real_path):
                references.append((symlink, target))
        for install in self._list_editable_installs():
            references += [(install.record_path, path.resolve()) for path in install.external_paths]
        return [
            (self._original_path / source.relative_to(self._real_path), target)
            for source, target in references
            if not self._checkout.resolve_checkout_path(target)
        ]

    @cached_property
    def _is_copied_recursively(self) -> bool:
        """False for a file, and for a symlink to an environment, whose scripts embed its path."""
        real, original = self._real_path, self._original_path
        if not real.is_dir():
            return False
        return real == original or (real.name == original.name and not _is_environment(real))

    @cached_property
    def _scan_records(self) -> list[str]:
        """The records that `_scan_directory` returns for the whole tree."""
        if not self._is_copied_recursively:
            return []
        return scan_tree_cached(self._real_path, "dependencies", _scan_directory)

    def _list_editable_installs(self) -> list[EditableInstall]:
        root = self._real_path
        if not self._is_copied_recursively or root.name == "node_modules":
            return []
        environments = [root] if _is_environment(root) else root.iterdir()
        directories = [*path.glob("lib/python*/site-packages") for path in environments]
        return [*self._checkout.iter_editable_installs(directory) for directory in directories]

    def _read_sanitized_file(self) -> bytes:
        if self.path.endswith(".bundle/config"):
            return read_tool_config(self._real_path, BUNDLER_KEYS, is_yaml=True).sanitized_content
        if allowed_keys := ALLOWED_KEYS_BY_FILE_NAME.get(self._real_path.name):
            return read_tool_config(self._real_path, allowed_keys).sanitized_content
        return strip_lock_file_passwords(self._real_path.read_bytes())

    def _copy_tree(self, target: Path, use_hard_links: bool) -> None:
        overrides = {}  # a file whose override is empty is omitted
        for path in find_potential_secrets(self._real_path):
            if (content := get_sanitized_content(path)) is not None:
                logger.debug("withholding the secrets in %s", path)
                overrides[str(path)] = content
        for install in self._list_editable_installs():
            overrides[str(install.record_path)] = install.content
        pending = [(str(self._real_path), str(target))]
        while pending:
            source_directory, target_directory = pending.pop()
            os.mkdir(target_directory)
            for entry in _list_lendable_entries(source_directory):
                destination = f"{target_directory}/{entry.name}"
                if entry.path in overrides:
                    if overrides[entry.path]:
                        Path(destination).write_bytes(overrides[entry.path])
                elif entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, destination))
                elif entry.is_symlink():
                    os.symlink(self._rewrite_symlink_target(entry), destination)
                else:
                    _copy_file(entry.path, destination, use_hard_links)

    def _rewrite_symlink_target(self, symlink: os.DirEntry[str]) -> str:
        """Return the target for a copy of `symlink`, redirected from any alias of the checkout."""
        target = os.readlink(symlink)
        if not _can_point_outside(symlink):
            return target
        absolute_target = Path(os.path.normpath(Path(symlink).parent / target))
        if absolute_target.is_relative_to(self._real_path) and not os.path.isabs(target):
            return target
        # Resolve only the directory: a virtualenv's interpreter must keep its last symlink.
        directory = absolute_target if absolute_target.is_dir() else absolute_target.parent
        if not (checkout_path := self._checkout.resolve_checkout_path(directory)):
            return str(absolute_target)
        symlink_path = self._original_path / Path(symlink).relative_to(self._real_path)
        checkout_path /= absolute_target.relative_to(directory)
        return os.path.relpath(checkout_path, symlink_path.parent)


def find_installed_dependencies(repo: Repository) -> list[str]:
    """Return the dependency paths at the root of `repo` and in each package of a monorepo."""
    projects: dict[str, set[str]] = {"": set()} | find_manifest_directories(repo, _MANIFEST_NAMES)
    paths = set()
    probes = {}  # each path to test, with the dependency that is lent if git ignores that path
    for directory, manifests in projects.items():
        for name in _iter_dependency_names(manifests, at_root=not directory):
            path = os.path.join(directory, name)
            probes[path] = probes[f"{path}/.gitignore"] = path  # a directory can ignore itself
        for entry in list_directory_entries(repo.root / directory):
            if entry.is_dir() and _is_environment(entry.path):
                paths.add(os.path.join(directory, entry.name))
    existing = [path for path in probes if os.path.exists(repo.root / path)]
    # `git check-ignore` rejects a path beyond a symlink.
    existing = [path for path in existing if has_no_symlink_parent(repo.root / path)]
    paths.update(probes[path] for path in filter_ignored_paths(repo.git, existing))
    if any({"pyproject.toml", "setup.py"} & manifests for manifests in projects.values()):
        ignored_paths = (path.removesuffix("/") for path in list_ignored_paths(repo.git))
        generated_paths = list(filter(_GENERATED_FILE_PATTERN.fullmatch, ignored_paths))
        paths.update(generated_paths[:_MAX_GENERATED_FILE_COUNT])
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        environment = Path(os.path.realpath(os.environ.get(variable, "/")))
        if repo.root in environment.parents and _is_environment(environment):
            paths.add(str(environment.relative_to(repo.root)))
    return [path for path in paths if not is_under_any_prefix(os.path.dirname(path), paths)]


def list_explicit_dependencies(repo: Repository, configured_paths: list[str]) -> list[str]:
    """Return the untracked paths of the checkout under `configured_paths`, from --lend."""
    paths = (resolve_lent_path(repo.root, path) for path in configured_paths)
    if not (pathspecs := [str(path) for path in paths if repo.root in path.parents]):
        return []
    git = repo.git.with_env(GIT_LITERAL_PATHSPECS="1")
    records = git.read_records("ls-files", "-z", "--others", "--directory", "--", *pathspecs)
    return [path.rstrip("/") for path in records]


def iter_external_path_dependencies(root: Path) -> Iterator[tuple[Path, Path]]:
    """Yield (manifest, directory) for each path dependency outside the checkout at `root`."""
    for manifest in (root / name for name in _MANIFEST_NAMES):
        if manifest.is_file(follow_symlinks=False):
            for path in _PATH_DEPENDENCY_PATTERN.findall(manifest.read_text(errors="replace")):
                target = Path(os.path.realpath(root / path))
                if target.is_dir() and not target.is_relative_to(root):
                    yield manifest, target


def _iter_dependency_names(manifests: set[str], *, at_root: bool) -> Iterator[str]:
    for ecosystem in ECOSYSTEMS:
        is_used = manifests.intersection(ecosystem.manifests.split())
        for name in ecosystem.project_paths.split():
            # Only in a Go or PHP project is `vendor` known to contain dependencies.
            if is_used or (at_root and name != "vendor"):
                yield name


def _is_environment(directory: str | Path) -> bool:
    """Return whether `directory` is a virtualenv or a conda environment."""
    return any(os.path.exists(f"{directory}/{kind.marker_glob}") for kind in ENVIRONMENT_KINDS)


def _list_lendable_entries(directory: str) -> list[os.DirEntry[str]]:
    entries = sorted(list_directory_entries(directory), key=lambda entry: entry.name)
    if directory.endswith("/node_modules"):
        return [entry for entry in entries if entry.name not in _BUILD_CACHE_NAMES]
    names = {entry.name for entry in entries}
    for kind in ENVIRONMENT_KINDS:
        if kind.marker_glob in names:
            globs = [*kind.component_globs.split(), *_ENVIRONMENT_METADATA_NAMES]
            names = {name for name in names if any(fnmatchcase(name, glob) for glob in globs)}
            return [entry for entry in entries if entry.name in names]
    return entries


def _iter_lendable_files(root: str) -> Iterator[str]:
    pending = [root]
    while pending:
        for entry in _list_lendable_entries(pending.pop()):
            if not entry.is_dir(follow_symlinks=False):
                yield entry.path
            elif entry.name != "__pycache__":
                pending.append(entry.path)


def _scan_directory(directory: str) -> tuple[list[str], list[str]]:
    """Return the records of `directory`, and its subdirectories.

    The records are a digest of the entries, each symlink's target, and the absolute path of each
    symlink that can point outside the dependency.
    """
    entries = [entry for entry in _list_lendable_entries(directory) if entry.name != "__pycache__"]
    # A replaced file has a new inode, since the base's hard link keeps the old one in use.
    inodes = "\0".join(f"{entry.name} {entry.inode()}" for entry in entries)
    records = [hashlib.sha256(os.fsencode(inodes)).hexdigest()[:16]]
    for entry in entries:
        if entry.is_symlink():
            records.append(f"-> {os.readlink(entry)}")
            if _can_point_outside(entry):
                records.append(entry.path)
    return records, [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]


def _can_point_outside(symlink: os.DirEntry[str]) -> bool:
    """Return False, cheaply, for symlinks such as the thousands that pnpm puts between packages."""
    target = os.readlink(symlink)
    if os.path.isabs(target):
        return True
    project, separator, _ = symlink.path.partition("/node_modules/")
    absolute_target = os.path.normpath(os.path.join(os.path.dirname(symlink), target))
    is_in_node_modules = separator and absolute_target.startswith(project + separator)
    return target.startswith("..") and not is_in_node_modules


def _copy_file(source: str, destination: str, use_hard_links: bool) -> None:
    if use_hard_links:
        with suppress(OSError):  # for example, `source` belongs to another user
            os.link(source, destination)
            return
    # The user's own tests cannot use an unreadable or removed file either.
    with suppress(PermissionError, FileNotFoundError):
        shutil.copy2(source, destination)
