"""The commands that show races and their candidates' work."""

import os
import sys
import time
from pathlib import Path
from typing import Any
lazy import shlex
lazy import webbrowser

import click

from git_speculate.cli.options import (
    complete_key,
    config_option,
    create_option,
    events_option,
    json_option,
    key_argument,
    race_argument,
    race_option,
    sandbox_option,
)
from git_speculate.cli.output import (
    format_status,
    get_terminal_width,
    print_json,
    print_json_or_text,
    print_table,
)
from git_speculate.util.text import truncate_line
lazy from git_speculate import ResultEvent, api
lazy from git_speculate.cli.diagnostics import print_race_logs
lazy from git_speculate.cli.progress import PlainRaceView, display_race_progress
lazy from git_speculate.cli.summary import print_race_result

_WIDTH_BEFORE_TITLE = 56
_DIFF_PATHS_KEY = "git_speculate.paths"
_OUTPUT_PATH = click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path)


class _DiffCommand(click.Command):
    """A command that keeps the arguments after `--` separate. click would discard the `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_DIFF_PATHS_KEY] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


@click.command("list")
@json_option
def list_races(as_json: bool) -> None:
    """List the races, newest first."""
    races = api.list_speculations(
        on_error=lambda error: click.echo(f"warning: {truncate_line(str(error), 500)}", err=True)
    )
    if as_json:
        print_json(races)
    elif not races:
        click.echo("there are no races here yet; run one with `git speculate start`", err=True)
    else:
        title_width = max(get_terminal_width() - _WIDTH_BEFORE_TITLE, 20)
        rows = [
            {
                "RACE": race.id,
                "STARTED": time.strftime("%Y-%m-%d %H:%M", time.localtime(race.started_at)),
                "STATUS": format_status("merged" if race.merged else race.status),
                "WINNER": race.winner or "",
                "TASK": truncate_line(race.title, title_width),
            }
            for race in races
        ]
        print_table(rows)


@click.command("show")
@race_argument
@create_option("--watch", "Follow a running race to its end.")
@json_option
@events_option
def show_race(race: str | None, watch: bool, as_json: bool, events: bool) -> None:
    """Show a race's candidates side by side.

    RACE is an id or a unique prefix of one, by default the latest race. The output ends with the
    command to run next.
    """
    if events and not watch:
        raise click.UsageError("--events goes with --watch")
    if watch:
        with display_race_progress(events=events) as on_event:
            for event in api.watch_speculation(race):
                on_event(event)
        assert isinstance(event, ResultEvent)
        result = event.result
    else:
        result = api.show_speculation(race)
    print_race_result(result, as_json=as_json, events=events)
    if not result.winner:
        print_race_logs(result.id)


@click.command("logs")
@key_argument
@race_option
@create_option("-f --follow", "Keep printing until the candidate ends.")
@json_option
def print_logs(key: str, race: str | None, follow: bool, as_json: bool) -> None:
    """Print a candidate's agent and validation output.

    KEY/N is an earlier attempt. The keys setup, baseline, cross-tests and judge give the race's own
    logs.
    """
    blocks = api.read_log(key, race, follow=follow)
    if as_json:
        print_json({"key": key, "log": "".join(blocks)})
    else:
        for block in blocks:
            click.echo(block, nl=False)


@click.command("diff", cls=_DiffCommand, context_settings={"ignore_unknown_options": True})
@click.argument(
    "arguments",
    metavar="[KEY [KEY]] [DIFF-OPTIONS] [-- PATH...]",
    nargs=-1,
    type=click.UNPROCESSED,
    shell_complete=complete_key,
)
@create_option(
    "--tool [TOOL]", "Run git difftool, with TOOL if given.", is_flag=False, flag_value=""
)
@race_option
@json_option
def show_diff(
    arguments: tuple[str, ...], tool: str | None, race: str | None, as_json: bool
) -> None:
    """Show a candidate's change, or compare two candidates.

    With no KEY it shows the winner. For a candidate that is running or was stopped, it includes
    the work that is not committed.

    This runs git diff, with your pager and any of its options. Join an option's value to it, as in
    -U5.
    """
    if tool is not None and as_json:
        raise click.UsageError("--tool and --json do not go together")
    options = [argument for argument in arguments if argument.startswith("-")]
    keys = [argument for argument in arguments if not argument.startswith("-")]
    paths = click.get_current_context().meta[_DIFF_PATHS_KEY]
    if tool and _is_candidate_key(tool.partition("/")[0], race):  # as in `diff --tool KEY`
        keys, tool = [tool, *keys], ""
    comparison = api.compare_candidates(*keys, race=race)
    for hint in comparison.hints:
        click.echo(f"hint: {hint}", err=True)
    if as_json:
        diff = comparison.text(options, paths)
        print_json({"from": comparison.old, "to": comparison.new, "diff": diff})
    else:
        comparison.show(options, paths, tool)


@click.command("report")
@race_argument
@create_option("--format html|markdown", "Default: html, unless FILE ends in .md.")
@create_option("-o --output FILE", "Write to FILE; - is standard output.", type=_OUTPUT_PATH)
@create_option("--no-open", "Do not open the page in a browser.")
@json_option
def write_report(
    race: str | None, format: str | None, output: Path | None, no_open: bool, as_json: bool
) -> None:
    """Write a race as one page, or as the body of a pull request.

    The page is one HTML file that needs no server or network. Its path is printed, and at a
    terminal it opens in your browser. Markdown goes to standard output:

    \b
    git speculate report --format markdown | gh pr create --title "Fix the parser" -F -
    """
    format = format or ("markdown" if output and output.suffix == ".md" else "html")
    if output == Path("-") or (output is None and format == "markdown"):
        text = api.render_report(race, format=format)
        if as_json:
            print_json({"format": format, "text": text})
        else:
            click.echo(text.encode(), nl=False)
        return
    path = api.write_report(race, format=format, path=output)
    print_json_or_text(as_json, {"format": format, "path": str(path)}, str(path))
    if format == "html" and sys.stdout.isatty() and not (no_open or as_json) and _has_display():
        webbrowser.open(path.as_uri())


@click.command("run", context_settings={"ignore_unknown_options": True})
@key_argument
@click.argument("command", metavar="[-- CMD...]", nargs=-1)
@race_option
@sandbox_option
@config_option
def run_command(**arguments: Any) -> int:
    """Run a command, or a shell, on a candidate's commit.

    It runs in a sandbox like that of the validation, and nothing that it writes is kept. Exits with
    the command's status.
    """
    return api.run_in_candidate(on_event=PlainRaceView().handle_event, **arguments)


@click.command("open")
@key_argument
@race_option
@json_option
def open_worktree(key: str, race: str | None, as_json: bool) -> None:
    """Check out a candidate's worktree and print its path.

    A worktree that was removed is recreated from the branch. Try: cd "$(git speculate open KEY)"

    It is for reading and editing. What you run there runs on your machine, so use
    `git speculate run KEY` to try the candidate's code in a sandbox.
    """
    path = api.open_worktree(key, race)
    print_json_or_text(as_json, {"path": str(path)}, str(path))
    if not as_json:
        command = shlex.join(["git", "speculate", "run", key, *(["--race", race] if race else [])])
        click.echo(f"hint: to run its code in a sandbox, and not here, use `{command}`", err=True)


def _is_candidate_key(key: str, race: str | None) -> bool:
    return any(candidate.key == key for candidate in api.show_speculation(race).candidates)


def _has_display() -> bool:
    """Return False where, as over ssh, a text browser would take over the terminal."""
    variables = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform == "darwin" or any(map(os.environ.get, variables))


COMMANDS = (list_races, show_race, print_logs, show_diff, write_report, run_command, open_worktree)
