"""`abort`, `recover` and `resume`: stopping, releasing and continuing a stored race."""

import threading
import time
from datetime import datetime

from git_speculate.config.options import Budget
from git_speculate.engine.results import build_checked_result, is_race_running, try_read_checkout
from git_speculate.race.result import SpeculationResult
from git_speculate.race.result_builder import find_earliest_quota
from git_speculate.race.state import Race
from git_speculate.repo.merge.merged_races import find_merged_race_ids
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.races import (
    StoredRace,
    find_attempt,
    find_race,
    load_all_races,
    load_race_options,
)
from git_speculate.util.cancellation import wait_until
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import format_duration
lazy from git_speculate.engine.lifecycle import Lifecycle
lazy from git_speculate.engine.salvage import open_journal, remove_sandboxes
lazy from git_speculate.engine.watcher import get_withdrawal_directory
lazy from git_speculate.execution.events import Events
lazy from git_speculate.execution.plan import Plan
lazy from git_speculate.race.events import ResultEvent
lazy from git_speculate.race.transitions.budget import increase_budget
lazy from git_speculate.race.transitions.races import (
    clear_race_owner,
    is_race_final,
    record_host_snapshot,
)
lazy from git_speculate.sandboxes.protocol import ExpiringProvider

logger = get_logger(__name__)

_ABORT_GRACE_PERIOD_SECONDS = 30  # added to the race's cleanup timeout
_MIN_REVISION_LENGTH = 7


def request_race_abort(repo: Repository, race_name: str | None, key: str | None) -> str:
    """Ask the coordinator to stop the race, or only `key`, and wait for that. Return its id."""
    stored_races = [] if race_name else load_all_races(repo)[0]
    running_races = (stored for stored in stored_races if is_race_running(repo, stored.race))
    stored_race = next(running_races, None) or find_race(repo, race_name)
    race = stored_race.race
    local_race = LocalRace(repo, race.id)
    if race.finished:
        raise SpeculateError("usage", f"race {race.id} is not running: it has finished")
    if not local_race.is_running():
        hint = f"continue it with `git speculate recover --resume {race.id}`"
        raise SpeculateError("usage", f"race {race.id} is not running here; {hint}")
    if key is None:
        local_race.abort_request_path.touch()
    elif key not in race.waiting and find_attempt(race, key).verdict:
        hint = f"see `git speculate show {race.id}`"
        raise SpeculateError("usage", f"{key} has ended already; {hint}")
    else:
        key = key.partition("/")[0]
        get_withdrawal_directory(local_race).mkdir(exist_ok=True)
        (get_withdrawal_directory(local_race) / key).touch()

    def has_stopped() -> bool:
        if not local_race.is_running():
            return True
        return key is not None and _is_withdrawn(find_race(repo, race.id).race, key)

    cleanup_timeout = load_race_options(repo, stored_race).parsed.cleanup_timeout.seconds
    if not wait_until(has_stopped, cleanup_timeout + _ABORT_GRACE_PERIOD_SECONDS):
        message = f"race {race.id} was asked to stop but has not yet; is its process suspended?"
        raise SpeculateError("owned", message)
    return race.id


def recover_race(
    repo: Repository,
    race_name: str | None,
    coordinator_stopped: bool = False,
    revision: str | None = None,
) -> str:
    """Release the race from its dead coordinator, and return its id."""
    if coordinator_stopped != bool(revision):
        message = "--coordinator-stopped and --revision go together; `show` prints the revision"
        raise SpeculateError("usage", message)
    race_id = find_race(repo, race_name).race.id
    with LocalRace(repo, race_id) as local_race:
        stored_race = find_race(repo, race_id)  # reload it under the lock
        actual = stored_race.revision
        if revision and (len(revision) < _MIN_REVISION_LENGTH or not actual.startswith(revision)):
            message = f"the revision of race {race_id} is {actual}, not {revision}"
            raise SpeculateError("mismatch", f"{message}; its coordinator may be alive")
        if (owner := stored_race.race.owner) is None:
            return race_id
        if not (coordinator_stopped or local_race.is_local_owner(owner)):
            raise SpeculateError(
                "owned",
                f"race {race_id} is owned by a process of another clone, on {owner.machine}, and "
                "nothing here proves that it has stopped. Make sure, then run `git speculate "
                f"recover {race_id} --coordinator-stopped --revision {actual}`",
            )
        logger.debug("releasing race %s from its owner on %s", race_id, owner.machine)
        plan = Plan(load_race_options(repo, stored_race))
        if _has_expiring_sandboxes(plan):  # collect their work now, since `resume` may be too late
            remove_sandboxes(local_race, stored_race.race, plan)
        open_journal(ObjectStore(repo), stored_race).record_transition("Recover", clear_race_owner)
    return race_id


def require_unowned_race(repo: Repository, race: Race) -> None:
    if race.owner is None:
        return
    with LocalRace(repo, race.id):  # raises a more specific error while the coordinator is alive
        state = "has a sandbox that did not close" if race.finished else "was interrupted"
    hint = f"run `git speculate recover --resume {race.id}`, or `recover` and `resume` one by one"
    raise SpeculateError("owned", f"race {race.id} {state} and is still owned; {hint}")


def resume_race(
    lifecycle: Lifecycle, stored_race: StoredRace, requested_budget: Budget, *, wait: bool
) -> SpeculationResult:
    """Replay `stored_race`. With `wait`, first sleep until its earliest usage limit resets."""
    race = stored_race.race
    require_unowned_race(lifecycle.repo, race)
    if is_race_final(race):
        return emit_saved_result(lifecycle, race)
    budget = increase_budget(race.budget, requested_budget)
    if wait and (quota := find_earliest_quota(race)) and quota.reset_at:
        abort_event = lifecycle.signal or threading.Event()
        wait_for_quota_reset(quota.reset_at, lifecycle.events, abort_event)
        if abort_event.is_set():
            raise KeyboardInterrupt
    elif wait:
        lifecycle.events.emit_message("no reset time is known, so there is nothing to wait for")
    return lifecycle.resume_race(stored_race, budget)


def emit_saved_result(lifecycle: Lifecycle, race: Race) -> SpeculationResult:
    """Emit and return the result of the finished `race`, checked against the current checkout."""
    status, error_message = try_read_checkout(lifecycle.repo)
    race = record_host_snapshot(race, status.snapshot if status else None, error_message)
    is_merged = bool(find_merged_race_ids(lifecycle.repo, [race]))
    result = build_checked_result(lifecycle.repo, race, status, is_merged=is_merged)
    lifecycle.events.emit_event(ResultEvent(result))
    return result


def wait_for_quota_reset(reset_at: str, events: Events, abort_event: threading.Event) -> None:
    """Sleep until the RFC 3339 time `reset_at`, or until `abort_event` is set."""
    reset_time = datetime.fromisoformat(reset_at).timestamp()
    events.emit_message(f"waiting until {reset_at} for the limit to reset")
    # Unlike the monotonic clock, the wall clock advances while the machine is suspended.
    while (remaining_seconds := reset_time - time.time()) > 0 and not abort_event.is_set():
        events.show_progress(f"resuming in {format_duration(remaining_seconds)}")
        abort_event.wait(min(remaining_seconds, 1))


def _has_expiring_sandboxes(plan: Plan) -> bool:
    try:
        return isinstance(plan.create_provider(), ExpiringProvider)
    except SpeculateError:  # the provider was a Python object, which is not saved
        return False


def _is_withdrawn(race: Race, key: str) -> bool:
    return key in race.withdrawn and all(attempt.key != key for attempt in race.unclosed_attempts)
