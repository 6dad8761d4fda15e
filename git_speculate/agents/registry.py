"""The lookup of built-in and configured agents by name."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
lazy import difflib

from git_speculate.agents.builtin import BuiltInAgent
from git_speculate.agents.command import CommandAgent
from git_speculate.agents.protocol import Agent
from git_speculate.config.options import AgentOptions
from git_speculate.util.errors import SpeculateError
lazy from git_speculate.agents.claude import Claude
lazy from git_speculate.agents.codex import Codex
lazy from git_speculate.agents.copilot import Copilot
lazy from git_speculate.agents.gemini import Gemini
lazy from git_speculate.agents.opencode import OpenCode


class BuiltInAgentInfo(NamedTuple):
    load_class: Callable[[], type[BuiltInAgent]]  # a function, so that the import stays lazy
    npm_package: str


# Each key is also the name of the agent's executable.
BUILT_IN_AGENTS = frozendict(
    claude=BuiltInAgentInfo(lambda: Claude, "@anthropic-ai/claude-code"),
    codex=BuiltInAgentInfo(lambda: Codex, "@openai/codex"),
    gemini=BuiltInAgentInfo(lambda: Gemini, "@google/gemini-cli"),
    opencode=BuiltInAgentInfo(lambda: OpenCode, "opencode-ai"),
    copilot=BuiltInAgentInfo(lambda: Copilot, "@github/copilot"),
)


def resolve_agent(
    spec: str, configured_agents: Mapping[str, AgentOptions], args: Sequence[str] = ()
) -> Agent:
    """Return the agent for `spec`, which is NAME or NAME:MODEL. Its command gets `args`."""
    name, _, model = spec.partition(":")
    if name in BUILT_IN_AGENTS:
        return BUILT_IN_AGENTS[name].load_class()(name, model or None, args)
    if name in configured_agents:
        options = configured_agents[name]
        command = f"{options.command.rstrip()} {shlex.join(args)}" if args else options.command
        return CommandAgent(command, name, options.env, model or None, options.credentials)

    known_names = [*BUILT_IN_AGENTS, *configured_agents]
    hint = f"use one of {', '.join(known_names)}, or define [agents.{name}]"
    if close_matches := difflib.get_close_matches(name, known_names, 1):
        hint = f"did you mean {close_matches[0]}? Otherwise {hint}"
    raise SpeculateError("agent", f"there is no agent {name!r}; {hint}")
