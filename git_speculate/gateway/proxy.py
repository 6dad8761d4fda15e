"""The gateway, and the proxy that it runs for each sandbox.

Most commands never open a connection, so the HTTP and TLS modules are imported lazily.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
lazy import ssl

from git_speculate.gateway.access_rules import AccessRules, HostAddress
from git_speculate.gateway.traffic import TrafficRecorder
from git_speculate.util.cancellation import Deadline
from git_speculate.util.logs import get_logger
lazy from git_speculate.gateway.certificate_authority import CertificateAuthority
lazy from git_speculate.gateway.connection import ProxyConnection

logger = get_logger(__name__)

MAX_PROXY_CONNECTION_COUNT = 256
_MAX_LARGE_BODY_COUNT = 8
_ABORT_TIMEOUT_SECONDS = 0.25


class Gateway:
    """The state that all sandboxes of a process share: a CA, which is created on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._certificate_authority: CertificateAuthority | None = None

    @property
    def certificate_authority(self) -> CertificateAuthority:
        with self._lock:
            if not self._certificate_authority:
                self._certificate_authority = CertificateAuthority()
            return self._certificate_authority

    def get_tls_context(self, host: str) -> ssl.SSLContext:
        return self.certificate_authority.get_server_context(host)


class SandboxProxy:
    """The proxy of one sandbox, so that no request can impersonate another sandbox.

    Pass `accept_connection` to the sandbox's `listen`, and run each command in `override_rules`.
    """

    def __init__(self, gateway: Gateway, rules: AccessRules, traffic: TrafficRecorder) -> None:
        self._gateway = gateway
        self._lock = threading.Lock()
        self._large_body_semaphore = threading.Semaphore(_MAX_LARGE_BODY_COUNT)
        self._rules = rules
        self._traffic = traffic
        self._is_closed = False
        self._connections: dict[ProxyConnection, tuple[threading.Thread, TrafficRecorder]] = {}

    @contextmanager
    def override_rules(self, rules: AccessRules, traffic: TrafficRecorder) -> Iterator[None]:
        """Use `rules` and `traffic` for connections opened in the block, then abort those."""
        with self._lock:
            previous = self._rules, self._traffic
            self._rules, self._traffic = rules, traffic
        try:
            yield
        finally:
            with self._lock:
                self._rules, self._traffic = previous
            self._abort_connections(traffic)

    def accept_connection(
        self, sock: socket.socket, local_server: HostAddress | None = None
    ) -> None:
        """Take ownership of `sock`, and serve it on a new thread."""
        with self._lock:
            if self._is_closed or len(self._connections) >= MAX_PROXY_CONNECTION_COUNT:
                logger.debug("denied a connection: the proxy is closed or at its connection limit")
                sock.close()
                return
            get_tls_context, semaphore = self._gateway.get_tls_context, self._large_body_semaphore
            connection = ProxyConnection(
                sock, self._rules, self._traffic, get_tls_context, semaphore, local_server
            )
            thread = threading.Thread(target=self._serve_connection, args=[connection], daemon=True)
            self._connections[connection] = thread, self._traffic
            thread.start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._abort_connections(self._traffic)

    def _abort_connections(self, traffic: TrafficRecorder) -> None:
        """Abort the connections that record to `traffic`, and wait for their final usage."""
        threads = []
        with self._lock:
            for connection, (thread, recorder) in self._connections.items():
                if recorder is traffic:
                    connection.abort()
                    threads.append(thread)
        # A thread in a DNS lookup or a login renewal is not interruptible; it sends nothing more.
        deadline = Deadline(_ABORT_TIMEOUT_SECONDS)
        for thread in threads:
            thread.join(deadline.remaining_seconds)

    def _serve_connection(self, connection: ProxyConnection) -> None:
        try:
            connection.serve_requests()
        finally:
            with self._lock:
                del self._connections[connection]
