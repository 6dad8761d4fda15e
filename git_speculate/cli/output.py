"""Terminal output: JSON, colours, tables and labelled messages."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
lazy import textwrap

import click
lazy import msgspec

from git_speculate.util.text import strip_control_characters

STDOUT_FD = 1
STDERR_FD = 2
STATUS_COLORS = frozendict(
    dict.fromkeys(("winner", "runner-up", "merged", "clean", "ok"), "green")
    | dict.fromkeys(("failed", "conflict", "no-winner"), "red")
    | dict.fromkeys(("rejected", "quota", "blocked", "warning"), "yellow")
    | dict.fromkeys(("budget-exhausted", "interrupted"), "yellow")
    | dict.fromkeys(("running", "validating"), "cyan")
)
_MAX_TAIL_LINE_COUNT = 4


def format_json(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document))


def print_json(document: object) -> None:
    click.echo(format_json(document))


def print_json_or_text(as_json: bool, document: object, text: str) -> None:
    click.echo(format_json(document) if as_json else text)


def write_unbuffered_line(descriptor: int, line: bytes) -> None:
    """Write `line` and a newline to `descriptor`, bypassing Python's buffers.

    A thread that is blocked on a full pipe inside `sys.stdout` would keep the process from exiting.
    """
    remaining = line + b"\n"
    while remaining:
        remaining = remaining[os.write(descriptor, remaining) :]


def apply_style(text: str, color: str | None = None, *, bold: bool = False) -> str:
    """Return `text` with ANSI styles, which `click.echo` strips unless it writes to a terminal."""
    if os.environ.get("NO_COLOR") or not (color or bold):
        return text
    return click.style(text, fg=color, bold=bold or None)


def format_status(status: str) -> str:
    return apply_style(status, STATUS_COLORS.get(status))


def get_terminal_width() -> int:
    """Return what `shutil.get_terminal_size` would. That module's import would slow `list`."""
    with suppress(KeyError, ValueError):
        if (width := int(os.environ["COLUMNS"])) > 0:
            return width
    return (os.isatty(STDOUT_FD) and os.get_terminal_size(STDOUT_FD).columns) or 200


def print_next_command(command: str) -> None:
    click.echo(f"next: {apply_style(command, bold=True)}")


def print_message(label: str, text: str) -> None:
    """Print `label` and the first line of `text`, wrapped, then the tail of its other lines."""
    width = get_terminal_width()
    first_line, *output = strip_control_characters(text).split("\n")
    prefix = f"{click.unstyle(label)}: "
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    lines = [f"{label}: {wrapper.fill(prefix + first_line).removeprefix(prefix)}"]
    tail = [line for line in output if any(map(str.isalnum, line))][-_MAX_TAIL_LINE_COUNT:]
    click.echo("\n".join(lines + [f"  | {line.expandtabs()}"[:width] for line in tail]))


def print_table(rows: Sequence[Mapping[str, str]], text_column_count: int | None = None) -> None:
    """Print `rows`, with the keys of the first as the header.

    Empty columns are omitted. Those after the first `text_column_count` are aligned right.
    """
    columns = []
    for index, title in enumerate(rows[0]):
        if any(cells := [row.get(title, "") for row in rows]):
            is_numeric = text_column_count is not None and index >= text_column_count
            columns.append(_pad_cells([title, *cells], align_right=is_numeric))
    header, *lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    click.echo("\n".join([apply_style(header, bold=True), *lines]))


def _pad_cells(cells: list[str], *, align_right: bool) -> list[str]:
    lengths = [len(click.unstyle(cell) if "\x1b" in cell else cell) for cell in cells]
    width = max(lengths)
    return [
        " " * (width - length) + cell if align_right else cell + " " * (width - length)
        for cell, length in zip(cells, lengths, strict=True)
    ]
