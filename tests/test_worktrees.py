"""Candidate worktrees are outside every checkout, and follow their repository when it moves."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support import RIGHT, SLEEP, in_every_mode_host_first, in_layered, print_quota, run_command

EDIT_THEN_REPORT_QUOTA = f"echo hours >draft; {print_quota()}"


def create_retained_worktree(project):
    """Run a race whose candidate stops with an uncommitted file. Return its worktree."""
    result = project.run_race("--id=r", a=EDIT_THEN_REPORT_QUOTA, status=None)
    return project.at(Path(result["a"].retainedDirectory))


def open_worktree(project):
    return project.at(Path(project.run_json("open", "a").path))


def get_common_dir(checkout):
    return Path(checkout.git("rev-parse", "--path-format=absolute", "--git-common-dir"))


def copy_project(project, name):
    run_command("cp", "-a", project.path, project.path.with_name(name))
    return project.at(project.path.with_name(name))


def move_project(project, name):
    return project.at(project.path.rename(project.path.with_name(name)))


@in_every_mode_host_first
def test_worktree_is_registered_and_outside_the_checkout(project, home):
    worktree = create_retained_worktree(project)
    assert worktree.path.is_relative_to(home / ".local/share/git-speculate")
    assert str(worktree.path) in project.git("worktree", "list")
    assert not list(project.path.rglob("draft"))
    project.git("clean", "-xffd")
    project.git("stash", "--all")
    assert worktree.git("status", "--porcelain") == "?? draft"


@pytest.mark.full
def test_clean_removes_all_worktree_directories(project, home):
    project.run_race(a=RIGHT)
    project.run_cli("clean")
    assert os.listdir(home / ".local/share/git-speculate/worktrees") == [".gitignore"]


@pytest.mark.full
def test_candidate_worktree_survives_removal_of_the_starting_worktree(project, tmp_path):
    project.git("worktree", "add", tmp_path / "feature")
    create_retained_worktree(project.at(tmp_path / "feature"))
    project.git("worktree", "remove", tmp_path / "feature")
    assert open_worktree(project).read("draft") == "hours\n"


@pytest.mark.full
def test_worktree_works_with_a_bare_repository_and_worktree_config(project, tmp_path):
    project.git("clone", "--bare", ".", tmp_path / "bare")
    project.at(tmp_path / "bare").git("worktree", "add", tmp_path / "main", "main")
    checkout = project.at(tmp_path / "main")
    checkout.git("config", "extensions.worktreeConfig", "true")
    checkout.git("config", "--worktree", "core.bare", "false")
    assert create_retained_worktree(checkout).git("status", "--porcelain") == "?? draft"


@pytest.mark.full
@in_layered
def test_overlays_work_with_the_data_directory_on_another_filesystem(project, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as data_directory:
        monkeypatch.setenv("XDG_DATA_HOME", data_directory)
        worktree = create_retained_worktree(project)
        assert worktree.path.stat().st_dev != project.path.stat().st_dev
        assert sorted(os.listdir(worktree.path)) == [".git", "draft"]
        project.run_cli("clean")


def test_uncreatable_data_directory_error_names_the_variable(project, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "file"))
    assert "XDG_DATA_HOME" in project.expect_error(*project.build_start_arguments(a=RIGHT))


def test_moved_repository_keeps_its_worktrees(project):
    original_worktree = create_retained_worktree(project)
    moved_project = move_project(project, "moved")
    moved_project.git("worktree", "prune")
    worktree = open_worktree(moved_project)
    assert worktree.path == original_worktree.path
    assert get_common_dir(worktree) == moved_project.path / ".git"
    assert moved_project.run_json("clean").worktrees == [str(original_worktree.path)]


@pytest.mark.full
@pytest.mark.parametrize("command", [["clean", "--forget", "--force"], ["open", "a"], ["resume"]])
@pytest.mark.parametrize("is_original_moved", [False, True])
def test_copied_repository_does_not_modify_the_original_worktrees(
    project, command, is_original_moved
):
    create_retained_worktree(project).write({"mine": "mine\n"})
    copied_project = copy_project(project, "copy")
    original = move_project(project, "moved") if is_original_moved else project
    copied_project.run_cli(*command, status=None)
    worktree = open_worktree(original)
    assert get_common_dir(worktree) == original.path / ".git"
    assert worktree.git("status", "--porcelain").splitlines() == ["?? draft", "?? mine"]
    assert worktree.git("branch", "--show-current") == "outpost/speculation/r/a"


def test_copied_repository_opens_a_separate_worktree(project):
    original_worktree = create_retained_worktree(project)
    copied_project = copy_project(project, "copy")
    worktree = open_worktree(copied_project)
    assert worktree.path != original_worktree.path
    assert get_common_dir(worktree) == copied_project.path / ".git"
    assert worktree.read("draft") == "hours\n"


@pytest.mark.full
def test_crashed_race_is_recovered_after_a_move_that_changes_inodes(project, gate):
    project.crash_race("--id=r", a=f"echo hours >draft; {gate.emit_signal('ready')}; {SLEEP}")
    moved_project = copy_project(project, "moved")
    shutil.rmtree(project.path)
    moved_project.run_cli("recover")
    assert open_worktree(moved_project).git("status", "--porcelain") == "?? draft"


@pytest.mark.full
def test_new_repository_at_the_same_path_has_separate_worktrees(project):
    original_worktree = create_retained_worktree(project)
    shutil.rmtree(project.path)
    assert create_retained_worktree(project.init()).path != original_worktree.path
    project.run_cli("clean")
    assert original_worktree.read("draft") == "hours\n"


@pytest.mark.full
def test_open_finds_a_moved_worktree(project, tmp_path):
    project.git("worktree", "move", create_retained_worktree(project).path, tmp_path / "elsewhere")
    assert open_worktree(project).path == tmp_path / "elsewhere"
    assert open_worktree(project).git("status", "--porcelain") == "?? draft"


@pytest.mark.full
def test_open_suggests_the_run_command(project):
    project.run_race(a=RIGHT)
    assert "git speculate run a" in project.run_cli("open", "a").stderr
