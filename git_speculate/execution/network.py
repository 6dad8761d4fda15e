"""Connects a race's sandboxes to the gateway, each under the access rules of its role."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

lazy import certifi

from git_speculate.agents.protocol import Launch
from git_speculate.agents.routes import Route
from git_speculate.config.options import Options
from git_speculate.execution.events import Events
from git_speculate.execution.journal import Journal
from git_speculate.execution.runtime import Runtime
from git_speculate.gateway.access_rules import (
    AccessLevel,
    AccessRules,
    HostAddress,
    HostBlockedError,
    HostList,
)
from git_speculate.gateway.allowed_hosts import LearnedHosts, format_route_host
from git_speculate.gateway.metering import PriceTable
from git_speculate.gateway.proxy import SandboxProxy
from git_speculate.gateway.proxy_environment import build_ca_bundle_env, build_gateway_proxy_env
from git_speculate.gateway.traffic import MeteredUsage, TrafficRecorder
from git_speculate.race.transitions.attempts import record_blocked_hosts
from git_speculate.sandboxes.protocol import ListeningSandbox, Sandbox
from git_speculate.util.errors import SpeculateError
from git_speculate.util.mounts import Mount
from git_speculate.util.network_environment import read_custom_ca_bundle
from git_speculate.util.text import encode_text, format_list
from git_speculate.workspaces.protocol import WorkspaceRole

_CA_BUNDLE_TARGET = "/etc/speculate-ca.pem"
_BASELINE_PURPOSES = ("setup", "baseline")


class GatewayPolicy(NamedTuple):
    """The gateway's settings for one command."""

    rules: AccessRules
    traffic: TrafficRecorder
    optional_hosts: HostList  # blocking one of these is not reported


class RaceNetwork:
    """The network of a race's sandboxes. A connection belongs to the thread that opened it."""

    def __init__(
        self,
        runtime: Runtime,
        options: Options,
        learned_hosts: LearnedHosts,
        scratch_directory: Path,
        journal: Journal | None,
        events: Events,
    ) -> None:
        self.runtime = runtime
        self.learned_hosts = learned_hosts
        self.connections: dict[str, GatewayConnection] = {}  # by sandbox name
        self.has_baseline_connected = False  # or has tried to
        self._options = options
        self._mode = options.network
        self._directory = scratch_directory / "_network"
        self._journal = journal
        self._events = events
        self._lock = threading.Lock()
        self._has_written_files = False
        self._warning_keys: set[object] = set()
        self._ca_bundle: Path | None = None

    def prepare_mounts(self, role: WorkspaceRole) -> list[Mount]:
        """Return the mounts of the CA bundle and of the agents' managed settings for `role`."""
        with self._lock:
            if not self._has_written_files:
                self._write_files()
                self._has_written_files = True
        if not self.runtime.platform.workdir:  # its commands see the host's own files
            return []
        mounts = [Mount(self._ca_bundle, _CA_BUNDLE_TARGET)] if self._ca_bundle else []
        if role.purpose not in _BASELINE_PURPOSES:
            roots = {Path(*Path(path).parts[1:3]) for path in self.runtime.agent_policy}
            mounts += [Mount(self._directory / root, f"/{root}") for root in sorted(roots)]
        return mounts

    def connect_sandbox(self, name: str, sandbox: Sandbox, role: WorkspaceRole) -> None:
        is_learning = self.is_learning(role)
        if is_learning and role.purpose == "baseline":
            self.learned_hosts.mark_baseline_started()
        settings = self.runtime.network
        rules = AccessRules(
            access_level=self._get_access_level(role),
            allowed_hosts=HostList(settings.allowed_hosts),
            learned_hosts=() if is_learning else self.learned_hosts,
            model_hosts=self.runtime.model_hosts,
            routes=settings.index_routes,
        )
        connection = self.connections[name] = GatewayConnection(self, sandbox, role, rules)
        if self._ca_bundle:
            path = _CA_BUNDLE_TARGET if self.runtime.platform.workdir else str(self._ca_bundle)
            connection.env |= build_ca_bundle_env(path)
        if self._mode == "none" or not connection.has_gateway:
            return
        if self._mode == "filtered" or settings.index_routes or settings.has_proxy:
            connection.env |= connection.start_proxy()
        for server in settings.local_servers:
            connection.forward_port(server)

    def disconnect_sandbox(self, name: str) -> None:
        if not (connection := self.connections.pop(name, None)):
            return
        connection.close()
        purpose = connection.role.purpose
        if purpose == "baseline" and connection.has_connected:
            self.has_baseline_connected = True
        if self.is_learning(connection.role):
            self.learned_hosts.save_hosts(purpose, connection.reached_hosts)
            if purpose == "baseline":
                self.learned_hosts.mark_baseline_finished()

    def is_learning(self, role: WorkspaceRole) -> bool:
        """Return whether the hosts that `role` reaches become allowed for the candidates."""
        is_on_baseline = role.purpose in _BASELINE_PURPOSES
        return self._mode == "filtered" and is_on_baseline and self.learned_hosts.can_learn

    def report_blocked_hosts(self, role: WorkspaceRole, hosts: list[str]) -> None:
        if hosts and self._journal and role.attempt:
            name = f"{role.key}.{role.attempt}"
            self._journal.apply_transition(f"{name}: blocked", record_blocked_hosts, name, hosts)
        elif hosts:
            hint = "--allow HOST permits one"
            self._events.emit_message(f"{role.key} was blocked from {format_list(hosts)}; {hint}")

    def report_unreachable_service(self, role: WorkspaceRole, message: str) -> None:
        """Warn at once, since a CLI can retry for minutes without output."""
        hint = "check its endpoint, and that the service is up"
        self._warn_once(role.key, f"{role.key} {message}; {hint}")

    def report_forwarding_error(self, server: HostAddress, error: SpeculateError) -> None:
        """Raise if --allow names `server`, since the verdict may depend on it. Otherwise warn."""
        message = (
            f"cannot forward localhost:{server.port} into the sandbox: {error}; "
            "serve it on a free port above 1023, or use --network host"
        )
        if server in HostList(self._options.sandbox.allow):
            raise SpeculateError("sandbox", message) from error
        self._warn_once(server, message)

    def _warn_once(self, key: object, message: str) -> None:
        with self._lock:
            if key not in self._warning_keys:
                self._warning_keys.add(key)
                self._events.emit_message(message)

    def _get_access_level(self, role: WorkspaceRole) -> AccessLevel:
        if self._mode == "host" or not self.runtime.platform.workdir:
            return "host"
        if self._mode == "open":
            return "open"
        return "public" if self.is_learning(role) else "listed"

    def _write_files(self) -> None:
        files = {
            self._directory / path.lstrip("/"): encode_text(text)
            for path, text in self.runtime.agent_policy.items()
        }
        if bundle := self._build_ca_bundle():
            self._ca_bundle = self._directory / "ca.pem"
            files[self._ca_bundle] = bundle
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if content.startswith(b"#!"):  # a managed hook
                path.chmod(0o755)

    def _build_ca_bundle(self) -> bytes | None:
        """Return None if a sandbox's programs already trust every CA that they need."""
        platform = self.runtime.platform
        has_own_network = platform.workdir and "network=filtered" not in platform.enforces
        if self._mode == "none" or has_own_network:
            return None
        if any(route.is_intercepted for route in self.runtime.network.index_routes):
            bundle = read_custom_ca_bundle() or Path(certifi.where()).read_bytes()
            return bundle + self.runtime.gateway.certificate_authority.certificate_pem.encode()
        return None if platform.host_tools else read_custom_ca_bundle()


class GatewayConnection:
    """One sandbox's connection to the gateway. Each of its commands needs `env` to use it."""

    def __init__(
        self, network: RaceNetwork, sandbox: Sandbox, role: WorkspaceRole, rules: AccessRules
    ) -> None:
        self.role = role
        self.rules = rules
        self.env: dict[str, str] = {}
        self.reached_hosts: set[str] = set()
        self.has_connected = False
        self._network = network
        self._runtime = network.runtime
        self._sandbox = sandbox if isinstance(sandbox, ListeningSandbox) else None
        self.has_gateway = self._sandbox is not None
        self._proxy_port: int | None = None
        self._forwarded_ports: set[int] = set()
        self._idle_traffic = self.create_recorder()  # between commands
        self._proxy = SandboxProxy(self._runtime.gateway, rules, self._idle_traffic)

    def start_proxy(self) -> dict[str, str]:
        """Listen in the sandbox, unless already listening. Return the proxy variables."""
        assert self._sandbox
        if self._proxy_port is None:
            self._proxy_port = self._sandbox.listen(self._accept_connection)
        env = {**self._runtime.platform.env, **self._runtime.env}
        return build_gateway_proxy_env(self._proxy_port, env.get("JAVA_TOOL_OPTIONS", ""))

    def forward_port(self, server: HostAddress) -> None:
        """Forward the port of `server` from the sandbox's localhost to the host's.

        The rules of the running command apply to each connection.
        """
        is_reachable = self.rules.access_level == "host" or server.port in self._forwarded_ports
        if self._sandbox and not is_reachable:
            self._forwarded_ports.add(server.port)
            try:
                self._sandbox.listen(partial(self._accept_connection, server=server), server.port)
            except SpeculateError as error:  # such as a port below 1024, rootless
                self._network.report_forwarding_error(server, error)

    def forward_agent_ports(self, launch: Launch) -> None:
        """Forward the ports on the host's localhost that a user-defined agent's `launch` names."""
        if launch.is_built_in or self._runtime.policy.network == "none":
            return
        plain_routes = [route for route in launch.routes if route.url.startswith("http:")]
        servers = [HostAddress(*route.address) for route in plain_routes]
        for server in (*servers, *map(HostAddress.parse, self._list_direct_hosts(launch))):
            if server.is_localhost:
                self.forward_port(server)

    def create_recorder(
        self,
        prices: PriceTable | None = None,
        on_usage: Callable[[MeteredUsage], None] = lambda _: None,
    ) -> TrafficRecorder:
        on_unreachable = partial(self._network.report_unreachable_service, self.role)
        return TrafficRecorder(prices, on_usage, self._record_reached_host, on_unreachable)

    def build_agent_rules(
        self, launch: Launch, get_budget_denial: Callable[[str | None], str | None]
    ) -> AccessRules:
        """Return the sandbox's rules, extended by the routes and hosts of `launch`."""
        hosts = [*self._runtime.network.allowed_hosts, *self._list_direct_hosts(launch)]
        return replace(
            self.rules,
            allowed_hosts=HostList(hosts),
            routes=[*launch.routes, *self.rules.routes],
            get_budget_denial=get_budget_denial,
        )

    @contextmanager
    def apply_policy(self, policy: GatewayPolicy, log: Callable[[str], None]) -> Iterator[None]:
        """Apply `policy` for one command. Then `log` the denials and report the blocked hosts."""
        rules, traffic, optional_hosts = policy
        try:
            with self._proxy.override_rules(rules, traffic):
                yield
        finally:
            for denial in traffic.denials:
                if not isinstance(denial, HostBlockedError) or denial.address not in optional_hosts:
                    log(f"[gateway] {denial}\n")
            hosts = traffic.blocked_hosts
            required = [host for host in hosts if HostAddress.parse(host) not in optional_hosts]
            self._network.report_blocked_hosts(self.role, required)

    def close(self) -> None:
        self._proxy.close()
        self._network.report_blocked_hosts(self.role, self._idle_traffic.blocked_hosts)

    def _list_direct_hosts(self, launch: Launch) -> list[str]:
        if launch.is_built_in:  # a built-in agent reaches its URLs only by their routes
            return []
        hosts = []
        for url in launch.direct_urls:
            with suppress(SpeculateError, ValueError):  # the value only resembles a URL
                hosts.append(format_route_host(Route(url)))
        # On the host, the proxy's port belongs to another program.
        return [host for host in hosts if host != f"127.0.0.1:{self._proxy_port}"]

    def _accept_connection(self, client: socket.socket, server: HostAddress | None = None) -> None:
        self.has_connected = True
        self._proxy.accept_connection(client, local_server=server)

    def _record_reached_host(self, host: str) -> None:
        # A host from --allow is not learned, so that access ends when the option is removed.
        if HostAddress.parse(host) not in self.rules.allowed_hosts:
            self.reached_hosts.add(host)
            if self._network.is_learning(self.role):
                self._network.learned_hosts.add_host(self.role.purpose, host)
