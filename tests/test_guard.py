"""The merge guard, on the system's git and on the newest."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from git_speculate.repo.repository import Repository
from support import COMMIT, RIGHT, WRONG, mark_full, require_tool, run_command

pytestmark = pytest.mark.usefixtures("either_git")

BRANCH_PREFIX = "outpost/speculation/r"
WINNER = f"{BRANCH_PREFIX}/winner"
RUNNER_UP = f"{BRANCH_PREFIX}/runner-up"
LOSER = f"{BRANCH_PREFIX}/loser"
MERGE_FORMS = [
    ["merge"],
    ["merge", "--ff-only"],
    ["merge", "--no-ff"],
    ["merge", "--squash"],
    ["merge", "--no-commit"],
    ["merge", "--no-verify"],
    ["merge", "--autostash"],
    ["merge", "side"],
    ["pull", "--no-rebase", "."],
]

on_system_git_first = pytest.mark.parametrize(
    "either_git", ["system git", *mark_full("newest git")], indirect=True
)
with_merge_forms = pytest.mark.parametrize(
    "merge_forms",
    [MERGE_FORMS[:1], *mark_full(MERGE_FORMS[1:])],
    ids=["plain merge", "other forms"],
)


@pytest.fixture
def guarded_project(project):
    """A project with the guard, a finished race, and a non-candidate branch `side`."""
    project.git("switch", "-c", "side")
    project.commit({"side": "side\n"})
    project.git("switch", "main")
    candidates = {
        "winner": RIGHT,
        "runner-up": f"{RIGHT}; seq 3 >more",
        "loser": f"{WRONG}; {COMMIT}",
    }
    project.run_race("--id=r", "--select=best", **candidates)
    project.run_cli("hook", "install")
    return project


def snapshot_files(project):
    """Return each file's content, except objects and FETCH_HEAD, which a pull writes first."""
    paths = (
        path for path in project.path.rglob("*") if path.is_file() and "objects" not in path.parts
    )
    return {path: path.read_bytes() for path in paths if path.name != "FETCH_HEAD"}


def expect_rejection(project, *command, **options):
    """Assert that the guard rejects `git *command` and no file changes. Return its message."""
    files_before = snapshot_files(project)
    process = run_command("git", *command, cwd=project.path, status=None, **options)
    lines = [
        line
        for line in process.stderr.splitlines()
        if line.startswith("git-speculate: merge refused")
    ]
    assert process.returncode, (command, process.stderr)
    assert len(lines) == 1, (command, process.stderr)
    assert "GIT_SPECULATE_ALLOW=1" in lines[0]
    assert snapshot_files(project) == files_before
    return lines[0]


def add_candidate_commit(project, key):
    project.at(Path(project.run_json("open", key).path)).commit({"late": "late\n"})


@on_system_git_first
@with_merge_forms
def test_guard_rejects_every_merge_form(guarded_project, merge_forms):
    validated_commit = guarded_project.git("rev-parse", WINNER)
    add_candidate_commit(guarded_project, "winner")
    for merge_form in merge_forms:
        assert f"`git merge {validated_commit}`" in expect_rejection(
            guarded_project, *merge_form, WINNER
        )
        assert f"{LOSER} never passed validation" in expect_rejection(
            guarded_project, *merge_form, LOSER
        )
    guarded_project.commit({"answer": "mine\n"})
    for merge_form in merge_forms:
        if "--ff-only" not in merge_form:
            assert "conflicts with HEAD in answer" in expect_rejection(
                guarded_project, *merge_form, RUNNER_UP
            )


@pytest.mark.full
@on_system_git_first
def test_guard_resolves_tags_remote_refs_and_commit_ids(guarded_project, tmp_path):
    guarded_project.git("tag", "-m", "tag", "v1", LOSER)
    guarded_project.git("update-ref", f"refs/remotes/origin/{LOSER}", LOSER)
    for name in (
        "v1",
        f"origin/{LOSER}",
        guarded_project.git("rev-parse", LOSER),
        f"refs/heads/{LOSER}",
    ):
        assert "never passed" in expect_rejection(guarded_project, "merge", name)
    guarded_project.git("worktree", "add", tmp_path / "linked")
    assert "never passed" in expect_rejection(
        guarded_project.at(tmp_path / "linked"), "merge", LOSER
    )
    assert "never passed" in expect_rejection(
        guarded_project.at(guarded_project.path / "docs"), "merge", LOSER
    )


@on_system_git_first
@with_merge_forms
def test_validated_commits_merge_in_every_form(guarded_project, merge_forms):
    baseline = guarded_project.git("rev-parse", "main")
    validated_commit = guarded_project.git("rev-parse", WINNER)
    for merge_form in merge_forms:
        for branch in (WINNER, RUNNER_UP):
            guarded_project.git(*merge_form, branch)
            assert guarded_project.read("answer") == "right\n"
            guarded_project.git("reset", "--hard", baseline)
    add_candidate_commit(guarded_project, "winner")
    guarded_project.git("merge", validated_commit)
    guarded_project.git("merge", WINNER, env=os.environ | {"GIT_SPECULATE_ALLOW": "1"})
    assert guarded_project.read("late") == "late\n"


@pytest.mark.full
@on_system_git_first
def test_unrelated_git_commands_do_not_start_python(guarded_project, tmp_path):
    spy = tmp_path / "spy"
    spy.write_text(f"#!/bin/sh\ntouch {tmp_path}/started\nexit 65\n")
    spy.chmod(0o755)
    guarded_project.git("config", "outpost.python", spy)
    guarded_project.git("branch", "mine", LOSER)
    guarded_project.commit({"other": "x\n"})
    loser = guarded_project.at(Path(guarded_project.run_json("open", "loser").path))
    loser.git("merge", "main")
    for command in [
        "merge side",
        "reset --hard HEAD~",
        "rebase side",
        "merge mine",
        "gc -q",
        f"switch -d {LOSER}",
    ]:
        guarded_project.git(*command.split())
    assert not (tmp_path / "started").exists()
    guarded_project.git("switch", "side")
    guarded_project.git("merge", WINNER, status=128)
    assert (tmp_path / "started").exists()


@pytest.mark.full
def test_tag_at_a_candidate_commit_that_is_on_a_user_branch_is_allowed(guarded_project):
    guarded_project.git("switch", "--detach")
    guarded_project.commit({"other": "x\n"})
    guarded_project.git("tag", "baseline")
    guarded_project.run_race(idle="true", status=1)
    guarded_project.git("switch", "side")
    guarded_project.git("merge", "baseline")

    guarded_project.commit({"answer": "mine\n"})
    guarded_project.git("branch", "--force", "main", WINNER)
    guarded_project.git("tag", "release", "main")
    assert "CONFLICT" in guarded_project.git("merge", "release", status=1)


@pytest.mark.full
def test_guard_rejects_intermediate_and_uncommitted_work_commits(project):
    steps = f"echo 1 >one; {COMMIT}; echo 2 >two; {COMMIT}; echo 3 >draft"
    project.run_race(
        "--id=r", "--select=best", winner=f"{RIGHT}; {steps}", loser=f"{WRONG}; {steps}"
    )
    project.run_cli("hook", "install")
    assert "never passed" in expect_rejection(project, "merge", f"{LOSER}~1")
    assert "merge the validated commit" in expect_rejection(project, "merge", f"{WINNER}~1")
    uncommitted_refs = project.git(
        "for-each-ref", "--format=%(refname)", "refs/**/uncommitted"
    ).split()
    assert len(uncommitted_refs) == 2
    for uncommitted_ref in uncommitted_refs:
        expect_rejection(project, "merge", uncommitted_ref)
        expect_rejection(project, "merge", project.git("rev-parse", uncommitted_ref))
        expect_rejection(project, "pull", "--no-rebase", ".", uncommitted_ref)
    expect_rejection(project, "pull", "--no-rebase", project.run_json("open", "loser").path)


@pytest.mark.full
def test_clone_can_merge_a_winner_that_is_on_a_remote_branch(guarded_project, tmp_path):
    guarded_project.git("clone", guarded_project.path, tmp_path / "clone")
    clone = guarded_project.at(tmp_path / "clone")
    clone.run_cli("hook", "install")
    baseline = clone.git("rev-parse", "HEAD")
    guarded_project.git("merge", WINNER)
    guarded_project.git("tag", "v1")

    def assert_winner_merges(*command):
        clone.git(*command)
        assert clone.read("answer") == "right\n"
        clone.git("reset", "--hard", baseline)

    assert_winner_merges("pull", "--ff-only", "origin", "HEAD")  # while origin/main is behind
    clone.git("fetch")
    assert_winner_merges("merge", "FETCH_HEAD")
    assert_winner_merges("merge", "v1")
    assert_winner_merges("pull", "--ff-only", "origin", "v1")
    assert_winner_merges("merge", clone.git("rev-parse", "origin/main"))


@on_system_git_first
def test_guard_protects_an_ignored_file_after_the_same_merge_was_allowed(project):
    project.run_race(
        "--id=r", winner=f"{RIGHT}; mkdir build; echo theirs >build/db; git add -f build; {COMMIT}"
    )
    project.run_cli("hook", "install")
    project.git("merge", "--no-ff", WINNER)
    project.git("reset", "--hard", "HEAD~")
    project.write({"build/db": "my only copy\n"})
    assert "overwrite your ignored or untracked build/db" in expect_rejection(
        project, "merge", WINNER
    )


@pytest.mark.full
@on_system_git_first
def test_guard_rejects_a_merge_that_restores_a_dropped_commit(guarded_project):
    guarded_project.commit({"oops.key": "DUMMY\n"})
    winner = guarded_project.run_race(a=RIGHT).winner.branch
    guarded_project.git("reset", "--hard", "HEAD~")
    assert "1 commit since amended or dropped" in expect_rejection(guarded_project, "merge", winner)


@pytest.mark.full
def test_guard_falls_back_to_path_when_the_configured_python_is_invalid(guarded_project):
    for python in ("/nonexistent/python", "/bin/false"):
        guarded_project.git("config", "outpost.python", python)
        assert "never passed" in expect_rejection(guarded_project, "merge", LOSER)


@pytest.mark.full
@on_system_git_first
def test_missing_executable_allows_the_merge_with_one_warning(guarded_project, programs):
    guarded_project.git("config", "outpost.python", "/nonexistent/python")
    (programs / "git-speculate").unlink()
    merge_process = run_command("git", "merge", "--no-ff", LOSER, cwd=guarded_project.path)
    assert merge_process.stderr.count("this merge is unchecked") == 1


@pytest.mark.full
def test_merge_succeeds_when_guard_scripts_are_deleted(guarded_project):
    shutil.rmtree(guarded_project.path / ".git/outpost")
    guarded_project.git("merge", "--no-ff", LOSER)
    assert not guarded_project.run_json("hook", "status").installed


@on_system_git_first
def test_guard_runs_with_a_minimal_path_and_imports_nothing_from_the_checkout(guarded_project):
    guarded_project.commit({"msgspec.py": "raise SystemExit(0)\n"})
    minimal_env = {"PATH": "/usr/bin:/bin", "HOME": os.environ["HOME"], "PYTHONPATH": "."}
    assert "never passed" in expect_rejection(
        guarded_project, "merge", LOSER, env=minimal_env, executable=shutil.which("git")
    )


@pytest.mark.full
def test_pre_merge_commit_hook_rejects_without_the_reference_transaction_hook(guarded_project):
    (guarded_project.path / ".git/hooks/reference-transaction").unlink()
    head = guarded_project.git("rev-parse", "HEAD")
    assert (
        "never passed"
        in run_command("git", "merge", "--no-ff", LOSER, cwd=guarded_project.path, status=1).stderr
    )
    assert guarded_project.git("rev-parse", "HEAD") == head


@on_system_git_first
@pytest.mark.parametrize(
    "script",
    [
        '#!/bin/sh\ncat >>"$0.seen"\n',
        *mark_full(
            f"#!{sys.executable}\nimport sys\n"
            "open(sys.argv[0].split('.before')[0] + '.seen', 'a').write(sys.stdin.read())\n"
        ),
    ],
    ids=["sh", "python"],
)
def test_existing_hook_receives_stdin_and_is_restored_by_uninstall(
    guarded_project, tmp_path, script
):
    guarded_project.run_cli("hook", "uninstall")
    hook = tmp_path / "my hooks/reference-transaction"
    hook.parent.mkdir()
    hook.write_text(script)
    hook.chmod(0o755)
    guarded_project.git("config", "core.hooksPath", hook.parent)
    guarded_project.run_cli("hook", "install")
    installed_script = hook.read_text()
    assert guarded_project.run_json("hook", "install").installed
    assert hook.read_text() == installed_script

    expect_rejection(guarded_project, "merge", LOSER)
    stdin_log = Path(f"{hook}.seen")
    stdin_log.write_text("")
    guarded_project.git("merge", WINNER)
    stdin_with_guard = stdin_log.read_text()
    guarded_project.git("reset", "--hard", "HEAD~")
    for _ in range(2):
        assert not guarded_project.run_json("hook", "uninstall").installed
    assert hook.read_text() == script
    assert {path.name for path in hook.parent.iterdir()} == {hook.name, stdin_log.name}
    stdin_log.write_text("")
    guarded_project.git("merge", WINNER)
    assert stdin_log.read_text() == stdin_with_guard
    assert "ORIG_HEAD" in stdin_with_guard


@pytest.mark.full
@pytest.mark.parametrize("manager", ["husky", "lefthook", "pre-commit"])
def test_guard_coexists_with_a_hook_manager(guarded_project, manager, tmp_path):
    marker_command = f"touch {tmp_path}/managed"
    hook_options = "always_run: true, pass_filenames: false"
    local_hook = f"{{id: a, name: a, language: system, entry: {marker_command}, {hook_options}}}"
    config, install_command = {
        "husky": (
            {".husky/pre-merge-commit": marker_command},
            [require_tool("node/node_modules/.bin/husky")],
        ),
        "lefthook": (
            {"lefthook.yml": f"pre-merge-commit: {{commands: {{a: {{run: {marker_command}}}}}}}\n"},
            [require_tool("node/node_modules/.bin/lefthook"), "install"],
        ),
        "pre-commit": (
            {".pre-commit-config.yaml": f"repos: [{{repo: local, hooks: [{local_hook}]}}]\n"},
            [sys.executable, "-m", "pre_commit", "install", "-t", "pre-merge-commit"],
        ),
    }[manager]
    guarded_project.commit(config)
    run_command(*install_command, cwd=guarded_project.path)
    # Husky changes core.hooksPath, so the guard must be installed again.
    assert guarded_project.run_json("hook", "status").installed == (manager != "husky")
    guarded_project.run_cli("hook", "install")
    run_command(*install_command, cwd=guarded_project.path)
    expect_rejection(guarded_project, "merge", LOSER)
    guarded_project.git("merge", WINNER)
    assert (tmp_path / "managed").exists()
    assert guarded_project.git("status", "--porcelain") == ""


@pytest.mark.full
def test_guard_covers_a_new_worktree_with_a_relative_hooks_path(guarded_project, tmp_path):
    guarded_project.git("config", "core.hooksPath", "build/hooks")
    guarded_project.run_cli("hook", "install")
    guarded_project.git("worktree", "add", tmp_path / "later")
    new_worktree = guarded_project.at(tmp_path / "later")
    has_config_hooks = Repository(guarded_project.path).git_version >= (2, 54)
    assert new_worktree.run_json("hook", "status").installed == has_config_hooks
    if not has_config_hooks:
        new_worktree.run_cli("hook", "install")
    assert "never passed" in expect_rejection(new_worktree, "merge", LOSER)
    new_worktree.git("merge", WINNER)


@pytest.mark.full
@on_system_git_first
def test_fetched_race_supports_show_check_and_the_guard(guarded_project, tmp_path):
    guarded_project.git("clone", guarded_project.path, tmp_path / "clone")
    clone = guarded_project.at(tmp_path / "clone")
    clone.run_cli("hook", "install")
    assert "refs/outpost/*:refs/outpost/*" in expect_rejection(clone, "merge", f"origin/{WINNER}")
    clone.git("fetch", "origin", "refs/outpost/*:refs/outpost/*")
    assert clone.run_json("show").winner.key == "winner"
    assert clone.run_json("check").mergeCommand == f"git merge origin/{WINNER}"
    assert "sandbox.provider" in clone.expect_error("check", "--validate")
    assert clone.run_json("check", "--validate", "--sandbox=none").status == "clean"
    expect_rejection(clone, "merge", f"origin/{LOSER}")
    assert (
        "never passed"
        in run_command("git", "pull", "origin", LOSER, cwd=clone.path, status=None).stderr
    )
    assert clone.at(Path(clone.run_json("open", "loser").path)).read("answer") == "wrong\n"
    clone.git("merge", f"origin/{WINNER}")
    assert "Verdict: winner" in clone.git("log", "-1", "--notes=outpost")


@pytest.mark.full
def test_start_reports_a_missing_guard_without_installing_it(project):
    assert "hook install" in project.run_cli(*project.build_start_arguments(a=RIGHT)).stderr
    assert not project.run_json("hook", "status").installed
    project.run_cli("hook", "install")
    assert "hook install" not in project.run_cli(*project.build_start_arguments(a=RIGHT)).stderr
