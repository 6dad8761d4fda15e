"""Opens and closes a race's sandboxes."""

from collections.abc import Callable, Mapping
from copy import replace
from dataclasses import dataclass, field
from functools import partial

from git_speculate.config.options import Options
from git_speculate.execution.events import Events
from git_speculate.execution.journal import Journal
from git_speculate.execution.network import RaceNetwork
from git_speculate.execution.runtime import Runtime
from git_speculate.race.state import Owner, Reason
from git_speculate.race.transitions.races import register_sandbox, unregister_sandbox
from git_speculate.sandboxes.protocol import RecoverableProvider, Sandbox, SandboxSpec
from git_speculate.util.cancellation import CancellationToken, run_with_timeout
from git_speculate.util.logs import get_logger
from git_speculate.workspaces.protocol import WorkspaceRole

logger = get_logger(__name__)


@dataclass(frozen=True)
class SandboxManager:
    """The race's only caller of the provider. One thread at a time uses each sandbox name.

    The journal lists a sandbox from before it exists until it is gone, so `recover` can remove it.
    """

    runtime: Runtime
    options: Options
    owner: Owner
    journal: Journal | None
    events: Events
    network: RaceNetwork
    token: CancellationToken[Reason]
    _closers: dict[str, Callable[[], None]] = field(default_factory=dict)

    def get_sandbox_name(self, role_name: str) -> str:
        return self.owner.get_sandbox_name(role_name)

    def open_sandbox(self, spec: SandboxSpec, role: WorkspaceRole) -> Sandbox:
        provider, policy = self.runtime.provider, self.runtime.policy
        if self.journal and spec.name not in self.journal.race.sandboxes:
            self.journal.record_transition(f"Open {spec.name}", register_sandbox, spec.name)
        if isinstance(provider, RecoverableProvider):  # in case `open` fails halfway
            self._closers[spec.name] = partial(provider.remove, spec.name)
        spec = replace(
            spec,
            mounts=[*self.network.prepare_mounts(role), *spec.mounts],
            policy=policy,
            pauses_on_stall=role.purpose in ("agent", "review") and policy.network != "filtered",
            check_cancelled=partial(self._raise_if_cancelled, role),
        )
        logger.debug("opening %s sandbox %s", role.purpose, spec.name)
        sandbox = provider.open(spec)
        self._closers[spec.name] = sandbox.close
        self.network.connect_sandbox(spec.name, sandbox, role)
        return sandbox

    def get_network_variables(self, name: str) -> Mapping[str, str]:
        return self.network.connections[name].env

    def close_sandbox(self, name: str) -> bool:
        """Close sandbox `name`. Return whether it was gone within `cleanup_timeout`."""
        self.network.disconnect_sandbox(name)
        if name in self._closers:
            timeout = self.options.parsed.cleanup_timeout.seconds
            if error_message := run_with_timeout(self._closers[name], timeout):
                self.events.emit_message(f"the sandbox {name} did not close: {error_message}")
                return False
            del self._closers[name]
        if self.journal:
            self.journal.apply_transition(None, unregister_sandbox, name)
        return True

    def _raise_if_cancelled(self, role: WorkspaceRole) -> None:
        self.token.raise_if_cancelled()
        if self.journal and role.attempt:
            name = f"{role.key}.{role.attempt}"
            # A cross-test has the role of a closed attempt.
            if self.journal.saved_race.get_attempt(name).phase != "closed":
                self.journal.create_attempt_token(name).raise_if_cancelled()
