"""Error reporting, `--verbose` logging, and the log files for bug reports."""

import logging
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
lazy import platform
lazy import shlex
lazy import subprocess
lazy import tempfile
lazy import tomllib
lazy import traceback
lazy from importlib import metadata

import click
import msgspec
lazy import platformdirs

from git_speculate.cli.output import STDERR_FD, STDOUT_FD, format_json, write_unbuffered_line
from git_speculate.race.events import Error, ErrorEvent
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import ROOT_LOGGER_NAME, get_logger
from git_speculate.util.redaction import redact_diagnostic
from git_speculate.util.text import strip_control_characters, truncate_line
lazy from git_speculate.util.files import read_user_file

logger = get_logger(__name__)

_PACKAGE_NAME = "git-speculate"
_CONFIG_FILE_NAME = "speculate.toml"
_RECORD_FORMAT = "%(asctime)s.%(msecs)03d [%(threadName)s] %(name)s: %(message)s"
_MAX_CONFIG_FILE_BYTES = 4 << 20
_MAX_LOG_FILE_COUNT = 40
_GIT_TIMEOUT_SECONDS = 10


class _StderrHandler(logging.Handler):
    """A handler that writes to descriptor 2, which `--detach` redirects to a file."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed pipe must not end the race
            write_unbuffered_line(STDERR_FD, self.format(record).encode(errors="replace"))


def is_verbose() -> bool:
    return logger.isEnabledFor(logging.DEBUG)


def enable_verbose_logging() -> None:
    """Send the package's DEBUG records to standard error. A second call has no effect."""
    if is_verbose():
        return
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter(_RECORD_FORMAT, "%H:%M:%S"))
    logging.getLogger(ROOT_LOGGER_NAME).addHandler(handler)
    logging.getLogger(ROOT_LOGGER_NAME).setLevel(logging.DEBUG)
    logger.debug("%s: %s", _format_package_version(_PACKAGE_NAME), _format_arguments())


def apply_verbose_setting(config_file: Path | None) -> None:
    """Enable logging if `verbose` is true in `config_file` or else the repository's file.

    The user's file gives the default. The API loads these files too late: after the progress view
    is chosen, and after `--detach` has forked. It reports their errors, so they are ignored here.
    """
    root = Path()
    with suppress(OSError):  # the working directory may have been deleted
        directories = (Path.cwd(), *Path.cwd().parents)
        root = next((path for path in directories if (path / ".git").exists()), root)
    user_file = platformdirs.user_config_path(_PACKAGE_NAME) / _CONFIG_FILE_NAME
    verbose = False
    for path in (user_file, config_file or root / _CONFIG_FILE_NAME):
        with suppress(OSError, SpeculateError, tomllib.TOMLDecodeError):
            if path.is_file():  # a pipe can be read only once
                text = read_user_file(path, _MAX_CONFIG_FILE_BYTES)
                verbose = tomllib.loads(text).get("verbose", verbose)
    if verbose is True:
        enable_verbose_logging()


def convert_exception(error: Exception, race_id: str | None = None) -> Error:
    """Return the document for `error`. For an internal error, also write a log file.

    `race_id` is that of a detached race, which has no terminal, so every error is logged.
    """
    if race_id is None:
        match error:
            case click.UsageError(ctx=click.Context(command_path=command)):
                return Error("usage", f"{error.format_message()}\nSee `{command} -h`.")
            case click.ClickException():
                return Error("usage", error.format_message())
            case SpeculateError(code=code) if code != "internal-error":
                return Error(code, str(error))
            case OSError():
                return Error("io", _flush_stdout() or str(error))
    stack_trace = redact_diagnostic("".join(traceback.format_exception(error)))
    summary = redact_diagnostic(traceback.format_exception_only(error)[-1])
    message = f"unexpected {truncate_line(summary)}\nThis is a bug in git-speculate."
    try:
        descriptor, path = create_log(f"race-{race_id}" if race_id else "crash")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(strip_control_characters(f"{_format_environment()}\n\n{stack_trace}"))
    except OSError as log_error:
        message += f" Its log cannot be written ({log_error}), so report this:\n{stack_trace}"
    else:
        message += f" To report it, attach the log {path}"
    return Error("internal-error", message.rstrip())


def print_error(error: Error) -> int:
    """Print `error` as text, and as JSON if that was requested. Return the exit status."""
    error = Error(error.code, strip_control_characters(error.message))
    # Read from the arguments, since the error may be that they could not be parsed.
    flags = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    with suppress(OSError):
        if "--events" in flags:
            write_unbuffered_line(STDOUT_FD, msgspec.json.encode(ErrorEvent(error)))
        elif "--json" in flags:
            write_unbuffered_line(STDOUT_FD, format_json({"error": error}))
    with suppress(OSError):
        write_unbuffered_line(STDERR_FD, f"error: {error.message}".encode())
    return os.EX_SOFTWARE if error.code == "internal-error" else 2


def create_log(label: str) -> tuple[int, str]:
    """Create a log with mode 0600 and `label` in its name. Return its descriptor and path.

    The least recently written logs beyond `_MAX_LOG_FILE_COUNT` are deleted.
    """
    directory = platformdirs.user_log_path(_PACKAGE_NAME)
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # another process may be deleting the same files
        paths = sorted(directory.glob("*.log"), key=os.path.getmtime, reverse=True)
        for path in paths[_MAX_LOG_FILE_COUNT - 1 :]:
            path.unlink()
    return tempfile.mkstemp(".log", f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-", directory)


def print_race_logs(race_id: str) -> None:
    """Name on standard error each log in which a detached run of `race_id` reported an error."""
    pattern = re.compile(rf"[\d-]+-race-{re.escape(race_id)}-\w+\.log")
    for path in sorted(platformdirs.user_log_path(_PACKAGE_NAME).glob("*.log")):
        if pattern.fullmatch(path.name):
            click.echo(f"a detached run of this race ended with an error; see {path}", err=True)


def _flush_stdout() -> str | None:
    """Flush standard output. If that fails, as on a full disk, discard it and return why."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT_FD)
        hint = "any race is saved, and `git speculate show` prints it again"
        return f"cannot write to standard output: {error.strerror}; {hint}"
    return None


def _format_environment() -> str:
    """Return the versions and the arguments, one per line."""
    try:
        git_version = subprocess.check_output(["git", "version"], timeout=_GIT_TIMEOUT_SECONDS)
    except OSError, subprocess.SubprocessError:
        git_version = b"git version unknown"
    lines = [_format_package_version(_PACKAGE_NAME), f"Python {sys.version}", platform.platform()]
    lines.append(git_version.decode(errors="replace").strip())
    with suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires(_PACKAGE_NAME) or []:
            if not re.search(r"extra == .dev.", requirement):
                lines.append(_format_package_version(re.split(r"[^\w.-]", requirement)[0]))
    return redact_diagnostic("\n".join([*lines, f"arguments: {_format_arguments()}"]))


def _format_package_version(name: str) -> str:
    try:
        return f"{name} {metadata.version(name)}"
    except metadata.PackageNotFoundError:
        return f"{name} (not installed)"


def _format_arguments() -> str:
    # Redacted before quoting, which would split a secret that contains a quote.
    return shlex.join(map(redact_diagnostic, sys.argv[1:]))
