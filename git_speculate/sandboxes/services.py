"""Background services in a sandbox, such as a database for the tests."""

import os
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from git_speculate.sandboxes.protocol import Sandbox
from git_speculate.util.cancellation import Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import Stream, strip_control_characters, truncate_line

logger = get_logger(__name__)

_SCRIPT_PATH = Path(__file__).with_suffix(".sh")
_MAX_OUTPUT_BYTES = 1 << 20
_MAX_FAILURE_COUNT = 3
_READY_IDLE_SAMPLE_COUNT = 3  # consecutive, since a server can listen before it is initialized
_IDLE_TIMEOUT_SECONDS = 5  # after which a service is assumed never to listen
_BUSY_TIMEOUT_SECONDS = 5  # after which a listening service is assumed never to be idle
_START_TIMEOUT_SECONDS = 120

# Its arguments are a script to start in the background, its environment, and its tag.
type SpawnFunction = Callable[[str, Mapping[str, str], int], None]


class ServiceManager:
    """The methods of `ServingSandbox`, for any sandbox that can start a script in the background.

    `kill_all` kills every process that `spawn` has started. `state_directory` is a path in the
    sandbox for their state and output, which is created if necessary.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        spawn: SpawnFunction,
        kill_all: Callable[[], None],
        state_directory: str,
    ) -> None:
        self._sandbox = sandbox
        self._spawn = spawn
        self._kill_all = kill_all
        self._state_directory = state_directory
        self._log_path = f"{state_directory}/log"
        self._tags: dict[str, int] = {}  # by command; see `tag` in services.sh
        self._non_listening_commands: set[str] = set()

    def start_service(
        self, command: str, *, env: Mapping[str, str], stop: Callable[[], bool]
    ) -> None:
        if command not in self._tags:
            # Far above any real limit, and above the one that tags a container's commands.
            self._tags[command] = (1 << 41) + int.from_bytes(os.urandom(5))
        check = f"mkdir -p {shlex.quote(self._state_directory)} && is_supervised"
        status, _ = self._capture_output(self._build_script(command, check), env)
        if status != 0:
            self._spawn(self._build_script(command, "supervise_service"), env, self._tags[command])
        if command not in self._non_listening_commands:
            self._wait_until_ready(command, env, stop)

    def stop_services(self) -> bytes:
        if not self._tags:
            return b""
        self._tags.clear()
        self._kill_all()
        return self._drain_log()

    def _drain_log(self) -> bytes:
        log = shlex.quote(self._log_path)
        script = f"test -f {log} && tail -c {_MAX_OUTPUT_BYTES} {log} && : >{log}"
        return self._capture_output(script, {"PATH": os.defpath})[1]

    def _wait_until_ready(
        self, command: str, env: Mapping[str, str], stop: Callable[[], bool]
    ) -> None:
        readiness = _ReadinessTracker()
        error_output = bytearray()

        def on_output(stream: Stream, data: bytes) -> None:
            if stream == "stdout":
                readiness.feed_output(data)
            else:
                error_output.extend(data[: 1000 - len(error_output)])

        def should_stop() -> bool:
            return readiness.is_decided() or stop()

        script = self._build_script(command, "print_samples")
        status = self._sandbox.run(script, stdin="", env=env, on_output=on_output, stop=should_stop)
        name = truncate_line(command)
        logger.debug("waited for the service `%s`: %s", name, readiness)
        if status is not None:
            cause = truncate_line(error_output.decode(errors="replace")) or f"exit status {status}"
            raise SpeculateError("sandbox", f"cannot monitor the service `{name}`: {cause}")
        if readiness.has_reached_failure_limit():
            log = strip_control_characters(self._drain_log().decode(errors="replace"))
            message = f"the service `{name}` keeps failing; fix its command"
            raise SpeculateError("sandbox", "\n".join([message, *log.splitlines()[-10:]]))
        if readiness.is_idle_without_listening():
            self._non_listening_commands.add(command)

    def _build_script(self, command: str, action: str) -> str:
        tag = self._tags[command]
        state = f"{self._state_directory}/{tag}"
        variables = {"service": command, "state": state, "log": self._log_path, "tag": str(tag)}
        lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        return "\n".join([*lines, _SCRIPT_PATH.read_text(), action])

    def _capture_output(self, script: str, env: Mapping[str, str]) -> tuple[int | None, bytes]:
        output = bytearray()

        def on_output(stream: Stream, data: bytes) -> None:
            if stream == "stdout":
                output.extend(data[: _MAX_OUTPUT_BYTES - len(output)])

        stop = Deadline(_START_TIMEOUT_SECONDS).has_expired
        status = self._sandbox.run(script, stdin="", env=env, on_output=on_output, stop=stop)
        return status, bytes(output)


@dataclass
class _ReadinessTracker:
    """A parser of the output of `print_samples`. A service is ready when it listens and is idle."""

    _partial_line: bytes = b""
    _deadline: Deadline = field(
        default_factory=lambda: Deadline(_START_TIMEOUT_SECONDS), repr=False
    )
    _last_sample_time: float = field(default_factory=time.monotonic, repr=False)
    _initial_failure_count: int | None = None
    _failure_count: int = 0
    _idle_seconds: float = 0  # while it did not listen
    _listening_seconds: float = 0
    _idle_sample_count: int = 0  # consecutive, while it listened

    def feed_output(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            failures, *flags = line.split() or [b""]
            if failures.isdigit():
                self._record_sample(int(failures), b"listening" in flags, b"busy" in flags)

    def _record_sample(self, total_failure_count: int, is_listening: bool, is_busy: bool) -> None:
        now = time.monotonic()
        elapsed = now - self._last_sample_time
        self._last_sample_time = now
        if self._initial_failure_count is None:
            self._initial_failure_count = total_failure_count
        self._failure_count = total_failure_count - self._initial_failure_count
        if is_listening:
            self._listening_seconds += elapsed
        elif not is_busy:
            self._idle_seconds += elapsed
        self._idle_sample_count = self._idle_sample_count + 1 if is_listening and not is_busy else 0

    def has_reached_failure_limit(self) -> bool:
        return self._failure_count >= _MAX_FAILURE_COUNT

    def is_idle_without_listening(self) -> bool:
        return self._idle_seconds > _IDLE_TIMEOUT_SECONDS and not self._listening_seconds

    def is_decided(self) -> bool:
        return (
            self._idle_sample_count >= _READY_IDLE_SAMPLE_COUNT
            or self._listening_seconds > _BUSY_TIMEOUT_SECONDS
            or self.has_reached_failure_limit()
            or self.is_idle_without_listening()
            or self._deadline.has_expired()
        )
