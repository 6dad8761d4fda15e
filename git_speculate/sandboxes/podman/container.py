"""A running Podman sandbox, and interactive commands in it."""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Unpack

from git_speculate.sandboxes.podman.client import PodmanService
from git_speculate.sandboxes.podman.namespace_sockets import NamespaceSocketFactory
from git_speculate.sandboxes.protocol import ConnectionCallback, RunArguments, SandboxSpec
from git_speculate.sandboxes.services import ServiceManager
from git_speculate.sandboxes.streams import (
    LoopbackListener,
    is_terminal_attached,
    relay_standard_streams,
    relay_terminal,
)
from git_speculate.sandboxes.supervisor import Supervisor, build_supervised_command
from git_speculate.util.cancellation import wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
lazy from git_speculate.sandboxes.podman.rename_watcher import RenameWatcher
lazy from git_speculate.sandboxes.podman.sidecar import RelaySidecar

logger = get_logger(__name__)

_SERVICES_DIRECTORY = "/tmp/.speculate-services"
_EXIT_STATUS_TIMEOUT_SECONDS = 10
# Podman buffers the first key, by default Ctrl-P, until the next one. Its API cannot disable
# detaching, so this sequence starts with a rare key and is never typed in full.
_DETACH_KEYS = "ctrl-^,ctrl-@,ctrl-_,ctrl-],ctrl-^,ctrl-@,ctrl-_,ctrl-]"


class PodmanSandbox:
    """A running container, whose process 1 is the supervisor.

    `get_relay_rootfs` returns the root file system for a sidecar, if the container needs one.
    `after_removal` holds the resources that must outlive the container.
    """

    def __init__(
        self,
        service: PodmanService,
        spec: SandboxSpec,
        supervisor: Supervisor,
        rename_watcher: RenameWatcher | None,
        socket_factory: NamespaceSocketFactory,
        get_relay_rootfs: Callable[[], dict[str, Any]],
        after_removal: ExitStack,
    ) -> None:
        self._service = service
        self._spec = spec
        self._supervisor = supervisor
        self._rename_watcher = rename_watcher
        self._socket_factory = socket_factory
        self._get_relay_rootfs = get_relay_rootfs
        self._sidecar_count = 0
        self._before_removal = ExitStack()
        self._before_removal.callback(supervisor.close)
        self._after_removal = after_removal
        services = ServiceManager(
            self, supervisor.spawn_service, supervisor.kill_services, _SERVICES_DIRECTORY
        )
        self.start_service = services.start_service
        self.stop_services = services.stop_services

    def run(self, command: str, **arguments: Unpack[RunArguments]) -> int | None:
        pauses_on_stall = self._spec.pauses_on_stall
        status = self._supervisor.run(command, **arguments, pauses_on_stall=pauses_on_stall)
        if self._rename_watcher:
            self._rename_watcher.cancel_pending_copy()
        return status

    def attach(self, command: str, *, env: Mapping[str, str]) -> int:
        session = _ExecSession(self._service, self._spec.name, command, env)
        self._after_removal.callback(session.kill_conmon)
        status = session.run()
        self._supervisor.try_run_command(":")  # which kills the session's remaining processes
        return status

    def listen(self, on_connection: ConnectionCallback, port: int = 0) -> int:
        listener: LoopbackListener | RelaySidecar
        if server := self._create_namespace_socket():
            listener = LoopbackListener(server, port, on_connection)
        else:
            self._sidecar_count += 1
            name = f"{self._spec.name}.relay{self._sidecar_count}"
            rootfs = self._get_relay_rootfs()
            listener = RelaySidecar(self._service, name, self._spec, rootfs, port, on_connection)
        self._before_removal.callback(listener.close)
        return listener.port

    def close(self) -> None:
        with self._after_removal:
            self._before_removal.close()
            self._service.remove_container(self._spec.name)

    def _create_namespace_socket(self) -> socket.socket | None:
        """Return a socket in the container's network namespace, or None if that is inaccessible."""
        if sys.platform != "linux":
            return None
        name = self._spec.name
        pid = self._service.request(
            f"inspect container {name}",
            lambda client: client.containers.get(name).attrs["State"]["Pid"],
            self._spec.check_cancelled,
        )
        try:
            # If Podman runs on another kernel or in another PID namespace, `pid` is unrelated.
            if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(f"\0{name}\0".encode()):
                self._after_removal.enter_context(self._socket_factory)
                return self._socket_factory.create_socket(pid)
        except OSError as error:
            logger.debug("cannot create a socket in the namespace of %s: %s", name, error)
        return None


class _ExecSession:
    """The equivalent of `podman exec --interactive`, with a terminal if this process has one."""

    def __init__(
        self, service: PodmanService, container_name: str, command: str, env: Mapping[str, str]
    ) -> None:
        self._service = service
        self._has_terminal = is_terminal_attached()
        if self._has_terminal and "TERM" in os.environ:
            env = {**env, "TERM": os.environ["TERM"]}
        # podman-py's `exec_run` cannot write to standard input.
        body = dict.fromkeys(["AttachStdin", "AttachStdout", "AttachStderr"], True) | {
            "Cmd": build_supervised_command(command),
            "Env": [f"{name}={value}" for name, value in env.items()],
            "Tty": self._has_terminal,
            "DetachKeys": _DETACH_KEYS,
        }
        response = self._request(
            "post", f"/containers/{container_name}/exec", data=json.dumps(body)
        )
        self._exec_id: str = response.json()["Id"]

    def run(self) -> int:
        """Relay this process's standard streams to the command. Return its exit status."""
        path = f"/exec/{self._exec_id}"
        body: dict[str, int] = {"Tty": self._has_terminal}
        if self._has_terminal:
            body["w"], body["h"] = os.get_terminal_size(1)
        with self._service.open_stream(f"{path}/start", json.dumps(body)) as connection:
            try:
                if self._has_terminal:
                    relay_terminal(connection, self._resize_terminal)
                else:
                    relay_standard_streams(connection)
            except BrokenPipeError:  # the reader of our output has closed its pipe
                return 128 + signal.SIGPIPE

        def get_final_state() -> Any:
            state = self._request("get", f"{path}/json").json()
            return None if state["Running"] else state

        if state := wait_until(get_final_state, _EXIT_STATUS_TIMEOUT_SECONDS):
            return int(state["ExitCode"])
        raise SpeculateError("sandbox", "lost the connection to the command; run it again")

    def kill_conmon(self) -> None:
        """Kill the session's conmon, which would outlive the container by five minutes."""
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                program, *arguments = path.read_bytes().split(b"\0")
                if program.endswith(b"/conmon") and self._exec_id.encode() in arguments:
                    os.kill(int(path.parent.name), signal.SIGKILL)

    def _resize_terminal(self, size: os.terminal_size) -> None:
        with suppress(SpeculateError):  # the command has exited
            parameters = {"w": size.columns, "h": size.lines}
            self._request("post", f"/exec/{self._exec_id}/resize", params=parameters)

    def _request(self, method: str, path: str, **options: object) -> Any:
        def send_request(client: Any) -> Any:
            response = getattr(client.api, method)(path, **options)
            response.raise_for_status()
            return response

        return self._service.request(f"{method.upper()} {path}", send_request)
