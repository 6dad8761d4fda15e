"""A client of the Kubernetes API through `kubectl proxy`, which handles authentication."""

import http.client
import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

lazy from websockets.exceptions import InvalidStatus, WebSocketException
lazy from websockets.sync.client import ClientConnection, connect
lazy from websockets.typing import Subprotocol

from git_speculate.util.cancellation import Deadline, wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import truncate_line

logger = get_logger(__name__)

_API_GROUP_PATHS = frozendict(
    pods="/api/v1", jobs="/apis/batch/v1", networkpolicies="/apis/networking.k8s.io/v1"
)
_RESPONSE_TIMEOUT_SECONDS = 30
_KUBECTL_TIMEOUT_SECONDS = 120  # it may wait for an interactive login
_STDIN_CHANNEL = b"\0"
_STDOUT_CHANNEL = b"\1"
_NAMESPACE_PATTERN = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_SERVICE_ACCOUNT_NAMESPACE_PATH = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# The socket has the user's permissions, so the proxy exits when its stdin closes, as when we die.
_PROXY_SCRIPT = """
directory=$1
shift
("$@" --unix-socket "$directory/api" --reject-paths '^$' </dev/null & proxy=$!
	{ read -r _ <&3; kill $proxy; } &
	wait $proxy) 3<&0
rm -rf "$directory"
"""
# By default, kubectl takes 45 s to detect a dead connection.
_KEEPALIVE_ENV = frozendict(HTTP2_READ_IDLE_TIMEOUT_SECONDS="5", HTTP2_PING_TIMEOUT_SECONDS="10")
_DISABLED_LOGGER = logging.Logger("websockets", logging.CRITICAL + 1)


class KubernetesApiError(SpeculateError):
    """A failed request. `status` is the HTTP status, or 0 if the API server is unreachable."""

    def __init__(self, status: int, message: str, server_message: str = "") -> None:
        super().__init__("sandbox", message)
        self.status = status
        self.server_message = server_message

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


class KubernetesClient:
    """A thread-safe client for one namespace. It retries transient errors for `retry_timeout` s."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        if not shutil.which("kubectl"):
            raise SpeculateError("sandbox", "--sandbox kubernetes needs kubectl; install it")
        self.context, self.namespace = _resolve_context_and_namespace(context, namespace)
        context_option = [f"--context={self.context}"] if self.context else []
        self.kubectl_command = ["kubectl", *context_option, f"--namespace={self.namespace}"]
        self.retry_timeout = 0.0
        self._lock = threading.Lock()
        self._proxy: subprocess.Popen[bytes] | None = None
        self._socket_path = ""
        self._is_closed = False

    def get_resource(self, kind: str, name: str) -> Any:
        """Return the resource `name`, or None if it does not exist."""
        return self._send_request("GET", self._build_path(kind, name), ignored_status=404)

    def list_resources(self, kind: str, selector: str = "") -> Any:
        return self._send_request("GET", self._build_path(kind, labelSelector=selector))["items"]

    def wait_for_pod_change(self, pod: Any) -> Any:
        """Return `pod` after its next change or after one second, or None if it was deleted."""
        name, version = pod["metadata"]["name"], pod["metadata"]["resourceVersion"]
        query = {"fieldSelector": f"metadata.name={name}", "resourceVersion": version}
        path = self._build_path("pods", watch=1, timeoutSeconds=1, **query)
        if (event := self._send_request("GET", path)) is None:
            return pod
        if event["type"] == "MODIFIED":
            return event["object"]
        time.sleep(0.2)  # if `version` is too old to watch from, this falls back to polling
        return self.get_resource("pods", name)

    def create_resource(self, kind: str, manifest: dict[str, Any]) -> Any:
        """Create a resource. Names are unique, so a conflict means that a response was lost."""
        created = self._send_request("POST", self._build_path(kind), manifest, ignored_status=409)
        return created or self.get_resource(kind, manifest["metadata"]["name"])

    def dry_run_create(self, kind: str, manifest: dict[str, Any]) -> None:
        """Raise the error that `create_resource` would raise, without creating anything."""
        self._send_request("POST", self._build_path(kind, dryRun="All"), manifest)

    def delete_resource(self, kind: str, name: str) -> None:
        """Delete without a grace period, which would keep a pod until its lost node returns."""
        options = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
        self._send_request("DELETE", self._build_path(kind, name), options, ignored_status=404)

    @contextmanager
    def open_exec_stream(
        self, pod_name: str, container_name: str, command: list[str], read_timeout: float
    ) -> Iterator[PodExecStream]:
        """Run `command` in a container. A read ends after `read_timeout` seconds without data."""
        path = self._build_path(
            "pods", f"{pod_name}/exec", container=container_name, command=command, stdin=1, stdout=1
        )
        with self._connect_to_proxy() as connection:
            try:
                websocket = connect(
                    f"ws://localhost{path}",
                    sock=connection,
                    subprotocols=[Subprotocol(f"v{n}.channel.k8s.io") for n in (5, 4)],
                    compression=None,
                    open_timeout=_RESPONSE_TIMEOUT_SECONDS,
                    ping_interval=None,  # the API server answers pings even for a lost node
                    max_size=None,
                    logger=_DISABLED_LOGGER,
                )
            except InvalidStatus as error:
                response = error.response
                raise self._build_response_error(response.status_code, response.body) from None
            except (WebSocketException, OSError, EOFError) as error:
                raise self._build_connection_error(str(error)) from None
            with websocket, closing(PodExecStream(websocket, read_timeout)) as stream:
                yield stream

    def close(self) -> None:
        self._is_closed = True
        self._stop_proxy()

    def _build_path(self, kind: str, name: str = "", **query: object) -> str:
        path = f"{_API_GROUP_PATHS[kind]}/namespaces/{self.namespace}/{kind}/{quote(name)}"
        return f"{path.rstrip('/')}?{urlencode(query, doseq=True)}"

    def _send_request(
        self, method: str, path: str, body: object = None, ignored_status: int | None = None
    ) -> Any:
        """Return the decoded response, or None if it is empty or its status is `ignored_status`."""
        deadline = Deadline(self.retry_timeout)
        while True:
            try:
                return self._send_request_once(method, path, body)
            except KubernetesApiError as error:
                if error.status == ignored_status:
                    return None
                if not error.is_transient or deadline.has_expired():
                    raise
                logger.debug("retrying %s %s: %s", method, path, error)
            time.sleep(0.5)

    def _send_request_once(self, method: str, path: str, body: object) -> Any:
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = self._connect_to_proxy()
            text = None if body is None else json.dumps(body)
            try:
                connection.request(method, path, text, {"Content-Type": "application/json"})
                response = connection.getresponse()
                is_stream = "watch=1" in path and response.status == 200
                content = response.readline() if is_stream else response.read()
            except (OSError, http.client.HTTPException) as error:
                raise self._build_connection_error(str(error)) from None
        logger.debug("%s %s: status %d", method, path, response.status)
        if response.status >= 300:
            raise self._build_response_error(response.status, content)
        return json.loads(content) if content else None

    def _connect_to_proxy(self) -> socket.socket:
        with self._lock:
            if self._is_closed:
                raise SpeculateError("sandbox", "the connection to the cluster has been closed")
            if not self._proxy or self._proxy.poll() is not None:
                self._start_proxy()
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        try:
            connection.connect(self._socket_path)
        except OSError as error:
            connection.close()
            raise self._build_connection_error(str(error)) from None
        return connection

    def _start_proxy(self) -> None:
        self._stop_proxy()
        logger.debug("starting %s proxy", " ".join(self.kubectl_command))
        # Under TMPDIR, the socket's path could exceed the limit of 108 bytes.
        directory = tempfile.mkdtemp(prefix="git-speculate-kube-", dir="/tmp")
        self._socket_path = f"{directory}/api"
        with tempfile.TemporaryFile() as stderr:
            self._proxy = proxy = subprocess.Popen(
                ["/bin/sh", "-c", _PROXY_SCRIPT, "sh", directory, *self.kubectl_command, "proxy"],
                env={**_KEEPALIVE_ENV, **os.environ},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,  # it must survive Ctrl-C, so that changes are downloaded
            )
            timeout = _KUBECTL_TIMEOUT_SECONDS
            wait_until(
                lambda: self._is_proxy_listening() or proxy.poll() is not None, timeout, 0.01
            )
            if not self._is_proxy_listening():
                stderr.seek(0)
                output = stderr.read().decode(errors="replace")
                raise self._build_connection_error(output or f"no kubectl proxy within {timeout}s")

    def _is_proxy_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
            return connection.connect_ex(self._socket_path) == 0

    def _stop_proxy(self) -> None:
        if (proxy := self._proxy) and proxy.stdin:
            proxy.stdin.close()
            try:
                proxy.wait(_RESPONSE_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                logger.warning("kubectl proxy ignored SIGTERM; killing it")
                os.killpg(proxy.pid, signal.SIGKILL)
                proxy.wait()
                shutil.rmtree(os.path.dirname(self._socket_path), ignore_errors=True)

    def _build_response_error(self, status: int, body: bytes | bytearray) -> KubernetesApiError:
        cause = (body or b"").decode(errors="replace")
        with suppress(ValueError, KeyError, TypeError):
            cause = json.loads(cause)["message"]
        cause = truncate_line(cause, 600)
        if status >= 500 or status == 401:
            return self._build_connection_error(cause or f"status {status}", status)
        message = f"the cluster rejected a request: {cause}"
        if status == 403 and re.search(r" cannot \w+ resource |^$", cause):
            message = f"missing RBAC permission: {cause}; ask for the Role in docs/kubernetes.md"
        return KubernetesApiError(status, message, cause)

    def _build_connection_error(self, cause: str, status: int = 0) -> KubernetesApiError:
        hint = f"check `{' '.join(self.kubectl_command)} get pods`"
        message = f"cannot use the cluster: {truncate_line(cause, 400)}; {hint}"
        return KubernetesApiError(status, message)


class PodExecStream:
    """The standard input and output of a command in a container."""

    def __init__(self, websocket: ClientConnection, read_timeout: float) -> None:
        self._websocket = websocket
        self._read_timeout = read_timeout
        self._read_buffer = bytearray()

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer if the connection has closed or timed out."""
        with suppress(WebSocketException, OSError):
            while len(self._read_buffer) < size:
                message = self._websocket.recv(self._read_timeout, decode=False)
                if message[:1] == _STDOUT_CHANNEL:
                    self._read_buffer += message[1:]
        data = bytes(self._read_buffer[:size])
        del self._read_buffer[:size]
        return data

    def write(self, data: bytes) -> None:
        try:
            self._websocket.send(_STDIN_CHANNEL + data)
        except WebSocketException:
            raise BrokenPipeError from None

    def close(self) -> None:
        """Close without the closing handshake, which would block on a dead connection."""
        with suppress(OSError):
            self._websocket.socket.shutdown(socket.SHUT_RDWR)


def _resolve_context_and_namespace(
    context: str | None, namespace: str | None
) -> tuple[str | None, str]:
    """Resolve the defaults once, so that `kubectl config use-context` cannot redirect a race."""
    command = ["kubectl", "config", "view", "--minify", "--output=json"]
    command += [f"--context={context}"] if context else []
    timeout = _KUBECTL_TIMEOUT_SECONDS
    try:
        process = subprocess.run(command, input=b"", capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        message = f"`{' '.join(command)}` timed out after {timeout}s; check your kubeconfig"
        raise SpeculateError("sandbox", message) from None
    logger.debug("%s: status %d", " ".join(command), process.returncode)
    if process.returncode == 0:
        entry = json.loads(process.stdout)["contexts"][0]
        context = entry["name"]
        namespace = namespace or entry["context"].get("namespace") or "default"
    elif not context and _SERVICE_ACCOUNT_NAMESPACE_PATH.exists():
        # This process runs in a pod, so kubectl uses that pod's service account.
        namespace = namespace or _SERVICE_ACCOUNT_NAMESPACE_PATH.read_text()
    else:
        cause = truncate_line(process.stderr.decode(errors="replace")).removeprefix("error: ")
        hint = "set sandbox.kubernetes.context to one of `kubectl config get-contexts`"
        raise SpeculateError("config", f"kubectl has no usable context: {cause}; {hint}")
    if not _NAMESPACE_PATTERN.fullmatch(namespace):
        raise SpeculateError("config", f"{namespace!r} is not a valid namespace name")
    return context, namespace
