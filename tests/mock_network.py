"""A mock network: a server for any host name, a corporate proxy, and an offline race runner."""

import base64
import json
import os
import socket
import socketserver
import ssl
import sys
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from git_speculate.gateway.transport import relay_streams
from mock_model import Handler, MockModel
from support import ROOT, VALIDATE, parse_document, run_command

PROXY_CREDENTIALS = "user:p%40ssword-of-proxy"


def serve_in_background(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server


class SiteHandler(Handler):
    """The mock model, plus `GET */page`. The header x-quote-with-status makes it echo the key."""

    def do_GET(self):
        if not self.path.endswith("/page"):
            super().do_GET()
            return
        self.log_request_as_json()
        self.send_json(200, {"host": self.headers["host"]})

    def do_POST(self):
        status = self.headers.get("x-quote-with-status")
        if not status:
            super().do_POST()
            return
        self.rfile.read(int(self.headers["content-length"]))
        key = self.headers["x-api-key"]
        self.send_json(
            int(status), {"quoted": key}, {"location": "https://other.test/", "x-key": key}
        )


class TlsSiteServer(MockModel):
    """Serves TLS for any host name, with a certificate that `authority` issues."""

    def __init__(
        self, authority, steps, port=0, log_path=None, host="127.0.0.1", handler=SiteHandler
    ):
        super().__init__(steps, port, log_path, host, handler)
        self.authority = authority
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = self.choose_certificate

    def choose_certificate(self, connection, name, _):
        connection.context = self.authority.get_server_context(name or "nameless.test")

    def finish_request(self, sock, address):
        with suppress(OSError), self.context.wrap_socket(sock, server_side=True) as tls_socket:
            super().finish_request(tls_socket, address)
            tls_socket.settimeout(0.05)
            tls_socket.unwrap()


class CorporateProxy(socketserver.ThreadingTCPServer):
    """Requires a password. Forwards CONNECT to `destination`, and HTTP to `plain_destination`."""

    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, destination, plain_destination=None, port=0):
        super().__init__(("127.0.0.1", port), ProxyHandler)
        self.destination = destination
        self.plain_destination = plain_destination
        self.requested_targets = []
        self.url = f"http://{PROXY_CREDENTIALS}@127.0.0.1:{self.server_address[1]}"


class ProxyHandler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        head = b""
        while (line := self.rfile.readline()).strip():
            head += line
        if base64.b64encode(b"user:p@ssword-of-proxy") not in head:
            self.wfile.write(
                b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n"
            )
            return
        method, target = head.decode().split()[:2]
        self.server.requested_targets.append(target)
        if method == "CONNECT":
            upstream = socket.create_connection(self.server.destination)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            upstream = socket.create_connection(self.server.plain_destination)
            path = urlsplit(target).path
            upstream.sendall(head.replace(target.encode(), path.encode(), 1) + b"\r\n")
        with upstream:
            relay_streams(self.request, upstream)


class OfflineRunner:
    """Runs commands in a network namespace that contains only mock servers."""

    def __init__(self, project, directory):
        self.project = project
        self.directory = directory

    def build_command(self, scripts, *command):
        """Return the arguments that run `command` in the namespace, with its own Podman service.

        `scripts` maps a port, or "internet", to a mock model's steps. See run_with_mocks.py.
        """
        (self.directory / "scripts.json").write_text(json.dumps(scripts))
        namespace = ["unshare", "--net"]
        if os.getuid() != 0:
            namespace = ["podman", "unshare", *namespace]
        launcher = [sys.executable, ROOT / "tests/run_with_mocks.py", self.directory]
        return ["env", "-u", "CONTAINER_HOST", *namespace, *launcher, *command]

    def run_race(self, scripts, *options, status=0):
        start_command = ["git", "speculate", "start", "Fix it", f"--validate={VALIDATE}", "--json"]
        command = self.build_command(scripts, *start_command, *options)
        completed = run_command(*command, cwd=self.project.path, status=status)
        self.stderr = completed.stderr
        return parse_document(completed.stdout)

    def read_requests(self, name="internet"):
        log_path = self.directory / f"{name}.jsonl"
        lines = log_path.read_text().splitlines() if log_path.exists() else []
        requests = [json.loads(line) for line in lines]
        for request in requests:
            request["headers"] = {name.lower(): value for name, value in request["headers"].items()}
        return requests

    def read_turns(self, name="internet"):
        """Return the requests to the server `name` whose body offers tools."""
        return [
            request
            for request in self.read_requests(name)
            if '"tools": [{' in json.dumps(request["body"])
        ]
