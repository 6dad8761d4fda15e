"""Building a Plan from a caller's arguments, or from a stored race."""

import inspect
from collections.abc import Callable, Mapping
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

import msgspec

from git_speculate.agents.protocol import Agent
from git_speculate.config.options import CALLABLE_PLACEHOLDER, Options, SandboxOptions
from git_speculate.config.validation import assign_candidate_keys, expand_variants
from git_speculate.execution.plan import CandidateSpec, Plan
from git_speculate.operations.config_loading import (
    clamp_to_user_limits,
    convert_to_options,
    create_untrusted_error,
    find_ungranted_privileges,
    load_effective_options,
    load_user_settings,
)
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.races import StoredRace, load_race_options, read_options_file
from git_speculate.sandboxes.protocol import Provider
from git_speculate.util.errors import SpeculateError
from git_speculate.util.tables import merge_tables


def build_plan_from_arguments(
    root: Path,
    arguments: Mapping[str, Any],
    config_file: Path | None,
    emit_message: Callable[[str], None] = lambda _: None,
) -> Plan:
    """Extract the Python objects from `arguments`, and merge the rest with the config files."""
    overrides = normalize_tables(arguments)
    overrides.setdefault("from", overrides.pop("from_", None))
    agents: dict[str, Agent] = {}
    validate = _extract_callable(overrides, "validate")
    score = _extract_callable(overrides, "score")
    provider = _extract_provider(overrides)
    answer_types = _extract_candidates(overrides, agents)
    for role in ("review", "judge"):
        overrides[role] = _register_agent(overrides.get(role), agents)
    try:
        settings = msgspec.to_builtins(overrides)
    except (TypeError, UnicodeError) as error:
        message = f"an option is not plain UTF-8 text, a number, a list or a table: {error}"
        raise SpeculateError("usage", message) from None
    options = load_effective_options(root, settings, config_file, emit_message)
    variants = [
        (variant, answer_type)
        for candidate, answer_type in zip_longest(options.candidates, answer_types)
        for variant in expand_variants(candidate, options.variant)
    ]
    options.candidates = [variant for variant, _ in variants]
    assign_candidate_keys(options.candidates)
    answers = {variant.key: answer for variant, answer in variants if answer is not None}
    return Plan(options, validate, score, provider, agents, answers)


def normalize_tables(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the structs and the provider name in `arguments` to tables, which can be merged."""
    settings = {
        key: msgspec.to_builtins(value) if isinstance(value, msgspec.Struct) else value
        for key, value in arguments.items()
    }
    if isinstance(settings.get("sandbox"), str):
        settings["sandbox"] = {"provider": settings["sandbox"]}
    return settings


def build_plan_from_stored_race(
    repo: Repository, stored_race: StoredRace, provider: str | None, config_file: Path | None
) -> Plan:
    race = stored_race.race
    if race.needs_python:
        raise SpeculateError(
            "usage",
            f"race {race.id} uses Python objects, which are not saved; "
            f'to replay it, call speculate(id="{race.id}", resume="retry-incomplete") with the '
            "same arguments, and to continue from its work, start a race with --from",
        )
    return Plan(load_restricted_options(repo, stored_race, provider, config_file))


def load_restricted_options(
    repo: Repository, stored_race: StoredRace, provider: str | None, config_file: Path | None
) -> Options:
    """Return the options of `stored_race`, with `provider` replacing its own.

    A fetched race is untrusted: it can neither set a privileged option nor loosen sandbox limits.
    """
    race_id = stored_race.race.id
    options = load_race_options(repo, stored_race)
    if provider and provider != options.sandbox.provider:
        options.sandbox.provider = provider
        if options.sandbox.network in ("filtered", "open"):  # each provider has its own default
            options.sandbox.network = None
    if LocalRace(repo, race_id).has_trusted_options(read_options_file(repo, stored_race)):
        return options
    user_settings = load_user_settings(config_file)
    granted = convert_to_options(merge_tables(user_settings, {"sandbox": {"provider": provider}}))
    granted.dirty = options.dirty  # those files are already in its baseline
    if privileges := find_ungranted_privileges(options, granted):
        hint = "pass --sandbox, or --config with a file that sets the same"
        raise create_untrusted_error(f"the fetched race {race_id}", privileges, hint)
    if options.sandbox.network == "open":
        options.sandbox.network = granted.sandbox.network
    settings = msgspec.to_builtins(options)
    clamp_to_user_limits({"sandbox": user_settings.get("sandbox", {})}, settings)
    return convert_to_options(settings)


def _extract_callable(overrides: dict[str, Any], key: str) -> Any:
    if not callable(function := overrides.get(key)):
        return None
    if inspect.iscoroutinefunction(function):
        message = f"{key} is an async function; give a plain one, which may call asyncio.run"
        raise SpeculateError("usage", message)
    overrides[key] = CALLABLE_PLACEHOLDER
    return function


def _extract_provider(overrides: dict[str, Any]) -> Provider | None:
    if not hasattr(overrides.get("sandbox"), "open"):
        return None
    provider: Provider = overrides["sandbox"]
    # The options of a PodmanProvider(options) override those of the config files.
    options = getattr(provider, "options", None)
    settings = msgspec.to_builtins(options) if isinstance(options, SandboxOptions) else {}
    overrides["sandbox"] = settings | {"provider": provider.name}
    return provider


def _extract_candidates(overrides: dict[str, Any], agents: dict[str, Agent]) -> list[Any]:
    """Convert each candidate in `overrides` to a table, and return their answer types."""
    if overrides.get("candidates") is None:
        return []
    if isinstance(overrides["candidates"], str):
        raise SpeculateError("usage", "candidates must be a list in [brackets]")
    tables = []
    for candidate in overrides["candidates"]:
        if isinstance(candidate, str):
            candidate = CandidateSpec(agent=candidate)
        table = candidate._asdict() if isinstance(candidate, CandidateSpec) else dict(candidate)
        tables.append(table | {"agent": _register_agent(table.get("agent"), agents)})
    overrides["candidates"] = tables
    return [table.pop("answer", None) for table in tables]


def _register_agent(agent: str | Agent | None, agents: dict[str, Agent]) -> str | None:
    """Return the name of `agent`. An object is added to `agents` under a unique name."""
    if agent is None or isinstance(agent, str):
        return agent
    names = (agent.name if number == 1 else f"{agent.name}:{number}" for number in count(1))
    return next(name for name in names if agents.setdefault(name, agent) is agent)
