"""A sandbox provider that implements only the documented contract, by copying its mounts."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from git_speculate import PodmanProvider
from support import run_command


def copy_tree(source, target):
    """Replace `target` with a copy of `source`. Every file gets a new inode and mtime."""
    if target.is_dir():
        run_command("find", target, "-mindepth", "1", "-delete")
    if source.is_dir():
        target.mkdir(exist_ok=True)
        source = f"{source}/."
    run_command("cp", "-RP", "--preserve=mode", source, target)


class CopyingSandbox:
    """Runs commands on copies of the mounts, so host writes after `open` are invisible to them."""

    def __init__(self, podman, spec):
        self.directory = Path(tempfile.mkdtemp(prefix="copying-"))
        self.mounts = [
            (mount, self.directory / str(index)) for index, mount in enumerate(spec.mounts)
        ]
        for mount, copy_path in self.mounts:
            copy_tree(mount.source, copy_path)
        copied_mounts = [replace(mount, source=copy_path) for mount, copy_path in self.mounts]
        self.sandbox = podman.open(replace(spec, mounts=copied_mounts))

    def run(self, command, **arguments):
        status = self.sandbox.run(command, **arguments)
        for mount, copy_path in self.mounts:
            if mount.writable:
                copy_tree(copy_path, mount.source)
        return status

    def close(self):
        self.sandbox.close()
        shutil.rmtree(self.directory)


class CopyingProvider:
    name = "copying"

    def __init__(self):
        self.podman = PodmanProvider()

    def prepare(self, checkout, progress):
        return replace(self.podman.prepare(checkout, progress), layers=False, host_tools=False)

    def open(self, spec):
        return CopyingSandbox(self.podman, spec)
