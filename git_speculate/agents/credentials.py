"""The sources of credentials on the host: keychains, helper commands and logins."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from git_speculate.util.errors import SpeculateError
from git_speculate.util.locks import lock_path
from git_speculate.util.logs import get_logger
from git_speculate.util.text import truncate_line

logger = get_logger(__name__)

_EXPIRY_MARGIN_SECONDS = 60
_RENEWAL_RETRY_DELAY_SECONDS = 30
_COMMAND_TIMEOUT_SECONDS = 120


class MissingCredentialError(SpeculateError):
    def __init__(self, agent_name: str, hint: str) -> None:
        super().__init__("agent", f"{agent_name} has no credential; {hint}")


class UnsupportedAuthError(SpeculateError):
    def __init__(self, agent_name: str, auth_method: str, hint: str) -> None:
        message = f"{agent_name} is set up for {auth_method}, which a race cannot use; {hint}"
        super().__init__("agent", message)


def try_read_output(*command: str) -> str:
    """Return the stdout of `command`, or "" if it is missing, fails or times out."""
    try:
        return _read_output(command, {})
    except subprocess.TimeoutExpired:
        logger.debug("%s timed out after %ds", command[0], _COMMAND_TIMEOUT_SECONDS)
        return ""


def read_keychain(service: str, account: str) -> str:
    """Return a password from macOS's Keychain or the desktop's Secret Service, or ""."""
    if sys.platform == "darwin":
        options = ["-s", service, "-a", account, "-w"]
        return try_read_output("security", "find-generic-password", *options)
    # Node's keytar calls the second attribute "account", and Rust's keyring calls it "username".
    for attribute in ("account", "username"):
        if text := try_read_output("secret-tool", "lookup", "service", service, attribute, account):
            return text
    return ""


@dataclass
class CredentialHelper:
    """A command of the user's that prints a key, which is cached for `ttl_seconds`."""

    description: str
    command: Sequence[str]
    ttl_seconds: float = 300
    env: Mapping[str, str] = frozendict()
    _cached_key: str = ""
    _expires_at: float = 0  # wall-clock time, since a key also ages while the host is suspended
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def get_key(self) -> str:
        with self._lock:
            if time.time() >= self._expires_at:
                cause = "printed no key"
                try:
                    self._cached_key = _read_output(self.command, self.env)
                except subprocess.TimeoutExpired:
                    self._cached_key, cause = "", f"timed out after {_COMMAND_TIMEOUT_SECONDS}s"
                if not self._cached_key:
                    name = truncate_line(self.description)
                    raise SpeculateError("agent", f"{name} {cause}; run it to see why")
                self._expires_at = time.time() + self.ttl_seconds
            return self._cached_key


class AccessToken(NamedTuple):
    value: str
    expires_at: float | None  # seconds since the epoch

    @classmethod
    def parse(cls, login: Mapping[str, Any], value_key: str, expiry_key: str) -> AccessToken | None:
        """Return the token in `login`, if any. `login[expiry_key]` is in milliseconds."""
        value = login.get(value_key)
        return cls(value, (login.get(expiry_key) or 0) / 1000) if value else None

    def is_valid_for(self, seconds: float) -> bool:
        return not self.expires_at or self.expires_at > time.time() + seconds


@dataclass
class Login:
    """A login that a CLI stores in `directory`, and renews when it is run with `renewal_args`.

    Only the CLI uses the refresh token. It is single-use, so using it would log the CLI out.
    """

    cli_name: str
    directory: Path
    read_token: Callable[[], AccessToken | None]
    renewal_args: Sequence[str] = ()
    _next_renewal_time: float = 0

    def get_token(self) -> str:
        token = self.read_token()
        if self.renewal_args and _needs_renewal(token):
            # Locking the directory serializes the renewals of all of the user's races.
            with lock_path(self.directory if self.directory.is_dir() else Path.home()):
                if _needs_renewal(self.read_token()) and time.time() >= self._next_renewal_time:
                    self._run_renewal_command()
                    self._next_renewal_time = time.time() + _RENEWAL_RETRY_DELAY_SECONDS
            token = self.read_token()
        if not token or not token.is_valid_for(0):
            hint = f"run `{self.cli_name}` and log in again"
            raise SpeculateError("agent", f"your {self.cli_name} login has expired; {hint}")
        return token.value

    def _run_renewal_command(self) -> None:
        # An empty directory has no project settings. The process is never killed, not even by
        # Ctrl-C: if it ends between the service's response and saving it, the login is lost.
        with tempfile.TemporaryDirectory() as empty_directory:
            try:
                exit_status = subprocess.Popen(
                    [self.cli_name, *self.renewal_args],
                    cwd=empty_directory,
                    env={**os.environ, "NO_BROWSER": "true"},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                ).wait(_COMMAND_TIMEOUT_SECONDS)
                logger.debug("login renewal by %s exited with %d", self.cli_name, exit_status)
            except (OSError, subprocess.TimeoutExpired) as error:
                logger.debug("login renewal by %s failed: %s", self.cli_name, error)


def _needs_renewal(token: AccessToken | None) -> bool:
    return token is not None and not token.is_valid_for(_EXPIRY_MARGIN_SECONDS)


def _read_output(command: Sequence[str], env: Mapping[str, str]) -> str:
    # Only the program's name is logged, since the arguments and the output can hold a key.
    try:
        process = subprocess.run(
            command,
            cwd=Path.home(),
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
    except OSError as error:
        logger.debug("cannot run %s for a credential: %s", command[0], error.strerror)
        return ""
    logger.debug("ran %s for a credential: exit status %d", command[0], process.returncode)
    return "" if process.returncode else process.stdout.decode(errors="replace").strip()
