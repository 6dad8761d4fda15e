"""The local Podman installation: its configuration files, and finding or starting its service.

The API also reports the configuration, but that request takes a third of a second.
"""

import errno
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

from git_speculate.util.cancellation import wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.locks import lock_path
from git_speculate.util.logs import get_logger
from git_speculate.util.network_environment import CERTIFICATE_VARIABLES, get_proxy_variables

logger = get_logger(__name__)

_SERVICE_IDLE_TIMEOUT_SECONDS = 10
_COMMAND_TIMEOUT_SECONDS = 30
_INSTALL_COMMANDS = (
    "apt-get install podman uidmap",
    "dnf install podman",
    "pacman -S podman",
    "zypper install podman",
    "apk add podman",
)


def read_containers_conf_value(table: str, key: str) -> str | None:
    """Return `key` in `table` from the last containers.conf file that sets it."""
    value = None
    for path in _list_containers_conf_paths():
        with suppress(OSError, ValueError):  # Podman reports an invalid file
            value = tomllib.loads(path.read_text()).get(table, {}).get(key, value)
    return value


def find_seccomp_profile() -> Path | None:
    """Return the path of Podman's seccomp profile, or None if it uses its built-in profile."""
    paths = ["/etc/containers/seccomp.json", "/usr/share/containers/seccomp.json"]
    if configured_path := read_containers_conf_value("containers", "seccomp_profile"):
        paths = [configured_path]
    return next((Path(p) for p in paths if os.path.isabs(p) and os.access(p, os.R_OK)), None)


def find_podman_socket() -> Path:
    """Return the socket of a listening Podman service. On Linux, start one if necessary."""
    if url := os.environ.get("CONTAINER_HOST"):
        path = Path(url.removeprefix("unix://"))
        if not url.startswith("unix://") or not _is_socket_listening(path):
            cause = f"no local Podman service answers at CONTAINER_HOST={url}"
            raise SpeculateError("sandbox", f"{cause}; start it, or unset that variable")
        return path
    is_installed = shutil.which("podman")
    # The system's service pulls without this process's proxy. A private service inherits it.
    needs_private_service = is_installed and get_proxy_variables()
    if not needs_private_service and _is_socket_listening(path := _get_default_socket_path()):
        return path
    if not is_installed:
        raise SpeculateError("sandbox", f"Podman is not installed; run `{_get_install_command()}`")
    return _ensure_private_service() if sys.platform == "linux" else _find_machine_socket()


def ensure_runtime_directory() -> Path:
    """Return a private directory. TMPDIR or the cache could exceed a socket path's 108 bytes."""
    directory = Path(os.environ.get("XDG_RUNTIME_DIR") or "/tmp", f"git-speculate-{os.getuid()}")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot create {directory}: {error.strerror}; check XDG_RUNTIME_DIR"
        raise SpeculateError("sandbox", message) from None
    status = directory.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise SpeculateError("sandbox", f"{directory} is accessible to other users; remove it")
    return directory


def _list_containers_conf_paths() -> list[Path]:
    if exclusive_path := os.environ.get("CONTAINERS_CONF"):
        paths = [Path(exclusive_path)]
    else:
        paths = [Path("/usr/share/containers/containers.conf")]
        for parent in "/etc", os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"):
            paths.append(Path(parent, "containers/containers.conf"))
            paths += sorted(Path(parent, "containers/containers.conf.d").glob("*.conf"))
    if override_path := os.environ.get("CONTAINERS_CONF_OVERRIDE"):
        paths.append(Path(override_path))
    return paths


def _get_default_socket_path() -> Path:
    if os.getuid() == 0:
        return Path("/run/podman/podman.sock")
    return Path(os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}"), "podman/podman.sock")


def _get_install_command() -> str:
    if sys.platform != "linux":
        return "brew install podman"
    commands = (command for command in _INSTALL_COMMANDS if shutil.which(command.split()[0]))
    return f"sudo {next(commands, _INSTALL_COMMANDS[0])}"


def _find_machine_socket() -> Path:
    # Without a name, `inspect` reports only the default machine.
    for machine in json.loads(_run_podman_machine("list", "--format", "json") or "null") or []:
        if machine["Running"]:
            template = "{{.ConnectionInfo.PodmanSocket.Path}}"
            name = machine["Name"].removesuffix("*")
            path = Path(_run_podman_machine("inspect", "--format", template, name))
            if _is_socket_listening(path):
                return path
    hint = "run `podman machine start`, after `podman machine init`"
    raise SpeculateError("sandbox", f"no Podman machine is running; {hint}")


def _run_podman_machine(*arguments: str) -> str:
    command, timeout = ["podman", "machine", *arguments], _COMMAND_TIMEOUT_SECONDS
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        message = f"`podman machine {arguments[0]}` did not exit within {timeout:g}s"
        raise SpeculateError("sandbox", f"{message}; restart the Podman machine") from None
    logger.debug("%s exited with %d: %s", command, process.returncode, process.stderr)
    return process.stdout.strip()


def _ensure_private_service() -> Path:
    """Return the socket of a service that inherited this process's namespaces and settings."""
    names = {"HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "SSL_CERT_DIR", *CERTIFICATE_VARIABLES}
    names |= {name for name in os.environ if name.startswith("CONTAINERS_")}
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "user")]
    variables = sorted(item for item in os.environ.items() if item[0] in names)
    digest = hashlib.sha256(repr([get_proxy_variables(), *namespaces, *variables]).encode())
    socket_path = ensure_runtime_directory() / f"{digest.hexdigest()[:12]}.sock"
    lock_file = socket_path.with_name("starting")
    lock_file.touch()
    with lock_path(lock_file):
        if not _is_socket_listening(socket_path):
            _start_service(socket_path)
    return socket_path


def _start_service(socket_path: Path) -> None:
    logger.debug("starting a Podman service at %s", socket_path)
    socket_path.unlink(missing_ok=True)
    options = ["--time", str(_SERVICE_IDLE_TIMEOUT_SECONDS), f"unix://{socket_path}"]
    timeout = _COMMAND_TIMEOUT_SECONDS
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            ["podman", "system", "service", *options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=socket_path.parent,  # where conmon writes a file named `oom`
            start_new_session=True,
        )
        wait_until(
            lambda: _is_socket_listening(socket_path) or process.poll() is not None, timeout, 0.005
        )
        if not _is_socket_listening(socket_path):
            cause = f"did not start within {timeout:g}s" if process.poll() is None else "exited"
            process.kill()
            log.seek(0)
            output = log.read().decode(errors="replace").strip()
            message = f"the Podman service at {socket_path} {cause}; check `podman info`"
            raise SpeculateError("sandbox", f"{message}\n{output}")


def _is_socket_listening(socket_path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # a hung service's backlog can be full
        return probe.connect_ex(str(socket_path)) in (0, errno.EAGAIN)
