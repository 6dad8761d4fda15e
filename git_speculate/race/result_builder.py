"""Conversion of the saved state to the result document."""

from copy import replace

from git_speculate.race.ranking import fails_baseline_tests, get_evidence, get_rival_test_results
from git_speculate.race.result import (
    AgentResult,
    Candidate,
    CandidateStatus,
    Parent,
    Quota,
    RaceStatus,
    ReasonCode,
    SpeculationResult,
    Usage,
)
from git_speculate.race.state import Attempt, Race
from git_speculate.race.transitions.attempts import WITHDRAWN_REASON, get_stop_reason


def build_race_result(race: Race, *, is_running: bool) -> SpeculationResult:
    """Return the result of `race`. `is_running` is whether its coordinator is alive."""
    latest = race.latest_attempts
    candidates = {key: _build_latest_result(race, key, latest.get(key)) for key in race.agents}
    replaced = [attempt for attempt in race.attempts if attempt is not latest[attempt.key]]
    status = get_race_status(race, is_running=is_running)
    result = SpeculationResult(
        id=race.id,
        baseline=race.baseline,
        status=status,
        candidates=list(candidates.values()),
        usage=get_race_usage(race),
        host=race.host,
        started_at=race.started_at,
        previous_attempts=[build_candidate_result(race, attempt) for attempt in replaced],
        quota=find_earliest_quota(race) if status == "quota" else None,
        baseline_check=race.baseline_check,
        judgement=race.judgement,
        review_tokens=race.review_tokens,
        parent=Parent(race.parent.race, race.parent.key) if race.parent else None,
    )
    if not race.winner:
        return replace(result, error=race.error, reason_code=race.error_code)
    winner, picked = candidates[race.winner], latest[race.winner].picked
    return replace(result, winner=winner, win_reason=race.win_reason, picked=picked)


def get_race_usage(race: Race) -> Usage:
    return Usage(len(race.attempts), race.tokens, race.cost)


def get_race_status(race: Race, *, is_running: bool) -> RaceStatus:
    if not race.finished:
        return "running" if is_running else "interrupted"
    if race.winner:
        return "winner"
    if race.stop == "abort":
        return "aborted"
    if race.stop == "budget" or race.is_admission_closed:
        return "budget-exhausted"
    return "quota" if find_earliest_quota(race) else "no-winner"


def find_earliest_quota(race: Race) -> Quota | None:
    """Return the usage limit that resets first, or else the one that was reached first."""
    attempts = sorted(race.latest_attempts.values(), key=lambda attempt: attempt.ended_at)
    quotas = [*(attempt.quota for attempt in attempts if attempt.quota), *race.deferred.values()]
    if race.judgement and race.judgement.quota:
        quotas.append(race.judgement.quota)
    return min(quotas, key=lambda quota: (not quota.reset_at, quota.reset_at or ""), default=None)


def build_candidate_result(race: Race, attempt: Attempt) -> Candidate:
    status, code, reason = _get_status_and_reason(race, attempt)
    turn = attempt.turn
    return Candidate(
        key=attempt.key,
        branch=attempt.branch,
        attempt=attempt.number,
        status=status,
        accepted=attempt.verdict == "accepted",
        agent=race.agents[attempt.key],
        reason=reason,
        reason_code=code,
        commit=turn.commit,
        score=turn.score,
        cleanup=attempt.cleanup,
        resource_id=attempt.resource_id,
        directory=attempt.directory,
        retained_directory=attempt.directory if attempt.retained else None,
        quota=attempt.quota,
        error=reason if status == "failed" else None,
        result=build_agent_result(attempt),
        changes=turn.changes,
        review=turn.review,
        repairs=attempt.repairs,
        started_at=attempt.started_at,
        seconds=attempt.seconds,
        model=attempt.model,
        cost=attempt.cost,
        subscription=attempt.subscription,
        blocked_hosts=list(attempt.blocked_hosts),
        evidence=get_evidence(race, attempt),
        rival_tests=get_rival_test_results(race, attempt),
        needs_own=list(turn.required_build_files),
        fails_old_tests=fails_baseline_tests(race, attempt),
        validated_with=turn.validated_with,
        changed_by_validation=list(turn.changed_by_validation),
        uncommitted=attempt.uncommitted,
        unsaved=list(attempt.unsaved),
    )


def get_candidate_status(race: Race, attempt: Attempt) -> CandidateStatus:
    return _get_status_and_reason(race, attempt)[0]


def build_agent_result(attempt: Attempt) -> AgentResult:
    """Return the result of `attempt`, with the last reply, since an interrupted turn has none."""
    replies = [turn for turn in attempt.turns if turn.text or turn.value is not None]
    last = replies[-1] if replies else attempt.turn
    return AgentResult(last.text, list(attempt.turn.commits), attempt.tokens, last.value)


def _get_status_and_reason(
    race: Race, attempt: Attempt
) -> tuple[CandidateStatus, ReasonCode | None, str | None]:
    if attempt.verdict is None:
        return ("running" if attempt.phase == "agent" else "validating"), None, None
    if attempt.picked:
        return "winner", None, None
    if attempt.verdict != "accepted":
        return attempt.verdict, attempt.turn.reason_code, attempt.reason
    if attempt.cleanup == "pending":
        reason = f"it passed, but its sandbox {attempt.resource_id} did not close"
        return "failed", "sandbox-not-closed", reason
    if race.winner == attempt.key and attempt is race.latest_attempts[attempt.key]:
        return "winner", None, None
    if race.winner:
        return "rejected", "runner-up", f"it passed, but {race.winner} won"
    if race.finished:
        return "rejected", "undecided", "it passed, but the race ended without choosing it"
    return "validating", None, None


def _build_latest_result(race: Race, key: str, attempt: Attempt | None) -> Candidate:
    if attempt:
        return build_candidate_result(race, attempt)
    candidate = Candidate(key, race.get_branch_name(key), 0, "waiting", False, race.agents[key])
    if quota := race.deferred.get(key):
        message = f"it was deferred, as its agent is at a usage limit: {quota.message}"
        return replace(candidate, status="quota", quota=quota, reason_code="quota", reason=message)
    if key in race.withdrawn or race.finished or race.winner:
        reason = WITHDRAWN_REASON if key in race.withdrawn else get_stop_reason(race)
        code, text = reason or (race.error_code, race.error)
        return replace(candidate, status="skipped", reason_code=code, reason=text)
    return candidate
