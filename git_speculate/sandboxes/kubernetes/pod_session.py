"""The coordinator's RPC session with one pod, which reconnects whenever its stream drops."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from git_speculate.sandboxes.kubernetes import api_client, pod_status
from git_speculate.sandboxes.kubernetes.manifests import KEEPER_CONTAINER_NAME, POD_PYTHON_COMMAND
from git_speculate.sandboxes.kubernetes.pod_runtime import control_server
from git_speculate.sandboxes.kubernetes.pod_runtime.rpc import RpcConnection
from git_speculate.sandboxes.protocol import ConnectionCallback
from git_speculate.sandboxes.relay import StreamMultiplexer
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import format_duration, truncate_line

logger = get_logger(__name__)

_MAX_MISSED_HEARTBEAT_COUNT = 4  # after which the exec stream is replaced


class PodSession:
    """Requests to `KeeperServer` or `HubServer`, and the connections that a keeper relays.

    Once the pod has ended, or has sent nothing for `reconnect_timeout` seconds (default: `lease`),
    `disconnect_reason` is set, and every pending or later request fails.
    """

    def __init__(
        self,
        api: api_client.KubernetesClient,
        pod_name: str,
        lease: float,
        on_connection: ConnectionCallback = socket.socket.close,
        reconnect_timeout: float | None = None,
    ) -> None:
        heartbeat_interval = control_server.compute_heartbeat_interval(lease)
        self.pod_name = pod_name
        self.disconnect_reason: str | None = None
        self._api = api
        self._reconnect_timeout = reconnect_timeout or lease
        self._read_timeout = _MAX_MISSED_HEARTBEAT_COUNT * heartbeat_interval
        self._session_id = os.urandom(control_server.SESSION_ID_BYTES)
        self._stream = control_server.ResumableStream(heartbeat_interval)
        self._multiplexer = StreamMultiplexer(self._stream.read, self._stream.write)
        self._exec_stream: api_client.PodExecStream | None = None
        self._closed_event = threading.Event()
        control_server.start_daemon_thread(self._multiplexer.run, on_connection)
        control_server.start_daemon_thread(self._maintain_connection)

    @contextmanager
    def open_request(self, method: str, **arguments: object) -> Iterator[RpcConnection]:
        """Send a request and yield its connection. Convert an OSError to SpeculateError."""
        logger.debug("request %s to the pod %s", method, self.pod_name)
        local_socket, relayed_socket = socket.socketpair()
        self._multiplexer.open_connection(relayed_socket)
        with RpcConnection(local_socket) as rpc:
            try:
                if self.disconnect_reason:  # the multiplexer has exited, so a read would block
                    raise BrokenPipeError
                rpc.send_message([method, arguments])
                yield rpc
            except OSError as error:
                message = f"the pod {self.pod_name} failed: {truncate_line(str(error), 400)}"
                if self.disconnect_reason:
                    message = f"lost the sandbox: {self.disconnect_reason}"
                raise SpeculateError("sandbox", message) from None

    def call_method(self, method: str, **arguments: object) -> Any:
        with self.open_request(method, **arguments) as rpc:
            return rpc.receive_message()

    def open_stream(self, method: str) -> socket.socket:
        """Return the socket of a request that becomes a raw byte stream after its response."""
        with self.open_request(method) as rpc:
            rpc.receive_message()
            return rpc.connection.dup()

    def close(self, reason: str = "its connection was closed") -> None:
        logger.debug("closing the session with the pod %s: %s", self.pod_name, reason)
        self.disconnect_reason = self.disconnect_reason or reason
        self._closed_event.set()
        self._stream.close()
        if exec_stream := self._exec_stream:
            exec_stream.close()

    def _maintain_connection(self) -> None:
        try:
            while not self.disconnect_reason:
                receive_time = self._stream.last_receive_time
                self._run_exec_stream()
                if not self.disconnect_reason and self._stream.last_receive_time == receive_time:
                    self._close_if_unreachable()
                self._closed_event.wait(0.2)
        except control_server.StreamDesyncError:
            self.close("another coordinator has connected to its pod")
        except Exception as error:  # otherwise every request would block forever
            self.close(str(error))

    def _run_exec_stream(self) -> None:
        logger.debug("connecting to the pod %s", self.pod_name)
        command = [*POD_PYTHON_COMMAND, control_server.STDIO_BRIDGE_SCRIPT]
        try:
            with self._api.open_exec_stream(
                self.pod_name, KEEPER_CONTAINER_NAME, command, self._read_timeout
            ) as exec_stream:
                self._exec_stream = exec_stream
                with suppress(OSError):
                    exec_stream.write(self._session_id)
                    if not self.disconnect_reason:
                        self._stream.run_transport(exec_stream.read, exec_stream.write)
        except api_client.KubernetesApiError as error:
            if error.status == 403:
                raise
            logger.debug("cannot connect to the pod %s: %s", self.pod_name, error)

    def _close_if_unreachable(self) -> None:
        cause = "its node may be lost"
        try:
            pod = self._api.get_resource("pods", self.pod_name)
            if pod_status.has_keeper_terminated(pod):
                reason = pod_status.get_termination_reason(pod, KEEPER_CONTAINER_NAME)
                self.close(reason or "its pod has terminated")
        except api_client.KubernetesApiError as error:
            cause = str(error)
        if time.monotonic() - self._stream.last_receive_time > self._reconnect_timeout:
            duration = format_duration(self._reconnect_timeout)
            self.close(f"its pod did not respond for {duration}: {cause}")
