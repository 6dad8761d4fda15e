"""The server side of one connection from a sandbox, which accepts these requests:

CONNECT service:443      the gateway terminates TLS, and forwards each request by a route
CONNECT host:443         a tunnel to a host that the rules allow
GET http://host/path     a plain HTTP request to such a host
POST /service/path       a request by a route, from a program whose base URL is the gateway
"""

import json
import re
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import h11

from git_speculate.gateway.access_rules import (
    HTTP_PORT,
    HTTPS_PORT,
    AccessRules,
    HostAddress,
    HostBlockedError,
    RequestDeniedError,
)
from git_speculate.gateway.forwarding import Request, RequestForwarder
from git_speculate.gateway.traffic import TrafficRecorder
from git_speculate.gateway.transport import (
    HttpPeer,
    SocketGroup,
    UpstreamConnector,
    read_client_hello,
    relay_streams,
)
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import truncate_line

logger = get_logger(__name__)

_ABSOLUTE_TARGET_PATTERN = re.compile(r"(https?)://([^/?#]*)(/.*)?")
_GATEWAY_PREFIX_PATTERN = re.compile(r"^http://(127\.0\.0\.1|localhost):\d+(?=/)")


class ProxyConnection:
    """The handler of one socket, until that is closed or aborted.

    large_body_semaphore:  shared by a sandbox's connections, to bound their memory use
    local_server:          the server on the host's localhost whose port this socket connected to
    """

    def __init__(
        self,
        sock: socket.socket,
        rules: AccessRules,
        traffic: TrafficRecorder,
        get_tls_context: Callable[[str], ssl.SSLContext],
        large_body_semaphore: threading.Semaphore,
        local_server: HostAddress | None = None,
    ) -> None:
        self._rules = rules
        self._traffic = traffic
        self._get_tls_context = get_tls_context
        self._large_body_semaphore = large_body_semaphore
        self._local_server = local_server
        self._sockets = SocketGroup()
        self._sockets.add_socket(sock)
        self._client = HttpPeer(sock, h11.SERVER)
        self._forwarder = RequestForwarder(rules, traffic, self._sockets)
        self._intercepted_address: HostAddress | None = None  # set by _terminate_tls

    def abort(self) -> None:
        self._sockets.abort()

    def serve_requests(self) -> None:
        try:
            if (address := self._local_server) and self._can_relay_raw_tcp(address):
                logger.debug("allowed a TCP connection to %s", address)
                upstream = UpstreamConnector(self._sockets).connect_directly(address, None)
                relay_streams(self._client.sock, upstream)
            else:
                while self._serve_request():
                    pass
        except OSError as error:
            logger.debug("a connection failed: %s", error)
        except h11.ProtocolError:  # its message can quote a header
            logger.debug("a connection violated the HTTP protocol")
        finally:
            self._sockets.close()

    def _can_relay_raw_tcp(self, address: HostAddress) -> bool:
        """Return False if requests to `address` must be parsed, to check them or add a token."""
        if address not in self._rules.allowed_hosts.exact_addresses:
            return False
        routes = self._rules.find_routes(address)
        return not any(route.extra_headers and route.url.startswith("http:") for route in routes)

    def _serve_request(self) -> bool:
        """Serve one request. Return whether the connection can carry another."""
        try:
            head = self._client.receive_event()
        except h11.RemoteProtocolError:
            self._send_denial(RequestDeniedError("this is not an HTTP request", 400), b"")
            return False
        if not isinstance(head, h11.Request):
            return False
        try:
            with ExitStack() as stack:
                reserve_memory = partial(stack.enter_context, self._large_body_semaphore)
                body = self._client.read_body(reserve_memory)
                if head.method == b"CONNECT":
                    return self._handle_connect(head.target.decode())
                self._forward_request(head, body)
        except RequestDeniedError as denial:
            self._send_denial(denial, head.method)
        except SpeculateError as error:
            status = 401 if error.code == "agent" else 502
            self._send_denial(RequestDeniedError(str(error), status), head.method)
        except (OSError, h11.ProtocolError) as error:
            if self._sockets.is_aborted or self._client.http.our_state is not h11.SEND_RESPONSE:
                return False
            target = head.target.decode().partition("?")[0].removeprefix("/")
            host = self._intercepted_address or self._local_server or truncate_line(target, 100)
            cause = error if isinstance(error, OSError) else "a message was not valid HTTP"
            self._send_denial(RequestDeniedError(f"cannot reach {host}: {cause}", 502), head.method)
        return self._client.start_next_exchange()

    def _send_denial(self, denial: RequestDeniedError, method: bytes) -> None:
        logger.debug("denied with status %d: %s", denial.status, denial)
        self._traffic.record_denial(denial)
        if self._client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        message = f"git speculate: {denial}"
        # The clients of every model API find the message in this schema.
        error = {"type": "gateway_error", "code": denial.status, "message": message}
        body = json.dumps({"type": "error", "error": error}).encode()
        headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
        if denial.status < 500:
            headers.append(("x-should-retry", "false"))
        # For a denied CONNECT, a package manager shows at most the reason phrase.
        reason = truncate_line(message).encode("ascii", "replace")
        head = h11.Response(status_code=denial.status, reason=reason, headers=headers)
        data = h11.Data(data=b"" if method == b"HEAD" else body)
        self._client.send_events(head, data, h11.EndOfMessage())

    def _handle_connect(self, target: str) -> bool:
        if self._intercepted_address:
            raise RequestDeniedError("CONNECT is not allowed on a connection to a service")
        address = _parse_address(target, HTTPS_PORT)
        if any(route.is_intercepted for route in self._rules.find_routes(address)):
            self._terminate_tls(address)
            return True
        self._serve_tunnel(address)
        return False

    def _terminate_tls(self, address: HostAddress) -> None:
        context = self._get_tls_context(address.host)
        self._client.send_events(h11.Response(status_code=200, headers=[]))
        tls_socket = self._sockets.start_tls(self._client.sock, context)
        self._client = HttpPeer(tls_socket, h11.SERVER)
        self._intercepted_address = address

    def _serve_tunnel(self, address: HostAddress) -> None:
        ip_filter = self._rules.authorize_host(address)
        is_explicit_port = address in self._rules.allowed_hosts.exact_addresses
        if self._rules.is_filtered and address.port == HTTP_PORT and not is_explicit_port:
            raise HostBlockedError(address, "takes plain HTTP requests, but no CONNECT tunnel")
        upstream = UpstreamConnector(self._sockets).connect(address, ip_filter)
        self._client.send_events(h11.Response(status_code=200, headers=[]))
        initial_bytes = self._client.http.trailing_data[0]
        # One IP address can serve many hosts, so the SNI name must be the allowed one.
        # A port or an IP address that the user allowed explicitly can carry any protocol.
        if self._rules.is_filtered and address.has_hostname and address.port == HTTPS_PORT:
            initial_bytes, name = read_client_hello(self._client.sock, initial_bytes)
            if name != address.host:
                raise RequestDeniedError(f"a tunnel to {address} must carry TLS for that name")
        logger.debug("allowed a tunnel to %s", address)
        self._traffic.record_reached_host(address)
        upstream.sendall(initial_bytes)
        relay_streams(self._client.sock, upstream)

    def _forward_request(self, head: h11.Request, body: bytes) -> None:
        if b"websocket" in dict(head.headers).get(b"upgrade", b"").lower():
            raise RequestDeniedError("WebSockets are not supported", 426)  # Codex retries by HTTP
        scheme, address, target = self._resolve_destination(head)
        request = Request(head.method.decode(), target, list(head.headers), body)
        if routes := self._rules.find_routes(address):
            self._forwarder.forward_to_service(self._client, request, routes)
        else:
            self._forwarder.forward_to_host(self._client, request, scheme, address)

    def _resolve_destination(self, head: h11.Request) -> tuple[str, HostAddress, str]:
        """Return the scheme, the address, and the path and query of the request `head`."""
        target = head.target.decode()
        if address := self._intercepted_address:
            host = dict(head.headers).get(b"host", b"").decode(errors="replace")
            if _parse_address(host, address.port) != address or not target.startswith("/"):
                raise RequestDeniedError(f"a request sent to {address} names another host")
            return "https", address, target
        if self._local_server:
            return "http", self._local_server, target

        # A program that ignores NO_PROXY sends even the gateway's own URL through the proxy.
        path = _GATEWAY_PREFIX_PATTERN.sub("", target)
        for route in self._rules.routes:
            scheme, _, rest = route.url.partition("://")
            prefix = "/" + rest.partition("/")[0]
            if path.startswith(f"{prefix}/"):
                return scheme, HostAddress(*route.address), path.removeprefix(prefix)

        if match := _ABSOLUTE_TARGET_PATTERN.fullmatch(target):
            scheme = match[1]
            address = _parse_address(match[2], HTTP_PORT if scheme == "http" else HTTPS_PORT)
            return scheme, address, match[3] or "/"
        raise RequestDeniedError("this command has no route to that service")


def _parse_address(text: str, default_port: int) -> HostAddress:
    try:
        return HostAddress.parse(text, default_port)
    except ValueError:
        raise RequestDeniedError(f"{truncate_line(text, 100)!r} is not a host") from None
