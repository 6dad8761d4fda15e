"""The client of supervisor.sh, which sends it commands and receives their output and status."""

import os
import select
import shlex
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from git_speculate.sandboxes.protocol import OutputCallback
from git_speculate.sandboxes.streams import STDERR_STREAM_ID, STDOUT_STREAM_ID, FrameReader
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS, Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import Stream, encode_text, truncate_line

# A small, empty directory in the container, in which its user must be able to write and execute.
SUPERVISOR_DIRECTORY = "/run/speculate-supervisor"
_SCRIPT_PATH = Path(__file__).with_suffix(".sh")
_COMMAND_RLIMIT_TAG = 1 << 40  # `command_limit` in supervisor.sh
_ATTACH_TIMEOUT_SECONDS = 30
_RESPONSE_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 5
_LEASE_SECONDS = 2
_LEASE_RENEWAL_SECONDS = 0.5


def build_supervisor_entrypoint(sandbox_name: str) -> list[str]:
    """Return the container's entrypoint. `sandbox_name` stays last in the argv of process 1.

    Linux denies a user's other processes access to a process whose executable is unreadable, so
    this runs an execute-only copy of the shell. If that fails, supervisor.sh exits with an error.
    """
    shell = f"{SUPERVISOR_DIRECTORY}/sh"
    script = (
        # Its input cannot end before the attach, and the coordinator may die before that.
        # `read` consumes the first line of supervisor.sh, which is a comment.
        "trap 'exit 125' USR1; "
        f"{{ sleep {_ATTACH_TIMEOUT_SECONDS} && kill -USR1 $$; }} >/dev/null 2>&1 &\n"
        "read -r _ || exit 125; kill $! 2>/dev/null\n"
        f"(umask 666 && cp /bin/sh {shell} && {shell} -c :) 2>/dev/null && "
        f'exec {shell} -s "$0"\nexec /bin/sh -s "$0"'
    )
    return ["/bin/sh", "-c", script, sandbox_name]


def build_supervised_command(command: str) -> list[str]:
    """Return the argv that runs `command` in an exec session, tagged for the supervisor to kill."""
    return ["/bin/sh", "-c", f'ulimit -m {_COMMAND_RLIMIT_TAG}; exec /bin/sh -c "$0" sh', command]


class Supervisor:
    """A connection to the entrypoint's standard streams, which runs one command at a time.

    `on_idle` runs every poll interval without output, and raises SpeculateError to end the wait.
    `timeout_hint` is the fix in a timeout's message. After any failure, every call raises at once.
    """

    def __init__(
        self,
        connection: socket.socket,
        on_idle: Callable[[], None] = lambda: None,
        timeout_hint: str = "run `git speculate doctor`",
    ) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._on_idle = on_idle
        self._timeout_hint = timeout_hint
        self._frame_reader = FrameReader(connection)
        self._send_buffer = bytearray()
        self._send_deadline = Deadline(0)
        self._failure_cause: str | None = None

    def start(self, on_poll: Callable[[], None] = lambda: None) -> None:
        """Send supervisor.sh, and wait until it accepts commands or `on_poll` raises."""
        self._enqueue_input(_SCRIPT_PATH.read_bytes())
        deadline = Deadline(_RESPONSE_TIMEOUT_SECONDS)
        while not (frames := self._exchange_data()):
            self._check_deadline(deadline, "start")
            on_poll()
        stream_id, data = frames[0]
        if stream_id != STDOUT_STREAM_ID:
            raise SpeculateError("sandbox", truncate_line(data.decode(errors="replace")))

    def run(
        self,
        command: str,
        *,
        stdin: str,
        env: Mapping[str, str],
        on_output: OutputCallback,
        stop: Callable[[], bool],
        pauses_on_stall: bool = False,
    ) -> int | None:
        """Implement `Sandbox.run`. With `pauses_on_stall`, `command` pauses if this call does."""
        marker = "\x1e" + os.urandom(16).hex()
        lease = str(_LEASE_SECONDS) if pauses_on_stall else ""
        self._call_shell_function("run", marker, stdin, _format_exports(env), command, lease)
        stdout = _MarkerParser("stdout", marker, on_output)
        stderr = _MarkerParser("stderr", marker, on_output)
        parsers = {STDOUT_STREAM_ID: stdout, STDERR_STREAM_ID: stderr}
        renewal = Deadline(_LEASE_RENEWAL_SECONDS)
        stop_deadline = None
        while not (stdout.has_ended and stderr.has_ended):
            if not stop_deadline and stop():
                stop_deadline = Deadline(_STOP_TIMEOUT_SECONDS)
            if stop_deadline:
                self._check_deadline(stop_deadline, "stop its command")
                self._enqueue_input(b"\n")  # repeatedly, since the shell may have read ahead
            elif lease and renewal.has_expired():
                renewal = Deadline(_LEASE_RENEWAL_SECONDS)
                self._call_shell_function(":")  # which is harmless if the command has just exited
            for stream_id, data in self._exchange_data():
                if stream_id not in parsers:
                    self._raise_failure(data.decode(errors="replace"))
                parsers[stream_id].feed_output(data)
        if stop_deadline:
            return None
        # There is no status if the command killed the shell that reports it.
        return 137 if stdout.exit_status is None else stdout.exit_status

    def try_run_command(self, command: str) -> bool:
        """Run a short internal `command`. Return whether it exited with status 0."""
        stop = Deadline(_RESPONSE_TIMEOUT_SECONDS).has_expired
        return self.run(command, stdin="", env={}, on_output=lambda *_: None, stop=stop) == 0

    def spawn_service(self, script: str, env: Mapping[str, str], tag: int = 0) -> None:
        """Run `script` in the background until `kill_services`, which does not need `tag`."""
        self._call_shell_function("spawn", _format_exports(env), script)
        self.try_run_command(":")  # which flushes the input

    def kill_services(self) -> None:
        """Kill every process in the container except the supervisor."""
        self._enqueue_input(b"\n")  # which stops a command whose `run` raised an exception
        self._call_shell_function("disown_services")
        if not self.try_run_command(":"):
            self._raise_failure("its supervisor did not kill its services")

    def close(self) -> None:
        """Close the connection, which makes the container exit."""
        self._connection.close()

    def _call_shell_function(self, function: str, *arguments: str) -> None:
        self._enqueue_input(encode_text(shlex.join([function, *arguments]) + "\n"))

    def _enqueue_input(self, data: bytes) -> None:
        if not self._send_buffer:
            self._send_deadline = Deadline(_RESPONSE_TIMEOUT_SECONDS)
        self._send_buffer += data

    def _exchange_data(self) -> list[tuple[int, bytes]]:
        """Send queued input, wait up to one poll interval, and return the frames received."""
        if self._failure_cause:
            self._raise_failure(self._failure_cause)
        try:
            with suppress(BlockingIOError):
                while self._send_buffer:
                    del self._send_buffer[: self._connection.send(self._send_buffer)]
            poller = select.poll()
            events = select.POLLIN | (select.POLLOUT if self._send_buffer else 0)
            poller.register(self._connection, events)
            if not poller.poll(POLL_INTERVAL_SECONDS * 1000):
                self._on_idle()
            return self._frame_reader.read_frames()
        except BlockingIOError:
            if self._send_buffer:
                self._check_deadline(self._send_deadline, "read its input")
            return []
        except EOFError:
            self._raise_failure("the container or the Podman service exited")
        except (SpeculateError, OSError, ValueError) as error:  # `register` rejects a closed socket
            self._raise_failure(str(error))

    def _check_deadline(self, deadline: Deadline, operation: str) -> None:
        if deadline.has_expired():
            cause = f"its supervisor did not {operation} within {deadline.seconds:g}s"
            self._raise_failure(f"{cause}; {self._timeout_hint}")

    def _raise_failure(self, cause: str) -> NoReturn:
        self._failure_cause = cause
        raise SpeculateError("sandbox", f"lost the sandbox: {cause}") from None


class _MarkerParser:
    """A filter that removes the supervisor's marker lines from a stream and forwards the rest."""

    def __init__(self, stream: Stream, marker: str, on_output: OutputCallback) -> None:
        self._stream = stream
        self._marker = marker.encode()
        self._on_output = on_output
        self._partial_line = b""  # a possible prefix of a marker line
        self.exit_status: int | None = None
        self.has_ended = False

    def feed_output(self, data: bytes) -> None:
        data = self._partial_line + data
        if index := self._find_marker(data):
            self._on_output(self._stream, data[:index])
        line, newline, remainder = data[index:].partition(b"\n")
        self._partial_line = b"" if newline else line
        if not newline:
            return
        if (value := line.removeprefix(self._marker).strip()) == b"end":
            self.has_ended = True
        else:
            self.exit_status = int(value)
        self.feed_output(remainder)

    def _find_marker(self, data: bytes) -> int:
        """Return the index of the marker, or of a prefix of it that ends `data`, or `len(data)`."""
        if self._marker in data:
            return data.index(self._marker)
        index = data.rfind(self._marker[:1], -len(self._marker))
        return index if index >= 0 and self._marker.startswith(data[index:]) else len(data)


def _format_exports(env: Mapping[str, str]) -> str:
    if not env:
        return ":"  # a bare `export` would print the environment
    return shlex.join(["export", *(f"{name}={value}" for name, value in env.items())])
