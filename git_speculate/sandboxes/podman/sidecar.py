"""A listener on a sandbox's loopback interface, for hosts that cannot enter its namespace."""

import socket
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from git_speculate.sandboxes import relay
from git_speculate.sandboxes.podman.client import BackgroundCall, PodmanService
from git_speculate.sandboxes.podman.container_spec import build_base_container_spec
from git_speculate.sandboxes.protocol import ConnectionCallback, SandboxSpec
from git_speculate.sandboxes.streams import STDOUT_STREAM_ID, FrameReader, dispatch_connection
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import truncate_line

# For a sandbox whose own image has no Python. Podman requires the registry in an image's name.
FALLBACK_PYTHON_IMAGE = "docker.io/library/python:3-alpine"
PYTHON_PROBE_COMMAND = "python3 -IS -c 'import socket; socket.create_server'"


class RelaySidecar:
    """A second container, which shares only the sandbox's network namespace and runs relay.py.

    `rootfs_spec` is the part of its specification that gives it a file system with `python3`.
    """

    def __init__(
        self,
        service: PodmanService,
        name: str,
        sandbox_spec: SandboxSpec,
        rootfs_spec: dict[str, Any],
        port: int,
        on_connection: ConnectionCallback,
    ) -> None:
        self._service = service
        self._name = name
        # The script waits for a line, since output from before the attach would be lost.
        script = f'read -r _ && exec python3 -IS -c "$0" {port}'
        container = build_base_container_spec(name) | rootfs_spec
        container["entrypoint"] = ["/bin/sh", "-c", script, Path(relay.__file__).read_text()]
        container["netns"] = {"nsmode": "container", "value": sandbox_spec.name}
        if sandbox_spec.policy.network == "host":
            container["netns"] = {"nsmode": "host"}
        # Rootless, only root of Podman's default user namespace can join that network.
        container["user"] = "0:0"
        self._connection = service.launch_container(container, sandbox_spec.check_cancelled)
        self._frame_reader = FrameReader(self._connection)
        self._stdout_buffer = bytearray()
        self._stderr_tail = b""
        try:
            self.port = service.wait_for_result(
                f"attach to {name}", BackgroundCall(self._read_port), sandbox_spec.check_cancelled
            )
        except BaseException:
            with self._connection, suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            raise
        self._connection.settimeout(None)  # `close` interrupts the reader
        multiplexer = relay.StreamMultiplexer(self._read_stdout, self._connection.sendall)
        serve = partial(multiplexer.run, partial(dispatch_connection, on_connection))
        self._thread = threading.Thread(target=serve, name="relay", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._connection.close()
        self._service.remove_container(self._name)

    def _read_port(self) -> int:
        digits = b""
        try:
            self._connection.sendall(b"\n")
            while (byte := self._read_stdout(1)).isdigit():
                digits += byte
            return int(digits)
        except (OSError, ValueError) as error:
            cause = truncate_line(self._stderr_tail.decode(errors="replace")) or error
            raise SpeculateError("sandbox", f"the network relay did not start: {cause}") from None

    def _read_stdout(self, size: int) -> bytes:
        with suppress(EOFError):
            while len(self._stdout_buffer) < size:
                for stream_id, data in self._frame_reader.read_frames():
                    if stream_id == STDOUT_STREAM_ID:
                        self._stdout_buffer += data
                    else:
                        self._stderr_tail = (self._stderr_tail + data)[-200:]
        return self._stdout_buffer.take_bytes(min(size, len(self._stdout_buffer)))
