"""The usage of one run of an agent, from the gateway's meter and from the agent's transcript."""

import threading
from collections.abc import Callable

from git_speculate.agents.protocol import Launch, Transcript
from git_speculate.gateway.metering import PriceTable
from git_speculate.gateway.traffic import MeteredUsage
from git_speculate.race.result import UNKNOWN_TOKENS, AgentUsage, Tokens


class UsageTracker:
    """Passes each new total to `on_usage`, one call at a time. Thread-safe."""

    def __init__(
        self,
        launch: Launch,
        transcript: Transcript,
        prices: PriceTable,
        on_usage: Callable[[AgentUsage], None],
    ) -> None:
        self._launch = launch
        self._transcript = transcript
        self._prices = prices
        self._on_usage = on_usage
        self._lock = threading.Lock()
        self._metered = MeteredUsage(Tokens(), None)
        self._earlier_tokens: Tokens | None = None
        self._reported = AgentUsage()
        self._is_final = False

    def exclude_earlier_turns(self) -> None:
        """Exclude the transcript's tokens so far, which belong to the restored conversation."""
        self._earlier_tokens = self._transcript.tokens

    def set_metered(self, metered: MeteredUsage) -> None:
        with self._lock:
            self._metered = metered
            self._emit_usage(self._compute_usage())

    def report_usage(self) -> None:
        with self._lock:
            self._emit_usage(self._compute_usage())

    def finalize_usage(self, metered: MeteredUsage, is_transcript_complete: bool) -> Tokens:
        """Report and return the final total, marked incomplete unless a source counted it all."""
        with self._lock:
            self._metered = metered
            usage = self._compute_usage()
            if not (metered.tokens.complete and (self._is_metered() or is_transcript_complete)):
                usage = usage._replace(tokens=usage.tokens + UNKNOWN_TOKENS)
            self._emit_usage(usage)
            self._is_final = True
            return usage.tokens

    def _is_metered(self) -> bool:
        """Return whether the meter has the total. It misses requests that bypass the gateway."""
        total = self._metered.tokens.total
        # After a restore, a CLI's totals can span the whole conversation.
        is_restored = self._earlier_tokens is not None
        return total > 0 and (is_restored or total >= self._transcript.tokens.total)

    def _compute_usage(self) -> AgentUsage:
        model = self._metered.model or self._launch.model
        cost = self._transcript.cost
        if self._is_metered():
            tokens = self._metered.tokens
            if cost is None:
                cost = self._metered.cost
        else:
            tokens = self._transcript.tokens
            if self._earlier_tokens:
                tokens = tokens.since(self._earlier_tokens)
            model = self._transcript.model or model
            if cost is None and model and tokens.total:
                cost = self._prices.compute_aggregate_cost(model, tokens)
        return AgentUsage(tokens, cost, model, self._launch.is_subscription)

    def _emit_usage(self, usage: AgentUsage) -> None:
        if usage != self._reported and not self._is_final:
            self._reported = usage
            self._on_usage(usage)
