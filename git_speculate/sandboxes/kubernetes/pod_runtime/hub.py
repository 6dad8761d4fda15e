"""The hub: a content-addressed file store for the pods of one coordinator.

Its Job owns those pods, so the cluster deletes them all when the hub exits.
"""

from __future__ import annotations

import hmac
import os
import signal
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from git_speculate.sandboxes.kubernetes.pod_runtime.control_server import (
    ControlServer,
    Handlers,
    serve_rpc_request,
    start_daemon_thread,
)
from git_speculate.sandboxes.kubernetes.pod_runtime.rpc import (
    HUB_PORT,
    POD_VOLUME_ROOT,
    POLICY_PROBE_PORT,
    RpcConnection,
)

_TOKEN_BYTES = 16
_CONNECT_TIMEOUT_SECONDS = 20
_RESPONSE_TIMEOUT_SECONDS = 120


class HubAddress(NamedTuple):
    """The hub's IP address and token. Commands share a keeper's network, but lack the token."""

    host: str
    token: str

    def open_connection(self) -> socket.socket:
        # A network policy may take a few seconds to apply to a new pod.
        deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
        while True:
            try:
                return socket.create_connection((self.host, HUB_PORT), 2)
            except OSError as error:
                if time.monotonic() > deadline:
                    address = f"{self.host}, port {HUB_PORT}"
                    raise OSError(f"cannot connect to the hub at {address}: {error}") from None
                time.sleep(0.2)

    @contextmanager
    def open_request(self, method: str, **arguments: object) -> Iterator[RpcConnection]:
        with RpcConnection(self.open_connection(), compress=False) as rpc:
            rpc.connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
            rpc.connection.sendall(bytes.fromhex(self.token))
            rpc.send_message([method, arguments])
            yield rpc


class HubServer:
    """Exits after `lease` seconds without a heartbeat, plus `retention` if it is retained."""

    def __init__(self, lease: float, retention: float) -> None:
        self._lease = lease
        self._retention = retention
        self._token = os.urandom(_TOKEN_BYTES)
        self._idle_timeout = lease + retention  # this pod may be replacing a retained hub
        # The keys and the handlers' parameter names are wire format.
        self._control_handlers: Handlers = {"hold": self._set_retention, "store": self._store_blobs}
        self._keeper_handlers: Handlers = {"fetch": self._send_blobs, "store": self._store_blobs}

    def run(self) -> None:
        # The Job must replace an evicted hub, which it does only after a nonzero exit status.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        start_daemon_thread(self._serve_keepers, _create_listener(HUB_PORT))
        start_daemon_thread(_accept_and_close_connections, _create_listener(POLICY_PROBE_PORT))
        server = ControlServer(self._lease, self._control_handlers)
        while server.seconds_since_heartbeat < self._idle_timeout:
            time.sleep(0.5)

    def _set_retention(self, rpc: RpcConnection, is_held: bool) -> str:
        self._idle_timeout = self._lease + (self._retention if is_held else 0)
        return self._token.hex()

    def _store_blobs(self, rpc: RpcConnection) -> None:
        digests = rpc.receive_message()
        missing = [digest for digest in digests if not os.path.exists(_get_blob_path(digest))]
        rpc.send_message(missing)
        temporary_path = _get_blob_path(f"tmp-{uuid.uuid4()}")
        for digest in missing:
            with open(temporary_path, "wb") as file:
                if rpc.receive_file(file) != digest:
                    raise OSError("a file changed while it was being uploaded")
            os.rename(temporary_path, _get_blob_path(digest))

    def _send_blobs(self, rpc: RpcConnection, digests: list[str]) -> None:
        if not all(os.path.exists(_get_blob_path(digest)) for digest in digests):
            raise OSError("the hub was replaced, and has lost its files")
        rpc.send_message(None)
        for digest in digests:
            with open(_get_blob_path(digest), "rb") as file:
                rpc.send_file(file)

    def _serve_keepers(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                connection, _ = listener.accept()
                start_daemon_thread(self._serve_keeper, connection)

    def _serve_keeper(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(_CONNECT_TIMEOUT_SECONDS)
            if hmac.compare_digest(connection.recv(_TOKEN_BYTES), self._token):
                connection.settimeout(None)
                serve_rpc_request(RpcConnection(connection, compress=False), self._keeper_handlers)


def _get_blob_path(digest: str) -> str:
    return f"{POD_VOLUME_ROOT}/{os.path.basename(digest)}"


def _create_listener(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _accept_and_close_connections(listener: socket.socket) -> None:
    while True:
        with suppress(OSError):
            listener.accept()[0].close()
