"""A pod's RPC server, and the resumable stream on which it serves the coordinator.

The coordinator connects by an `exec` of STDIO_BRIDGE_SCRIPT, to a socket that only the keeper's
container has. An `attach` would be simpler, but the node logs all output of process 1.
"""

from __future__ import annotations

import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Callable, Mapping

from git_speculate.sandboxes.kubernetes.pod_runtime.rpc import CONTROL_SOCKET_PATH, RpcConnection
from git_speculate.sandboxes.relay import StreamMultiplexer

# The total bytes that the sender has received, and the size of the data, which is 0 in a heartbeat.
_FRAME_HEADER = struct.Struct(">QI")
_MAX_FRAME_BYTES = 1 << 18
SESSION_ID_BYTES = 16
_FIRST_POD_CONNECTION_ID = 1 << 31  # the coordinator allocates its IDs from 0

STDIO_BRIDGE_SCRIPT = f"""
import os, socket, sys, threading
server = socket.socket(socket.AF_UNIX)
server.connect({CONTROL_SOCKET_PATH!r})
def forward_stdin():
    while data := os.read(0, 1 << 18):
        server.sendall(data)
    os._exit(0)
threading.Thread(target=forward_stdin).start()
try:
    while data := server.recv(1 << 18):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
finally:
    os._exit(0)
"""

Handlers = Mapping[str, Callable[..., object]]  # by the method's name on the wire


class StreamDesyncError(Exception):
    """The peer is not the one with which this stream started."""


class ResumableStream:
    """One end of a byte stream that survives reconnection, by resending unacknowledged data.

    `write` never blocks, so its caller must limit the data in flight, as the multiplexer does.
    """

    def __init__(self, heartbeat_interval: float) -> None:
        self.last_receive_time = time.monotonic()
        self.bytes_received = 0
        self.bytes_acknowledged = 0
        self._heartbeat_interval = heartbeat_interval
        self._condition = threading.Condition()
        self._unacknowledged_data = bytearray()
        self._read_buffer = bytearray()
        self._connection_generation = 0  # only the latest connection may transfer data
        self._is_closed = False

    def write(self, data: bytes) -> None:
        with self._condition:
            if self._is_closed:
                raise BrokenPipeError
            self._unacknowledged_data += data
            self._condition.notify_all()

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer once the stream is closed."""
        with self._condition:
            self._condition.wait_for(lambda: len(self._read_buffer) >= size or self._is_closed)
            data = bytes(self._read_buffer[:size])
            del self._read_buffer[:size]
            return data

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._connection_generation += 1
            self._condition.notify_all()

    def run_transport(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        """Transfer data until the connection ends or is replaced. The caller then closes it."""
        with self._condition:
            self._connection_generation += 1
            generation = self._connection_generation
            handshake = _FRAME_HEADER.pack(self.bytes_received, 0)
        try:
            with suppress(OSError):
                write(handshake)
                # The peer's handshake acknowledges the offset from which to resume.
                if self._receive_frame(read, generation):
                    start_daemon_thread(
                        self._send_frames, write, generation, self.bytes_acknowledged
                    )
                    while self._receive_frame(read, generation):
                        pass
        finally:
            with self._condition:
                if generation == self._connection_generation:
                    self._connection_generation += 1
                self._condition.notify_all()

    def _receive_frame(self, read: Callable[[int], bytes], generation: int) -> bool:
        """Receive one frame. Return whether the connection is still usable."""
        header = read(_FRAME_HEADER.size)
        if len(header) < _FRAME_HEADER.size:
            return False
        acknowledged, size = _FRAME_HEADER.unpack(header)
        if size > _MAX_FRAME_BYTES:
            raise StreamDesyncError
        data = read(size)
        with self._condition:
            if len(data) < size or generation != self._connection_generation or self._is_closed:
                return False
            newly_acknowledged = acknowledged - self.bytes_acknowledged
            if not 0 <= newly_acknowledged <= len(self._unacknowledged_data):
                raise StreamDesyncError
            del self._unacknowledged_data[:newly_acknowledged]
            self.bytes_acknowledged = acknowledged
            self._read_buffer += data
            self.bytes_received += size
            self.last_receive_time = time.monotonic()
            self._condition.notify_all()
        return True

    def _send_frames(self, write: Callable[[bytes], object], generation: int, offset: int) -> None:
        def should_wake() -> bool:
            end = self.bytes_acknowledged + len(self._unacknowledged_data)
            return offset < end or generation != self._connection_generation

        with suppress(OSError):  # `run_transport` detects a broken connection
            while True:
                with self._condition:
                    self._condition.wait_for(should_wake, self._heartbeat_interval)
                    if generation != self._connection_generation:
                        return
                    start = offset - self.bytes_acknowledged
                    data = bytes(self._unacknowledged_data[start : start + _MAX_FRAME_BYTES])
                    header = _FRAME_HEADER.pack(self.bytes_received, len(data))
                write(header + data)
                offset += len(data)


def compute_heartbeat_interval(lease: float) -> float:
    """Return the seconds between heartbeats. Load balancers close a stream idle for a minute."""
    return min(5, lease / 8)


def start_daemon_thread(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def serve_rpc_request(rpc: RpcConnection, handlers: Handlers) -> None:
    """Serve one request. Its handler takes `rpc` and the arguments, and returns the response."""
    with rpc, suppress(OSError):
        method, arguments = rpc.receive_message()
        try:
            rpc.send_message(handlers[method](rpc, **arguments))
        except Exception as error:
            rpc.send_error(str(error) or repr(error))


class ControlServer:
    """A server for one session at a time, which the coordinator resumes on each reconnection."""

    def __init__(self, lease: float, handlers: Handlers) -> None:
        self._lease = lease
        self._handlers = handlers
        self._lock = threading.Lock()
        self._session_id = b""
        self._stream = ResumableStream(compute_heartbeat_interval(lease))
        self.multiplexer = StreamMultiplexer(self._stream.read, self._stream.write)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(CONTROL_SOCKET_PATH)
        listener.listen()
        start_daemon_thread(self._accept_connections, listener)

    @property
    def seconds_since_heartbeat(self) -> float:
        return time.monotonic() - self._stream.last_receive_time

    def _accept_connections(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            start_daemon_thread(self._serve_connection, connection)

    def _serve_connection(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as reader, suppress(StreamDesyncError, OSError):
            session_id = reader.read(SESSION_ID_BYTES)
            if len(session_id) == SESSION_ID_BYTES:
                self._get_session_stream(session_id).run_transport(reader.read, connection.sendall)

    def _get_session_stream(self, session_id: bytes) -> ResumableStream:
        with self._lock:
            if session_id != self._session_id:
                self._stream.close()
                self._session_id = session_id
                self._stream = ResumableStream(compute_heartbeat_interval(self._lease))
                self.multiplexer = StreamMultiplexer(
                    self._stream.read, self._stream.write, _FIRST_POD_CONNECTION_ID
                )
                start_daemon_thread(self.multiplexer.run, self._dispatch_request)
            return self._stream

    def _dispatch_request(self, connection: socket.socket) -> None:
        start_daemon_thread(serve_rpc_request, RpcConnection(connection), self._handlers)
