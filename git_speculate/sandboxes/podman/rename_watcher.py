"""A seccomp listener that lets a sandbox rename any directory of an overlay.

An overlay cannot rename a directory of its lower layer (EXDEV), and the kernel's `redirect_dir`
requires root. So a seccomp filter suspends each rename while this process copies up its source,
if necessary. The kernel then executes the original system call with the sandbox's credentials.
"""

import ctypes
import errno
import fcntl
import json
import os
import select
import socket
import struct
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from git_speculate.sandboxes.podman.copy_up import copy_up_directory
from git_speculate.sandboxes.podman.installation import find_seccomp_profile
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

_RECEIVE_TIMEOUT_SECONDS = 60
_LIBC = ctypes.CDLL(None, use_errno=True)
_OPENAT2_SYSCALL_NUMBER = 437  # on every architecture
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10
_OVERLAY_MAGIC = 0x794C7630
_SECCOMP_SYSCALL_NUMBERS = frozendict(x86_64=317, aarch64=277)
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_NEW_LISTENER = 8
_PR_SET_NO_NEW_PRIVS = 38
_BPF_ALLOW_ALL = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)  # BPF for "return ALLOW"
_X86_64, _I386, _AARCH64 = 0xC000003E, 0x40000003, 0xC00000B7
_RENAME_SYSCALLS = frozendict(
    {
        _X86_64: {82: "rename", 264: "renameat", 316: "renameat2"},
        _I386: {38: "rename", 302: "renameat", 353: "renameat2"},
        _AARCH64: {38: "renameat", 276: "renameat2"},
    }
)
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_PATH_MAX = 4096

# From linux/seccomp.h.
_NOTIFICATION = struct.Struct("=QI4xiI8x6Q")  # id, pid, syscall, architecture, arguments
_RESPONSE = struct.Struct("=Q12xI")  # id, flags
_IOCTL_RECEIVE = 0xC0502100
_IOCTL_SEND = 0xC0182101
_IOCTL_ID_VALID = 0x40082102
_IOCTL_SET_FLAGS = 0x40082104
_FLAG_CONTINUE = 1
_FLAG_SYNC_WAKE_UP = 1


def build_rename_seccomp_profile() -> dict[str, Any] | None:
    """Return Podman's seccomp profile with notifications for renames, or None if unsupported."""
    path = find_seccomp_profile()
    if not path or not _is_seccomp_notify_supported():
        return None
    profile: dict[str, Any] = json.loads(path.read_bytes())
    if profile.get("listenerPath"):
        return None
    watched = set(_RENAME_SYSCALLS[_X86_64].values())
    for rule in profile.get("syscalls", []):
        names = rule.get("names", [])
        if rule["action"] == "SCMP_ACT_ALLOW" and watched.issubset(names):
            rule["names"] = [name for name in names if name not in watched]
            profile["syscalls"].append({"names": sorted(watched), "action": "SCMP_ACT_NOTIFY"})
            return profile
    return None


class RenameWatcher:
    """A thread that handles the renames of a container that was created with `profile_path`.

    `path_stem` names that profile, and the socket on which the runtime sends each listener.
    """

    def __init__(self, profile: dict[str, Any], path_stem: Path) -> None:
        self._path_stem = path_stem
        self._copy_lock = threading.Lock()
        self._is_copy_cancelled = False
        self.profile_path = path_stem.with_suffix(".json")
        address = str(path_stem.with_suffix(".sock"))
        with ExitStack() as on_error:
            on_error.callback(remove_rename_watcher_files, path_stem)
            self.profile_path.write_text(json.dumps({**profile, "listenerPath": address}))
            self._server = on_error.enter_context(socket.socket(socket.AF_UNIX))
            self._server.bind(address)
            self._server.listen()
            on_error.pop_all()
        self._thread = threading.Thread(target=self._serve_listeners, name="renames", daemon=True)
        self._thread.start()

    def cancel_pending_copy(self) -> None:
        """Roll back a stopped command's copy-up, so that no file moves while the host reads."""
        self._is_copy_cancelled = True
        with self._copy_lock:
            self._is_copy_cancelled = False

    def close(self) -> None:
        self._is_copy_cancelled = True
        self._server.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._server.close()
        remove_rename_watcher_files(self._path_stem)

    def _serve_listeners(self) -> None:
        poller = select.poll()
        poller.register(self._server, select.POLLIN)
        with ExitStack() as listeners:
            while True:
                for descriptor, events in poller.poll():
                    if descriptor == self._server.fileno():
                        if events & select.POLLHUP:  # `close` was called
                            return
                        for listener_fd in self._receive_listeners():
                            listeners.callback(os.close, listener_fd)
                            poller.register(listener_fd, select.POLLIN)
                    elif events & select.POLLIN:
                        self._handle_notification(descriptor)
                    else:  # all of its processes have exited
                        poller.unregister(descriptor)

    def _receive_listeners(self) -> list[int]:
        """Accept a listener. The runtime sends one for process 1, and one for each exec session."""
        connection, _ = self._server.accept()
        descriptors: list[int] = []
        with connection, suppress(TimeoutError):
            connection.settimeout(_RECEIVE_TIMEOUT_SECONDS)
            _, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            with suppress(OSError):  # it shortens the round trip, and needs Linux 6.6
                fcntl.ioctl(descriptor, _IOCTL_SET_FLAGS, _FLAG_SYNC_WAKE_UP)
        return descriptors

    def _handle_notification(self, listener_fd: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(listener_fd, _IOCTL_RECEIVE, notification)
        except OSError:  # the caller was killed or interrupted
            return
        request_id, pid, number, architecture, *arguments = _NOTIFICATION.unpack(notification)
        syscall_name = _RENAME_SYSCALLS.get(architecture, {}).get(number)
        # After any failure here, the kernel still executes the rename and returns its result.
        with self._copy_lock, suppress(OSError, OverflowError, RecursionError), ExitStack() as fds:
            root_fd = os.open(f"/proc/{pid}/root", os.O_PATH)
            fds.callback(os.close, root_fd)
            # If the request is still valid, `pid` has not been reused.
            fcntl.ioctl(listener_fd, _IOCTL_ID_VALID, struct.pack("=Q", request_id))
            for directory_fd, address in _list_source_arguments(syscall_name, arguments):
                with suppress(NotADirectoryError):
                    self._copy_up_source(root_fd, _read_process_path(pid, directory_fd, address))
        with suppress(OSError):
            fcntl.ioctl(listener_fd, _IOCTL_SEND, _RESPONSE.pack(request_id, _FLAG_CONTINUE))

    def _copy_up_source(self, root_fd: int, path: bytes) -> None:
        parent_path, name = os.path.split(path.rstrip(b"/"))
        if name in (b"", b".", b".."):
            return
        parent_fd = _open_directory_in_root(root_fd, parent_path)
        try:
            if _is_on_overlay(parent_fd):
                copy_up_directory(parent_fd, name, lambda: self._is_copy_cancelled)
        finally:
            os.close(parent_fd)


def remove_rename_watcher_files(path_stem: Path) -> None:
    for suffix in (".json", ".sock"):
        path_stem.with_suffix(suffix).unlink(missing_ok=True)


def add_seccomp_listener() -> int:
    """Install a permanent allow-all filter on this thread. Return its listener's descriptor.

    A process can have only one listener, and inherits it. WSL and LXD may have installed one.
    """
    number = _SECCOMP_SYSCALL_NUMBERS.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, "unknown architecture")
    instruction = ctypes.create_string_buffer(_BPF_ALLOW_ALL)
    program = struct.pack("HP", 1, ctypes.addressof(instruction))
    _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    return _call_libc("syscall", number, _SECCOMP_SET_MODE_FILTER, _SECCOMP_NEW_LISTENER, program)


def _list_source_arguments(syscall_name: str | None, arguments: list[int]) -> list[tuple[int, int]]:
    """Return the directory descriptor and the address of each path that a system call moves."""
    if syscall_name == "rename":
        return [(_AT_FDCWD, arguments[0])]
    indexes = [0] if syscall_name else []
    if syscall_name == "renameat2" and arguments[4] & _RENAME_EXCHANGE:
        indexes.append(2)
    return [(ctypes.c_int(arguments[index]).value, arguments[index + 1]) for index in indexes]


def _read_process_path(pid: int, directory_fd: int, address: int) -> bytes:
    """Read the path at `address` in process `pid`. Return it as an absolute sandbox path."""
    memory_fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        path, _, _ = os.pread(memory_fd, _PATH_MAX, address).partition(b"\0")
    finally:
        os.close(memory_fd)
    if path.startswith(b"/"):
        return path
    link = "cwd" if directory_fd == _AT_FDCWD else f"fd/{directory_fd}"
    return os.path.join(os.readlink(os.fsencode(f"/proc/{pid}/{link}")), path)


def _is_seccomp_notify_supported() -> bool:
    ptrace_scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if ptrace_scope.exists() and ptrace_scope.read_text().startswith("3"):
        return False  # no process may read another's memory
    succeeded = threading.Event()

    def probe_kernel() -> None:
        try:
            os.close(_open_directory_in_root(_AT_FDCWD, b"."))
            os.close(add_seccomp_listener())
            succeeded.set()
        except OSError as error:
            logger.debug("cannot install a seccomp listener: %s", error)

    thread = threading.Thread(target=probe_kernel)  # since a filter cannot be removed
    thread.start()
    thread.join()
    return succeeded.is_set()


def _open_directory_in_root(root_fd: int, path: bytes) -> int:
    """Open `path` with `root_fd` as the root directory, so that no symbolic link escapes it."""
    flags = os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC
    open_how = struct.pack("QQQ", flags, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
    return _call_libc("syscall", _OPENAT2_SYSCALL_NUMBER, root_fd, path, open_how, len(open_how))


def _is_on_overlay(descriptor: int) -> bool:
    statfs = (ctypes.c_long * 32)()  # whose first field is the file system type
    _call_libc("fstatfs", descriptor, statfs)
    return bool(statfs[0] == _OVERLAY_MAGIC)


def _call_libc(function: str, *arguments: Any) -> int:
    """Call `function` of the C library, and raise OSError if it fails."""
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_LIBC, function)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
