"""The result of a race or a batch, as text for a terminal."""

import textwrap
import time

import click

from git_speculate.cli.output import (
    apply_style,
    format_status,
    get_terminal_width,
    print_json,
    print_message,
    print_next_command,
    print_table,
)
from git_speculate.race.messages import (
    describe_evidence,
    format_tokens,
    format_verdict,
    get_candidate_messages,
    get_race_messages,
    suggest_next_command,
)
from git_speculate.race.result import Candidate, Changes, Integration, SpeculationResult
from git_speculate.util.text import (
    format_cost,
    format_count,
    format_duration,
    format_list,
    get_first_line,
    strip_control_characters,
    truncate_line,
)
lazy from git_speculate import BatchResult

_EXIT_STATUSES = frozendict(
    {"winner": 0, "no-winner": 1, "budget-exhausted": 3, "quota": 4, "aborted": 130}
)
_MAX_REPLY_LINE_COUNT = 12
_MAX_REPLY_LENGTH = 4000


def print_race_result(result: SpeculationResult, *, as_json: bool, events: bool = False) -> int:
    """Print `result`, unless it was the last of the `events`. Return its exit status."""
    if not events:
        (print_json if as_json else _print_race_summary)(result)
    return _EXIT_STATUSES.get(result.status, 2)


def print_integration(integration: Integration) -> None:
    reason = integration.reason or f"it merges into {integration.host.branch}"
    print_message(format_status(integration.status), reason)


def print_batch_summary(result: BatchResult) -> None:
    rows = [_format_task_row(race) for race in result.races]
    other_tasks = [(failure.id, apply_style("error", "red")) for failure in result.errors]
    for task, status in other_tasks + [(task, "not started") for task in result.unstarted]:
        rows.append({"TASK": truncate_line(task, 64), "STATUS": status})
    print_table(rows, text_column_count=4)
    total = f"{sum(race.status == 'winner' for race in result.races)} of {len(rows)} won"
    if cost := sum(race.usage.cost or 0 for race in result.races):
        total += f"; cost at list prices: {format_cost(cost)}"
    click.echo(f"\n{total}\n")
    for failure in result.errors:
        print_message(apply_style(truncate_line(failure.id, 64), bold=True), failure.error.message)
    for race in result.races:
        if message := _get_failure_message(race):
            print_message(apply_style(race.id, bold=True), message)
    for conflict in result.conflicts:
        rivals = format_list(conflict.rivals)
        message = f"the winner of {conflict.race}, with "
        message += f"that of {rivals}" if rivals else "what is merged before it"
        message += f" in {format_list(conflict.paths)}" if conflict.paths else ""
        print_message(format_status("conflict"), message)
    if result.merge_order:
        click.echo("\n  ".join(["these merge, in this order:", *result.merge_commands]))
    if result.unstarted or any(race.status not in ("winner", "no-winner") for race in result.races):
        click.echo("to resume the unfinished tasks, run the same command again")


def _print_race_summary(result: SpeculationResult) -> None:
    race_id, origin = apply_style(result.id, bold=True), result.baseline[:10]
    if parent := result.parent:
        origin += f" ({truncate_line(parent.key)} of race {truncate_line(parent.race)})"
    click.echo(f"race {race_id} from {origin}: {format_status(result.status)}\n")
    attempts = {f"{earlier.key}/{earlier.attempt}": earlier for earlier in result.previous_attempts}
    attempts |= {candidate.key: candidate for candidate in result.candidates}
    rows = [_format_attempt_row(name, candidate, result) for name, candidate in attempts.items()]
    print_table(rows, text_column_count=3)
    click.echo(f"\n{_format_usage(result)}\n")
    if any(candidate.rival_tests for candidate in result.candidates):
        print_table(_format_cross_test_rows(result))
        click.echo()
    messages = [
        (apply_style(name, bold=True), text)
        for name, candidate in attempts.items()
        for text in get_candidate_messages(candidate, result)
    ]
    for topic, text in get_race_messages(result).items():
        messages.append((apply_style(topic, "yellow"), text))
    for label, text in messages:
        print_message(label, text)
    if messages:
        click.echo()
    if result.winner:
        _print_winner(result, result.winner)
    if result.merged:
        print_message(format_status("merged"), "the winner's change is on your branch")
    elif result.integration:
        print_integration(result.integration)
    print_next_command(suggest_next_command(result))


def _print_winner(result: SpeculationResult, winner: Candidate) -> None:
    """Print the end of `winner`'s reply, where agents summarize their work, and why it won."""
    if winner.result and winner.result.text:
        reply = strip_control_characters(winner.result.text[-_MAX_REPLY_LENGTH:])
        width = min(get_terminal_width(), 100) - 4
        lines = [*textwrap.wrap(line, width) for line in reply.split("\n")]
        if len(lines) > _MAX_REPLY_LINE_COUNT:
            lines = ["...", *lines[-_MAX_REPLY_LINE_COUNT:]]
        click.echo(f"{apply_style(winner.key, bold=True)} said:")
        click.echo("".join(f"  | {line}\n" for line in lines))
    if result.win_reason:
        print_message(apply_style("winner", "green"), f"{winner.key}, as {result.win_reason}")
        if winner.evidence:
            color = "green" if winner.evidence == "proven" else "yellow"
            print_message(apply_style(winner.evidence, color), describe_evidence(result, winner))


def _format_attempt_row(name: str, candidate: Candidate, race: SpeculationResult) -> dict[str, str]:
    seconds, cost, reply = candidate.seconds, candidate.cost, candidate.result
    if seconds is None and candidate.started_at and race.status == "running":
        seconds = time.time() - candidate.started_at
    return {
        "CANDIDATE": name,
        "VERDICT": format_status(format_verdict(candidate)),
        "EVIDENCE": candidate.evidence or "",
        "FILES": f"{candidate.changes.files:,}" if candidate.changes else "",
        "LINES": _format_line_counts(candidate.changes),
        "TIME": "" if seconds is None else format_duration(seconds),
        "TOKENS": format_tokens(reply.usage) if reply and race.usage.tokens.total else "",
        "COST": "" if cost is None else format_cost(cost) + ("*" if candidate.subscription else ""),
        "SCORE": "" if candidate.score is None else f"{candidate.score:g}",
    }


def _format_task_row(race: SpeculationResult) -> dict[str, str]:
    winner, usage = race.winner, race.usage
    return {
        "TASK": race.id,
        "STATUS": format_status("merged" if race.merged else race.status),
        "WINNER": winner.key if winner else "",
        "EVIDENCE": (winner.evidence or "") if winner else "",
        "LINES": _format_line_counts(winner.changes) if winner else "",
        "TOKENS": format_tokens(usage.tokens) if usage.tokens.total else "",
        "COST": "" if usage.cost is None else format_cost(usage.cost),
    }


def _format_line_counts(changes: Changes | None) -> str:
    return f"+{changes.added:,} -{changes.deleted:,}" if changes else ""


def _format_usage(result: SpeculationResult) -> str:
    tokens = result.usage.tokens
    counts = {"input": tokens.input, "cached": tokens.cached}
    counts |= {"cache-created": tokens.cache_created, "output": tokens.output}
    parts = [format_count(result.usage.attempts, "attempt")]
    if totals := ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count):
        parts.append(f"tokens: {totals}" if tokens.complete else f"tokens: at least {totals}")
    if result.review_tokens and result.review_tokens.total:
        parts.append(f"reviews: {format_tokens(result.review_tokens)}")
    if result.usage.cost is not None:
        parts.append(f"cost: {format_cost(result.usage.cost)}")
    if any(entry.subscription and entry.cost is not None for entry in result.candidates):
        parts.append("* list price, which your subscription covers")
    return "; ".join(parts)


def _format_cross_test_rows(result: SpeculationResult) -> list[dict[str, str]]:
    """Return the matrix of code against rivals' tests, or totals if it is too wide to print."""
    keys = [candidate.key for candidate in result.candidates]
    outcomes = {entry.key: entry.rival_tests for entry in result.candidates if entry.rival_tests}
    authors = {*(*tests.passed, *tests.failed) for tests in outcomes.values()}
    suites = [key for key in keys if key in authors]
    corner_title = "CODE \\ TESTS"
    if sum(max(len(title), 4) + 2 for title in (corner_title, *suites)) > get_terminal_width():
        return [
            {
                "CODE": key,
                "RIVALS' TESTS PASSED": f"{len(runs.passed)} of {len(runs.passed + runs.failed)}",
                "FAILED": format_list(runs.failed, 3),
            }
            for key, runs in outcomes.items()
        ]
    rows = []
    for key in keys:
        cells = {key: "own"} if key in authors else {}
        if tests := outcomes.get(key):
            cells |= dict.fromkeys(tests.passed, apply_style("pass", "green"))
            cells |= dict.fromkeys(tests.failed, apply_style("FAIL", "red"))
        if cells:
            rows.append({corner_title: key} | {suite: cells.get(suite, "") for suite in suites})
    return rows


def _get_failure_message(race: SpeculationResult) -> str | None:
    if race.status == "no-winner":
        return get_first_line(race.error or f"none passed; see `git speculate show {race.id}`")
    if race.integration and race.integration.status == "blocked" and not race.merged:
        return race.integration.reason
    return None
