"""Discovery of the host's programs, and of the libraries and data that they need to run."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from git_speculate.toolchains.checkout import HostCheckout
from git_speculate.toolchains.config_files import read_tool_config
from git_speculate.toolchains.directory_cache import list_directory_entries, scan_tree_cached
from git_speculate.toolchains.ecosystems import (
    ALLOWED_KEYS_BY_FILE_NAME,
    DEFAULT_COMPONENT_GLOBS,
    INSTALLATION_KINDS,
    SYSTEM_DIRECTORIES,
)
from git_speculate.toolchains.mount_layout import MountLayout
from git_speculate.toolchains.secret_scan import (
    is_executable_program,
    is_public_library,
    read_file_prefix,
    read_public_certificates,
)

_ELF_MAGIC = b"\x7fELF"
_MAX_SCRIPT_BYTES = 8192
# A directory with more entries is assumed to come from an installer, and not from the user.
_MAX_INSPECTED_ENTRY_COUNT = 1000
# Files that can be next to an installation's components when it is lent as one mount.
_METADATA_FILE_PATTERN = re.compile(
    r"(LICEN[CS]E|NOTICE|README|CHANGELOG|COPYING|PATENTS|SECURITY|CONTRIBUTING)[\w.-]*"
    r"|CACHEDIR\.TAG|\.gitignore|\.lock"
)
# A path in a script: relative to HOME, relative to the script's directory, or absolute.
_PATH_REFERENCE_PATTERN = re.compile(
    r"""(?:(?P<home>~|\$HOME|\$\{HOME\})|(?P<relative>[)}]|\$\w+))?["']?(?P<path>(/[\w.+@-]+)+)"""
)
_SYSTEM_PREFIXES = tuple(f"{directory}/" for directory in (*SYSTEM_DIRECTORIES, "/dev"))
_PUBLIC_ETC_PATTERN = re.compile(
    r"ld\.so\..*|ld-musl.*|ca-certificates|crypto-policies|localtime|timezone|shells"
    r"|os-release|lsb-release|debian_version|protocols|services|mime\.types|magic|fonts|terminfo"
    r"|python[\d.]*|perl|php|java.*|R|locale\.alias|xml|ImageMagick-\d+"
)
_PUBLIC_ETC_SUBPATHS = (
    "ssl/certs ssl/cert.pem ssl/openssl.cnf maven/m2.conf maven/logging"
    " pki/ca-trust pki/java pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf"
)


class ProgramCollector:
    """A collector that adds programs and their dependencies to `layout`."""

    def __init__(self, layout: MountLayout, checkout: HostCheckout) -> None:
        self._layout = layout
        self._checkout = checkout
        self._home = Path.home()
        self._visited: set[tuple[Path, str]] = set()
        self.home_referenced_paths: list[Path] = []  # files that scripts name through $HOME
        self.site_packages: list[Path] = []  # of the Python installations that were added

    def add_system_files(self) -> None:
        """Lend the operating system's programs, libraries and public configuration."""
        for directory in SYSTEM_DIRECTORIES:
            self._layout.lend_path(Path(directory), scan_depth="none")
        self._layout.lend_path(Path("/usr/local"))
        names = [entry.name for entry in list_directory_entries("/etc")]
        for name in (*filter(_PUBLIC_ETC_PATTERN.fullmatch, names), *_PUBLIC_ETC_SUBPATHS.split()):
            self._layout.lend_path(Path("/etc", name))
        self.add_program_directory(Path("/etc/alternatives"))
        for entry in list_directory_entries("/etc/ld.so.conf.d"):
            if os.access(entry, os.R_OK) and entry.is_file():
                for directory in re.findall(r"(?m)^/\S+", os.fsdecode(Path(entry).read_bytes())):
                    self.add_libraries(Path(directory))

    def add_certificates(self, path: Path) -> None:
        """Lend the certificates in the file or directory at `path`, without private keys."""
        path = self._layout.resolve_path(path)
        if self._layout.is_mounted(path):
            return
        if certificates := read_public_certificates(path):
            self._layout.override_file(path, certificates)
        for entry in list_directory_entries(path):
            if re.fullmatch(r"[0-9a-f]{8}\.\d+|.*\.(pem|crt)", entry.name):
                self.add_certificates(Path(entry))

    def add_program_directory(self, directory: Path) -> None:
        """Lend the programs in `directory`, and the installation whose `bin` it is."""
        directory = self._layout.resolve_path(directory)
        if not os.path.isdir(directory) or not self._visit_path(directory):
            return
        if f"{directory}/".startswith(_SYSTEM_PREFIXES):
            self._add_external_references(directory)
            return
        if directory.name in ("bin", "sbin", "condabin"):
            self.add_installation(directory.parent)
        is_mounted = self._layout.is_mounted(directory)
        for entry in list_directory_entries(directory):
            if not is_mounted or (entry.is_symlink() and "/" in os.readlink(entry)):
                self.add_program(Path(entry))

    def add_program(self, path: Path) -> None:
        if not is_executable_program(path) or not is_executable_program(os.path.realpath(path)):
            return
        if os.path.exists(path.parent.parent / "pyvenv.cfg"):
            # A virtualenv's interpreter is a symlink, and finds its packages by the symlink's path.
            self.add_installation(path.parent.parent)
        program = self._layout.resolve_path(path)
        if str(program).startswith(_SYSTEM_PREFIXES) or not self._visit_path(program):
            return
        if "node_modules" in program.parts:
            self._lend_unless_user_data(_get_outermost_node_modules(program))
        elif program.parent.name == "bin":
            self.add_program_directory(program.parent)
        elif program.parent.is_relative_to("/opt") and any(program.parent.glob("*.so")):
            self._lend_unless_user_data(program.parent)  # an application, such as a browser
        if not self._layout.is_mounted(program):
            self._layout.lend_path(program)
            self._add_script_dependencies(program)

    def add_installation(self, prefix: Path, *, writable: bool = False) -> None:
        """Lend the components of `prefix` that its kind of installation needs."""
        prefix = self._layout.resolve_path(prefix)
        is_system = f"{prefix}/".startswith(_SYSTEM_PREFIXES)
        if is_system or not os.path.isdir(prefix) or not self._visit_path(prefix, "installation"):
            return
        if component_globs := self._detect_component_globs(prefix):
            self._lend_components(prefix, component_globs, writable)
            self.site_packages += prefix.glob("lib/python*/site-packages")
            self.add_program_directory(prefix / "bin")
        elif prefix == self._home / ".local" or not self._layout.contains_user_data(prefix):
            self._add_script_libraries(prefix)

    def add_linked_versions(self, versions_directory: Path) -> None:
        """Lend the installations that a version manager has symlinked into `versions_directory`."""
        entries = list_directory_entries(versions_directory)
        if versions_directory.name in ("installs", "candidates"):  # one subdirectory per tool
            entries = [*list_directory_entries(tool.path) for tool in entries]
        for symlink in [Path(entry) for entry in entries if entry.is_symlink()]:
            if not self._layout.is_mounted(self._layout.resolve_path(symlink)):
                self.add_program_directory(symlink / "bin")

    def add_libraries(self, path: Path) -> bool:
        """Lend only the code at `path`. Return False if it cannot be lent safely."""
        path = self._layout.resolve_path(path)
        if self._checkout.contains_path(path) or self._layout.is_mounted(path):
            return True
        if self._layout.contains_user_data(path):
            return False
        if path.name not in ("node_modules", "site-packages"):
            if (files := _list_files_within_limit(path)) is not None:
                for file in files:
                    self._add_code_file(file)
                return True
            if os.path.lexists(path / ".git") or os.path.lexists(path.parent / ".git"):
                return False  # one of the user's projects, and too large to filter by file
        self._layout.lend_path(path)
        return True

    def _visit_path(self, path: Path, category: str = "programs") -> bool:
        """Record `path` as visited. Return whether it is new and outside the checkout."""
        is_new = (path, category) not in self._visited
        self._visited.add((path, category))
        return is_new and not self._checkout.contains_path(path)

    def _detect_component_globs(self, prefix: Path) -> str | None:
        """Return the globs to lend from `prefix`, or None if no known installer created it."""
        if not os.access(prefix, os.R_OK | os.X_OK):
            return None
        for kind in INSTALLATION_KINDS:
            if any(prefix.glob(kind.marker_glob)):
                return kind.component_globs
        is_private = self._layout.contains_user_data(prefix) or prefix == self._home / ".local"
        if is_private or os.path.lexists(prefix / ".git") or not os.path.isdir(prefix / "lib"):
            return None
        entries = list_directory_entries(prefix / "bin")
        files = (entry for entry in entries if entry.is_file(follow_symlinks=False))
        is_compiled = any(read_file_prefix(file, len(_ELF_MAGIC)) == _ELF_MAGIC for file in files)
        return DEFAULT_COMPONENT_GLOBS if is_compiled else None

    def _lend_components(self, prefix: Path, component_globs: str, writable: bool) -> None:
        components = [*prefix.glob(pattern) for pattern in component_globs.split()]
        other_names = {entry.name for entry in list_directory_entries(prefix)}
        other_names -= {path.name for path in components}
        has_only_components = all(map(_METADATA_FILE_PATTERN.fullmatch, other_names))
        if has_only_components and not self._layout.contains_user_data(prefix):
            self._layout.lend_path(prefix, writable=writable)
            return
        for path in components:
            if path.is_symlink():  # it can point anywhere, for example to the user's documents
                self.add_libraries(path)
            else:
                self._lend_unless_user_data(path, writable)
        for path in (prefix / "pip.conf", prefix / "etc/npmrc", prefix / ".condarc"):
            if os.path.isfile(path):
                config = read_tool_config(path, ALLOWED_KEYS_BY_FILE_NAME[path.name])
                self._layout.override_file(path, config.sanitized_content)

    def _lend_unless_user_data(self, path: Path, writable: bool = False) -> None:
        if not self._layout.contains_user_data(path):
            self._layout.lend_path(path, writable=writable)

    def _add_script_libraries(self, prefix: Path) -> None:
        """Lend the code in `prefix`'s library directories, and those named after its programs."""
        programs = filter(is_executable_program, list_directory_entries(prefix / "bin"))
        if not (program_names := {program.name for program in programs}):
            return
        library_directories = [prefix / name for name in ("lib", "lib64", "libexec")]
        # Programs store their credentials in ~/.local/share.
        data_directories = [] if prefix == self._home / ".local" else [prefix / "share"]
        for directory in library_directories + data_directories:
            for entry in list_directory_entries(directory):
                if entry.name in program_names and entry.is_dir(follow_symlinks=False):
                    self._lend_unless_user_data(Path(entry))
        for directory in library_directories:
            self.add_libraries(directory)

    def _add_code_file(self, file: Path) -> None:
        if is_executable_program(file):
            self.add_program(file)
        elif is_public_library(file) and is_public_library(Path(os.path.realpath(file))):
            self._layout.lend_path(file)

    def _add_script_dependencies(self, script: Path) -> None:
        """Lend the interpreter of `script`, and the programs and code that it refers to."""
        text = os.fsdecode(read_file_prefix(script, _MAX_SCRIPT_BYTES))
        if "\0" in text:
            return
        for match in _PATH_REFERENCE_PATTERN.finditer(text):
            root = self._home if match["home"] else script.parent if match["relative"] else "/"
            path = Path(root, match["path"].lstrip("/"))
            if str(path).startswith(_SYSTEM_PREFIXES) or not os.path.isfile(path):
                continue
            # A sourced file outside the script's directory usually sets the user's variables.
            is_sourced = path.suffix.endswith("sh") and not is_executable_program(path)
            if is_sourced and not match["relative"]:
                continue
            if "node_modules" in path.parts and is_public_library(path):
                self.add_libraries(_get_outermost_node_modules(path))
            self._add_code_file(path)
            if match["home"]:
                self.home_referenced_paths.append(path)
        for module in re.findall(r"^(?:from|import) (\w+)", text, re.MULTILINE):
            self._add_code_file(script.with_name(f"{module}.py"))
            if os.path.isfile(script.with_name(module) / "__init__.py"):
                self.add_libraries(script.with_name(module))

    def _add_external_references(self, directory: Path) -> None:
        """Lend the targets of the symlinks and wrapper scripts in the system `directory`."""
        for path in map(Path, scan_tree_cached(directory, "references", _find_external_references)):
            if path.is_symlink():
                self.add_program(path)
            else:
                self._add_script_dependencies(path)


def _find_external_references(directory: str) -> tuple[list[str], list[str]]:
    """Return the entries that can refer outside the system directories, and no subdirectories."""
    paths = []
    for entry in list_directory_entries(directory):
        if entry.is_symlink():
            target = os.path.normpath(os.path.join(directory, os.readlink(entry)))
            if not target.startswith(_SYSTEM_PREFIXES):
                paths.append(entry.path)
        elif entry.is_file() and entry.stat().st_size < _MAX_SCRIPT_BYTES:
            is_local = directory.startswith("/usr/local/")
            if is_local or b"/opt/" in read_file_prefix(entry, _MAX_SCRIPT_BYTES):
                paths.append(entry.path)
    return paths, []


def _get_outermost_node_modules(path: Path) -> Path:
    """Return the first node_modules in `path`, which contains all of a package's dependencies."""
    return Path(*path.parts[: path.parts.index("node_modules") + 1])


def _list_files_within_limit(path: Path) -> list[Path] | None:
    """Return the files and symlinks at or under `path`, or None if it has too many entries."""
    if not os.path.isdir(path):
        return [path]
    entries = _walk_visible_directories(path)
    inspected = islice(entries, _MAX_INSPECTED_ENTRY_COUNT + 1)
    files = [Path(entry) for entry in inspected if not entry.is_dir(follow_symlinks=False)]
    return None if next(entries, None) else files


def _walk_visible_directories(directory: str | Path) -> Iterator[os.DirEntry[str]]:
    for entry in list_directory_entries(directory):
        yield entry
        if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
            yield from _walk_visible_directories(entry.path)
