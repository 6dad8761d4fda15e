"""These tests run real tools. Only scripts/test-ecosystems, which installs them, collects them."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest

from support import OUTER_ENVIRONMENT

TOOLS_DIRECTORY = OUTER_ENVIRONMENT.get("SPECULATE_ECOSYSTEMS")
collect_ignore_glob = [] if TOOLS_DIRECTORY else ["*.py"]


class PackageIndex(NamedTuple):
    """A package index on the host's loopback, which no sandbox of these tests can reach."""

    directory: Path
    url: str

    def publish_file(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def index(tmp_path):
    directory = tmp_path / "index"
    directory.mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(QuietHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield PackageIndex(directory, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.fixture
def tools_directory():
    return Path(TOOLS_DIRECTORY)


@pytest.fixture
def link_programs(home, tools_directory, monkeypatch):
    """A function that symlinks installed programs into ~/.local/bin, as pipx does."""
    directory = home / ".local/bin"
    directory.mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")

    def create_symlinks(*programs):
        for program in programs:
            (directory / Path(program).name).symlink_to(tools_directory / program)

    return create_symlinks
