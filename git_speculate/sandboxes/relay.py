"""A multiplexer of connections over one byte stream, for sandboxes that run on another kernel.

As a program, this runs in a container that shares the sandbox's network. It prints the port on
which it listens, and then relays each connection to the host over its standard streams.
So it uses only the standard library, and nothing newer than Python 3.8.
"""

from __future__ import annotations

import itertools
import os
import queue
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

# A frame's header has its type, its connection's ID and the size of its data.
_FRAME_HEADER = struct.Struct(">BII")
_OPEN_FRAME = 0
_DATA_FRAME = 1  # with no data, the end of one direction
_ACK_FRAME = 2  # one frame of data was delivered, so another may be sent
_RESET_FRAME = 3  # the receiver has closed this connection
_MAX_FRAME_BYTES = 1 << 16
# Flow control, so that an unread connection blocks no other and buffers little data.
_MAX_IN_FLIGHT_FRAME_COUNT = 16


class StreamMultiplexer:
    """One end of the stream. `read(size)` returns `size` bytes, or fewer at end of file.

    If both ends open connections, one must have a high `first_connection_id`.
    """

    def __init__(
        self,
        read: Callable[[int], bytes],
        write: Callable[[bytes], object],
        first_connection_id: int = 0,
    ) -> None:
        self._read = read
        self._write = write
        self._write_lock = threading.Lock()
        self._connection_ids = itertools.count(first_connection_id)
        self._connections: dict[int, _MultiplexedConnection] = {}

    def open_connection(self, local_socket: socket.socket, preface: bytes = b"") -> None:
        """Relay `local_socket` to the peer, which first reads `preface` from it."""
        connection = _MultiplexedConnection(self, next(self._connection_ids), local_socket)
        self._connections[connection.connection_id] = connection
        self.send_frame(_OPEN_FRAME, connection.connection_id)
        if preface:
            self.send_frame(_DATA_FRAME, connection.connection_id, preface)
        connection.thread.start()

    def run(self, on_connection: Callable[[socket.socket], None]) -> None:
        """Pass the peer's connections to `on_connection` until the stream and all threads end."""
        try:
            with suppress(OSError, EOFError):
                while True:
                    self._receive_frame(on_connection)
        finally:
            for connection in list(self._connections.values()):
                connection.reset()
                connection.thread.join()

    def send_frame(self, frame_type: int, connection_id: int, data: bytes = b"") -> None:
        with self._write_lock, suppress(OSError):  # `run` notices a broken stream
            self._write(_FRAME_HEADER.pack(frame_type, connection_id, len(data)) + data)

    def remove_connection(self, connection_id: int) -> None:
        del self._connections[connection_id]

    def _receive_frame(self, on_connection: Callable[[socket.socket], None]) -> None:
        header = self._read(_FRAME_HEADER.size)
        if len(header) < _FRAME_HEADER.size:
            raise EOFError
        frame_type, connection_id, size = _FRAME_HEADER.unpack(header)
        if size > _MAX_FRAME_BYTES:
            raise EOFError
        data = self._read(size)
        connection = self._connections.get(connection_id)
        if connection:
            connection.handle_frame(frame_type, data)
        elif frame_type == _OPEN_FRAME:
            self._accept_connection(connection_id, on_connection)

    def _accept_connection(
        self, connection_id: int, on_connection: Callable[[socket.socket], None]
    ) -> None:
        try:
            local_socket, accepted_socket = socket.socketpair()
        except OSError:  # out of descriptors, which need not close the other connections
            self.send_frame(_RESET_FRAME, connection_id)
            return
        connection = _MultiplexedConnection(self, connection_id, local_socket)
        self._connections[connection_id] = connection
        connection.thread.start()
        on_connection(accepted_socket)


class _MultiplexedConnection:
    """A local socket, with a thread for each direction between it and the multiplexer."""

    def __init__(
        self, multiplexer: StreamMultiplexer, connection_id: int, local_socket: socket.socket
    ) -> None:
        self.connection_id = connection_id
        self._multiplexer = multiplexer
        self._local_socket = local_socket
        self._send_window = threading.Semaphore(_MAX_IN_FLIGHT_FRAME_COUNT)
        self._receive_queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._is_reset = False
        self.thread = threading.Thread(target=self._relay_streams, name="relay", daemon=True)

    def handle_frame(self, frame_type: int, data: bytes) -> None:
        if frame_type == _DATA_FRAME:
            self._receive_queue.put(data)
        elif frame_type == _ACK_FRAME:
            self._send_window.release()
        else:
            self._shut_down_socket(socket.SHUT_RD)  # data from before the reset is still delivered

    def reset(self) -> None:
        """Unblock both threads."""
        self._shut_down_socket(socket.SHUT_RDWR)

    def _shut_down_socket(self, shutdown_mode: int) -> None:
        self._is_reset = True
        self._send_window.release()
        with suppress(OSError):
            self._local_socket.shutdown(shutdown_mode)
        self._receive_queue.put(b"")

    def _relay_streams(self) -> None:
        sender = threading.Thread(target=self._send_local_data, name="relay", daemon=True)
        sender.start()
        self._deliver_received_data()
        sender.join()
        self._local_socket.close()
        self._multiplexer.remove_connection(self.connection_id)

    def _send_local_data(self) -> None:
        with suppress(OSError):
            while self._send_window.acquire() and not self._is_reset:
                data = self._local_socket.recv(_MAX_FRAME_BYTES)
                if not data:
                    break
                self._multiplexer.send_frame(_DATA_FRAME, self.connection_id, data)
        self._multiplexer.send_frame(_DATA_FRAME, self.connection_id)

    def _deliver_received_data(self) -> None:
        try:
            while data := self._receive_queue.get():
                self._local_socket.sendall(data)
                self._multiplexer.send_frame(_ACK_FRAME, self.connection_id)
            self._local_socket.shutdown(socket.SHUT_WR)
        except OSError:
            self._multiplexer.send_frame(_RESET_FRAME, self.connection_id)


def _serve_on_standard_streams(port: int) -> None:
    def write(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    def run_and_exit() -> None:
        multiplexer.run(socket.socket.close)
        os._exit(0)

    server = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    write(b"%d\n" % server.getsockname()[1])
    multiplexer = StreamMultiplexer(sys.stdin.buffer.read, write)
    threading.Thread(target=run_and_exit).start()
    while True:
        connection, _ = server.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        multiplexer.open_connection(connection)


if __name__ == "__main__":
    _serve_on_standard_streams(int(sys.argv[1]))
