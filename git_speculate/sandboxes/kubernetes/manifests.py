"""The manifests of pods, Jobs and network policies. Pods meet the `restricted` standard."""

import base64
import hashlib
import io
import json
import re
import shlex
import zipfile
from functools import cache
from pathlib import Path
from posixpath import dirname
from typing import Any, Literal, NamedTuple

from git_speculate.sandboxes import relay
from git_speculate.sandboxes.kubernetes import pod_runtime
from git_speculate.sandboxes.kubernetes.pod_runtime import rpc
from git_speculate.sandboxes.kubernetes.volumes import PodVolume
from git_speculate.sandboxes.protocol import Policy, SandboxSpec
from git_speculate.sandboxes.supervisor import SUPERVISOR_DIRECTORY, build_supervisor_entrypoint

MAX_HUB_LIFETIME_SECONDS = 7 * 24 * 3600  # enforced by the cluster, if all other cleanup fails
KEEPER_CONTAINER_NAME = "keeper"
SANDBOX_CONTAINER_NAME = "sandbox"
SANDBOX_PIPES_DIRECTORY = "/run/speculate-pipes"  # the mount point of KEEPER_PIPES_DIRECTORY
POD_PYTHON_COMMAND = ("python3", "-IS", "-X", "utf8", "-c")
_JOB_LABEL = "git-speculate/job"
_ROLE_LABEL = "git-speculate/role"
_POD_USER_ID = 1000
_TERMINATION_GRACE_SECONDS = 20  # for downloading the changes of an evicted pod
_BOOTSTRAP_SCRIPT = f"""
import base64, sys
with open({rpc.RUNTIME_ARCHIVE_PATH!r}, "wb") as file:
    file.write(base64.b64decode(sys.argv[1]))
sys.path.insert(0, {rpc.RUNTIME_ARCHIVE_PATH!r})
from {pod_runtime.__name__}.main import main
main(*sys.argv[2:])
"""

type _Manifest = dict[str, Any]
type _PodRole = Literal["hub", "confined", "open"]


class PodTimeouts(NamedTuple):
    """The durations of `KubernetesOptions`, in seconds."""

    lease: float
    keep: float
    start_timeout: float


class HubJob(NamedTuple):
    """A hub's Job. `keeper_image` is the image in which the hub found Python."""

    name: str
    uid: str
    keeper_image: str


def is_network_restricted(policy: Policy) -> bool:
    return policy.network in ("none", "filtered")


def build_pod_labels(job_name: str, role: _PodRole) -> dict[str, str]:
    labels = {_JOB_LABEL: job_name, _ROLE_LABEL: role}
    return {"app.kubernetes.io/managed-by": "git-speculate", **labels}


def build_hub_selector(job_name: str) -> str:
    return f"{_JOB_LABEL}={job_name},{_ROLE_LABEL}=hub"


def build_pod_name(sandbox_name: str, sequence_number: int) -> str:
    """Return a valid pod name, even if `sandbox_name` is too long or has invalid characters."""
    prefix = re.sub(r"[^a-z0-9]+", "-", sandbox_name.lower())[:48].strip("-")
    digest = hashlib.sha256(f"{sandbox_name} {sequence_number}".encode()).hexdigest()
    return f"{prefix}-{digest[:8]}"


def build_hub_pod_manifest(name: str, image: str, timeouts: PodTimeouts) -> _Manifest:
    keeper = _build_keeper_container(image, "hub", lease=timeouts.lease, retention=timeouts.keep)
    metadata = {"name": name, "labels": build_pod_labels(name, "hub")}
    return {"metadata": metadata, "spec": _build_pod_spec([keeper])}


def build_hub_job_manifest(pod_manifest: _Manifest) -> _Manifest:
    metadata = pod_manifest["metadata"]
    spec = {
        "template": {"metadata": {"labels": metadata["labels"]}, "spec": pod_manifest["spec"]},
        "backoffLimit": 1000,  # a failed Job would be deleted with every sandbox's pod
        "activeDeadlineSeconds": MAX_HUB_LIFETIME_SECONDS,
        "ttlSecondsAfterFinished": 0,
    }
    return {"metadata": metadata, "spec": spec}


def build_sandbox_pod_manifest(
    name: str,
    spec: SandboxSpec,
    volumes: list[PodVolume],
    image: str,
    job: HubJob,
    timeouts: PodTimeouts,
) -> _Manifest:
    keeper = _build_keeper_container(
        job.keeper_image,
        "keeper",
        lease=timeouts.lease,
        retention=timeouts.keep if any(volume.mount.is_persistent for volume in volumes) else 0,
        nested_mount_paths=[list(volume.nested_mounts) for volume in volumes],
    )
    # The next container starts after this hook, so its mount sources exist and belong to its user.
    keeper["lifecycle"] = {"postStart": {"exec": {"command": _build_volume_setup_command(volumes)}}}
    role: _PodRole = "confined" if is_network_restricted(spec.policy) else "open"
    return {
        "metadata": _build_owned_metadata(job, name, role),
        "spec": _build_pod_spec([keeper, _build_sandbox_container(spec, volumes, image)]),
    }


def build_network_policy_manifests(job: HubJob) -> list[_Manifest]:
    """Limit a confined pod's egress to HUB_PORT. The hub's ingress allows the probe port too."""
    hub = {"podSelector": {"matchLabels": build_pod_labels(job.name, "hub")}}
    confined = {"podSelector": {"matchLabels": build_pod_labels(job.name, "confined")}}
    job_pods = {"podSelector": {"matchLabels": {_JOB_LABEL: job.name}}}
    rules: dict[_PodRole, _Manifest] = {
        "confined": {**confined, "egress": [{"to": [hub], "ports": [{"port": rpc.HUB_PORT}]}]},
        "hub": {**hub, "ingress": [{"from": [job_pods]}]},
    }
    return [
        {
            "metadata": _build_owned_metadata(job, f"{job.name}-{role}", role),
            "spec": {"policyTypes": ["Ingress", "Egress"], **rule},
        }
        for role, rule in rules.items()
    ]


def _build_owned_metadata(job: HubJob, name: str, role: _PodRole) -> _Manifest:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": job.uid}
    return {"name": name, "labels": build_pod_labels(job.name, role), "ownerReferences": [owner]}


def _build_pod_spec(containers: list[_Manifest]) -> _Manifest:
    return {
        "containers": containers,
        "volumes": [
            {"name": "files", "emptyDir": {}},
            {"name": "private", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},  # the default has only 64 MiB
        ],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _TERMINATION_GRACE_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _POD_USER_ID,
            "runAsGroup": _POD_USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _build_container(name: str, image: str, command: list[str]) -> _Manifest:
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": [word.replace("$", "$$") for word in command],  # the kubelet expands $(NAME)
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def _build_keeper_container(image: str, program: str, **settings: object) -> _Manifest:
    arguments = [_BOOTSTRAP_SCRIPT, _build_runtime_archive(), program, json.dumps(settings)]
    return _build_container(KEEPER_CONTAINER_NAME, image, [*POD_PYTHON_COMMAND, *arguments]) | {
        "volumeMounts": [
            {"name": "files", "mountPath": rpc.POD_VOLUME_ROOT},
            {"name": "private", "mountPath": rpc.KEEPER_PRIVATE_DIRECTORY},
        ],
        "resources": {
            "requests": {"cpu": "20m", "memory": "64Mi"},
            "limits": {"cpu": "1", "memory": "1Gi"},
        },
    }


def _build_sandbox_container(spec: SandboxSpec, volumes: list[PodVolume], image: str) -> _Manifest:
    pipes = SANDBOX_PIPES_DIRECTORY
    script = f'exec "$@" <{pipes}/in >{pipes}/out 2>{pipes}/err'
    command = ["/bin/sh", "-c", script, "sh", *build_supervisor_entrypoint(spec.name)]
    mounts = [
        {"name": "shm", "mountPath": "/dev/shm"},
        _build_mount("pipes", SANDBOX_PIPES_DIRECTORY, is_read_only=True),
        _build_mount("supervisor", SUPERVISOR_DIRECTORY, is_read_only=False),
        *(_build_mount(item.sub_path, item.mount.target, item.is_read_only) for item in volumes),
    ]
    limits = {}
    if spec.policy.cpus:
        limits["cpu"] = f"{round(spec.policy.cpus * 1000)}m"
    if spec.policy.memory:
        limits["memory"] = str(spec.policy.memory)
    return _build_container(SANDBOX_CONTAINER_NAME, image, command) | {
        "workingDir": spec.workdir,
        "volumeMounts": mounts,
        "resources": {"requests": limits, "limits": limits},
    }


def _build_mount(sub_path: str, target: str, is_read_only: bool) -> _Manifest:
    return {"name": "files", "subPath": sub_path, "mountPath": target, "readOnly": is_read_only}


def _build_volume_setup_command(volumes: list[PodVolume]) -> list[str]:
    """Return the command that creates the pipes, and the sources and mount points of `volumes`."""
    is_file = {"pipes": False, "supervisor": False}
    for volume in volumes:
        is_file[volume.sub_path] = volume.is_file
        is_file |= {f"{volume.index}/{path}": flag for path, flag in volume.nested_mounts.items()}
    directories = [dirname(path) if is_file[path] else path for path in is_file]
    steps = [f"cd {rpc.POD_VOLUME_ROOT}", shlex.join(["mkdir", "-p", *directories])]
    steps += [f": >{shlex.quote(path)}" for path in is_file if is_file[path]]
    return ["/bin/sh", "-c", " && ".join([*steps, "mkfifo pipes/in pipes/out pipes/err"])]


@cache
def _build_runtime_archive() -> str:
    """Return the modules that run in the cluster, as a base64-encoded zip archive."""
    root = Path(relay.__file__).parents[2]
    directory = Path(pod_runtime.__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for package in directory.relative_to(root).parents[:-1]:
            archive.writestr(f"{package}/__init__.py", "")
        for path in [Path(relay.__file__), *sorted(directory.glob("*.py"))]:
            archive.writestr(str(path.relative_to(root)), path.read_bytes())
    return base64.b64encode(buffer.getvalue()).decode()
