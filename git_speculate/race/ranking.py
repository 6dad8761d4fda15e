"""The evidence for each finalist, the cross-tests to run, and the ranking.

A cross-test is the validation on one commit's code with another commit's tests. With the baseline
as the code, it shows whether a candidate's tests prove anything. With the baseline as the tests,
it shows whether a candidate depends on its edits to the existing tests.
"""

from collections.abc import Callable
from typing import NamedTuple

from git_speculate.config.options import Options
from git_speculate.race.result import Evidence, RivalTests
from git_speculate.race.state import Attempt, CrossTestPair, Race

MAX_RIVAL_TEST_RUN_COUNT = 256


def get_baseline_status(race: Race) -> str | None:
    """Return `passes` or `fails`, or None if `race` has no usable baseline check."""
    check = race.baseline_check
    if race.uses_evidence and check and check.status != "cannot-run":
        return check.status
    return None


def get_evidence(race: Race, attempt: Attempt) -> Evidence | None:
    status = get_baseline_status(race)
    # A command that the user gave later never ran on the baseline.
    if attempt.verdict != "accepted" or not status or attempt.turn.validated_with:
        return None
    if attempt.turn.required_build_files:
        return "unproven"
    if status == "fails":
        return "proven"
    passed = race.get_cross_test_result(CrossTestPair(race.baseline, str(attempt.commit)))
    if passed is None:
        return None
    return "unproven" if passed else "proven"


def get_rival_test_results(race: Race, attempt: Attempt) -> RivalTests | None:
    """Return the proven rivals whose tests passed and failed on the code of `attempt`."""
    if attempt.verdict != "accepted" or not race.cross_tests:
        return None
    results = RivalTests([], [])
    for rival in race.latest_attempts.values():
        if rival.key == attempt.key or rival.verdict != "accepted":
            continue
        passed = race.get_cross_test_result(CrossTestPair(str(attempt.commit), str(rival.commit)))
        if passed is not None:
            (results.passed if passed else results.failed).append(rival.key)
    return results if results.passed or results.failed else None


def fails_baseline_tests(race: Race, attempt: Attempt) -> bool:
    return race.get_cross_test_result(CrossTestPair(str(attempt.commit), race.baseline)) is False


def plan_proof_tests(race: Race, finalists: list[Attempt]) -> list[CrossTestPair]:
    """Return the first round of cross-tests: each finalist's tests on the baseline's code."""
    if get_baseline_status(race) != "passes":
        return []
    return [CrossTestPair(race.baseline, str(attempt.commit)) for attempt in finalists]


def plan_comparison_tests(
    race: Race, options: Options, finalists: list[Attempt]
) -> list[CrossTestPair]:
    """Return the second round of cross-tests, which ranks `finalists` against each other."""
    if options.score or not get_baseline_status(race):
        return []
    proven = [attempt for attempt in finalists if get_evidence(race, attempt) == "proven"]
    pairs = []
    if get_baseline_status(race) == "passes":  # otherwise they already ran the baseline's tests
        for attempt in finalists:
            changes = attempt.turn.changes
            if changes and changes.tests:
                pairs.append(CrossTestPair(str(attempt.commit), race.baseline))
    if len(finalists) < 2 or not proven:
        return pairs
    suites = _select_test_commits(proven)
    tested = finalists
    if len(tested) * len(suites) > MAX_RIVAL_TEST_RUN_COUNT:
        tested = proven  # no other can win
        suites = suites[: MAX_RIVAL_TEST_RUN_COUNT // len(tested)]
    return pairs + [
        CrossTestPair(str(attempt.commit), tests) for attempt in tested for tests in suites
    ]


def _select_test_commits(proven_attempts: list[Attempt]) -> list[str]:
    """Return the commits that add or change tests, by descending agreement."""
    agreements = {}
    for attempt in proven_attempts:
        metrics = attempt.turn.diff_metrics
        if attempt.turn.has_tests and metrics:
            agreements[str(attempt.commit)] = metrics.agreement
    return sorted(agreements, key=lambda commit: -agreements[commit])


class _RankingRule(NamedTuple):
    """One ranking criterion. Later rules only break the ties of earlier ones."""

    sort_key: Callable[[Race, Attempt], float]  # the lowest is the best
    reason: str  # why the winner beat its nearest rival, where this rule decided


def _get_negated_score(_: Race, attempt: Attempt) -> float:
    return -(attempt.turn.score or 0)


def _is_unproven(race: Race, attempt: Attempt) -> bool:
    return get_evidence(race, attempt) != "proven"


def _is_unproven_and_fails_baseline_tests(race: Race, attempt: Attempt) -> bool:
    return _is_unproven(race, attempt) and fails_baseline_tests(race, attempt)


def _count_rival_test_failures(race: Race, attempt: Attempt) -> int:
    results = get_rival_test_results(race, attempt)
    return len(results.failed) if results else 0


def _get_negated_agreement(_: Race, attempt: Attempt) -> float:
    metrics = attempt.turn.diff_metrics
    return -metrics.agreement if metrics else 0


def _has_no_code_changes(_: Race, attempt: Attempt) -> bool:
    metrics = attempt.turn.diff_metrics
    return not (metrics and metrics.changes_code)


def _count_non_test_lines(_: Race, attempt: Attempt) -> int:
    metrics = attempt.turn.diff_metrics
    return metrics.lines if metrics else 0


def _count_changed_lines(_: Race, attempt: Attempt) -> int:
    changes = attempt.turn.changes
    return changes.added + changes.deleted if changes else 0


_SCORE_RULES = [_RankingRule(_get_negated_score, "it has the highest score")]
_SIZE_RULES = [_RankingRule(_count_changed_lines, "it has the smallest diff")]
_EVIDENCE_RULES = [
    _RankingRule(_is_unproven, "it alone is proven"),
    _RankingRule(
        _is_unproven_and_fails_baseline_tests, "it alone passes without changing the existing tests"
    ),
    _RankingRule(_count_rival_test_failures, "it fails the fewest of its proven rivals' tests"),
    _RankingRule(_get_negated_agreement, "its change agrees most with the others"),
    _RankingRule(fails_baseline_tests, "it passes the existing tests as they were, unlike {rival}"),
    _RankingRule(
        _has_no_code_changes, "it changes code, where {rival} changes only prose, comments or tests"
    ),
    _RankingRule(
        _count_non_test_lines, "its diff is smaller than that of {rival}, not counting tests"
    ),
]


def select_best_finalist(race: Race, finalists: list[Attempt]) -> tuple[Attempt, str]:
    """Return the best of `finalists`, which are in declaration order, and the reason."""
    if len(finalists) == 1:
        return finalists[0], "it alone passed"
    if any(attempt.turn.score is not None for attempt in finalists):
        rules = _SCORE_RULES
    elif race.uses_evidence:
        rules = _EVIDENCE_RULES
    else:
        rules = _SIZE_RULES
    ranks = {entry.name: [rule.sort_key(race, entry) for rule in rules] for entry in finalists}
    first, second, *_ = sorted(finalists, key=lambda attempt: ranks[attempt.name])
    for rule, own, rivals in zip(rules, ranks[first.name], ranks[second.name], strict=True):
        if own != rivals:
            return first, rule.reason.format(rival=second.key)
    return first, f"it ties with {second.key}, and was declared first"
