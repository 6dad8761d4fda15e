"""HTTP/1.1, TLS and tunnels on blocking sockets, through the user's proxy and with their CAs."""

import base64
import ipaddress
import os
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from urllib.parse import SplitResult, unquote

import h11
lazy import truststore

from git_speculate.gateway.access_rules import (
    HTTP_PORT,
    HostAddress,
    HostBlockedError,
    IPFilter,
    RequestDeniedError,
)
from git_speculate.gateway.proxy_environment import find_user_ca_files, get_upstream_proxy
from git_speculate.util.logs import get_logger
from git_speculate.util.network_environment import find_proxy_variable

logger = get_logger(__name__)

type Headers = list[tuple[bytes, bytes]]

_MAX_BODY_BYTES = 64 << 20
_LARGE_BODY_THRESHOLD_BYTES = 2 << 20
_MAX_CLIENT_HELLO_BYTES = 1 << 16
_CONNECT_TIMEOUT_SECONDS = 10
_IDLE_TIMEOUT_SECONDS = 900  # a model can take minutes to send its first byte


class HttpPeer:
    """One end of an HTTP connection: the sandbox, a service, or the user's proxy."""

    def __init__(self, sock: socket.socket, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.sock = sock
        self.http = h11.Connection(role)
        sock.settimeout(_IDLE_TIMEOUT_SECONDS)

    def receive_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self.http.they_are_waiting_for_100_continue:
                self.send_events(h11.InformationalResponse(status_code=100, headers=[]))
            with _clear_openssl_errors_on_failure():
                self.http.receive_data(self.sock.recv(1 << 16))
        return event

    def receive_response(self) -> h11.Response:
        while isinstance(event := self.receive_event(), h11.InformationalResponse):
            pass
        if not isinstance(event, h11.Response):
            raise ConnectionError("the server closed the connection")
        return event

    def iter_body_chunks(self) -> Iterator[bytes]:
        """Yield the body of the message whose head was just received."""
        while isinstance(event := self.receive_event(), h11.Data):
            yield bytes(event.data)

    def read_body(self, on_large_body: Callable[[], object] = lambda: None) -> bytes:
        """Return the whole body. Call `on_large_body` once if it exceeds the threshold."""
        body = bytearray()
        for chunk in self.iter_body_chunks():
            if len(body) <= _LARGE_BODY_THRESHOLD_BYTES < len(body) + len(chunk):
                on_large_body()
            body += chunk
            if len(body) > _MAX_BODY_BYTES:
                raise RequestDeniedError(f"the body is over {_MAX_BODY_BYTES >> 20} MiB", 413)
        return bytes(body)

    def send_events(self, *events: h11.Event) -> None:
        with _clear_openssl_errors_on_failure():
            self.sock.sendall(b"".join(self.http.send(event) or b"" for event in events))

    def start_next_exchange(self) -> bool:
        """Prepare for the next request. Return False if the connection cannot be reused."""
        if self.http.our_state is not h11.DONE or self.http.their_state is not h11.DONE:
            return False
        self.http.start_next_cycle()
        return True


class SocketGroup:
    """The sockets of one connection, which another thread can abort."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self.is_aborted = False

    def add_socket(self, sock: socket.socket) -> None:
        with self._lock:
            self._sockets.append(sock)
            if self.is_aborted:
                raise ConnectionAbortedError

    def close_socket(self, sock: socket.socket) -> None:
        with self._lock:
            self._sockets.remove(sock)
            sock.close()

    def start_tls(
        self, sock: socket.socket, context: ssl.SSLContext, host: str | None = None
    ) -> ssl.SSLSocket:
        """Replace `sock` with a TLS socket: a client of `host`, or else a server."""
        tls_socket = context.wrap_socket(
            sock, server_side=not host, server_hostname=host, do_handshake_on_connect=False
        )
        self.close_socket(sock)
        self.add_socket(tls_socket)  # before the handshake, so that abort() interrupts it
        tls_socket.do_handshake()
        return tls_socket

    def abort(self) -> None:
        """Wake the thread that is blocked on the sockets. Only that thread can close them."""
        with self._lock:
            self.is_aborted = True
            for sock in self._sockets:
                with suppress(OSError):
                    # After SSLSocket.shutdown(), the other thread would send plaintext.
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()


class UpstreamConnector:
    """The factory of one connection's upstream sockets. `env` overrides the user's variables."""

    def __init__(self, sockets: SocketGroup, env: Mapping[str, str] = frozendict()) -> None:
        self._sockets = sockets
        self._env = {**os.environ, **env}

    def get_proxy(self, scheme: str, address: HostAddress) -> SplitResult | None:
        no_proxy = self._env.get(find_proxy_variable(self._env, "no_proxy"), "")
        if _is_proxy_bypassed(address, f"{no_proxy},localhost,127.0.0.0/8,::1"):
            return None
        return get_upstream_proxy(self._env, scheme)

    def connect(self, address: HostAddress, ip_filter: IPFilter) -> socket.socket:
        """Open a byte stream to `address`, through the user's proxy if one applies."""
        proxy = self.get_proxy("https", address)
        if not proxy:
            return self.connect_directly(address, ip_filter)
        peer = HttpPeer(self.connect_to_proxy(proxy, address, ip_filter), h11.CLIENT)
        headers = [(b"host", address.host_and_port.encode()), *build_proxy_auth_headers(proxy)]
        request = h11.Request(method="CONNECT", target=address.host_and_port, headers=headers)
        peer.send_events(request, h11.EndOfMessage())
        status = peer.receive_response().status_code
        if status != 200:
            raise RequestDeniedError(f"your proxy answered {status} for {address}", 502)
        return peer.sock

    def connect_to_proxy(
        self, proxy: SplitResult, destination: HostAddress, ip_filter: IPFilter
    ) -> socket.socket:
        if ip_filter:
            # The proxy resolves the name again, and it may be the only one that can.
            with suppress(socket.gaierror):
                _resolve_host(destination, ip_filter)
        proxy_address = HostAddress(str(proxy.hostname), proxy.port or HTTP_PORT)
        logger.debug("connecting to %s through the proxy %s", destination, proxy_address)
        return self.connect_directly(proxy_address, None)

    def connect_directly(self, address: HostAddress, ip_filter: IPFilter) -> socket.socket:
        # Connect to a checked IP address, since a second DNS lookup could return another.
        *ips, last_ip = _resolve_host(address, ip_filter)
        for ip in ips:
            with suppress(OSError):
                return self._open_socket(ip, address.port)
        return self._open_socket(last_ip, address.port)

    def start_tls(self, sock: socket.socket, host: str) -> ssl.SSLSocket:
        context = _create_client_tls_context(tuple(find_user_ca_files(self._env)))
        return self._sockets.start_tls(sock, context, host)

    def _open_socket(self, ip: str, port: int) -> socket.socket:
        sock = socket.create_connection((ip, port), _CONNECT_TIMEOUT_SECONDS)
        self._sockets.add_socket(sock)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock


def build_proxy_auth_headers(proxy: SplitResult) -> Headers:
    if not proxy.username:
        return []
    userinfo = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return [(b"proxy-authorization", b"Basic " + base64.b64encode(userinfo.encode()))]


def read_client_hello(sock: socket.socket, received: bytes) -> tuple[bytes, str | None]:
    """Extend `received` from `sock` to a TLS ClientHello. Return it, and its SNI name or None.

    OpenSSL does the parsing: its callback gets the name, and the handshake goes no further.
    """
    names: list[str | None] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _connection, name, _context: names.append(name)
    incoming = ssl.MemoryBIO()
    incoming.write(received)
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while not names and len(received) < _MAX_CLIENT_HELLO_BYTES:
        try:
            parser.do_handshake()
        except ssl.SSLWantReadError:
            data = b"" if names else sock.recv(1 << 14)
            if not data:
                break
            incoming.write(data)
            received += data
        except ssl.SSLError:
            break
    return received, names[0].lower().removesuffix(".") if names and names[0] else None


def relay_streams(client: socket.socket, upstream: socket.socket) -> None:
    """Copy bytes in both directions, without a timeout, until both sockets end or are aborted."""
    client.settimeout(None)
    upstream.settimeout(None)
    download_thread = threading.Thread(target=_copy_stream, args=(upstream, client), daemon=True)
    download_thread.start()
    _copy_stream(client, upstream)
    download_thread.join()


def _copy_stream(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 18):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


@contextmanager
def _clear_openssl_errors_on_failure() -> Iterator[None]:
    """Empty this thread's OpenSSL error queue if the block raises OSError.

    The ssl module leaves a failed system call's error (such as EPIPE) in that queue. It then
    raises the same error when any other TLS socket on the thread would block.
    """
    try:
        yield
    except OSError:
        # The module does not expose ERR_clear_error(), but calls it to create an SSLObject.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)
        raise


def _resolve_host(address: HostAddress, ip_filter: IPFilter) -> list[str]:
    records = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    ips = [str(socket_address[0]) for *_, socket_address in records]
    for ip in ips:
        if ip_filter and not ip_filter(ip):
            raise HostBlockedError(address, f"has the address {ip}, which is not public")
    return ips


def _is_proxy_bypassed(address: HostAddress, no_proxy: str) -> bool:
    """Match `address` against `no_proxy`, in each format that curl, Go or Node.js accepts."""
    for entry in no_proxy.lower().replace(",", " ").split():
        domain = entry.removesuffix(f":{address.port}").lstrip("*.")
        if entry == "*" or f".{address.host}".endswith(f".{domain}"):
            return True
        with suppress(ValueError):
            if ipaddress.ip_address(address.host) in ipaddress.ip_network(entry, strict=False):
                return True
    return False


@cache
def _create_client_tls_context(ca_files: tuple[str, ...]) -> ssl.SSLContext:
    """Return a context that trusts the system's CAs and `ca_files`. Loading them takes 30 ms."""
    context: ssl.SSLContext
    if sys.platform == "darwin":
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        # Not create_default_context(), whose strict mode rejects many company CAs since 3.13.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
    for path in ca_files:
        try:
            context.load_verify_locations(path)
        except ssl.SSLError as error:  # such as a format that only one tool reads
            logger.debug("ignoring the CA file %s: %s", path, error)
    return context
