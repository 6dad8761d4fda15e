"""The resources that the races of a batch share: slots, cost limit, quotas and runtimes."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime

from git_speculate.execution.runtime import Runtime
from git_speculate.race.result import Quota
from git_speculate.race.state import Reason
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS, CancellationToken
from git_speculate.util.text import format_cost

_DEFAULT_QUOTA_SECONDS = 600  # for a usage limit without a reset time

# The right to run one command in a sandbox. Closing it, on any thread, returns it to its pool.
type Slot = ExitStack[bool | None]


class Pool:
    """The pool of a single race, which imposes no limits. Thread-safe."""

    def try_acquire_slot(self) -> Slot | None:
        return ExitStack()

    def acquire_slot(self, token: CancellationToken[Reason]) -> Slot:
        """Wait for a slot. Raise CancelledError if `token` is cancelled first."""
        while not (slot := self.try_acquire_slot()):
            token.raise_if_cancelled()
            time.sleep(POLL_INTERVAL_SECONDS)
        return slot

    def record_cost(self, race_id: str, dollars: float) -> Reason | None:
        """Set the total cost of one race. Return a reason if the pool's limit is reached."""
        return None

    def record_quota(self, account: str, quota: Quota) -> None:
        """Record that a candidate has reached a usage limit of `account`."""

    def get_quota(self, account: str) -> Quota | None:
        """Return the usage limit that currently blocks `account`, or None."""
        return None

    def get_runtime(self, key: str, start: Callable[[], Runtime]) -> Runtime:
        """Return the runtime for the settings that `key` identifies, from `start` if it is new."""
        return start()


class SharedPool(Pool):
    """The pool of a batch."""

    def __init__(self, slot_count: int, max_cost: float | None) -> None:
        self._slots = threading.BoundedSemaphore(slot_count)
        self._max_cost = max_cost
        self._cost_lock = threading.Lock()
        self._costs: dict[str, float] = {}
        self._quotas: dict[str, tuple[Quota, float]] = {}  # with the reset time
        self._runtime_lock = threading.Lock()
        self._runtimes: dict[str, Runtime] = {}

    def try_acquire_slot(self) -> Slot | None:
        if not self._slots.acquire(blocking=False):
            return None
        slot = ExitStack()
        slot.callback(self._slots.release)
        return slot

    def record_cost(self, race_id: str, dollars: float) -> Reason | None:
        with self._cost_lock:
            self._costs[race_id] = dollars
            total = sum(self._costs.values())
        if self._max_cost is None or total < self._max_cost:
            return None
        amounts = f"{format_cost(total)} of {format_cost(self._max_cost)}"
        return Reason("cost-budget", f"the batch's cost budget is spent ({amounts})")

    def record_quota(self, account: str, quota: Quota) -> None:
        reset_time = time.time() + _DEFAULT_QUOTA_SECONDS
        if quota.reset_at:
            reset_time = datetime.fromisoformat(quota.reset_at).timestamp()
        self._quotas[account] = (quota, reset_time)

    def get_quota(self, account: str) -> Quota | None:
        quota, reset_time = self._quotas.get(account, (None, 0))
        return quota if time.time() < reset_time else None

    def get_runtime(self, key: str, start: Callable[[], Runtime]) -> Runtime:
        with self._runtime_lock:
            if key not in self._runtimes:
                self._runtimes[key] = start()
            return self._runtimes[key]
