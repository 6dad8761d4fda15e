"""A race's plan: its options, and the Python objects that the API accepts in their place."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypedDict

from git_speculate.agents.command import CommandAgent
from git_speculate.agents.protocol import Agent
from git_speculate.agents.registry import resolve_agent
from git_speculate.config.options import (
    AgentOptions,
    Budget,
    Options,
    Price,
    SandboxOptions,
    SelectionMode,
)
from git_speculate.race.result import AgentResult
from git_speculate.sandboxes.protocol import Provider
from git_speculate.util.errors import SpeculateError
lazy from git_speculate.sandboxes.host import HostProvider
lazy from git_speculate.sandboxes.kubernetes.provider import KubernetesProvider
lazy from git_speculate.sandboxes.podman.provider import PodmanProvider


@dataclass(frozen=True)
class CommandResult:
    """The result of `SandboxHandle.run`. It is true if `exit_code` is 0."""

    exit_code: int | None  # None after a timeout
    stdout: str  # each stream's last 1 MiB
    stderr: str

    def __bool__(self) -> bool:
        return self.exit_code == 0


class SandboxHandle(Protocol):
    """A callable's access to the sandbox that has a candidate's commit."""

    def run(self, command: str, *, stdin: str = "", env: Mapping[str, str] = {}) -> CommandResult:
        """Run a shell command at the workspace's root."""

    def dispatch(self, agent: str | Agent, brief: str, *, answer: Any = None) -> AgentResult:
        """Run `agent` on `brief`. If `answer` is a type, the result has a `value` of that type."""


@dataclass(frozen=True)
class Evaluation:
    """The argument of a `validate` or `score` callable."""

    key: str
    result: AgentResult
    sandbox: SandboxHandle
    signal: threading.Event  # set when the callable should return early


@dataclass(frozen=True)
class Plan:
    """The caller's inputs to one race. Only `options` can be stored."""

    options: Options
    validate: Callable[[Evaluation], object] | None = None
    score: Callable[[Evaluation], float] | None = None
    provider: Provider | None = None
    agents: Mapping[str, Agent] = frozendict()  # by the name that options use
    answers: Mapping[str, Any] = frozendict()  # each answer's type, by candidate

    @property
    def needs_python(self) -> bool:
        return any((self.validate, self.score, self.provider, self.agents, self.answers))

    def resolve_agent(self, spec: str, args: Sequence[str] = ()) -> Agent:
        """Return the agent for `spec`, which is NAME or NAME:MODEL."""
        return self.agents.get(spec) or resolve_agent(spec, self.options.agents, args)

    def get_candidate_agent(self, key: str) -> Agent:
        candidate = self.options.get_candidate(key)
        if candidate.agent:
            return self.resolve_agent(candidate.agent, candidate.args)
        return CommandAgent(str(candidate.command))

    def create_provider(self) -> Provider:
        if self.provider:
            return self.provider
        name = self.options.sandbox.provider
        if name == "podman":
            return PodmanProvider(self.options.sandbox)
        if name == "kubernetes":
            return KubernetesProvider(self.options.sandbox)
        if name == "none":
            return HostProvider()
        hint = "use podman, kubernetes or none"
        raise SpeculateError("config", f"there is no sandbox provider {name!r}; {hint}")


class CandidateSpec(NamedTuple):
    """One candidate: an `agent` or a `command`."""

    key: str = ""
    agent: str | Agent | None = None
    command: str | None = None
    brief: str = ""  # added to the race's brief
    answer: Any = None  # a type; the candidate must end its reply with such a value
    args: Sequence[str] = ()  # further arguments for the agent's CLI


class Settings(TypedDict, total=False):
    """The keys of speculate.toml, which they override. `from_` is the key `from`."""

    candidates: Sequence[CandidateSpec | Mapping[str, Any] | str]
    variant: Sequence[str]
    dirty: bool
    from_: str
    race: str | None
    validate: str | Callable[[Evaluation], object]
    setup: str
    setup_inputs: Sequence[str]
    services: Sequence[str]
    fresh: bool
    validate_runs: int
    protect: Sequence[str]
    tests: Sequence[str]
    edit_tests: bool
    select: SelectionMode
    score: str | Callable[[Evaluation], float]
    judge: str | Agent
    review: str | Agent
    repairs: int
    budget: Budget | Mapping[str, float]
    prices: Mapping[str, Price | Mapping[str, float]]
    concurrency: int
    timeout: str
    idle_timeout: str
    cleanup_timeout: str
    cache_limit: str
    sandbox: SandboxOptions | Mapping[str, Any] | Provider | str
    agents: Mapping[str, AgentOptions | Mapping[str, Any]]
    version: str
