"""The parts of the Kubernetes provider that need no cluster. tests/cluster has the rest."""

import ast
import base64
import inspect
import io
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from git_speculate.repo.worktree_snapshot import scan_workspace_directory
from git_speculate.sandboxes.kubernetes import api_client, manifests, recovery
from git_speculate.sandboxes.kubernetes.cluster import is_egress_allowed
from git_speculate.sandboxes.kubernetes.mirror import VolumeMirror, download_pod_changes
from git_speculate.sandboxes.kubernetes.pod_runtime import hub, keeper
from git_speculate.sandboxes.kubernetes.pod_runtime.control_server import (
    ResumableStream,
    serve_rpc_request,
)
from git_speculate.sandboxes.kubernetes.pod_runtime.keeper import KeeperVolume
from git_speculate.sandboxes.kubernetes.pod_runtime.listing import EntryKind, ListingEntry
from git_speculate.sandboxes.kubernetes.pod_runtime.rpc import RpcConnection, RpcError
from git_speculate.sandboxes.kubernetes.volumes import select_all_changes
from git_speculate.util.errors import SpeculateError
from support import RIGHT, find_processes, wait_until


def test_resumable_stream_delivers_each_byte_once_across_disconnects():
    rng = random.Random(1)
    data = rng.randbytes(3 << 20)
    streams = [ResumableStream(0.01), ResumableStream(0.01)]
    for stream in streams:
        stream.write(data)

    def relay_until_limit(stream, connection, remaining_bytes):
        def read_bytes(size):
            nonlocal remaining_bytes
            received = (
                connection.recv(min(size, remaining_bytes), socket.MSG_WAITALL) if size else b""
            )
            remaining_bytes -= len(received)
            return received

        stream.run_transport(read_bytes, connection.sendall)
        connection.shutdown(socket.SHUT_RDWR)

    disconnect_count = 0
    while any(stream.bytes_received < len(data) for stream in streams):
        local_socket, remote_socket = socket.socketpair()
        timer = threading.Timer(1, local_socket.shutdown, [socket.SHUT_RDWR])
        timer.start()
        with local_socket, remote_socket, ThreadPoolExecutor() as pool:
            for stream, connection in zip(streams, (local_socket, remote_socket), strict=True):
                pool.submit(relay_until_limit, stream, connection, rng.randrange(1, 1 << 20))
            pool.shutdown()
            timer.cancel()
        disconnect_count += 1
    assert disconnect_count > 3
    assert [stream.read(len(data)) for stream in streams] == [data, data]


def test_runtime_archive_is_self_contained_and_parses_as_python_3_8(tmp_path):
    archive_path = tmp_path / "runtime.zip"
    archive_path.write_bytes(base64.b64decode(manifests._build_runtime_archive()))
    with zipfile.ZipFile(archive_path) as archive:
        assert "git_speculate/sandboxes/relay.py" in archive.namelist()
        for name in archive.namelist():
            ast.parse(archive.read(name), name, feature_version=(3, 8))
    script = f"import sys; sys.path.insert(0, sys.argv[1]); import {keeper.__package__}.main"
    subprocess.run([sys.executable, "-IS", "-c", script, archive_path], check=True)


def get_request_parameters(handlers):
    return {
        name: [*inspect.signature(handler).parameters][1:] for name, handler in handlers.items()
    }


def test_request_names_and_parameters_match_release_0_2_0(monkeypatch):
    keeper_handlers = {}
    monkeypatch.setattr(keeper, "ControlServer", lambda _, table: keeper_handlers.update(table))
    monkeypatch.setattr(keeper, "_SupervisorPipes", object)
    keeper.KeeperServer(lease=1, retention=0, nested_mount_paths=[])
    assert get_request_parameters(keeper_handlers) == {
        "fill": ["hub", "volumes"],
        "shelve": ["hub", "numbers"],
        "changes": ["numbers"],
        "send": ["number", "paths"],
        "escapes": ["hub"],
        "listen": ["port"],
        **{name: [] for name in ("shell", "type", "stop", "end")},
    }
    server = hub.HubServer(lease=1, retention=0)
    assert get_request_parameters(server._control_handlers) == {"hold": ["is_held"], "store": []}
    assert get_request_parameters(server._keeper_handlers) == {"fetch": ["digests"], "store": []}


def test_pod_record_format_matches_release_0_2_0(home):
    stored = {"context": None, "namespace": "n", "job": "j", "pod": "p", "coordinator": 1}
    stored["mirrors"] = [[0, "/upper", "/lower", [".git"], ["build"]]]
    directory = home / ".local/state/git-speculate/pods"
    directory.mkdir(parents=True)
    (directory / "old.json").write_text(json.dumps(stored))
    record = recovery.read_pod_record("old")
    assert record.mirrors[0].lower_directory == "/lower"
    assert record.mirrors[0].excluded_paths == ["build"]
    recovery.write_pod_record("new", record)
    assert json.loads((directory / "new.json").read_text()) == stored


def install_kubectl(programs, script):
    (programs / "kubectl").write_text(f"#!/bin/sh\n{script}\n")
    (programs / "kubectl").chmod(0o755)


def test_unresponsive_kubectl_config_times_out(programs, monkeypatch):
    install_kubectl(programs, "exec sleep 600")
    monkeypatch.setattr(api_client, "_KUBECTL_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(SpeculateError, match=r"kubectl config view .* timed out after 0\.1s"):
        api_client.KubernetesClient(None, None)


def test_unresponsive_kubectl_proxy_times_out_and_is_killed(programs, tmp_path, monkeypatch):
    pid_path = tmp_path / "pid"
    config = json.dumps({"contexts": [{"name": "test", "context": {}}]})
    proxy = f"trap '' TERM; echo $$ >{pid_path}; exec sleep 600"
    install_kubectl(programs, f"if test $1 = config; then echo '{config}'; else {proxy}; fi")
    with closing(api_client.KubernetesClient(None, None)) as api:
        monkeypatch.setattr(api_client, "_KUBECTL_TIMEOUT_SECONDS", 0.1)
        monkeypatch.setattr(api_client, "_RESPONSE_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(SpeculateError, match=r"no kubectl proxy within 0\.1s"):
            api.list_resources("pods")
        pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
    wait_until(lambda: pid not in find_processes("600"))
    assert not Path(api._socket_path).parent.exists()


def capture_sent_bytes(write):
    """Call `write` with a connection, and return the bytes that it sends."""
    local_socket, remote_socket = socket.socketpair()
    with RpcConnection(local_socket, compress=False) as rpc:
        write(rpc)
    with remote_socket, remote_socket.makefile("rb") as reader:
        return reader.read()


def create_preloaded_connection(data):
    local_socket, remote_socket = socket.socketpair()
    with remote_socket:
        remote_socket.sendall(data)
    return RpcConnection(local_socket)


def test_truncated_or_corrupted_file_is_rejected():
    message = capture_sent_bytes(lambda rpc: rpc.send_file(io.BytesIO(b"some content")))
    for index in range(len(message)):
        bit_flipped = message[:index] + bytes([message[index] ^ 1]) + message[index + 1 :]
        for corrupted in (message[:index], bit_flipped):
            with create_preloaded_connection(corrupted) as rpc, pytest.raises(RpcError):
                rpc.receive_file(io.BytesIO())


def deliver_entry(target_mirror, path, entry, content=b"", size=100):
    def write_entry(rpc):
        rpc.send_message(entry)
        rpc.send_file(io.BytesIO(content))
        rpc.send_message(True)

    with create_preloaded_connection(capture_sent_bytes(write_entry)) as rpc:
        target_mirror.receive_change(rpc, path, size)


@pytest.fixture
def target_mirror(tmp_path):
    (tmp_path / "mirror").mkdir()
    return VolumeMirror(0, str(tmp_path / "mirror"), None, [".git"], [])


@pytest.mark.parametrize("path", ["../out", "/out", "a/../../out", "", ".git", ".GIT/config", "\0"])
def test_pod_cannot_write_outside_its_directory(target_mirror, path):
    with pytest.raises(RpcError):
        deliver_entry(target_mirror, path, ListingEntry(EntryKind.FILE, 0o644))


def test_pod_cannot_write_through_a_symlink(target_mirror, tmp_path):
    (tmp_path / "outside").mkdir()
    deliver_entry(
        target_mirror, "link", ListingEntry(EntryKind.SYMLINK, content=str(tmp_path / "outside"))
    )
    deliver_entry(target_mirror, "link/file", ListingEntry(EntryKind.FILE, 0o4755), b"x")
    assert not any((tmp_path / "outside").iterdir())
    assert Path(target_mirror.directory, "link/file").stat().st_mode & 0o7777 == 0o755


def test_pod_cannot_exceed_its_declared_file_size(target_mirror):
    with pytest.raises(RpcError):
        deliver_entry(target_mirror, "file", ListingEntry(EntryKind.FILE, 0o644), b"x" * 101)
    assert not os.listdir(target_mirror.directory)


class LocalSession:
    """A session that serves requests from an in-process `volume`."""

    def __init__(self, volume):
        self._requests = {
            "changes": lambda rpc, numbers: [volume.scan_changes()],
            "send": lambda rpc, number, paths: volume.send_changes(rpc, paths),
        }

    @contextmanager
    def open_request(self, name, **arguments):
        local_socket, remote_socket = socket.socketpair()
        thread = threading.Thread(
            target=serve_rpc_request, args=[RpcConnection(remote_socket), self._requests]
        )
        thread.start()
        with RpcConnection(local_socket) as rpc:
            rpc.send_message([name, arguments])
            yield rpc
        thread.join()


def apply_random_change(root, rng):
    path = root
    for _ in range(rng.randint(1, 3)):
        if path.is_symlink() or path.is_file():
            path.unlink()
        path.mkdir(exist_ok=True)
        path /= rng.choice(["a", "b", "\udcff\n"])
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    kind = rng.choice(["file", "file", "link", "directory", "absent"])
    if kind == "file":
        path.write_bytes(rng.randbytes(4))
    elif kind == "link":
        path.symlink_to(rng.choice(["a", "..", "/"]))
    elif kind == "directory":
        path.mkdir()


def read_paths(root, paths):
    return {
        path: os.readlink(root / path) if (root / path).is_symlink() else (root / path).read_bytes()
        for path in paths
    }


def read_all_files(root):
    return read_paths(root, scan_workspace_directory(root, layered=False).file_fingerprints)


@pytest.mark.parametrize("seed", range(15))
def test_mirror_matches_the_pod_after_random_changes(tmp_path, seed):
    rng = random.Random(seed)
    pod, lower, upper, plain = (tmp_path / name for name in ("pod", "lower", "upper", "plain"))
    for directory in (pod, upper, plain):
        directory.mkdir()
    for _ in range(20):
        apply_random_change(pod, rng)
    plain_session = LocalSession(KeeperVolume(str(pod), []))
    layered_session = LocalSession(KeeperVolume(str(pod), []))
    lower.mkdir()
    download_pod_changes(
        layered_session, [VolumeMirror(0, str(lower), None, [], [])], [select_all_changes]
    )

    for _ in range(12):
        for _ in range(rng.randint(1, 3)):
            apply_random_change(pod, rng)
        download_pod_changes(
            plain_session, [VolumeMirror(0, str(plain), None, [], [])], [select_all_changes]
        )
        download_pod_changes(
            layered_session, [VolumeMirror(0, str(upper), str(lower), [], [])], [select_all_changes]
        )
        upper_scan = scan_workspace_directory(upper, layered=True)
        hidden_prefixes = tuple(
            f"{path}/" for path in upper_scan.removed | upper_scan.file_fingerprints.keys()
        )
        visible_lower_files = {
            path: content
            for path, content in read_all_files(lower).items()
            if not f"{path}/".startswith(hidden_prefixes) and not (upper / path).is_dir()
        }
        assert visible_lower_files | read_paths(
            upper, upper_scan.file_fingerprints
        ) == read_all_files(pod)
        assert read_all_files(plain) == read_all_files(pod)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({}, True),
        ({"matchLabels": {"role": "ours"}}, True),
        ({"matchLabels": {"role": "web"}}, False),
        ({"matchExpressions": [{"key": "role", "operator": "NotIn", "values": ["web"]}]}, True),
        ({"matchExpressions": [{"key": "team", "operator": "Exists"}]}, False),
    ],
)
def test_egress_policy_applies_only_if_its_selector_matches(selector, expected):
    policy = {"podSelector": selector, "policyTypes": ["Egress"], "egress": [{}]}
    assert is_egress_allowed(policy, {"role": "ours"}) is expected


@pytest.mark.parametrize(
    ("options", "expected_hint"),
    [
        ([], "needs --image"),
        (["--image=i", "--network=host"], "--network filtered"),
        (["--image=i", "--workspace=plain"], "drop --workspace"),
    ],
)
def test_options_unsupported_in_a_cluster_are_rejected(project, options, expected_hint):
    assert expected_hint in project.expect_error(
        *project.build_start_arguments("--sandbox=kubernetes", *options, a=RIGHT)
    )


def test_repository_config_cannot_select_the_cluster(project):
    project.commit({"speculate.toml": '[sandbox.kubernetes]\nnamespace = "production"\n'})
    assert "sandbox.kubernetes" in project.expect_error(*project.build_start_arguments(a=RIGHT))


def test_local_race_does_not_import_kubernetes(project):
    command = [sys.executable, "-X", "importtime", "-m", "git_speculate"]
    completed = subprocess.run(
        [*command, *project.build_start_arguments(a=RIGHT)], cwd=project.path, capture_output=True
    )
    assert completed.returncode == 0
    assert b"git_speculate.workspaces.factory" in completed.stderr
    assert b"kubernetes" not in completed.stderr
    assert b"websockets" not in completed.stderr
