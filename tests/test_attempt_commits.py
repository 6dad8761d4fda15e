"""An attempt's commit is exactly what was validated, and the agent's other changes are saved."""

from pathlib import Path

import pytest

from support import COMMIT, RIGHT, SLEEP, VALIDATE, WRONG, in_every_mode, in_every_mode_host_first

ALL_EDIT_TYPES = (
    "rm -r docs && mkdir docs && echo new >docs/new; rm -r tests; echo file >tests; "
    "chmod +x answer; mv .gitignore ignore; ln -s answer link; "
    "mkdir -p 'd/é e'; echo x >'d/é e/-f,g:h'"
)
EXPECTED_FILES = ["answer", "d/é e/-f,g:h", "docs/new", "ignore", "link", "tests"]


@in_every_mode
def test_automatic_commit_includes_every_edit_type(project):
    result = project.run_race(
        "--select=best",
        unstaged=f"{RIGHT}; {ALL_EDIT_TYPES}",
        committed=f"{RIGHT}; {ALL_EDIT_TYPES}; {COMMIT}",
    )
    assert project.list_files(result["unstaged"].commit) == EXPECTED_FILES
    assert project.git("diff", result["unstaged"].commit, result["committed"].commit) == ""
    assert all(
        candidate.accepted and not candidate.retainedDirectory for candidate in result.candidates
    )


@pytest.mark.full
@in_every_mode
def test_uncommitted_changes_are_excluded_from_validation_and_restored(project):
    result = project.run_race(
        "--select=best",
        f"--validate={VALIDATE} && test ! -e extra && test -f docs/guide",
        invalid=f"{WRONG}; {COMMIT}; {RIGHT}",
        valid=f"{RIGHT}; {COMMIT}; {WRONG}; echo x >extra; rm docs/guide",
    )
    assert result.statuses == {"invalid": "rejected", "valid": "winner"}
    assert not result["invalid"].accepted
    worktree = project.at(Path(result.winner.retainedDirectory))
    assert worktree.git("status", "--porcelain").splitlines() == [
        " M answer",
        " D docs/guide",
        "?? extra",
    ]
    assert worktree.read("answer") == "wrong\n"


@in_every_mode_host_first
def test_edits_hidden_from_sandbox_git_fail_validation(project):
    first_commit = f"echo 1 >other; {COMMIT}"
    add_filter = "git config filter.x.clean 'sed s/r/l/'; echo '* filter=x' >.gitattributes"
    result = project.run_race(
        assumed=f"{first_commit}; git update-index --assume-unchanged answer; {RIGHT}",
        skipped=f"{first_commit}; git update-index --skip-worktree answer; {RIGHT}",
        filtered=f"{add_filter}; {RIGHT}; {COMMIT}",
        backdated=f"{first_commit}; cp -p answer $HOME/old; {RIGHT}; touch -r $HOME/old answer",
        status=1,
    )
    assert {candidate.reasonCode for candidate in result.candidates} == {"validation-failed"}


@in_every_mode_host_first
def test_head_that_does_not_descend_from_the_baseline_is_rejected(project):
    result = project.run_race(a=f"{RIGHT}; git commit -qa --amend -m other", status=1)
    assert "does not descend from the baseline" in result["a"].reason
    assert project.git("show", f"{result['a'].commit}:answer") == "right"


@pytest.mark.full
@in_every_mode
def test_commit_created_by_validation_is_revalidated(project, gate):
    reformat = f"cp formatted answer; date +%N >stamp; {COMMIT}"
    formatter = f"{gate.emit_signal('$SPECULATE_KEY')}; {VALIDATE} || exit; {reformat}"
    for fresh_option in ("--no-fresh", "--fresh"):
        result = project.run_race(
            fresh_option,
            "--select=best",
            f"--validate={formatter}",
            good=f"{RIGHT}; cp answer formatted",
            broken=f"{RIGHT}; echo wrong >formatted",
        )
        assert result.winner.key == "good"
        assert not result["broken"].accepted
        assert len(result.winner.result.commits) == 2
        assert project.git("rev-parse", result.winner.branch) == result.winner.commit
    assert gate.count("good") == 4


@in_every_mode_host_first
def test_stashes_and_side_branches_are_saved_as_refs(project):
    result = project.run_race(
        a=f"echo 1 >answer; git stash -q; echo 2 >answer; git stash -q; "
        f"git switch -qc idea; echo 3 >answer; {COMMIT}; git switch -q -; {RIGHT}"
    )
    ref_prefix = f"refs/outpost/attempts/{result.id}/a/1"
    assert [
        project.git("show", f"{ref_prefix}/{name}:answer")
        for name in ("stash/1", "stash/0", "heads/idea")
    ] == list("123")
    assert project.git("stash", "list") == ""
    assert project.git("branch", "--list", "idea") == ""


@pytest.mark.full
@in_every_mode
def test_worktree_is_retained_for_agent_files_but_not_validation_outputs(project):
    result = project.run_race(
        "--select=best",
        f"--validate=mkdir -p build; echo x >build/cache; {VALIDATE}",
        clean=RIGHT,
        ignored=f"{RIGHT}; mkdir build; echo x >build/notes",
    )
    assert result["clean"].retainedDirectory is None
    assert Path(result["ignored"].retainedDirectory, "build/notes").exists()
    assert project.run_race("--id=named", clean=RIGHT).winner.retainedDirectory


@in_every_mode_host_first
def test_retained_worktree_supports_git_commands(project, gate):
    edits = "rm -r docs && mkdir docs && echo new >docs/new; rm .gitignore; echo more >>answer"
    result = project.run_race(
        cancelled=f"echo 1 >first; {COMMIT}; {edits}; {gate.emit_signal('cancelled')}; {SLEEP}",
        right=f"{gate.await_signal('cancelled')}; {RIGHT}",
    )
    worktree = project.at(Path(result["cancelled"].retainedDirectory))
    expected = [" D .gitignore", " M answer", " D docs/guide", "?? docs/new"]
    assert worktree.git("status", "--porcelain", "-uall").splitlines() == expected
    assert "+more" in worktree.git("diff")
    assert worktree.read("first") == "1\n"
    assert worktree.git("branch", "--show-current") == result["cancelled"].branch

    assert project.run_cli("open", "cancelled").stdout == f"{worktree.path}\n"
    assert worktree.read("tests/test_a") == "a\n"
    assert not (worktree.path / "docs/guide").exists()
    assert worktree.git("status", "--porcelain", "-uall").splitlines() == expected
    assert project.at(Path(project.run_json("open", "right").path)).read("answer") == "right\n"


@pytest.mark.full
@in_every_mode
def test_validation_can_create_its_own_repositories(project):
    assert_separate_repository = 'test "$(git rev-parse --absolute-git-dir)" = "$(pwd -P)/.git"'
    nested = f'cd "$(mktemp -d)" && git init -q && {assert_separate_repository}'
    assert project.run_race(f"--validate={nested}", a=RIGHT).status == "winner"


@pytest.mark.full
@in_every_mode
def test_overlay_whiteout_markers_cannot_make_commit_and_files_differ(project):
    set_opaque_xattr = "import os; os.setxattr('docs', 'user.fuseoverlayfs.opaque', b'y')"
    result = project.run_race(
        "--select=best",
        "--validate=test -f docs/guide",
        named=f"{RIGHT}; touch docs/.wh.guide docs/.wh..wh..opq",
        forged=f'touch docs/new; python3 -c "{set_opaque_xattr}"',
    )
    assert {"docs/guide", "docs/.wh.guide", "docs/.wh..wh..opq"} <= set(
        project.list_files(result["named"].commit)
    )
    assert result["forged"].accepted == (
        "docs/guide" in project.list_files(result["forged"].commit)
    )


@pytest.mark.full
@in_every_mode
def test_failed_validation_lists_files_missing_from_the_commit(project):
    agent = f"{RIGHT}; {COMMIT}; touch forgotten; mkdir build; touch build/util"
    result = project.run_race("--validate=test -e forgotten", a=agent, status=1)
    assert "lacks forgotten, build/util" in result["a"].reason
