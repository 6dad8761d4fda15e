"""The data that both report formats show, read from one revision of a race's state."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from git_speculate.config.options import Options
from git_speculate.operations.inspect import load_race_result
from git_speculate.race.messages import (
    describe_evidence,
    format_tokens,
    format_verdict,
    get_candidate_messages,
    get_race_messages,
)
from git_speculate.race.result import Candidate, SpeculationResult
from git_speculate.race.serialization import decode_race
from git_speculate.race.state import Attempt, CrossTestPair, Race, ValidationRecord
from git_speculate.repo.objects import read_blobs
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import (
    LOCAL_ATTEMPT_REF_PREFIX,
    RACE_STATE_FILE,
    StoredRace,
    find_attempt,
    format_attempt_ref,
    load_race_options,
)
from git_speculate.util.text import format_cost, format_count, format_duration

BASELINE_LABEL = "(baseline)"  # not a valid candidate key

_HEADLINES = {
    "aborted": "The race was aborted",
    "budget-exhausted": "The budget ran out",
    "quota": "A usage limit stopped the race",
    "no-winner": "No candidate won",
    "running": "The race is running",
    "interrupted": "The race has not finished",
}
_COLUMN_ORDER = ("Rivals' tests", "Files", "Lines", "Repairs", "Time", "Tokens", "Cost", "Score")
_VERDICT_ORDER = ("winner", "runner-up", "validating", "running", "rejected", "failed")
_WITHHELD_REASONS = {
    "credential": "its commits hold a credential",
    "lent-file": "it committed a file that was only lent to it",
    "filtered-path": "it holds in plain text what a git filter should have converted",
}


class LabeledValidation(NamedTuple):
    label: str  # describes the validated commit
    record: ValidationRecord


class CrossTestMatrix(NamedTuple):
    """The cross-test results. A cell is "pass", "fail", "own", or "" if its pair has not run."""

    suites: list[str]
    rows: dict[str, list[str]]  # by the name of the code under test


@dataclass(frozen=True)
class ReportEntry:
    """One row of a report: an attempt, or a candidate that never started."""

    name: str  # KEY, or KEY/N for an attempt that was replayed
    candidate: Candidate
    attempt: Attempt | None
    messages: list[str]
    withheld_reason: str | None  # why the report omits its files

    @property
    def verdict(self) -> str:
        return format_verdict(self.candidate)

    @property
    def reply(self) -> str:
        return self.candidate.result.text.strip() if self.candidate.result else ""

    @property
    def runs(self) -> list[LabeledValidation]:
        turns = self.attempt.turns if self.attempt else ()
        runs = []
        for index, turn in enumerate(turns):
            if turn.by_user:
                label = "run by you"
            elif index:
                label = f"after repair {index}"
            else:
                label = "its own commit" if len(turns) == 1 else "its first commit"
            for record in turn.validations:
                has_baseline_tests = record.commit != turn.commit and not turn.by_user
                suffix = ", with the baseline's tests" if has_baseline_tests else ""
                runs.append(LabeledValidation(label + suffix, record))
        return runs

    @property
    def cells(self) -> dict[str, str]:
        """The formatted metrics that the entry has, by column title."""
        candidate = self.candidate
        cells = {}
        if tests := candidate.rival_tests:
            cells["Rivals' tests"] = f"{len(tests.passed)} of {len(tests.passed + tests.failed)}"
        if changes := candidate.changes:
            cells["Files"] = f"{changes.files:,}"
            cells["Lines"] = f"+{changes.added:,} -{changes.deleted:,}"
        if candidate.repairs:
            cells["Repairs"] = str(candidate.repairs)
        if candidate.seconds is not None:
            cells["Time"] = format_duration(candidate.seconds)
        if candidate.result and candidate.result.usage.total:
            cells["Tokens"] = format_tokens(candidate.result.usage)
        if candidate.cost is not None:
            cells["Cost"] = format_cost(candidate.cost) + ("*" if candidate.subscription else "")
        if candidate.score is not None:
            cells["Score"] = f"{candidate.score:g}"
        return cells


@dataclass(frozen=True)
class RaceOverview:
    """A race with its options and its result. `entries` are sorted best first."""

    race: Race
    options: Options
    result: SpeculationResult
    entries: list[ReportEntry]

    @property
    def winner(self) -> ReportEntry | None:
        return self.entries[0] if self.result.winner else None

    @property
    def headline(self) -> str:
        """The heading, which follows the winner's key if there is a winner."""
        if self.result.winner:
            return "was picked" if self.result.picked else "won"
        return _HEADLINES[self.result.status]

    @property
    def reasons(self) -> list[str]:
        """Sentences that explain the race's outcome."""
        result = self.result
        if not result.winner:
            counts = Counter(map(format_verdict, result.candidates))
            verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
            return [f"{format_count(counts.total(), 'candidate')}: {verdicts}."]
        reasons = [result.win_reason or "it passed the validation"]
        if result.winner.evidence:
            reasons.append(describe_evidence(result, result.winner))
        elif not result.winner.accepted:
            reasons.append("the race did not accept this commit; read the diff before you merge")
        return [f"{reason[:1].upper()}{reason[1:].removesuffix('.')}." for reason in reasons]

    @property
    def messages(self) -> dict[str, str]:
        return get_race_messages(self.result)

    @property
    def totals(self) -> dict[str, str]:
        result, usage = self.result, self.result.usage
        pass_count = sum(candidate.accepted for candidate in result.candidates)
        totals = {"Passed": f"{pass_count} of {len(result.candidates)}"}
        if self.race.finished and self.race.attempts:
            ended_at = max(attempt.ended_at for attempt in self.race.attempts)
            totals["Candidates took"] = format_duration(ended_at - self.race.started_at)
        if usage.tokens.total:
            totals["Tokens"] = format_tokens(usage.tokens)
        if result.review_tokens and result.review_tokens.total:
            totals["Review tokens"] = format_tokens(result.review_tokens)
        if usage.cost is not None:
            totals["Cost"] = format_cost(usage.cost)
        return totals

    @property
    def columns(self) -> list[str]:
        """The titles of the metrics that any entry has."""
        return sorted({*entry.cells for entry in self.entries}, key=_COLUMN_ORDER.index)

    @property
    def has_subscription(self) -> bool:
        """Whether any entry's cost is a list price that a subscription covers."""
        candidates = (entry.candidate for entry in self.entries)
        return any(
            candidate.subscription and candidate.cost is not None for candidate in candidates
        )

    @property
    def matrix(self) -> CrossTestMatrix | None:
        race = self.race
        commits, suites = {}, {}
        tested_suites = {*results for results in race.cross_tests.values()}
        for entry in self.entries:
            if (attempt := entry.attempt) and attempt.commit and entry.candidate.accepted:
                commits[entry.name] = attempt.commit
                if attempt.turn.has_tests and attempt.commit in tested_suites:
                    suites[entry.name] = attempt.commit
        commits[BASELINE_LABEL] = race.baseline
        if race.baseline in tested_suites:
            suites[BASELINE_LABEL] = race.baseline

        def get_cell(code: str, tests: str) -> str:
            has_passed = race.get_cross_test_result(CrossTestPair(code, tests))
            return "own" if code == tests else {True: "pass", False: "fail", None: ""}[has_passed]

        rows = {}
        for name, code in commits.items():
            cells = [get_cell(code, tests) for tests in suites.values()]
            if "pass" in cells or "fail" in cells:
                rows[name] = cells
        return CrossTestMatrix(list(suites), rows) if suites else None


def load_race_overview(repo: Repository, race_name: str | None) -> RaceOverview:
    result = load_race_result(repo, race_name)
    # A running race may have changed since, so read its state at the result's revision.
    revision = str(result.revision)
    race = decode_race(*read_blobs(repo, [f"{revision}:{RACE_STATE_FILE}"]))
    options = load_race_options(repo, StoredRace(race, revision))
    local_refs = repo.list_refs(LOCAL_ATTEMPT_REF_PREFIX + race.id)

    def create_entry(name: str, candidate: Candidate) -> ReportEntry:
        attempt = reason = None
        if candidate.attempt:
            attempt = find_attempt(race, name)
            if format_attempt_ref(race.id, attempt, "commit", is_local=True) in local_refs:
                reason = "its commits may hold a secret"
            reason = _WITHHELD_REASONS.get(str(attempt.turn.reason_code), reason)
        messages = get_candidate_messages(candidate, result)
        return ReportEntry(name, candidate, attempt, messages, reason)

    candidates = sorted(result.candidates, key=_get_sort_key)
    entries = [create_entry(candidate.key, candidate) for candidate in candidates]
    entries += [create_entry(f"{old.key}/{old.attempt}", old) for old in result.previous_attempts]
    return RaceOverview(race, options, result, entries)


def _get_sort_key(candidate: Candidate) -> tuple[int, float, bool, int]:
    verdict = format_verdict(candidate)
    verdict_index = (*_VERDICT_ORDER, verdict).index(verdict)
    failure_count = len(candidate.rival_tests.failed) if candidate.rival_tests else 0
    return verdict_index, -(candidate.score or 0), candidate.evidence != "proven", failure_count
