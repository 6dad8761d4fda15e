"""The commands `validate` and `pick`."""

from pathlib import Path

import pytest

from support import COMMIT, RIGHT, VALIDATE, WRONG, in_modes


@pytest.fixture(autouse=True)
def install_guard(project):
    project.run_cli("hook", "install")


def commit_in_worktree(project, key, files):
    return project.at(Path(project.run_json("open", key).path)).commit(files)


def is_merge_rejected(project, branch):
    project.git("merge", branch, status=None)
    return project.git("branch", "--contains", branch, "main") == ""


@in_modes("none", full=["plain"])
def test_user_edit_can_be_validated_and_merged(project):
    branch = project.run_race(a=WRONG, status=1)["a"].branch
    assert project.run_json("validate", "a", status=1).reasonCode == "validation-failed"
    commit = commit_in_worktree(project, "a", {"answer": "right\n"})
    assert is_merge_rejected(project, branch)
    assert project.run_json("validate", "a").commit == commit
    assert project.git("for-each-ref", f"--points-at={commit}", "refs/outpost")
    assert not project.run_json("show")["a"].repairs
    assert not is_merge_rejected(project, branch)


@pytest.mark.full
def test_winner_keeps_its_validated_commit_until_another_passes(project):
    winner = project.run_race(a=RIGHT).winner
    commit_in_worktree(project, "a", {"answer": "broken\n"})
    project.run_cli("validate", "a", status=1)
    assert project.run_json("show").winner.commit == winner.commit
    commit = commit_in_worktree(project, "a", {"answer": "right\n", "more": "x"})
    project.run_cli("validate", "a")
    assert project.run_json("check").candidateCommit == commit


@pytest.mark.full
def test_failed_agent_commit_can_be_validated_with_another_command(project):
    result = project.run_race("--validate=false", a=f"{RIGHT}; {COMMIT}; exit 1", status=1)
    project.run_cli("validate", "a", status=1)
    assert "next: git merge" in project.run_cli("validate", "a", f"--validate={VALIDATE}").stdout
    assert not is_merge_rejected(project, result["a"].branch)
    candidate = project.run_json("show")["a"]
    assert candidate.validatedWith == VALIDATE
    assert candidate.evidence is None
    assert f"Validation: {VALIDATE}" in project.git(
        "notes", "--ref=outpost", "show", candidate.commit
    )


@pytest.mark.full
def test_validate_rejects_test_tampering_but_pick_overrides(project):
    project.commit({"tests/a.sh": "false\n"})
    result = project.run_race("--validate=sh tests/a.sh", a="echo true >tests/a.sh", status=1)
    assert project.run_json("validate", "a", status=1).reasonCode == "tests-changed"
    assert is_merge_rejected(project, result["a"].branch)
    picked = project.run_json("pick", "a")
    assert picked.picked
    assert picked.integration.status == "clean"
    assert not is_merge_rejected(project, result["a"].branch)


@pytest.mark.full
def test_picking_an_unvalidated_commit_requires_force(project):
    result = project.run_race("--select=best", right=RIGHT, wrong=WRONG)
    assert "--force" in project.expect_error("pick", "wrong")
    picked = project.run_json("pick", "wrong", "--force")
    assert picked.statuses == {"right": "rejected", "wrong": "winner"}
    assert {
        agent_stats.agent: agent_stats.wins for agent_stats in project.run_json("stats").agents
    } == {"wrong": 1, "right": 0}
    assert project.run_json("pick", "right").statuses == {"right": "winner", "wrong": "rejected"}
    assert is_merge_rejected(project, result["wrong"].branch)


@pytest.mark.full
def test_pick_uses_the_branch_tip_and_requires_force_after_it_moves(project):
    project.run_race(a=RIGHT)
    commit = commit_in_worktree(project, "a", {"more": "x"})
    assert "never passed" in project.expect_error("pick", "a")
    assert project.run_json("pick", "a", "--force").winner.commit == commit


def test_candidate_without_a_commit_is_rejected(project):
    project.run_race(a="true", status=1)
    assert "has no commit" in project.expect_error("validate", "a")
    assert "has no commit" in project.expect_error("pick", "a", "--force")
