"""The commands that decide and check what may be merged."""

from contextlib import nullcontext
from typing import Any
lazy import shlex

import click

from git_speculate.cli.options import (
    config_option,
    create_option,
    json_option,
    key_argument,
    race_argument,
    race_option,
    sandbox_option,
)
from git_speculate.cli.output import (
    format_status,
    print_json,
    print_json_or_text,
    print_message,
    print_next_command,
)
lazy from git_speculate import HookStatus, api
lazy from git_speculate.cli.progress import display_race_progress
lazy from git_speculate.cli.summary import print_integration, print_race_result

_CHECK_EXIT_STATUSES = frozendict(clean=0, conflict=1, blocked=3)


@click.command("validate")
@key_argument
@create_option("--validate CMD", "Run CMD in place of the race's validation.")
@race_option
@sandbox_option
@config_option
@json_option
def validate_candidate(as_json: bool, **arguments: Any) -> int:
    """Validate the tip of a candidate's branch now.

    Use it after an edit of your own, on the commit of an agent that was stopped, or with a
    corrected command. If the commit passes, the guard lets it be merged. Exits with 1 if it does
    not.
    """
    with display_race_progress() as on_event:
        result = api.validate_candidate(on_event=on_event, **arguments)
    subject = f"{result.key} at {result.commit[:10]}"
    if as_json:
        print_json(result)
    elif result.passed:
        print_message(format_status("ok"), f"{subject} passed")
        print_next_command(f"git merge {shlex.quote(result.branch)}")
    else:
        print_message(format_status("rejected"), f"{subject}: {result.reason}")
    return 0 if result.passed else 1


@click.command("pick")
@key_argument
@create_option("--force", "Pick even a commit that has never passed.")
@race_option
@json_option
def pick_candidate(key: str, force: bool, race: str | None, as_json: bool) -> None:
    """Make a candidate the winner, by your own choice.

    The guard then lets the tip of its branch be merged, and stats counts the win as its own.
    """
    print_race_result(api.pick_candidate(key, race, force=force), as_json=as_json)


@click.command("check")
@race_argument
@create_option("--branch B", "Check this branch in place of the winner.")
@create_option("--commit C", "The commit that the branch must be at.")
@create_option("--validate", "Also run the race's setup and validation on the merged tree.")
@sandbox_option
@config_option
@json_option
def check_integration(validate: bool, as_json: bool, **arguments: Any) -> int:
    """Check that the winner merges into HEAD now.

    The merge is tried in memory, so neither files nor index are touched. Exits with 0 if it is
    clean, 1 if it conflicts and 3 if something else blocks it.
    """
    with display_race_progress() if validate else nullcontext() as on_event:
        result = api.check_integration(validate=validate, on_event=on_event, **arguments)
    if as_json:
        print_json(result)
    else:
        print_integration(result)
        if result.merge_command:
            print_next_command(result.merge_command)
    return _CHECK_EXIT_STATUSES[result.status]


@click.group("hook")
def manage_hook() -> None:
    """Guard git merge, so that only validated commits get in.

    The guard refuses a candidate's branch that never passed, has moved since, or now conflicts.
    GIT_SPECULATE_ALLOW=1 overrides it.
    """


@manage_hook.command("install")
@json_option
def install_hook(as_json: bool) -> None:
    """Install the guard beside any existing hooks."""
    _print_hook_status(api.install_hook(), as_json)


@manage_hook.command("uninstall")
@json_option
def uninstall_hook(as_json: bool) -> None:
    """Remove the guard, and leave other hooks unchanged."""
    _print_hook_status(api.uninstall_hook(), as_json)


@manage_hook.command("status")
@json_option
def show_hook_status(as_json: bool) -> None:
    """Print whether the guard is installed."""
    _print_hook_status(api.hook_status(), as_json)


def _print_hook_status(status: HookStatus, as_json: bool) -> None:
    text = "the guard is not installed; `git speculate hook install` adds it"
    if status.installed:
        text = f"the guard is installed in {status.directory}"
        for name, is_present in status.hooks.items():
            if not is_present:
                text += f"; {name} is missing, so install it again"
    print_json_or_text(as_json, status, text)


COMMANDS = (validate_candidate, pick_candidate, check_integration, manage_hook)
