"""A race on the user's uncommitted changes, and the command that merges its winner."""

import pytest

from git_speculate.repo.repository import Repository
from git_speculate.repo.uncommitted_changes import create_snapshot_commit, read_checkout_status
from git_speculate.util.errors import SpeculateError
from support import RIGHT, mark_full, run_command

WINNER = "outpost/speculation/r/a"
LINES = "".join(f"{number}\n" for number in range(10))


def create_snapshot(project):
    repo = Repository(project.path)
    return create_snapshot_commit(repo, read_checkout_status(repo))


def run_shell(project, command, **options):
    return run_command("sh", "-ec", command, cwd=project.path, **options)


@pytest.fixture
def dirty_project(project):
    project.write({"answer": "mine\n", "tests/test_new": LINES, "build/out": "ignored\n"})
    (project.path / "docs/guide").unlink()
    return project


@pytest.fixture
def raced_project(dirty_project):
    """The winner changes the line that the user changed, and adds to the user's new file."""
    dirty_project.run_race("--id=r", "--dirty", a=f"{RIGHT}; echo end >>tests/test_new")
    dirty_project.run_cli("hook", "install")
    return dirty_project


def test_snapshot_contains_changes_and_leaves_the_checkout_unchanged(dirty_project):
    dirty_project.git("add", "answer")
    dirty_project.write({"answer": "edited again\n"})
    dirty_project.git("init", "nested")
    index = (dirty_project.path / ".git/index").read_bytes()
    status = dirty_project.git("--no-optional-locks", "status", "--porcelain", "--branch")
    commit = create_snapshot(dirty_project)
    assert (dirty_project.path / ".git/index").read_bytes() == index
    assert dirty_project.git("status", "--porcelain", "--branch") == status
    assert dirty_project.git("rev-parse", f"{commit}^") == dirty_project.git("rev-parse", "HEAD")
    assert dirty_project.list_files(commit) == [
        ".gitignore",
        "answer",
        "tests/test_a",
        "tests/test_new",
    ]
    assert dirty_project.git("show", f"{commit}:answer") == "edited again"
    assert create_snapshot(dirty_project) == commit


def test_snapshot_handles_file_and_directory_type_changes(project):
    run_shell(project, "rm -r answer docs; mkdir answer; echo x >answer/a; ln -s answer docs")
    assert project.list_files(create_snapshot(project)) == [
        ".gitignore",
        "answer/a",
        "docs",
        "tests/test_a",
    ]


def test_snapshot_of_a_clean_checkout_is_head(project):
    assert create_snapshot(project) == project.git("rev-parse", "HEAD")


def test_snapshot_rejects_an_oversized_file(project):
    run_shell(project, "truncate -s 4G dump")
    with pytest.raises(SpeculateError, match=r"dump is uncommitted and over 100\.0 MiB"):
        create_snapshot(project)


@pytest.mark.parametrize(
    ("intervening_command", "has_edited"),
    [
        ("true", False),
        *mark_full(
            ("true", True),
            ("git add -A", True),
            ("git commit -am 'Only the tracked files'", False),
            ("git add -A; git commit -m All", False),
            ("git add -A; git commit -m All", True),
            ("echo x >other; git add other; git commit -m Unrelated", False),
        ),
    ],
)
def test_merge_command_applies_the_changes_once(raced_project, intervening_command, has_edited):
    run_shell(raced_project, intervening_command)
    first_line = "start\n" if has_edited else ""
    raced_project.write({"tests/test_new": first_line + LINES, "notes": "not raced\n"})
    run_shell(raced_project, raced_project.run_json("check").mergeCommand)
    assert raced_project.read("answer") == "right\n"
    assert raced_project.read("tests/test_new") == f"{first_line}{LINES}end\n"
    assert not (raced_project.path / "docs/guide").exists()
    assert raced_project.git("status", "--porcelain") == "?? notes"
    raced_project.git("merge-base", "--is-ancestor", WINNER, "HEAD")


@pytest.mark.full
def test_stale_merge_command_fails_without_moving_head(raced_project):
    command = raced_project.run_json("check").mergeCommand
    head = raced_project.commit({})
    run_shell(raced_project, command, status=128)
    assert raced_project.git("rev-parse", "HEAD") == head


@pytest.mark.full
def test_guard_applies_to_the_merge_command(raced_project):
    command = raced_project.run_json("check").mergeCommand
    unvalidated_commit = raced_project.git(
        "commit-tree", "-m", "Late", "-p", WINNER, f"{WINNER}^{{tree}}"
    )
    raced_project.git("update-ref", f"refs/heads/{WINNER}", unvalidated_commit)
    assert "moved since it was validated" in run_shell(raced_project, command, status=128).stderr
    assert raced_project.read("answer") == "mine\n"


def test_guard_rejects_a_plain_merge(raced_project):
    assert (
        "merge them twice"
        in run_shell(raced_project, f"git merge --autostash {WINNER}", status=128).stderr
    )


@pytest.mark.full
def test_later_edit_to_a_line_changed_by_the_winner_conflicts(raced_project):
    raced_project.write({"answer": "second thoughts\n"})
    assert raced_project.run_json("check", status=1).conflicts == ["answer"]


@pytest.mark.full
def test_stashed_changes_block_the_merge(raced_project):
    raced_project.git("stash", "-u")
    assert "stashed or discarded" in raced_project.run_json("check", status=3).reason
    raced_project.git("merge", WINNER, status=128)
    raced_project.git("stash", "pop")
    assert raced_project.run_json("check").status == "clean"


@pytest.mark.full
def test_branch_without_the_snapshot_parent_blocks(raced_project):
    raced_project.git("switch", "-c", "other")
    raced_project.git("commit", "--amend", "-m", "Another first commit")
    raced_project.git("reflog", "expire", "--expire=now", "--all")
    assert "a commit that HEAD lacks" in raced_project.run_json("check", status=3).reason


@pytest.mark.full
def test_content_only_in_the_index_blocks(raced_project):
    run_shell(raced_project, "echo staged >notes; git add notes; echo later >notes")
    assert "staged version of notes" in raced_project.run_json("check", status=3).reason
