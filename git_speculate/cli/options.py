"""The arguments and options that commands share, and their conversion to API arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from git_speculate.util.errors import SpeculateError
lazy from git_speculate import CandidateSpec, api
lazy from git_speculate.cli.diagnostics import apply_verbose_setting, enable_verbose_logging
lazy from git_speculate.config.options import TOKEN_KINDS

type _Completer = Callable[[click.Context, click.Parameter, str], list[str]]

FILE_PATH = click.Path(path_type=Path)
# The options' long names by help section. The first section is all that a new user needs.
_HELP_SECTIONS = frozendict(
    {
        "To begin with": "agent validate setup max-cost dirty",
        "The task": "file candidate variant from race",
        "Choosing the winner": (
            "select protect tests edit-tests validate-runs fresh repairs review judge score"
        ),
        "Limits": "attempts tokens concurrency timeout idle-timeout cleanup-timeout",
        "The sandbox": "setup-input service network allow lend env mount image sandbox workspace",
    }
)
_CANDIDATE_ORDER_KEY = "git_speculate.candidate_order"


class RaceCommand(click.Command):
    """A command with the race options. Its help lists them by section."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {
            max(parameter.opts, key=len).removeprefix("--"): record
            for parameter in self.get_params(ctx)
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx))
        }
        sections = {
            title: [records.pop(name) for name in names.split() if name in records]
            for title, names in _HELP_SECTIONS.items()
        }
        for title, rows in (sections | {"Running and output": list(records.values())}).items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=24)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Record the order of -a among -c, which breaks ties and which click discards."""
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        ctx.meta[_CANDIDATE_ORDER_KEY] = [parameter.name for parameter in parameters]
        return super().parse_args(ctx, args)


def convert_flags_to_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the API's keyword arguments for the race options in `flags`. Unset ones are None."""
    settings = {name: None if value == () else value for name, value in flags.items()}
    specs = {
        "agent": [CandidateSpec(agent=name) for name in settings.pop("agent", None) or ()],
        "candidate": [_parse_candidate(text) for text in settings.pop("candidate", None) or ()],
    }
    order = click.get_current_context().meta[_CANDIDATE_ORDER_KEY]
    candidates = [specs[name].pop(0) for name in order if name in specs]
    sandbox = {key: settings.pop(key) for key in ("image", "network", "allow", "env", "workspace")}
    sandbox["provider"] = settings.pop("sandbox")
    sandbox["mounts"] = _make_paths_absolute(settings.pop("mount"))
    sandbox["lend"] = _make_paths_absolute(settings.pop("lend"))
    budget = {"attempts": settings.pop("attempts"), "cost": settings.pop("max_cost")}
    budget |= settings.pop("tokens") or {}
    return settings | {"candidates": candidates or None, "sandbox": sandbox, "budget": budget}


def compose_decorators[F](*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply_decorators(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


def create_option[F: Callable[..., object]](
    declaration: str, help: str, name: str | None = None, **attributes: Any
) -> Callable[[F], F]:
    """Return the option in `declaration`: `-f --follow`, `--race RACE`, `--format html|markdown`.

    `name` is the command function's parameter, by default the long option's name.
    """
    words = declaration.split()
    if words[-1].startswith("-"):
        attributes["is_flag"] = True
    elif "|" in words[-1]:
        attributes["type"] = click.Choice(words.pop().split("|"))
    else:
        attributes["metavar"] = words.pop()
    return click.option(*words, *filter(None, [name]), help=help, **attributes)


def _create_completer(list_names: Callable[[click.Context], list[str]]) -> _Completer:
    def complete_name(context: click.Context, _: click.Parameter, prefix: str) -> list[str]:
        try:
            return [name for name in list_names(context) if name.startswith(prefix)]
        except SpeculateError:  # for example, outside a repository
            return []

    return complete_name


def _list_candidate_keys(context: click.Context) -> list[str]:
    return [entry.key for entry in api.show_speculation(context.params.get("race")).candidates]


def _parse_token_limits(_: click.Context, __: object, limits: Sequence[str]) -> dict[str, int]:
    counts = {}
    for limit in limits:
        kind, _equals, number = limit.partition("=")
        if kind in ("cacheCreated", "cache-created"):
            kind = "cache_created"
        digits = number.replace("_", "")
        if kind not in TOKEN_KINDS or not digits.isdecimal():
            kinds = ", ".join(TOKEN_KINDS)
            raise click.BadParameter(f"write KIND=N, such as output=20000, with one of {kinds}")
        counts[kind] = int(digits)
    return counts


def _parse_candidate(text: str) -> CandidateSpec:
    key, _, command = text.partition("=")
    if not key or not command:
        message = f"write KEY=COMMAND, such as mine='./fix.sh', not {text[:80]!r}"
        raise click.BadParameter(message, param_hint="-c")
    return CandidateSpec(key, command=command)


def _make_paths_absolute(paths: tuple[str, ...] | None) -> list[str] | None:
    """Resolve `paths` against the working directory, where the API would use the root."""
    if paths is None:
        return None
    return [path if path.startswith("~") else str(Path.cwd() / path) for path in paths]


def _handle_verbose(context: click.Context, _: object, verbose: bool) -> None:
    if verbose and not context.resilient_parsing:
        enable_verbose_logging()


def _handle_config(context: click.Context, _: object, path: Path | None) -> Path | None:
    if not context.resilient_parsing:
        apply_verbose_setting(path)
    return path


complete_race_id = _create_completer(lambda _: [race.id for race in api.list_speculations()])
complete_key = _create_completer(_list_candidate_keys)
_complete_agent = _create_completer(lambda _: api.built_in_agents())
_create_agent_option = partial(create_option, shell_complete=_complete_agent)
_create_list_option = partial(create_option, multiple=True)

race_argument = click.argument("race", required=False, shell_complete=complete_race_id)
key_argument = click.argument("key", shell_complete=complete_key)
race_option = create_option(
    "--race RACE", "The race; by default the latest.", shell_complete=complete_race_id
)
json_option = create_option("--json", "Print one JSON document.", "as_json")
events_option = create_option("--events", "Print JSON Lines events; the last holds the result.")
verbose_option = create_option(
    "--verbose",
    "Log each git command, Podman request and decision to standard error.",
    expose_value=False,
    callback=_handle_verbose,
)
sandbox_option = create_option(
    "--sandbox podman|kubernetes|none",
    "Where commands run; none is the host itself. Default: podman.",
)
config_option = create_option(
    "--config FILE",
    "Read and trust FILE in place of the repository's speculate.toml.",
    type=FILE_PATH,
    callback=_handle_config,
)
budget_options = compose_decorators(
    create_option(
        "--max-cost USD",
        "Stop at this cost in US dollars, at list prices, reviewers and judges included.",
        type=click.FloatRange(0, 1e9, min_open=True),
    ),
    create_option("--attempts N", "Start at most N attempts in all.", type=click.IntRange(1)),
    _create_list_option(
        "--tokens KIND=N",
        "Stop every agent at N tokens in all, of input, cached, cache_created or output.",
        callback=_parse_token_limits,
    ),
)

# A command takes the options below as `**flags`, and passes those to `convert_flags_to_settings`.
follow_up_options = compose_decorators(
    create_option("--validate CMD", "The test: exit status 0 accepts a candidate."),
    create_option("--setup CMD", "Prepare the workspace once, before any agent."),
    _create_list_option(
        "--setup-input GLOB",
        "Rerun setup only if such a path changes. Default: any.",
        "setup_inputs",
    ),
    _create_list_option("--service CMD", "Keep CMD running in each sandbox.", "services"),
    create_option("--fresh/--no-fresh", "Validate in a new sandbox. Default: fresh.", default=None),
    create_option("--validate-runs N", "The validation must pass N times. Default: 1.", type=int),
    _create_list_option("--tests GLOB", "The paths that are tests, if not the common names."),
    create_option("--edit-tests", "The task is to change the failing tests.", default=None),
    _create_list_option("--protect GLOB", "Reject a commit that touches such a path."),
    create_option(
        "--select auto|first|best",
        "Default: auto, which is first where the baseline fails, and best where it passes.",
    ),
    create_option("--score CMD", "Prints a number on its last line; the highest wins."),
    _create_agent_option("--judge AGENT", "Have AGENT choose among the accepted diffs."),
    _create_agent_option("--review AGENT", "Have AGENT approve each candidate that passes."),
    create_option("--repairs N", "Allow N more turns after a rejection. Default: 0.", type=int),
    budget_options,
    create_option("-j --concurrency N", "Run N candidates at once. Default: 8.", type=int),
    create_option("--timeout TIME", "The limit for each step, such as 90s. Default: 1h."),
    create_option("--idle-timeout TIME", "How long an agent may print nothing. Default: 10m."),
    create_option("--cleanup-timeout TIME", "The limit for closing a sandbox. Default: 30s."),
    sandbox_option,
    create_option("--image NAME", "An image with sh and git. Default: host, your own programs."),
    create_option(
        "--network filtered|open|none|host", "What a sandbox can reach. Default: filtered."
    ),
    _create_list_option("--allow HOST", "Let a filtered sandbox reach this host."),
    _create_list_option("--env NAME", "Give this variable to every command in the sandbox."),
    _create_list_option("--lend PATH", "Give the sandbox a copy-on-write view of this host path."),
    _create_list_option("--mount SRC:DST[:rw]", "Mount this path, read-only by default."),
    create_option(
        "--workspace auto|plain|layered", "Copy the files, or overlay them. Default: auto."
    ),
    config_option,
)
# A follow-up inherits the first four from its parent race.
race_options = compose_decorators(
    _create_agent_option(
        "-a --agent NAME[:MODEL]",
        "Race claude, codex, gemini, opencode, copilot or your own agent. Repeat for more.",
        multiple=True,
    ),
    _create_list_option("-c --candidate KEY=COMMAND", "Race a shell command. Repeat for more."),
    _create_list_option("--variant TEXT", "Race each agent once per TEXT, added to its brief."),
    create_option("--dirty/--no-dirty", "Include, or omit, uncommitted changes.", default=None),
    follow_up_options,
)
