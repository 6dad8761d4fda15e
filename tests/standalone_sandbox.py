"""Helpers that open one sandbox through the provider protocol, without a race."""

import os
import uuid
from contextlib import closing, contextmanager
from typing import NamedTuple

import pytest

from git_speculate import HostProvider, Mount, PodmanProvider, SandboxSpec
from git_speculate.config.options import SandboxOptions
from git_speculate.sandboxes.protocol import Policy
from git_speculate.util.files import remove_path

ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin"}

in_both_providers = pytest.mark.parametrize("mode", ["plain", "none"])


class ShellResult(NamedTuple):
    status: int | None
    stdout: str
    stderr: str


@contextmanager
def open_sandbox(mode, directory, *, image=None, lower=None, mounts=(), network="none", **limits):
    """Yield a sandbox whose workspace is `directory`/work, an overlay on `lower` if set."""
    work_directory = directory / "work"
    work_directory.mkdir(exist_ok=True)
    provider = HostProvider() if mode == "none" else PodmanProvider(SandboxOptions(image=image))
    workdir = provider.prepare(work_directory, print).workdir or str(work_directory)
    workspace = Mount(work_directory, workdir, writable=True)
    if lower:
        (directory / "overlay").mkdir()
        workspace = Mount(
            work_directory, workdir, writable=True, lower=lower, work=directory / "overlay"
        )
    name = f"speculate-test-{uuid.uuid4().hex}"
    spec = SandboxSpec(name, workdir, [workspace, *mounts], Policy(network, **limits))
    try:
        with closing(provider.open(spec)) as sandbox:
            yield sandbox
    finally:
        for mount in spec.mounts:
            if mount.work:  # pytest lacks the permission to remove it when rootless
                remove_path(mount.work)


def run_shell(sandbox, command, *, stdin="", stop=lambda: False, status=0):
    output = {"stdout": bytearray(), "stderr": bytearray()}
    exit_status = sandbox.run(
        command,
        stdin=stdin,
        env=ENV,
        on_output=lambda stream, data: output[stream].extend(data),
        stop=stop,
    )
    result = ShellResult(exit_status, output["stdout"].decode(), output["stderr"].decode())
    assert result.status == status, result
    return result


def list_open_descriptors():
    """Return the link targets of this process's open file descriptors."""
    targets = []
    for name in os.listdir("/proc/self/fd"):
        try:
            targets.append(os.readlink(f"/proc/self/fd/{name}"))
        except FileNotFoundError:  # the descriptor that os.listdir() used
            continue
    return set(targets)
