"""Races that an earlier release ran in this clone, with their worktrees and local files."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from crash_scenario import load_saved_attempts
from support import (
    COMMIT,
    RIGHT,
    ROOT,
    SLEEP,
    in_every_mode_host_first,
    mark_full,
    run_command,
    run_on_first_attempt,
    wait_until,
)

RELEASE_COMMITS = {"0.1.0": "51817e3", "0.2.0": "b281099"}
LEAVE_UNCOMMITTED_WORK = f"echo 1 >first; {COMMIT}; echo hours >draft; rm docs/guide"
CREATE_TAG = "git tag -m x x; git rev-parse x"
EXPECTED_STATUS = [" D docs/guide", "?? draft"]


@pytest.fixture(scope="session")
def release_directory(request, tmp_path_factory):
    """The source of 0.1.0, or of the release that indirect parametrization names."""
    version = getattr(request, "param", "0.1.0")
    directory = tmp_path_factory.mktemp("release")
    commit = RELEASE_COMMITS[version]
    archive = ("archive", "-o", directory / "tar", commit, "git_speculate", "hooks")
    if run_command("git", "-c", "safe.directory=*", *archive, cwd=ROOT, status=None).returncode:
        pytest.skip(f"this checkout lacks the history of {version}")
    run_command("tar", "-xf", "tar", cwd=directory)
    return directory


@pytest.fixture
def spawn_legacy_race(project, release_directory):
    def spawn_race(**candidates):
        arguments = project.build_start_arguments("--id=r", **candidates)
        coordinator = subprocess.Popen(
            [sys.executable, "-m", "git_speculate", *arguments],
            cwd=project.path,
            env=os.environ | {"PYTHONPATH": str(release_directory)},
            stdout=subprocess.DEVNULL,
        )
        project.children.append(coordinator)
        return coordinator

    return spawn_race


def get_worktree_status(project, key):
    worktree = project.at(Path(project.run_json("open", key).path))
    assert worktree.path.is_relative_to(project.path / ".outpost")
    assert worktree.read("tests/test_a") == "a\n"
    return worktree.git("status", "--porcelain").splitlines()


@pytest.mark.full
@in_every_mode_host_first
def test_finished_legacy_race_supports_show_merge_open_and_clean(project, gate, spawn_legacy_race):
    cancelled = f"{LEAVE_UNCOMMITTED_WORK}; {gate.emit_signal('cancelled')}; {SLEEP}"
    assert (
        spawn_legacy_race(
            cancelled=cancelled, right=f"{gate.await_signal('cancelled')}; {RIGHT}"
        ).wait()
        == 0
    )
    result = project.run_json("show")
    project.git(*result.integration.mergeCommand.split()[1:])
    assert project.read("answer") == "right\n"
    assert get_worktree_status(project, "cancelled") == EXPECTED_STATUS
    saved = project.run_json("clean").saved[0]
    assert project.git("show", f"{saved.ref}:draft") == "hours"
    assert not (project.path / ".outpost/workspaces/r").exists()


@in_every_mode_host_first
def test_interrupted_legacy_race_resumes(project, gate, spawn_legacy_race):
    hang_once = run_on_first_attempt(
        f"{LEAVE_UNCOMMITTED_WORK}; {gate.emit_signal('ready')}; {SLEEP}"
    )
    coordinator = spawn_legacy_race(a=f"{hang_once}; {RIGHT}")
    gate.wait("ready")
    coordinator.kill()
    coordinator.wait()
    result = project.run_json("recover", "--resume")
    first = result.previousAttempts[0]
    assert [commit.subject for commit in first.result.commits] == ["work"]
    assert project.git("show", f"{first.uncommitted.ref}:draft") == "hours"
    assert get_worktree_status(project, "a/1") == EXPECTED_STATUS
    assert not Path(result.winner.directory).is_relative_to(project.path)


@in_every_mode_host_first
@pytest.mark.parametrize("release_directory", ["0.2.0"], indirect=True)
def test_race_killed_under_the_last_release_resumes_with_its_work(project, gate, spawn_legacy_race):
    hang = f"{LEAVE_UNCOMMITTED_WORK}; {gate.emit_signal('ready')}; {SLEEP}"
    coordinator = spawn_legacy_race(a=f"{run_on_first_attempt(hang)}; {RIGHT}")
    gate.wait("ready")
    coordinator.kill()
    coordinator.wait()
    result = project.run_json("recover", "--resume")
    first = result.previousAttempts[0]
    assert result.winner.attempt == 2
    assert [commit.subject for commit in first.result.commits] == ["work"]
    assert project.git("show", f"{first.uncommitted.ref}:draft") == "hours"
    worktree = project.at(Path(project.run_json("open", "a/1").path))
    assert worktree.git("status", "--porcelain").splitlines() == EXPECTED_STATUS


@pytest.mark.parametrize("command", ["mv", *mark_full("cp -a")])
def test_moved_or_copied_repository_uses_its_own_legacy_worktrees(
    project, spawn_legacy_race, command
):
    spawn_legacy_race(a=f"{LEAVE_UNCOMMITTED_WORK}; exit 1").wait()
    other = project.at(project.path.with_name("other"))
    run_command(*command.split(), project.path, other.path)
    other.git("worktree", "prune")
    assert get_worktree_status(other, "a") == EXPECTED_STATUS
    assert len(other.run_json("clean").saved) == 1
    if command != "mv":
        assert get_worktree_status(project, "a") == EXPECTED_STATUS


def run_race_with_invalid_head(project, spawn_legacy_race, print_object_id):
    """Run a 0.1.0 race in which `corrupt` sets its HEAD to the output of `print_object_id`."""
    set_head = f'({print_object_id}) >id; mv id "$(git rev-parse --git-dir)/HEAD"'
    coordinator = spawn_legacy_race(
        corrupt=f"echo hours >draft; {set_head}",
        right=f"{project.gate.await_signal('go')}; {RIGHT}",
    )

    def is_corrupt_attempt_closed():
        attempts = load_saved_attempts(project)
        return bool(attempts) and attempts[0].get("phase") == "closed"

    # Depending on the object's type, 0.1.0 either exits with an error or closes the attempt.
    wait_until(lambda: coordinator.poll() is not None or is_corrupt_attempt_closed())
    project.gate.open("go")
    coordinator.wait()


@pytest.mark.full
@pytest.mark.parametrize(
    "print_object_id",
    ["echo x | git hash-object -w --stdin", "git write-tree", CREATE_TAG],
    ids=["blob", "tree", "tag"],
)
def test_race_with_a_non_commit_head_is_repaired(project, spawn_legacy_race, print_object_id):
    run_race_with_invalid_head(project, spawn_legacy_race, print_object_id)
    assert project.run_json("recover", "--resume").winner.key == "right"
    saved = project.run_json("clean").saved[0]
    assert project.git("show", f"{saved.ref}:draft") == "hours"
    project.git("fsck")


def test_repair_deletes_unreferenced_commits_with_a_non_commit_parent(project, spawn_legacy_race):
    run_race_with_invalid_head(project, spawn_legacy_race, CREATE_TAG)
    # 0.1.0 retries writing this commit, and a retry in a later second has another object id.
    commit = project.git("cat-file", "commit", "refs/outpost/attempts/r/corrupt/1/uncommitted")
    earlier_commit = re.sub(r"> \d+ ", "> 1000000000 ", commit)
    project.git("hash-object", "-w", "-t", "commit", "--stdin", input=f"{earlier_commit}\n")
    project.run_cli("clean")
    project.git("fsck")
