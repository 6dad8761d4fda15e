"""The resources that a provider's pods share: the hub, its network policies, and capacity."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from git_speculate.sandboxes.kubernetes import manifests
from git_speculate.sandboxes.kubernetes.api_client import KubernetesClient
from git_speculate.sandboxes.kubernetes.manifests import HubJob, PodTimeouts
from git_speculate.sandboxes.kubernetes.pod_runtime.hub import HubAddress
from git_speculate.sandboxes.kubernetes.pod_runtime.listing import DirectoryListing, upload_blobs
from git_speculate.sandboxes.kubernetes.pod_session import PodSession
from git_speculate.sandboxes.kubernetes.pod_status import (
    ContainerStartError,
    PodStartWaiter,
    is_pod_ending,
)
from git_speculate.sandboxes.kubernetes.volumes import ListingCache
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import format_list, truncate_line

logger = get_logger(__name__)

_MIN_IDLE_SECONDS = 3  # a shorter pause is only the gap between two commands
_OPEN_NETWORK_HINT = "or pass --network open, which gives agents the network access of any pod"


class SuspendableSandbox(Protocol):
    """A sandbox that can run without a pod between commands."""

    last_used_time: float

    def release_pod(self) -> bool:
        """Delete the pod until the next command, if it is idle. Return whether it was deleted."""


@dataclass
class ClusterContext:
    """The state that a provider's sandboxes share. Thread-safe."""

    api: KubernetesClient
    hub: HubClient
    image: str
    timeouts: PodTimeouts
    report_progress: Callable[[str], None]
    image_id: str = ""  # set once a pod has started
    listing_cache: ListingCache = field(default_factory=ListingCache)
    active_sandboxes: set[SuspendableSandbox] = field(default_factory=set)
    _reclaim_lock: threading.Lock = field(default_factory=threading.Lock)

    def create_start_waiter(self, check_cancelled: Callable[[], None]) -> PodStartWaiter:
        callbacks = (self.report_progress, check_cancelled, self._reclaim_capacity)
        return PodStartWaiter(self.timeouts.start_timeout, *callbacks, bool(self.image_id))

    def close(self) -> None:
        self.api.retry_timeout = 0
        self.hub.close()
        self.api.close()

    def _reclaim_capacity(self) -> bool:
        """Release the least recently used idle pod. Return whether any sandbox had a pod.

        Attempts wait for their validations, so they would deadlock if they held all the capacity.
        """
        sandboxes = sorted(self.active_sandboxes.copy(), key=lambda sandbox: sandbox.last_used_time)
        if self._reclaim_lock.acquire(blocking=False):
            try:
                for sandbox in sandboxes:
                    is_idle = time.monotonic() - sandbox.last_used_time > _MIN_IDLE_SECONDS
                    if is_idle and sandbox.release_pod():
                        break
            finally:
                self._reclaim_lock.release()
        return bool(sandboxes)


class HubClient:
    """The client of the hub, a Job to which each file is uploaded once. Thread-safe.

    It starts the hub on first use and after a loss, with the first of `images` that has Python.
    """

    def __init__(self, api: KubernetesClient, images: list[str], timeouts: PodTimeouts) -> None:
        self._api = api
        self._images = images
        self._timeouts = timeouts
        self._lock = threading.RLock()
        self._job: HubJob | None = None
        self._session: PodSession | None = None
        self._address = HubAddress("", "")
        self._has_policies = False
        self._uploaded_digests: set[str] = set()  # of the listings that the hub has completely
        self._retaining_pod_names: set[str] = set()  # pods whose changes must survive a crash

    def ensure_job(self, waiter: PodStartWaiter, *, is_confined: bool) -> HubJob:
        """Return the Job that will own a new pod, with network policies if `is_confined`."""
        with self._lock:
            self._ensure_session(waiter)
            assert self._job
            if is_confined and not self._has_policies:
                _create_network_policies(self._api, self._job)
                self._has_policies = True
            return self._job

    def upload_listings(
        self, listings: Iterable[DirectoryListing], waiter: PodStartWaiter
    ) -> HubAddress:
        """Upload the files in `listings` that the hub does not have. Return the hub's address."""
        with self._lock:
            session = self._ensure_session(waiter)
            missing = [item for item in listings if item.digest not in self._uploaded_digests]
            if sources := {**listing.sources for listing in missing}:
                with session.open_request("store") as rpc:
                    upload_blobs(rpc, sources)
            self._uploaded_digests.update(listing.digest for listing in missing)
            return self._address

    def is_lost_or_replaced(self, address: HubAddress | None) -> bool:
        """Return whether the hub is disconnected, or has been replaced since it had `address`."""
        with self._lock:
            self._send_retention_state()  # blocks until the hub responds or is disconnected
            if not self._session or self._session.disconnect_reason:
                return True
            return address not in (None, self._address)

    def retain_for_pod(self, pod_name: str) -> None:
        """Make the hub outlive a dead coordinator, for `recover`, until `release_for_pod`."""
        self._retaining_pod_names.add(pod_name)
        self._send_retention_state()

    def release_for_pod(self, pod_name: str) -> None:
        self._retaining_pod_names.discard(pod_name)
        # A long upload may hold the lock, and must not delay the closing of a sandbox.
        if not self._retaining_pod_names:
            threading.Thread(target=self._send_retention_state, daemon=True).start()

    def close(self) -> None:
        """Delete the Job and the resources that it owns, unless a pod has changes to recover."""
        if self._session:
            self._session.close()
        if self._job and not self._retaining_pod_names:
            try:
                self._api.delete_resource("jobs", self._job.name)
            except SpeculateError as error:  # the hub exits when its lease expires
                logger.warning("cannot delete the Job %s: %s", self._job.name, error)

    def _send_retention_state(self) -> None:
        with self._lock:
            try:
                if self._session:
                    self._session.call_method("hold", is_held=bool(self._retaining_pod_names))
            except SpeculateError as error:  # a replacement hub gets the state when it starts
                logger.debug("cannot set the hub's retention: %s", error)

    def _ensure_session(self, waiter: PodStartWaiter) -> PodSession:
        if self._session and not self._session.disconnect_reason:
            return self._session
        if self._job and self._api.get_resource("jobs", self._job.name):
            # The pod may be on a lost node, and the Job would take minutes to replace it.
            if self._session:
                self._api.delete_resource("pods", self._session.pod_name)
            pod = self._wait_for_pod(self._job, waiter, include_ending=False)
        else:
            pod = self._create_job(waiter)
        self._uploaded_digests.clear()
        self._session = PodSession(self._api, pod["metadata"]["name"], self._timeouts.lease)
        token = self._session.call_method("hold", is_held=bool(self._retaining_pod_names))
        self._address = HubAddress(pod["status"]["podIP"], token)
        return self._session

    def _create_job(self, waiter: PodStartWaiter) -> Any:
        while True:
            try:
                return self._create_job_with_image(self._images[0], waiter)
            except ContainerStartError as error:
                if len(self._images) == 1:
                    raise
                logger.debug("cannot run the hub in %s: %s", self._images[0], error)
                del self._images[0]

    def _create_job_with_image(self, image: str, waiter: PodStartWaiter) -> Any:
        name = f"speculate-hub-{os.urandom(5).hex()}"
        pod_manifest = manifests.build_hub_pod_manifest(name, image, self._timeouts)
        # A Job reports the rejection of its pod only in an event.
        waiter.retry_on_quota_error(lambda: self._api.dry_run_create("pods", pod_manifest))
        created = self._api.create_resource("jobs", manifests.build_hub_job_manifest(pod_manifest))
        self._job = HubJob(name, created["metadata"]["uid"], image)
        self._session = None
        self._has_policies = False
        try:
            return self._wait_for_pod(self._job, waiter, include_ending=True)
        except BaseException:
            self._job = None
            self._api.delete_resource("jobs", name)
            raise

    def _wait_for_pod(self, job: HubJob, waiter: PodStartWaiter, *, include_ending: bool) -> Any:
        def find_pod() -> Any:
            pods = self._api.list_resources("pods", manifests.build_hub_selector(job.name))
            return next((pod for pod in pods if include_ending or not is_pod_ending(pod)), None)

        return waiter.wait_until_running(self._api, waiter.wait_for_job_pod(find_pod))


def verify_network_isolation(session: PodSession, hub_address: HubAddress) -> None:
    """Probe from the pod of `session`, since a cluster also accepts policies that it ignores."""
    if destinations := session.call_method("escapes", hub=hub_address):
        raise SpeculateError(
            "sandbox",
            "the cluster does not enforce network policies: an isolated pod connected to "
            f"{truncate_line(' and '.join(destinations))}. Use a network plugin that enforces "
            f"them, such as Calico or Cilium, {_OPEN_NETWORK_HINT}",
        )


def is_egress_allowed(policy: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    """Return whether `policy` allows any outgoing traffic from a pod with `labels`."""
    if not policy.get("egress") or "Egress" not in policy.get("policyTypes", []):
        return False
    selector = policy.get("podSelector", {})
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        _matches_labels(expression, labels) for expression in selector.get("matchExpressions", [])
    )


def _matches_labels(expression: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    exists = expression["key"] in labels
    is_listed = labels.get(expression["key"]) in expression.get("values", [])
    results = {
        "In": is_listed,
        "NotIn": not is_listed,
        "Exists": exists,
        "DoesNotExist": not exists,
    }
    return results[expression["operator"]]


def _create_network_policies(api: KubernetesClient, job: HubJob) -> None:
    """Create the policies of `job`. Policies are additive, so raise if another allows egress."""
    labels = manifests.build_pod_labels(job.name, "confined")
    permissive_names = [
        policy["metadata"]["name"]
        for policy in api.list_resources("networkpolicies")
        if is_egress_allowed(policy["spec"], labels)
        and not policy["metadata"]["name"].startswith(job.name)
    ]
    if permissive_names:
        raise SpeculateError(
            "sandbox",
            f"the network policy {format_list(permissive_names)} in the namespace {api.namespace} "
            f"allows egress from sandboxes; use a namespace without it, {_OPEN_NETWORK_HINT}",
        )
    for manifest in manifests.build_network_policy_manifests(job):
        api.create_resource("networkpolicies", manifest)
