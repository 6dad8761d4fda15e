"""The record of one command's traffic through the gateway."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass

from git_speculate.gateway.access_rules import HostAddress, HostBlockedError, RequestDeniedError
from git_speculate.gateway.metering import PriceTable, ResponseMeter
from git_speculate.race.result import UNKNOWN_TOKENS, Tokens

# The sandbox chooses the host names, so without limits it could fill memory and the race's state.
_MAX_HOST_COUNT = 1000
_MAX_DENIAL_COUNT = 50
_MAX_RETRY_AFTER_SECONDS = 300
_EXIT_GRACE_PERIOD_SECONDS = 5


@dataclass(frozen=True)
class MeteredUsage:
    """Tokens, and their cost in US dollars, which is None if a model's price is unknown."""

    tokens: Tokens
    cost: float | None
    model: str | None = None  # the model with the most tokens

    def __add__(self, other: MeteredUsage) -> MeteredUsage:
        if self.cost is None or other.cost is None:
            return MeteredUsage(self.tokens + other.tokens, None)
        return MeteredUsage(self.tokens + other.tokens, self.cost + other.cost)


@dataclass(frozen=True)
class RequestFailure:
    """The failure of a request to a model. `retry_after` is in seconds."""

    status: int
    message: str
    retry_after: int | None = None
    is_from_service: bool = True  # False if the host had no credential to send

    @property
    def is_transient(self) -> bool:
        """Whether it is a limit, an overload or an outage."""
        return self.status in (402, 408, 429) or self.status >= 500


class TrafficRecorder:
    """The hosts, denials and usage of one command. Thread-safe.

    `on_usage` gets each new total before the sandbox gets the bytes that report it, so a budget
    has counted a response before the next request. `on_host_reached` gets each host once.
    `on_unreachable` gets the error message of each failed connection to a model's service.
    """

    def __init__(
        self,
        prices: PriceTable | None = None,
        on_usage: Callable[[MeteredUsage], None] = lambda _: None,
        on_host_reached: Callable[[str], None] = lambda _: None,
        on_unreachable: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._prices = prices or PriceTable()
        self._on_usage = on_usage
        self._on_host_reached = on_host_reached
        self.report_unreachable = on_unreachable
        self._lock = threading.RLock()
        self._reached_hosts: set[str] = set()
        self._blocked_hosts: set[str] = set()
        self._denials: dict[str, RequestDeniedError] = {}
        self._completed_usage = MeteredUsage(Tokens(), 0.0)
        self._in_flight_usage: dict[ResponseMeter, MeteredUsage] = {}
        self._tokens_by_model = Counter[str]()
        self._running_tool_count = 0
        self._last_activity_time = 0.0
        self.last_failure: RequestFailure | None = None  # of the latest request to a model
        self.budget_denial: str | None = None  # why a request was over budget

    @property
    def reached_hosts(self) -> list[str]:
        with self._lock:
            return sorted(self._reached_hosts)

    @property
    def blocked_hosts(self) -> list[str]:
        with self._lock:
            return sorted(self._blocked_hosts)

    @property
    def denials(self) -> list[RequestDeniedError]:
        with self._lock:
            return list(self._denials.values())

    @property
    def usage(self) -> MeteredUsage:
        with self._lock:
            total = sum(self._in_flight_usage.values(), self._completed_usage)
            # CLIs also ask a small model for titles and summaries.
            model = max(self._tokens_by_model, key=self._tokens_by_model.__getitem__, default=None)
            return MeteredUsage(total.tokens, total.cost, model)

    @property
    def final_usage(self) -> MeteredUsage:
        """The usage after the command has ended. It is incomplete if a response is in flight."""
        with self._lock:
            usage = self.usage
            if all(meter.has_final_usage for meter in self._in_flight_usage):
                return usage
            return replace(usage, tokens=usage.tokens + UNKNOWN_TOKENS)

    @property
    def is_stalled_by_rate_limit(self) -> bool:
        """Whether the CLI is sleeping until a limit resets. OpenCode does; the others exit."""
        failure = self.last_failure
        if not failure or (failure.retry_after or 0) <= _MAX_RETRY_AFTER_SECONDS:
            return False
        return time.monotonic() > self.last_activity_time + _EXIT_GRACE_PERIOD_SECONDS

    @property
    def last_activity_time(self) -> float:
        """The monotonic time at which the agent last waited on its model or on a tool."""
        if self._in_flight_usage or self._running_tool_count:
            return time.monotonic()
        return self._last_activity_time

    def record_reached_host(self, address: HostAddress) -> None:
        host = str(address)
        with self._lock:
            if host not in self._reached_hosts and len(self._reached_hosts) < _MAX_HOST_COUNT:
                self._reached_hosts.add(host)
                self._on_host_reached(host)

    def record_denial(self, denial: RequestDeniedError) -> None:
        with self._lock:
            has_capacity = len(self._blocked_hosts) < _MAX_DENIAL_COUNT
            if isinstance(denial, HostBlockedError) and has_capacity:
                self._blocked_hosts.add(str(denial.address))
            if len(self._denials) < _MAX_DENIAL_COUNT:
                # Without its traceback, which would keep the request's body in memory.
                self._denials[str(denial)] = denial.with_traceback(None)

    def begin_response(self, meter: ResponseMeter, has_tools: bool) -> None:
        with self._lock:
            self._in_flight_usage[meter] = MeteredUsage(Tokens(), 0.0)
            # A request without tools is auxiliary, and a CLI can send one while a tool runs.
            if has_tools and self._running_tool_count:
                self._running_tool_count -= 1

    def update_usage(self, meter: ResponseMeter) -> None:
        names = meter.model_names
        cost = self._prices.compute_response_cost(names, meter.tokens, meter.one_hour_cache_tokens)
        with self._lock:
            if names:
                increase = meter.tokens.total - self._in_flight_usage[meter].tokens.total
                self._tokens_by_model[names[0]] += increase
            self._in_flight_usage[meter] = MeteredUsage(meter.tokens, cost)
            self._on_usage(self.usage)

    def end_response(self, meter: ResponseMeter) -> None:
        with self._lock:
            self._last_activity_time = time.monotonic()
            self._completed_usage += self._in_flight_usage.pop(meter)
            if meter.is_usage_incomplete:
                self._completed_usage += MeteredUsage(UNKNOWN_TOKENS, 0.0)
            if meter.has_tool_call:
                self._running_tool_count += 1
