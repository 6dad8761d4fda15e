"""The `Sandbox` protocols, implemented on a pod."""

import os
import select
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Unpack

from git_speculate.sandboxes.kubernetes import manifests
from git_speculate.sandboxes.kubernetes.cluster import ClusterContext
from git_speculate.sandboxes.kubernetes.pod import SandboxPod, VolumeSnapshots
from git_speculate.sandboxes.protocol import ConnectionCallback, RunArguments, SandboxSpec
from git_speculate.sandboxes.services import ServiceManager
from git_speculate.sandboxes.streams import is_terminal_attached
from git_speculate.sandboxes.supervisor import SUPERVISOR_DIRECTORY, build_supervised_command
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import Stream, truncate_line

logger = get_logger(__name__)

_ATTACH_SCRIPT_PATH = f"{SUPERVISOR_DIRECTORY}/attach"
_SERVICES_DIRECTORY = "/tmp/.speculate-services"
_DOWNLOAD_INTERVAL_SECONDS = 20  # during a command, since a pod's files are lost with its node


class PodSandbox:
    """A sandbox in a pod. If the cluster lacks capacity, it releases the pod while it is idle."""

    def __init__(self, cluster: ClusterContext, spec: SandboxSpec) -> None:
        self.last_used_time = time.monotonic()
        self._cluster = cluster
        self._spec = spec
        self._pod_lock = threading.RLock()
        self._pod: SandboxPod | None = None
        self._pod_count = 0
        self._snapshots: VolumeSnapshots = {}
        self._listeners: dict[int, ConnectionCallback] = {}
        self._has_services = False
        self._is_closed = False
        self._services = ServiceManager(
            self, self._spawn_service, self._kill_services, _SERVICES_DIRECTORY
        )
        with self._acquire_pod():
            pass

    def run(self, command: str, **arguments: Unpack[RunArguments]) -> int | None:
        with self._acquire_pod() as pod, _sync_around_command(pod), _download_periodically(pod):
            return pod.supervisor.run(command, **arguments)

    def attach(self, command: str, *, env: Mapping[str, str]) -> int:
        with self._acquire_pod() as pod, _sync_around_command(pod):
            if is_terminal_attached():
                return _run_on_terminal(self._cluster.api.kubectl_command, pod, command, env)
            return _run_on_pipes(pod, command, env)

    def listen(self, on_connection: ConnectionCallback, port: int = 0) -> int:
        with self._acquire_pod() as pod:
            port = pod.listen(on_connection, port)
            self._listeners[port] = on_connection
            return port

    def start_service(
        self, command: str, *, env: Mapping[str, str], stop: Callable[[], bool]
    ) -> None:
        self._has_services = True
        self._services.start_service(command, env=env, stop=stop)

    def stop_services(self) -> bytes:
        try:
            return self._services.stop_services()
        finally:
            self._has_services = False

    def release_pod(self) -> bool:
        if not self._pod_lock.acquire(blocking=False):
            return False
        try:
            if not (pod := self._pod) or self._has_services or self._is_closed:
                return False
            logger.debug("releasing the idle pod %s to free capacity", pod.name)
            self._snapshots = pod.snapshot_volumes()
            self._pod = None
            self._cluster.active_sandboxes.discard(self)
            pod.close()
            return True
        except SpeculateError as error:  # the sandbox's next command raises the same error
            logger.debug("cannot release the pod of %s: %s", self._spec.name, error)
            return False
        finally:
            self._pod_lock.release()

    def close(self) -> None:
        with self._pod_lock:
            self._is_closed = True
            try:
                if self._pod:
                    self._pod.close()
                self._pod = None
            finally:
                self._cluster.active_sandboxes.discard(self)

    @contextmanager
    def _acquire_pod(self) -> Iterator[SandboxPod]:
        """Yield the pod for exclusive use, after starting one if there is none."""
        with self._pod_lock:
            if self._is_closed:
                raise SpeculateError("sandbox", "the sandbox has been closed")
            try:
                if self._pod is None:
                    self._pod_count += 1
                    name = manifests.build_pod_name(self._spec.name, self._pod_count)
                    self._pod = SandboxPod(self._cluster, self._spec, name, self._snapshots)
                    self._cluster.active_sandboxes.add(self)
                    for port, on_connection in self._listeners.items():
                        self._pod.listen(on_connection, port)
                yield self._pod
            finally:
                self.last_used_time = time.monotonic()

    def _spawn_service(self, script: str, env: Mapping[str, str], tag: int) -> None:
        with self._acquire_pod() as pod, _translate_disconnect_errors(pod):
            pod.supervisor.spawn_service(script, env)

    def _kill_services(self) -> None:
        with self._acquire_pod() as pod, _translate_disconnect_errors(pod):
            pod.supervisor.kill_services()


@contextmanager
def _sync_around_command(pod: SandboxPod) -> Iterator[None]:
    pod.prepare_for_command()
    with _translate_disconnect_errors(pod):
        yield
    pod.download_changes(is_idle=True)


@contextmanager
def _translate_disconnect_errors(pod: SandboxPod) -> Iterator[None]:
    """Add the cause to an error of the supervisor, which only sees its connection close."""
    try:
        yield
    except SpeculateError as error:
        if error.code == "sandbox" and (cause := pod.get_disconnect_reason()):
            raise SpeculateError("sandbox", f"lost the sandbox: {cause}") from None
        raise


@contextmanager
def _download_periodically(pod: SandboxPod) -> Iterator[None]:
    finished_event = threading.Event()

    def download_changes() -> None:
        while pod.is_persistent and not finished_event.wait(_DOWNLOAD_INTERVAL_SECONDS):
            try:
                pod.download_changes(is_idle=False)
            except (SpeculateError, OSError) as error:  # the final download raises if it persists
                logger.debug("cannot download the changes in the pod %s: %s", pod.name, error)

    thread = threading.Thread(target=download_changes, name="download", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished_event.set()
        thread.join()


def _run_on_terminal(
    kubectl_command: list[str], pod: SandboxPod, command: str, env: Mapping[str, str]
) -> int:
    # The cluster's audit log records the arguments of an exec, so `env` is passed in a file.
    env = {**env, "TERM": os.environ.get("TERM", "dumb")}
    exports = shlex.join(["export", *(f"{name}={value}" for name, value in env.items())])
    script = f"rm {_ATTACH_SCRIPT_PATH}\n{exports}\nexec /bin/sh -c {shlex.quote(command)} sh\n"
    writer = f"cat >{_ATTACH_SCRIPT_PATH}"
    pod.supervisor.run(writer, stdin=script, env={}, on_output=lambda *_: None, stop=lambda: False)
    argv = [*kubectl_command, "exec", "--stdin", "--tty", "--quiet"]
    argv += [f"--container={manifests.SANDBOX_CONTAINER_NAME}", pod.name, "--"]
    argv += build_supervised_command(f". {_ATTACH_SCRIPT_PATH}")
    process = subprocess.run(argv, stderr=subprocess.PIPE)  # interactive, so it has no timeout
    logger.debug("kubectl exec in the pod %s: status %d", pod.name, process.returncode)
    pod.supervisor.try_run_command(":")  # makes the supervisor kill the remaining processes
    if process.returncode and b"command terminated with exit code" not in process.stderr:
        cause = truncate_line(process.stderr.decode(errors="replace"))
        raise SpeculateError("sandbox", f"lost the connection to the command: {cause}")
    return process.returncode


def _run_on_pipes(pod: SandboxPod, command: str, env: Mapping[str, str]) -> int:
    """Run `command` without `kubectl exec`, which truncates the output if its reader is slow."""
    finished_event = threading.Event()

    def write_output(stream: Stream, data: bytes) -> None:
        try:
            with open(1 if stream == "stdout" else 2, "wb", closefd=False) as file:
                file.write(data)
        except BrokenPipeError:
            finished_event.set()

    connection = pod.session.open_stream("type")
    threading.Thread(target=_forward_stdin, args=[connection, finished_event], daemon=True).start()
    script = f"exec /bin/sh -c {shlex.quote(command)} sh <{manifests.SANDBOX_PIPES_DIRECTORY}/stdin"
    try:
        status = pod.supervisor.run(
            script, stdin="", env=env, on_output=write_output, stop=finished_event.is_set
        )
    finally:
        finished_event.set()
    return 128 + signal.SIGPIPE if status is None else status


def _forward_stdin(connection: socket.socket, finished_event: threading.Event) -> None:
    with connection, suppress(OSError):
        while not finished_event.is_set():
            if select.select([0], [], [], POLL_INTERVAL_SECONDS)[0]:
                if not (data := os.read(0, 1 << 16)):
                    return
                connection.sendall(data)
