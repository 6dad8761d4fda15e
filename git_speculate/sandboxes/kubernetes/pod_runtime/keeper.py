"""The keeper: a sidecar container, through which the coordinator reaches a sandbox's container.

It shares the sandbox's volumes and network but not its PID namespace, so it can still send the
changed files after the sandbox has stopped.
"""

from __future__ import annotations

import io
import os
import select
import shutil
import signal
import socket
import stat
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from git_speculate.sandboxes.kubernetes.pod_runtime import listing
from git_speculate.sandboxes.kubernetes.pod_runtime.control_server import (
    ControlServer,
    start_daemon_thread,
)
from git_speculate.sandboxes.kubernetes.pod_runtime.hub import HubAddress
from git_speculate.sandboxes.kubernetes.pod_runtime.listing import EntryKind, ListingEntry
from git_speculate.sandboxes.kubernetes.pod_runtime.rpc import (
    KEEPER_PIPES_DIRECTORY,
    POD_VOLUME_ROOT,
    POLICY_PROBE_PORT,
    RpcConnection,
)

RELAY_PORT_HEADER = struct.Struct(">H")  # the first bytes of each relayed connection
_OUTPUT_FRAME_HEADER = struct.Struct(">BxxxI")  # as `streams.FrameReader` parses it
_CHUNK_BYTES = 1 << 16
_STOP_TIMEOUT_SECONDS = 5
_POLICY_TIMEOUT_SECONDS = 10  # for a network plugin to apply its policies to a new pod
_MIN_PROBE_TIMEOUT_SECONDS = 0.2
_PARALLEL_PROBE_COUNT = 3  # so that one lost packet is not mistaken for an enforced policy
_UNKNOWN_SIGNATURE = (-1,)  # matches no file
# File timestamps are coarse: a second write within one tick does not change the signature.
_TIMESTAMP_RESOLUTION_SECONDS = 0.011


class KeeperServer:
    """Stops the sandbox after `lease` seconds without a heartbeat, and exits `retention` later."""

    def __init__(self, lease: float, retention: float, nested_mount_paths: list[list[str]]) -> None:
        self._lease = lease
        self._retention = retention
        self._volumes = [
            KeeperVolume(f"{POD_VOLUME_ROOT}/{index}", paths)
            for index, paths in enumerate(nested_mount_paths)
        ]
        self._supervisor_pipes = _SupervisorPipes()
        self._exit_event = threading.Event()
        # The keys and the handlers' parameter names are wire format. A `number` is a volume index.
        self._server = ControlServer(
            lease,
            {
                "fill": self._populate_volumes,
                "shelve": self._upload_snapshots,
                "changes": self._scan_changes,
                "send": self._send_changes,
                "escapes": self._probe_network_policy,
                "listen": self._start_listener,
                "shell": self._attach_supervisor,
                "type": self._forward_stdin,
                "stop": self._stop_sandbox,
                "end": self._schedule_exit,
            },
        )

    def run(self) -> None:
        # An evicted pod has a grace period, in which its changes can be downloaded.
        signal.signal(signal.SIGTERM, lambda *_: self._supervisor_pipes.request_stop())
        while not self._exit_event.wait(0.5):
            idle_seconds = self._server.seconds_since_heartbeat
            if idle_seconds > self._lease:
                self._supervisor_pipes.request_stop()
            if idle_seconds > self._lease + self._retention:
                return

    def _populate_volumes(
        self, rpc: RpcConnection, hub: list[str], volumes: list[tuple[int, str, list[str]]]
    ) -> None:
        for index, digest, unsynced_paths in volumes:
            self._volumes[index].populate_from_hub(HubAddress(*hub), digest, unsynced_paths)

    def _upload_snapshots(self, rpc: RpcConnection, hub: list[str], numbers: list[int]) -> object:
        return [self._volumes[index].upload_snapshot(HubAddress(*hub)) for index in numbers]

    def _scan_changes(self, rpc: RpcConnection, numbers: list[int]) -> object:
        return [self._volumes[index].scan_changes() for index in numbers]

    def _send_changes(self, rpc: RpcConnection, number: int, paths: list[str]) -> None:
        self._volumes[number].send_changes(rpc, paths)

    def _probe_network_policy(self, rpc: RpcConnection, hub: list[str]) -> list[str]:
        """Return the destinations that this pod can reach although its policy forbids them."""
        hub_address = HubAddress(*hub)
        forbidden = {(hub_address.host, POLICY_PROBE_PORT): "another pod"}
        if api_host := os.environ.get("KUBERNETES_SERVICE_HOST"):
            forbidden[api_host, int(os.environ["KUBERNETES_SERVICE_PORT"])] = "the API server"
        hub_address.open_connection().close()  # otherwise a network that is not up yet would pass
        start_time = time.monotonic()
        hub_address.open_connection().close()
        latency = time.monotonic() - start_time
        timeout = min(_MIN_PROBE_TIMEOUT_SECONDS + 10 * latency, _POLICY_TIMEOUT_SECONDS)
        while reachable := _probe_addresses(list(forbidden), timeout):
            if time.monotonic() - start_time > _POLICY_TIMEOUT_SECONDS:
                break
            time.sleep(0.2)
        return sorted(forbidden[address] for address in reachable)

    def _start_listener(self, rpc: RpcConnection, port: int) -> int:
        listener = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
        start_daemon_thread(self._relay_connections, listener)
        return int(listener.getsockname()[1])

    def _attach_supervisor(self, rpc: RpcConnection) -> None:
        """Respond, and then connect the socket of `rpc` to the supervisor's standard streams."""
        rpc.send_message(None)
        rpc.flush()
        self._supervisor_pipes.attach_connection(rpc.connection)
        rpc.connection.shutdown(socket.SHUT_WR)

    def _forward_stdin(self, rpc: RpcConnection) -> None:
        """Respond, and then copy from the socket of `rpc` to the FIFO of an attached command."""
        path = f"{KEEPER_PIPES_DIRECTORY}/stdin"
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.mkfifo(path)
        rpc.send_message(None)
        rpc.flush()
        with open(path, "wb") as pipe:
            while data := rpc.connection.recv(_CHUNK_BYTES):
                pipe.write(data)
                pipe.flush()

    def _stop_sandbox(self, rpc: RpcConnection) -> None:
        self._supervisor_pipes.request_stop()
        self._supervisor_pipes.exit_event.wait(_STOP_TIMEOUT_SECONDS)

    def _schedule_exit(self, rpc: RpcConnection) -> None:
        self._stop_sandbox(rpc)
        threading.Timer(0.2, self._exit_event.set).start()  # after the response has been sent

    def _relay_connections(self, listener: socket.socket) -> None:
        header = RELAY_PORT_HEADER.pack(listener.getsockname()[1])
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:  # temporarily out of descriptors
                time.sleep(0.05)
                continue
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._server.multiplexer.open_connection(connection, header)


class KeeperVolume:
    """A volume's directory, and the stat signature of each path that the coordinator has."""

    def __init__(self, root: str, nested_mount_paths: list[str]) -> None:
        self._root = root
        self._nested_mount_paths = set(nested_mount_paths)
        self._lock = threading.Lock()
        self._populated_entries: dict[str, ListingEntry] = {}
        self._synced_signatures: dict[str, tuple[int, ...]] = {}
        self._scanned_stats: dict[str, os.stat_result] = {}  # from the last `scan_changes`

    def populate_from_hub(self, hub: HubAddress, digest: str, unsynced_paths: list[str]) -> None:
        """Fetch the listing `digest`. The coordinator has all of it except `unsynced_paths`."""
        buffer = io.BytesIO()
        with hub.open_request("fetch", digests=[digest]) as rpc:
            rpc.receive_message()
            rpc.receive_file(buffer)
        previous = self._populated_entries
        entries = listing.parse_directory_listing(buffer.getvalue())
        for path, entry in previous.items():
            if entries.get(path) != entry:
                _remove_path(f"{self._root}/{path}")
        missing = {path: entry for path, entry in entries.items() if previous.get(path) != entry}
        digests = [entry.content for entry in missing.values() if entry.kind == EntryKind.FILE]
        with hub.open_request("fetch", digests=digests) as rpc:
            rpc.receive_message()
            for path, entry in missing.items():
                _create_entry(f"{self._root}/{path}", entry, rpc)
        self._populated_entries = entries
        self._synced_signatures = {
            path: _get_signature(file_stat) for path, file_stat in self._walk_entries()
        }
        self._synced_signatures.update(dict.fromkeys(unsynced_paths, _UNKNOWN_SIGNATURE))

    def upload_snapshot(self, hub: HubAddress) -> tuple[str, list[str]]:
        """Upload the directory. Return the `digest` and `unsynced_paths` that restore it."""
        snapshot = listing.build_directory_listing(
            [(path, f"{self._root}/{path}", file_stat) for path, file_stat in self._walk_entries()],
            lambda path, _: listing.compute_file_sha256(path),
        )
        with hub.open_request("store") as rpc:
            listing.upload_blobs(rpc, snapshot.sources)
        return snapshot.digest, list(self.scan_changes())

    def scan_changes(self) -> dict[str, int]:
        """Return the size of each unsynchronized path. A deleted directory is one change."""
        with self._lock:
            self._scanned_stats = dict(self._walk_entries())
            sizes = {
                path: file_stat.st_size if stat.S_ISREG(file_stat.st_mode) else 0
                for path, file_stat in self._scanned_stats.items()
                if self._synced_signatures.get(path) != _get_signature(file_stat)
            }
            for path in self._synced_signatures.keys() - self._scanned_stats.keys():
                parent = os.path.dirname(path)
                if not parent or self._is_directory(parent):
                    sizes[path] = 0
            return sizes

    def send_changes(self, rpc: RpcConnection, paths: list[str]) -> None:
        """Send `paths`, and mark them as synchronized once the coordinator acknowledges them."""
        with self._lock:
            signatures = self._synced_signatures
            # A path that is not a directory replaces everything that the coordinator has under it.
            leaf_paths = {path for path in paths if not self._is_directory(path)}
            replaced_paths = [path for path in signatures if _is_under_any_prefix(path, leaf_paths)]
            signatures.update(dict.fromkeys([*replaced_paths, *paths], _UNKNOWN_SIGNATURE))
            sent_paths = [path for path in paths if self._send_change(rpc, path)]
            rpc.receive_message()
            leaf_paths.intersection_update(sent_paths)
            for path in replaced_paths:
                if _is_under_any_prefix(path, leaf_paths):
                    del signatures[path]
            for path in sent_paths:
                if path in self._scanned_stats:
                    signatures[path] = _get_signature(self._scanned_stats[path])
                else:
                    signatures.pop(path, None)

    def _send_change(self, rpc: RpcConnection, path: str) -> bool:
        """Send `path`. Return whether it is unchanged since the scan, and send that too."""
        file_stat = self._scanned_stats.get(path)
        full_path = f"{self._root}/{path}"
        try:
            entry = (
                listing.build_entry(full_path, file_stat)
                if file_stat
                else ListingEntry(EntryKind.DELETED)
            )
            if entry.kind == EntryKind.FILE:
                descriptor = os.open(full_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            rpc.send_message(None)
            return False
        rpc.send_message(entry)
        if not file_stat or entry.kind != EntryKind.FILE:
            return True
        if time.time() - file_stat.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS:
            time.sleep(_TIMESTAMP_RESOLUTION_SECONDS)
        with open(descriptor, "rb") as file:
            rpc.send_file(file, file_stat.st_size)
            is_unchanged = _get_signature(os.fstat(descriptor)) == _get_signature(file_stat)
        rpc.send_message(is_unchanged)
        return is_unchanged

    def _is_directory(self, path: str) -> bool:
        return path in self._scanned_stats and stat.S_ISDIR(self._scanned_stats[path].st_mode)

    def _walk_entries(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each path with its stat, restoring any read permission that a command removed."""
        _ensure_owner_readable(self._root, os.lstat(self._root))
        for path, file_stat in listing.walk_volume(self._root, self._nested_mount_paths):
            yield path, _ensure_owner_readable(f"{self._root}/{path}", file_stat)


class _SupervisorPipes:
    """The standard streams of the sandbox's process 1, which exits when its input closes."""

    def __init__(self) -> None:
        self.exit_event = threading.Event()
        self._is_stop_requested = False
        self._connections: list[socket.socket] = []
        self._wakeup_read_fd, self._wakeup_write_fd = os.pipe()
        start_daemon_thread(self._forward_output)

    def attach_connection(self, connection: socket.socket) -> None:
        """Relay the streams over `connection`, and block until the sandbox has exited."""
        self._connections.append(connection)
        os.write(self._wakeup_write_fd, b"\n")
        self.exit_event.wait()

    def request_stop(self) -> None:
        if not self._is_stop_requested:
            self._is_stop_requested = True
            os.write(self._wakeup_write_fd, b"\n\n")  # one byte for each forwarding thread

    def _forward_output(self) -> None:
        # Opening the pipes starts the sandbox's attach timeout, so first wait for a connection.
        os.read(self._wakeup_read_fd, 1)
        paths = [f"{KEEPER_PIPES_DIRECTORY}/{name}" for name in ("in", "out", "err")]
        stdin_fd = os.open(paths[0], os.O_WRONLY)
        stream_ids = {os.open(paths[1], os.O_RDONLY): 1, os.open(paths[2], os.O_RDONLY): 2}
        for path in paths:  # so that no command can open them and impersonate the supervisor
            os.unlink(path)
        start_daemon_thread(self._forward_input, stdin_fd)
        while stream_ids:
            for pipe in select.select(list(stream_ids), [], [])[0]:
                if data := os.read(pipe, _CHUNK_BYTES):
                    self._send_frame(_OUTPUT_FRAME_HEADER.pack(stream_ids[pipe], len(data)) + data)
                else:
                    del stream_ids[pipe]
        self.exit_event.set()

    def _send_frame(self, frame: bytes) -> None:
        if self._is_stop_requested:  # otherwise a command that we killed would appear to fail
            return
        for connection in self._connections:
            with suppress(OSError):  # keep draining the pipes, so that the supervisor can exit
                connection.sendall(frame)

    def _forward_input(self, stdin_fd: int) -> None:
        with suppress(OSError, ValueError), open(stdin_fd, "wb") as pipe:
            while not self._is_stop_requested:
                connection = self._connections[0]
                readable, _, _ = select.select([connection.fileno(), self._wakeup_read_fd], [], [])
                if self._wakeup_read_fd not in readable:
                    if not (data := connection.recv(_CHUNK_BYTES)):
                        return
                    pipe.write(data)
                    pipe.flush()


def _probe_addresses(addresses: list[tuple[str, int]], timeout: float) -> set[tuple[str, int]]:
    """Return those of `addresses` that accept a connection within `timeout` seconds."""
    with ExitStack() as stack:
        probes = {}
        for address in addresses * _PARALLEL_PROBE_COUNT:
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            probe = stack.enter_context(socket.socket(family))
            probe.setblocking(False)
            probe.connect_ex(address)
            probes[probe] = address
        time.sleep(timeout)
        reachable = set()
        for probe, address in probes.items():
            with suppress(OSError):
                probe.getpeername()
                reachable.add(address)
        return reachable


def _is_under_any_prefix(path: str, prefixes: set[str]) -> bool:
    while path and path not in prefixes:
        path = path.rpartition("/")[0]
    return bool(path)


def _ensure_owner_readable(path: str, file_stat: os.stat_result) -> os.stat_result:
    required_mode = stat.S_IRUSR | (stat.S_IXUSR if stat.S_ISDIR(file_stat.st_mode) else 0)
    if file_stat.st_mode & required_mode != required_mode:
        with suppress(OSError):
            os.chmod(path, file_stat.st_mode | required_mode)
            return os.lstat(path)
    return file_stat


def _get_signature(file_stat: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(file_stat.st_mode):
        return (file_stat.st_mode,)
    return (
        file_stat.st_mode,
        file_stat.st_ino,
        file_stat.st_size,
        file_stat.st_mtime_ns,
        file_stat.st_ctime_ns,
    )


def _create_entry(path: str, entry: ListingEntry, rpc: RpcConnection) -> None:
    if entry.kind == EntryKind.DIRECTORY:
        os.makedirs(path, exist_ok=True)
        os.chmod(path, entry.mode | stat.S_IRWXU)
        return
    if entry.kind == EntryKind.SYMLINK:
        os.symlink(entry.content, path)
    else:
        with open(path, "wb") as file:  # not by rename, since the file may be a mount's source
            if rpc.receive_file(file) != entry.content:
                raise OSError(f"the hub sent content with the wrong SHA-256 for {path}")
        os.chmod(path, entry.mode)
    os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def _remove_path(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
