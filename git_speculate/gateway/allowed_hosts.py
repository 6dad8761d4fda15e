"""The allowed hosts: from --allow, from package index settings, and learned on the baseline."""

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import platformdirs

from git_speculate.agents.routes import NO_REQUEST_PATTERN, Route
from git_speculate.config.options import Options
from git_speculate.gateway.access_rules import HostAddress, HostList
from git_speculate.gateway.proxy_environment import has_upstream_proxy
from git_speculate.toolchains.package_indexes import find_package_indexes
from git_speculate.util.cancellation import Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import write_file_atomically
from git_speculate.util.logs import get_logger
from git_speculate.util.text import truncate_line

logger = get_logger(__name__)

# npm's registry has its account API under /-/. The POST is a git fetch.
_DOWNLOAD_REQUEST_PATTERN = r"(GET|HEAD) (?!/-/).*|POST .*/git-upload-pack"
# How long after the baseline starts a candidate's connection waits for it to reach the same host.
_BASELINE_WAIT_SECONDS = 20


class NetworkSettings(NamedTuple):
    """The user's network settings, which apply to all sandboxes."""

    allowed_hosts: list[str]  # entries for a HostList
    index_routes: list[Route]  # those that need a token, the longest URL first
    has_proxy: bool

    @property
    def local_servers(self) -> list[HostAddress]:
        """The allowed addresses on the host's localhost, one for each port."""
        addresses = HostList(self.allowed_hosts).exact_addresses
        return list({server.port: server for server in addresses if server.is_localhost}.values())


def read_network_settings(allow_entries: Iterable[str]) -> NetworkSettings:
    hosts = list(allow_entries)
    try:
        HostList(hosts)
    except ValueError as error:
        cause = f"--allow {truncate_line(str(error))!r} is not a host"
        raise SpeculateError("usage", f"{cause}; write HOST, HOST:PORT or *.SUFFIX") from None
    for entry in hosts:
        if entry.lower() in ("localhost", "127.0.0.1", "[::1]"):
            raise SpeculateError("usage", f"--allow {entry} needs a port; write {entry}:PORT")

    routes = []
    for url, authorization in find_package_indexes():
        with suppress(SpeculateError, ValueError):  # the package manager rejects that URL too
            headers = {"Authorization": authorization} if authorization else {}
            route = Route(url, (), NO_REQUEST_PATTERN, _DOWNLOAD_REQUEST_PATTERN, headers)
            hosts.append(format_route_host(route))
            if authorization:
                routes.append(route)
    routes.sort(key=lambda route: len(route.url), reverse=True)
    logger.debug("allowed hosts: %s", hosts)
    return NetworkSettings(hosts, routes, has_upstream_proxy(os.environ))


def format_route_host(route: Route) -> str:
    """Return the HostList entry for `route`. Raise ValueError if its host is invalid."""
    return str(HostAddress.parse(HostAddress(*route.address).host_and_port))


class _HostRecord(msgspec.Struct):
    """The hosts that one command reached in its last run, and the commit of that run."""

    commit: str = ""
    hosts: list[str] = []


class LearnedHosts:
    """The hosts that `setup` and the validation reached on the baseline. Thread-safe.

    A cached base runs no `setup`, so the hosts are cached too. Like a base, a record belongs to
    one checkout and one `setup` command, and the next run replaces it.
    """

    def __init__(
        self, checkout: Path, options: Options, baseline_commit: str, can_learn: bool
    ) -> None:
        self.can_learn = can_learn
        self._baseline_commit = baseline_commit
        self._cache_keys = {
            "setup": (checkout, options.setup),
            "baseline": (checkout, options.setup, options.validate),
        }
        self._condition = threading.Condition()
        self._hosts_by_purpose: dict[str, set[str]] = {}  # loaded on first use
        self._wait_deadline: Deadline | None = None  # set while the baseline is validated

    def mark_baseline_started(self) -> None:
        """Record that the baseline's validation starts, concurrently with the candidates."""
        with self._condition:
            if self.can_learn and self._wait_deadline is None:
                self._wait_deadline = Deadline(_BASELINE_WAIT_SECONDS)
                if self._read_record("baseline").commit != self._baseline_commit:
                    self._hosts_by_purpose["baseline"] = set()

    def mark_baseline_finished(self) -> None:
        with self._condition:
            self._wait_deadline = None
            self._condition.notify_all()

    def add_host(self, purpose: str, host: str) -> None:
        with self._condition:
            self._get_hosts(purpose).add(host)
            self._condition.notify_all()

    def save_hosts(self, purpose: str, hosts: Iterable[str]) -> None:
        """Cache the `hosts` that the finished command for `purpose` reached."""
        path = self._get_record_path(purpose)
        with self._condition:
            previous, hosts = self._read_record(purpose), set(hosts)
            if purpose == "baseline" and previous.commit == self._baseline_commit:
                hosts.update(previous.hosts)  # this run may have been interrupted
            self._hosts_by_purpose[purpose] = hosts
            try:
                if hosts:
                    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                    record = _HostRecord(self._baseline_commit, sorted(hosts))
                    write_file_atomically(path, msgspec.json.encode(record))
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:  # a later race then blocks the host, and reports that
                logger.debug("cannot cache the learned hosts in %s: %s", path, error)

    def __contains__(self, address: object) -> bool:
        """Look up `address`, waiting for it while the baseline's validation has just started."""
        assert isinstance(address, HostAddress)
        with self._condition:
            while not any(str(address) in self._get_hosts(purpose) for purpose in self._cache_keys):
                if not self._wait_deadline or self._wait_deadline.has_expired():
                    return False
                self._condition.wait(self._wait_deadline.remaining_seconds)
            return True

    def _get_hosts(self, purpose: str) -> set[str]:
        if purpose not in self._hosts_by_purpose:
            self._hosts_by_purpose[purpose] = set(self._read_record(purpose).hosts)
        return self._hosts_by_purpose[purpose]

    def _get_record_path(self, purpose: str) -> Path:
        name = hashlib.sha256(ascii(self._cache_keys[purpose]).encode()).hexdigest()[:32]
        return platformdirs.user_cache_path("git-speculate") / "hosts" / name

    def _read_record(self, purpose: str) -> _HostRecord:
        try:
            return msgspec.json.decode(
                self._get_record_path(purpose).read_bytes(), type=_HostRecord
            )
        except OSError, msgspec.DecodeError:
            return _HostRecord()
