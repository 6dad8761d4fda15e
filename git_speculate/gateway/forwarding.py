"""The forwarding of a request to its server, and of the response to the sandbox."""

import json
import re
import select
import threading
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

import h11

from git_speculate.agents.routes import TOKEN_COUNT_REQUEST_PATTERN, Route
from git_speculate.gateway.access_rules import (
    AccessRules,
    HostAddress,
    IPFilter,
    RequestDeniedError,
)
from git_speculate.gateway.metering import ResponseMeter
from git_speculate.gateway.request_filters import (
    InferenceRequest,
    StreamRedactor,
    has_placeholder_header,
    inject_credentials,
    inspect_inference_request,
)
from git_speculate.gateway.traffic import RequestFailure, TrafficRecorder
from git_speculate.gateway.transport import (
    Headers,
    HttpPeer,
    SocketGroup,
    UpstreamConnector,
    build_proxy_auth_headers,
)
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.redaction import MIN_SECRET_LENGTH
from git_speculate.util.text import truncate_line

logger = get_logger(__name__)

_HOP_BY_HOP_HEADERS = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
    *(b"proxy-authorization", b"proxy-connection", b"alt-svc"),
}
_REWRITTEN_HEADERS = {b"host", b"content-length", b"expect", *_HOP_BY_HOP_HEADERS}
# These headers could override the account, method or path that the gateway checked.
_OVERRIDE_HEADERS = re.compile(rb"cookie|.*method.*|x-(original|rewrite|forwarded)-.*")
# A server could normalize such a path to one that the gateway did not check.
_AMBIGUOUS_PATH_PATTERN = re.compile(r"/\.\.?(/|$)|//|[%\\;?#\x00-\x1f]")
# A model can write a shorter secret by chance: a local server's key is often a common word.
_MIN_SECRET_LENGTH_IN_RESPONSE = 16
_BUDGET_EXHAUSTED_STATUS = 400  # the only status that no CLI retries
# Parsing takes many times a body's size in memory, and is no faster on concurrent threads.
_JSON_PARSE_LOCK = threading.Lock()


@dataclass(frozen=True)
class Request:
    """A request for an upstream server. `target` is the path and the query."""

    method: str
    target: str
    headers: Headers
    body: bytes

    @property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0])


@dataclass(frozen=True)
class _Destination:
    """An upstream server. `route` is None if it gets none of the user's credentials."""

    scheme: str
    address: HostAddress
    ip_filter: IPFilter = None
    route: Route | None = None


class RequestForwarder:
    """The forwarder of one connection's requests, which keeps its upstream connection alive."""

    def __init__(self, rules: AccessRules, traffic: TrafficRecorder, sockets: SocketGroup) -> None:
        self._rules = rules
        self._traffic = traffic
        self._sockets = sockets
        self._keep_alive_connection: tuple[_Destination, HttpPeer] | None = None

    def forward_to_host(
        self, client: HttpPeer, request: Request, scheme: str, address: HostAddress
    ) -> None:
        """Forward `request` to `address` without adding a credential."""
        ip_filter = self._rules.authorize_host(address)
        server = self._send_request(request, _Destination(scheme, address, ip_filter))
        self._traffic.record_reached_host(address)
        self._relay_response(client, server, _receive_response(server, request, address), [])

    def forward_to_service(self, client: HttpPeer, request: Request, routes: list[Route]) -> None:
        """Forward `request` by the first of `routes` that matches it. They all have one host."""
        for route in routes:
            line = _build_request_line(route, request)
            if re.fullmatch(route.metered_pattern, line):
                return self._forward_inference(client, request, route)
            if re.fullmatch(route.unmetered_pattern, line):
                if re.fullmatch(TOKEN_COUNT_REQUEST_PATTERN, line):
                    self._inspect_request(request)
                return self._relay_response(client, *self._send_with_credential(request, route))

        address = HostAddress(*routes[0].address)
        has_placeholder = has_placeholder_header(routes, request.headers)
        is_index = not any(route.is_for_agent for route in routes)
        is_allowed = not self._rules.is_filtered or (is_index and request.method in ("GET", "HEAD"))
        if has_placeholder or not is_allowed:
            summary = truncate_line(f"{request.method} {address}{request.path}")
            raise RequestDeniedError(f"{summary} is not a request that this sandbox may make")
        return self.forward_to_host(client, request, urlsplit(routes[0].url).scheme, address)

    def _inspect_request(self, request: Request) -> InferenceRequest:
        if b"content-encoding" in dict(request.headers):
            raise RequestDeniedError("a compressed request cannot be checked", 400)
        with _JSON_PARSE_LOCK:
            return inspect_inference_request(request.path, request.body, self._rules.is_filtered)

    def _forward_inference(self, client: HttpPeer, request: Request, route: Route) -> None:
        """Forward a `request` that spends tokens, and record its usage and its failure."""
        inference = self._inspect_request(request)
        if reason := self._rules.get_budget_denial(inference.model):
            self._traffic.budget_denial = reason
            raise RequestDeniedError(reason, _BUDGET_EXHAUSTED_STATUS)
        meter = ResponseMeter(inference.model)
        self._traffic.begin_response(meter, inference.has_tools)
        try:
            failure = self._forward_and_meter(client, request, route, meter)
            if inference.has_tools or failure:
                self._traffic.last_failure = failure
        except SpeculateError as error:
            self._traffic.last_failure = RequestFailure(401, str(error), is_from_service=False)
            raise
        except RequestDeniedError as denial:
            if denial.status >= 500:
                self._traffic.last_failure = RequestFailure(denial.status, str(denial))
            raise
        except (OSError, h11.RemoteProtocolError) as error:
            if not self._sockets.is_aborted:
                message = f"cannot reach {HostAddress(*route.address)}: {truncate_line(str(error))}"
                self._traffic.last_failure = RequestFailure(502, message)
            raise
        finally:
            self._traffic.end_response(meter)

    def _forward_and_meter(
        self, client: HttpPeer, request: Request, route: Route, meter: ResponseMeter
    ) -> RequestFailure | None:
        try:
            server, response, secrets = self._send_with_credential(request, route)
        except OSError as error:
            # A request that is aborted before its response begins is still billed.
            meter.is_usage_incomplete = self._sockets.is_aborted
            if not self._sockets.is_aborted:
                cause = truncate_line(error.strerror or str(error))
                self._traffic.report_unreachable(f"cannot reach {route.netloc}: {cause}")
            raise
        if response.status_code >= 400:
            return _relay_error_response(client, server, response, secrets)
        try:
            self._relay_response(client, server, response, secrets, meter)
        finally:
            meter.finish_response()
            self._traffic.update_usage(meter)
        return None

    def _send_with_credential(
        self, request: Request, route: Route
    ) -> tuple[HttpPeer, h11.Response, list[bytes]]:
        """Send `request`. Return the server, its response's head, and the secrets sent to it."""
        headers = [item for item in request.headers if not _OVERRIDE_HEADERS.fullmatch(item[0])]
        if route.is_for_agent:  # so that the response can be metered and redacted
            headers = [item for item in headers if item[0] != b"accept-encoding"]
            headers.append((b"accept-encoding", b"identity"))
        headers, secrets = inject_credentials(route, request.target.partition("?")[2], headers)
        address = HostAddress(*route.address)
        destination = _Destination(urlsplit(route.url).scheme, address, route=route)
        server = self._send_request(replace(request, headers=headers), destination)
        response = _receive_response(server, request, address)
        is_redirect = 300 <= response.status_code < 400 and response.status_code != 304
        if is_redirect and route.is_for_agent:
            raise RequestDeniedError(f"{address} redirects elsewhere; check the endpoint", 502)
        return server, response, secrets

    def _send_request(self, request: Request, server: _Destination) -> HttpPeer:
        network_env = server.route.network_env if server.route else {}
        upstream = UpstreamConnector(self._sockets, network_env)
        default_port = ":443" if server.scheme == "https" else ":80"
        host = server.address.host_and_port.removesuffix(default_port)
        target = request.target
        headers = [(b"host", host.encode())]
        headers += [item for item in request.headers if item[0] not in _REWRITTEN_HEADERS]
        if request.body or request.method not in ("GET", "HEAD"):
            headers.append((b"content-length", str(len(request.body)).encode()))
        if server.scheme == "http" and (proxy := upstream.get_proxy("http", server.address)):
            target = f"http://{host}{target}"
            headers += build_proxy_auth_headers(proxy)

        peer = self._reuse_connection(server) or self._open_connection(server, upstream)
        head = h11.Request(method=request.method, target=target, headers=headers)
        peer.send_events(head, h11.Data(data=request.body), h11.EndOfMessage())
        return peer

    def _reuse_connection(self, server: _Destination) -> HttpPeer | None:
        if not self._keep_alive_connection:
            return None
        previous_server, peer = self._keep_alive_connection
        poller = select.poll()
        poller.register(peer.sock, select.POLLIN)
        if previous_server == server and peer.start_next_exchange() and not poller.poll(0):
            return peer
        self._sockets.close_socket(peer.sock)
        self._keep_alive_connection = None
        return None

    def _open_connection(self, server: _Destination, upstream: UpstreamConnector) -> HttpPeer:
        if server.scheme == "https":
            sock = upstream.connect(server.address, server.ip_filter)
            sock = upstream.start_tls(sock, server.address.host)
        elif proxy := upstream.get_proxy("http", server.address):
            sock = upstream.connect_to_proxy(proxy, server.address, server.ip_filter)
        else:
            sock = upstream.connect_directly(server.address, server.ip_filter)
        peer = HttpPeer(sock, h11.CLIENT)
        self._keep_alive_connection = server, peer
        return peer

    def _relay_response(
        self,
        client: HttpPeer,
        server: HttpPeer,
        response: h11.Response,
        secrets: list[bytes],
        meter: ResponseMeter | None = None,
    ) -> None:
        if secrets and response.status_code >= 400:
            _relay_error_response(client, server, response, secrets)
            return

        def send_to_client(*events: h11.Event) -> None:
            try:
                client.send_events(*events)
            except OSError, h11.LocalProtocolError:
                if not meter:  # otherwise keep reading, so that a disconnect cannot hide usage
                    raise

        redactor = StreamRedactor(secrets, _MIN_SECRET_LENGTH_IN_RESPONSE)
        send_to_client(_sanitize_response_head(response, redactor))
        for chunk in server.iter_body_chunks():
            if meter and meter.feed_chunk(chunk):
                self._traffic.update_usage(meter)
            send_to_client(h11.Data(data=redactor.redact_chunk(chunk)))
        send_to_client(h11.Data(data=redactor.flush()), h11.EndOfMessage())


def _receive_response(server: HttpPeer, request: Request, host: HostAddress) -> h11.Response:
    response = server.receive_response()
    logger.debug("allowed %s %s %r: %d", request.method, host, request.path, response.status_code)
    return response


def _build_request_line(route: Route, request: Request) -> str:
    """Return "METHOD /path" relative to `route.url`, or "" if `request` is not under that URL."""
    path, base = request.path, unquote(urlsplit(route.url).path).rstrip("/")
    if _AMBIGUOUS_PATH_PATTERN.search(path) or not f"{path}/".startswith(f"{base}/"):
        return ""
    return f"{request.method} {path.removeprefix(base)}"


def _sanitize_response_head(response: h11.Response, redactor: StreamRedactor) -> h11.Response:
    headers = []
    for name, value in response.headers:
        is_session_cookie = name == b"set-cookie" and redactor.has_secrets  # equivalent to the key
        if name not in _HOP_BY_HOP_HEADERS and not is_session_cookie:
            headers.append((name, redactor.redact_bytes(value)))
    reason = redactor.redact_bytes(response.reason)
    return h11.Response(status_code=response.status_code, reason=reason, headers=headers)


def _relay_error_response(
    client: HttpPeer, server: HttpPeer, response: h11.Response, secrets: list[bytes]
) -> RequestFailure:
    redactor = StreamRedactor(secrets, MIN_SECRET_LENGTH)
    body = redactor.redact_bytes(server.read_body())
    head = _sanitize_response_head(response, redactor)
    client.send_events(head, h11.Data(data=body), h11.EndOfMessage())
    message = body[:2000].decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        message = str(json.loads(body)["error"]["message"])
    delay = dict(response.headers).get(b"retry-after", b"")
    retry_after = int(delay) if re.fullmatch(rb"\d{1,9}", delay) else None
    status = response.status_code
    return RequestFailure(status, f"HTTP {status}: {truncate_line(message)}", retry_after)
