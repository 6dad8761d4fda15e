"""The host toolchain as a sandbox gets it: mounts, variables and the initial content of HOME.

Lent directories keep their host paths, since installations embed them. Symlinks in the sandbox's
HOME let a tool find them there too, while the files that it creates in HOME stay in the sandbox.
"""

import glob
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from git_speculate.toolchains.checkout import (
    HostCheckout,
    format_unreachable_warning,
    is_in_directory,
    resolve_lent_path,
)
from git_speculate.toolchains.directory_cache import (
    FileTreeEntry,
    Symlink,
    list_directory_entries,
    write_file_tree,
)
from git_speculate.toolchains.ecosystems import (
    ECOSYSTEMS,
    INSTALLATION_VARIABLES,
    LIBRARY_VARIABLES,
    PNPM_CONFIG_LOCATION,
    PNPM_STORE_LOCATION,
    PROGRAM_VARIABLES,
)
from git_speculate.toolchains.host_environment import (
    CERTIFICATE_VARIABLE_PATTERN,
    TERMINAL_VARIABLE_PATTERN,
    ToolInventory,
    ToolPath,
    get_forwarded_variables,
    get_stable_path_entries,
    list_path_directories,
    list_paths_in_variables,
)
from git_speculate.toolchains.mount_layout import MountLayout
from git_speculate.toolchains.programs import ProgramCollector
from git_speculate.toolchains.secret_scan import is_executable_program
from git_speculate.util.logs import get_logger
from git_speculate.util.mounts import SANDBOX_HOME, Mount
from git_speculate.util.text import format_list

logger = get_logger(__name__)

# The usual paths of virtualenvs in a checkout. Their interpreters are outside it.
_VIRTUALENV_GLOBS = (".", "*", ".tox/*", ".nox/*", "*/.venv", "*/venv", "*/*/.venv")
# The directories under HOME into which pip, cargo and go install programs.
_INSTALL_DIRECTORIES = (".local/bin", ".cargo/bin", "go/bin")


class Toolchain:
    """The host's programs without its secrets, so that the user's commands work in a sandbox.

    `lend` lists further paths, from --lend. Unless `isolated`, commands see the whole host, and
    need only `env` and `populate_home`.
    """

    def __init__(
        self, checkout: Path, lend: Sequence[str | Path] = (), *, isolated: bool = True
    ) -> None:
        self._checkout = HostCheckout(checkout)
        self._lent_paths = [resolve_lent_path(checkout, path) for path in lend]
        self._inventory = ToolInventory(checkout)
        self._selection: _LentPathSelection | None = None
        if isolated:
            self._selection = _LentPathSelection(self._checkout, self._inventory, self._lent_paths)

    @property
    def mounts(self) -> list[Mount]:
        """The mounts, parents first. A `disposable` one is copy-on-write."""
        return self._selection.layout.mounts if self._selection else []

    @property
    def rootfs_entries(self) -> dict[str, FileTreeEntry]:
        """The files, symlinks and mount points of a sandbox's root file system."""
        return self._selection.layout.rootfs_entries if self._selection else {}

    @property
    def warnings(self) -> list[str]:
        return self._selection.warnings if self._selection else []

    @cached_property
    def env(self) -> dict[str, str]:
        defaults = {**ecosystem.default_variables for ecosystem in ECOSYSTEMS}
        env = {name: value.format(checkout=self._checkout.root) for name, value in defaults.items()}
        env |= get_forwarded_variables() | self._inventory.variables
        # A library path into another worktree, or through a symlink, must reach the candidate.
        for name in env.keys() & LIBRARY_VARIABLES:
            env[name] = ":".join(map(self._checkout.rewrite_path, env[name].split(":")))
        entries = get_stable_path_entries()
        if self._selection:
            # A sandbox installs programs into its own HOME, which must be on PATH like the user's.
            for name in _INSTALL_DIRECTORIES:
                if (host_entry := str(Path.home() / name)) in entries:
                    entries.insert(entries.index(host_entry) + 1, f"{SANDBOX_HOME}/{name}")
            env["pnpm_config_store_dir"] = self._get_pnpm_store_path()
        return env | {"PATH": ":".join(entries)}

    def populate_home(self, mounts: list[Mount]) -> None:
        """Write the tools' settings, and symlinks to their directories, to the HOME in `mounts`."""
        for home in (mount for mount in mounts if mount.target == SANDBOX_HOME):
            # Skip existing top-level names: `setup` can have left symlinks to anywhere in them.
            existing = {*os.listdir(layer) for layer in (home.source, home.lower) if layer}
            tree = self._home_program_entries | self._home_tool_entries
            missing = {path: tree[path] for path in tree if path.split("/")[0] not in existing}
            write_file_tree(home.source, missing)

    def compute_fingerprint(self) -> str:
        """Return a digest that changes with the installed programs, packages and settings.

        It depends on the program that each name on PATH resolves to, and not on PATH's text.
        """
        names = [name for name in self.env if not TERMINAL_VARIABLE_PATTERN.fullmatch(name)]
        site_packages = self._selection.programs.site_packages if self._selection else []
        inputs = (
            sorted(self._collect_program_signatures().items()),
            sorted((name, self.env[name]) for name in names),
            sorted(self._home_tool_entries.items()),
            list(self._inventory.sanitized_configs.values()),
            self._lent_paths,
            sorted({os.lstat(directory).st_mtime_ns for directory in site_packages}),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def _collect_program_signatures(self) -> dict[str, tuple[int, int]]:
        signatures: dict[str, tuple[int, int]] = {}
        for directory in list_path_directories():
            if self._checkout.contains_path(directory):
                continue
            for entry in list_directory_entries(directory):
                with suppress(OSError):
                    if entry.is_file() and (status := entry.stat()).st_mode & 0o111:
                        if directory.name == "shims":  # version managers rewrite these constantly
                            status = os.stat(directory.parent / "version")
                        signatures.setdefault(entry.name, (status.st_size, status.st_mtime_ns))
        return signatures

    def _get_pnpm_store_path(self) -> str:
        """Return the store to configure. Otherwise pnpm creates one in the workspace's mount."""
        store = self._inventory.resolve_location(PNPM_STORE_LOCATION)
        assert store
        assert self._selection
        is_lent = any(location.path == store.path for _, location in self._selection.tool_paths)
        if is_lent or not store.home_relative_path:
            return str(store.path)
        return f"{SANDBOX_HOME}/{store.home_relative_path}"

    @cached_property
    def _home_tool_entries(self) -> dict[str, FileTreeEntry]:
        files = {
            str(location.home_relative_path): content
            for location, content in self._inventory.sanitized_configs.items()
            if location.home_relative_path
        }
        if self._selection and (shutil.which("pnpm") or shutil.which("corepack")):
            # Before version 11, pnpm reads only npm's variables, and npm warns of unknown ones.
            config_name = PNPM_CONFIG_LOCATION.removeprefix("~/")
            setting = os.fsencode(f"store-dir={self._get_pnpm_store_path()}\n")
            files[config_name] = files.get(config_name, b"") + setting
        # Without mounts, an environment's editable install would import the checkout's code.
        skipped_kinds = ("withheld",) if self._selection else ("withheld", "environments")
        symlinks: dict[str, FileTreeEntry] = {}
        for kind, location in (self._selection or self._inventory).tool_paths:
            name = location.home_relative_path or _get_home_relative_path(location.path)
            if name and kind not in skipped_kinds:
                symlinks[str(name)] = Symlink(str(location.path))
        return symlinks | files

    @cached_property
    def _home_program_entries(self) -> dict[str, FileTreeEntry]:
        paths = [*self._lent_paths, *_iter_home_programs()]
        if self._selection:
            paths += self._selection.programs.home_referenced_paths
        return {
            str(name): Symlink(str(path))
            for path in paths
            if not self._checkout.contains_path(path) and (name := _get_home_relative_path(path))
        }


class _LentPathSelection:
    """The selection of everything that is lent from outside the checkout."""

    def __init__(
        self, checkout: HostCheckout, inventory: ToolInventory, lent_paths: list[Path]
    ) -> None:
        self._checkout = checkout
        self.layout = MountLayout(checkout)
        self.programs = ProgramCollector(self.layout, checkout)
        self.tool_paths: list[ToolPath] = []  # those of `inventory` that can be lent
        self.warnings: list[str] = []  # what the project may need and does not get, with the fix

        self.programs.add_system_files()
        # The user's shell can have entered the checkout through a symlink, which tools recorded.
        for directory in list_paths_in_variables(["PWD"]):
            self.layout.resolve_path(directory)
        # Writable paths come first, since a directory that is already lent is not added again.
        for path in lent_paths:
            self.layout.lend_path(path, writable=True)
        self._add_inventory(inventory)
        self._add_programs()
        self._add_project_interpreters()
        self._redirect_editable_installs()
        names = filter(CERTIFICATE_VARIABLE_PATTERN.fullmatch, os.environ)
        for path in (*list_paths_in_variables(names), *inventory.certificate_paths):
            self.programs.add_certificates(path)
        for path in lent_paths:
            self._warn_about_masked_paths(path)

    def _add_inventory(self, inventory: ToolInventory) -> None:
        empty_directories = list(inventory.missing_directories)
        for tool_path in inventory.tool_paths:
            if not self._try_add_tool_path(tool_path) and tool_path.location.variable:
                empty_directories.append(tool_path.location.path)
        for directory in empty_directories:
            if not self.layout.contains_user_data(self.layout.resolve_path(directory)):
                self.layout.add_empty_directory(directory)
        for path in inventory.credential_paths:
            self.layout.mask_path(path)
        for location, content in inventory.sanitized_configs.items():
            logger.debug("lending only the allowed keys of %s", location.path)
            if not location.home_relative_path:
                self.layout.override_file(location.path, content)

    def _try_add_tool_path(self, tool_path: ToolPath) -> bool:
        kind, path = tool_path.kind, tool_path.location.path
        real_path = self.layout.resolve_path(path)
        if self.layout.contains_user_data(real_path):
            logger.debug("withholding %s: it contains HOME or the repository", path)
            return False
        # A tool works better with an empty cache than with a read-only one.
        is_writable_cache = kind == "caches" and os.access(real_path, os.W_OK)
        if is_writable_cache and not self.layout.can_overlay(real_path):
            logger.debug("withholding the cache %s: it cannot be an overlay layer", path)
            return False
        self.tool_paths.append(tool_path)
        if kind == "withheld":
            self.layout.mask_path(path)
        elif kind == "environments":
            self.programs.add_installation(path, writable=True)
        elif kind == "caches":
            self.layout.lend_path(path, writable=True, scan_depth="top")
        else:
            self.layout.lend_path(path, writable=kind == "installs")
            self.programs.site_packages += path.glob("site-packages")
            self.programs.add_linked_versions(path)
        return True

    def _add_programs(self) -> None:
        for prefix in list_paths_in_variables(["VIRTUAL_ENV", "CONDA_PREFIX"]):
            self.programs.add_installation(prefix, writable=True)
        for prefix in list_paths_in_variables(INSTALLATION_VARIABLES):
            self.programs.add_installation(prefix)
        for directory in list_path_directories():
            self.programs.add_program_directory(directory)
        for program in list_paths_in_variables(PROGRAM_VARIABLES):
            self.programs.add_program(program)
        for variable in LIBRARY_VARIABLES:
            for path in list_paths_in_variables([variable]):
                is_external = not self._checkout.resolve_checkout_path(path)
                if is_external and not self.programs.add_libraries(path):
                    self.warnings.append(format_unreachable_warning(variable, path))

    def _add_project_interpreters(self) -> None:
        """Lend the interpreters of the checkout's virtualenvs, which are part of the workspace."""
        root = self._checkout.root
        for pattern in _VIRTUALENV_GLOBS:
            for marker in glob.iglob(f"{pattern}/pyvenv.cfg", root_dir=root, include_hidden=True):
                virtualenv = (root / marker).parent
                self.programs.add_installation(virtualenv, writable=True)  # if it is a symlink
                interpreter = virtualenv / "bin/python"
                # A repository can track such a symlink, and point it to any of the user's scripts.
                if "py" in os.path.basename(os.path.realpath(interpreter)).partition(".")[0]:
                    self.programs.add_program(interpreter)

    def _redirect_editable_installs(self) -> None:
        """Make editable installs import the candidate's code, and warn of unmounted targets."""
        for site_packages in dict.fromkeys(self.programs.site_packages):
            for record, content, targets in self._checkout.iter_editable_installs(site_packages):
                self.layout.override_file(record, content)
                if self.layout.is_writable(record):  # a read-only environment is a tool's own
                    for path in targets:
                        if not self.layout.is_mounted(self.layout.resolve_path(path)):
                            self.warnings.append(format_unreachable_warning(record, path))

    def _warn_about_masked_paths(self, lent_directory: Path) -> None:
        root = lent_directory.resolve()
        mounts = self.layout.mounts
        masked = [Path(mount.target) for mount in mounts if mount.source != Path(mount.target)]
        masked = [path for path in masked if is_in_directory(path, root) and path.name != ".git"]
        if names := format_list(os.path.relpath(path, root) for path in masked):
            hint = "--mount gives a directory unfiltered"
            self.warnings.append(f"lending {lent_directory} without the secrets in {names}; {hint}")


def _iter_home_programs() -> Iterator[Path]:
    """Yield the paths to symlink in HOME, so that a command such as `~/.local/bin/tool` runs."""
    for directory in list_path_directories():
        if name := _get_home_relative_path(directory):
            programs = filter(is_executable_program, list_directory_entries(directory))
            if str(name) in _INSTALL_DIRECTORIES or directory.name not in ("bin", "shims"):
                yield from map(Path, programs)  # one symlink each, so that new files stay in HOME
            elif any(programs):
                yield directory


def _get_home_relative_path(path: Path) -> Path | None:
    home = Path.home()
    return path.relative_to(home) if home in path.parents else None
