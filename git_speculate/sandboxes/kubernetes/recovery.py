"""The host's records of pods, with which another process can download their changes.

A record is not stored on its pod, since anyone who can edit it controls where the host writes.
"""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import platformdirs

from git_speculate.sandboxes.kubernetes.api_client import KubernetesClient
from git_speculate.sandboxes.kubernetes.manifests import MAX_HUB_LIFETIME_SECONDS
from git_speculate.sandboxes.kubernetes.mirror import VolumeMirror, download_pod_changes
from git_speculate.sandboxes.kubernetes.pod_session import PodSession
from git_speculate.sandboxes.kubernetes.pod_status import has_keeper_terminated, is_pod_ending
from git_speculate.sandboxes.kubernetes.volumes import MAX_SYNC_FILE_BYTES
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import is_under_any_prefix, write_file_durably

_RECONNECT_TIMEOUT_SECONDS = 12


class UnresponsivePodError(SpeculateError):
    """The cluster reports a pod as running, but its keeper does not respond."""


class PodRecord(NamedTuple):
    """A pod that may exist, with `mirrors` if it is persistent. The fields are stored keys."""

    context: str | None
    namespace: str
    job: str
    pod: str
    coordinator: int  # a process ID
    mirrors: list[VolumeMirror]

    @property
    def is_orphaned(self) -> bool:
        try:
            os.kill(self.coordinator, 0)
        except OSError:
            return True
        return False


def write_pod_record(sandbox_name: str, record: PodRecord) -> None:
    _get_records_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file_durably(_get_record_path(sandbox_name), json.dumps(record._asdict()).encode())


def read_pod_record(sandbox_name: str) -> PodRecord | None:
    try:
        fields = json.loads(_get_record_path(sandbox_name).read_bytes())
    except FileNotFoundError:
        return None
    mirrors = [VolumeMirror(*values) for values in fields.pop("mirrors")]
    return PodRecord(**fields, mirrors=mirrors)


def delete_pod_record(sandbox_name: str) -> None:
    _get_record_path(sandbox_name).unlink(missing_ok=True)


def has_recoverable_pods(job_name: str) -> bool:
    records = (read_pod_record(path.stem) for path in _get_records_directory().glob("*.json"))
    return any(record and record.job == job_name and record.mirrors for record in records)


def delete_expired_pod_records() -> None:
    for path in _get_records_directory().glob("*"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > MAX_HUB_LIFETIME_SECONDS:
                path.unlink()


def recover_pod_changes(
    api: KubernetesClient, pod_name: str, mirrors: list[VolumeMirror], lease: float
) -> None:
    """Stop the sandbox in `pod_name` and download its changes, unless its keeper is not running."""
    pod = api.get_resource("pods", pod_name)
    if has_keeper_terminated(pod) or pod["status"].get("phase") == "Pending":
        return
    session = PodSession(api, pod_name, lease, reconnect_timeout=_RECONNECT_TIMEOUT_SECONDS)
    with closing(session):
        try:
            session.call_method("stop")
            selectors = [partial(_select_changes, mirror) for mirror in mirrors]
            download_pod_changes(session, mirrors, selectors)
            session.call_method("end")
        except SpeculateError as error:
            delete_command = " ".join([*api.kubectl_command, "delete pod --force", pod_name])
            message = f"{error}; to discard its latest changes, run `{delete_command}`"
            if not session.disconnect_reason:
                raise SpeculateError("sandbox", message) from None
            if not is_pod_ending(api.get_resource("pods", pod_name)):
                raise UnresponsivePodError("sandbox", message) from None


def _select_changes(mirror: VolumeMirror, sizes: Mapping[str, int]) -> Iterator[list[str]]:
    excluded_paths = set(mirror.excluded_paths)
    paths = [path for path in sizes if not is_under_any_prefix(path, excluded_paths)]
    yield [path for path in paths if sizes[path] <= MAX_SYNC_FILE_BYTES]


def _get_records_directory() -> Path:
    return platformdirs.user_state_path("git-speculate") / "pods"


def _get_record_path(sandbox_name: str) -> Path:
    return _get_records_directory() / f"{sandbox_name}.json"
