"""Transitions that select the winner. docs/winners.md describes the rules."""

from collections.abc import Mapping
from copy import replace

from git_speculate.config.options import Options
from git_speculate.race.ranking import get_baseline_status, select_best_finalist
from git_speculate.race.result import BaselineCheck, Judgement
from git_speculate.race.state import Attempt, CrossTestPair, DiffMetrics, Race, replace_last_turn


def get_finalists(race: Race) -> list[Attempt]:
    """Return the attempts that can win, in declaration order."""
    accepted = (entry for entry in race.latest_attempts.values() if entry.verdict == "accepted")
    return [attempt for attempt in accepted if attempt.cleanup == "done"]


def select_first_winner(race: Race, options: Options) -> Race:
    """Select the first attempt that passed, if the selection mode stops at the first pass."""
    if race.winner or race.stop in ("abort", "error"):
        return race
    passed = [attempt for attempt in get_finalists(race) if not attempt.turn.required_build_files]
    if not passed or not _should_stop_at_first_pass(race, options):
        return race
    first = min(passed, key=lambda attempt: attempt.turn.passed_at)
    return replace(race, winner=first.key, win_reason="it was the first to pass")


def can_select_best_winner(race: Race, options: Options) -> bool:
    """Return whether `race`, whose attempts have all ended, should rank its finalists."""
    if race.winner or not get_finalists(race):
        return False
    if race.stop == "budget":  # an explicit `best` must not rank only some of the candidates
        return options.selection != "best"
    return not race.stop


def select_best_winner(race: Race, options: Options) -> Race:
    if not can_select_best_winner(race, options):
        return race
    if race.judgement:
        key = race.judgement.key
        return replace(race, winner=key, win_reason="the judge chose it") if key else race
    best, reason = select_best_finalist(race, get_finalists(race))
    return replace(race, winner=best.key, win_reason=reason)


def needs_baseline_check(race: Race) -> bool:
    return race.uses_evidence and race.baseline_check is None


def record_baseline_check(race: Race, options: Options, check: BaselineCheck) -> Race:
    """Record `check`, which may let a candidate that has already passed win."""
    return select_first_winner(replace(race, baseline_check=check), options)


def get_attempts_needing_evidence(race: Race, options: Options) -> list[Attempt]:
    """Return the attempts whose evidence is needed, once all have ended."""
    if not race.uses_evidence:
        return []
    if race.winner:
        return [race.latest_attempts[race.winner]]
    return get_finalists(race) if can_select_best_winner(race, options) else []


def record_diff_metrics(race: Race, metrics_by_attempt: Mapping[str, DiffMetrics]) -> Race:
    for name, metrics in metrics_by_attempt.items():
        race = replace_last_turn(race, name, diff_metrics=metrics)
    return race


def record_cross_test_results(race: Race, pairs: list[CrossTestPair], passed: bool) -> Race:
    """Record one result for all `pairs`, which produce the same tree."""
    results = race.cross_tests
    for code, tests in pairs:
        results |= {code: results.get(code, frozendict()) | {tests: passed}}
    return replace(race, cross_tests=results)


def needs_judge(race: Race, options: Options) -> bool:
    if not options.judge or race.judgement or not can_select_best_winner(race, options):
        return False
    return len(get_finalists(race)) > 1


def record_judgement(race: Race, judgement: Judgement) -> Race:
    return replace(race, judgement=judgement)


def _should_stop_at_first_pass(race: Race, options: Options) -> bool:
    if options.selection != "auto":
        return options.selection == "first"
    return not needs_baseline_check(race) and get_baseline_status(race) != "passes"
