"""Sanitizing untrusted text, and parsing and formatting quantities."""

import re
from collections.abc import Iterable
from typing import Literal

Stream = Literal["stdout", "stderr"]

# Colours and cursor movements, window titles, and the carriage return of a CRLF.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\r+(?=\n)")
# Control characters, those that reverse the direction of text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_DURATION_PART = r"(\d+(?:\.\d+)?)(ms|[smhdw])"
_UNIT_SECONDS = frozendict(ms=0.001, s=1, m=60, h=3600, d=86400, w=604800)
_MAX_DURATION_SECONDS = 100 * 365 * 86400  # the system's timers overflow not far beyond this
_MAX_SIZE_BYTES = 1 << 60


def strip_control_characters(text: str) -> str:
    """Return `text` without escape sequences, and with other control characters as `?`."""
    return _CONTROLS.sub("?", _ESCAPES.sub("", text).replace("\r", "\n"))


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8 in any locale, restoring the bytes of an undecodable file name."""
    return text.encode(errors="surrogateescape")


def truncate_line(text: str, width: int = 200) -> str:
    """Return `text` as one printable line of at most `width` characters."""
    # Slice first, so that a huge text is cheap. The margin is for spaces and escape sequences.
    line = " ".join(strip_control_characters(text[: width * 8]).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def get_first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def format_list(names: Iterable[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, and count the remainder."""
    items = list(names)
    text = ", ".join(map(truncate_line, items[:max_count]))
    return f"{text} and {len(items) - max_count} more" if len(items) > max_count else text


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def parse_duration(text: str) -> float:
    """Return the seconds in `text`, such as 90s or 1h30m, or raise ValueError."""
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        hint = "write a number and a unit, such as 90s, 30m or 1h"
        raise ValueError(f"{text!r} is not a duration; {hint}")
    parts = re.findall(_DURATION_PART, text)
    seconds: float = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    if seconds > _MAX_DURATION_SECONDS:
        raise ValueError(f"{truncate_line(text, 40)} is over the limit of 100 years; shorten it")
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, remainder = divmod(int(seconds), 60)
    if not minutes:
        return f"{remainder}s"
    if minutes < 60:
        return f"{minutes}m{remainder:02}s"
    return f"{minutes // 60}h{minutes % 60:02}m"


def parse_size(text: str) -> int:
    """Return the bytes in `text`, such as 512m or 4 GiB, or raise ValueError."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(?:i?b)?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write a number and a unit, such as 512m or 4g")
    size = float(match[1]) * 1024 ** " kmgt".index(match[2])
    if size > _MAX_SIZE_BYTES:
        raise ValueError(f"{truncate_line(text, 40)} is over the limit of 1 EiB; reduce it")
    return int(size)


def format_size(size: int) -> str:
    amount = size / 1024
    for unit in ("KiB", "MiB", "GiB"):
        if amount < 1024:
            return f"{amount:.1f} {unit}"
        amount /= 1024
    return f"{amount:.1f} TiB"


def format_cost(dollars: float) -> str:
    return f"${dollars:.4f}" if 0 < dollars < 0.1 else f"${dollars:,.2f}"
