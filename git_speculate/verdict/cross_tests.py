"""Runs each finalist's tests on the baseline's code and on its rivals' code."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import replace
from functools import partial

from git_speculate.execution.context import RaceContext
from git_speculate.execution.output import MAX_LOG_BYTES, TaskLog
from git_speculate.race.agreement import compute_diff_metrics
from git_speculate.race.ranking import get_baseline_status, plan_comparison_tests, plan_proof_tests
from git_speculate.race.state import Attempt, CrossTestPair
from git_speculate.race.transitions.winner import (
    get_finalists,
    record_cross_test_results,
    record_diff_metrics,
)
from git_speculate.repo.changes import diff_trees
from git_speculate.repo.objects import retry_on_missing_object
from git_speculate.util.logs import get_logger
from git_speculate.util.text import format_count
from git_speculate.verdict.diff_features import extract_commit_diff_features
from git_speculate.verdict.selection import SuiteEditor, TreeEdits
from git_speculate.verdict.validation import (
    commit_test_edits,
    get_validation_role,
    get_validation_timeout,
    open_validation_workspace,
    repeat_validation,
)
from git_speculate.workspaces.protocol import WorkspaceRole

# A tree, as its differences from the baseline's. This needs no index, however large the tree is.
type _TreeKey = frozenset[tuple[str, str, str]]

logger = get_logger(__name__)


class CrossTests:
    """The cross-tests of `finalists`. Each result is saved, so no tree is validated twice."""

    def __init__(self, context: RaceContext, suites: SuiteEditor, finalists: list[Attempt]) -> None:
        self._context = context
        self._journal = context.journal
        self._suites = suites
        self._names = [attempt.name for attempt in finalists]
        self._by_commit = {attempt.commit: attempt for attempt in reversed(finalists)}
        self._log_lock = threading.Lock()

    @property
    def _finalists(self) -> list[Attempt]:
        return [self._context.race.get_attempt(name) for name in self._names]

    def run(self) -> None:
        context = self._context
        if len(self._names) > 1 and not context.options.score:
            retry_on_missing_object(self._measure_diffs)
        self._run_round(plan_proof_tests(context.race, self._finalists), "the baseline's code")
        comparisons = plan_comparison_tests(context.race, context.options, self._finalists)
        self._run_round(comparisons, "the candidates' code")

    def _measure_diffs(self) -> None:
        context, kinds = self._context, self._suites.path_kinds
        extract = partial(extract_commit_diff_features, context.repo, kinds, context.baseline)
        commits = [str(attempt.commit) for attempt in self._finalists]
        with ThreadPoolExecutor(context.options.concurrency) as executor:
            features = dict(zip(self._names, executor.map(extract, commits), strict=True))
        metrics = compute_diff_metrics(features)
        logger.debug("ranking inputs: %s", metrics)
        self._journal.apply_transition("Compare the diffs", record_diff_metrics, metrics)

    def _run_round(self, pairs: list[CrossTestPair], description: str) -> None:
        context = self._context
        pairs = [pair for pair in pairs if context.race.get_cross_test_result(pair) is None]
        if not pairs:
            return
        results = self._collect_known_results()
        pending: dict[_TreeKey, list[CrossTestPair]] = {}
        for pair in dict.fromkeys(pairs):
            tree = self._build_tree_key(pair.code, self._get_edits(pair))
            if (passed := results.get(tree)) is None:
                pending.setdefault(tree, []).append(pair)
            else:
                self._journal.apply_transition(
                    "Cross-test", record_cross_test_results, [pair], passed
                )
        if pending:
            count = format_count(len(pending), "cross-test")
            context.events.emit_message(f"running {count} on {description}")
            with ThreadPoolExecutor(context.options.concurrency, "cross-test") as executor:
                list(executor.map(self._run_cross_test, pending.values()))

    def _collect_known_results(self) -> dict[_TreeKey, bool]:
        race = self._context.race
        known = {self._build_tree_key(race.baseline, {}): get_baseline_status(race) == "passes"}
        for attempt in get_finalists(race):
            known[self._build_tree_key(str(attempt.commit), {})] = True
        for code, results in race.cross_tests.items():
            for tests, passed in results.items():
                edits = self._get_edits(CrossTestPair(code, tests))
                known[self._build_tree_key(code, edits)] = passed
        return known

    def _get_edits(self, pair: CrossTestPair) -> TreeEdits:
        if pair.tests == self._context.baseline:
            return self._suites.revert_test_changes_except_build(pair.code)
        return self._suites.copy_test_changes(pair.tests, pair.code)

    def _build_tree_key(self, commit: str, edits: TreeEdits) -> _TreeKey:
        changes = diff_trees(self._context.repo, self._context.baseline, commit)
        entries = set()
        for path, change in (changes | edits).items():
            original = changes.get(path, change)
            if (change.new_mode, change.new_oid) != (original.old_mode, original.old_oid):
                entries.add((path, change.new_mode, change.new_oid))
        return frozenset(entries)

    def _run_cross_test(self, pairs: list[CrossTestPair]) -> None:
        """Validate the one tree that all of `pairs` produce."""
        context, pair = self._context, pairs[0]
        code, tests = self._by_commit.get(pair.code), self._by_commit.get(pair.tests)
        role = get_validation_role(code) if code else WorkspaceRole("validation", "baseline")
        title = f"the code of {role.key}, with the tests of {tests.key if tests else 'baseline'}"
        # One log per thread, so that concurrent runs do not interleave their lines.
        log = TaskLog(context.log.path.with_suffix(f".{threading.get_ident()}"))
        log.write_heading(title)
        opener = partial(open_validation_workspace, replace(context, log=log), role)
        timeout = get_validation_timeout(context.race)

        def validate_tree() -> bool:
            commit = commit_test_edits(context, pair.code, self._get_edits(pair), "Cross-test")
            run_count = context.options.validate_runs
            return repeat_validation(opener, commit, run_count, lambda: timeout)[-1].record.passed

        try:
            with context.pool.acquire_slot(context.token):
                passed = retry_on_missing_object(validate_tree)
        finally:
            self._merge_log(log)
        logger.debug("%s: %s", title, "passed" if passed else "failed")
        self._journal.record_transition(f"Run {title}", record_cross_test_results, pairs, passed)

    def _merge_log(self, log: TaskLog) -> None:
        with self._log_lock, self._context.log.path.open("ab") as target:
            if target.tell() < MAX_LOG_BYTES:
                with log.path.open("rb") as source:
                    shutil.copyfileobj(source, target)
        log.path.unlink()
