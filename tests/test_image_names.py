"""The image names that a pull sends to Podman."""

import json
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qs, urlsplit

import pytest

from git_speculate.sandboxes.podman.client import PodmanService
from git_speculate.sandboxes.podman.images import pull_image

DIGEST = "sha256:" + "0" * 64


class EchoPullHandler(BaseHTTPRequestHandler):
    """A Podman service without images, which reports a pull's reference as its progress."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        (reference,) = parse_qs(urlsplit(self.path).query)["reference"]
        report = json.dumps({"stream": reference}).encode() + b"\n"
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(report), report))

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_service(monkeypatch):
    with (
        tempfile.TemporaryDirectory() as directory,  # a socket path has at most 108 bytes
        ThreadingUnixStreamServer(f"{directory}/podman.sock", EchoPullHandler) as server,
    ):
        monkeypatch.setenv("CONTAINER_HOST", f"unix://{server.server_address}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield PodmanService()
        server.shutdown()


@pytest.mark.parametrize(
    "name",
    [
        "tools:1",
        f"tools@{DIGEST}",
        f"tools:1@{DIGEST}",
        "registry.invalid:5000/tools",
        "registry.invalid:5000/tools:1",
        "docker://registry.invalid/tools",
        "oci:/images/tools",
        "oci:/images/tools:1",
        "docker-archive:/images/tools.tar",
    ],
)
def test_pull_sends_the_name_unchanged(mock_service, name):
    progress_lines = []
    pull_image(mock_service, name, progress_lines.append)
    assert progress_lines == [f"pulling {name}", name]


def test_pull_of_a_name_without_a_tag_requests_latest(mock_service):
    progress_lines = []
    pull_image(mock_service, "tools", progress_lines.append)
    assert progress_lines == ["pulling tools", "tools:latest"]
