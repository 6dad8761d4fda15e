"""Separates a commit's tests from its code, so that they can run on another commit's code."""

import re
from functools import cached_property

from git_speculate.config.options import Options
from git_speculate.race.test_files import (
    PathClassifier,
    find_invoked_package_scripts,
    is_source_file,
    replace_test_sections,
)
from git_speculate.repo.changes import (
    ABSENT_MODE,
    PathChange,
    diff_trees,
    filter_mixed_files,
    find_changed_test_sections,
    list_changed_test_files,
)
from git_speculate.repo.objects import read_blobs
from git_speculate.repo.repository import Repository

TreeEdits = dict[str, PathChange]  # edits to a commit; only the new side of each change is used


class SuiteEditor:
    """Computes edits to the tests of one race's commits, relative to `baseline`."""

    def __init__(self, repo: Repository, baseline: str, options: Options) -> None:
        self._repo = repo
        self._baseline = baseline
        self._options = options

    @cached_property
    def path_kinds(self) -> PathClassifier:
        commands = [self._options.validate]
        if re.search(r"\b(p?npm|yarn|bun)\b", commands[0]):
            (manifest,) = read_blobs(self._repo, [f"{self._baseline}:package.json"])
            commands += find_invoked_package_scripts(manifest, commands[0])
        return PathClassifier(self._options.parsed.tests, commands)

    def list_changed_tests(self, commit: str) -> list[str]:
        """Return the existing tests and the test settings that `commit` changes."""
        return list_changed_test_files(
            self._repo, self._diff_against_baseline(commit), self.path_kinds
        )

    def copy_test_changes(self, tests_commit: str, code_commit: str) -> TreeEdits:
        """Return edits that apply the test changes of `tests_commit` to `code_commit`."""
        edits = {}
        test_changes = self._diff_against_baseline(tests_commit)
        code_changes = self._diff_against_baseline(code_commit)
        for path, change in test_changes.items():
            current = code_changes.get(path, change.get_inverse())
            if self._is_test_or_settings(path) and current.new_oid != change.new_oid:
                edits[path] = change
        for path in find_changed_test_sections(self._repo, self._filter_mixed_files(test_changes)):
            current = code_changes.get(path, test_changes[path].get_inverse())
            if current.new_mode != ABSENT_MODE:
                edits |= self._replace_test_sections(path, current, test_changes[path].new_oid)
        if self._find_changed_test_settings(code_changes):
            # These settings could disable the copied tests, and the commit's own may need them.
            copied_paths = set(filter(self._is_test_or_settings, test_changes))
            copied_paths.update(self._find_changed_test_settings(test_changes), edits)
            reverts = self.revert_test_changes_except_build(code_commit)
            edits |= {path: edit for path, edit in reverts.items() if path not in copied_paths}
        return edits

    def revert_test_changes(self, commit: str) -> TreeEdits:
        """Return edits that revert the changes of `commit` to tests, settings and build files."""
        changed = self._diff_against_baseline(commit)
        edits = {
            path: change.get_inverse()
            for path, change in changed.items()
            if self.path_kinds.classify_path(path) != "code"
        }
        return edits | self._revert_test_sections(changed, include_build=True)

    def revert_test_changes_except_build(self, commit: str) -> TreeEdits:
        """Like `revert_test_changes`, but keep build files and new files that a fix can need."""
        changed = self._diff_against_baseline(commit)
        edits = {}
        for path, change in changed.items():
            kind = self.path_kinds.classify_path(path)
            is_new_test = kind == "test" and change.old_mode == ABSENT_MODE
            if kind in ("test", "settings") and not (is_new_test and self._can_be_required(path)):
                edits[path] = change.get_inverse()
        return edits | self._revert_test_sections(changed, include_build=False)

    def _find_changed_test_settings(self, path_changes: TreeEdits) -> list[str]:
        """Return the paths in `path_changes` that change the test runner's settings."""
        manifests = find_changed_test_sections(self._repo, self._filter_mixed_files(path_changes))
        settings_files = [
            path for path in path_changes if self.path_kinds.classify_path(path) == "settings"
        ]
        return settings_files + [path for path in manifests if not path.endswith(".rs")]

    def _can_be_required(self, new_test_path: str) -> bool:
        """Return whether a fix can need `new_test_path` to pass the baseline's tests.

        True for a data file. True for a source file only if the validation names it or the
        baseline has no tests: otherwise it could only alter how the existing tests run.
        """
        if not is_source_file(new_test_path) or self.path_kinds.is_named_in_command(new_test_path):
            return True
        return not self._baseline_has_tests

    @cached_property
    def _baseline_has_tests(self) -> bool:
        paths = self._repo.git.read_records("ls-tree", "-r", "-z", "--name-only", self._baseline)
        sources = (path for path in paths if is_source_file(path) and "__init__" not in path)
        return any(self.path_kinds.classify_path(path) == "test" for path in sources)

    def _revert_test_sections(self, path_changes: TreeEdits, *, include_build: bool) -> TreeEdits:
        edits = {}
        mixed = self._filter_mixed_files(path_changes)
        for path in find_changed_test_sections(self._repo, mixed, include_build=include_build):
            change = mixed[path]
            if change.new_mode == ABSENT_MODE:
                edits[path] = change.get_inverse()
            elif change.old_mode != ABSENT_MODE or not path.endswith(".rs"):
                edits |= self._replace_test_sections(
                    path, change, change.old_oid, include_build=include_build
                )
        return edits

    def _replace_test_sections(
        self, path: str, current_change: PathChange, tests_oid: str, *, include_build: bool = False
    ) -> TreeEdits:
        """Return an edit that gives `path` the test sections of the blob `tests_oid`."""
        code, tests = read_blobs(self._repo, [current_change.new_oid, tests_oid])
        content = replace_test_sections(path, code, tests, include_build_keys=include_build)
        if content == code:
            return {}
        oid = self._repo.git.read_text("hash-object", "-w", "--stdin", stdin=content)
        return {path: current_change._replace(new_oid=oid)}

    def _is_test_or_settings(self, path: str) -> bool:
        return self.path_kinds.classify_path(path) in ("test", "settings")

    def _filter_mixed_files(self, path_changes: TreeEdits) -> TreeEdits:
        return filter_mixed_files(path_changes, self.path_kinds)

    def _diff_against_baseline(self, commit: str) -> TreeEdits:
        return diff_trees(self._repo, self._baseline, commit)
