"""The RPC protocol: its paths and ports, and the encoding of messages and files."""

from __future__ import annotations

import hashlib
import json
import socket
import struct
import zlib
from contextlib import suppress
from typing import IO, Any

KEEPER_PRIVATE_DIRECTORY = "/run/keeper"  # not mounted in the sandbox's container
RUNTIME_ARCHIVE_PATH = f"{KEEPER_PRIVATE_DIRECTORY}/program.zip"
CONTROL_SOCKET_PATH = f"{KEEPER_PRIVATE_DIRECTORY}/socket"

POD_VOLUME_ROOT = "/volume"  # has a directory for each of the sandbox's mounts
KEEPER_PIPES_DIRECTORY = f"{POD_VOLUME_ROOT}/pipes"

HUB_PORT = 7420
POLICY_PROBE_PORT = 7421  # the hub listens here too, so only an enforced policy blocks it

_LENGTH_PREFIX = struct.Struct(">I")
_FILE_TRAILER = struct.Struct(">Q32s")  # the file's length and SHA-256
_CHUNK_BYTES = 1 << 18
_MAX_MESSAGE_BYTES = 1 << 27


class RpcError(OSError):
    """The peer has failed or disconnected, or has sent corrupt data."""


class RpcConnection:
    """The connection of one request. Output is buffered until the next read, or the close."""

    def __init__(self, connection: socket.socket, *, compress: bool = True) -> None:
        self.connection = connection
        self._reader = connection.makefile("rb")
        self._writer = connection.makefile("wb", _CHUNK_BYTES)
        self._compression_level = 1 if compress else 0

    def __enter__(self) -> RpcConnection:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._writer.close()
        self._reader.close()
        self.connection.close()

    def flush(self) -> None:
        self._writer.flush()

    def send_message(self, value: object) -> None:
        self._send_chunk(json.dumps({"value": value}).encode())

    def send_error(self, error_message: str) -> None:
        self._send_chunk(json.dumps({"error": error_message}).encode())

    def receive_message(self) -> Any:
        try:
            message = json.loads(self._receive_chunk(_MAX_MESSAGE_BYTES))
            if "error" in message:
                raise RpcError(message["error"])
            return message["value"]
        except (ValueError, KeyError, TypeError):
            raise RpcError("a message is corrupt") from None

    def send_file(self, file: IO[bytes], max_bytes: int = 1 << 62) -> None:
        digest = hashlib.sha256()
        length = 0
        while chunk := file.read(min(_CHUNK_BYTES, max_bytes - length)):
            digest.update(chunk)
            length += len(chunk)
            self._send_chunk(chunk)
        self._send_chunk(b"")
        self._writer.write(_FILE_TRAILER.pack(length, digest.digest()))

    def receive_file(self, file: IO[bytes], max_bytes: int = 1 << 62) -> str:
        """Write a file to `file` and return its SHA-256. The trailer detects a truncated stream."""
        digest = hashlib.sha256()
        length = 0
        while chunk := self._receive_chunk(min(_CHUNK_BYTES, max_bytes - length)):
            digest.update(chunk)
            length += len(chunk)
            file.write(chunk)
        if self._read_exactly(_FILE_TRAILER.size) != _FILE_TRAILER.pack(length, digest.digest()):
            raise RpcError("a file arrived with the wrong length or hash")
        return digest.hexdigest()

    def _send_chunk(self, data: bytes) -> None:
        compressed = zlib.compress(data, self._compression_level)
        self._writer.write(_LENGTH_PREFIX.pack(len(compressed)) + compressed)

    def _receive_chunk(self, max_bytes: int) -> bytes:
        (size,) = _LENGTH_PREFIX.unpack(self._read_exactly(_LENGTH_PREFIX.size))
        if size > _MAX_MESSAGE_BYTES:
            raise RpcError(f"a message has {size} bytes, over the limit of {_MAX_MESSAGE_BYTES}")
        decompressor = zlib.decompressobj()
        try:
            data = decompressor.decompress(self._read_exactly(size), max_bytes + 1)
        except zlib.error:
            raise RpcError("a message is corrupt") from None
        if len(data) > max_bytes or not decompressor.eof:
            raise RpcError(f"a message is truncated, or is over the limit of {max_bytes} bytes")
        return data

    def _read_exactly(self, size: int) -> bytes:
        self.flush()
        data = self._reader.read(size)
        if len(data) < size:
            raise RpcError("the connection closed before the end of a message")
        return data
