"""Transitions of a race as a whole: creation, ownership, stopping and resuming."""

from copy import replace

from git_speculate.config.options import CALLABLE_PLACEHOLDER, Budget, Options
from git_speculate.race.ranking import get_baseline_status
from git_speculate.race.result import UNKNOWN_TOKENS, Host, HostSnapshot, Quota, ReasonCode
from git_speculate.race.state import (
    NO_DEFERRED_CANDIDATES,
    STATE_FORMAT_VERSION,
    Ancestry,
    Attempt,
    Outcome,
    Owner,
    Race,
    Reason,
    replace_attempt,
    replace_last_turn,
)
from git_speculate.race.transitions.attempts import close_attempt, record_attempt_outcome
from git_speculate.race.transitions.budget import enforce_budget
from git_speculate.race.transitions.winner import (
    get_finalists,
    select_best_winner,
    select_first_winner,
)
from git_speculate.util.text import get_first_line, truncate_line


def create_race_state(
    race_id: str,
    options: Options,
    baseline: str,
    host_snapshot: HostSnapshot,
    now: float,
    *,
    parent: Ancestry | None = None,
    named: bool = False,
    needs_python: bool = False,
) -> Race:
    agents = frozendict((candidate.key, candidate.agent) for candidate in options.candidates)
    return Race(
        format=STATE_FORMAT_VERSION,
        id=race_id,
        baseline=baseline,
        started_at=now,
        title=truncate_line(get_first_line(options.brief) or options.validate, 100),
        agents=agents,
        budget=options.budget,
        host=Host(host_snapshot, changed=False),
        parent=parent,
        named=named,
        needs_python=needs_python,
        uses_evidence=options.validate != CALLABLE_PLACEHOLDER,
        waiting=tuple(agents),
    )


def build_ancestry(race: Race, options: Options, attempt: Attempt) -> Ancestry:
    """Return the ancestry of a follow-up to `attempt`, which cannot bypass its failed checks."""
    if attempt.is_mergeable and attempt.commit:
        return Ancestry(race.id, attempt.key, race.root_commit, attempt.commit)
    earlier = race.parent
    if earlier and earlier.unchecked_since != race.baseline:
        return replace(earlier, race=race.id, key=attempt.key)
    has_failing_tests = get_baseline_status(race) == "fails" and not options.edit_tests
    return Ancestry(race.id, attempt.key, race.root_commit, race.baseline, has_failing_tests)


def assign_race_owner(race: Race, owner: Owner, limits: Budget) -> Race:
    """Record that `owner` starts or resumes `race`, with `limits` as its budget."""
    return replace(race, owner=owner, budget=limits, finished=False)


def clear_race_owner(race: Race) -> Race:
    return replace(race, owner=None)


def register_sandbox(race: Race, sandbox_name: str) -> Race:
    return replace(race, sandboxes=(*race.sandboxes, sandbox_name))


def unregister_sandbox(race: Race, sandbox_name: str) -> Race:
    return replace(race, sandboxes=tuple(name for name in race.sandboxes if name != sandbox_name))


def mark_race_aborted(race: Race) -> Race:
    return race if race.winner or race.stop == "error" else replace(race, stop="abort")


def withdraw_candidate(race: Race, key: str) -> Race:
    """Stop the candidate `key` permanently, at the user's request."""
    waiting = tuple(other for other in race.waiting if other != key)
    return replace(race, waiting=waiting, withdrawn=(*race.withdrawn, key))


def defer_candidate(race: Race, key: str, quota: Quota) -> Race:
    """Leave the waiting candidate `key` for `resume`, since it would only hit `quota`."""
    waiting = tuple(other for other in race.waiting if other != key)
    return replace(race, waiting=waiting, deferred=race.deferred | {key: quota})


def mark_race_failed(race: Race, message: str, code: ReasonCode = "race-error") -> Race:
    """Stop `race` for an error that no candidate can fix, such as a failed setup."""
    if race.winner or race.stop in ("abort", "error"):
        return race
    return replace(race, stop="error", error=message, error_code=code)


def record_host_snapshot(
    race: Race, snapshot: HostSnapshot | None, error_message: str | None = None
) -> Race:
    """Record the current `snapshot` of the user's checkout, or why it cannot be read."""
    changed = snapshot != race.host.before
    return replace(race, host=Host(race.host.before, changed, snapshot, error_message))


def mark_race_finished(race: Race, options: Options) -> Race:
    """End `race`, whose attempts are all closed. It keeps its owner while a sandbox may exist."""
    race = replace(select_best_winner(race, options), finished=True)
    return race if race.sandboxes else clear_race_owner(race)


def mark_race_interrupted(race: Race) -> Race:
    """Record that the coordinator has died, and that its sandboxes have been removed."""
    cancelled = Outcome("cancelled", Reason("interrupted", "the coordinator stopped"))
    for attempt in race.attempts:
        if attempt.phase == "agent":
            tokens = attempt.turn.tokens + UNKNOWN_TOKENS
            race = replace_last_turn(race, attempt.name, tokens=tokens)
        if attempt.verdict is None:
            race = record_attempt_outcome(race, attempt.name, cancelled)
    return replace(race, sandboxes=())


def close_orphaned_attempt(
    race: Race, name: str, now: float, retained: bool, cleanup_error: str | None
) -> Race:
    """Close an attempt that a dead coordinator left open."""
    race = replace_attempt(race, name, cleanup="done", resource_id=None)
    return close_attempt(race, name, now, retained, cleanup_error)


def get_replayable_keys(race: Race) -> list[str]:
    """Return the candidates whose last attempt is missing, incomplete or failed externally."""
    if race.winner:
        return []
    latest = race.latest_attempts
    keys = []
    for key in race.agents:
        attempt = latest.get(key)
        if (
            attempt is None
            or attempt.is_retryable
            or attempt.verdict in (None, "cancelled", "quota")
        ):
            keys.append(key)
        elif attempt.turn.reason_code == race.error_code == "cannot-run":
            keys.append(key)  # it ran the broken validation before the baseline check did
    return [key for key in keys if key not in race.withdrawn]


def is_race_final(race: Race) -> bool:
    """Return whether resuming `race` would change nothing."""
    if not race.finished or race.needs_cleanup:
        return False
    return bool(race.winner) or not (get_replayable_keys(race) or get_finalists(race))


def reopen_race(race: Race, options: Options) -> Race:
    """Prepare `race`, whose attempts are all closed, to be resumed."""
    if race.winner:
        return race
    waiting = tuple(get_replayable_keys(race))
    race = replace(race, stop=None, error=None, error_code=None)
    race = replace(race, is_admission_closed=False, deferred=NO_DEFERRED_CANDIDATES)
    if race.judgement and not race.judgement.key:
        race = replace(race, judgement=None)
    if race.baseline_check and race.baseline_check.status == "cannot-run":
        race = replace(race, baseline_check=None)  # the user may have installed what was missing
    race = select_first_winner(race, options)
    return enforce_budget(replace(race, waiting=() if race.winner else waiting))
