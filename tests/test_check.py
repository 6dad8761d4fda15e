"""`check` reports `clean` only if its merge command loses no data."""

import re

import pytest

from support import COMMIT, RIGHT, WRONG, in_every_mode_host_first, mark_full, run_command

BRANCH = "outpost/speculation/r/a"


@pytest.fixture
def raced_project(project):
    project.run_race("--id=r", "--select=best", a=f"{RIGHT}; echo new >new", b=WRONG)
    project.run_cli("clean", "r")
    return project


def run_merge_command(project):
    run_command("sh", "-c", project.run_json("check").mergeCommand, cwd=project.path)


def run_suggested_command(project, reason):
    """Run the first command that `reason` quotes."""
    run_command("sh", "-c", re.search("`(.+?)`", reason)[1], cwd=project.path)


def expect_blocked(project, *arguments):
    """Assert that `check` with `arguments` reports `blocked`. Return the reason."""
    result = project.run_json("check", *arguments, status=3)
    assert result.status == "blocked"
    return result.reason


def test_conflict_lists_paths_and_leaves_index_and_worktree_unchanged(raced_project):
    raced_project.commit({"answer": "mine\n", "new": "mine\n"})
    index = (raced_project.path / ".git/index").read_bytes()
    result = raced_project.run_json("check", status=1)
    assert result.status == "conflict"
    assert result.conflicts == ["answer", "new"]
    assert (raced_project.path / ".git/index").read_bytes() == index
    assert raced_project.read("answer") == "mine\n"


def test_moved_or_deleted_branch_blocks(raced_project):
    commit = raced_project.git("rev-parse", BRANCH)
    raced_project.git("branch", "-f", BRANCH, "main")
    assert f"git merge {commit}" in expect_blocked(raced_project)
    raced_project.git("branch", "-D", BRANCH)
    assert f"git branch {BRANCH} {commit}" in expect_blocked(raced_project)


@pytest.mark.full
def test_merge_or_rebase_in_progress_blocks(raced_project):
    raced_project.git("switch", "--detach")
    side_commit = raced_project.commit({"docs/guide": "side\n"})
    raced_project.git("switch", "main")
    raced_project.commit({"docs/guide": "main\n"})
    for operation in ("merge", "rebase"):
        raced_project.git(operation, side_commit, status=1)
        assert f"git {operation} --abort" in expect_blocked(raced_project)
        raced_project.git(operation, "--abort")


@pytest.mark.full
@pytest.mark.parametrize("has_head_moved", [False, True])
def test_local_changes_block_if_and_only_if_git_merge_fails(raced_project, has_head_moved):
    if has_head_moved:
        raced_project.commit({"other": "x\n"})
    head = raced_project.git("rev-parse", "HEAD")
    check_statuses = set()
    for path in ("answer", "docs/guide", "new", "new/inside", "scratch"):
        # A fast-forward would drop the staged new/inside, so there `check` is stricter than git.
        for is_staged in (False, True) if path != "new/inside" else (False,):
            raced_project.write({path: "local\n"})
            if is_staged:
                raced_project.git("add", path)
            check_status = raced_project.run_json("check", status=None).status
            raced_project.git("merge", BRANCH, status=None)
            has_merged = raced_project.git("rev-parse", "HEAD") != head
            assert check_status == ("clean" if has_merged else "blocked"), (path, is_staged)
            check_statuses.add(check_status)
            raced_project.git("reset", "--hard", head)
            raced_project.git("clean", "-fd")
    assert check_statuses == {"clean", "blocked"}


@pytest.mark.full
def test_detached_head_blocks_and_suggests_a_working_command(raced_project):
    raced_project.git("switch", "--detach")
    reason = expect_blocked(raced_project)
    raced_project.write({".jj/.gitignore": "/*\n"})
    assert f"`jj new @ {BRANCH}`" in expect_blocked(raced_project)
    run_suggested_command(raced_project, reason)
    assert raced_project.read("answer") == "right\n"


def test_ignored_files_that_the_merge_would_overwrite_block(project):
    project.commit({".gitignore": ".env\ndata\ncache\nbuild/\n"})
    write_command = (
        "echo x >.env; ln -s /tmp data; mkdir cache build; echo x | tee cache/a >build/a"
    )
    project.run_race(a=f"{RIGHT}; {write_command}; git add -f .env data cache build; {COMMIT}")
    project.write({"build/beside": "mine\n"})
    for path in (".env", "data/deep/db", "cache", "build/a"):
        project.write({path: "mine\n"})
        assert f"ignored or untracked {path};" in expect_blocked(project)
        (project.path / path).unlink()
    run_merge_command(project)
    assert project.read("build/beside") == "mine\n"


@pytest.mark.full
def test_replacing_a_directory_with_a_file_blocks_only_if_it_contains_ignored_files(project):
    project.run_race(a=f"{RIGHT}; rm -r docs; echo x >docs")
    assert project.run_json("check").status == "clean"
    project.write({"docs/build/page": "mine\n"})
    assert "docs/build/page" in expect_blocked(project)


@pytest.mark.parametrize(
    "rewrite_command",
    [
        "git rm -q oops.key && git commit -q --amend -m feature",
        *mark_full(
            "git reset -q --hard HEAD~ && git reflog expire --expire=now --all",
            "git branch backup && git reset -q --hard HEAD~",
            "git reset -q --hard HEAD~ && git switch -qc other",
            "git switch -qc other HEAD~ && git branch -D main",
        ),
    ],
)
def test_dropped_commit_blocks_and_suggested_command_excludes_it(project, rewrite_command):
    dropped_commit = project.commit({"oops.key": "DUMMY\n", "feature": "x\n"})
    project.run_race(a=RIGHT)
    run_command("sh", "-c", rewrite_command, cwd=project.path)
    reason = expect_blocked(project)
    assert f"amended or dropped ({dropped_commit[:12]})" in reason
    run_suggested_command(project, reason)
    assert project.read("answer") == "right\n"
    assert "oops.key" not in project.list_files("HEAD")


@pytest.mark.full
def test_branch_behind_the_baseline_is_clean(project):
    project.git("switch", "-c", "feature")
    project.commit({"feature": "x\n"})
    project.run_race(a=RIGHT)
    project.git("switch", "main")
    assert project.run_json("check").status == "clean"
    project.git("branch", "-m", "feature", "renamed")
    assert project.run_json("check").status == "clean"


@pytest.mark.parametrize("has_head_moved", [*mark_full(False), True])
def test_git_config_blocks_if_and_only_if_merge_silently_omits_the_winner(
    raced_project, has_head_moved
):
    if has_head_moved:
        raced_project.commit({"other": "x\n"})
    head = raced_project.git("rev-parse", "HEAD")
    for key, value in (
        ("branch.main.mergeOptions", "--no-ff -s ours"),
        ("branch.main.mergeOptions", "--strategy=ours"),
        ("branch.main.mergeOptions", "-sresolve --log"),
        ("branch.main.mergeOptions", "--ff-only 'unbalanced"),
        ("branch.other.mergeOptions", "-s ours"),
        ("pull.twohead", "ours"),
    ):
        raced_project.git("config", "--", key, value)
        check_status = raced_project.run_json("check", status=None).status
        merge = run_command("git", "merge", BRANCH, cwd=raced_project.path, status=None)
        omits_winner = merge.returncode == 0 and raced_project.read("answer") != "right\n"
        assert check_status == ("blocked" if omits_winner else "clean"), (value, merge.stderr)
        raced_project.git("config", "--unset", key)
        raced_project.git("reset", "--hard", head)


@pytest.mark.full
def test_git_refuses_a_merge_commit_over_staged_changes_and_keeps_them(either_git, raced_project):
    raced_project.write({"scratch": "staged\n"})
    raced_project.git("add", "scratch")
    raced_project.write({"scratch": "edited\n"})
    raced_project.git("config", "merge.ff", "false")
    assert raced_project.run_json("check").status == "clean"
    raced_project.git("merge", BRANCH, status=2)
    assert raced_project.git("show", ":scratch") == "staged"
    assert raced_project.read("scratch") == "edited\n"


@pytest.mark.full
@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_edit_hidden_by_an_index_flag_blocks(raced_project, flag):
    raced_project.git("update-index", flag, "answer")
    assert raced_project.run_json("check").status == "clean"
    raced_project.write({"answer": "my own\n"})
    assert "local changes to answer" in expect_blocked(raced_project)


@pytest.mark.full
def test_intent_to_add_file_blocks_if_and_only_if_git_merge_fails(raced_project):
    raced_project.commit({"other": "x\n"})
    raced_project.write({"scratch": "x\n"})
    raced_project.git("add", "--intent-to-add", "scratch")
    check_status = raced_project.run_json("check", status=None).status
    merge = run_command("git", "merge", BRANCH, cwd=raced_project.path, status=None)
    assert check_status == ("blocked" if merge.returncode else "clean")


@pytest.mark.full
def test_directory_rename_conflict_blocks(project):
    project.commit({"docs/other": "other\n"})
    project.run_race(a=f"{RIGHT}; echo new >docs/new")
    project.write({"one/guide": "guide\n", "two/other": "other\n"})
    project.git("rm", "-r", "docs")
    project.commit({})
    assert "in no one file" in expect_blocked(project)


def test_stale_index_lock_blocks(raced_project):
    raced_project.write({".git/index.lock": ""})
    assert "index.lock" in expect_blocked(raced_project)


@pytest.mark.full
def test_merge_command_is_unambiguous_when_a_tag_has_the_branch_name(raced_project):
    raced_project.git("tag", BRANCH, "main")
    run_merge_command(raced_project)
    assert raced_project.read("answer") == "right\n"


@pytest.mark.full
def test_branch_option_checks_any_branch(raced_project):
    raced_project.git("branch", "mine", BRANCH)
    assert raced_project.run_json("check", "--branch=mine").status == "clean"
    assert "moved" in expect_blocked(raced_project, "--branch=mine", "--commit=main")
    assert "never passed" in expect_blocked(raced_project, "--branch=outpost/speculation/r/b")


@in_every_mode_host_first
def test_validate_option_blocks_when_the_merged_tree_fails(project):
    project.run_race(
        "--setup=cp docs/guide $HOME/guide", "--validate=grep -q guide $HOME/guide", a=RIGHT
    )
    project.commit({"other": "x\n"})
    assert project.run_json("check", "--validate").status == "clean"
    project.commit({"docs/guide": "broken\n"})
    assert project.run_json("check").status == "clean"
    assert "on the merged tree, validation exited with status 1" in expect_blocked(
        project, "--validate"
    )
