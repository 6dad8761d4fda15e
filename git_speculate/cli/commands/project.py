"""The commands that set up and describe a project or the tool itself."""

import sys
from pathlib import Path
from typing import Any

import click
lazy import msgspec

from git_speculate.cli.options import (
    RaceCommand,
    convert_flags_to_settings,
    create_option,
    json_option,
    race_options,
)
from git_speculate.cli.output import (
    format_status,
    print_json,
    print_json_or_text,
    print_message,
    print_table,
)
from git_speculate.util.text import format_cost, format_count, format_duration, truncate_line
lazy from git_speculate import AgentStats, SpeculationResult, api
lazy from git_speculate.config.options import Options
lazy from git_speculate.race.events import ErrorEvent, Event


@click.command("init")
@create_option(
    "--containerfile/--no-containerfile",
    "Also write a Containerfile for the sandbox. Default: except on Linux.",
    default=None,
)
@create_option("--hook/--no-hook", "Install the merge guard. Default: ask on a TTY.", default=None)
@create_option("--force", "Replace the files if they exist.")
@json_option
def init_project(containerfile: bool | None, hook: bool | None, force: bool, as_json: bool) -> None:
    """Write a speculate.toml for this project.

    It detects Python, Node, Rust, Go, Java, Ruby, CMake and Make projects. The installed agents
    that have a credential become its candidates.
    """
    result = api.init_project(containerfile=containerfile, force=force)
    if not as_json:
        kind = f"{result.language} project" if result.language else "project of unknown kind"
        click.echo(f"wrote {' and '.join(result.files)} for a {kind}")
        click.echo(f"validate: {result.validate or 'no tests were found; fill it in'}")
        click.echo(f"candidates: {', '.join(result.agents) or 'none'}")
        for name, reason in result.left_out.items():
            click.echo(f"left out {name}: {truncate_line(reason)}")
    if hook is None and not api.hook_status().installed:
        purpose = "lets only validated commits be merged"
        if sys.stdin.isatty() and not as_json:
            hook = click.confirm(f"Install the hook that {purpose}?", default=True)
        else:
            click.echo(f"hint: `git speculate hook install` {purpose}", err=True)
    if hook:
        api.install_hook()
    print_json_or_text(as_json, result, "next: git speculate doctor")


@click.command("doctor", cls=RaceCommand)
@race_options
@json_option
def run_doctor(as_json: bool, **flags: Any) -> int:
    """Check that a race can run here.

    It takes the options of start. In a sandbox it runs the setup and the validation on HEAD,
    compares the versions of the project's tools with your shell's, and starts each agent's CLI. It
    also checks git, the config, the credentials and the hook. No token is spent. Exits with 1 if a
    check fails.
    """
    findings = []
    for finding in api.diagnose(
        progress=lambda line: click.echo(truncate_line(line, 1000), err=True),
        **convert_flags_to_settings(flags),
    ):
        findings.append(finding)
        if not as_json:
            print_message(format_status(finding.status), f"{finding.name}: {finding.detail}")
    is_ok = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": is_ok, "checks": findings})
    return 0 if is_ok else 1


@click.command("trust")
@json_option
def trust_checkout(as_json: bool) -> None:
    """Approve this checkout's .worktreeinclude and speculate.toml.

    Read them first. A tracked .worktreeinclude then gives your ignored files to sandboxes, and
    speculate.toml may open the sandbox and loosen your limits. That lasts until a file changes.
    """
    text = "there is no .worktreeinclude or speculate.toml here to trust"
    if names := api.trust_checkout():
        text = f"trusted, until the content changes: {', '.join(names)}"
    print_json_or_text(as_json, {"trusted": names}, text)


@click.command("stats")
@json_option
def show_stats(as_json: bool) -> None:
    """Show each agent's statistics over the finished races.

    The pass rate and the medians leave out entries that were cancelled or stopped by a limit. A
    race is rescued if it was won although another candidate had finished without passing.
    """
    stats = api.speculation_stats()
    if stats.agents and not as_json:
        print_table([_format_stats_row(agent) for agent in stats.agents], text_column_count=1)
        click.echo()
    outcomes = f"{stats.won} won, {stats.merged} merged, {stats.rescued} rescued by racing"
    print_json_or_text(as_json, stats, f"{format_count(stats.races, 'race')}, {outcomes}")


@click.command("schema")
@click.argument("name", type=click.Choice(["result", "events", "config"]), required=False)
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
def print_schema(name: str | None) -> None:
    """Print JSON Schemas for results, events and config.

    Without a name, the output is one object that holds all three.
    """
    types = {"result": SpeculationResult, "events": Event | ErrorEvent, "config": Options}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schemas = {key: dialect | msgspec.json.schema(kind) for key, kind in types.items()}
    print_json(schemas[name] if name else schemas)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def print_completion(shell: str) -> None:
    """Print the completion script for a shell.

    \b
    bash, in ~/.bashrc:  eval "$(git speculate completion bash)"
    zsh, in ~/.zshrc:    eval "$(git speculate completion zsh)"
    fish, in its config: git speculate completion fish | source
    """
    script_path = Path(__file__).parents[1] / "completions" / f"git-speculate.{shell}"
    click.echo(script_path.read_text(), nl=False)


def _format_stats_row(stats: AgentStats) -> dict[str, str]:
    seconds, tokens = stats.median_seconds, stats.median_tokens
    return {
        "AGENT": truncate_line(stats.agent, 40),
        "ENTRIES": str(stats.entries),
        "FINISHED": str(stats.finished),
        "PASSED": "-" if stats.pass_rate is None else f"{stats.pass_rate:.0%}",
        "WINS": str(stats.wins),
        "MERGED": str(stats.merged),
        "MEDIAN TIME": "-" if seconds is None else format_duration(seconds),
        "MEDIAN TOKENS": "-" if tokens is None else f"{tokens:,.0f}",
        "COST AT LIST PRICES": "" if stats.cost is None else format_cost(stats.cost),
    }


COMMANDS = (init_project, run_doctor, trust_checkout, show_stats, print_schema, print_completion)
