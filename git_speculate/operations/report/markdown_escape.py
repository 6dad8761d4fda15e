"""Escaping untrusted text, so that it cannot inject Markdown, mention a user or close an issue."""

import re

from git_speculate.util.text import strip_control_characters, truncate_line

_WORD_JOINER = "\N{WORD JOINER}"
# A squash merge makes a pull request's body a commit message, where fences protect nothing. An
# invisible character after each of these keeps a forge or a CI runner from parsing it.
_FORGE_TRIGGER_PATTERN = re.compile(
    r"""  @ (?=\w)                                            # a mention
        | \# (?=\d) | \bG (?=H-\d)                            # an issue
        | / (?=(?:issues|pull|merge_requests)/\d)             # an issue's URL
        | \[ (?=skip[ -]|ci\ skip|no\ ci|actions\ skip)       # [skip ci]
        | ^[ \t]* (?:co|signed|skip) (?=-[\w-]+:)             # a trailer
        | ^[ \t]* : (?=:) | \# (?=\#\[)                       # a command to the runner
        | `{16} (?=`)                                         # too many backticks for any fence
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_PLAIN_TEXT_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9 ,;'-]*(?:: [A-Za-z0-9 ,;'-]+)?\.?")


def format_code_span(text: str, max_length: int = 200) -> str:
    """Return `text` as a one-line code span of at most `max_length` characters."""
    line = _escape_forge_triggers(truncate_line(text, max_length))
    if "`" not in line:
        return f"`{line}`" if line else ""
    delimiter = _build_backtick_delimiter(line, 1)
    return f"{delimiter} {line} {delimiter}"


def format_markdown_cell(text: str) -> str:
    """Return `text` as a code span without `|`, which ends a table cell even in a code span."""
    return format_code_span(text.replace("|", "\N{BROKEN BAR}"), 80)


def escape_markdown_text(text: str, max_length: int = 300) -> str:
    """Return `text` as one plain line if it has no Markdown syntax, and otherwise as code."""
    line = truncate_line(text, max_length)
    if _PLAIN_TEXT_PATTERN.fullmatch(line):
        return _escape_forge_triggers(line)
    return format_code_span(line, max_length)


def format_code_block(text: str, max_length: int) -> str:
    """Return `text` as a fenced block, without its middle if it is longer than `max_length`."""
    if len(text) > max_length:
        half = max_length // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    body = _escape_forge_triggers(strip_control_characters(text)).strip("\n")
    fence = _build_backtick_delimiter(body, 3)
    return f"{fence}text\n{body}\n{fence}"


def _escape_forge_triggers(text: str) -> str:
    return _FORGE_TRIGGER_PATTERN.sub(rf"\g<0>{_WORD_JOINER}", text)


def _build_backtick_delimiter(text: str, min_length: int) -> str:
    max_run_length = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(min_length, max_run_length + 1)
