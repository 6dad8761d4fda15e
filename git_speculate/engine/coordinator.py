"""Runs a race's tasks in order: the attempts, the baseline check, the cross-tests, the judge."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from copy import replace
from functools import partial

from git_speculate.config.globs import find_unmatched_globs
from git_speculate.engine.attempt import AttemptRun
from git_speculate.engine.watcher import Watcher
from git_speculate.execution.context import RaceContext
from git_speculate.execution.pool import Slot
from git_speculate.execution.setup import prepare_workspaces
from git_speculate.race.ranking import plan_proof_tests
from git_speculate.race.state import Attempt, Reason
from git_speculate.race.transitions.attempts import admit_attempts, can_start_attempt, has_capacity
from git_speculate.race.transitions.budget import sum_known_costs
from git_speculate.race.transitions.races import defer_candidate, mark_race_failed
from git_speculate.race.transitions.winner import (
    get_attempts_needing_evidence,
    get_finalists,
    needs_baseline_check,
    needs_judge,
    record_judgement,
)
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS, CancelledError
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import format_list, strip_control_characters
from git_speculate.verdict.baseline import BaselineTask
from git_speculate.verdict.cross_tests import CrossTests
from git_speculate.verdict.judge import judge_finalists
from git_speculate.verdict.selection import SuiteEditor


class Coordinator:
    """Admits attempts and waits for them. It runs on the caller's thread, and starts the others."""

    def __init__(self, context: RaceContext, abort_event: threading.Event) -> None:
        self._context = context
        self._journal = context.journal
        self._pool = context.pool
        self._options = context.options
        self._watcher = Watcher(context, abort_event)
        self._threads: list[threading.Thread] = []
        self._suites = SuiteEditor(context.repo, context.baseline, context.options)
        self._baseline_context = self._create_context("_baseline")
        self._baseline = BaselineTask(self._baseline_context)
        self._has_started_baseline = False
        self._internal_error: Exception | None = None

    def run(self) -> Exception | None:
        """Run every task. Return the error that stopped the race, if the race can still finish."""
        context, journal = self._context, self._journal
        self._start_thread("watcher", self._watcher.run)
        try:
            self._run_attempts()
            self._finish_baseline_check()
            self._run_cross_tests()
            self._run_judge()
        except CancelledError:
            pass
        except SpeculateError as error:
            if journal.fatal_error or context.race.unclosed_attempts:
                journal.set_fatal_error(error)
                raise
            if winner := context.race.winner:
                message = f"cannot determine the evidence for winner {winner}: {error}"
                context.events.emit_message(message)
                return None
            journal.apply_transition("Stop", mark_race_failed, strip_control_characters(str(error)))
            return error
        except BaseException as error:
            journal.set_fatal_error(error)
            raise
        finally:
            self._watcher.stop()
            context.token.cancel(Reason("race-error", "the race has ended"))
            for thread in self._threads:
                thread.join()
            context.workspaces.release_base()
            self._pool.record_cost(context.race_id, sum_known_costs(context.race))
        # A bug that failed an attempt must not be reported as a race without a winner.
        return None if get_finalists(context.race) else self._internal_error

    def _run_attempts(self) -> None:
        journal = self._journal
        while True:
            journal.changed.clear()
            journal.raise_fatal_error()
            self._watcher.check_pool_cost()
            for key in journal.race.waiting:
                if quota := self._pool.get_quota(self._options.get_account_key(key)):
                    journal.apply_transition(f"Defer {key}", defer_candidate, key, quota)
            race = journal.race
            if has_capacity(race, self._options):
                self._admit_attempts()
            elif race.unclosed_attempts:
                journal.changed.wait(1)
            else:
                return

    def _admit_attempts(self) -> None:
        """Start a waiting candidate for each free slot, and the baseline check with the first."""
        context = self._context
        slots: list[Slot] = []
        with ExitStack() as cleanup:
            if can_start_attempt(context.race, self._options):
                self._prepare_workspaces()
                starts_baseline = (
                    needs_baseline_check(context.race) and not self._has_started_baseline
                )
                if starts_baseline:
                    # Its slot comes first: an attempt holds its own while waiting for the check.
                    slot = self._pool.acquire_slot(self._baseline_context.token)
                    context.network.learned_hosts.mark_baseline_started()
                    self._has_started_baseline = True
                    cleanup.callback(self._start_thread, "baseline", self._baseline.run, slot)
                for _ in context.race.waiting:
                    if free_slot := self._pool.try_acquire_slot():
                        slots.append(cleanup.enter_context(free_slot))
                if not slots and not starts_baseline:
                    time.sleep(POLL_INTERVAL_SECONDS)
                    return
            self._start_attempts(slots)

    def _start_attempts(self, slots: list[Slot]) -> None:
        """Admit up to one attempt for each of `slots`, and move that slot to its thread."""
        context = self._context
        previous_count = len(context.race.attempts)
        is_layered = context.workspaces.is_layered
        directory = str(context.local.worktrees_directory)
        race = self._journal.record_transition(
            "Admit", admit_attempts, self._options, time.time(), is_layered, directory, len(slots)
        )
        for attempt, slot in zip(race.attempts[previous_count:], slots, strict=False):
            self._start_thread(attempt.name, partial(self._run_attempt, attempt), slot.pop_all())

    def _run_attempt(self, attempt: Attempt) -> None:
        context = replace(
            self._context.with_log(attempt.name),
            attempt_name=attempt.name,
            token=self._journal.create_attempt_token(attempt.name),
            show_activity=partial(self._watcher.set_activity, attempt.name),
        )
        attempt_run = AttemptRun(context, self._suites, self._baseline)
        attempt_run.run()
        self._internal_error = self._internal_error or attempt_run.internal_error
        if quota := context.attempt.quota:
            self._pool.record_quota(self._options.get_account_key(attempt.key), quota)

    def _prepare_workspaces(self) -> None:
        if self._context.workspaces.is_prepared:
            return
        context = self._create_context("_setup")
        context.local.create_worktrees_directory()
        with self._pool.acquire_slot(context.token):
            prepare_workspaces(context, context.local.worktrees_directory)
        for option, globs in (("protect", self._options.protect), ("tests", self._options.tests)):
            base = context.workspaces.base
            if globs and (unmatched := find_unmatched_globs(globs, base.tracked_paths)):
                message = f"--{option} {format_list(unmatched)} matches no file on the baseline"
                context.events.emit_message(message)

    def _finish_baseline_check(self) -> None:
        context = self._baseline_context
        is_needed = bool(get_attempts_needing_evidence(context.race, self._options))
        if self._has_started_baseline:
            self._baseline.wait_until_done(is_needed=is_needed)
        if is_needed and needs_baseline_check(context.race):  # it failed, or never started
            self._prepare_workspaces()
            with self._pool.acquire_slot(context.token):
                self._baseline.run()
            if self._baseline.error:
                raise self._baseline.error

    def _run_cross_tests(self) -> None:
        race = self._context.race
        finalists = get_attempts_needing_evidence(race, self._options)
        if len(finalists) > 1 or plan_proof_tests(race, finalists):
            self._prepare_workspaces()
            CrossTests(self._create_context("_cross-tests"), self._suites, finalists).run()

    def _run_judge(self) -> None:
        if needs_judge(self._context.race, self._options):
            context = self._create_context("_judge", spends_tokens=True)
            context.events.emit_message(f"{self._options.judge} is judging")
            self._prepare_workspaces()
            with self._pool.acquire_slot(context.token):
                judgement = judge_finalists(context)
            self._journal.apply_transition("Judge", record_judgement, judgement)

    def _create_context(self, log_name: str, *, spends_tokens: bool = False) -> RaceContext:
        """Return the context of a task that is not an attempt."""

        def get_stop_reason() -> Reason | None:
            stop = self._journal.race.stop
            is_stopped = stop and (spends_tokens or stop != "budget")
            return Reason("race-error", "the race has stopped") if is_stopped else None

        return self._context.with_log(log_name).with_cancellation(get_stop_reason)

    def _start_thread(self, name: str, task: Callable[[], None], slot: Slot | None = None) -> None:
        """Run `task` on a new thread, which releases `slot` when it ends."""

        def run_task() -> None:
            try:
                with slot or nullcontext():
                    task()
            except BaseException as error:
                self._journal.set_fatal_error(error)

        self._threads.append(threading.Thread(target=run_task, name=name, daemon=True))
        self._threads[-1].start()
