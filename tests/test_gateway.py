"""The gateway without a race, against mock servers, in an isolated network namespace."""

import ctypes
import gzip
import http.client
import json
import os
import random
import socket
import ssl
import threading
from contextlib import ExitStack, suppress

import h11
import pytest

import mock_model
from git_speculate import SpeculateError, Tokens
from git_speculate.agents.routes import NO_REQUEST_PATTERN, Credential, Route
from git_speculate.gateway.access_rules import AccessRules, HostList, is_public_ip
from git_speculate.gateway.certificate_authority import CertificateAuthority
from git_speculate.gateway.metering import PriceTable, ResponseMeter
from git_speculate.gateway.proxy import MAX_PROXY_CONNECTION_COUNT, Gateway, SandboxProxy
from git_speculate.gateway.request_filters import StreamRedactor
from git_speculate.gateway.traffic import TrafficRecorder
from git_speculate.gateway.transport import HttpPeer
from mock_network import CorporateProxy, SiteHandler, TlsSiteServer, serve_in_background
from support import run_command, wait_until

CLONE_NEWNET = 0x40000000
# These addresses are assigned to the namespace's loopback device.
PUBLIC_ADDRESS = "192.88.99.10"
NON_PUBLIC_ADDRESSES = ["127.0.0.1", "10.7.7.7", "169.254.7.7", "100.64.7.7"]
PLACEHOLDER = "speculate-placeholder"
REAL_CREDENTIAL = "dummy-real-credential-1"
FINAL_STEP = {"text": "Done."}
FIRST_RESPONSE_TOKENS = Tokens(1000, 200, 30, 50)
WEB_FETCH_BODY = {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}
EXTERNAL_URL = "https://other.test/x"


class GatewayHarness:
    """A sandbox's proxy, its upstream mock servers, and methods that act as its client."""

    def __init__(self, stack, directory, corporate_ca):
        self.stack = stack
        self.log_path = directory / "requests.jsonl"
        self.log_path.touch()
        self.dns_records = {}
        self.credential = REAL_CREDENTIAL
        self.site = self.start_server(
            TlsSiteServer(corporate_ca, [FINAL_STEP], 443, self.log_path, "0.0.0.0")
        )
        self.plain_site = self.start_server(
            mock_model.MockModel([FINAL_STEP], 80, self.log_path, "0.0.0.0", SiteHandler)
        )
        self.gateway = Gateway()
        self.start_proxy()
        self.command_stack = stack.enter_context(ExitStack())
        self.tls_context = ssl.create_default_context(
            cadata=self.gateway.certificate_authority.certificate_pem + corporate_ca.certificate_pem
        )
        self.tls_context.verify_flags |= ssl.VERIFY_X509_STRICT
        self.apply_rules()

    def start_proxy(self):
        self.proxy = SandboxProxy(self.gateway, AccessRules(), TrafficRecorder())
        self.stack.callback(self.proxy.close)

    def start_server(self, server):
        self.stack.enter_context(serve_in_background(server))
        self.stack.callback(server.shutdown)
        return server

    def build_route(self, url="https://model.test", **fields):
        return Route(url, [Credential(lambda: self.credential, PLACEHOLDER)], **fields)

    def apply_rules(self, **rules):
        """End the current command's connections, and apply `rules` over the default rules."""
        self.command_stack.close()
        defaults = {
            "learned_hosts": HostList(["registry.test", "*.listed.test"]),
            "model_hosts": ["model.test"],
            "routes": [self.build_route()],
        }
        self.traffic = TrafficRecorder()
        self.command_stack.enter_context(
            self.proxy.override_rules(AccessRules(**defaults | rules), self.traffic)
        )

    @property
    def received_requests(self):
        return [json.loads(line) for line in self.log_path.read_text().splitlines()]

    def open_socket(self):
        client_socket, proxy_socket = socket.socketpair()
        client_socket.settimeout(60)
        self.proxy.accept_connection(proxy_socket)
        return self.stack.enter_context(client_socket)

    def send_connect(self, target):
        sock = self.open_socket()
        sock.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        return sock, int(sock.recv(9999).split()[1])

    def create_client(self, host="model.test", tls_name=None):
        """Return a TLS client for `host`, or a plain HTTP client of the gateway if it is None."""
        client = http.client.HTTPConnection(host or "127.0.0.1:3128", None if not host else 443)
        client.default_port = 443
        if host:
            sock, status = self.send_connect(f"{host}:443")
            assert status == 200
            client.sock = self.tls_context.wrap_socket(sock, server_hostname=tls_name or host)
        else:
            client.sock = self.open_socket()
        self.stack.callback(client.close)
        return client

    def send_post(self, path="/v1/messages", body=None, client=None, **headers):
        if not isinstance(body, bytes):
            body = json.dumps(
                {"model": "claude-sonnet-4-5", "tools": [{"name": "Bash"}]} | (body or {})
            )
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers = {"x-api-key": PLACEHOLDER} | headers
        client = client or self.create_client()
        client.request(
            "POST", path, body, {name: value for name, value in headers.items() if value}
        )
        return client.getresponse()

    def post_and_get_status(self, *arguments, **options):
        response = self.send_post(*arguments, **options)
        self.last_response = response.read().decode() + str(response.headers)
        return response.status

    def fetch_status(self, host, path="/page", **options):
        client = self.create_client(host, **options)
        client.request("GET", path)
        return client.getresponse().status


@pytest.fixture
def isolated_network():
    """Move this thread, and the threads that it starts, into a new network namespace."""
    if os.getuid() != 0:
        pytest.skip("it needs root")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original_namespace:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            address_commands = [
                f"address add {address}/32 dev lo"
                for address in [PUBLIC_ADDRESS, *NON_PUBLIC_ADDRESSES[1:]]
            ]
            run_command("ip", "-batch", "-", input="\n".join(["link set lo up", *address_commands]))
            yield
        finally:
            assert libc.setns(original_namespace.fileno(), CLONE_NEWNET) == 0


@pytest.fixture(scope="module")
def corporate_ca(tmp_path_factory):
    authority = CertificateAuthority()
    authority.file = tmp_path_factory.mktemp("corporate-ca") / "ca.pem"
    authority.file.write_text(authority.certificate_pem)
    return authority


@pytest.fixture
def harness(isolated_network, tmp_path, monkeypatch, corporate_ca):
    real_getaddrinfo = socket.getaddrinfo

    def resolve_mock_host(host, port, *arguments, **options):
        is_ip_address = host[0].isdigit() or ":" in host
        addresses = [host] if is_ip_address else harness.dns_records.get(host, [PUBLIC_ADDRESS])
        return [
            entry for ip in addresses for entry in real_getaddrinfo(ip, port, *arguments, **options)
        ]

    thread_exceptions = []
    monkeypatch.setattr(threading, "excepthook", thread_exceptions.append)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_host)
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(corporate_ca.file))
    with ExitStack() as stack:
        harness = GatewayHarness(stack, tmp_path, corporate_ca)
        yield harness
    assert thread_exceptions == []


def test_request_gets_the_real_credential_and_is_metered(harness):
    assert harness.post_and_get_status() == 200
    assert harness.received_requests[0]["headers"]["x-api-key"] == REAL_CREDENTIAL
    assert harness.traffic.usage.tokens == FIRST_RESPONSE_TOKENS
    assert harness.traffic.usage.cost == pytest.approx(0.0039225)
    assert harness.traffic.usage.model == "claude-sonnet-4-5"


def test_credential_is_read_for_each_request_of_a_connection(harness):
    client = harness.create_client()
    harness.post_and_get_status(client=client)
    harness.credential = "dummy-renewed"
    harness.post_and_get_status(x_api_key=None, authorization=f"Bearer {PLACEHOLDER}")
    assert harness.received_requests[1]["headers"]["authorization"] == "Bearer dummy-renewed"


def test_route_is_removed_when_its_command_ends(harness):
    client = harness.create_client()
    harness.apply_rules(routes=[], access_level="public")
    with pytest.raises(OSError):
        harness.post_and_get_status(client=client)
    assert harness.send_connect("model.test:443")[1] == 403
    assert (
        harness.post_and_get_status("/model.test/v1/messages", client=harness.create_client(None))
        == 403
    )
    harness.command_stack.close()
    assert harness.send_connect("registry.test:443")[1] == 403
    assert harness.received_requests == []


def test_listed_hosts_are_tunnelled(harness):
    assert harness.fetch_status("registry.test") == 200
    assert harness.fetch_status("A.listed.test.", tls_name="a.listed.test") == 200
    assert harness.fetch_status(None, "http://registry.test/page") == 200
    assert harness.traffic.reached_hosts == ["a.listed.test", "registry.test", "registry.test:80"]


def test_unlisted_hosts_are_blocked_and_recorded(harness):
    blocked_targets = [
        "other.test",
        "registry.test.other.test",
        "registry.test:22",
        "registry.test:80",
    ]
    blocked_targets += ["xlisted.test", PUBLIC_ADDRESS, "[::1]:443"]
    for target in blocked_targets:
        assert harness.send_connect(target)[1] == 403, target
    assert harness.fetch_status(None, "http://plain.test/page") == 403
    assert harness.traffic.blocked_hosts == sorted([*blocked_targets, "plain.test:80"])
    assert harness.received_requests == []


def test_decisions_are_logged_without_credentials(harness, caplog):
    caplog.set_level("DEBUG", "git_speculate")
    assert harness.post_and_get_status("/v1/messages?beta=query-value") == 200
    assert harness.fetch_status("registry.test") == 200
    assert harness.send_connect("other.test:443")[1] == 403
    assert "allowed POST model.test '/v1/messages': 200" in caplog.messages
    assert "allowed a tunnel to registry.test" in caplog.messages
    assert "denied with status 403: other.test is not among" in caplog.text
    for value in (harness.received_requests[0]["headers"]["x-api-key"], PLACEHOLDER, "query-value"):
        assert value not in caplog.text


@pytest.mark.parametrize("reach", ["listed", "public"])
def test_malformed_host_names_and_ip_literals_are_rejected(harness, reach):
    harness.apply_rules(access_level=reach)
    for host in ("2130706433", "0x7f000001", "127.1", "a%00.listed.test", "registry.test@a.test"):
        assert harness.send_connect(f"{host}:443")[1] == 403, host
    assert harness.send_connect(f"{PUBLIC_ADDRESS}:443")[1] == 403


@pytest.mark.parametrize("reach", ["listed", "public"])
def test_host_with_a_private_address_must_be_allowed_explicitly(harness, reach):
    harness.apply_rules(access_level=reach)
    dns_answers = [[ip] for ip in [*NON_PUBLIC_ADDRESSES, "::1", "::ffff:127.0.0.1"]] + [
        [PUBLIC_ADDRESS, "127.0.0.1"]
    ]
    for addresses in dns_answers:
        harness.dns_records["registry.test"] = addresses
        assert harness.send_connect("registry.test:443")[1] == 403, addresses
        assert harness.fetch_status(None, "http://registry.test/page") == 403, addresses
    harness.dns_records["registry.test"] = ["10.7.7.7"]
    harness.apply_rules(access_level=reach, allowed_hosts=HostList(["registry.test"]))
    assert harness.fetch_status("registry.test") == 200


@pytest.mark.parametrize(
    "address",
    ["224.0.0.1", "ff0e::1", "64:ff9b::a07:707", "2002:a07:707::", "::a07:707", "fec0::1"],
)
def test_multicast_and_embedded_private_addresses_are_not_public(address):
    assert not is_public_ip(address)


def test_baseline_reaches_public_hosts_but_no_model_host(harness):
    harness.apply_rules(access_level="public", routes=[], allowed_hosts=HostList(["*.test:8443"]))
    assert harness.fetch_status("other.test") == 200
    assert harness.send_connect("other.example:22")[1] == 403
    assert harness.send_connect("model.test:443")[1] == 403
    assert harness.traffic.reached_hosts == ["other.test"]


def test_open_network_cannot_reach_host_loopback_through_the_gateway(harness):
    harness.apply_rules(access_level="open")
    harness.dns_records = {"near.test": ["10.7.7.7"], "here.test": ["127.0.0.1"]}
    assert harness.fetch_status("near.test") == 200
    assert harness.send_connect("here.test:443")[1] == 403
    assert harness.post_and_get_status("/v1/files") == 403
    assert (
        harness.post_and_get_status(body={"tools": [{"name": "Bash"}, *WEB_FETCH_BODY["tools"]]})
        == 200
    )


def test_tunnel_requires_tls_with_a_matching_server_name(harness):
    with pytest.raises(OSError):
        harness.fetch_status("registry.test", tls_name="other.test")
    sock, _ = harness.send_connect("registry.test:443")
    sock.sendall(b"SSH-2.0-x\r\n")
    assert sock.recv(99) == b""
    assert harness.received_requests == []


def test_explicitly_allowed_port_accepts_any_protocol(harness):
    harness.apply_rules(allowed_hosts=HostList(["database.test:80"]))
    sock, _ = harness.send_connect("database.test:80")
    sock.sendall(b"GET /page HTTP/1.0\r\nHost: x\r\n\r\n")
    assert b" 200 " in sock.recv(99)


def test_only_inference_paths_are_forwarded(harness):
    for path in (
        "/v1/files",
        "/v1/messages/batches",
        "/v1/organizations/api_keys",
        "/v1/threads/a/messages",
        "/v1/messages/../files",
        "/model/../v1/files/invoke",
        "/model/%2e%2e/v1/files/invoke",
        "/model/%252e%252e/invoke",
        "/model/a//invoke",
        "/v1/messages?key=mine",
        "/v1/messages?%6Bey=mine",
        "https://other.test/v1/messages",
    ):
        assert harness.post_and_get_status(path) == 403, path
    assert harness.post_and_get_status(Host="other.test") == 403
    assert harness.post_and_get_status(upgrade="websocket", connection="upgrade") == 426
    assert harness.received_requests == []
    assert harness.traffic.blocked_hosts == []


def test_only_the_placeholder_credential_is_accepted(harness):
    assert harness.post_and_get_status(x_api_key="mine") == 403
    assert harness.post_and_get_status(x_api_key=None) == 403
    assert harness.post_and_get_status(authorization="Bearer mine") == 403
    assert harness.post_and_get_status(x_api_key=None, anthropic_beta=PLACEHOLDER) == 403
    assert harness.received_requests == []
    assert (
        harness.post_and_get_status(
            anthropic_beta=PLACEHOLDER, cookie="a=b", x_http_method_override="PUT"
        )
        == 200
    )
    sent_headers = harness.received_requests[0]["headers"]
    assert sent_headers["anthropic-beta"] == PLACEHOLDER
    assert not {"cookie", "x-http-method-override"} & sent_headers.keys()


def test_server_side_fetches_and_unmetered_requests_are_rejected(harness):
    image = {"type": "image", "source": {"type": "url", "url": EXTERNAL_URL}}
    gemini_path = "/v1beta/models/m:generateContent"
    search_tool = {"type": "web_search"}
    for path, body in [
        ("/v1/messages", WEB_FETCH_BODY),
        ("/v1/messages", {"tools": [{"type": "not_yet_invented_20990101", "name": "x"}]}),
        ("/v1/messages", {"mcp_servers": [{"url": EXTERNAL_URL}]}),
        ("/v1/messages", {"messages": [{"content": [{"content": [image]}]}]}),
        ("/v1/messages/count_tokens", {"messages": [{"content": [image]}]}),
        ("/v1/responses", {"tools": [search_tool]}),
        ("/v1/responses", {"tools": [{"type": "mcp", "server_url": EXTERNAL_URL}]}),
        ("/v1/responses", {"tools": [{"type": "namespace", "tools": [search_tool]}]}),
        ("/v1/responses", {"tools": [{"type": "shell", "environment": {"type": "container"}}]}),
        ("/v1/responses", {"input": [{"type": "additional_tools", "tools": [search_tool]}]}),
        ("/v1/responses", {"input": [{"content": [{"file_url": EXTERNAL_URL}]}]}),
        ("/v1/responses", {"background": True}),
        ("/v1/chat/completions", {"stream": True}),
        ("/v1/chat/completions", {"web_search_options": {}}),
        (
            "/v1/chat/completions",
            {"messages": [{"content": [{"image_url": {"url": EXTERNAL_URL}}]}]},
        ),
        (gemini_path, {"tools": [{"url_context": {}}]}),
        (gemini_path, {"tools": {"googleSearch": {}}}),
        (gemini_path, {"request": {"tools": [{"urlContext": {}}]}}),
        (gemini_path, {"systemInstruction": {"parts": [{"file_data": {"fileUri": EXTERNAL_URL}}]}}),
        ("/v1/messages", json.dumps(WEB_FETCH_BODY)[:-1].encode() + b', "tools": []}'),
    ]:
        assert harness.post_and_get_status(path, body) == 403, body
    assert harness.post_and_get_status(body=gzip.compress(b"{}"), content_encoding="gzip") == 400
    assert harness.post_and_get_status(body=b"[" * 100_000) == 400
    assert harness.received_requests == []


def test_url_in_local_tool_arguments_is_allowed(harness):
    call = {"type": "tool_use", "name": "WebFetch", "input": {"url": EXTERNAL_URL}}
    image = {"image_url": {"url": "data:image/png;base64,AAAA"}}
    assert harness.post_and_get_status(body={"messages": [{"content": [call, image]}]}) == 200


def test_redirect_is_not_followed(harness):
    assert harness.post_and_get_status(x_quote_with_status="307") == 502


@pytest.mark.parametrize("status", [200, 401])
def test_credential_is_redacted_from_responses(harness, status):
    assert harness.post_and_get_status(x_quote_with_status=str(status)) == status
    assert "quoted" in harness.last_response
    assert REAL_CREDENTIAL not in harness.last_response


def test_secret_is_redacted_at_every_chunk_size():
    text = b"dumm " + REAL_CREDENTIAL.encode() + b" dummy"
    for chunk_size in range(1, len(text)):
        scrubber = StreamRedactor([REAL_CREDENTIAL.encode()], 8)
        chunks = [
            scrubber.redact_chunk(text[offset : offset + chunk_size])
            for offset in range(0, len(text), chunk_size)
        ]
        assert (
            b"".join(chunks) + scrubber.flush()
            == b"dumm " + b"*" * len(REAL_CREDENTIAL) + b" dummy"
        )


def test_response_is_metered_after_the_client_disconnects(harness):
    client_closed = threading.Event()
    harness.site.steps = [FINAL_STEP | {"resume": client_closed}]
    client = harness.create_client()
    harness.send_post("/v1/responses", client=client).close()
    client.close()
    client_closed.set()
    assert wait_until(lambda: harness.traffic.usage.tokens.input) == 1000


def test_failed_tls_write_does_not_fail_a_read_from_another_peer(harness):
    disconnected_peer = HttpPeer(harness.create_client().sock, h11.CLIENT)
    idle_peer = HttpPeer(harness.create_client().sock, h11.CLIENT)
    socket.socket.shutdown(disconnected_peer.sock, socket.SHUT_WR)
    with pytest.raises(BrokenPipeError):
        disconnected_peer.send_events(
            h11.Request(method="GET", target="/", headers=[("host", "x")])
        )
    idle_peer.sock.settimeout(0.01)
    with pytest.raises(TimeoutError):
        idle_peer.receive_event()


def test_vetoed_request_is_rejected(harness):
    harness.apply_rules(get_budget_denial=lambda model: f"no more of {model}")
    assert harness.post_and_get_status() == 400
    assert "no more of claude-sonnet-4-5" in harness.last_response
    assert harness.received_requests == []


def test_stream_is_aborted_when_its_command_ends(harness):
    harness.site.steps = [FINAL_STEP | {"stall": 600}]
    response = harness.send_post()
    wait_until(lambda: harness.traffic.usage.tokens.input)
    harness.command_stack.close()
    with pytest.raises((OSError, http.client.HTTPException)):
        response.read()
    wait_until(lambda: not harness.traffic.usage.tokens.complete)


def test_untrusted_server_gets_no_credential(harness, monkeypatch):
    monkeypatch.delenv("NODE_EXTRA_CA_CERTS")
    assert harness.post_and_get_status() == 502
    assert "certificate verify failed" in harness.last_response
    assert harness.received_requests == []


def test_route_to_host_loopback_is_limited_to_its_base_path(harness):
    harness.apply_rules(routes=[harness.build_route("http://127.0.0.1/base")])
    assert (
        harness.post_and_get_status(
            "/127.0.0.1/base/v1/messages", client=harness.create_client(None)
        )
        == 200
    )
    assert (
        harness.post_and_get_status("/127.0.0.1/v1/messages", client=harness.create_client(None))
        == 403
    )
    assert [request["path"] for request in harness.received_requests] == ["/base/v1/messages"]


def test_package_index_token_is_added_only_to_downloads(harness):
    added_headers = {"Authorization": "Bearer dummy-index"}
    index = Route(
        "https://index.test/ours",
        metered_pattern=NO_REQUEST_PATTERN,
        unmetered_pattern="(GET|HEAD) .*",
        extra_headers=added_headers,
    )
    harness.apply_rules(routes=[index], allowed_hosts=HostList(["index.test"]))
    assert harness.fetch_status("index.test", "/ours/@scope%2fname/page") == 200
    assert harness.fetch_status("index.test", "/other/page") == 200
    assert (
        harness.post_and_get_status("/ours/upload", client=harness.create_client("index.test"))
        == 403
    )
    authorizations = [
        request["headers"].get("authorization") for request in harness.received_requests
    ]
    assert authorizations == ["Bearer dummy-index", None]


def test_upstream_connections_use_the_corporate_proxy(harness, monkeypatch):
    proxy = harness.start_server(CorporateProxy((PUBLIC_ADDRESS, 443), (PUBLIC_ADDRESS, 80)))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("NO_PROXY", "other.test, *.listed.test")
    assert harness.post_and_get_status() == 200
    assert harness.fetch_status("registry.test") == 200
    assert harness.fetch_status(None, "http://registry.test/page") == 200
    assert harness.fetch_status("near.listed.test") == 200
    assert proxy.requested_targets == [
        "model.test:443",
        "registry.test:443",
        "http://registry.test/page",
    ]
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("user:", "nobody:"))
    assert harness.post_and_get_status() == 502
    assert "your proxy answered 407" in harness.last_response


def test_failure_is_recorded_until_a_request_succeeds(harness):
    def raise_expired_login():
        raise SpeculateError("agent", "your login has expired")

    harness.site.steps = [{"error": "overloaded"}, FINAL_STEP]
    harness.post_and_get_status()
    assert wait_until(lambda: harness.traffic.last_failure).message == "HTTP 529: Overloaded."
    harness.post_and_get_status()
    wait_until(lambda: not harness.traffic.last_failure)
    harness.apply_rules(
        routes=[Route("https://model.test", [Credential(raise_expired_login, PLACEHOLDER)])]
    )
    assert harness.post_and_get_status() == 401
    assert harness.traffic.last_failure.message == "your login has expired"


def test_blocked_hosts_body_size_and_connection_count_are_limited(harness):
    for number in range(200):
        harness.send_connect(f"host{number}.test:443")[0].close()
    assert len(harness.traffic.blocked_hosts) == 50
    with suppress(OSError):  # the gateway may close the connection during the upload
        harness.post_and_get_status(body=b" " * (65 << 20))
    assert harness.received_requests == []
    harness.start_proxy()  # the first proxy may still be closing its connections
    for _ in range(MAX_PROXY_CONNECTION_COUNT):
        harness.open_socket()
    assert harness.open_socket().recv(1) == b""


@pytest.mark.parametrize("request_count", [300, pytest.param(1500, marks=pytest.mark.full)])
def test_fuzzed_requests_cause_no_crash_or_leak(harness, request_count):
    def build_request(line, body=b"", extra_headers=""):
        head = f"{line} HTTP/1.1\r\nHost: x\r\nx-api-key: {PLACEHOLDER}\r\n{extra_headers}"
        return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body

    harness.apply_rules(routes=[harness.build_route("http://model.test")], learned_hosts=HostList())
    harness.plain_site.handle_error = lambda *_: None  # malformed requests make the mock raise
    inference_line = "POST /model.test/v1/messages"
    valid_requests = [
        build_request(
            inference_line, b'{"tools": [{"name": "Bash"}], "messages": [{"content": []}]}'
        ),
        build_request(
            inference_line, json.dumps(WEB_FETCH_BODY).encode(), "Expect: 100-continue\r\n"
        ),
        build_request(inference_line, b"2\r\n{}\r\n0\r\n\r\n", "Transfer-Encoding: chunked\r\n"),
        build_request("POST /model.test/v1/files", b"{}"),
        build_request("HEAD http://other.test:80/page?a=b"),
        build_request("CONNECT [::1]:443"),
        build_request("CONNECT model.test:80"),
    ]
    fragments = [b"\r\n", b"\0", b"\xff", b"%", b"..", b"/", b":", b" ", b'"', b"[", b"{}", b"null"]
    fragments += [b"9" * 30, b"@", b"?", b"\\ud800", b"\r\nHost: y\r\n", b"\r\nUpgrade: h2c"]
    rng = random.Random(13)
    for _ in range(request_count):
        data = bytearray(b"".join(rng.choices(valid_requests, k=rng.randint(1, 2))))
        for _ in range(rng.randint(0, 3)):
            offset = rng.randrange(len(data))
            data[offset : offset + rng.randint(0, 3)] = rng.choice(fragments)
        response = b""
        with harness.open_socket() as sock, suppress(ConnectionError):
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            while chunk := sock.recv(1 << 16):
                response += chunk
        assert REAL_CREDENTIAL.encode() not in response
    forwarded_requests = harness.received_requests
    assert len(forwarded_requests) > request_count // 30
    assert {
        forwarded_request["path"].partition("?")[0] for forwarded_request in forwarded_requests
    } == {"/v1/messages"}
    assert {forwarded_request["headers"]["host"] for forwarded_request in forwarded_requests} == {
        "model.test"
    }
    for forwarded_request in forwarded_requests:
        assert (forwarded_request["body"] or {}).get("tools") != WEB_FETCH_BODY["tools"]


@pytest.mark.parametrize(
    "encode_event", [mock_model.encode_server_sent_event, mock_model.encode_bedrock_frame]
)
@pytest.mark.parametrize("api", ["anthropic", "openai", "chat", "gemini"])
def test_each_api_is_metered_from_single_byte_chunks(api, encode_event):
    usage = {"input": 9, "cached": 2, "cache_write": 0, "output": 5}
    iter_events = getattr(mock_model, f"iter_{api}_events")
    for call in (None, ("Bash", {})):
        meter = ResponseMeter()
        for event in iter_events(1, "m", 'a "usage" and a "tool_use"', call, usage):
            for byte in encode_event(event):
                meter.feed_chunk(bytes([byte]))
        meter.finish_response()
        assert meter.tokens == Tokens(9, 2, 0, 15 if api == "gemini" else 5)
        assert meter.has_tool_call == bool(call)
        assert not meter.is_usage_incomplete


def test_iterations_and_one_hour_cache_writes_are_counted():
    iterations = [{"input_tokens": 100, "output_tokens": 10}, {"input_tokens": 5}]
    usage = {"input_tokens": 5, "iterations": iterations, "cache_creation_input_tokens": 1000}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 1000}
    meter = ResponseMeter("claude-sonnet-4-5")
    meter.feed_chunk(json.dumps({"type": "message", "usage": usage}).encode())
    assert meter.tokens == Tokens(105, 0, 1000, 10)
    cost = PriceTable().compute_response_cost(
        meter.model_names, meter.tokens, meter.one_hour_cache_tokens
    )
    assert cost == pytest.approx((105 * 3 + 1000 * 6 + 10 * 15) / 1e6)


def test_prices_are_found_for_provider_specific_model_names():
    for model in ("anthropic/claude-sonnet-4-5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"):
        assert PriceTable().has_price(model), model
    assert not PriceTable().has_price("nonesuch")
