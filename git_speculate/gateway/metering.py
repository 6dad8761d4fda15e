"""The token counts in a model's response, parsed as it streams, and their cost."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

lazy import genai_prices

from git_speculate.agents.json_events import (
    MALFORMED_EVENT_ERRORS,
    JsonObject,
    merge_token_maxima,
    parse_anthropic_usage,
    sum_counts,
)
from git_speculate.config.options import Price
from git_speculate.race.result import Tokens
from git_speculate.util.text import truncate_line

_MAX_EVENT_BYTES = 64 << 20
_TOOL_CALL_PATTERN = re.compile(
    rb'"(?:tool_use|function_call|custom_tool_call|local_shell_call|shell_call)"(?!\s*:)'
    rb'|"tool_calls"\s*:\s*\[\s*\{|"functionCall"\s*:'
)
# An AWS event stream frame: total length, header length, checksum, headers, payload, checksum.
_FRAME_PRELUDE_BYTES = 12
_FRAME_CHECKSUM_BYTES = 4
# Tried in order if a model's name does not identify its provider.
_FALLBACK_PROVIDER_IDS = ("aws", "openrouter")


class ResponseMeter:
    """A usage parser for the Messages, Responses, Chat Completions, Gemini and Bedrock APIs.

    A response can be server-sent events, one JSON document, or an AWS event stream.
    """

    def __init__(self, requested_model: str | None = None) -> None:
        self.tokens = Tokens()
        self.one_hour_cache_tokens = 0  # a part of `tokens.cache_created`, at a higher price
        self.has_tool_call = False
        self.is_usage_incomplete = False
        self._requested_model = requested_model
        self._served_model: str | None = None
        self.has_final_usage = False
        self._buffer = bytearray()
        self._first_byte = b""

    @property
    def model_names(self) -> list[str]:
        """The model's name in the response, and then its name in the request."""
        return [name for name in (self._served_model, self._requested_model) if name]

    def feed_chunk(self, data: bytes) -> bool:
        """Parse `data`, and return whether `tokens` has changed."""
        previous = self.tokens
        self._buffer += data
        # Not every service sends a content type, so the first byte identifies the format.
        self._first_byte = self._first_byte or data.lstrip()[:1]
        if self._first_byte == b"\0":
            self._parse_frames()
        elif self._first_byte not in b"{[" and b"\n" in data:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._parse_document(line[5:])
        if len(self._buffer) > _MAX_EVENT_BYTES:
            self._buffer.clear()
        elif self._first_byte in b"{[" and data.rstrip().endswith((b"}", b"]")):
            # The document may be complete, and must be counted before the sandbox receives it.
            self._parse_document(self._buffer)
        return self.tokens != previous

    def finish_response(self) -> None:
        """Parse the remaining bytes, after the response has ended or was aborted."""
        self._parse_document(self._buffer.removeprefix(b"data:"))
        self.is_usage_incomplete = not self.has_final_usage

    def _parse_frames(self) -> None:
        while len(self._buffer) >= _FRAME_PRELUDE_BYTES:
            length = max(int.from_bytes(self._buffer[:4]), _FRAME_PRELUDE_BYTES)
            if len(self._buffer) < length:
                return
            start = _FRAME_PRELUDE_BYTES + int.from_bytes(self._buffer[4:8])
            payload = bytes(self._buffer[start : length - _FRAME_CHECKSUM_BYTES])
            del self._buffer[:length]
            with suppress(*MALFORMED_EVENT_ERRORS):
                payload = base64.b64decode(json.loads(payload)["bytes"])
            self._parse_document(payload)

    def _parse_document(self, text: bytes | bytearray) -> None:
        if not self.has_tool_call and _TOOL_CALL_PATTERN.search(text):
            self.has_tool_call = True
        if b'"usage' not in text:
            return
        with suppress(*MALFORMED_EVENT_ERRORS):
            document = json.loads(text)
            for event in document if isinstance(document, list) else [document]:
                self._parse_event(event)

    def _parse_event(self, event: JsonObject) -> None:
        message = event.get("response") or event.get("message") or event
        model = message.get("model") or message.get("modelVersion")
        if isinstance(model, str):
            self._served_model = truncate_line(model)
        usage = message.get("usage") or message.get("usageMetadata")
        if not usage:
            return
        if "promptTokenCount" in usage:
            self.tokens = _parse_gemini_usage(usage)
            candidates = message.get("candidates") or []
            self.has_final_usage = all(candidate.get("finishReason") for candidate in candidates)
        elif "inputTokens" in usage:
            self.tokens = _parse_converse_usage(usage)
            self.has_final_usage = True
        elif "prompt_tokens" in usage or "input_tokens_details" in usage:
            self.tokens = _parse_openai_usage(usage)
            self.has_final_usage = True
        else:
            self._merge_anthropic_usage(usage)
            self.has_final_usage = event.get("type") != "message_start"

    def _merge_anthropic_usage(self, usage: JsonObject) -> None:
        """Merge `usage`, whose counts are cumulative, although a later event can omit some."""
        # Compaction and fallback are iterations that the outer counts do not include.
        iterations = sum(map(parse_anthropic_usage, usage.get("iterations") or []), Tokens())
        self.tokens = merge_token_maxima(self.tokens, parse_anthropic_usage(usage), iterations)
        one_hour_count = sum_counts(usage.get("cache_creation") or {}, "ephemeral_1h_input_tokens")
        self.one_hour_cache_tokens = max(self.one_hour_cache_tokens, one_hour_count)


class PriceTable:
    """The user's own prices by model, and list prices for the other models."""

    def __init__(self, overrides: Mapping[str, Price] = frozendict(), provider: str = "") -> None:
        self._overrides = overrides
        self._provider = provider

    def bind_model_provider(self, model: str | None) -> PriceTable:
        """Return a table for the provider in `model` (PROVIDER/MODEL), which requests omit."""
        provider, slash, _ = (model or "").partition("/")
        return PriceTable(self._overrides, provider if slash else "")

    def has_price(self, model: str) -> bool:
        return self.compute_response_cost([model], Tokens(input=1)) is not None

    def compute_response_cost(
        self, model_names: Sequence[str], tokens: Tokens, one_hour_cache_tokens: int = 0
    ) -> float | None:
        """Return the cost in US dollars of one response, or None if no name has a price."""
        if not tokens.total:
            return 0.0
        if self._provider:
            model_names = [*(f"{self._provider}/{name}" for name in model_names), *model_names]
        for name in model_names:
            if name in self._overrides:
                return _compute_cost(self._overrides[name], tokens)
        for name in model_names:
            if (cost := _compute_list_cost(name, tokens, one_hour_cache_tokens)) is not None:
                return cost
        return None

    def compute_aggregate_cost(self, model: str, tokens: Tokens) -> float | None:
        """Return the cost of `tokens` from many responses, without a long-context surcharge."""
        rates = []
        for sample in (Tokens(1000), Tokens(0, 1000), Tokens(0, 0, 1000), Tokens(0, 0, 0, 1000)):
            if (cost := self.compute_response_cost([model], sample)) is None:
                return None
            rates.append(cost * 1000)
        price = Price(input=rates[0], cached=rates[1], cache_created=rates[2], output=rates[3])
        return _compute_cost(price, tokens)


def _parse_gemini_usage(usage: JsonObject) -> Tokens:
    prompt = sum_counts(usage, "promptTokenCount", "toolUsePromptTokenCount")
    cached = sum_counts(usage, "cachedContentTokenCount")
    output = sum_counts(usage, "candidatesTokenCount", "thoughtsTokenCount")
    return Tokens(input=max(prompt - cached, 0), cached=cached, output=output)


def _parse_openai_usage(usage: JsonObject) -> Tokens:
    prompt = sum_counts(usage, "input_tokens") or sum_counts(usage, "prompt_tokens")
    details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details") or {}
    cached = sum_counts(details, "cached_tokens")
    created = sum_counts(details, "cache_write_tokens")
    output = sum_counts(usage, "output_tokens") or sum_counts(usage, "completion_tokens")
    return Tokens(max(prompt - cached - created, 0), cached, created, output)


def _parse_converse_usage(usage: JsonObject) -> Tokens:
    return Tokens(
        input=sum_counts(usage, "inputTokens"),
        cached=sum_counts(usage, "cacheReadInputTokens"),
        cache_created=sum_counts(usage, "cacheWriteInputTokens"),
        output=sum_counts(usage, "outputTokens"),
    )


def _compute_cost(price: Price, tokens: Tokens) -> float:
    cached = price.input if price.cached is None else price.cached
    cache_created = price.input if price.cache_created is None else price.cache_created
    microdollars = (
        tokens.input * price.input
        + tokens.cached * cached
        + tokens.cache_created * cache_created
        + tokens.output * price.output
    )
    return microdollars / 1_000_000


@lru_cache(maxsize=256)
def _compute_list_cost(model: str, tokens: Tokens, one_hour_cache_tokens: int) -> float | None:
    usage = genai_prices.Usage(
        input_tokens=tokens.input + tokens.cached + tokens.cache_created,
        cache_read_tokens=tokens.cached,
        cache_write_tokens=tokens.cache_created,
        cache_write_1h_tokens=min(one_hour_cache_tokens, tokens.cache_created),
        output_tokens=tokens.output,
    )
    provider, slash, name = model.partition("/")
    lookups: list[tuple[str | None, str]] = [(provider, name)] if slash else []
    lookups.append((None, model.rpartition("/")[2]))
    lookups += [(fallback_id, model) for fallback_id in _FALLBACK_PROVIDER_IDS]
    for provider_id, model_ref in lookups:
        with suppress(LookupError, ValueError):
            price = genai_prices.calc_price(usage, model_ref, provider_id=provider_id)
            return float(price.total_price)
    return None
