"""The Kubernetes provider, and the validation of its options."""

import importlib.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from git_speculate.config.options import KubernetesOptions, Options, SandboxOptions
from git_speculate.sandboxes.kubernetes import recovery
from git_speculate.sandboxes.kubernetes.api_client import KubernetesClient
from git_speculate.sandboxes.kubernetes.cluster import ClusterContext, HubClient
from git_speculate.sandboxes.kubernetes.manifests import MAX_HUB_LIFETIME_SECONDS, PodTimeouts
from git_speculate.sandboxes.kubernetes.pod_sandbox import PodSandbox
from git_speculate.sandboxes.podman.sidecar import FALLBACK_PYTHON_IMAGE
from git_speculate.sandboxes.protocol import SANDBOX_WORKSPACE, Platform, Policy, SandboxSpec
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import parse_duration

_ENFORCED = frozenset(["network=none", "network=filtered", "cpus", "memory"])
_MIN_LEASE_SECONDS = 5


class KubernetesProvider:
    """A provider that runs each sandbox in a pod. Races that share it also share its uploads."""

    name = "kubernetes"
    sandboxes_expire = True

    def __init__(self, options: SandboxOptions | None = None) -> None:
        self.options = options or SandboxOptions()
        self._cluster: ClusterContext | None = None
        self._prepared_options: SandboxOptions | None = None
        self._prepare_lock = threading.Lock()
        self._close_cluster: Callable[[], object] = lambda: None

    def configure(self, options: SandboxOptions) -> None:
        self.options = options

    def prepare(self, checkout: Path, progress: Callable[[str], None]) -> Platform:
        """Start the hub and one probe pod, so that errors are reported before a race starts."""
        with self._prepare_lock:
            if self._cluster is None or self._prepared_options != self.options:
                self._initialize_cluster(progress)
        cluster = self._cluster
        assert cluster
        return Platform(
            lambda: cluster.image_id,
            SANDBOX_WORKSPACE,
            layers=True,
            remote=True,
            enforces=_ENFORCED,
        )

    def open(self, spec: SandboxSpec) -> PodSandbox:
        assert self._cluster, "call `prepare` before `open`"
        return PodSandbox(self._cluster, spec)

    def remove(self, name: str) -> None:
        """Download the changes of the sandbox `name` to its recorded mirrors; delete its pod."""
        if not (record := recovery.read_pod_record(name)):
            return
        _check_prerequisites()
        lease = _parse_timeouts(self.options.kubernetes).lease
        with closing(KubernetesClient(record.context, record.namespace)) as api:
            if record.mirrors:
                recovery.recover_pod_changes(api, record.pod, record.mirrors, lease)
            api.delete_resource("pods", record.pod)
            recovery.delete_pod_record(name)
            if record.is_orphaned and not recovery.has_recoverable_pods(record.job):
                api.delete_resource("jobs", record.job)

    def close(self) -> None:
        """Delete the hub. That also happens on garbage collection and at process exit."""
        self._close_cluster()
        self._cluster = None

    def _initialize_cluster(self, progress: Callable[[str], None]) -> None:
        self.close()
        self._cluster = cluster = _connect_to_cluster(self.options, progress)
        self._close_cluster = weakref.finalize(self, cluster.close)
        recovery.delete_expired_pod_records()
        race_options = Options(sandbox=self.options)
        policy = Policy(race_options.network, self.options.cpus, race_options.parsed.memory)
        progress(f"starting pods in the namespace {cluster.api.namespace}")
        probe = SandboxSpec(f"speculate-probe-{os.urandom(5).hex()}", "/", [], policy)
        try:
            self.open(probe).close()
        except BaseException:
            self.close()
            raise
        cluster.api.retry_timeout = cluster.timeouts.lease  # only once the cluster has responded
        self._prepared_options = self.options


def _connect_to_cluster(options: SandboxOptions, progress: Callable[[str], None]) -> ClusterContext:
    if error_message := _get_unsupported_option_error(options):
        raise SpeculateError("usage", f"--sandbox kubernetes {error_message}")
    _check_prerequisites()
    settings, image = options.kubernetes, str(options.image)
    timeouts = _parse_timeouts(settings)
    api = KubernetesClient(settings.context, settings.namespace)
    images = [settings.keeper_image] if settings.keeper_image else [image, FALLBACK_PYTHON_IMAGE]
    return ClusterContext(api, HubClient(api, images, timeouts), image, timeouts, progress)


def _get_unsupported_option_error(options: SandboxOptions) -> str | None:
    """Return the error for the first of `options` that requires a local sandbox, if any."""
    if options.containerfile:
        return "cannot build an image; push yours to a registry, and name it with --image"
    if not options.image:
        return "needs --image NAME, an image with sh and git that the cluster can pull"
    if options.network == "host":
        return "cannot share this machine's network; use --network filtered or open"
    if options.lend:
        return "cannot lend this machine's directories; install dependencies with --setup"
    if options.workspace == "plain":
        return "downloads only changed files, so it has no plain workspaces; drop --workspace"
    if any(mount.endswith(":rw") for mount in options.mounts):
        return "copies a mount to each pod, so it cannot be shared for writing; drop :rw"
    return None


def _parse_timeouts(options: KubernetesOptions) -> PodTimeouts:
    seconds = {}
    for name in PodTimeouts._fields:
        min_seconds = _MIN_LEASE_SECONDS if name == "lease" else 1
        try:
            seconds[name] = parse_duration(getattr(options, name))
            if not min_seconds <= seconds[name] <= MAX_HUB_LIFETIME_SECONDS:
                raise ValueError(f"it must be from {min_seconds}s to 7 days")
        except ValueError as error:
            raise SpeculateError("config", f"sandbox.kubernetes.{name}: {error}") from None
    return PodTimeouts(**seconds)


def _check_prerequisites() -> None:
    if sys.platform != "linux":
        raise SpeculateError("sandbox", "--sandbox kubernetes needs a coordinator on Linux")
    if not importlib.util.find_spec("websockets"):
        hint = "run `pipx install --force '.[kubernetes]'` in a clone of git-speculate"
        raise SpeculateError("sandbox", f"--sandbox kubernetes needs websockets; {hint}")
