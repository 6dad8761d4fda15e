"""The lifecycle of one sandbox pod: start, file synchronization and deletion."""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from git_speculate.sandboxes.kubernetes import manifests, pod_status, recovery
from git_speculate.sandboxes.kubernetes.cluster import ClusterContext, verify_network_isolation
from git_speculate.sandboxes.kubernetes.manifests import SANDBOX_CONTAINER_NAME
from git_speculate.sandboxes.kubernetes.mirror import VolumeMirror, download_pod_changes
from git_speculate.sandboxes.kubernetes.pod_runtime.control_server import start_daemon_thread
from git_speculate.sandboxes.kubernetes.pod_runtime.hub import HubAddress
from git_speculate.sandboxes.kubernetes.pod_runtime.keeper import RELAY_PORT_HEADER
from git_speculate.sandboxes.kubernetes.pod_runtime.listing import DirectoryListing
from git_speculate.sandboxes.kubernetes.pod_session import PodSession
from git_speculate.sandboxes.kubernetes.volumes import PodVolume, build_pod_volumes
from git_speculate.sandboxes.protocol import ConnectionCallback, SandboxSpec
from git_speculate.sandboxes.streams import dispatch_connection
from git_speculate.sandboxes.supervisor import Supervisor
from git_speculate.util.cancellation import wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

_STATUS_TIMEOUT_SECONDS = 5  # for the kubelet to update the pod's status

# By volume index: the digest of its listing on the hub, and the paths not yet downloaded.
type VolumeSnapshots = Mapping[int, tuple[str, list[str]]]


class SandboxPod:
    """A running pod, populated from the mounts of `spec` or from an earlier pod's `snapshots`."""

    supervisor: Supervisor

    def __init__(
        self, cluster: ClusterContext, spec: SandboxSpec, name: str, snapshots: VolumeSnapshots
    ) -> None:
        self.name = name
        self._cluster = cluster
        self._spec = spec
        self._waiter = cluster.create_start_waiter(spec.check_cancelled)
        self._volumes = build_pod_volumes(spec.mounts)
        self._writable_volumes = [volume for volume in self._volumes if volume.mount.writable]
        self._record: recovery.PodRecord | None = None
        self.is_persistent = any(volume.mount.is_persistent for volume in self._volumes)
        self._populated_digests: dict[int, str] = {}  # each volume's current listing
        self._listeners: dict[int, ConnectionCallback] = {}
        self._connections = ExitStack()
        self._has_pending_changes = False
        try:
            self._start_pod(snapshots)
        except BaseException:
            try:
                self._delete_pod()
            except SpeculateError as error:  # its record remains, so `recover` deletes it
                logger.warning("cannot delete the pod %s: %s", name, error)
            raise

    def listen(self, on_connection: ConnectionCallback, port: int) -> int:
        port = int(self.session.call_method("listen", port=port))
        self._listeners[port] = on_connection
        return port

    def prepare_for_command(self) -> None:
        """Update the read-only volumes, to which the host may have added files."""
        self._populate_volumes([volume for volume in self._volumes if volume.is_read_only])
        self._has_pending_changes = True

    def download_changes(self, *, is_idle: bool) -> None:
        selectors = [volume.mount.select_changes for volume in self._writable_volumes]
        has_changed = download_pod_changes(self.session, self._build_mirrors(), selectors)
        self._write_record()
        if not is_idle:
            return
        self._has_pending_changes = False
        if has_changed and not any(volume.mount.lower for volume in self._volumes):
            # This pod builds a base. A snapshot spares the host from uploading it for other pods.
            with suppress(SpeculateError):
                self.snapshot_volumes()

    def snapshot_volumes(self) -> VolumeSnapshots:
        """Upload each volume that commands can write from the pod to the hub."""
        indexes = [volume.index for volume in self._volumes if not volume.is_read_only]
        hub_address = self._cluster.hub.upload_listings([], self._waiter)
        snapshots = self.session.call_method("shelve", hub=hub_address, numbers=indexes)
        return dict(zip(indexes, snapshots, strict=True))

    def get_disconnect_reason(self) -> str | None:
        """Return why the supervisor disconnected, according to the session or the pod's status."""

        def find_reason() -> str | None:
            if self.session.disconnect_reason:
                return self.session.disconnect_reason
            pod = self._cluster.api.get_resource("pods", self.name)
            return pod_status.get_termination_reason(pod, SANDBOX_CONTAINER_NAME)

        try:
            return wait_until(find_reason, _STATUS_TIMEOUT_SECONDS, 0.2)
        except SpeculateError:
            return self.session.disconnect_reason

    def close(self) -> None:
        """Delete the pod. Raise and keep it if it has changes that can still be recovered."""
        must_download = self.is_persistent and self._has_pending_changes
        with self._connections:
            try:
                if must_download:
                    self.session.call_method("stop")
                    self.download_changes(is_idle=True)
                self.session.call_method("end")
            except SpeculateError as error:
                logger.debug("cannot shut down the pod %s: %s", self.name, error)
                if must_download and self._has_pending_changes:
                    self._recover_changes()
        self._delete_pod()

    def _build_mirrors(self) -> list[VolumeMirror]:
        return [_build_mirror(volume) for volume in self._writable_volumes]

    def _recover_changes(self) -> None:
        """Download over a new session, since the pod may have survived a long network outage."""
        self.session.close()
        api, lease = self._cluster.api, self._cluster.timeouts.lease
        try:
            recovery.recover_pod_changes(api, self.name, self._build_mirrors(), lease)
        except recovery.UnresponsivePodError as error:  # it has already had a full lease to respond
            logger.warning("cannot recover the changes in the pod %s: %s", self.name, error)

    def _start_pod(self, snapshots: VolumeSnapshots) -> None:
        cluster, api = self._cluster, self._cluster.api
        is_confined = manifests.is_network_restricted(self._spec.policy)
        job = cluster.hub.ensure_job(self._waiter, is_confined=is_confined)
        self._job_name = job.name
        self._write_record()
        if self.is_persistent:
            cluster.hub.retain_for_pod(self.name)

        manifest = manifests.build_sandbox_pod_manifest(
            self.name, self._spec, self._volumes, cluster.image, job, cluster.timeouts
        )
        pod = self._waiter.retry_on_quota_error(lambda: api.create_resource("pods", manifest))
        pod = self._waiter.wait_until_running(api, pod)
        cluster.image_id = cluster.image_id or pod_status.get_sandbox_image_id(pod)
        self.session = PodSession(api, self.name, cluster.timeouts.lease, self._accept_connection)
        self._connections.callback(self.session.close)

        self._populate_volumes([item for item in self._volumes if item.index not in snapshots])
        if snapshots:
            self._fetch_from_hub([], snapshots)
        if is_confined:
            self._run_with_hub_retry([], lambda hub: verify_network_isolation(self.session, hub))
        self.supervisor = Supervisor(self.session.open_stream("shell"))
        self._connections.callback(self.supervisor.close)
        self.supervisor.start()

    def _write_record(self) -> None:
        api = self._cluster.api
        mirrors = self._build_mirrors() if self.is_persistent else []
        record = recovery.PodRecord(
            api.context, api.namespace, self._job_name, self.name, os.getpid(), mirrors
        )
        if record != self._record:
            recovery.write_pod_record(self._spec.name, record)
            self._record = record

    def _populate_volumes(self, volumes: list[PodVolume]) -> None:
        """Copy the host's files to those of `volumes` that are out of date."""
        listings = {
            volume.index: listing
            for volume in volumes
            if (listing := self._cluster.listing_cache.get_listing(volume)).digest
            != self._populated_digests.get(volume.index)
        }
        if digests := {index: listing.digest for index, listing in listings.items()}:
            contents: VolumeSnapshots = {index: (digest, []) for index, digest in digests.items()}
            self._fetch_from_hub(list(listings.values()), contents)
            self._populated_digests |= digests

    def _fetch_from_hub(self, listings: list[DirectoryListing], contents: VolumeSnapshots) -> None:
        volumes = [(index, *snapshot) for index, snapshot in contents.items()]
        self._run_with_hub_retry(
            listings, lambda hub: self.session.call_method("fill", hub=hub, volumes=volumes)
        )

    def _run_with_hub_retry(
        self, listings: list[DirectoryListing], action: Callable[[HubAddress], object]
    ) -> None:
        """Upload `listings` and call `action`. Repeat both once if the hub is lost meanwhile."""
        hub = self._cluster.hub
        address = None
        try:
            address = hub.upload_listings(listings, self._waiter)
            action(address)
        except SpeculateError:
            if self.session.disconnect_reason or not hub.is_lost_or_replaced(address):
                raise
            action(hub.upload_listings(listings, self._waiter))

    def _accept_connection(self, connection: socket.socket) -> None:
        def route_by_port() -> None:
            port = int.from_bytes(connection.recv(RELAY_PORT_HEADER.size, socket.MSG_WAITALL))
            dispatch_connection(self._listeners.get(port, socket.socket.close), connection)

        start_daemon_thread(route_by_port)

    def _delete_pod(self) -> None:
        self._connections.close()
        self._cluster.api.delete_resource("pods", self.name)
        recovery.delete_pod_record(self._spec.name)
        if self.is_persistent:
            self._cluster.hub.release_for_pod(self.name)


def _build_mirror(volume: PodVolume) -> VolumeMirror:
    mount = volume.mount
    lower = str(mount.lower) if mount.lower else None
    return VolumeMirror(
        volume.index, str(mount.source), lower, [*volume.nested_mounts], mount.get_excluded_paths()
    )
