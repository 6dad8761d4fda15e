"""Requests to the Podman service, with timeouts and cancellation."""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from urllib.parse import quote

lazy from podman import PodmanClient
lazy from podman.errors import APIError

from git_speculate.sandboxes.podman.installation import find_podman_socket
from git_speculate.sandboxes.protocol import SandboxSpec
from git_speculate.util.cancellation import Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.locks import lock_path
from git_speculate.util.logs import get_logger

logger = get_logger(__name__)

_API_VERSION = "4.0.0"
# The first create can copy a whole image: with keep-id, or with the vfs storage driver.
_REQUEST_TIMEOUT_SECONDS = 600
_ATTACH_TIMEOUT_SECONDS = 60
# While a request is pending, pings distinguish a slow request from a hung service.
_PING_INTERVAL_SECONDS = 2
_PING_TIMEOUT_SECONDS = 20
_CANCELLED_PING_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.5
_REMOVAL_RETRY_SECONDS = 5


class BackgroundCall[T](Future[T]):
    """A call of `action` on a daemon thread. An executor's thread would block process exit."""

    def __init__(self, action: Callable[[], T]) -> None:
        super().__init__()
        self.thread = threading.Thread(target=self._call, args=[action], name="podman", daemon=True)
        self.thread.start()

    def _call(self, action: Callable[[], T]) -> None:
        try:
            self.set_result(action())
        except Exception as error:
            self.set_exception(error)


class PodmanService:
    """A thread-safe client of the local Podman service. Its methods raise SpeculateError.

    Requests run on daemon threads, so that a caller can abandon one. While a request is pending,
    the caller's `on_poll` runs twice a second, and cancels the wait by raising.
    """

    def __init__(self) -> None:
        self._launches: dict[str, Future[socket.socket]] = {}  # abandoned ones, by container name
        socket_path = BackgroundCall(find_podman_socket)
        self._client_class = PodmanClient  # the slow import overlaps the service's start
        self._socket_path = socket_path.result()

    @property
    def timeout_hint(self) -> str:
        return f"check `podman --url unix://{self._socket_path} info`, or restart that service"

    def request[T](
        self,
        operation: str,
        action: Callable[[PodmanClient], T],
        on_poll: Callable[[], None] = lambda: None,
        timeout: float | None = None,
    ) -> T:
        """Return `action(client)`. `timeout` limits the seconds without data from the service."""
        call = BackgroundCall(partial(self._send_request, operation, action, timeout))
        return self.wait_for_result(operation, call, on_poll)

    def wait_for_result[T](
        self, operation: str, call: BackgroundCall[T], on_poll: Callable[[], None] = lambda: None
    ) -> T:
        """Return the result of `call`, or raise once the service fails to answer a ping."""
        check_service = self.create_ping_check(operation)
        while not wait([call], _POLL_SECONDS).done:
            on_poll()
            check_service()
        call.thread.join()
        return call.result()

    def create_ping_check(self, operation: str) -> Callable[[], None]:
        """Return a function to poll during `operation`, which raises if the service is hung."""
        return partial(next, self._send_pings(operation, _PING_TIMEOUT_SECONDS))

    def create_stream_watchdog(self, spec: SandboxSpec) -> Callable[[], None]:
        """Return a function that raises if `spec` is cancelled and the service is hung.

        Cancellation alone must not end a command: a cancelled agent's conversation is still saved.
        """
        pings = self._send_pings(f"attach to {spec.name}", _CANCELLED_PING_TIMEOUT_SECONDS)

        def check_service() -> None:
            try:
                spec.check_cancelled()
            except Exception:
                next(pings)

        return check_service

    def launch_container(
        self, container_spec: Mapping[str, Any], on_poll: Callable[[], None]
    ) -> socket.socket:
        """Create and start a container. Return a connection to its standard streams."""
        name = container_spec["name"]
        launch = BackgroundCall(partial(self._create_and_attach, container_spec))
        try:
            return self.wait_for_result(f"launch container {name}", launch, on_poll)
        except BaseException:
            self._launches[name] = launch
            launch.add_done_callback(
                lambda _: None if launch.exception() else launch.result().close()
            )
            raise

    def remove_container(self, name: str) -> None:
        """Kill and remove the container `name` and its sidecars, if it exists."""
        operation = f"remove container {name}"
        if launch := self._launches.get(name):  # it could create the container after the removal
            self.wait_for_result(operation, BackgroundCall(launch.exception))
            self._launches.pop(name, None)

        def send_remove(client: PodmanClient) -> None:
            client.api.params = {"timeout": 0, "depend": True}  # `remove` has no such arguments
            deadline = Deadline(_REMOVAL_RETRY_SECONDS)
            while True:
                try:
                    client.containers.remove(name, force=True)
                    return
                except APIError as error:  # Podman 4.3 fails to kill a container that is exiting
                    if error.status_code == 404:
                        return
                    if not error.status_code or deadline.has_expired():
                        raise
                    logger.debug("%s is still exiting, so retrying: %s", name, error.explanation)
                    time.sleep(0.005)

        self.request(operation, send_remove)

    def open_stream(self, path: str, body: str = "") -> socket.socket:
        """POST `body` to `path` and return the upgraded connection, which podman-py cannot do."""
        request = (
            f"POST /v{_API_VERSION}/libpod{path} HTTP/1.1\r\n"
            "Host: podman\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
            f"Content-Length: {len(body.encode())}\r\n\r\n{body}"
        )
        start_time = time.monotonic()
        with ExitStack() as on_error:
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            try:
                connection.settimeout(_ATTACH_TIMEOUT_SECONDS)
                connection.connect(str(self._socket_path))
                connection.sendall(request.encode())
                # Unbuffered, since the stream's data follows the headers.
                with connection.makefile("rb", buffering=0) as response:
                    status = response.readline().decode().strip()
                    while response.readline().strip():
                        pass
            except OSError as error:
                raise self._build_error(f"POST {path}", error, _ATTACH_TIMEOUT_SECONDS) from None
            logger.debug("POST %s: %s in %.3fs", path, status, time.monotonic() - start_time)
            if not status.startswith(("HTTP/1.1 101", "HTTP/1.1 200")):
                raise SpeculateError("sandbox", f"the container is not running ({status})")
            on_error.pop_all()
        return connection

    def _send_pings(self, operation: str, timeout: float) -> Iterator[None]:
        """Ping the service periodically. No iteration blocks; one raises after a failed ping."""
        send = partial(self._send_request, f"ping during {operation}", PodmanClient.ping, timeout)
        while True:
            interval = Deadline(_PING_INTERVAL_SECONDS)
            while not interval.has_expired():
                yield
            ping = BackgroundCall(send)
            while not ping.done():
                yield
            ping.result()

    def _create_and_attach(self, container_spec: Mapping[str, Any]) -> socket.socket:
        name = container_spec["name"]

        def send_create(client: PodmanClient) -> None:
            # `containers.create` lacks fields that we set, and adds a request to inspect.
            body = json.dumps(container_spec)
            client.api.post("/containers/create", data=body).raise_for_status()

        def send_start(client: PodmanClient) -> None:
            client.containers.prepare_model({"Id": name}).start()

        # Two concurrent creates with keep-id, even from different races, crash Podman 4.3,
        # since libsubid is not thread-safe.
        with lock_path(self._socket_path.parent) if "userns" in container_spec else nullcontext():
            self._send_request(f"create container {name}", send_create)
        self._send_request(f"start container {name}", send_start)
        return self.open_stream(f"/containers/{name}/attach?stream=1&stdin=1&stdout=1&stderr=1")

    def _send_request[T](
        self,
        operation: str,
        action: Callable[[PodmanClient], T],
        timeout: float | None = None,
        can_retry: bool = True,
    ) -> T:
        """Call `action` with a client of its own, whose session parameters it may change."""
        timeout = timeout or _REQUEST_TIMEOUT_SECONDS
        url = f"http+unix://{quote(str(self._socket_path), safe='')}"
        try:
            with self._client_class(base_url=url, version=_API_VERSION, timeout=timeout) as client:
                client.api.hooks["response"].append(_log_response)
                return action(client)
        except SpeculateError:
            raise
        except Exception as error:  # podman-py lets the errors of requests and urllib3 through
            if isinstance(error, APIError) and error.status_code:
                raise SpeculateError("sandbox", f"Podman: {error.explanation}") from None
            failure = self._build_error(operation, error, timeout)
            if not can_retry or not isinstance(error, OSError) or _is_timeout(error):
                raise failure from None
        self._socket_path = find_podman_socket()  # the service exits when idle, and can crash
        return self._send_request(operation, action, timeout, can_retry=False)

    def _build_error(self, operation: str, error: Exception, timeout: float) -> SpeculateError:
        cause = f"within {timeout:g}s" if _is_timeout(error) else f"({error.__cause__ or error})"
        message = f"the Podman service did not respond to `{operation}` {cause}"
        logger.debug("%s", message)
        return SpeculateError("sandbox", f"{message}; {self.timeout_hint}")


def _is_timeout(error: BaseException | None) -> bool:
    return isinstance(error, TimeoutError) or (error is not None and _is_timeout(error.__context__))


def _log_response(response: Any, **_: object) -> None:
    request, seconds = response.request, response.elapsed.total_seconds()
    path = request.path_url.partition("?")[0]  # a build's query can contain a proxy's password
    logger.debug("%s %s: %s in %.3fs", request.method, path, response.status_code, seconds)
