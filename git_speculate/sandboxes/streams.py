"""Byte streams to and from a sandbox: output frames, standard streams and loopback ports."""

import os
import select
import socket
import struct
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from git_speculate.sandboxes.protocol import ConnectionCallback
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

STDOUT_STREAM_ID = 1
STDERR_STREAM_ID = 2
_FRAME_HEADER = struct.Struct(">BxxxI")
_CHUNK_BYTES = 1 << 16


class FrameReader:
    """A parser of the frames in which Podman multiplexes standard output and error."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()

    def read_frames(self) -> list[tuple[int, bytes]]:
        """Receive once. Return each complete frame's stream ID and data, or raise EOFError."""
        if not (data := self._connection.recv(1 << 18)):
            raise EOFError
        self._buffer += data
        frames = []
        while len(self._buffer) >= _FRAME_HEADER.size:
            stream_id, size = _FRAME_HEADER.unpack_from(self._buffer)
            if len(self._buffer) < _FRAME_HEADER.size + size:
                break
            del self._buffer[: _FRAME_HEADER.size]
            frames.append((stream_id, bytes(self._buffer[:size])))
            del self._buffer[:size]
        return frames


def is_terminal_attached() -> bool:
    """Return whether no standard stream is redirected. A terminal merges stdout and stderr."""
    return os.isatty(0) and os.isatty(1) and os.isatty(2)


def relay_standard_streams(connection: socket.socket) -> None:
    """Relay this process's standard streams over `connection` until its framed output ends."""
    frames = FrameReader(connection)
    forwarder = _StdinForwarder(connection)
    with suppress(EOFError, ConnectionResetError):
        while True:
            if forwarder.forward_until_output(None):
                for stream_id, data in frames.read_frames():
                    _write_all(1 if stream_id == STDOUT_STREAM_ID else 2, data)


def relay_terminal(connection: socket.socket, resize: Callable[[os.terminal_size], None]) -> None:
    """Relay this process's terminal, in raw mode, over `connection` until its output ends."""
    forwarder = _StdinForwarder(connection)
    size = os.get_terminal_size(1)
    resize(size)
    with _use_raw_mode(), suppress(ConnectionResetError):
        while True:
            if forwarder.forward_until_output(POLL_INTERVAL_SECONDS):
                if not (data := connection.recv(_CHUNK_BYTES)):
                    return
                _write_all(1, data)
            # Polling works on any thread, unlike a SIGWINCH handler.
            if size != os.get_terminal_size(1):
                size = os.get_terminal_size(1)
                resize(size)


class _StdinForwarder:
    """A forwarder of standard input that applies backpressure and never blocks the output."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._pending_input = b""
        self._is_at_eof = False

    def forward_until_output(self, timeout: float | None) -> bool:
        """Handle one I/O event within `timeout`. Return whether the connection is readable."""
        descriptor = self._connection.fileno()
        read_fds = [descriptor] if self._pending_input or self._is_at_eof else [descriptor, 0]
        write_fds = [descriptor] if self._pending_input else []
        readable, writable, _ = select.select(read_fds, write_fds, [], timeout)
        try:
            if writable:
                sent_bytes = self._connection.send(self._pending_input)
                self._pending_input = self._pending_input[sent_bytes:]
            elif 0 in readable:
                self._pending_input = os.read(0, _CHUNK_BYTES)
                if not self._pending_input:
                    self._close_input()
        except OSError:  # the command has exited, or standard input is closed
            self._close_input()
        return descriptor in readable

    def _close_input(self) -> None:
        self._pending_input = b""
        self._is_at_eof = True
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)


@contextmanager
def _use_raw_mode() -> Iterator[None]:
    settings = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)  # which keeps what the user has typed ahead
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _write_all(descriptor: int, data: bytes) -> None:
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(data)


class LoopbackListener:
    """A thread that binds `server` to `port`, and passes its connections to `on_connection`."""

    def __init__(self, server: socket.socket, port: int, on_connection: ConnectionCallback) -> None:
        try:
            server.bind(("127.0.0.1", port))
        except OSError as error:
            server.close()
            message = f"cannot listen on the sandbox's port {port}: {error.strerror}"
            raise SpeculateError("sandbox", message) from None
        server.listen(socket.SOMAXCONN)
        server.setblocking(False)
        self.port: int = server.getsockname()[1]
        self._server = server
        self._on_connection = on_connection
        self._shutdown_sender, self._shutdown_receiver = socket.socketpair()
        self._thread = threading.Thread(target=self._serve_clients, name="listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._shutdown_sender.close()
        self._thread.join()

    def _serve_clients(self) -> None:
        poller = select.poll()
        poller.register(self._server, select.POLLIN)
        poller.register(self._shutdown_receiver, select.POLLIN)
        with self._server, self._shutdown_receiver:
            while self._shutdown_receiver.fileno() not in dict(poller.poll()):
                try:
                    connection, _ = self._server.accept()
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                except OSError:  # the client has disconnected, or no descriptor is available
                    time.sleep(POLL_INTERVAL_SECONDS)
                    continue
                connection.setblocking(True)
                dispatch_connection(self._on_connection, connection)


def dispatch_connection(on_connection: ConnectionCallback, connection: socket.socket) -> None:
    """Call `on_connection`. If it raises, close `connection`, so that only one client fails."""
    try:
        on_connection(connection)
    except Exception:
        logger.warning("cannot handle a connection from a sandbox", exc_info=True)
        connection.close()
