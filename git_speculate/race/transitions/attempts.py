"""Transitions of an attempt, from admission to closing, and the user's later overrides."""

from collections.abc import Iterable
from copy import replace

from git_speculate.config.options import Options
from git_speculate.config.validation import MAX_CANDIDATES
from git_speculate.race.result import Review, Uncommitted
from git_speculate.race.state import (
    Attempt,
    CommittedWork,
    Outcome,
    Race,
    Reason,
    Turn,
    ValidationRecord,
    replace_attempt,
    replace_last_turn,
)
from git_speculate.race.transitions.budget import (
    get_admission_denial_reason,
    get_unknown_usage_reason,
)
from git_speculate.race.transitions.winner import select_first_winner
from git_speculate.util.text import truncate_line

_MAX_BLOCKED_HOST_COUNT = 50
_MAX_PATH_COUNT = 50
WITHDRAWN_REASON = Reason("aborted", "you stopped it")


def has_capacity(race: Race, options: Options) -> bool:
    """Return whether a waiting candidate is due to start, or to be refused by the budget."""
    if race.winner or race.stop or race.is_admission_closed:
        return False
    return bool(race.waiting) and len(race.unclosed_attempts) < options.concurrency


def can_start_attempt(race: Race, options: Options) -> bool:
    return has_capacity(race, options) and not get_admission_denial_reason(race)


def admit_attempts(
    race: Race,
    options: Options,
    now: float,
    layered: bool,
    directory: str,
    max_count: int = MAX_CANDIDATES,
) -> Race:
    """Start up to `max_count` waiting candidates, with their worktrees under `directory`."""
    owner = race.owner
    assert owner
    while has_capacity(race, options):
        if reason := get_admission_denial_reason(race):
            return replace(
                race, is_admission_closed=True, error=reason.text, error_code=reason.code
            )
        if not max_count:
            break
        max_count -= 1
        key = race.waiting[0]
        number = 1 + sum(attempt.key == key for attempt in race.attempts)
        branch = race.get_branch_name(key)
        if number > 1:
            # Git cannot hold both the branch <key> and <key>/2, so the first one is numbered too.
            race = replace_attempt(race, f"{key}.1", branch=race.get_branch_name(key, 1))
            branch = race.get_branch_name(key, number)
        attempt = Attempt(key, number, branch, now, turns=(Turn(now),), layered=layered)
        attempt = replace(attempt, directory=f"{directory}/{attempt.worktree_name}")
        race = replace(race, waiting=race.waiting[1:], attempts=(*race.attempts, attempt))
        race = replace(race, sandboxes=(*race.sandboxes, owner.get_sandbox_name(attempt.name)))
    return race


def get_cancellation_reason(race: Race, attempt: Attempt) -> Reason | None:
    """Return why `attempt` must stop now, or None."""
    if attempt.key in race.withdrawn:
        return WITHDRAWN_REASON
    if race.stop == "budget" and not race.winner and attempt.phase != "agent":
        return None  # its agent has ended, and validating costs no tokens
    return get_stop_reason(race)


def get_stop_reason(race: Race) -> Reason | None:
    """Return why all agents of `race` must stop, or None."""
    if race.winner:
        return Reason("rival-won", f"{race.winner} won")
    if race.stop == "abort":
        return Reason("aborted", "the race was aborted")
    return Reason(race.error_code or "race-error", str(race.error)) if race.stop else None


def record_agent_exit(race: Race, name: str, text: str, value: object, succeeded: bool) -> Race:
    """Record the agent's reply. If it `succeeded` in time, no budget can cancel the attempt."""
    race = replace_last_turn(race, name, text=text, value=value)
    if succeeded and not get_cancellation_reason(race, race.get_attempt(name)):
        return replace_attempt(race, name, phase="validation")
    return race


def record_committed_work(race: Race, name: str, work: CommittedWork) -> Race:
    """Record the turn's commit. A new commit invalidates the score and the review."""
    if work.commit == race.get_attempt(name).commit:
        return race
    return replace_last_turn(race, name, **work._asdict(), score=None, review=None)


def record_stashed_changes(race: Race, name: str, commit: str, uncommitted_commit: str) -> Race:
    """Record files that are about to leave the worktree, so that recovery can restore them."""
    return replace_attempt(race, name, stash=(commit, uncommitted_commit))


def record_validation(race: Race, name: str, validation: ValidationRecord) -> Race:
    return record_validations(race, name, [validation])


def record_test_changes(race: Race, name: str, paths: list[str], has_tests: bool) -> Race:
    """Record the existing tests that the commit changes, as this race classifies `paths`."""
    changes = race.get_attempt(name).turn.changes
    changes = replace(changes, tests=paths) if changes else None
    return replace_last_turn(race, name, changes=changes, has_tests=has_tests)


def record_validation_changes(race: Race, name: str, paths: list[str]) -> Race:
    """Record the tracked `paths` that the validation modified."""
    return replace_last_turn(race, name, changed_by_validation=_truncate_paths(paths))


def record_required_build_files(race: Race, name: str, paths: list[str]) -> Race:
    return replace_last_turn(race, name, required_build_files=_truncate_paths(paths))


def record_score(race: Race, name: str, score: float) -> Race:
    return replace_last_turn(race, name, score=score)


def record_review(race: Race, name: str, review: Review) -> Race:
    return replace_last_turn(race, name, review=review)


def record_blocked_hosts(race: Race, name: str, hosts: Iterable[str]) -> Race:
    """Record the `hosts` that the gateway blocked for one of the attempt's sandboxes."""
    blocked = tuple(dict.fromkeys([*race.get_attempt(name).blocked_hosts, *hosts]))
    return replace_attempt(race, name, blocked_hosts=blocked[:_MAX_BLOCKED_HOST_COUNT])


def record_uncommitted_work(
    race: Race, name: str, uncommitted: Uncommitted | None, unsaved_paths: Iterable[str]
) -> Race:
    return replace_attempt(race, name, uncommitted=uncommitted, unsaved=tuple(unsaved_paths))


def can_repair_attempt(race: Race, options: Options, name: str, outcome: Outcome) -> bool:
    attempt = race.get_attempt(name)
    if outcome.verdict != "rejected" or attempt.repairs >= options.repairs:
        return False
    if outcome.reason and outcome.reason.code == "cannot-run":
        return False  # no agent can repair the sandbox
    is_stopped = race.winner or race.stop or attempt.key in race.withdrawn
    return not (is_stopped or get_unknown_usage_reason(race))


def begin_repair_turn(race: Race, name: str, outcome: Outcome, now: float) -> Race:
    """End the rejected turn, and start another from its commit."""
    race = _record_turn_verdict(race, name, outcome)
    *earlier, last = race.get_attempt(name).turns
    repair = Turn(now, commit=last.commit, commits=last.commits, changes=last.changes)
    turns = (*earlier, last, repair)
    return replace_attempt(race, name, turns=turns, phase="agent", stash=None)


def record_attempt_outcome(race: Race, name: str, outcome: Outcome) -> Race:
    race = _record_turn_verdict(race, name, outcome)
    return replace_attempt(
        race, name, phase="closing", quota=outcome.quota, is_retryable=outcome.is_retryable
    )


def record_sandbox_release(
    race: Race, options: Options, name: str, pending_sandbox: str | None
) -> Race:
    """Record the removal of the sandbox, which lets the attempt win, or a `pending_sandbox`."""
    if pending_sandbox:
        return replace_attempt(race, name, cleanup="pending", resource_id=pending_sandbox)
    race = replace_attempt(race, name, cleanup="done", resource_id=None)
    return select_first_winner(race, options)


def close_attempt(
    race: Race, name: str, now: float, retained: bool, cleanup_error: str | None
) -> Race:
    """Record that the attempt's work is imported, and its worktree removed or `retained`."""
    attempt = race.get_attempt(name)
    seconds = attempt.seconds if attempt.phase == "closed" else round(now - attempt.started_at, 3)
    race = replace_attempt(race, name, phase="closed", seconds=seconds)
    return replace_attempt(race, name, retained=retained, cleanup_error=cleanup_error)


def record_validations(race: Race, name: str, validations: list[ValidationRecord]) -> Race:
    """Append `validations` to the last turn, without changing its verdict or its commit."""
    earlier = race.get_attempt(name).turn.validations
    return replace_last_turn(race, name, validations=(*earlier, *validations))


def accept_validated_commit(
    race: Race,
    name: str,
    work: CommittedWork,
    validations: list[ValidationRecord],
    required_build_files: list[str],
    now: float,
    validated_with: str | None = None,
) -> Race:
    """Accept `work`, which passed the `validate` command, as the attempt's commit."""
    attempt = race.get_attempt(name)
    if attempt.verdict == "accepted" and attempt.commit == work.commit:
        return record_validations(race, name, validations)
    turn = Turn(
        now,
        by_user=True,
        validations=tuple(validations),
        required_build_files=tuple(required_build_files),
        validated_with=validated_with,
        verdict="accepted",
        **work._asdict(),
    )
    return replace_attempt(race, name, turns=(*attempt.turns, turn), is_retryable=False, quota=None)


def has_passed_validation(race: Race, name: str, commit: str) -> bool:
    """Return whether `commit` has ever passed the validation, if only with its own tests."""
    return any(
        (turn.commit == commit and turn.verdict == "accepted")
        or any(run.commit == commit and run.passed for run in turn.validations)
        for turn in race.get_attempt(name).turns
    )


def record_picked_winner(race: Race, name: str, work: CommittedWork, now: float) -> Race:
    """Make the attempt the winner with `work` as its commit, regardless of its verdict."""
    for attempt in race.attempts:
        race = replace_attempt(race, attempt.name, picked=attempt.name == name)
    attempt = race.get_attempt(name)
    if work.commit != attempt.commit:
        turn = Turn(now, by_user=True, **work._asdict())
        race = replace_attempt(race, name, turns=(*attempt.turns, turn))
        reason = Reason("picked", "this commit was picked, and never accepted")
        race = _record_turn_verdict(race, name, Outcome("rejected", reason))
    return replace(race, winner=attempt.key, win_reason="you picked it", finished=True)


def _truncate_paths(paths: list[str]) -> tuple[str, ...]:
    return tuple(truncate_line(path) for path in paths[:_MAX_PATH_COUNT])


def _record_turn_verdict(race: Race, name: str, outcome: Outcome) -> Race:
    code, text = outcome.reason or (None, None)
    return replace_last_turn(race, name, verdict=outcome.verdict, reason_code=code, reason=text)
