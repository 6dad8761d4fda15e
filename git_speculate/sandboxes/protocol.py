"""The protocols that sandbox providers implement."""

import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, TypedDict, runtime_checkable

from git_speculate.config.options import SandboxOptions
from git_speculate.util.mounts import Mount
from git_speculate.util.text import Stream

type OutputCallback = Callable[[Stream, bytes], None]
type ConnectionCallback = Callable[[socket.socket], None]
SANDBOX_WORKSPACE = "/workspace"


@dataclass(frozen=True)
class Policy:
    """The network access and resource limits of one sandbox.

    network:  "open" or "host"; or "none" or "filtered", which have only a loopback interface
    cpus:     the CPU quota, in processors
    memory:   in bytes
    """

    network: str = "open"
    cpus: float | None = None
    memory: int | None = None


@dataclass(frozen=True)
class SandboxSpec:
    """The parameters of one sandbox. `name` is unique on the machine."""

    name: str
    workdir: str
    mounts: list[Mount]
    policy: Policy = Policy()
    # A provider polls this while it is blocked. It raises once the sandbox's task is cancelled.
    check_cancelled: Callable[[], None] = field(default=lambda: None, compare=False)
    # Its commands can bypass the gateway, so they should pause while their usage is not metered.
    pauses_on_stall: bool = False


@dataclass(frozen=True)
class Platform:
    """The properties of a provider's sandboxes.

    identity:    returns a fingerprint of their programs; a change invalidates a cached `setup`
    workdir:     the mount point of the workspace; None if commands use the host's paths
    host_tools:  they run the host's programs, so its dependency directories can be lent
    layers:      they support mounts with `lower` on the checkout's file system
    env:         the environment variables that their programs need
    enforces:    any of "network=none", "network=filtered", "cpus" and "memory"; a race that
                 requests another of these is refused
    advice:      the cause and the fix of that refusal, by the same names
    mounts:      the mounts that the provider adds to each sandbox
    warnings:    messages to print before a race
    remote:      they share no file system with the host
    """

    identity: Callable[[], str]
    workdir: str | None
    host_tools: bool = False
    layers: bool = False
    env: Mapping[str, str] = frozendict()
    enforces: frozenset[str] = frozenset()
    advice: Mapping[str, str] = frozendict()
    mounts: Sequence[Mount] = ()
    warnings: Sequence[str] = ()
    remote: bool = False


class RunArguments(TypedDict):
    """The keyword arguments of `Sandbox.run`, for a method that forwards them."""

    stdin: str
    env: Mapping[str, str]
    on_output: OutputCallback
    stop: Callable[[], bool]


class Sandbox(Protocol):
    """An execution environment that runs one command at a time."""

    def run(
        self,
        command: str,
        *,
        stdin: str,
        env: Mapping[str, str],
        on_output: OutputCallback,
        stop: Callable[[], bool],
    ) -> int | None:
        """Run `command` under `sh -c`; return its exit status, or None once `stop()` is true.

        On return, none of its processes is running, and the sources of the writable mounts contain
        its writes: a provider that shares no file system with the host copies them back here.
        """

    def close(self) -> None:
        """Remove the sandbox, and wait for that. It must also exit when this process dies."""


@runtime_checkable
class ListeningSandbox(Protocol):
    """A sandbox whose commands can connect to this process, under any network policy."""

    def listen(self, on_connection: ConnectionCallback, port: int = 0) -> int:
        """Listen on the sandbox's own 127.0.0.1 until it closes, and return the port.

        If `port` is 0, bind any free port. Raise SpeculateError if `port` cannot be bound.
        `on_connection` is called on another thread, and must not block. It receives a blocking
        stream socket, not always a TCP one, which it must close.
        """


@runtime_checkable
class ServingSandbox(Protocol):
    """A sandbox that can run background services beside its commands."""

    def start_service(
        self, command: str, *, env: Mapping[str, str], stop: Callable[[], bool]
    ) -> None:
        """Keep `command` running beside later commands, and restart it whenever it exits.

        Return once it is ready or `stop()` is true, and raise SpeculateError if it fails
        repeatedly. A second call for the same command only waits until it is ready.
        """

    def stop_services(self) -> bytes:
        """Kill the services, and return their output, or its tail if it is long.

        On return no process is running, so the host can safely read the sandbox's files.
        """


@runtime_checkable
class AttachableSandbox(Protocol):
    """A sandbox that can run an interactive command."""

    def attach(self, command: str, *, env: Mapping[str, str]) -> int:
        """Run `command` under `sh -c` on this process's standard streams; return its exit status.

        If they are a terminal, the command gets a terminal, and only the command receives Ctrl-C.
        """


class Provider(Protocol):
    """A factory of sandboxes. After `prepare`, several threads may call `open` concurrently."""

    name: str

    def prepare(self, checkout: Path, progress: Callable[[str], None]) -> Platform:
        """Prepare to open sandboxes for `checkout`, or raise SpeculateError with the fix."""

    def open(self, spec: SandboxSpec) -> Sandbox:
        """Return a sandbox that accepts commands, or raise SpeculateError with the fix."""


@runtime_checkable
class ConfigurableProvider(Protocol):
    """A provider that takes settings from the race."""

    def configure(self, options: SandboxOptions) -> None:
        """Apply the race's merged sandbox `options`. This is called before `prepare`."""


@runtime_checkable
class RecoverableProvider(Protocol):
    """A provider that can remove the sandboxes of a crashed coordinator."""

    def remove(self, name: str) -> None:
        """Remove the sandbox `name`, whichever process opened it, and wait for that."""


@runtime_checkable
class ExpiringProvider(RecoverableProvider, Protocol):
    """A provider whose orphaned sandboxes hold work until they expire, and `remove` collects it."""

    sandboxes_expire: Literal[True]
