"""Encoding and decoding of a stored race and its options, including earlier formats."""

from typing import Any

import msgspec

from git_speculate.config.options import Options
from git_speculate.race.state import STATE_FORMAT_VERSION, Race

# In format 1 an attempt had no turns, and held these fields itself.
_FORMAT_1_TURN_FIELDS = "tokens text value commit commits changes score review verdict reason"


class _FormatHeader(msgspec.Struct):
    """The field that the state has in every format."""

    format: int


class _Format1Attempt(msgspec.Struct, rename="camel"):
    """The fields of a format 1 attempt from which its turns are built."""

    started_at: float
    repairs: int = 0


class _Format1Race(msgspec.Struct):
    """The fields of format 1 that must be valid before it is migrated."""

    attempts: list[_Format1Attempt] = []


class NewerFormatError(Exception):
    """The race was stored by a later release. The argument is its format."""


def encode_race(race: Race) -> bytes:
    return _encode_indented_json(race)


def decode_race(data: bytes) -> Race:
    version = msgspec.json.decode(data, type=_FormatHeader).format
    if version > STATE_FORMAT_VERSION:
        raise NewerFormatError(version)
    return _migrate_format_1(data) if version == 1 else msgspec.json.decode(data, type=Race)


def encode_options(options: Options) -> bytes:
    """Encode every key of `options`, so that a later change of a default cannot affect the race."""
    resolved = options.resolve_defaults()
    table = msgspec.structs.asdict(resolved)
    del table["verbose"]
    table["from"] = table.pop("from_")
    table["sandbox"] = msgspec.structs.asdict(resolved.sandbox)
    return _encode_indented_json(table)


def decode_options(data: bytes) -> Options:
    options = msgspec.json.decode(data, type=Options)
    # Only format 1 left these out, and these were its defaults.
    if options.fresh is None:
        options.fresh = bool(options.setup)
    if options.select is None:
        options.select = "best" if options.score or options.judge else "first"
    if options.sandbox.network is None:
        options.sandbox.network = "open"
    return options


def _migrate_format_1(data: bytes) -> Race:
    old_attempts = msgspec.json.decode(data, type=_Format1Race).attempts
    race: dict[str, Any] = msgspec.json.decode(data)
    race["format"] = STATE_FORMAT_VERSION
    if race.get("stop") == "tokens":
        race |= {"stop": "budget", "errorCode": "token-budget"}
    for attempt, old in zip(race.get("attempts", []), old_attempts, strict=True):
        names = [name for name in _FORMAT_1_TURN_FIELDS.split() if name in attempt]
        last = {name: attempt.pop(name) for name in names} | {"startedAt": old.started_at}
        # Of the turns before a repair, format 1 kept only their number, which was at most 100.
        earlier = {"startedAt": old.started_at, "verdict": "rejected"}
        attempt["turns"] = [earlier] * min(old.repairs, 100) + [last]
    return msgspec.convert(race, Race)


def _encode_indented_json(value: object) -> bytes:
    """Encode `value` with one field per line, so that `git log -p` shows each save's changes."""
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"
