"""The commands that start races."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from git_speculate.cli.options import (
    FILE_PATH,
    RaceCommand,
    complete_key,
    compose_decorators,
    convert_flags_to_settings,
    create_option,
    events_option,
    follow_up_options,
    json_option,
    key_argument,
    race_option,
    race_options,
)
from git_speculate.cli.output import format_status, print_json, print_message
lazy from git_speculate import api
lazy from git_speculate.cli.diagnostics import apply_verbose_setting
lazy from git_speculate.cli.progress import display_batch_progress, display_race_progress
lazy from git_speculate.cli.race_runner import print_guard_hint, run_race
lazy from git_speculate.cli.summary import print_batch_summary
lazy from git_speculate.config.options import MAX_BRIEF_BYTES
lazy from git_speculate.util.files import read_user_file

# The text before the validation's output, by the baseline's status.
_DRY_RUN_MESSAGES = frozendict(
    {
        "passes": "ready to race: the validation passes on HEAD, so a win needs a new test\n",
        "fails": "ready to race, if this is the failure to fix: on HEAD, ",
        "cannot-run": "the validation cannot start: on HEAD, ",
    }
)

_brief_options = compose_decorators(
    click.argument("brief", required=False),
    create_option("-F --file FILE", "Read the brief from FILE; - is stdin.", type=FILE_PATH),
)
_detach_option = create_option("--detach", "Print the race's id and leave it running.")
_output_options = compose_decorators(_detach_option, json_option, events_option)


@click.command("start", cls=RaceCommand)
@_brief_options
@race_options
@create_option("--from KEY", "Start from KEY's work.", "from_", shell_complete=complete_key)
@create_option("--race RACE", "The race of --from; by default the latest.")
@create_option("--id ID", "Name the race, so that the same command finds it again.", "race_id")
@create_option("--race-version V", "Refuse a named race saved with another version.", "version")
@create_option("--dry-run", "Run only the setup, and the validation on HEAD.")
@_output_options
def start_race(
    race_id: str | None, dry_run: bool, detach: bool, as_json: bool, events: bool, **flags: Any
) -> int:
    """Race several agents on one task.

    Each candidate gets BRIEF, a branch and a sandbox. Where the validation fails on HEAD, the first
    to make it pass wins. Where it passes, all finish, and their tests of each other decide. Options
    override speculate.toml.

    Exits with 0 for a winner, 1 for none, 3 when the budget is spent, 4 at a usage limit and 130
    when aborted.
    """
    if dry_run and (detach or events):
        raise click.UsageError("give only one of --detach, --events and --dry-run")
    brief = _read_brief(flags.pop("brief"), flags.pop("file"))
    settings = convert_flags_to_settings(flags)
    if not dry_run:
        run = partial(api.speculate, brief, id=race_id, **settings)
        return run_race(run, detach=detach, as_json=as_json, events=events)
    with display_race_progress() as on_event:
        check = api.dry_run(brief, on_event=on_event, **settings)
    is_ok = check.status != "cannot-run"
    if as_json:
        print_json({"baselineCheck": check})
    else:
        text = _DRY_RUN_MESSAGES[check.status] + check.output
        print_message(format_status("ok" if is_ok else "failed"), text)
    return 0 if is_ok else 1


@click.command("continue", cls=RaceCommand)
@key_argument
@_brief_options
@race_option
@follow_up_options
@_output_options
def continue_candidate(key: str, detach: bool, as_json: bool, events: bool, **flags: Any) -> int:
    """Continue a candidate's work with a new brief.

    This is a new race of that one candidate, from its committed and uncommitted work. A built-in
    agent keeps its conversation. The settings are those of its race, unless options override them.
    Exit statuses are those of start.
    """
    brief = _read_brief(flags.pop("brief"), flags.pop("file"))
    if not brief:
        raise click.UsageError("give the new brief as an argument or with -F FILE")
    run = partial(api.continue_candidate, key, brief, **convert_flags_to_settings(flags))
    return run_race(run, detach=detach, as_json=as_json, events=events)


@click.command("batch", cls=RaceCommand)
@click.argument("file", type=FILE_PATH)
@create_option("--wait", "At a usage limit, sleep until it resets, and continue.")
@race_options
@json_option
def run_batch(file: Path, as_json: bool, **flags: Any) -> int:
    """Race each task of a file.

    FILE is a speculate.toml with up to 1,000 [[tasks]] tables, each with an id, a brief and any
    other key. -j and --max-cost apply to all the tasks together. Run it again to resume where it
    stopped. Exits with 0 if every task won, and otherwise as start would.
    """
    apply_verbose_setting(file)
    with display_batch_progress() as on_event:
        result = api.run_batch(file, on_event=on_event, **convert_flags_to_settings(flags))
    if result.merge_order:
        print_guard_hint()
    (print_json if as_json else print_batch_summary)(result)
    statuses = {race.status for race in result.races}
    if result.is_aborted:
        return 130
    if "budget-exhausted" in statuses:
        return 3
    if "quota" in statuses:
        return 4
    return 0 if statuses == {"winner"} and not result.errors else 1


def _read_brief(brief: str | None, file: Path | None) -> str | None:
    if not file:
        return brief
    if brief is not None:
        raise click.UsageError("give the brief as an argument or with -F, not both")
    text = read_user_file(Path("/dev/stdin") if str(file) == "-" else file, MAX_BRIEF_BYTES)
    if not text.strip():
        raise click.BadParameter(f"{file} is empty; write the task in it", param_hint="-F")
    return text


COMMANDS = (start_race, continue_candidate, run_batch)
