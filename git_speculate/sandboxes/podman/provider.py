"""The provider that runs each sandbox in a Podman container."""

import copy
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from git_speculate.config.options import SandboxOptions
from git_speculate.sandboxes.podman.client import PodmanService
from git_speculate.sandboxes.podman.container import PodmanSandbox
from git_speculate.sandboxes.podman.container_spec import (
    LIMIT_CONTROLLERS,
    build_container_mounts,
    build_sandbox_container_spec,
    detect_cgroup_controllers,
    get_cgroup_limit_hint,
    verify_cgroup_limits,
)
from git_speculate.sandboxes.podman.installation import ensure_runtime_directory
from git_speculate.sandboxes.podman.namespace_sockets import NamespaceSocketFactory
from git_speculate.sandboxes.protocol import SANDBOX_WORKSPACE, Platform, SandboxSpec
from git_speculate.sandboxes.supervisor import Supervisor
from git_speculate.toolchains.directory_cache import (
    EmptyDirectory,
    FileTreeEntry,
    Symlink,
    build_cached_file_tree,
)
from git_speculate.toolchains.host_environment import get_default_shell, get_host_user_name
from git_speculate.toolchains.toolchain import Toolchain
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.mounts import SANDBOX_HOME, Mount, is_overlay_supported
lazy from git_speculate.sandboxes.podman import images, rename_watcher, sidecar

logger = get_logger(__name__)

# Keyed by a substring of Podman's error message. Its API has no error codes.
_START_ERROR_HINTS = frozendict(
    {
        "/dev/net/tun": "an open network needs access to /dev/net/tun; use --network filtered",
        "slirp4netns": "an open network needs slirp4netns or passt; use --network filtered",
        "netavark": "an open network needs iptables or nftables; use --network filtered",
        "hybrid mode": 'crun refuses hybrid cgroups; set runtime = "runc" in containers.conf',
        "/bin/sh": "its image needs /bin/sh",
        "seccomp": "it needs runc 1.1 or crun 1.0, or later, with seccomp",
        "overlay": "try --workspace plain, or --image NAME",
        "no space left": "free some disk space",
    }
)


class PodmanProvider:
    """A provider of containers, created from an image or from the host's programs."""

    name = "podman"

    def __init__(self, options: SandboxOptions | None = None) -> None:
        self.options = options or SandboxOptions()
        self._socket_factory = NamespaceSocketFactory()
        self._relay_rootfs_lock = threading.Lock()
        # `prepare` sets the rest.
        self._rootfs_spec: dict[str, Any] = {}
        self._toolchain: Toolchain | None = None
        self._controllers: frozenset[str] = frozenset()
        self._has_overlays = False
        self._seccomp_profile: dict[str, Any] | None = None
        self._relay_rootfs_spec: dict[str, Any] | None = None

    def configure(self, options: SandboxOptions) -> None:
        self.options = options

    def prepare(self, checkout: Path, progress: Callable[[str], None]) -> Platform:
        service = self._service  # first, so that a missing Podman is the error that is reported
        self._controllers = detect_cgroup_controllers()
        self._has_overlays = is_overlay_supported(checkout)
        self._seccomp_profile = self._toolchain = self._relay_rootfs_spec = None
        if self._has_overlays:
            self._seccomp_profile = rename_watcher.build_rename_seccomp_profile()
        name, containerfile = self.options.image, self.options.containerfile
        if name == "host" or not (name or containerfile):
            platform = self._prepare_toolchain(checkout)
        else:
            if name:
                image_id = images.pull_image(service, name, progress)
            else:
                image_id = images.build_image(service, checkout / str(containerfile), progress)
            self._rootfs_spec = _build_image_rootfs_spec(image_id)
            platform = Platform(lambda: image_id, SANDBOX_WORKSPACE)
        limits = {limit for limit, name in LIMIT_CONTROLLERS.items() if name in self._controllers}
        # Copies are slower than overlays, but their directories can be renamed without a watcher.
        layers = self._seccomp_profile is not None
        logger.debug("%s, overlays: %s, limits: %s", self._rootfs_spec, layers, limits)
        return copy.replace(
            platform,
            layers=layers,
            enforces=frozenset({"network=none", "network=filtered", *limits}),
            advice={limit: get_cgroup_limit_hint(limit) for limit in LIMIT_CONTROLLERS},
        )

    def open(self, spec: SandboxSpec) -> PodmanSandbox:
        mounts, service, sockets = spec.mounts, self._service, self._socket_factory
        if self._toolchain:
            self._toolchain.populate_home(mounts)
            mounts = _merge_mounts(self._toolchain.mounts, mounts)
        container = self._rootfs_spec | build_sandbox_container_spec(spec, self._controllers)
        container |= build_container_mounts(mounts, with_overlays=self._has_overlays)
        has_overlay = container["overlay_volumes"] or any(mount.lower for mount in spec.mounts)
        watcher = None
        with ExitStack() as resources:
            try:
                if spec.policy.network == "filtered" and sys.platform == "linux":
                    resources.enter_context(sockets)  # so that its process is ready for `listen`
                if has_overlay and self._seccomp_profile:
                    path_stem = _get_runtime_path_stem(spec.name)
                    watcher = rename_watcher.RenameWatcher(self._seccomp_profile, path_stem)
                    resources.callback(watcher.close)
                    container["seccomp_profile_path"] = str(watcher.profile_path)
                connection = service.launch_container(container, spec.check_cancelled)
                watchdog = service.create_stream_watchdog(spec)
                supervisor = Supervisor(connection, watchdog, service.timeout_hint)
                resources.callback(supervisor.close)  # after which the container removes itself
                supervisor.start(service.create_ping_check(f"start {spec.name}"))
            except (SpeculateError, OSError) as error:
                raise _build_start_error(str(error)) from None
            verify_cgroup_limits(supervisor.try_run_command, spec.policy)
            get_rootfs = partial(self._select_relay_rootfs, spec, supervisor)
            cleanup = resources.pop_all()
        return PodmanSandbox(service, spec, supervisor, watcher, sockets, get_rootfs, cleanup)

    def remove(self, name: str) -> None:
        self._service.remove_container(name)
        if sys.platform == "linux":
            rename_watcher.remove_rename_watcher_files(_get_runtime_path_stem(name))

    @cached_property
    def _service(self) -> PodmanService:
        return PodmanService()

    def _prepare_toolchain(self, checkout: Path) -> Platform:
        if sys.platform != "linux":
            hint = "run `git speculate init` to write a Containerfile, or pass --image NAME"
            message = f"this system's programs cannot run in a Linux container; {hint}"
            raise SpeculateError("sandbox", message)
        toolchain = self._toolchain = Toolchain(checkout, self.options.lend)
        rootfs = _build_minimal_rootfs(checkout, toolchain)
        self._rootfs_spec = {"rootfs": str(rootfs), "rootfs_overlay": True}
        return Platform(
            toolchain.compute_fingerprint,
            workdir=str(checkout),
            host_tools=True,
            env=toolchain.env,
            mounts=toolchain.mounts,
            warnings=toolchain.warnings,
        )

    def _select_relay_rootfs(self, spec: SandboxSpec, supervisor: Supervisor) -> dict[str, Any]:
        """Return the sandbox's root file system if it has Python, which avoids a pull."""
        with self._relay_rootfs_lock:
            if self._relay_rootfs_spec:
                return self._relay_rootfs_spec
            if supervisor.try_run_command(sidecar.PYTHON_PROBE_COMMAND):
                mounts = self._toolchain.mounts if self._toolchain else []
                rootfs = self._rootfs_spec | build_container_mounts(mounts, with_overlays=False)
            else:
                name = sidecar.FALLBACK_PYTHON_IMAGE
                image = images.pull_image(self._service, name, lambda _: None, spec.check_cancelled)
                rootfs = _build_image_rootfs_spec(image)
            self._relay_rootfs_spec = rootfs
            return rootfs


def _build_start_error(cause: str) -> SpeculateError:
    hints = (hint for keyword, hint in _START_ERROR_HINTS.items() if keyword in cause.lower())
    hint = next(hints, "run `git speculate doctor`")
    return SpeculateError("sandbox", f"cannot start a sandbox; {hint}\n{cause}")


def _merge_mounts(defaults: list[Mount], overrides: list[Mount]) -> list[Mount]:
    """Return both lists, without the `defaults` at or below a target of `overrides`."""
    prefixes = tuple(f"{mount.target.rstrip('/')}/" for mount in overrides)
    return [mount for mount in defaults if not f"{mount.target}/".startswith(prefixes)] + overrides


def _build_image_rootfs_spec(image: str) -> dict[str, Any]:
    return {"image": image, "image_volume_mode": "ignore"}


def _get_runtime_path_stem(sandbox_name: str) -> Path:
    """Return a short path for a sandbox's files, since a socket path has at most 108 bytes."""
    return ensure_runtime_directory() / hashlib.sha256(sandbox_name.encode()).hexdigest()[:12]


def _build_minimal_rootfs(checkout: Path, toolchain: Toolchain) -> Path:
    """Return the nearly empty root file system on which the host's programs are mounted."""
    user = get_host_user_name()
    accounts = {
        "nobody": "65534:65534::/:/bin/false",
        "root": "0:0::/:/bin/sh",
        user: f"{os.getuid()}:{os.getgid()}::{SANDBOX_HOME}:{get_default_shell()}",
    }
    groups = {"nogroup": 65534, "root": 0, user: os.getgid()}
    files = {
        "etc/passwd": "".join(f"{name}:x:{account}\n" for name, account in accounts.items()),
        "etc/group": "".join(f"{name}:x:{gid}:\n" for name, gid in groups.items()),
        "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "etc/machine-id": f"{1:032x}\n",  # browsers and D-Bus do not start without one
    }
    tree: dict[str, FileTreeEntry] = {
        "tmp": EmptyDirectory(0o1777),
        "var/tmp": EmptyDirectory(0o1777),
        "var/run": Symlink("../run"),
        "run": EmptyDirectory(),
    }
    if not checkout.is_relative_to(SANDBOX_WORKSPACE):
        tree[SANDBOX_WORKSPACE.lstrip("/")] = Symlink(str(checkout))
    # The user also owns the workspace's parent directories, since tools write beside a project.
    tree[str(checkout).lstrip("/")] = EmptyDirectory()
    tree |= toolchain.rootfs_entries | {path: os.fsencode(text) for path, text in files.items()}
    return build_cached_file_tree(tree)
