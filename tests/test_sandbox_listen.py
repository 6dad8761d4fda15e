"""`Sandbox.listen` lets a sandbox's commands connect to this process in every network mode."""

import gc
import os
import shlex
import socket
import threading
from contextlib import suppress

import pytest

from git_speculate import PodmanProvider, SpeculateError
from git_speculate.sandboxes.podman import container, sidecar
from git_speculate.sandboxes.podman.container import PodmanSandbox
from standalone_sandbox import list_open_descriptors, open_sandbox, run_shell
from support import OUTER_ENVIRONMENT, ROOT, in_plain, run_command

# Eight concurrent clients each send 4 MiB, which exceeds every socket buffer, and half-close.
CONCURRENT_CLIENTS_PROGRAM = """
import os, socket, sys, threading
from concurrent.futures import ThreadPoolExecutor

def check_echo(_):
    data = os.urandom(4 << 20)
    connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    def send_data():
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
    threading.Thread(target=send_data).start()
    return connection.makefile("rb").read() == data

assert all(ThreadPoolExecutor(8).map(check_echo, range(8)))
"""
# Fills the buffers of an unread connection, then checks that a second connection works.
FLOOD_PROGRAM = """
import socket, sys
address = "127.0.0.1", int(sys.argv[1])
unread = socket.create_connection(address, timeout=0.5)
try:
    for _ in range(1024):
        unread.sendall(bytes(1 << 20))
    sys.exit("a gigabyte went into buffers")
except TimeoutError:
    pass
other = socket.create_connection(address)
other.sendall(b"x")
assert other.recv(1) == b"x"
"""


class EchoServer:
    """Echoes each connection on a new thread, except the first `ignored_count` connections."""

    def __init__(self, ignored_count=0):
        self.ignored_count = ignored_count
        self.connections = []
        self.threads = []

    def __call__(self, connection):
        self.connections.append(connection)
        if len(self.connections) > self.ignored_count:
            self.threads.append(threading.Thread(target=self.echo_data, args=[connection]))
            self.threads[-1].start()

    def echo_data(self, connection):
        with connection, suppress(ConnectionError):
            while data := connection.recv(1 << 16):
                connection.sendall(data)

    def close_connections(self):
        for thread in self.threads:
            thread.join()
        for connection in self.connections:
            connection.close()


@pytest.fixture
def forced_relay(monkeypatch):
    """Force the relay that is used on macOS, where containers run on another kernel."""
    monkeypatch.setattr(PodmanSandbox, "_create_namespace_socket", lambda self: None)


def run_client_program(mode, directory, network, program, echo_server):
    with open_sandbox(mode, directory, network=network) as sandbox:
        port = sandbox.listen(echo_server)
        run_shell(sandbox, f"python3 -c {shlex.quote(program)} {port}")
    echo_server.close_connections()


def check_many_connections(mode, directory, network):
    threads_before = set(threading.enumerate())
    descriptors_before = list_open_descriptors()
    run_client_program(mode, directory, network, CONCURRENT_CLIENTS_PROGRAM, EchoServer())
    gc.collect()  # frees the provider and its connections to Podman
    assert set(threading.enumerate()) <= threads_before
    assert list_open_descriptors() <= descriptors_before


@pytest.mark.parametrize(
    ("mode", "network"),
    [
        pytest.param("plain", "filtered", marks=pytest.mark.rootless),
        pytest.param("plain", "host", marks=pytest.mark.full),
        pytest.param("plain", "open", marks=[pytest.mark.rootful, pytest.mark.full]),
        ("none", "open"),
    ],
)
def test_concurrent_connections_work_and_leak_nothing(mode, tmp_path, network, monkeypatch):
    monkeypatch.delattr(container, "RelaySidecar")  # Linux must not use it
    check_many_connections(mode, tmp_path, network)


@pytest.mark.full
@in_plain
@pytest.mark.parametrize("network", ["filtered", "host"])
def test_relayed_connections_work_and_leak_nothing(mode, tmp_path, network, forced_relay):
    check_many_connections(mode, tmp_path, network)


@in_plain
def test_stalled_connection_does_not_block_others(mode, tmp_path, forced_relay):
    run_client_program(mode, tmp_path, "filtered", FLOOD_PROGRAM, EchoServer(ignored_count=1))


@in_plain
def test_relay_propagates_a_closed_connection_to_the_sender(mode, tmp_path, forced_relay):
    with open_sandbox(mode, tmp_path, network="filtered") as sandbox:
        port = sandbox.listen(socket.socket.close)
        run_shell(sandbox, f"bash -c '! cat /dev/zero >/dev/tcp/127.0.0.1/{port}'")


@in_plain
@pytest.mark.full
def test_relay_uses_a_sidecar_if_the_image_lacks_python(
    mode, tmp_path, image, forced_relay, monkeypatch, python_image
):
    monkeypatch.setattr(sidecar, "FALLBACK_PYTHON_IMAGE", python_image)
    echo_server = EchoServer()
    with open_sandbox(mode, tmp_path, image=image, network="filtered") as sandbox:
        port = sandbox.listen(echo_server)
        assert run_shell(sandbox, f"echo hello | nc 127.0.0.1 {port}").stdout == "hello\n"
    echo_server.close_connections()


@pytest.fixture
def python_image():
    name = f"localhost/git-speculate-test:python-{os.getpid()}"
    stdlib_directory = run_command(
        "/usr/bin/python3", "-c", "import os; print(os.path.dirname(os.__file__))"
    ).stdout
    run_command(
        ROOT / "scripts/import-image",
        name,
        "/usr/bin/python3",
        stdlib_directory.strip(),
        env=OUTER_ENVIRONMENT,
    )
    yield name
    run_command("podman", "rmi", name, env=OUTER_ENVIRONMENT)


@in_plain
def test_filtered_sandbox_has_only_its_own_loopback(mode, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as host_server,
        open_sandbox(mode, tmp_path, network="filtered") as sandbox,
    ):
        assert run_shell(sandbox, "ls /sys/class/net").stdout == "lo\n"
        connect_command = f"bash -c ': </dev/tcp/127.0.0.1/{host_server.getsockname()[1]}'"
        assert "refused" in run_shell(sandbox, connect_command, status=1).stderr


@in_plain
def test_each_sandbox_of_one_provider_gets_its_own_port(mode, tmp_path, monkeypatch):
    monkeypatch.delattr(container, "RelaySidecar")
    provider = PodmanProvider()
    monkeypatch.setattr("standalone_sandbox.PodmanProvider", lambda options: provider)
    with open_sandbox(mode, tmp_path) as first, open_sandbox(mode, tmp_path) as second:
        ports = {sandbox: sandbox.listen(socket.socket.close) for sandbox in (first, second)}
        for sandbox, port in ports.items():
            _, *socket_lines = run_shell(sandbox, "cat /proc/net/tcp").stdout.splitlines()
            assert [line.split()[1] for line in socket_lines] == [f"0100007F:{port:04X}"]


@in_plain
@pytest.mark.parametrize("is_relayed", [False, True])
def test_requested_port_is_bound_unless_already_in_use(mode, tmp_path, request, is_relayed):
    if is_relayed:
        request.getfixturevalue("forced_relay")
    with open_sandbox(mode, tmp_path, network="filtered") as sandbox:
        sandbox.listen(socket.socket.close)
        assert sandbox.listen(socket.socket.close, 4873) == 4873
        run_shell(sandbox, "bash -c ': </dev/tcp/127.0.0.1/4873'")
        with pytest.raises(SpeculateError, match="already in use"):
            sandbox.listen(socket.socket.close, 4873)


@pytest.mark.parametrize(("mode", "is_relayed"), [("none", False), ("plain", True)])
def test_listener_survives_an_exception_from_on_connection(mode, tmp_path, request, is_relayed):
    if is_relayed:
        request.getfixturevalue("forced_relay")
    responses = iter([None, b"second"])

    def send_response(connection):
        connection.sendall(next(responses))  # the first call raises TypeError
        connection.close()

    with open_sandbox(mode, tmp_path) as sandbox:
        client = f"timeout 20 bash -c 'cat </dev/tcp/127.0.0.1/{sandbox.listen(send_response)}'"
        assert run_shell(sandbox, f"{client} && {client}").stdout == "second"
