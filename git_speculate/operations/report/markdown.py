"""The report as Markdown, for the body of a pull request or a CI job's summary."""

from collections.abc import Iterator, Sequence

from git_speculate.operations.report.markdown_escape import (
    escape_markdown_text,
    format_code_block,
    format_code_span,
    format_markdown_cell,
)
from git_speculate.operations.report.overview import RaceOverview, ReportEntry
from git_speculate.race.messages import suggest_next_command
from git_speculate.repo.changes import count_changed_lines, has_object
from git_speculate.repo.repository import Repository
from git_speculate.util.text import format_count

_MAX_REPORT_BYTES = 65_000  # GitHub's limit is 65,536 characters; the remainder is for the footer
_MAX_ROW_COUNT = 64
_MAX_FILE_COUNT = 50
_MAX_SUITE_COUNT = 8  # a wider matrix is unreadable, and the candidate table has its totals


def render_markdown_report(repo: Repository, overview: RaceOverview) -> str:
    """Join the sections, most important first, omitting each that exceeds the remaining size."""
    sections = []
    omitted_count = 0
    remaining_bytes = _MAX_REPORT_BYTES
    for section in _render_sections(repo, overview):
        if (size := len(section.encode()) + 2) <= remaining_bytes:
            sections.append(section)
            remaining_bytes -= size
        else:
            omitted_count += 1
    note = f"{format_count(omitted_count, 'section')} did not fit. " if omitted_count else ""
    command = format_code_span(f"git speculate report {overview.result.id}")
    return "\n\n".join([*sections, f"{note}For the diffs and the timeline, run {command}.\n"])


def _render_sections(repo: Repository, overview: RaceOverview) -> Iterator[str]:
    winner = overview.winner
    subject = f"{format_code_span(winner.name)} " if winner else ""
    yield f"## {subject}{overview.headline}"
    yield " ".join(map(escape_markdown_text, overview.reasons))
    yield "\n".join(f"- **{title}:** {text}" for title, text in _collect_summary(overview).items())
    if brief := overview.options.brief.strip():
        yield f"### Task\n\n{format_code_block(brief, 4000)}"
    if winner and winner.reply:
        yield f"### The winner's closing words\n\n{format_code_block(winner.reply, 6000)}"
    yield f"### Candidates\n\n{_render_candidate_table(overview)}"
    if (matrix := overview.matrix) and len(matrix.suites) <= _MAX_SUITE_COUNT:
        header = ["Code \\ tests", *map(format_markdown_cell, matrix.suites)]
        rows = [
            [format_markdown_cell(name), *("**FAIL**" if cell == "fail" else cell for cell in row)]
            for name, row in matrix.rows.items()
        ]
        yield f"### Cross-tests\n\n{_render_table(header, rows)}"
    if winner and (rows := _list_changed_files(repo, overview.result.baseline, winner)):
        table = _render_table(["File", "Lines"], rows, ["Lines"], _MAX_FILE_COUNT)
        yield _render_details(f"The winner changed {format_count(len(rows), 'file')}", table)
    check = overview.result.baseline_check
    if check and check.output.strip():
        output = format_code_block(check.output, 2000)
        yield _render_details(f"The baseline: {check.status}", output)
    for entry in overview.entries:
        if blocks := list(_render_entry(entry, include_reply=entry is not winner)):
            yield _render_details(f"<code>{entry.name}</code>: {entry.verdict}", *blocks)


def _collect_summary(overview: RaceOverview) -> dict[str, str]:
    result, quote = overview.result, format_code_span
    fields = {"Race": f"{quote(result.id)} from {quote(result.baseline[:10])}"}
    if result.parent:
        fields["Continues"] = f"{quote(result.parent.key)} of {quote(result.parent.race)}"
    if winner := result.winner:
        suffix = ", merged" if result.merged else ""
        fields["Branch"] = f"{quote(winner.branch)} at {quote(str(winner.commit)[:10])}{suffix}"
    fields["Validation"] = quote(overview.options.validate, 500)
    fields |= overview.totals
    for topic, message in overview.messages.items():
        fields[topic.capitalize()] = escape_markdown_text(message, 1000)
    if not winner:
        fields["Next"] = quote(suggest_next_command(result))
    return fields


def _render_candidate_table(overview: RaceOverview) -> str:
    columns = overview.columns
    rows = []
    for entry in overview.entries:
        candidate, cells = entry.candidate, entry.cells
        names = map(format_markdown_cell, (entry.name, candidate.model or candidate.agent or ""))
        metrics = (cells.get(title, "") for title in columns)
        rows.append([*names, entry.verdict, candidate.evidence or "", *metrics])
    table = _render_table(["Candidate", "Agent", "Verdict", "Evidence", *columns], rows, columns)
    if overview.has_subscription:
        table += "\n\n\\* A list price, which a subscription covers."
    return table


def _list_changed_files(repo: Repository, baseline: str, entry: ReportEntry) -> list[list[str]]:
    """Return a table row for each file that `entry` changes, if this clone has the commits."""
    commit = entry.candidate.commit
    if not (commit and has_object(repo, commit) and has_object(repo, baseline)):
        return []
    rows = []
    for path, count in count_changed_lines(repo, baseline, commit).items():
        lines = "binary" if count.is_binary else f"+{count.added:,} -{count.deleted:,}"
        rows.append([format_markdown_cell(path), lines])
    return rows


def _render_entry(entry: ReportEntry, *, include_reply: bool) -> Iterator[str]:
    runs = entry.runs
    output = runs[-1].record.output.strip() if runs else ""
    for message in entry.messages:
        first_line, _, details = message.partition("\n")
        yield f"- {escape_markdown_text(first_line, 500)}"
        output = output or details
    if include_reply and entry.reply:
        yield f"Its closing words:\n\n{format_code_block(entry.reply, 1500)}"
    if output:
        yield f"The end of its last validation:\n\n{format_code_block(output, 1500)}"


def _render_details(summary: str, *blocks: str) -> str:
    return "\n\n".join([f"<details><summary>{summary}</summary>", *blocks, "</details>"])


def _render_table(
    header: list[str],
    rows: list[list[str]],
    numeric_columns: Sequence[str] = (),
    max_rows: int = _MAX_ROW_COUNT,
) -> str:
    """Render the first `max_rows` of `rows`, omitting the columns that are empty in them."""
    alignments = ["--:" if title in numeric_columns else "---" for title in header]
    body = rows[:max_rows]
    indexes = [index for index in range(len(header)) if any(row[index] for row in body)]
    lines = [f"| {' | '.join(row[i] for i in indexes)} |" for row in [header, alignments, *body]]
    if len(rows) > max_rows:
        lines.append(f"\nAnd {len(rows) - max_rows:,} more.")
    return "\n".join(lines)
