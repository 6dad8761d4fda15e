"""The provider that runs commands on the host, as the user, without isolation."""

import os
import selectors
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Unpack

from git_speculate.sandboxes.protocol import (
    ConnectionCallback,
    OutputCallback,
    Platform,
    RunArguments,
    SandboxSpec,
)
from git_speculate.sandboxes.services import ServiceManager
from git_speculate.sandboxes.streams import LoopbackListener
from git_speculate.toolchains.toolchain import Toolchain
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import encode_text

# Kills each process whose file /proc/PID/$1 matches, by grep's options $2 and pattern $3.
# That includes processes that have left their process group.
_KILL_MATCHING_SCRIPT = r"""
while files=$(grep -ls "$2" -e "$3" /proc/[0-9]*/"$1"); test -n "$files"
do
	for file in $files
	do
		file=${file#/proc/}
		kill -9 "${file%/*}"
	done
done
"""
# A watchdog leads a process group, and kills it when its input closes, as when this process dies.
_WAIT_FOR_EOF_SCRIPT = "trap '' HUP INT QUIT TERM; read -r _"
_WATCHDOG_SCRIPT = f"{_WAIT_FOR_EOF_SCRIPT}; {_KILL_MATCHING_SCRIPT} kill -9 0"
# `kill 0` first terminates the loop that would restart the service.
_SERVICE_WATCHDOG_SCRIPT = f"{_WAIT_FOR_EOF_SCRIPT}; kill 0; {_KILL_MATCHING_SCRIPT} kill -9 0"
_KILL_TIMEOUT_SECONDS = 120
_CHUNK_BYTES = 1 << 16
_MAX_DRAIN_CHUNK_COUNT = 16
_POLICY_NAMES = ("network=none", "network=filtered", "cpus", "memory")
_PODMAN_REQUIRED_HINT = "it needs a container; use --sandbox podman, or drop that setting"


class HostProvider:
    """A provider without isolation, which enforces no policy."""

    name = "none"

    def prepare(self, checkout: Path, progress: Callable[[str], None]) -> Platform:
        toolchain = Toolchain(checkout, isolated=False)
        return Platform(
            toolchain.compute_fingerprint,
            workdir=None,
            host_tools=True,
            env=toolchain.env,
            advice=dict.fromkeys(_POLICY_NAMES, _PODMAN_REQUIRED_HINT),
            warnings=toolchain.warnings,
        )

    def open(self, spec: SandboxSpec) -> HostSandbox:
        Toolchain(Path(spec.workdir), isolated=False).populate_home(spec.mounts)
        return HostSandbox(spec)

    def remove(self, name: str) -> None:
        _finish_kill_script(_start_kill_script(_KILL_MATCHING_SCRIPT, _build_sandbox_filter(name)))


class HostSandbox:
    """A working directory on the host, whose commands leave no process running."""

    def __init__(self, spec: SandboxSpec) -> None:
        self._spec = spec
        self._exit_stack = ExitStack()
        self._service_exit_stack = ExitStack()
        self._services: ServiceManager | None = None

    def run(self, command: str, **arguments: Unpack[RunArguments]) -> int | None:
        with self._start_watchdog() as watchdog:
            env = self._add_sandbox_variable(arguments["env"])
            process = self._start_process(command, env, subprocess.PIPE, watchdog.pid)
            with process, selectors.DefaultSelector() as selector:
                stdin = encode_text(arguments["stdin"])
                pipes = _ProcessPipes(process, selector, stdin, arguments["on_output"])
                try:
                    while process.poll() is None and not arguments["stop"]():
                        pipes.poll_pipes(POLL_INTERVAL_SECONDS)
                    status = process.returncode
                finally:
                    _finish_kill_script(watchdog)
                    process.kill()
                # A writer of more than a pipe's capacity has escaped the watchdog, and is ignored.
                for _ in range(_MAX_DRAIN_CHUNK_COUNT):
                    pipes.poll_pipes(0)
        return None if status is None else _convert_to_shell_status(status)

    def attach(self, command: str, *, env: Mapping[str, str]) -> int:
        if "TERM" in os.environ and os.isatty(1):
            env = {**env, "TERM": os.environ["TERM"]}
        with self._start_watchdog(), _ignore_terminal_signals():
            # It stays in our process group, which is the terminal's foreground group.
            process = self._start_process(command, self._add_sandbox_variable(env))
            try:
                return _convert_to_shell_status(process.wait())
            finally:
                process.kill()
                process.wait()

    def listen(self, on_connection: ConnectionCallback, port: int = 0) -> int:
        listener = LoopbackListener(socket.socket(), port, on_connection)
        self._exit_stack.callback(listener.close)
        return listener.port

    def start_service(
        self, command: str, *, env: Mapping[str, str], stop: Callable[[], bool]
    ) -> None:
        if not self._services:
            directory = tempfile.mkdtemp(prefix="git-speculate-services-")
            self._exit_stack.callback(shutil.rmtree, directory, ignore_errors=True)
            self._services = ServiceManager(
                self, self._spawn_service, self._service_exit_stack.close, directory
            )
        self._services.start_service(command, env=env, stop=stop)

    def stop_services(self) -> bytes:
        return self._services.stop_services() if self._services else b""

    def close(self) -> None:
        self._service_exit_stack.close()
        self._exit_stack.close()

    def _spawn_service(self, script: str, env: Mapping[str, str], tag: int) -> None:
        filter_arguments = ["stat", "-E", f"[)] [^Z] .* {tag * 1024} "]  # no zombies
        watchdog = _start_kill_script(_SERVICE_WATCHDOG_SCRIPT, filter_arguments)
        process = self._start_process(script, env, subprocess.DEVNULL, watchdog.pid)
        self._service_exit_stack.callback(process.wait)
        self._service_exit_stack.callback(_finish_kill_script, watchdog)

    def _start_watchdog(self) -> subprocess.Popen[bytes]:
        return _start_kill_script(_WATCHDOG_SCRIPT, _build_sandbox_filter(self._spec.name))

    def _add_sandbox_variable(self, env: Mapping[str, str]) -> dict[str, str]:
        return {**env, "SPECULATE_SANDBOX": self._spec.name}

    def _start_process(
        self,
        command: str,
        env: Mapping[str, str],
        stdio: int | None = None,
        pgid: int | None = None,
    ) -> subprocess.Popen[bytes]:
        arguments = [b"/bin/sh", b"-c", encode_text(command)]
        streams: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], stdio)
        cwd = self._spec.workdir
        return subprocess.Popen(arguments, cwd=cwd, env=env, process_group=pgid, **streams)


class _ProcessPipes:
    """The non-blocking pipes that write a process's input and forward its output."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        selector: selectors.BaseSelector,
        stdin: bytes,
        on_output: OutputCallback,
    ) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self._process = process
        self._selector = selector
        self._stdin = process.stdin
        self._pending_input = memoryview(stdin)
        self._on_output = on_output
        os.set_blocking(process.stdin.fileno(), False)
        selector.register(process.stdin, selectors.EVENT_WRITE)
        selector.register(process.stdout, selectors.EVENT_READ, "stdout")
        selector.register(process.stderr, selectors.EVENT_READ, "stderr")

    def poll_pipes(self, timeout: float) -> None:
        if not self._selector.get_map():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
            return
        for key, _ in self._selector.select(timeout):
            if key.fileobj is self._stdin:
                self._write_stdin()
            elif data := os.read(key.fd, _CHUNK_BYTES):
                self._on_output(key.data, data)
            else:
                self._selector.unregister(key.fileobj)

    def _write_stdin(self) -> None:
        try:
            sent_bytes = os.write(self._stdin.fileno(), self._pending_input[:_CHUNK_BYTES])
        except BrokenPipeError:  # the process has closed its input
            sent_bytes = len(self._pending_input)
        self._pending_input = self._pending_input[sent_bytes:]
        if not self._pending_input:
            self._selector.unregister(self._stdin)
            self._stdin.close()


def _build_sandbox_filter(name: str) -> list[str]:
    """Return the arguments of `_KILL_MATCHING_SCRIPT` that match the sandbox `name`."""
    return ["environ", "-xzF", f"SPECULATE_SANDBOX={name}"]


def _start_kill_script(script: str, arguments: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "git-speculate", *arguments],
        env={"PATH": os.defpath},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


def _finish_kill_script(script: subprocess.Popen[bytes]) -> None:
    """Close the input of `script`, and wait until it has killed the matching processes."""
    try:
        script.communicate(timeout=_KILL_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(script.pid, signal.SIGKILL)
        cause = f"a command's processes still run {_KILL_TIMEOUT_SECONDS}s after SIGKILL"
        raise SpeculateError("sandbox", f"{cause}; check `ps` for blocked processes") from None


def _convert_to_shell_status(status: int) -> int:
    """Convert Python's negative status for a signal to the shell's 128 plus its number."""
    return 128 - status if status < 0 else status


@contextmanager
def _ignore_terminal_signals() -> Iterator[None]:
    """Ignore SIGINT and SIGQUIT, which the terminal also sends to the command."""
    with ExitStack() as handlers:
        if os.isatty(0) and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGQUIT):
                # Not SIG_IGN, which the command would inherit.
                previous = signal.signal(number, lambda *_: None)
                handlers.callback(signal.signal, number, previous)
        yield
