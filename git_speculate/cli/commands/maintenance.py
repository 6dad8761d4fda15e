"""The commands that stop, recover, resume and delete races."""

from typing import Any

import click

from git_speculate.cli.options import (
    budget_options,
    complete_key,
    config_option,
    create_option,
    events_option,
    json_option,
    race_argument,
    sandbox_option,
)
from git_speculate.cli.output import print_json_or_text
from git_speculate.util.text import (
    format_count,
    format_size,
    parse_duration,
    strip_control_characters,
    truncate_line,
)
lazy from git_speculate import Budget, api
lazy from git_speculate.cli.progress import display_race_progress
lazy from git_speculate.cli.summary import print_race_result

_MAX_IGNORED_PATH_COUNT = 100


@click.command("abort")
@race_argument
@create_option("--candidate KEY", "Stop only this one, permanently.", shell_complete=complete_key)
@create_option("--race RACE", "The same as the argument.", "race_id")
@json_option
def abort_race(race: str | None, candidate: str | None, race_id: str | None, as_json: bool) -> None:
    """Stop a running race, or one of its candidates.

    RACE is by default the latest that is running. The effect is that of Ctrl-C: the work is kept,
    and the race can be resumed.
    """
    print_race_result(api.abort_speculation(race or race_id, candidate=candidate), as_json=as_json)


@click.command("recover")
@race_argument
@create_option("--resume", "Then resume the race.")
@create_option("--coordinator-stopped", "Confirm that the process on another machine has stopped.")
@create_option("--revision REV", "The expected revision; fail if the race has changed since.")
@json_option
@events_option
def recover_race(resume: bool, as_json: bool, events: bool, **arguments: Any) -> int:
    """Release the race of a coordinator that has died.

    Nothing is deleted. In the clone that ran the race, a kernel lock proves that the coordinator is
    gone. Anywhere else you must confirm that.
    """
    if events and not resume:
        raise click.UsageError("--events goes with --resume")
    result = api.recover_speculation(**arguments)
    if resume:
        with display_race_progress(events=events) as on_event:
            result = api.resume_speculation(result.id, on_event=on_event)
        return print_race_result(result, as_json=as_json, events=events)
    text = f"race {result.id} is released\nnext: git speculate resume {result.id}"
    print_json_or_text(as_json, result, text)
    return 0


@click.command("resume")
@race_argument
@budget_options
@create_option("--wait", "First sleep until the usage limit resets.")
@sandbox_option
@config_option
@json_option
@events_option
def resume_race(as_json: bool, events: bool, tokens: dict[str, int], **arguments: Any) -> int:
    """Replay the candidates that did not finish.

    Interrupted and quota-stopped candidates start again from the baseline, as new attempts with the
    saved options. Their earlier work is kept, and finished candidates do not run again. --attempts,
    --tokens and --max-cost give new totals for the whole race. Exit statuses are those of start.
    """
    budget = Budget(arguments.pop("attempts"), cost=arguments.pop("max_cost"), **tokens)
    with display_race_progress(events=events) as on_event:
        result = api.resume_speculation(budget=budget, on_event=on_event, **arguments)
    return print_race_result(result, as_json=as_json, events=events)


@click.command("clean")
@race_argument
@create_option("--all", "Clean every race.", "everything")
@create_option("--older-than TIME", "Clean older races and bases, as in 7d.", type=parse_duration)
@create_option("--branches", "Delete the candidates' branches too.")
@create_option("--forget", "Delete the race's record, branches, refs and notes too.")
@create_option("--force", "Proceed even if that loses unmerged work, or files too large to save.")
@create_option("-n --dry-run", "Only print what would be removed.")
@json_option
def clean_races(dry_run: bool, as_json: bool, **arguments: Any) -> None:
    """Remove retained worktrees, logs and caches.

    Uncommitted work is first saved to a ref. Ignored files are not saved, and are listed. A running
    or unrecovered race is skipped. Without RACE, this cleans the latest race and removes this
    checkout's caches.
    """
    result = api.clean_speculations(dry_run=dry_run, **arguments)
    verbs = ["saved", "deleted", "removed", "forgot", "freed"]
    if dry_run:
        verbs = [f"would {verb}" for verb in ("save", "delete", "remove", "forget", "free")]
    saved, deleted, removed, forgot, freed = verbs
    lines = [
        f"{saved} uncommitted work to {work.ref}; to get it back:\n    {work.restore}"
        for work in result.saved
    ]
    listed_paths = result.ignored[:_MAX_IGNORED_PATH_COUNT]
    lines += [f"{deleted} the ignored {truncate_line(path, 1000)}" for path in listed_paths]
    if omitted_count := len(result.ignored) - len(listed_paths):
        lines.append(f"{deleted} {omitted_count:,} more ignored paths, which --json lists")
    lines += [f"{deleted} the unsaved {truncate_line(path, 1000)}" for path in result.unsaved]
    lines += [f"{removed} {path}" for path in result.worktrees]
    lines += [f"{deleted} {branch}" for branch in result.branches]
    lines += [f"{forgot} race {race_id}" for race_id in result.forgotten]
    worktrees = format_count(len(result.worktrees), "worktree")
    lines += [*result.skipped, f"{freed} {format_size(result.freed_bytes)} ({worktrees})"]
    print_json_or_text(as_json, result, strip_control_characters("\n".join(lines)))


COMMANDS = (abort_race, recover_race, resume_race, clean_races)
