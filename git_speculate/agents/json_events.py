"""Parsers for the JSON events and token counts that agent CLIs and model APIs emit."""

import json
import re
from contextlib import suppress
from typing import Any

from git_speculate.agents.protocol import Transcript
from git_speculate.race.result import Quota, Tokens
from git_speculate.util.text import Stream, truncate_line

type JsonObject = dict[str, Any]

MAX_TOKEN_COUNT = 1 << 48
# What parsing raises for a truncated event, or for one in another version's schema.
MALFORMED_EVENT_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(OverflowError, OSError, RecursionError),
)
# The CLIs' messages for a transient failure of the service.
OUTAGE_PATTERN = re.compile(
    r"(?i)overloaded|at capacity|high demand|internal server error|unavailable|bad gateway"
    r"|connection (failed|error)|stream disconnected|fetch failed"
)


class JsonTranscript(Transcript):
    """A parser of JSON lines: events on stdout, and session records on stderr."""

    def __init__(self) -> None:
        super().__init__()
        self.reset_at: str | None = None  # when the rate limit resets
        self._tokens_by_response: dict[str, Tokens] = {}
        self._response_sum = self._reported_total = Tokens()

    def handle_event(self, event: JsonObject) -> str | None:
        """Process `event`, and return its text for the log."""
        raise NotImplementedError

    def handle_session_record(self, record: JsonObject) -> None:
        """Process `record` from a session file. The same record can arrive more than once."""

    def read(self, stream: Stream, lines: str) -> str:
        log_lines = []
        for line in lines.split("\n")[:-1]:
            if not line.startswith("{"):
                log_lines.append(line)
                continue
            with suppress(*MALFORMED_EVENT_ERRORS):
                if stream == "stderr":
                    self.handle_session_record(json.loads(line))
                elif text := self.handle_event(json.loads(line)):
                    log_lines.append(text)
        return "".join(f"{line}\n" for line in log_lines)

    def record_response_usage(self, response_id: str, tokens: Tokens) -> None:
        """Record the cumulative `tokens` of one response, which a CLI can report repeatedly."""
        previous = self._tokens_by_response.get(response_id, Tokens())
        current = self._tokens_by_response[response_id] = merge_token_maxima(previous, tokens)
        self._response_sum += current.since(previous)
        self.tokens = merge_token_maxima(self._response_sum, self._reported_total)

    def record_total_usage(self, tokens: Tokens) -> None:
        """Record the CLI's final total, which can exclude subagents."""
        self.tokens = merge_token_maxima(self._response_sum, tokens)
        self._reported_total = tokens

    def record_reset_time(self, timestamp: str) -> None:
        """Record when the rate limit resets, which a CLI can report after the failure."""
        self.reset_at = timestamp
        if self.quota:
            self.quota = Quota(self.quota.message, timestamp)

    def record_auth_failure(self, message: str) -> None:
        self.failure = f"its credential was refused ({truncate_line(message)})"
        self.hopeless = self.counted_all = True


def format_tool_call(name: str, arguments: JsonObject) -> str:
    """Return a log line for a call of the tool `name`."""
    if command := arguments.get("command"):
        return f"$ {command}"
    strings = [value for value in arguments.values() if isinstance(value, str)]
    return f"{name} {truncate_line(strings[0])}" if strings else name


def sum_counts(usage: JsonObject, *keys: str) -> int:
    """Return the sum of the token counts at `keys`, each clamped to the valid range."""
    return sum(min(max(int(usage.get(key) or 0), 0), MAX_TOKEN_COUNT) for key in keys)


def parse_anthropic_usage(usage: JsonObject) -> Tokens:
    cached = sum_counts(usage, "cache_read_input_tokens")
    created = sum_counts(usage, "cache_creation_input_tokens")
    output = sum_counts(usage, "output_tokens")
    return Tokens(sum_counts(usage, "input_tokens"), cached, created, output)


def merge_token_maxima(*usages: Tokens) -> Tokens:
    """Return the maximum of each count in `usages`, up to MAX_TOKEN_COUNT."""
    rows = [(usage.input, usage.cached, usage.cache_created, usage.output) for usage in usages]
    uncached, cached, created, output = (
        min(max(map(int, column)), MAX_TOKEN_COUNT) for column in zip(*rows, strict=True)
    )
    return Tokens(uncached, cached, created, output)
