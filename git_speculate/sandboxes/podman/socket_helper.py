"""A program that creates TCP sockets in other network namespaces.

Its standard input is a unix socket. Each request carries a namespace's descriptor, and the
response carries a new socket, or no descriptor on failure. It exits at the end of its input.
"""

import fcntl
import os
import socket
from contextlib import suppress

_NS_GET_USERNS = 0xB701
_NS_GET_PARENT = 0xB702


def main() -> None:
    control_socket = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control_socket, 1, 1)[1]:
        try:
            _enter_network_namespace(descriptors[0])
        except OSError:
            control_socket.sendall(b".")
        else:
            with socket.socket() as tcp_socket:
                socket.send_fds(control_socket, [b"."], [tcp_socket.fileno()])
        os.close(descriptors[0])


def _enter_network_namespace(namespace_fd: int) -> None:
    try:
        os.setns(namespace_fd, os.CLONE_NEWNET)
    except OSError:
        # First join rootless Podman's user namespace, the ancestor of its containers' namespaces.
        owners = []
        with suppress(PermissionError):  # after our own, whose ancestors the kernel hides
            owners.append(fcntl.ioctl(namespace_fd, _NS_GET_USERNS))
            while True:
                owners.append(fcntl.ioctl(owners[-1], _NS_GET_PARENT))
        if len(owners) < 2:
            raise
        os.setns(owners[-2], os.CLONE_NEWUSER)
        os.setns(namespace_fd, os.CLONE_NEWNET)


if __name__ == "__main__":
    main()
