"""Validates a candidate's commit: the checks, the validation, the baseline's tests, the score."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from git_speculate.agents.protocol import Transcript
from git_speculate.execution.commands import run_command, run_services
from git_speculate.execution.context import RaceContext
from git_speculate.race.state import Outcome, ValidationRecord, create_failed_outcome
from git_speculate.race.transitions.attempts import (
    record_required_build_files,
    record_score,
    record_test_changes,
    record_validation,
    record_validation_changes,
)
from git_speculate.util.text import truncate_line
from git_speculate.verdict.baseline import BaselineTask
from git_speculate.verdict.callables import CallableError, call_user_function
from git_speculate.verdict.checks import (
    check_baseline_tests,
    get_commit_rejection,
    get_validation_rejection,
)
from git_speculate.verdict.selection import SuiteEditor
from git_speculate.verdict.validation import (
    ValidationResult,
    ValidationWorkspace,
    get_validation_role,
    open_validation_workspace,
    run_validation,
)
from git_speculate.workspaces.protocol import Workspace


@dataclass(frozen=True)
class CandidateValidator:
    """Validates the commit of one turn. Each step returns an outcome only if it ends the turn."""

    context: RaceContext
    workspace: Workspace  # the agent's
    suites: SuiteEditor
    baseline: BaselineTask
    answer: object  # the agent's typed answer, for the user's callables
    omitted_paths: list[str]  # the agent's files that the commit lacks
    adopt_commit: Callable[[Workspace], bool]  # takes a commit that the validation made, if any

    def validate_turn(self) -> Outcome | None:
        try:
            return self._validate_commit(can_adopt=True)
        except CallableError as error:
            return create_failed_outcome("callable-failed", str(error))

    def _validate_commit(self, *, can_adopt: bool) -> Outcome | None:
        context = self.context
        commit = context.attempt_commit
        has_tests = bool(self.suites.copy_test_changes(commit, context.baseline))
        changed_tests = self.suites.list_changed_tests(commit)
        context.update_attempt(None, record_test_changes, changed_tests, has_tests)
        if rejection := get_commit_rejection(context, context.race, commit):
            return rejection
        with self._open_workspace(commit) as target:
            target.workspace.snapshot_tracked_files()
            result = self._run_validation(target)
            if not (can_adopt and self.adopt_commit(target.workspace)):
                changed_paths = target.workspace.list_changes_since_snapshot(commit)
                context.update_attempt(None, record_validation_changes, changed_paths)
                return (
                    get_validation_rejection(context, result, 1, self.omitted_paths)
                    or self._repeat_validation()
                    or self._check_baseline_tests()
                    or self._score_commit(target.workspace)
                )
        # The validation's own commit is the one that would be merged, so it must pass too.
        return self._validate_commit(can_adopt=False)

    @contextmanager
    def _open_workspace(self, commit: str) -> Iterator[ValidationWorkspace]:
        """`commit` is the candidate's, or a child of it with other tests."""
        context = self.context
        if context.options.uses_fresh_validation:
            role = get_validation_role(context.attempt)
            with open_validation_workspace(context, role, commit) as target:
                yield target
            return
        self.workspace.checkout_commit(context.attempt_commit, tree_ish=commit)
        has_other_tests = commit != context.attempt_commit
        try:
            yield ValidationWorkspace(context, commit, self.workspace)
        finally:
            if has_other_tests:
                self.workspace.checkout_commit(context.attempt_commit)

    def _run_validation(self, target: ValidationWorkspace) -> ValidationResult:
        context = self.context
        if (function := context.plan.validate) and not target.failed_setup:
            context.log.write_heading(f"validate: {context.options.validate}")
            with run_services(context, target.workspace):
                context.show_activity("validating")
                started_at = time.time()
                passed = bool(call_user_function(context, function, target.workspace, self.answer))
            seconds = round(time.time() - started_at, 3)
            record = ValidationRecord(target.commit, passed, started_at, seconds)
            result = ValidationResult(record, None, None if passed else "validation returned false")
        else:
            result = run_validation(target)
        context.update_attempt("validate", record_validation, result.record)
        return result

    def _repeat_validation(self) -> Outcome | None:
        for run_number in range(2, self.context.options.validate_runs + 1):
            with self._open_workspace(self.context.attempt_commit) as target:
                result = self._run_validation(target)
            if rejection := get_validation_rejection(self.context, result, run_number):
                return rejection
        return None

    def _check_baseline_tests(self) -> Outcome | None:
        context = self.context
        if not context.race.uses_evidence:
            return None
        runs, rejection, build_files = check_baseline_tests(
            context,
            context.race,
            self.suites,
            self._open_workspace,
            context.attempt.key,
            context.attempt_commit,
            lambda: self.baseline.is_failing(context),
        )
        for record in runs:
            context.update_attempt("validate", record_validation, record)
        context.update_attempt(None, record_required_build_files, list(build_files))
        return rejection

    def _score_commit(self, workspace: Workspace) -> Outcome | None:
        context = self.context
        if not (command := context.options.score):
            return None
        context.log.write_heading(f"score: {command}")
        with run_services(context, workspace):
            if function := context.plan.score:
                text = str(call_user_function(context, function, workspace, self.answer))
            else:
                transcript = Transcript()
                result = run_command(context, workspace, command, transcript=transcript)
                if result.error_message:
                    return create_failed_outcome("scorer-failed", result.format_error("the scorer"))
                text = transcript.text.strip().rpartition("\n")[2]
        try:
            score = float(text)
        except ValueError:
            score = math.nan
        if not math.isfinite(score):
            message = f"the scorer gave {truncate_line(text)!r}, which is not a finite number"
            return create_failed_outcome("scorer-failed", message)
        context.update_attempt("score", record_score, score)
        return None
