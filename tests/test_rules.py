"""A stateful property test of the race transitions, over random interleavings.

The state changes only through the calls that the engine makes. The test tracks token usage, scores
and verdicts independently, and asserts that the state matches them.
"""

import re
from collections import Counter
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from git_speculate.config.options import Budget, CandidateOptions, Options
from git_speculate.race.ranking import plan_comparison_tests, plan_proof_tests
from git_speculate.race.result import (
    UNKNOWN_TOKENS,
    AgentUsage,
    BaselineCheck,
    Changes,
    HostSnapshot,
    Judgement,
    Quota,
    Review,
    Tokens,
)
from git_speculate.race.result_builder import build_race_result
from git_speculate.race.serialization import decode_race, encode_race
from git_speculate.race.state import (
    ACCEPTED_OUTCOME,
    CommittedWork,
    DiffMetrics,
    Outcome,
    Owner,
    create_failed_outcome,
    create_quota_outcome,
    create_rejected_outcome,
)
from git_speculate.race.transitions.attempts import (
    admit_attempts,
    begin_repair_turn,
    can_repair_attempt,
    close_attempt,
    get_cancellation_reason,
    record_agent_exit,
    record_attempt_outcome,
    record_committed_work,
    record_required_build_files,
    record_review,
    record_sandbox_release,
    record_score,
    record_test_changes,
)
from git_speculate.race.transitions.budget import record_turn_usage
from git_speculate.race.transitions.races import (
    assign_race_owner,
    clear_race_owner,
    close_orphaned_attempt,
    create_race_state,
    is_race_final,
    mark_race_aborted,
    mark_race_finished,
    mark_race_interrupted,
    reopen_race,
    unregister_sandbox,
)
from git_speculate.race.transitions.winner import (
    get_attempts_needing_evidence,
    needs_baseline_check,
    needs_judge,
    record_baseline_check,
    record_cross_test_results,
    record_diff_metrics,
    record_judgement,
)

KEYS = "abcd"
OUTCOMES = {
    "accepted": ACCEPTED_OUTCOME,
    "rejected": create_rejected_outcome("validation-failed", "no"),
    "failed": create_failed_outcome("scorer-failed", "no"),
    "lost": create_failed_outcome("sandbox-lost", "no", is_retryable=True),
    "quota": create_quota_outcome(Quota("limit"), "limit"),
}
coverage_counts = Counter()


class RaceStateMachine(RuleBasedStateMachine):
    @initialize(
        choice=st.sampled_from(
            [{}, {}, {"select": "first"}, {"select": "best"}, {"score": "x"}, {"judge": "x"}]
        ),
        concurrency=st.integers(1, 4),
        repairs=st.integers(0, 2),
        limits=st.just(Budget())
        | st.builds(
            Budget, attempts=st.none() | st.integers(1, 6), output=st.none() | st.integers(5, 30)
        ),
        baseline=st.sampled_from(["passes", "fails"]),
        random=st.integers().map(Random),
    )
    def start_race(self, choice, concurrency, repairs, limits, baseline, random):
        self.options = Options(
            candidates=[CandidateOptions(key, command="true") for key in KEYS],
            concurrency=concurrency,
            repairs=repairs,
            budget=limits,
            **choice,
        )
        self.baseline = baseline
        self.random = random
        self.now = 0
        self.output_token_count = 0
        self.winners = set()
        self.concluded_keys = set()  # the keys with a final verdict, which must not run again
        self.scores = {}  # by commit
        self.race = create_race_state(
            "r", self.options, "0", HostSnapshot("0", "main", False, ""), 0
        )
        self.acquire_race()
        self.admit_or_finish()

    def acquire_race(self):
        self.race = assign_race_owner(self.race, Owner("machine", "token"), self.race.budget)

    def admit_or_finish(self):
        """Admit waiting candidates or finish the race, as the coordinator does after each close."""
        self.now += 1
        previous_race = self.race
        self.race = admit_attempts(previous_race, self.options, self.now, False, "/worktrees")
        for attempt in self.race.attempts[len(previous_race.attempts) :]:
            assert not previous_race.stop
            assert not previous_race.winner
            assert attempt.key not in self.concluded_keys
        if not self.race.unclosed_attempts:
            self.finish_race()

    def finish_race(self):
        if get_attempts_needing_evidence(self.race, self.options) and needs_baseline_check(
            self.race
        ):
            self.record_baseline()
        self.run_cross_tests(plan_proof_tests(self.race, self.list_ranked_attempts()))
        measures = {
            attempt.name: DiffMetrics(self.random.randint(0, 1), 1, True)
            for attempt in self.list_ranked_attempts()
        }
        self.race = record_diff_metrics(self.race, measures)
        self.run_cross_tests(
            plan_comparison_tests(self.race, self.options, self.list_ranked_attempts())
        )
        if needs_judge(self.race, self.options):
            key = self.random.choice(
                [None, *(attempt.key for attempt in self.list_ranked_attempts())]
            )
            self.race = record_judgement(self.race, Judgement("because", key))
            coverage_counts["judging"] += 1
        was_decided = self.race.winner
        self.race = mark_race_finished(self.race, self.options)
        if self.race.winner and not was_decided:
            self.assert_best_candidate_won()

    def list_ranked_attempts(self):
        return get_attempts_needing_evidence(self.race, self.options)

    def run_cross_tests(self, pairs):
        for pair in pairs:
            if self.race.get_cross_test_result(pair) is None:
                passed = pair.code == pair.tests or self.random.random() < 0.5
                self.race = record_cross_test_results(self.race, [pair], passed)

    def assert_best_candidate_won(self):
        result = build_race_result(self.race, is_running=False)
        passed = [
            candidate
            for candidate in result.candidates
            if candidate.accepted and candidate.cleanup == "done"
        ]
        assert self.race.stop in (None, "budget")
        assert not (self.race.stop and self.options.selection == "best")
        if self.race.judgement:
            assert result.winner.key == self.race.judgement.key
        elif self.options.score:
            assert result.winner is max(passed, key=lambda candidate: self.scores[candidate.commit])
        elif proven := [candidate for candidate in passed if candidate.evidence == "proven"]:
            failures = {
                candidate.key: len(candidate.rival_tests.failed) if candidate.rival_tests else 0
                for candidate in proven
            }
            assert failures[result.winner.key] == min(failures.values())
            coverage_counts["ranking"] += len(set(failures.values())) > 1

    def record_baseline(self):
        check = BaselineCheck(self.baseline, "")
        self.race = record_baseline_check(self.race, self.options, check)

    @precondition(lambda self: needs_baseline_check(self.race) and not self.race.finished)
    @rule()
    def finish_baseline_check(self):
        self.record_baseline()

    @precondition(lambda self: self.race.unclosed_attempts)
    @rule(steps=st.integers(2, 12))
    def advance_attempts(self, steps):
        for _ in range(steps):
            if self.race.unclosed_attempts:
                self.advance_attempt(self.random.choice(self.race.unclosed_attempts))

    def advance_attempt(self, attempt):
        if attempt.phase == "closing":
            self.close_attempt(attempt.name)
        elif reason := get_cancellation_reason(self.race, attempt):
            assert self.race.stop != "budget" or attempt.phase == "agent" or self.race.winner
            self.race = record_attempt_outcome(
                self.race, attempt.name, Outcome("cancelled", reason)
            )
        elif attempt.phase == "agent":
            self.run_agent(attempt.name)
        else:
            self.validate_attempt(attempt)

    def run_agent(self, name):
        output = self.random.randint(0, 6)
        self.output_token_count += output
        tokens = Tokens(output=output) if output else UNKNOWN_TOKENS
        self.race = record_turn_usage(self.race, name, AgentUsage(tokens))
        self.race = record_agent_exit(self.race, name, "done", None, True)

    def validate_attempt(self, attempt):
        name = attempt.name
        commit = f"{name}.{attempt.repairs}"
        self.race = record_committed_work(
            self.race, name, CommittedWork(commit, (), Changes(1, 1, 0, ["t"]))
        )
        self.race = record_test_changes(self.race, name, [], True)
        outcome_name = self.random.choice([*["accepted"] * 6, "rejected", *OUTCOMES])
        if self.options.score and (outcome_name == "accepted" or self.random.random() < 0.5):
            self.scores[commit] = self.random.randint(0, 2)
            self.race = record_score(self.race, name, self.scores[commit])
            self.race = record_review(self.race, name, Review(True, commit))
        if outcome_name == "accepted" and self.baseline == "fails" and self.random.random() < 0.3:
            self.race = record_required_build_files(self.race, name, ["Makefile"])
        if can_repair_attempt(self.race, self.options, name, OUTCOMES[outcome_name]):
            self.race = begin_repair_turn(self.race, name, OUTCOMES[outcome_name], self.now)
            coverage_counts["repairs"] += 1
            return
        self.race = record_attempt_outcome(self.race, name, OUTCOMES[outcome_name])
        if outcome_name not in ("quota", "lost"):
            self.concluded_keys.add(attempt.key)

    def close_attempt(self, name):
        sandbox = self.race.owner.get_sandbox_name(name)
        is_stuck = self.random.random() < 0.1
        if not is_stuck:
            self.race = unregister_sandbox(self.race, sandbox)
        self.race = record_sandbox_release(
            self.race, self.options, name, sandbox if is_stuck else None
        )
        self.race = close_attempt(self.race, name, self.now, False, None)
        self.admit_or_finish()

    @precondition(lambda self: not self.race.finished)
    @rule()
    def abort_race(self):
        if self.random.random() > 0.9:
            self.race = mark_race_aborted(self.race)

    @rule()
    def crash_and_resume(self):
        if is_race_final(self.race) or (not self.race.finished and self.random.random() < 0.7):
            return
        coverage_counts["lost attempts"] += any(
            attempt.is_retryable for attempt in self.race.latest_attempts.values()
        )
        coverage_counts["crashes"] += not self.race.finished
        data = encode_race(self.race)
        stored = decode_race(data)
        assert stored == self.race
        assert not re.search(rb'"(held|crossTests)": {}', data)
        for race in (stored, self.race):
            mappings = (race.agents, race.deferred, race.cross_tests, *race.cross_tests.values())
            assert {type(mapping) for mapping in mappings} == {frozendict}
        self.race = clear_race_owner(stored)
        self.acquire_race()
        self.race = mark_race_interrupted(self.race)
        for attempt in self.race.attempts:
            if not attempt.is_finalized:
                self.race = close_orphaned_attempt(self.race, attempt.name, self.now, True, None)
        self.race = reopen_race(self.race, self.options)
        self.admit_or_finish()

    @invariant()
    def check_budget_limits(self):
        race = self.race
        limits = race.budget
        assert len(race.attempts) <= (limits.attempts or len(race.attempts))
        assert len(race.unclosed_attempts) <= self.options.concurrency
        assert all(attempt.repairs <= self.options.repairs for attempt in race.attempts)
        assert race.tokens.output == self.output_token_count
        if limits.output and self.output_token_count >= limits.output:
            running = [attempt for attempt in race.unclosed_attempts if attempt.phase == "agent"]
            assert all(get_cancellation_reason(race, attempt) for attempt in running)

    @invariant()
    def check_winner_is_stable_and_accepted(self):
        race = self.race
        self.winners |= {race.winner} - {None}
        assert self.winners == {race.winner} - {None}
        if race.winner:
            assert race.latest_attempts[race.winner].verdict == "accepted"
            assert race.latest_attempts[race.winner].cleanup == "done"
            assert all(get_cancellation_reason(race, attempt) for attempt in race.unclosed_attempts)

    @invariant()
    def check_only_a_decisive_pass_cancels_rivals(self):
        race = self.race
        if not any(attempt.turn.reason_code == "rival-won" for attempt in race.attempts):
            return
        assert self.options.selection == "first" or self.baseline == "fails"
        assert self.options.selection != "best"
        assert not race.latest_attempts[race.winner].turn.required_build_files

    @invariant()
    def check_score_and_review_match_commit(self):
        result = build_race_result(self.race, is_running=True)
        for candidate in (*result.candidates, *result.previous_attempts):
            assert candidate.score in (None, self.scores.get(candidate.commit))
            assert candidate.review in (None, Review(True, candidate.commit))

    @invariant()
    def check_branch_names_do_not_conflict(self):
        branches = [attempt.branch for attempt in self.race.attempts]
        assert len(set(branches)) == len(branches)
        assert not any(branch.startswith(f"{other}/") for branch in branches for other in branches)

    @invariant()
    def check_result_matches_state(self):
        race = self.race
        if not race.finished:
            return
        result = build_race_result(race, is_running=False)
        statuses = [candidate.status for candidate in result.candidates]
        assert [candidate.key for candidate in result.candidates] == list(KEYS)
        assert not {"waiting", "running", "validating"} & set(statuses)
        assert all(
            candidate.reason_code for candidate in result.candidates if candidate.status != "winner"
        )
        started = len(statuses) - statuses.count("skipped")
        assert result.usage.attempts == len(result.previous_attempts) + started
        has_passed = any(
            candidate.accepted and candidate.cleanup == "done" for candidate in result.candidates
        )
        is_unjudged = race.judgement and not race.judgement.key
        if has_passed and not race.stop and not is_unjudged:
            assert result.status == "winner"
        if result.status == "budget-exhausted":
            assert race.waiting or self.output_token_count >= race.budget.output
        if result.status == "no-winner":
            assert not {"skipped", "quota", "cancelled"} & set(statuses)


def run_state_machine(example_count):
    coverage_counts.clear()
    RaceStateMachine.TestCase.settings = settings(
        max_examples=example_count, stateful_step_count=25
    )
    RaceStateMachine.TestCase().runTest()


def test_invariants_hold_in_a_sample_of_interleavings():
    run_state_machine(100)


@pytest.mark.full
def test_invariants_hold_through_repairs_judging_lost_attempts_and_resume():
    run_state_machine(900)
    assert set(+coverage_counts) == {"repairs", "judging", "ranking", "lost attempts", "crashes"}
