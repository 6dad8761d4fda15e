"""The periodic work of a running race."""

import threading
from pathlib import Path

from git_speculate.execution.context import RaceContext
from git_speculate.race.events import ActivityEvent
from git_speculate.race.result import Tokens
from git_speculate.race.state import Reason
from git_speculate.race.transitions.budget import stop_for_budget, sum_known_costs
from git_speculate.race.transitions.races import mark_race_aborted, withdraw_candidate
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS, Deadline
from git_speculate.util.text import truncate_line

_ACTIVITY_INTERVAL_SECONDS = 0.25
_SAVE_INTERVAL_SECONDS = 2


def get_withdrawal_directory(local: LocalRace) -> Path:
    """Return the directory in which `abort --candidate KEY` creates a file named KEY."""
    return local.abort_request_path.with_name("abort-candidates")


class Watcher:
    """Polls for abort requests, emits the agents' activity, and saves their usage in batches."""

    def __init__(self, context: RaceContext, abort_event: threading.Event) -> None:
        self._context = context
        self._journal = context.journal
        self._abort_event = abort_event
        self._stop_event = threading.Event()
        self._latest_lines: dict[str, str] = {}  # by attempt name
        self._emitted: dict[str, tuple[str, Tokens]] = {}

    def set_activity(self, attempt_name: str, line: str) -> None:
        self._latest_lines[attempt_name] = line

    def run(self) -> None:
        next_activity = Deadline(_ACTIVITY_INTERVAL_SECONDS)
        next_save = Deadline(_SAVE_INTERVAL_SECONDS)
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            self._poll_abort_requests()
            self.check_pool_cost()
            if next_activity.has_expired():
                next_activity = Deadline(_ACTIVITY_INTERVAL_SECONDS)
                self._emit_activity()
            if next_save.has_expired():
                next_save = Deadline(_SAVE_INTERVAL_SECONDS)
                self._journal.save_state()

    def stop(self) -> None:
        self._stop_event.set()

    def check_pool_cost(self) -> None:
        """Report the race's cost to the pool, and stop the race if the pool's limit is reached."""
        race = self._journal.race
        reason = self._context.pool.record_cost(race.id, sum_known_costs(race))
        can_spend = race.waiting or race.unclosed_attempts
        if reason and can_spend and not (race.stop or race.winner):
            self._journal.record_transition("Stop at the batch's budget", stop_for_budget, reason)

    def _poll_abort_requests(self) -> None:
        context, journal = self._context, self._journal
        is_requested = self._abort_event.is_set() or context.local.abort_request_path.exists()
        if is_requested and not context.events.is_aborted:
            journal.apply_transition("Abort", mark_race_aborted)
            context.events.is_aborted = True
            # The state alone does not cancel every task: it records no abort after a win.
            context.token.cancel(Reason("aborted", "the race was aborted"))
            journal.save_state()
            context.events.emit_message("stopping; the work so far is kept")
        for request in get_withdrawal_directory(context.local).glob("*"):
            key = request.name
            if key in journal.race.agents and key not in journal.race.withdrawn:
                journal.record_transition(f"Stop {key}", withdraw_candidate, key)

    def _emit_activity(self) -> None:
        race = self._journal.race
        for attempt in race.unclosed_attempts:
            line = self._latest_lines.get(attempt.name, "")
            if self._emitted.get(attempt.name, ("", Tokens())) != (line, attempt.tokens):
                self._emitted[attempt.name] = (line, attempt.tokens)
                event = ActivityEvent(
                    key=attempt.key,
                    text=truncate_line(line),
                    tokens=attempt.tokens,
                    race_tokens=race.tokens,
                    cost=attempt.cost,
                    race_cost=race.cost,
                )
                self._context.events.emit_event(event)
