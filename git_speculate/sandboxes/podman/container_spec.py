"""Container specifications for Podman's API: isolation, mounts and resource limits."""

import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from git_speculate.sandboxes.podman.installation import read_containers_conf_value
from git_speculate.sandboxes.protocol import Policy, SandboxSpec
from git_speculate.sandboxes.supervisor import SUPERVISOR_DIRECTORY, build_supervisor_entrypoint
from git_speculate.util.errors import SpeculateError
from git_speculate.util.mounts import Mount, can_be_overlay_layer

LIMIT_CONTROLLERS = frozendict(cpus="cpu", memory="memory")  # by the name of the option
_NETWORK_MODES = frozendict(host="host", none="none", filtered="none")
_MAX_PROCESS_COUNT = 4096
_CPU_PERIOD_MICROSECONDS = 100_000
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_CONTROLLERS = frozenset({"cpu", "memory", "pids"})
# Each reads the file of cgroup v2, or else that of v1.
_READ_LIMIT_SCRIPTS = frozendict(
    memory="read -r limit <memory.max || read -r limit <memory/memory.limit_in_bytes",
    cpus="read -r limit _ <cpu.max || read -r limit <cpu/cpu.cfs_quota_us",
)


def build_base_container_spec(name: str) -> dict[str, Any]:
    """Return the specification of an unprivileged container that is removed when it exits."""
    rlimits = get_container_rlimits().items()
    return {
        "name": name,
        "labels": {"git-speculate": name},
        "command": [],
        "stdin": True,
        "remove": True,
        "volatile": True,  # or removing it would first flush the whole disk
        "stop_signal": 9,
        "log_configuration": {"driver": "none"},
        "healthconfig": {"Test": ["NONE"]},
        "httpproxy": False,  # a proxy URL can contain a password
        "pidns": {"nsmode": "private"},
        "cap_drop": ["ALL"],
        "no_new_privileges": True,
        "selinux_opts": ["disable"],  # the alternative is to relabel the user's files
        "r_limits": [{"type": kind, "hard": limit, "soft": limit} for kind, limit in rlimits],
    }


def build_sandbox_container_spec(spec: SandboxSpec, controllers: frozenset[str]) -> dict[str, Any]:
    """Return the container specification for `spec`, without its root file system and mounts."""
    container = build_base_container_spec(spec.name) | {
        "entrypoint": build_supervisor_entrypoint(spec.name),
        "work_dir": spec.workdir,
        "user": f"{os.getuid()}:{os.getgid()}",
        "resource_limits": build_cgroup_limits(spec.policy, controllers),
        "shm_size": get_shared_memory_bytes(),
    }
    if os.getuid() != 0:
        container["userns"] = {"nsmode": "keep-id"}
    if spec.policy.network != "open":
        container["netns"] = {"nsmode": _NETWORK_MODES[spec.policy.network]}
    return container


def build_container_mounts(mounts: list[Mount], *, with_overlays: bool) -> dict[str, Any]:
    """Return the fields of a container specification for `mounts` and the supervisor's tmpfs."""
    options = ["exec", "nosuid", "notmpcopyup", "mode=1777", "size=16m"]
    entries = [("tmpfs", "tmpfs", SUPERVISOR_DIRECTORY, options)]
    overlay_volumes = []  # Podman creates and removes their upper directories
    for mount in mounts:
        if mount.lower:
            entries.append(("overlay", "overlay", mount.target, _build_overlay_options(mount)))
        elif mount.disposable and with_overlays and can_be_overlay_layer(mount.source):
            overlay_volumes.append({"source": str(mount.source), "destination": mount.target})
        else:
            access = "rw" if mount.writable else "ro"
            entries.append(("bind", str(mount.source), mount.target, ["rbind", access]))
    fields = ("type", "source", "destination", "options")
    specs = [dict(zip(fields, entry, strict=True)) for entry in entries]
    return {"mounts": specs, "overlay_volumes": overlay_volumes}


def detect_cgroup_controllers() -> frozenset[str]:
    """Return the cgroup controllers with which Podman can limit a container."""
    if sys.platform != "linux":
        return _CGROUP_CONTROLLERS  # a Podman machine has them all
    uid = os.getuid()
    is_version_2 = (_CGROUP_ROOT / "cgroup.controllers").exists()
    if uid == 0 and is_version_2:
        return _read_controllers(_CGROUP_ROOT)
    if uid == 0:
        return frozenset(name for name in _CGROUP_CONTROLLERS if (_CGROUP_ROOT / name).exists())
    if is_version_2 and _has_systemd_session():
        return _read_controllers(_CGROUP_ROOT / f"user.slice/user-{uid}.slice/user@{uid}.service")
    return frozenset()


def get_cgroup_limit_hint(limit_name: str) -> str:
    """Return the cause and the fix for a limit, "cpus" or "memory", that cannot be enforced."""
    controller = LIMIT_CONTROLLERS[limit_name]
    if os.getuid() == 0:
        return f"Podman has no {controller} cgroup controller; enable it, or drop `{limit_name}`"
    return (
        f"rootless Podman needs cgroup v2, and a systemd login session that is delegated the "
        f"{controller} controller; set that up, or drop `{limit_name}`"
    )


def build_cgroup_limits(policy: Policy, controllers: frozenset[str]) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    # The user did not request this limit, and without its controller runc starts no container.
    if "pids" in controllers:
        limits["pids"] = {"limit": _MAX_PROCESS_COUNT}
    if policy.memory:
        limits["memory"] = {"limit": policy.memory, "swap": policy.memory}
    if policy.cpus:
        limits["cpu"] = {"quota": _compute_cpu_quota(policy), "period": _CPU_PERIOD_MICROSECONDS}
    return limits


def verify_cgroup_limits(try_run_command: Callable[[str], bool], policy: Policy) -> None:
    """Raise unless the container's cgroup enforces `policy`. Podman and crun can ignore a limit."""
    for name, expected in {"memory": policy.memory, "cpus": _compute_cpu_quota(policy)}.items():
        check = f"test 0 -lt $limit && test $limit -le {expected}"
        script = f"cd {_CGROUP_ROOT}; {_READ_LIMIT_SCRIPTS[name]}; {check}"
        if expected and not try_run_command(script):
            message = f"the limit on {name} is not enforced: {get_cgroup_limit_hint(name)}"
            raise SpeculateError("sandbox", message)


def get_shared_memory_bytes() -> int:
    """Return half of the memory, as on a host. Podman's 64 MB is too little for a browser."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def get_container_rlimits() -> dict[str, int]:
    """Return rlimits within our hard limits. Podman's higher defaults need CAP_SYS_RESOURCE."""
    if sys.platform != "linux":
        return {}
    return {
        "nofile": _clamp_to_hard_limit(resource.RLIMIT_NOFILE, 1 << 20),
        # Without a pids controller this is the only limit on processes. Root is exempt from it.
        "nproc": _clamp_to_hard_limit(resource.RLIMIT_NPROC, 4 * _MAX_PROCESS_COUNT),
    }


def _build_overlay_options(mount: Mount) -> list[str]:
    lower = f"{mount.changes}:{mount.lower}" if mount.changes else mount.lower
    options = [f"lowerdir={lower}", f"upperdir={mount.source}", f"workdir={mount.work}"]
    if os.getuid() != 0:
        options.append("userxattr")
    return [*options, "volatile"]  # or unmounting it would flush its whole file system


def _compute_cpu_quota(policy: Policy) -> int:
    return int((policy.cpus or 0) * _CPU_PERIOD_MICROSECONDS)


def _read_controllers(cgroup: Path) -> frozenset[str]:
    try:
        return _CGROUP_CONTROLLERS.intersection((cgroup / "cgroup.controllers").read_text().split())
    except OSError:
        return frozenset()


def _has_systemd_session() -> bool:
    """Return False under `su`, in most CI jobs and in WSL without systemd."""
    runtime_directory = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    has_bus = os.path.exists(f"{runtime_directory}/bus")
    return has_bus and read_containers_conf_value("engine", "cgroup_manager") != "cgroupfs"


def _clamp_to_hard_limit(resource_id: int, limit: int) -> int:
    _, hard_limit = resource.getrlimit(resource_id)
    return limit if hard_limit == resource.RLIM_INFINITY else min(hard_limit, limit)
