"""The checks that reject a commit, each with a reason that names the fix."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from git_speculate.execution.context import TaskContext
from git_speculate.race.result import ReasonCode
from git_speculate.race.state import Outcome, Race, ValidationRecord, create_rejected_outcome
from git_speculate.race.test_files import is_dependency_manifest
from git_speculate.repo.changes import (
    GITLINK_MODE,
    diff_trees,
    find_paths_with_clean_filter,
    has_added_secret,
)
from git_speculate.repo.objects import retry_on_missing_object
from git_speculate.repo.secret_detection import has_lent_credential
from git_speculate.util.text import format_list
from git_speculate.verdict.selection import SuiteEditor, TreeEdits
from git_speculate.verdict.startup_failures import is_environment_failure
from git_speculate.verdict.validation import (
    ValidationResult,
    WorkspaceOpener,
    commit_test_edits,
    repeat_validation,
)

_INSTALL_COMMAND = re.compile(r"\b(install|ci|sync|uv run|tox|nox|cargo|go|mvnw?|gradlew?)\b")


class CheckResult(NamedTuple):
    """The validations that a check ran on a commit, and its conclusion."""

    runs: list[ValidationRecord]
    rejection: Outcome | None = None
    required_build_files: Sequence[str] = ()  # it passes only with its own versions of these


def get_commit_rejection(context: TaskContext, race: Race, commit: str) -> Outcome | None:
    """Return why `commit` is rejected whatever its validation's result, or None."""
    repo, base = context.repo, race.baseline
    if not repo.is_ancestor(base, commit):
        cause = "it rewrote or left the branch's history"
        message = f"its HEAD does not descend from the baseline; {cause}"
        return create_rejected_outcome("off-baseline", message)
    # Include the parent's unchecked commits: they must pass too, and `commit` may revert them.
    if race.parent and commit != base:
        base = race.parent.unchecked_since
    changes = diff_trees(repo, base, commit)
    lent_paths = context.workspaces.included_paths
    if not changes:
        return create_rejected_outcome("no-change", "it made no change")
    if paths := context.options.parsed.protect.filter_paths(list(changes)):
        message = f"it changed the protected {format_list(paths)}"
        return create_rejected_outcome("protected-path", message)
    if paths := [path for path in lent_paths if path in changes]:
        message = f"it committed {format_list(paths)}, which .worktreeinclude only lends"
        return create_rejected_outcome("lent-file", message)
    if has_added_secret(repo, base, commit, context.secrets.unambiguous_credentials):
        message = "its commits hold a credential that it was given; do not push its branch"
        return create_rejected_outcome("credential", message)
    if has_lent_credential(repo, lent_paths, base, commit):
        message = "its commits hold a secret from a file that .worktreeinclude lends"
        return create_rejected_outcome("credential", f"{message}; do not push its branch")
    if paths := find_paths_with_clean_filter(repo, base, commit):
        return create_rejected_outcome(
            "filtered-path",
            f"it wrote {format_list(paths)}, which a git filter such as git-crypt must convert; "
            "no filter runs on a candidate's files, so its commit contains them as plain text",
        )
    if paths := [
        path
        for path, change in changes.items()
        if change.old_mode == change.new_mode == GITLINK_MODE
    ]:
        message = f"it moved the submodule {format_list(paths)}, which cannot be validated"
        return create_rejected_outcome("submodule", message)
    return None


def get_validation_rejection(
    context: TaskContext,
    result: ValidationResult,
    run_number: int,
    omitted_paths: Sequence[str] = (),
) -> Outcome | None:
    """Return the rejection for a failed `result`. The commit lacks the agent's `omitted_paths`."""
    if not (message := result.error_message):
        return None
    options = context.options
    code: ReasonCode = "validation-failed"
    if result.is_setup_failure:
        code = "setup-failed"
    elif run_number > 1:
        message += f", on run {run_number} of {options.validate_runs}"
    elif hint := _get_dependency_hint(context, result.record.commit):
        code = "needs-setup"
        message += f"; {hint}"
    elif is_environment_failure(result.status, result.long_tail):
        code = "cannot-run"
    elif omitted_paths and options.uses_fresh_validation:
        message += f"; it ran on the commit alone, which lacks {format_list(omitted_paths, 3)}"
    feedback = f"`{options.validate}`: {message}:\n{result.long_tail}"
    text = f"{message}\n{result.record.output}".rstrip()
    return create_rejected_outcome(code, text, feedback=feedback)


def check_baseline_tests(
    context: TaskContext,
    race: Race,
    suites: SuiteEditor,
    open_workspace: WorkspaceOpener,
    key: str,
    commit: str,
    is_baseline_failing: Callable[[], bool],
) -> CheckResult:
    """If the baseline's failing tests are the task, validate `commit` with those tests restored.

    `commit` has passed with its own tests. `is_baseline_failing` can block, so it is called last.
    """
    # A parent may have deleted the failing tests, which this baseline then lacks too.
    inherits_task = race.parent and race.parent.has_failing_tests
    if race.parent and inherits_task:
        suites = SuiteEditor(context.repo, race.parent.unchecked_since, context.options)
    all_edits = suites.revert_test_changes(commit)
    if context.options.edit_tests or not all_edits or not (inherits_task or is_baseline_failing()):
        return CheckResult([])
    records: list[ValidationRecord] = []

    def validate_edits(edits: TreeEdits) -> ValidationResult:
        context.log.write_heading(f"with the baseline's {format_list(edits, 20)}")
        restored = commit_test_edits(context, commit, edits, "Restore the baseline's tests")
        results = repeat_validation(open_workspace, restored, context.options.validate_runs)
        records.extend(result.record for result in results)
        return results[-1]

    result = retry_on_missing_object(lambda: validate_edits(all_edits))
    if not result.error_message:
        return CheckResult(records)
    test_edits = suites.revert_test_changes_except_build(commit)
    if test_edits and test_edits != all_edits:
        result = retry_on_missing_object(lambda: validate_edits(test_edits))
    if not (test_edits and result.error_message):
        build_files = [path for path, edit in all_edits.items() if test_edits.get(path) != edit]
        return CheckResult(records, required_build_files=build_files)
    pick = f"git speculate pick {key} --race {context.race_id}"
    text = (
        f"it passes only through its changes to {format_list(test_edits)}; "
        f"if those are right, run `{pick}`, or race with --edit-tests\n{result.explanation}"
    )
    paths = format_list(test_edits, 50)
    feedback = f"It must pass without your changes to {paths}. There, {result.explanation}"
    return CheckResult(records, create_rejected_outcome("tests-changed", text, feedback=feedback))


def _get_dependency_hint(context: TaskContext, commit: str) -> str | None:
    """Return the fix if `commit` may declare a dependency that no command installs."""
    options = context.options
    if not options.uses_fresh_validation or _INSTALL_COMMAND.search(options.validate):
        return None
    changed_paths = list(diff_trees(context.repo, context.baseline, commit))
    if not (manifests := [path for path in changed_paths if is_dependency_manifest(path)]):
        return None
    condition = f"if its {format_list(manifests, 2)} adds a dependency"
    if not options.setup:
        return f"{condition}, add a `setup` that installs it"
    inputs = options.parsed.setup_inputs
    if inputs is None or inputs.filter_paths(changed_paths):
        return None
    return f"{condition}, list that file in `setup_inputs`"
