"""The adapter that runs any shell command as an agent."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import msgspec

from git_speculate.agents.builtin import format_epoch_seconds
from git_speculate.agents.json_events import MAX_TOKEN_COUNT
from git_speculate.agents.protocol import Launch, Transcript
from git_speculate.agents.routes import (
    MODEL_HOSTS,
    PREFIXED_INFERENCE_PATTERN,
    PREFIXED_METADATA_PATTERN,
    Credential,
    Route,
)
from git_speculate.race.result import UNKNOWN_TOKENS, Quota, Tokens
from git_speculate.util.errors import SpeculateError
from git_speculate.util.redaction import find_variable_secrets
from git_speculate.util.text import Stream, truncate_line

_TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKEN_COUNT)]
_Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_REPORT_LINE_PATTERN = re.compile(r'^[ \t]*\{.*"(?:usage|quota)".*\n', re.MULTILINE)
_NON_SECRET_NAME_SUFFIXES = ("MODEL", "URL", "BASE", "HOST")
_SHORT_WORD_PATTERN = re.compile(r"[A-Za-z]{1,15}")  # some services' passwords are 16 letters


class _UsageReport(msgspec.Struct, tag="usage", rename="camel"):
    """An output line that reports a command's usage since its previous report."""

    input: _TokenCount = 0
    cached: _TokenCount = 0
    cache_created: _TokenCount = 0
    output: _TokenCount = 0
    cost: _Dollars | None = None


class _QuotaReport(msgspec.Struct, tag="quota", rename="camel"):
    """An output line that reports a rate or usage limit."""

    message: str = "usage limit reached"
    reset_at: object = None


_REPORT_DECODER = msgspec.json.Decoder(_UsageReport | _QuotaReport)


@dataclass
class CommandAgent:
    """A shell command that reads its prompt on standard input."""

    command: str
    name: str = "command"
    env: Sequence[str] = ()  # the variables that only this agent gets
    model: str | None = None
    # The variables that hold a placeholder in the sandbox, each with its service's host or URL.
    credentials: Mapping[str, str] = frozendict()

    def launch(self) -> Launch:
        env = {name: self._read_variable(name) for name in self.env if name not in self.credentials}
        secrets = find_variable_secrets(env)
        secrets += [value for name, value in env.items() if _is_possible_secret(name, value)]

        credentials_by_url: dict[str, list[Credential]] = {}
        for name, service in self.credentials.items():
            credential = Credential.from_value(self._read_variable(name))
            env[name] = credential.placeholder
            url = service if "://" in service else f"https://{service}"
            credentials_by_url.setdefault(url.rstrip("/"), []).append(credential)
        routes = [_build_route(url, keys) for url, keys in credentials_by_url.items()]

        command = self.command
        for route in routes:
            command = command.replace(route.url, route.url_in_sandbox)
            env = {name: env[name].replace(route.url, route.url_in_sandbox) for name in env}
        if self.model:
            env["SPECULATE_MODEL"] = self.model
        return Launch(command, env, secrets=secrets, routes=routes, model=self.model)

    def transcript(self) -> Transcript:
        return _CommandTranscript()

    def _read_variable(self, name: str) -> str:
        if not os.environ.get(name):
            raise SpeculateError("agent", f"{self.name} needs {name}, which is not set; export it")
        return os.environ[name]


class _CommandTranscript(Transcript):
    """A parser that removes the usage and quota reports from a command's output."""

    def read(self, stream: Stream, lines: str) -> str:
        if stream == "stdout" and '"type"' in lines:
            lines = _REPORT_LINE_PATTERN.sub(self._consume_report_line, lines)
        return super().read(stream, lines)

    def _consume_report_line(self, line_match: re.Match[str]) -> str:
        """Record the report in `line_match` and return "". Return any other line unchanged."""
        try:
            report = _REPORT_DECODER.decode(line_match[0])
        except msgspec.DecodeError, RecursionError:
            if re.search(r'"type"\s*:\s*"usage"', line_match[0]):
                self.tokens += UNKNOWN_TOKENS
            return line_match[0]
        if isinstance(report, _QuotaReport):
            reset_at = _normalize_timestamp(report.reset_at)
            self.quota = Quota(truncate_line(report.message, 500), reset_at)
            return ""
        self.tokens += Tokens(report.input, report.cached, report.cache_created, report.output)
        if report.cost is not None:
            self.cost = (self.cost or 0) + report.cost
        self.counted_all = True
        return ""


def _normalize_timestamp(value: object) -> str | None:
    try:
        parsed = datetime.fromisoformat(str(value))
        return format_epoch_seconds(parsed.timestamp()) if parsed.tzinfo else None
    except ValueError, OverflowError:
        return None


def _is_possible_secret(name: str, value: str) -> bool:
    """Return whether `value` can be a secret, although `name` does not suggest one."""
    return not name.endswith(_NON_SECRET_NAME_SUFFIXES) and not _SHORT_WORD_PATTERN.fullmatch(value)


def _build_route(url: str, credentials: list[Credential]) -> Route:
    # The gateway cannot tell which requests an unknown service needs, so it allows all.
    unmetered_pattern = PREFIXED_METADATA_PATTERN if Route(url).address[0] in MODEL_HOSTS else ".+"
    return Route(url, credentials, PREFIXED_INFERENCE_PATTERN, unmetered_pattern)
