"""The command `clean`."""

import shutil
from pathlib import Path

import pytest

from support import COMMIT, RIGHT, WRONG, in_every_mode_host_first, mark_full


@in_every_mode_host_first
@pytest.mark.parametrize("fresh", ["--fresh", *mark_full("--no-fresh")])
def test_printed_command_restores_uncommitted_work(project, fresh):
    result = project.run_race(fresh, a=f"{RIGHT}; {COMMIT}; echo agent >draft; rm docs/guide")
    worktree = project.at(Path(result.winner.retainedDirectory))
    worktree.write({"answer": "mine\n", "tests/test_a": "mine too\n", "staged": "staged\n"})
    worktree.git("add", "staged")

    preview = project.run_json("clean", "--dry-run")
    assert preview.worktrees == [str(worktree.path)]
    assert worktree.path.exists()
    assert project.git("for-each-ref", preview.saved[0].ref) == ""

    report = project.run_json("clean")
    assert report.freedBytes > 0
    assert report.saved == preview.saved
    assert not worktree.path.exists()
    assert len(project.git("worktree", "list").splitlines()) == 1
    assert project.run_json("show").winner.key == "a"
    for command in report.saved[0].restore.split(" && "):
        project.git(*command.split()[1:])
    contents = [project.read(name) for name in ("answer", "draft", "tests/test_a", "staged")]
    assert contents == ["mine\n", "agent\n", "mine too\n", "staged\n"]
    assert not (project.path / "docs/guide").exists()


def test_branch_deletion_requires_an_option_and_force_for_the_winner(project):
    def list_branches():
        return project.git("branch", "--list", "--format=%(refname:lstrip=-1)", "outpost/*").split()

    result = project.run_race("--select=best", a=RIGHT, b=WRONG)
    project.run_cli("clean")
    assert list_branches() == ["a", "b"]
    assert "--force" in project.run_cli("clean", "--branches").stdout
    assert list_branches() == ["a"]
    project.run_cli("clean", "--branches", "--force")
    project.git("gc", "--prune=now")
    assert list_branches() == []
    assert project.git("show", f"{result['b'].commit}:answer") == "wrong"


@pytest.mark.full
def test_older_than_keeps_newer_races_and_bases(project, home):
    project.run_race("--id=r", a=RIGHT)
    assert project.run_json("clean", "--older-than=1d").freedBytes == 0
    assert len(project.run_json("clean", "--older-than=1ms").worktrees) == 1
    assert not list(home.glob(".cache/git-speculate/bases/*"))
    assert "such as 90s" in project.expect_error("clean", "--older-than=7")


@pytest.mark.full
def test_moved_or_symlinked_worktrees_are_skipped(project, tmp_path):
    result = project.run_race("--id=r", "--select=best", linked=RIGHT, moved=RIGHT)
    linked, moved = (Path(candidate.retainedDirectory) for candidate in result.candidates)
    shutil.move(linked, tmp_path / "elsewhere")
    linked.symlink_to(tmp_path / "elsewhere")
    project.git("worktree", "move", moved, tmp_path / "moved")
    report = project.run_json("clean")
    assert report.worktrees == []
    assert len(report.skipped) == 2
    assert project.at(tmp_path / "moved").git("status", "--porcelain") == ""
    assert (tmp_path / "elsewhere/answer").exists()


@pytest.mark.full
def test_deleted_ignored_files_are_reported(project):
    result = project.run_race(a=f"{RIGHT}; mkdir build; echo source >build/util.py")
    ignored_path = f"{result.winner.retainedDirectory}/build/"
    assert (
        f"would delete the ignored {ignored_path}" in project.run_cli("clean", "--dry-run").stdout
    )
    assert project.run_json("clean").ignored == [ignored_path]


def list_refs(project):
    return project.git("for-each-ref", "--format=%(refname)").split()


@pytest.mark.parametrize("merge_option", ["--no-ff", *mark_full("--squash")])
def test_forget_deletes_all_refs_of_a_merged_race(project, merge_option):
    result = project.run_race("--id=r", "--select=best", a=RIGHT, b=WRONG, c="touch draft; exit 1")
    project.git("merge", merge_option, "--no-commit", result.winner.branch)
    project.git("commit", "-m", "Take it")
    original_refs = list_refs(project)
    assert project.run_json("clean", "--forget", "--dry-run").forgotten == ["r"]
    assert list_refs(project) == original_refs
    assert project.run_json("clean", "--forget").forgotten == ["r"]
    assert list_refs(project) == ["refs/heads/main"]
    assert project.git("log", "--all", "--format=%H") == project.git("log", "--format=%H")
    assert project.run_race("--id=r", a="touch again").status == "winner"


def test_forgetting_unmerged_work_requires_force(project):
    project.run_race("--id=r", a=RIGHT)
    assert "unmerged work in" in project.run_cli("clean", "--forget").stdout
    assert project.run_json("show").id == "r"
    project.run_cli("clean", "--forget", "--force")
    assert list_refs(project) == ["refs/heads/main"]


@pytest.mark.full
def test_forget_accepts_work_reachable_from_a_user_branch(project):
    project.git("branch", "mine", project.run_race("--id=r", a=RIGHT).winner.commit)
    assert project.run_json("clean", "--forget").forgotten == ["r"]


@pytest.mark.full
@pytest.mark.parametrize("is_committed", [False, True])
def test_user_edit_prevents_forgetting_a_merged_race(project, is_committed):
    result = project.run_race("--id=r", "--select=best", a=RIGHT, b=WRONG)
    project.git("merge", result.winner.branch)
    worktree = project.at(Path(result["b"].retainedDirectory))
    (worktree.commit if is_committed else worktree.write)({"mine": "mine\n"})
    assert project.run_json("clean", "--forget", "--dry-run").forgotten == []
    assert project.run_json("clean", "--forget").forgotten == []
    assert project.run_json("clean", "--forget").forgotten == []


@pytest.mark.full
def test_forgetting_a_race_keeps_notes_of_other_races(project):
    kept = project.run_race("--id=r2", a=RIGHT)
    forgotten = project.run_race("--id=r", b=RIGHT)
    project.run_cli("clean", "r", "--forget", "--force")
    notes = project.git("notes", "--ref=outpost", "list")
    assert kept.winner.commit in notes
    assert forgotten.winner.commit not in notes
    assert project.run_json("show").id == "r2"


def test_current_worktree_is_not_removed(project):
    worktree = project.at(Path(project.run_race("--id=r", a=RIGHT).winner.retainedDirectory))
    assert "you are in it" in worktree.run_cli("clean", "--forget", "--force").stdout
    assert worktree.read("answer") == "right\n"


@pytest.mark.full
def test_edit_to_an_assume_unchanged_file_is_saved(project):
    project.run_race(a=RIGHT)
    worktree = project.at(Path(project.run_json("open", "a").path))
    worktree.git("update-index", "--assume-unchanged", "docs/guide")
    worktree.write({"docs/guide": "mine\n"})
    (saved,) = project.run_json("clean").saved
    assert project.git("show", f"{saved.ref}:docs/guide") == "mine"


@pytest.mark.full
def test_removing_a_nested_user_repository_requires_force(project):
    project.run_race(a=RIGHT)
    nested = project.at(Path(project.run_json("open", "a").path, "experiment")).init()
    assert "experiment/.git" in project.run_json("clean").skipped[0]
    assert nested.git("rev-list", "--count", "HEAD") == "1"
    project.run_cli("clean", "--force")
    assert not nested.path.exists()
