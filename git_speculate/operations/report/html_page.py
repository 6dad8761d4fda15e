"""The report as one self-contained HTML file."""

import base64
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from git_speculate.operations.report.diff_data import collect_diff_data
from git_speculate.operations.report.overview import BASELINE_LABEL, RaceOverview
from git_speculate.race.messages import suggest_next_command
from git_speculate.race.state import Attempt
from git_speculate.repo.repository import Repository
from git_speculate.util.text import format_count, format_duration, strip_control_characters

_ASSETS_DIRECTORY = Path(__file__).with_name("assets")
_MAX_TIMESTAMP = 253_402_300_799  # the end of the year 9999
_MAX_IDLE_GAP_SECONDS = 60


class _Span(NamedTuple):
    """One phase of an attempt, with its times in seconds."""

    kind: Literal["agent", "repair", "pass", "fail"]
    start: float
    end: float


class _Timeline(NamedTuple):
    lanes: dict[str, list[_Span]]  # by entry name, relative to the start of the axis
    seconds: float
    idle_seconds: float  # omitted from the axis since nothing ran, as before a resume


def render_html_report(repo: Repository, overview: RaceOverview) -> str:
    diff_data, omitted_diffs = collect_diff_data(repo, overview)
    style = _read_asset("report.css")
    script = _read_asset("diff.js") + _read_asset("report.js")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_sanitize_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count_of=format_count, duration=format_duration, date=_format_date)
    return environment.from_string(_read_asset("report.html")).render(
        overview=overview,
        result=overview.result,
        baseline_label=BASELINE_LABEL,
        next_command=suggest_next_command(overview.result),
        timeline=_build_timeline(overview),
        sides=[side.name for side in diff_data.sides],
        omitted_diffs=omitted_diffs,
        style=Markup(style),
        style_hash=_compute_csp_hash(style),
        script=Markup(script),
        script_hash=_compute_csp_hash(script),
        # With `<` escaped, no text can close the <script> element that contains it.
        data=Markup(msgspec.json.encode(diff_data).decode().replace("<", "\\u003c")),
    )


def _read_asset(name: str) -> str:
    return (_ASSETS_DIRECTORY / name).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _sanitize_value(value: object) -> object:
    """Remove escape sequences and bidirectional overrides, which HTML escaping keeps."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return strip_control_characters(str(value)) if is_text else value


def _format_date(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(max(timestamp, 0), _MAX_TIMESTAMP)))


def _build_timeline(overview: RaceOverview) -> _Timeline:
    now = time.time() if overview.result.status == "running" else 0
    attempts = {entry.name: entry.attempt for entry in overview.entries if entry.attempt}
    attempt_spans = {name: list(_iter_spans(attempt, now)) for name, attempt in attempts.items()}
    origin = busy_until = overview.race.started_at
    idle_seconds = 0.0
    lanes = {}
    for name, spans in sorted(attempt_spans.items(), key=lambda item: item[1][0].start):
        if (gap_seconds := spans[0].start - busy_until) > _MAX_IDLE_GAP_SECONDS:
            idle_seconds += gap_seconds
        busy_until = max(busy_until, *(span.end for span in spans))
        offset = origin + idle_seconds
        lanes[name] = [_Span(kind, start - offset, end - offset) for kind, start, end in spans]
    return _Timeline(lanes, max(busy_until - origin - idle_seconds, 0.1), idle_seconds)


def _iter_spans(attempt: Attempt, now: float) -> Iterator[_Span]:
    """Yield the spans of `attempt`, without the validations that the user ran after it ended."""
    turns = [turn for turn in attempt.turns if not turn.by_user] or [attempt.turn]
    ended_at = max(now, turns[-1].passed_at) if attempt.seconds is None else attempt.ended_at
    end_times = [*(turn.started_at for turn in turns[1:]), ended_at]
    for turn, end_time in zip(turns, end_times, strict=True):
        runs = [run for run in turn.validations if run.started_at <= end_time]
        # Format 1 stores no start times for repairs, so its earlier turns have zero length.
        is_repair = turn.started_at > turns[0].started_at
        agent_end_time = runs[0].started_at if runs else end_time
        yield _Span("repair" if is_repair else "agent", turn.started_at, agent_end_time)
        for run in runs:
            start = run.started_at
            yield _Span("pass" if run.passed else "fail", start, start + run.seconds)
