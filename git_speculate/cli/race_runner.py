"""Running a race for a command, in the foreground or in a detached process."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

import click
import msgspec

from git_speculate import api
from git_speculate.cli.diagnostics import convert_exception, create_log, is_verbose, print_error
from git_speculate.cli.output import print_json_or_text
from git_speculate.cli.progress import display_race_progress
from git_speculate.cli.summary import print_race_result
from git_speculate.race.events import Error, Event, RaceEvent, ResultEvent
from git_speculate.race.result import SpeculationResult
from git_speculate.util.text import strip_control_characters

type RaceFunction = Callable[..., SpeculationResult]  # takes the keyword `on_event`


def run_race(run: RaceFunction, *, detach: bool, as_json: bool, events: bool) -> int:
    """Call `run`, print its progress and its result, and return the exit status."""
    if detach and events:
        raise click.UsageError("give only one of --detach and --events")
    if detach:
        return _run_detached(run, as_json=as_json)
    with display_race_progress(events=events) as on_event:
        result = run(on_event=on_event)
    if result.winner:
        print_guard_hint()
    return print_race_result(result, as_json=as_json, events=events)


def print_guard_hint() -> None:
    if not api.hook_status().installed:
        hint = "`git speculate hook install` guards `git merge` against unvalidated commits"
        click.echo(f"hint: {hint}", err=True)


def _run_detached(run: RaceFunction, *, as_json: bool) -> int:
    """Call `run` in a child process. Print the race's id once it is saved, or an earlier error."""
    null_fd = stderr_fd = os.open(os.devnull, os.O_RDWR)
    if is_verbose():
        stderr_fd, path = create_log("verbose")
        click.echo(f"log: {path}", err=True)
    read_fd, write_fd = os.pipe()
    sys.stdout.flush()
    if os.fork() == 0:
        os.setsid()
        for target_fd, source_fd in enumerate((null_fd, null_fd, stderr_fd)):
            os.dup2(source_fd, target_fd)
        _run_in_child_process(run, write_fd)
    os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        data = pipe.read()
    if not data:
        return print_error(Error("io", "the race died before it started; run it without --detach"))
    reply: str | Error = msgspec.json.decode(data, type=str | Error)
    if isinstance(reply, Error):
        return print_error(reply)
    print_guard_hint()
    print_json_or_text(as_json, {"id": reply}, reply)
    return 0


def _run_in_child_process(run: RaceFunction, write_fd: int) -> NoReturn:
    race_id = None

    def send_reply(reply: str | Error) -> None:
        with open(write_fd, "wb") as pipe:  # the parent continues when this is closed
            pipe.write(msgspec.json.encode(reply))

    def handle_event(event: Event) -> None:
        nonlocal race_id
        # A named race that has already finished emits only its result.
        if race_id is None and isinstance(event, RaceEvent | ResultEvent):
            race_id = event.id if isinstance(event, RaceEvent) else event.result.id
            send_reply(race_id)

    try:
        run(on_event=handle_event)
    except Exception as exception:
        error = convert_exception(exception, race_id)
        if race_id is None:
            send_reply(Error(error.code, strip_control_characters(error.message)))
    finally:
        os._exit(0)
