"""Views of a running race or batch: JSON Lines, plain lines, or a live table.

Every cell of a live table is a `Text`, so that rich does not parse an agent's output as markup.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
lazy from rich.console import Console, Group, RenderableType
lazy from rich.live import Live
lazy from rich.table import Table
lazy from rich.text import Text

from git_speculate.cli.diagnostics import is_verbose
from git_speculate.cli.output import STATUS_COLORS, STDERR_FD, STDOUT_FD, write_unbuffered_line
from git_speculate.config.options import Budget
from git_speculate.race.events import (
    ActivityEvent,
    CandidateEvent,
    Event,
    ProgressEvent,
    RaceEvent,
    ResultEvent,
)
from git_speculate.race.messages import format_tokens, format_verdict
from git_speculate.race.result import Candidate, Tokens
from git_speculate.util.text import (
    format_cost,
    format_duration,
    get_first_line,
    strip_control_characters,
    truncate_line,
)
lazy from git_speculate import TaskEvent

_TRANSIENT_MESSAGE_INTERVAL_SECONDS = 15
_ACTIVE_STATUSES = ("running", "validating")


@contextmanager
def display_race_progress(*, events: bool = False) -> Iterator[Callable[[Event], None]]:
    """Yield a listener that prints JSON Lines if `events`, and else shows progress on stderr."""
    if events:
        yield lambda event: write_unbuffered_line(STDOUT_FD, msgspec.json.encode(event))
    elif _can_show_live_table():
        view = _LiveRaceView()
        with _create_live_display(view.console, view.render_table):
            yield view.handle_event
    else:
        yield PlainRaceView().handle_event


@contextmanager
def display_batch_progress() -> Iterator[Callable[[TaskEvent], None]]:
    """Yield a listener that shows a batch's progress on standard error."""
    if _can_show_live_table():
        console = Console(stderr=True)
        view = _BatchView(lambda line: console.print(Text(line)))
        with _create_live_display(console, view.render_table):
            yield view.handle_event
    else:
        yield _BatchView(_print_plain_line).handle_event


class PlainRaceView:
    """A view that prints one line per event, and rate-limits transient messages."""

    def __init__(self) -> None:
        self._next_transient_time = 0.0

    def handle_event(self, event: Event) -> None:
        match event:
            case RaceEvent():
                keys = ", ".join(candidate.key for candidate in event.candidates)
                _print_plain_line(f"race {event.id}: {keys}")
            case ProgressEvent(transient=False):
                self._next_transient_time = 0
                _print_plain_line(strip_control_characters(event.message))
            case ProgressEvent() if time.monotonic() > self._next_transient_time:
                self._next_transient_time = time.monotonic() + _TRANSIENT_MESSAGE_INTERVAL_SECONDS
                _print_plain_line(strip_control_characters(event.message))
            case CandidateEvent(candidate=candidate):
                line = f"{candidate.key}: {format_verdict(candidate)}"
                if candidate.reason:
                    line += f" ({truncate_line(get_first_line(candidate.reason))})"
                _print_plain_line(line)


class _LiveRaceView:
    """A table of a race's candidates. rich renders it on its own thread."""

    def __init__(self) -> None:
        self.console = Console(stderr=True)
        self._race_id = ""
        self._budget = Budget()
        self._tokens = Tokens()
        self._cost: float | None = None
        self._candidates: dict[str, Candidate] = {}
        self._activity: dict[str, ActivityEvent] = {}
        self._changed_at: dict[str, float] = {}
        self._caption = ""

    def handle_event(self, event: Event) -> None:
        if not isinstance(event, ActivityEvent):
            self._caption = ""
        match event:
            case RaceEvent():
                self._race_id, self._budget, self._tokens = event.id, event.budget, event.tokens
                self._candidates = {candidate.key: candidate for candidate in event.candidates}
            case CandidateEvent(candidate=candidate):
                self._candidates[candidate.key] = candidate
                self._changed_at[candidate.key] = time.time()
            case ActivityEvent():
                self._activity[event.key] = event
                self._tokens, self._cost = event.race_tokens, event.race_cost
            case ProgressEvent(transient=True):
                self._caption = truncate_line(event.message)
            case ProgressEvent():
                self.console.print(Text(strip_control_characters(event.message)))

    def render_table(self) -> Group:
        caption = [Text(self._caption, no_wrap=True, overflow="ellipsis")] if self._caption else []
        rows = [self._render_row(candidate) for candidate in list(self._candidates.values())]
        if not rows:
            return Group(*caption)
        table = Table(box=None, pad_edge=False, expand=True)
        table.add_column("CANDIDATE", no_wrap=True, max_width=24)
        table.add_column("PHASE", no_wrap=True, width=10)
        table.add_column("TIME", justify="right", no_wrap=True, width=6)
        table.add_column("TOKENS", justify="right", no_wrap=True)
        if any(row["COST"] for row in rows):
            table.add_column("COST", justify="right", no_wrap=True)
        table.add_column("NOW", no_wrap=True, ratio=1)
        for row in rows:
            table.add_row(*(row[str(column.header)] for column in table.columns))
        return Group(self._render_heading(), table, *caption)

    def _render_heading(self) -> Text:
        parts = [f"race {self._race_id}"]
        for kind, limit in self._budget.token_limits.items():
            parts.append(f"{kind} {getattr(self._tokens, kind):,}/{limit:,}")
        if self._budget.cost:
            parts.append(f"cost {format_cost(self._cost or 0)}/{format_cost(self._budget.cost)}")
        return Text("   ".join(parts), style="bold")

    def _render_row(self, candidate: Candidate) -> dict[str, Text]:
        tokens = candidate.result.usage if candidate.result else None
        cost, detail = candidate.cost, get_first_line(candidate.reason or "")
        if (activity := self._activity.get(candidate.key)) and candidate.status in _ACTIVE_STATUSES:
            tokens, cost, detail = activity.tokens, activity.cost, activity.text
        seconds = self._get_elapsed_seconds(candidate)
        verdict = format_verdict(candidate)
        return {
            "CANDIDATE": Text(candidate.key),
            "PHASE": Text(verdict, style=STATUS_COLORS.get(verdict, "")),
            "TIME": Text(format_duration(seconds) if seconds else ""),
            "TOKENS": Text(format_tokens(tokens) if tokens else ""),
            "COST": Text("" if cost is None else format_cost(cost)),
            "NOW": Text(truncate_line(detail), style="dim"),
        }

    def _get_elapsed_seconds(self, candidate: Candidate) -> float | None:
        if candidate.seconds or not candidate.started_at:
            return candidate.seconds
        if candidate.status in _ACTIVE_STATUSES:
            return time.time() - candidate.started_at
        # The attempt has its verdict, and is not closed yet.
        return self._changed_at.get(candidate.key, candidate.started_at) - candidate.started_at


class _BatchView:
    """A line for each message and each finished task, and a table of the running tasks."""

    def __init__(self, print_line: Callable[[str], None]) -> None:
        self._print_line = print_line
        self._task_count = 0
        self._running: dict[str, dict[str, str]] = {}  # statuses by task and candidate key
        self._finished: dict[str, str] = {}  # statuses by task
        self._costs: dict[str, float] = {}
        self._messages: set[str] = set()  # a message that every task emits is printed once

    def handle_event(self, task_event: TaskEvent) -> None:
        task, self._task_count = task_event.task, task_event.tasks
        match task_event.event:
            case RaceEvent(candidates=candidates):
                self._running[task] = {candidate.key: candidate.status for candidate in candidates}
            case CandidateEvent(candidate=candidate) if task in self._running:
                self._running[task][candidate.key] = format_verdict(candidate)
            case ResultEvent(result=result):
                self._running.pop(task, None)
                self._finished[task] = result.status
                self._costs[task] = result.usage.cost or 0
                line = f"[{len(self._finished)}/{self._task_count}] {task}: {result.status}"
                self._print_line(f"{line} ({result.winner.key})" if result.winner else line)
            case ProgressEvent(transient=False, message=text) if text not in self._messages:
                self._messages.add(text)
                self._print_line(strip_control_characters(f"{task}: {text}" if task else text))

    def render_table(self) -> Group:
        counts = Counter(list(self._finished.values()))
        parts = [f"{len(self._finished)} of {self._task_count} tasks"]
        parts += [f"{status} {count}" for status, count in counts.items()]
        if cost := sum(list(self._costs.values())):
            parts.append(format_cost(cost))
        table = Table("TASK", "CANDIDATES", box=None, pad_edge=False)
        for task, statuses in list(self._running.items()):
            cell = "  ".join(f"{key}: {status}" for key, status in list(statuses.items()))
            table.add_row(Text(task), Text(cell, no_wrap=True, overflow="ellipsis"))
        return Group(Text("   ".join(parts), style="bold"), table)


def _can_show_live_table() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not is_verbose()


def _create_live_display(console: Console, render: Callable[[], RenderableType]) -> Live:
    return Live(console=console, get_renderable=render, transient=True, redirect_stdout=False)


def _print_plain_line(line: str) -> None:
    if line:
        write_unbuffered_line(STDERR_FD, line.encode())
