"""Prepares the provider and checks the agents, before a race is saved or a token is spent."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from git_speculate.agents.builtin import BuiltInAgent, LaunchContext, build_agent_launch
from git_speculate.agents.protocol import Launch
from git_speculate.agents.registry import BUILT_IN_AGENTS
from git_speculate.agents.routes import MODEL_HOSTS, NO_REQUEST_PATTERN
from git_speculate.config.options import Options
from git_speculate.execution.plan import Plan
from git_speculate.gateway.allowed_hosts import NetworkSettings, read_network_settings
from git_speculate.gateway.metering import PriceTable
from git_speculate.gateway.proxy import Gateway
from git_speculate.gateway.proxy_environment import get_upstream_proxy
from git_speculate.repo.git import Git
from git_speculate.sandboxes.protocol import (
    SANDBOX_WORKSPACE,
    ConfigurableProvider,
    Platform,
    Policy,
    Provider,
    SandboxSpec,
)
from git_speculate.util.cancellation import Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.mounts import Mount
from git_speculate.util.redaction import find_variable_secrets, process_secrets
from git_speculate.util.text import truncate_line

_PROBE_TIMEOUT_SECONDS = 120
# Names that a CLI resolves to a model.
_MODEL_ALIAS = re.compile(
    r"(default|best|fable|opus|opusplan|sonnet|haiku|pro|flash|flash-lite|auto(-.*)?)(\[1m\])?"
)

logger = get_logger(__name__)


@dataclass(frozen=True)
class Runtime:
    """A prepared provider, and the settings for its sandboxes. Races of a batch can share one."""

    provider: Provider
    platform: Platform
    policy: Policy
    env: dict[str, str]
    mounts: list[Mount]
    secrets: list[str]  # the credentials in `env`, and those of the agents
    network: NetworkSettings
    prices: PriceTable
    launch_context: LaunchContext
    gateway: Gateway = field(default_factory=Gateway)
    model_hosts: frozenset[str] = frozenset(MODEL_HOSTS)
    agent_policy: Mapping[str, str] = frozendict()  # the union of each Launch.policy
    account_descriptions: Sequence[str] = ()  # each agent's account and model, for the user


def start_runtime(
    root: Path, plan: Plan, agent_specs: Iterable[str], progress: Callable[[str], None]
) -> Runtime:
    """Prepare the provider for the checkout at `root`, and check that `agent_specs` can run."""
    options = plan.options
    if reserved := options.agents.keys() & BUILT_IN_AGENTS.keys():
        message = f"[agents.{min(reserved)}] has the name of a built-in agent; rename it"
        raise SpeculateError("config", message)
    for name in options.sandbox.env:
        if name not in os.environ:
            message = f"sandbox.env lists {name}, which is not set; export it"
            raise SpeculateError("usage", message)
    env = {name: os.environ[name] for name in options.sandbox.env}
    network = NetworkSettings([], [], has_proxy=False)
    if options.network != "none":
        network = read_network_settings(options.sandbox.allow)
    provider = plan.create_provider()
    if isinstance(provider, ConfigurableProvider):
        provider.configure(options.sandbox)
    platform = provider.prepare(root, progress)
    policy = Policy(options.network, options.sandbox.cpus, options.parsed.memory)
    logger.debug("provider %s: %s, enforces %s", provider.name, policy, sorted(platform.enforces))
    _check_policy_enforced(provider, platform, policy)
    if options.sandbox.mounts and not platform.workdir:
        raise SpeculateError("usage", f"--sandbox {provider.name} cannot mount; drop --mount")
    mounts = [_parse_mount(root, text, platform.workdir) for text in options.sandbox.mounts]
    launch_context = LaunchContext(
        root, is_filtered=options.network == "filtered", is_untracked=partial(_is_untracked, root)
    )
    secrets, prices = find_variable_secrets(env), PriceTable(options.prices)
    runtime = Runtime(
        provider, platform, policy, env, mounts, secrets, network, prices, launch_context
    )
    for spec in agent_specs:
        for launch in check_agent(plan, spec, runtime):
            runtime = _add_launch(runtime, spec, launch)
    return runtime


def check_agent(plan: Plan, spec: str, runtime: Runtime | None) -> list[Launch]:
    """Check that agent `spec` can run, and return a launch for each of its argument lists.

    Without a `runtime`, skip the checks that need a sandbox.
    """
    candidates = [candidate for candidate in plan.options.candidates if candidate.agent == spec]
    launches = []
    for args in dict.fromkeys(tuple(candidate.args) for candidate in candidates) or [()]:
        agent = plan.resolve_agent(spec, args)
        if runtime and isinstance(agent, BuiltInAgent):
            _check_installed(runtime, agent.name)
        launch = build_agent_launch(agent, runtime.launch_context if runtime else LaunchContext())
        process_secrets.add_credentials(launch.all_secrets())  # raises if one cannot be read
        _check_model_route(agent.name, launch, plan.options)
        _check_price(launch, plan.options)
        launches.append(launch)
    return launches


def describe_account(launch: Launch) -> str:
    model = f"the model {launch.model}" if launch.model else "its default model"
    return truncate_line(f"{launch.account or 'its own credential'}, and {model}", 300)


def format_unknown_price_error(model: str) -> str:
    return (
        f"the price of {model} is unknown, so --max-cost cannot be enforced; "
        f'give its input and output prices under [prices."{model}"] in your own config file'
    )


def run_probe(runtime: Runtime, command: str) -> tuple[int | None, str]:
    """Run `command` in a sandbox without a workspace. Return its exit status and output."""
    output = bytearray()
    name = f"speculate-probe-{os.urandom(5).hex()}"
    spec = SandboxSpec(name, "/", runtime.mounts, runtime.policy)
    with closing(runtime.provider.open(spec)) as sandbox:
        status = sandbox.run(
            command,
            stdin="",
            env={**runtime.platform.env, **runtime.env},
            on_output=lambda _, data: output.extend(data),
            stop=Deadline(_PROBE_TIMEOUT_SECONDS).has_expired,
        )
    if status is None:
        message = f"`{truncate_line(command)}` timed out after {_PROBE_TIMEOUT_SECONDS}s"
        raise SpeculateError("sandbox", f"{message} in a sandbox; check {runtime.provider.name}")
    return status, output.decode(errors="replace")


def _add_launch(runtime: Runtime, spec: str, launch: Launch) -> Runtime:
    metered = [route for route in launch.routes if route.metered_pattern != NO_REQUEST_PATTERN]
    descriptions = [f"{spec} uses {describe_account(launch)}"] if launch.account else []
    return replace(
        runtime,
        secrets=[*runtime.secrets, *launch.all_secrets()],
        model_hosts=runtime.model_hosts | {route.address[0] for route in metered},
        agent_policy={**runtime.agent_policy, **launch.policy},
        account_descriptions=list(dict.fromkeys([*runtime.account_descriptions, *descriptions])),
    )


def _is_untracked(root: Path, path: str) -> bool:
    """Return False also behind a symbolic link or in a submodule, which the repository controls."""
    if not (root / path).is_file():
        return False
    return Git(root).try_read_text("ls-files", "--others", "--", path) == path


def _check_policy_enforced(provider: Provider, platform: Platform, policy: Policy) -> None:
    limits = {
        f"network={policy.network}": policy.network in ("none", "filtered"),
        "cpus": policy.cpus,
        "memory": policy.memory,
    }
    for limit, is_requested in limits.items():
        if is_requested and limit not in platform.enforces:
            hint = platform.advice.get(limit, "drop that setting, or use another sandbox")
            message = f"--sandbox {provider.name} cannot enforce {limit}; {hint}"
            raise SpeculateError("usage", message)


def _check_installed(runtime: Runtime, program: str) -> None:
    install = f"npm install -g {BUILT_IN_AGENTS[program].npm_package}"
    if runtime.platform.host_tools:
        if not shutil.which(program):
            message = f"{program} is not on your PATH; install it with `{install}`"
            raise SpeculateError("agent", message)
    elif run_probe(runtime, f"command -v {program}")[0]:
        message = f"the image has no {program}; add `RUN {install}` to its Containerfile"
        raise SpeculateError("agent", message)


def _check_model_route(name: str, launch: Launch, options: Options) -> None:
    if launch.routes and options.network == "none":
        message = f"{name} cannot reach its model with --network none; use filtered"
        raise SpeculateError("usage", message)
    if any(route.is_intercepted for route in launch.routes):
        get_upstream_proxy(os.environ, "https")  # raises for one that the gateway cannot use


def _check_price(launch: Launch, options: Options) -> None:
    """Under --max-cost, reject a model without a price. The gateway checks an alias later."""
    model = launch.model
    if not options.budget.cost or not launch.routes or not model or _MODEL_ALIAS.fullmatch(model):
        return
    if not PriceTable(options.prices).has_price(model):
        raise SpeculateError("usage", format_unknown_price_error(model))


def _parse_mount(root: Path, text: str, workdir: str | None) -> Mount:
    source, _, target = text.removesuffix(":rw").removesuffix(":ro").rpartition(":")
    if not source or not target.startswith("/"):
        message = f"{text!r} is not a mount; write SRC:DST or SRC:DST:rw, with DST absolute"
        raise SpeculateError("usage", message)
    path = (root / Path(source).expanduser()).resolve()
    if not path.exists():
        raise SpeculateError("usage", f"cannot mount {path}, which does not exist")
    if workdir and target.startswith(f"{SANDBOX_WORKSPACE}/"):  # can be a link to `workdir`
        target = workdir + target.removeprefix(SANDBOX_WORKSPACE)
    return Mount(path, target, writable=text.endswith(":rw"))
