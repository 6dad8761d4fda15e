"""`validate` and `pick`: manually changing the verdicts of a race that is not running."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from git_speculate.config.validation import check_race_options
from git_speculate.engine.salvage import open_journal, salvage_race
from git_speculate.execution.context import TaskContext
from git_speculate.execution.events import Events
from git_speculate.execution.journal import Journal
from git_speculate.execution.output import TaskLog
from git_speculate.execution.setup import open_trial
from git_speculate.operations.plan_builder import build_plan_from_stored_race
from git_speculate.operations.race_control import require_unowned_race
from git_speculate.race.ranking import get_baseline_status
from git_speculate.race.result import JsonDocument, ReasonCode
from git_speculate.race.state import Attempt, CommittedWork
from git_speculate.race.transitions.attempts import (
    accept_validated_commit,
    has_passed_validation,
    record_picked_winner,
    record_validations,
)
from git_speculate.repo.changes import describe_commit_range
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.races import StoredRace, find_attempt, find_race, format_attempt_ref
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import strip_control_characters
from git_speculate.verdict.baseline import check_baseline
from git_speculate.verdict.checks import (
    CheckResult,
    check_baseline_tests,
    get_commit_rejection,
    get_validation_rejection,
)
from git_speculate.verdict.selection import SuiteEditor
from git_speculate.verdict.startup_failures import is_environment_failure
from git_speculate.verdict.validation import (
    get_validation_role,
    open_validation_workspace,
    repeat_validation,
)


class Validated(JsonDocument):
    """The result of `validate`. If it passed, the guard lets `commit` be merged."""

    race: str
    key: str
    branch: str
    commit: str
    passed: bool
    reason: str | None = None
    reason_code: ReasonCode | None = None


class _LockedCandidate(NamedTuple):
    """A candidate of a race whose lock this process holds."""

    stored_race: StoredRace
    journal: Journal
    local_race: LocalRace
    attempt: Attempt
    tip: str  # of its branch, which the user may have moved

    def preserve_tip(self) -> CommittedWork:
        """Create a ref to `tip` that outlives its branch, and describe its commits."""
        race, store = self.stored_race.race, self.journal.objects
        if self.tip != self.attempt.commit:
            # The race's credentials are unknown here, but work that contained one has local refs.
            prefix = format_attempt_ref(race.id, self.attempt, "", is_local=True).rstrip("/")
            has_secret = bool(store.repo.list_refs(prefix))
            ref = format_attempt_ref(race.id, self.attempt, "validated", is_local=has_secret)
            store.set_ref_and_verify(ref, self.tip, race.baseline)
        work = describe_commit_range(store.repo, race.baseline, self.tip)
        redacted = {commit.oid: commit for commit in self.attempt.turn.commits}
        commits = tuple(redacted.get(commit.oid, commit) for commit in work.commits)
        return CommittedWork(work.commit, commits, work.changes)


def validate_branch_tip(
    repo: Repository,
    race_name: str | None,
    key: str,
    command: str | None,
    provider: str | None,
    config_file: Path | None,
    events: Events,
) -> Validated:
    """Run all checks but the review on the branch of `key`. `command` replaces the validation."""
    with _lock_candidate(repo, race_name, key) as candidate:
        stored_race, journal, local_race, attempt, tip = candidate
        race, name = stored_race.race, attempt.name
        plan = build_plan_from_stored_race(repo, stored_race, provider, config_file)
        override = None if command == plan.options.validate else command
        if command is not None:
            plan.options.validate = command
            check_race_options(plan.options)
        with open_trial(
            journal.objects, plan, events, race.id, race.baseline, race.has_user_baseline
        ) as context:
            log = TaskLog(local_race.get_log_path(name))
            context = replace(context, log=log, show_activity=events.show_progress)
            check = _run_checks(context, candidate, is_command_overridden=override is not None)
        subject = f"{name}: validate {tip[:10]}"
        result = Validated(race.id, attempt.key, attempt.branch, tip, passed=not check.rejection)
        if check.rejection and check.rejection.reason:
            journal.record_transition(subject, record_validations, name, check.runs)
            result.reason_code = check.rejection.reason.code
            result.reason = strip_control_characters(check.rejection.reason.text)
        else:
            work, paths = candidate.preserve_tip(), list(check.required_build_files)
            accept = partial(accept_validated_commit, validated_with=override)
            journal.record_transition(subject, accept, name, work, check.runs, paths, time.time())
        return result


def pick_branch_tip(repo: Repository, race_name: str | None, key: str, *, force: bool) -> str:
    """Make the branch tip of `key` the winner, and return the race's id."""
    with _lock_candidate(repo, race_name, key) as candidate:
        stored_race, journal, _, attempt, tip = candidate
        race, name = stored_race.race, attempt.name
        command = f"git speculate validate {key} --race {race.id}"
        if attempt is not race.latest_attempts[attempt.key]:
            message = f"{key} has been replayed, and only a latest attempt can win"
            raise SpeculateError("usage", f"{message}; `{command}` lets it be merged")
        if not (force or has_passed_validation(race, name, tip)):
            message = f"{key} is at {tip[:10]}, which has never passed the validation"
            hint = f"try it with `{command}`, or pick it anyway with --force"
            raise SpeculateError("usage", f"{message}; {hint}")
        work = candidate.preserve_tip()
        journal.record_transition(f"Pick {name}", record_picked_winner, name, work, time.time())
        return race.id


@contextmanager
def _lock_candidate(
    repo: Repository, race_name: str | None, key: str
) -> Iterator[_LockedCandidate]:
    race = find_race(repo, race_name).race
    require_unowned_race(repo, race)
    store = ObjectStore(repo)
    with LocalRace(repo, race.id) as local_race:
        stored_race = salvage_race(store, local_race, find_race(repo, race.id))
        attempt = find_attempt(stored_race.race, key)
        tip = repo.resolve_commit(f"refs/heads/{attempt.branch}") or attempt.commit
        if tip is None or tip == race.baseline:
            hint = f"commit in the worktree that `git speculate open {key} --race {race.id}` prints"
            raise SpeculateError("not-found", f"{key} has no commit; {hint}")
        journal = open_journal(store, stored_race)
        yield _LockedCandidate(stored_race, journal, local_race, attempt, tip)


def _run_checks(
    context: TaskContext, candidate: _LockedCandidate, *, is_command_overridden: bool
) -> CheckResult:
    race, attempt, tip = candidate.stored_race.race, candidate.attempt, candidate.tip
    prepare = partial(open_validation_workspace, context, get_validation_role(attempt))
    runs = repeat_validation(prepare, tip, context.options.validate_runs)
    records = [run.record for run in runs]
    if rejection := get_validation_rejection(context, runs[-1], len(runs)):
        return CheckResult(records[-1:], rejection)
    # This follows the validation, so that a pass is recorded for `pick`.
    if rejection := get_commit_rejection(context, race, tip):
        return CheckResult(records, rejection)
    if not race.uses_evidence:
        return CheckResult(records)

    def is_baseline_failing() -> bool:
        status = get_baseline_status(race)
        if not status or is_command_overridden:
            status = check_baseline(context, is_environment_failure).status
        return status == "fails"

    suites = SuiteEditor(context.repo, race.baseline, context.options)
    result = check_baseline_tests(
        context, race, suites, prepare, attempt.key, tip, is_baseline_failing
    )
    return result._replace(runs=records + result.runs)
