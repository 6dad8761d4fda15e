"""A pod's status, which is the only record of why it has not started or why it disconnected.

In this module, `pod` is the API's JSON object, or None if the pod has been deleted.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from git_speculate.sandboxes.kubernetes.api_client import KubernetesApiError, KubernetesClient
from git_speculate.sandboxes.kubernetes.manifests import (
    KEEPER_CONTAINER_NAME,
    SANDBOX_CONTAINER_NAME,
)
from git_speculate.util.cancellation import Deadline, wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import format_duration, truncate_line

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_REQUIRED_PROGRAMS = frozendict(
    {KEEPER_CONTAINER_NAME: "python3 and /bin/sh", SANDBOX_CONTAINER_NAME: "/bin/sh"}
)
_MAX_POLL_INTERVAL_SECONDS = 1.0
_PROGRESS_DELAY_SECONDS = 3


class ContainerStartError(SpeculateError):
    """A container exited immediately, so its image lacks a required program."""


@dataclass(frozen=True)
class PodStartWaiter:
    """The timeout and the callbacks with which to wait for one pod to start.

    reclaim_capacity:   releases an idle pod, and returns whether our own pods hold any capacity
    is_image_verified:  the image has been pulled before, so a pull error may be transient
    """

    timeout: float
    report_progress: Callable[[str], None]
    check_cancelled: Callable[[], None]
    reclaim_capacity: Callable[[], bool]
    is_image_verified: bool

    def retry_on_quota_error(self, create_pod: Callable[[], Any]) -> Any:
        """Call `create_pod` until the namespace's quota admits the pod, or until cancellation."""
        while True:
            self.check_cancelled()
            try:
                return create_pod()
            except KubernetesApiError as error:
                # The API has no error code that distinguishes these two from other 403 responses.
                if "must specify" in error.server_message:
                    hint = "set sandbox.cpus and sandbox.memory"
                    raise SpeculateError("sandbox", f"{error}; {hint}") from None
                if "exceeded quota" not in error.server_message:
                    raise
                usage = error.server_message.partition("exceeded quota: ")[2]
                self.report_progress(f"waiting for quota: {usage}")
            self.reclaim_capacity()
            time.sleep(_MAX_POLL_INTERVAL_SECONDS)

    def wait_until_running(self, api: KubernetesClient, pod: Any) -> Any:
        """Return the updated `pod` once all its containers are running."""
        deadline = Deadline(self.timeout)
        progress_deadline = Deadline(_PROGRESS_DELAY_SECONDS)
        while pod is None or not _is_running(pod):
            self.check_cancelled()
            reason = self._get_pending_reason(pod)
            if _find_condition(pod, "PodScheduled", "False") and self.reclaim_capacity():
                deadline = Deadline(self.timeout)
            if deadline.has_expired():
                raise self._build_timeout_error(reason)
            if progress_deadline.has_expired():
                self.report_progress(f"waiting for a pod: {reason}")
            pod = api.wait_for_pod_change(pod)
        return pod

    def wait_for_job_pod(self, find_pod: Callable[[], Any]) -> Any:
        """Poll `find_pod` until it returns the pod that a Job has created."""

        def poll_pod() -> Any:
            self.check_cancelled()
            return find_pod()

        if pod := wait_until(poll_pod, self.timeout, _MAX_POLL_INTERVAL_SECONDS):
            return pod
        raise self._build_timeout_error("its Job has created no pod; see `kubectl describe job`")

    def _build_timeout_error(self, pending_reason: str) -> SpeculateError:
        message = f"a pod did not start within {format_duration(self.timeout)}: {pending_reason}"
        hint = "fix that, or increase sandbox.kubernetes.start_timeout"
        return SpeculateError("sandbox", f"{message}; {hint}")

    def _get_pending_reason(self, pod: Any) -> str:
        """Return why `pod` is not running yet, or raise if the cause is permanent."""
        if cause := _get_removal_reason(pod):
            raise SpeculateError("sandbox", f"a sandbox did not start: {cause}")
        for container_name, programs in _REQUIRED_PROGRAMS.items():
            if cause := _get_exit_reason(pod, container_name):
                message = f"a pod did not start: {cause}; its image needs {programs}"
                raise ContainerStartError("sandbox", message)
        statuses = _get_container_statuses(pod).values()
        waiting = [(item, state) for item in statuses if (state := item["state"].get("waiting"))]
        for container, state in waiting:
            if state.get("reason") in _PULL_ERRORS:
                image = container["image"]
                cause = f"the cluster cannot pull the image {image}: {_format_reason(state)}"
                if self.is_image_verified:
                    return cause
                hint = "check its name, and the pull secrets of the default service account"
                raise SpeculateError("sandbox", f"{cause}; {hint}")
        if condition := _find_condition(pod, "PodScheduled", "False"):
            return f"the pod cannot be scheduled: {_format_reason(condition)}"
        return _format_reason(waiting[0][1]) if waiting else "Pending"


def get_termination_reason(pod: Any, container_name: str) -> str | None:
    """Return why `pod` is being removed or why its container exited, or None if neither applies."""
    return _get_removal_reason(pod) or _get_exit_reason(pod, container_name)


def has_keeper_terminated(pod: Any) -> bool:
    """Return whether the keeper of `pod` can never respond again."""
    if pod is None or pod["status"].get("phase") in ("Failed", "Succeeded"):
        return True
    return _get_exit_reason(pod, KEEPER_CONTAINER_NAME) is not None


def is_pod_ending(pod: Any) -> bool:
    """Return whether the keeper of `pod` has terminated, or the cluster is about to remove it."""
    return bool(_get_removal_reason(pod)) or has_keeper_terminated(pod)


def get_sandbox_image_id(pod: Any) -> str:
    return str(_get_container_statuses(pod)[SANDBOX_CONTAINER_NAME]["imageID"])


def _is_running(pod: Any) -> bool:
    states = [container["state"] for container in _get_container_statuses(pod).values()]
    has_address = bool(pod["status"].get("podIP"))
    return has_address and bool(states) and all("running" in state for state in states)


def _get_removal_reason(pod: Any) -> str | None:
    if pod is None:
        return "its pod was deleted"
    if disruption := _find_condition(pod, "DisruptionTarget", "True"):
        return f"its pod was evicted: {_format_reason(disruption)}"
    if pod["status"].get("phase") == "Failed" and pod["status"].get("reason"):
        return f"its pod was terminated: {_format_reason(pod['status'])}"
    return "its pod was deleted" if pod["metadata"].get("deletionTimestamp") else None


def _get_exit_reason(pod: Any, container_name: str) -> str | None:
    container = _get_container_statuses(pod).get(container_name)
    if not container or not (state := container["state"].get("terminated")):
        return None
    subject = f"its {container_name} container"
    if state.get("reason") == "OOMKilled":
        return f"{subject} ran out of memory"
    if state["exitCode"] == 0:
        return f"{subject} exited, since the lease expired without a heartbeat from the coordinator"
    return f"{subject} exited with status {state['exitCode']}: {_format_reason(state)}"


def _get_container_statuses(pod: Any) -> dict[str, Any]:
    return {status["name"]: status for status in pod["status"].get("containerStatuses", [])}


def _find_condition(pod: Any, condition_type: str, expected_status: str) -> Any:
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == condition_type and condition["status"] == expected_status:
            return condition
    return None


def _format_reason(state: Any) -> str:
    parts = [state.get("reason"), state.get("message")]
    return truncate_line(": ".join(filter(None, parts)), 500).rstrip(".")
