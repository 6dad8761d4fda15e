"""The host's tool environment: its variables, and the paths that `ECOSYSTEMS` describes."""

import base64
import glob
import hashlib
import os
import pwd
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from git_speculate.toolchains.config_files import read_tool_config, strip_setting_credentials
from git_speculate.toolchains.ecosystems import (
    ECOSYSTEMS,
    INSTALLATION_VARIABLES,
    LIBRARY_VARIABLES,
    PROGRAM_VARIABLES,
    ToolConfigFile,
    ToolDirectory,
)

# Variables that can differ between one user's terminals, and do not affect what `setup` builds.
TERMINAL_VARIABLE_PATTERN = re.compile(r"PATH|LANG|LANGUAGE|LC_\w+|TZ|SHELL|TERM")
# The variables and configuration keys that name the certificates for a TLS-inspecting network.
CERTIFICATE_VARIABLE_PATTERN = re.compile(
    r"(NIX_)?SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|PIP_CERT|NODE_EXTRA_CA_CERTS|\w+_CAINFO"
)
_CERTIFICATE_KEY_PATTERN = re.compile(r"cert|cafile|http\.cainfo|ssl_verify")
_XDG_VARIABLES = frozendict(
    {".cache/": "XDG_CACHE_HOME", ".config/": "XDG_CONFIG_HOME", ".local/share/": "XDG_DATA_HOME"}
)
# Directories that editors add to the PATH of their terminals.
_EDITOR_DIRECTORY_PATTERN = re.compile(
    r"/\.(vscode|cursor|windsurf)[\w-]*/|/(Code|Cursor)/User/|/JetBrains/|/remote-cli$"
)

ToolPathKind = Literal["programs", "installs", "caches", "environments", "withheld"]


class ToolLocation(NamedTuple):
    """A host path, and the way in which a tool in a sandbox finds it, unless the path is fixed."""

    path: Path
    variable: str | None = None  # the variable that points to it
    home_relative_path: Path | None = None  # otherwise, the tool's default path under HOME


class ToolPath(NamedTuple):
    """A file or directory that matches a glob of a `ToolDirectory`."""

    kind: ToolPathKind
    location: ToolLocation


class ToolInventory:
    """The paths and settings of `ECOSYSTEMS` on this machine, for the project at `checkout`."""

    def __init__(self, checkout: Path) -> None:
        self.tool_paths: list[ToolPath] = []
        self.missing_directories: list[Path] = []  # caches and installs that a variable names
        self.sanitized_configs: dict[ToolLocation, bytes] = {}
        self.credential_paths: list[Path] = []
        self.certificate_paths: list[Path] = []  # those that the configuration files name
        self.variables: dict[str, str] = {}  # the user's variables that locate these paths
        self._checkout = checkout
        self._location_variables = dict(os.environ)  # and the settings equivalent to a variable
        for ecosystem in ECOSYSTEMS:
            for config_file in ecosystem.config_files:
                self._add_config_file(config_file)
            locations = map(self.resolve_location, ecosystem.credential_files)
            self.credential_paths += [location.path for location in locations if location]
        for directory in [*ecosystem.directories for ecosystem in ECOSYSTEMS]:
            self._add_tool_directory(directory)

    def resolve_location(self, location_spec: str) -> ToolLocation | None:
        return resolve_tool_location(location_spec, self._location_variables)

    def _add_config_file(self, file: ToolConfigFile) -> None:
        location = self.resolve_location(file.location_spec)
        if not location or not os.path.isfile(location.path):
            return
        config = read_tool_config(location.path, file.allowed_keys, is_yaml=file.is_yaml)
        self.sanitized_configs[location] = config.sanitized_content
        self._record_variable(location)
        for key, value in config.values:
            if key in file.key_to_variable:
                path = re.sub(r"^\$\{(user\.home|HOME)\}", "~", value)
                self._location_variables.setdefault(file.key_to_variable[key], path)
            elif _CERTIFICATE_KEY_PATTERN.fullmatch(key) and os.path.isabs(value):
                self.certificate_paths.append(Path(value))

    def _add_tool_directory(self, directory: ToolDirectory) -> None:
        if not (location := self.resolve_location(directory.location_spec)):
            return
        self._record_variable(location)
        root, variable, home_path = location
        for kind in get_args(ToolPathKind):
            for pattern in getattr(directory, kind).split():
                names = self._expand_glob(root, pattern)
                for name in names:
                    match = ToolLocation(root / name, variable, home_path and home_path / name)
                    self.tool_paths.append(ToolPath(kind, match))
                is_written = kind in ("installs", "caches") and not glob.has_magic(pattern)
                if is_written and variable and not names:
                    self.missing_directories.append(root / pattern)

    def _expand_glob(self, directory: Path, pattern: str) -> list[str]:
        if not os.path.isdir(directory):
            return []
        # Poetry and Hatch name a project's environments after this digest of its path.
        digest = base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(self._checkout)).digest())
        pattern = pattern.format(name=glob.escape(self._checkout.name), hash=digest.decode()[:8])
        return sorted(glob.glob(pattern, root_dir=directory))

    def _record_variable(self, location: ToolLocation) -> None:
        if location.variable and location.variable in os.environ:
            self.variables[location.variable] = os.environ[location.variable]


def resolve_tool_location(location_spec: str, variables: Mapping[str, str]) -> ToolLocation | None:
    """Return the first alternative in `location_spec` that needs no variable that is unset."""
    for alternative in location_spec.split():
        if alternative.startswith("/"):
            return ToolLocation(Path(alternative))
        root, _, subpath = alternative.partition("/")
        if root == "~":
            return ToolLocation(_resolve_home_path(subpath, variables), None, Path(subpath))
        variable = root.removeprefix("$")
        value = variables.get(variable, "").split(":")[0]  # GOPATH's first entry has the caches
        if value.startswith(("/", "~/")):
            return ToolLocation(Path(value, subpath).expanduser(), variable)
    return None


def get_forwarded_variables() -> dict[str, str]:
    """Return the user's variables that tools need in a sandbox, without their credentials."""
    patterns = [ecosystem.variable_pattern for ecosystem in ECOSYSTEMS]
    patterns += [CERTIFICATE_VARIABLE_PATTERN.pattern, TERMINAL_VARIABLE_PATTERN.pattern]
    patterns += [*INSTALLATION_VARIABLES, *LIBRARY_VARIABLES, *PROGRAM_VARIABLES]
    names = filter(re.compile("|".join(filter(None, patterns))).fullmatch, os.environ)
    variables = {name: strip_setting_credentials(os.environ[name]) for name in names}
    user = get_host_user_name()
    # No command has a terminal, so the user's TERM does not apply.
    return variables | {"USER": user, "LOGNAME": user, "SHELL": get_default_shell(), "TERM": "dumb"}


def get_host_user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # for example, in a container that was started with --user
        return "user"


def get_default_shell() -> str:
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def get_stable_path_entries() -> list[str]:
    """Return the entries of PATH that are the same in each of the user's terminals."""
    entries = []
    git_exec_path = os.environ.get("GIT_EXEC_PATH")  # git adds it to run `git speculate`
    for entry in os.get_exec_path():
        if "/fnm_multishells/" in entry:  # a symlink that lasts as long as one shell
            entries.append(os.path.realpath(entry))
        elif entry != git_exec_path and not _EDITOR_DIRECTORY_PATTERN.search(entry):
            entries.append(entry)
    return list(dict.fromkeys(entries))


def list_path_directories() -> list[Path]:
    return [Path(entry) for entry in get_stable_path_entries() if os.path.isabs(entry)]


def list_paths_in_variables(names: Iterable[str]) -> list[Path]:
    """Return the absolute paths in the colon-separated environment variables `names`."""
    entries = [*os.environ.get(name, "").split(":") for name in names]
    return [Path(entry) for entry in entries if os.path.isabs(entry)]


def _resolve_home_path(subpath: str, variables: Mapping[str, str]) -> Path:
    for prefix, variable in _XDG_VARIABLES.items():
        if subpath.startswith(prefix) and variables.get(variable):
            xdg_path = Path(variables[variable], subpath.removeprefix(prefix))
            if os.path.exists(xdg_path):  # some tools ignore the variable
                return xdg_path
    return Path.home() / subpath
