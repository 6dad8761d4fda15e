"""Detection of the user's secrets among the files of a lent directory.

The cache treats a package as one directory, since installers replace packages whole. A warm scan
therefore costs one `stat` for each package, and for each directory outside packages.
"""

import os
import re
import shlex
from pathlib import Path

from git_speculate.toolchains.config_files import read_tool_config
from git_speculate.toolchains.directory_cache import list_directory_entries, scan_tree_cached
from git_speculate.toolchains.ecosystems import ALLOWED_KEYS_BY_FILE_NAME, ECOSYSTEMS, MAVEN_KEYS

_SCAN_RULES_VERSION = 3  # increment this when the result of `_is_potential_secret` changes
_MAX_SCANNED_BYTES = 16384
_CREDENTIAL_FILE_PATTERN = re.compile(
    r"\.env(\.(?!example|sample|template).+|rc)?|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|\.(netrc|pypirc|pgpass|git-credentials|yarnrc\.yml|htpasswd|Renviron|\w+_history)"
)
_CREDENTIAL_DIRECTORY_PATTERN = re.compile(r"\.(git|ssh|aws|azure|gnupg|kube|docker|secrets)")
_CREDENTIAL_FILE_NAMES = {
    *map(os.path.basename, ecosystem.credential_files) for ecosystem in ECOSYSTEMS
}
_SECRET_NAME_PATTERN = re.compile(
    r"(?i)(^|[-_.])(token|secrets?|passw(or)?ds?|credentials?|creds|api[-_]?keys?"
    r"|service[-_]account)($|[-_.])"
)
_KEY_SUFFIXES = {".env", ".key", ".p12", ".pfx", ".kdbx", ".ppk", ".tfvars", ".tfstate"}
_DATA_SUFFIXES = {".pem", ".txt", ".json", ".yml", ".yaml", ".toml", ".ini"}
_DATA_SUFFIXES |= {".cfg", ".conf", ".properties", ".csv"}
_CODE_FILE_PATTERN = re.compile(
    r".*\.(so(\.\d+)*|a|o|la|pc|cmake|h|hh|hpp|inc|node|wasm|jar|class|rlib|py[ci]?|[cm]?js|ts"
    r"|rb|p[lm]|php|lua|tcl|awk|(ba|z)?sh|fish|go|rs|el|vim|mk|m4)"
)
_SECRET_CONTENT_PATTERN = re.compile(
    rb"""(?im)PRIVATE KEY-----|^[ \t"']*[\w.-]*(password|secret|token|(api|access|private)"""
    rb"""[-_]?key)["']?[ \t]*[:=][ \t]*["']?[\w+/.@!-]{6,}["',]*\s*$"""
)
# Installers create these as temporary files, whose private mode they keep.
_INSTALLER_FILE_PATTERN = re.compile(r"(lock|/\.tox-info\.json|/pyvenv\.cfg|\.dist-info/[A-Z]+)$")
# Directories whose subdirectories are packages.
_PACKAGE_PARENT_PATTERN = re.compile(
    r"(site|dist)-packages|node_modules|\.pnpm|gems|Cellar|rustlib|pkgs|(python|pypy)\d[\d.]*t?"
    r"|perl5?|ruby|include|doc|man|locale|terminfo|zoneinfo|cmake-[\d.]+|Homebrew"
)
_ACTIVATION_SCRIPT_PATTERN = re.compile(r"(?i)(pre|post)?(de)?activate(_this)?(\.\w+)?")
_EXPORTED_VARIABLE_PATTERN = re.compile(
    r"""(?m)(?:\bexport\s+|\bsetenv\s+|\bset\s+-\w*x\w*\s+|\$env[:.](?=\w+\s*=)|environ\[["']"""
    r"""|^(?=\w+=))(\w+)"""
)
_ACTIVATION_VARIABLE_PATTERN = re.compile(
    r"(VIRTUAL|_OLD)_\w+|PATH|PS1|PYTHONHOME|T(CL|K)_LIBRARY|PKG_CONFIG_PATH|SCRIPT_PATH"
)
_ACTIVATION_SCRIPT_TEMPLATE = """\
deactivate () {{ PATH=${{PATH#"$VIRTUAL_ENV/bin:"}}; unset VIRTUAL_ENV; unset -f deactivate; }}
export VIRTUAL_ENV={virtualenv}
export PATH="$VIRTUAL_ENV/bin:$PATH"
"""


def find_potential_secrets(root: Path) -> list[Path]:
    """Return the paths at any depth under `root` that need `get_sanitized_content`."""
    namespace = f"secrets {_SCAN_RULES_VERSION}"
    paths = scan_tree_cached(root, namespace, lambda directory: _scan_directory(directory, root))
    return [Path(path) for path in paths if os.path.lexists(path)]


def find_top_level_potential_secrets(root: Path) -> list[Path]:
    entries = list_directory_entries(root)
    return [Path(entry) for entry in entries if _needs_sanitizing(entry, root, in_package=False)]


def get_sanitized_content(path: Path) -> bytes | None:
    """Return what a sandbox gets instead of the potential secret `path`, or None if it is safe."""
    if not path.is_file():
        return b""
    if _is_activation_script(path):
        if not _is_activation_script_modified(path):
            return None
        script = _ACTIVATION_SCRIPT_TEMPLATE.format(virtualenv=shlex.quote(str(path.parents[1])))
        return os.fsencode(script) if path.name == "activate" else b""
    if path.name in ALLOWED_KEYS_BY_FILE_NAME:
        content = read_tool_config(path, ALLOWED_KEYS_BY_FILE_NAME[path.name]).sanitized_content
        return None if os.access(path, os.R_OK) and content == path.read_bytes() else content
    if path.name == "settings.xml":
        return read_tool_config(path, MAVEN_KEYS).sanitized_content
    if not path.stat().st_size:
        return None
    return b"{}" if path.name == "state" else b""  # conda parses its variables as JSON


def is_executable_program(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a program. Some file systems mark every file as executable."""
    name = os.path.basename(path)
    suffix = os.path.splitext(name)[1]
    if _CREDENTIAL_FILE_PATTERN.fullmatch(name) or suffix in _KEY_SUFFIXES:
        return False
    return suffix not in _DATA_SUFFIXES and os.access(path, os.X_OK) and os.path.isfile(path)


def is_public_library(file: Path) -> bool:
    """Return whether `file` is code, and neither its name nor its mode marks it as private."""
    if not _CODE_FILE_PATTERN.fullmatch(file.name) or not os.path.isfile(file):
        return False
    has_private_name = file.name.startswith(".") or _is_secret_script(file.name)
    return not has_private_name and not _has_private_mode(file, file.parent)


def read_public_certificates(path: Path) -> bytes:
    """Return the content of the PEM file at `path`, without any private key."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    pattern = rb"-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [A-Z ]*CERTIFICATE-----\s*"
    content = path.read_bytes()
    return b"".join(re.findall(pattern, content)) if b"PRIVATE KEY" in content else content


def read_file_prefix(path: os.PathLike[str], byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of `path`, or none if it is unreadable."""
    try:
        with open(path, "rb") as file:
            return file.read(byte_count)
    except OSError:
        return b""


def _scan_directory(directory: str, root: Path) -> tuple[list[str], list[str]]:
    """Return the potential secrets in `directory`, and the subdirectories to scan separately."""
    in_package = _is_package_directory(directory)
    paths = []
    subdirectories: list[str] = []
    pending = [directory]
    while pending:
        for entry in list_directory_entries(pending.pop()):
            if _needs_sanitizing(entry, root, in_package=in_package):
                paths.append(entry.path)
            elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                (pending if in_package else subdirectories).append(entry.path)
    return paths, subdirectories


def _is_package_directory(directory: str) -> bool:
    parent, name = os.path.split(directory)
    if _PACKAGE_PARENT_PATTERN.fullmatch(name) or re.fullmatch(r"\.cache|[\d.]+", name):
        return False  # it contains packages, a tool's own files, or one version of a language
    if name in ("src", "test", "api") and os.path.exists(f"{parent}/pkg/tool"):
        return True  # Go's standard library
    return bool(_PACKAGE_PARENT_PATTERN.fullmatch(os.path.basename(parent)))


def _needs_sanitizing(entry: os.DirEntry[str], root: Path, *, in_package: bool) -> bool:
    try:
        return _is_potential_secret(entry, root, in_package=in_package)
    except OSError:  # it was just removed, or its directory is not searchable
        return False


def _is_potential_secret(entry: os.DirEntry[str], root: Path, *, in_package: bool) -> bool:
    """Return whether `entry`, under `root`, may be unsafe for a sandbox.

    A package is public, including its test keys and sample settings. So `in_package` limits this
    to the files that are certainly the user's.
    """
    name = entry.name
    if entry.is_symlink():
        return False  # in a sandbox it resolves only to lent paths
    if entry.is_dir():
        return bool(_CREDENTIAL_DIRECTORY_PATTERN.fullmatch(name))
    if not entry.is_file():
        return True  # a socket or a pipe connects to a host process
    if _is_activation_script(entry):
        return True
    if _CODE_FILE_PATTERN.fullmatch(name):
        return not in_package and _is_secret_script(name) and not is_executable_program(entry)
    is_known_name = name in ALLOWED_KEYS_BY_FILE_NAME or _CREDENTIAL_FILE_PATTERN.fullmatch(name)
    if is_known_name or _has_private_mode(entry, root):
        return True
    if in_package or is_executable_program(entry.path):
        return False
    parent_name = os.path.basename(os.path.dirname(entry.path))
    suffix = os.path.splitext(name)[1]
    if name in _CREDENTIAL_FILE_NAMES or suffix in _KEY_SUFFIXES:
        return True
    if (parent_name, name) in {("conda-meta", "state"), ("conf", "settings.xml")}:
        return True
    if suffix and suffix not in _DATA_SUFFIXES:
        return False
    # Maven needs its bin/m2.conf.
    if (parent_name == "bin" and suffix != ".conf") or _SECRET_NAME_PATTERN.search(name):
        return True
    content = read_file_prefix(entry, _MAX_SCANNED_BYTES)
    return b"\0" not in content and bool(_SECRET_CONTENT_PATTERN.search(content))


def _is_secret_script(name: str) -> bool:
    """Return whether `name` suggests a shell script that sets secrets, such as secrets.sh."""
    return name.endswith("sh") and bool(_SECRET_NAME_PATTERN.search(name))


def _has_private_mode(file: os.DirEntry[str] | Path, root: Path) -> bool:
    """Return whether `file` is private although its parent or `root` is not, so not by umask."""
    if file.stat().st_mode & 0o144 or _INSTALLER_FILE_PATTERN.search(os.fspath(file)):
        return False
    return any(os.stat(directory).st_mode & 0o044 for directory in (os.path.dirname(file), root))


def _is_activation_script(file: os.DirEntry[str] | Path) -> bool:
    if not _ACTIVATION_SCRIPT_PATTERN.fullmatch(file.name):
        return False
    return os.path.exists(Path(file).parents[1] / "pyvenv.cfg")


def _is_activation_script_modified(script: Path) -> bool:
    """Return whether the user may have added a line such as `export API_KEY=...` to `script`."""
    if not os.access(script, os.R_OK):
        return True
    creation_time = min(path.lstat().st_mtime for path in script.parent.glob("*[aA]ctivate*"))
    if script.stat().st_mtime > creation_time + 2:
        return True
    exported_names = _EXPORTED_VARIABLE_PATTERN.findall(script.read_text(errors="replace"))
    return not all(map(_ACTIVATION_VARIABLE_PATTERN.fullmatch, exported_names))
