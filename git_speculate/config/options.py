"""A race's options. The field names are the keys of speculate.toml."""

import re
from collections.abc import Callable
from copy import replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from git_speculate.config.globs import GlobSet
from git_speculate.util.text import parse_duration, parse_size

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
MAX_BRIEF_BYTES = 1 << 20
TOKEN_KINDS = ("input", "cached", "cache_created", "output")
CALLABLE_PLACEHOLDER = "<python callable>"  # saved in place of a command

PositiveInt = Annotated[int, Meta(ge=1, le=2**62)]
Dollars = Annotated[float, Meta(ge=0, le=1e9)]
SelectionMode = Literal["auto", "first", "best"]
NetworkMode = Literal["filtered", "open", "none", "host"]


class ConfigTable(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A table of speculate.toml."""


class Budget(ConfigTable):
    """Limits on the whole race. A missing limit is no limit."""

    attempts: PositiveInt | None = None
    input: PositiveInt | None = None
    cached: PositiveInt | None = None
    cache_created: PositiveInt | None = None
    output: PositiveInt | None = None
    cost: Annotated[float, Meta(gt=0, le=1e9)] | None = None  # US dollars at list prices

    @property
    def token_limits(self) -> dict[str, int]:
        limits = {kind: getattr(self, kind) for kind in TOKEN_KINDS}
        return {kind: limit for kind, limit in limits.items() if limit}


class Price(ConfigTable):
    """A model's price in US dollars per million tokens. The cache prices default to `input`."""

    input: Dollars
    output: Dollars
    cached: Dollars | None = None
    cache_created: Dollars | None = None


class CandidateOptions(ConfigTable):
    """One candidate: an agent, as NAME or NAME:MODEL, or a shell command."""

    key: str = ""
    agent: str | None = None
    command: str | None = None
    brief: str = ""  # added to the race's brief
    args: list[str] = []  # further arguments for the agent's CLI


class AgentOptions(ConfigTable):
    """A user-defined agent."""

    command: str
    env: list[str] = []  # variables that only this agent is given
    credentials: dict[str, str] = {}  # variables that stay on the host, each with its service


class KubernetesOptions(ConfigTable):
    """Where pods run, and how long they outlive their coordinator."""

    context: str | None = None  # None is the kubeconfig's current one
    namespace: str | None = None  # None is the context's
    keeper_image: str | None = None  # any image with python3
    lease: str = "2m"  # how long commands run without a heartbeat from the coordinator
    keep: str = "12h"  # how long their work then waits for `recover`
    start_timeout: str = "5m"  # how long a pod may wait for a node and for its image


class SandboxOptions(ConfigTable):
    """Where a race's commands run, and what they can reach there."""

    provider: str = "podman"
    image: str | None = None
    containerfile: str | None = None
    network: NetworkMode | None = None  # None is the provider's default
    allow: list[str] = []
    env: list[str] = []
    mounts: list[str] = []
    lend: list[str] = []
    cpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None
    memory: str | None = None
    workspace: Literal["auto", "plain", "layered"] = "auto"
    kubernetes: KubernetesOptions = field(default_factory=KubernetesOptions)


class Duration(NamedTuple):
    """A duration, which prints as the user wrote it."""

    text: str
    seconds: float

    def __str__(self) -> str:
        return self.text


class ParsedOptions(NamedTuple):
    """The parsed values of the options that are written as text."""

    timeout: Duration
    idle_timeout: Duration
    cleanup_timeout: Duration
    cache_limit: int  # bytes
    memory: int | None  # bytes
    protect: GlobSet
    tests: GlobSet
    setup_inputs: GlobSet | None  # None makes every file an input


class Options(ConfigTable, dict=True):
    """All the settings of one race. docs/configuration.md explains each."""

    brief: str = ""
    candidates: list[CandidateOptions] = []
    variant: list[str] = []  # each candidate races once for each
    dirty: bool | None = None  # None is like False, but uncommitted tests are an error
    from_: str | None = field(default=None, name="from")  # a candidate of the race `race`
    race: str | None = None
    validate: str = ""
    setup: str | None = None
    setup_inputs: list[str] | None = None
    services: list[str] = []
    fresh: bool | None = None
    validate_runs: Annotated[int, Meta(ge=1, le=100)] = 1
    protect: list[str] = []
    tests: list[str] = []
    edit_tests: bool = False
    select: SelectionMode | None = None
    score: str | None = None
    judge: str | None = None
    review: str | None = None
    repairs: Annotated[int, Meta(ge=0, le=100)] = 0
    budget: Budget = field(default_factory=Budget)
    prices: dict[str, Price] = {}
    concurrency: PositiveInt = 8
    timeout: str = "1h"
    idle_timeout: str = "10m"
    cleanup_timeout: str = "30s"
    cache_limit: str = "20g"
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)
    agents: dict[str, AgentOptions] = {}
    version: str | None = None
    verbose: bool = False  # read only by the command line, and never saved with a race

    @cached_property
    def parsed(self) -> ParsedOptions:
        """The parsed values. Raises ValueError, naming the key, for an invalid one."""
        size, inputs = self.sandbox.memory, self.setup_inputs
        return ParsedOptions(
            timeout=_parse_option("timeout", _parse_timeout, self.timeout),
            idle_timeout=_parse_option("idle_timeout", _parse_timeout, self.idle_timeout),
            cleanup_timeout=_parse_option("cleanup_timeout", _parse_timeout, self.cleanup_timeout),
            cache_limit=_parse_option("cache_limit", _parse_bytes, self.cache_limit),
            memory=None if size is None else _parse_option("sandbox.memory", _parse_bytes, size),
            protect=_parse_option("protect", GlobSet, self.protect),
            tests=_parse_option("tests", GlobSet, self.tests),
            setup_inputs=None if inputs is None else _parse_option("setup_inputs", GlobSet, inputs),
        )

    @property
    def uses_fresh_validation(self) -> bool:
        return self.fresh is not False

    @property
    def selection(self) -> SelectionMode:
        if self.select in ("first", "best"):
            return self.select
        return "best" if self.score or self.judge else "auto"

    @property
    def network(self) -> NetworkMode:
        is_container = self.sandbox.provider in ("podman", "kubernetes")
        return self.sandbox.network or ("filtered" if is_container else "open")

    def resolve_defaults(self) -> Options:
        """Return the options to save: with explicit defaults, which a later release may change."""
        sandbox = replace(self.sandbox, network=self.network)
        fresh = self.uses_fresh_validation
        return replace(self, fresh=fresh, select=self.selection, sandbox=sandbox, verbose=False)

    def inherit_defaults(self, saved_options: Options) -> Options:
        """Return these options, with each unset default taken from `saved_options`."""
        sandbox = replace(self.sandbox, network=self.sandbox.network or saved_options.network)
        names = [name for name in ("fresh", "select", "dirty") if getattr(self, name) is None]
        inherited = {name: getattr(saved_options, name) for name in names}
        return replace(self, sandbox=sandbox, **inherited).resolve_defaults()

    @property
    def agent_names(self) -> list[str]:
        """Every agent that the race may run, as NAME or NAME:MODEL."""
        names = [*(candidate.agent for candidate in self.candidates), self.review, self.judge]
        return [name for name in dict.fromkeys(names) if name]

    @property
    def privileged_settings(self) -> dict[str, object]:
        """The settings that give a sandbox access to the host, which only the user may set."""
        sandbox = self.sandbox
        settings: dict[str, object] = {}
        if sandbox.provider != "podman":
            settings["sandbox.provider"] = sandbox.provider
        if sandbox.network == "host":
            settings["sandbox.network"] = sandbox.network
        for name in ("env", "mounts", "lend", "allow"):
            if getattr(sandbox, name):
                settings[f"sandbox.{name}"] = getattr(sandbox, name)
        if sandbox.kubernetes != KubernetesOptions():
            settings["sandbox.kubernetes"] = sandbox.kubernetes
        if self.dirty:  # it gives untracked files to the sandbox
            settings["dirty"] = self.dirty
        if self.prices:  # a price of zero would defeat the cost limit
            settings["prices"] = self.prices
        # The whole table counts, since its command is what gets the variables.
        for name, agent in self.agents.items():
            if agent.env:
                settings[f"agents.{name}.env"] = agent
            if agent.credentials:
                settings[f"agents.{name}.credentials"] = agent
        return settings

    def get_candidate(self, key: str) -> CandidateOptions:
        return next(candidate for candidate in self.candidates if candidate.key == key)

    def get_account_key(self, key: str) -> str:
        """Return a name that candidate `key` shares with those under the same usage limits."""
        name, _, model = (self.get_candidate(key).agent or f"command {key}").partition(":")
        provider, slash, _ = model.partition("/")
        return f"{name}:{provider}" if slash else name

    def get_brief(self, key: str) -> str:
        return "\n\n".join(filter(None, [self.brief, self.get_candidate(key).brief]))


def _parse_option[T](key: str, parse: Callable[[Any], T], value: object) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _parse_timeout(text: str) -> Duration:
    if not (seconds := parse_duration(text)):
        raise ValueError("the duration must be more than zero")
    return Duration(text, seconds)


def _parse_bytes(text: str) -> int:
    if not (size := parse_size(text)):
        raise ValueError("the size must be more than zero")
    return size
