"""TCP sockets in a container's network namespace, on which this process can listen."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

_HELPER_SCRIPT_PATH = Path(__file__).with_name("socket_helper.py")
_RESPONSE_TIMEOUT_SECONDS = 30


class NamespaceSocketFactory:
    """A reference-counted helper process. A socket stays in the namespace where it was created.

    Only a single-threaded process can enter a rootless container's namespace. Starting the helper
    costs far more than a request, so all open sandboxes share it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._helper: _HelperProcess | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._helper = self._helper or _HelperProcess()
            self._reference_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._helper and not self._reference_count:
                self._helper.close()
                self._helper = None

    def create_socket(self, pid: int) -> socket.socket:
        """Return a TCP socket in the network namespace of `pid`. Call this within `with`."""
        path = f"/proc/{pid}/ns/net"
        if os.path.samefile(path, "/proc/self/ns/net"):
            return socket.socket()
        with self._lock, open(path, "rb") as namespace:
            assert self._helper
            return self._helper.create_socket(namespace.fileno())


class _HelperProcess:
    """A running socket_helper.py."""

    def __init__(self) -> None:
        self._control_socket, child_socket = socket.socketpair()
        self._control_socket.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-IS", _HELPER_SCRIPT_PATH],
                stdin=child_socket.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # so that Ctrl-C does not reach it
            )

    def create_socket(self, namespace_fd: int) -> socket.socket:
        socket.send_fds(self._control_socket, [b"."], [namespace_fd])
        try:
            _, descriptors, _, _ = socket.recv_fds(self._control_socket, 1, 1)
        except TimeoutError:
            self.close()  # or another container would get the late response
            raise
        if not descriptors:
            raise PermissionError("cannot enter the container's network namespace")
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

    def close(self) -> None:
        self._control_socket.close()
        self._process.kill()
        self._process.wait()
