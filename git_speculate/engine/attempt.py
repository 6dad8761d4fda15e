"""Runs one attempt: its turns, its outcome and its cleanup."""

import time
import traceback
from contextlib import suppress

import msgspec

from git_speculate.agents.registry import BUILT_IN_AGENTS
from git_speculate.engine.commit import CommitBuilder
from git_speculate.engine.salvage import finalize_attempt
from git_speculate.execution.agent_run import AgentReply, AgentRun
from git_speculate.execution.commands import run_services
from git_speculate.execution.context import RaceContext
from git_speculate.execution.conversations import prepare_conversation_directory
from git_speculate.race.prompts import build_turn_prompt
from git_speculate.race.result import AgentUsage
from git_speculate.race.state import (
    ACCEPTED_OUTCOME,
    Outcome,
    create_failed_outcome,
    create_quota_outcome,
    create_rejected_outcome,
)
from git_speculate.race.transitions.attempts import (
    begin_repair_turn,
    can_repair_attempt,
    record_agent_exit,
    record_attempt_outcome,
    record_sandbox_release,
)
from git_speculate.race.transitions.budget import record_turn_usage
from git_speculate.repo.store.branches import create_attempt_branch
from git_speculate.repo.worktree import Worktree
from git_speculate.util.cancellation import CancelledError
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.redaction import redact_diagnostic
from git_speculate.util.text import strip_control_characters
from git_speculate.verdict.baseline import BaselineTask
from git_speculate.verdict.candidate import CandidateValidator
from git_speculate.verdict.judge import review_candidate
from git_speculate.verdict.selection import SuiteEditor

# The candidate does not cause these errors, so `resume` runs it again.
_RETRYABLE_ERROR_CODES = ("sandbox", "io", "agent", "state")

logger = get_logger(__name__)


class AttemptRun:
    """Runs the admitted attempt of `context`. An error in it fails that attempt and no other."""

    def __init__(self, context: RaceContext, suites: SuiteEditor, baseline: BaselineTask) -> None:
        self._context = context
        self._journal = context.journal
        self._name = context.attempt_name
        self._suites = suites
        self._baseline = baseline
        self._worktree = Worktree(context.repo, context.local, context.attempt)
        self._workspace = context.workspaces.create_attempt_workspace(
            context.attempt, self._worktree
        )
        self._commits = CommitBuilder(context, self._workspace)
        self.internal_error: Exception | None = None

    def run(self) -> None:
        context, journal, name = self._context, self._journal, self._name
        try:
            outcome = self._redact_outcome(self._run_turns_safely())
            logger.debug("attempt %s: %s", name, outcome.reason or outcome.verdict)
            context.update_attempt(outcome.verdict, record_attempt_outcome, outcome)
            journal.save_state()
        finally:
            is_closed = self._workspace.close()
        open_sandbox = None if is_closed else self._workspace.name
        journal.apply_transition(
            f"{name}: release", record_sandbox_release, context.options, name, open_sandbox
        )
        if outcome.verdict == "accepted":
            journal.save_state()  # it may have won, and its rivals should stop before the cleanup
        finalize_attempt(context, self._should_retain_worktree)

    def _run_turns_safely(self) -> Outcome:
        try:
            return self._run_turns()
        except CancelledError as error:
            return Outcome("cancelled", error.reason)
        except OSError as error:
            logger.warning("attempt %s failed", self._name, exc_info=True)
            return create_failed_outcome("error", str(error), is_retryable=True)
        except SpeculateError as error:
            return create_failed_outcome(
                "sandbox-lost" if error.code == "sandbox" else "error",
                str(error),
                is_retryable=error.code in _RETRYABLE_ERROR_CODES,
            )
        except Exception as error:
            logger.exception("attempt %s failed", self._name)
            with suppress(OSError):
                self._context.write_log(redact_diagnostic(traceback.format_exc()))
            # The message is stored in refs that the user can push, and can quote any value.
            message = redact_diagnostic(f"{type(error).__name__}: {error}")
            if not self._context.plan.needs_python:  # otherwise the user's code may have raised it
                self.internal_error = error
                message = f"internal error in git-speculate: {message}"
            return create_failed_outcome("error", message, is_retryable=bool(self.internal_error))

    def _run_turns(self) -> Outcome:
        context, attempt = self._context, self._context.attempt
        create_attempt_branch(context.objects, context.race, attempt)
        index = context.workspaces.base.get_worktree_index(layered=attempt.layered)
        self._worktree.register(attempt.branch, index)
        context.token.raise_if_cancelled()
        self._workspace.open()
        outcome = self._run_turn(None)
        while can_repair_attempt(context.race, context.options, self._name, outcome):
            rejection = self._redact_outcome(outcome)
            self._commits.prepare_repair()
            context.update_attempt("repair", begin_repair_turn, rejection, time.time())
            self._journal.save_state()
            outcome = self._run_turn(rejection)
        return outcome

    def _run_turn(self, rejection: Outcome | None) -> Outcome:
        """Run the agent, then each step until one returns an outcome."""
        reply = self._run_agent(rejection)
        return (
            self._check_reply(reply)
            or self._commits.commit_turn()
            or self._validate_commit(reply.value)
            or review_candidate(self._context)
            or ACCEPTED_OUTCOME
        )

    def _run_agent(self, rejection: Outcome | None) -> AgentReply:
        """Run the agent on its brief. A repair turn's prompt also has the last `rejection`."""
        context, plan, attempt = self._context, self._context.plan, self._context.attempt
        agent = plan.get_candidate_agent(attempt.key)
        context.log.write_heading(f"repair {attempt.repairs}" if rejection else agent.name)
        spec = plan.options.get_candidate(attempt.key).agent
        is_built_in = spec is not None and spec not in plan.agents and agent.name in BUILT_IN_AGENTS
        prompt = build_turn_prompt(plan.options, attempt.key, rejection, include_rules=is_built_in)
        directory = (
            prepare_conversation_directory(context.local, self._name) if is_built_in else None
        )
        with run_services(context, self._workspace):
            agent_run = AgentRun(context, self._workspace, agent, self._record_usage, directory)
            reply = agent_run.run(prompt, plan.answers.get(attempt.key))
        answer, succeeded = msgspec.to_builtins(reply.value), not reply.failure
        context.update_attempt("the agent ended", record_agent_exit, reply.text, answer, succeeded)
        self._journal.save_state()
        return reply

    def _record_usage(self, usage: AgentUsage) -> None:
        self._journal.record_usage(record_turn_usage, self._name, usage)

    def _check_reply(self, reply: AgentReply) -> Outcome | None:
        if reply.quota:
            return create_quota_outcome(reply.quota, reply.quota.message)
        if reply.failure:
            return create_failed_outcome(
                "agent-failed", reply.failure, is_retryable=reply.is_retryable
            )
        self._context.token.raise_if_cancelled()
        if reply.answer_error:
            message = f"it gave no valid answer: {reply.answer_error}"
            return create_rejected_outcome("no-answer", message)
        return None

    def _validate_commit(self, answer: object) -> Outcome | None:
        return CandidateValidator(
            self._context,
            self._workspace,
            self._suites,
            self._baseline,
            answer,
            self._commits.omitted_paths,
            self._commits.adopt_validation_commit,
        ).validate_turn()

    def _redact_outcome(self, outcome: Outcome) -> Outcome:
        if not outcome.reason:
            return outcome
        text = self._context.secrets.redact_secrets(strip_control_characters(outcome.reason.text))
        return outcome._replace(reason=outcome.reason._replace(text=text))

    def _should_retain_worktree(self, commit: str) -> bool:
        if self._context.race.named or self._context.attempt.verdict == "failed":
            return True
        try:
            return self._commits.has_uncommitted_work(commit)
        except SpeculateError, OSError:
            logger.warning("cannot scan the worktree of %s", self._name, exc_info=True)
            return True
