"""Detection of a winner that was merged, squashed or cherry-picked."""

import pytest

from git_speculate.repo.merge.merged_races import find_merged_race_ids
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import load_all_races
from support import COMMIT, RIGHT, run_command

WINNER = "outpost/speculation/r/a"
LINES = "".join(f"{number}\n" for number in range(20))


def get_merged_race_ids(project):
    repo = Repository(project.path)
    stored_races, _ = load_all_races(repo)
    return find_merged_race_ids(repo, [stored_race.race for stored_race in stored_races])


@pytest.fixture
def raced_project(project):
    project.commit({"long": LINES})
    project.run_race(
        "--id=r", a=f"{RIGHT}; {COMMIT}; echo end >>long; git rm -q docs/guide; {COMMIT}"
    )
    return project


def test_merge_squash_and_cherry_pick_are_detected(raced_project):
    raced_project.run_race("--id=other", a=f"{RIGHT}; echo another end >>long")
    baseline = raced_project.git("rev-parse", "HEAD")
    merge_commands = [
        f"git merge {WINNER}",
        f"git merge --squash {WINNER} && git commit -m Squashed",
        f"git cherry-pick {baseline}..{WINNER}",
    ]
    for intervening_files in ({"unrelated": "x\n"}, {"long": f"start\n{LINES}"}):
        for merge_command in merge_commands:
            raced_project.git("reset", "--hard", baseline)
            raced_project.commit(intervening_files)
            assert get_merged_race_ids(raced_project) == set(), (intervening_files, merge_command)
            run_command("sh", "-c", merge_command, cwd=raced_project.path)
            raced_project.commit({"answer": "later\n", "long": "later\n"})
            assert get_merged_race_ids(raced_project) == {"r"}, (intervening_files, merge_command)


@pytest.mark.full
def test_squash_with_additional_files_is_detected(raced_project):
    raced_project.git("merge", "--squash", WINNER)
    raced_project.commit({"CHANGELOG": "x\n"})
    assert get_merged_race_ids(raced_project) == {"r"}


def test_partial_cherry_pick_is_not_merged(raced_project):
    raced_project.git("cherry-pick", f"{WINNER}~")
    assert get_merged_race_ids(raced_project) == set()


def test_detached_checkout_of_the_winner_is_not_merged(raced_project):
    raced_project.git("switch", "--detach", WINNER)
    assert get_merged_race_ids(raced_project) == set()


@pytest.mark.full
def test_merge_into_the_start_branch_is_detected_from_another_branch(raced_project):
    raced_project.git("merge", WINNER)
    raced_project.git("switch", "-c", "older", "HEAD~2")
    assert get_merged_race_ids(raced_project) == {"r"}


@pytest.mark.full
def test_identical_change_before_the_baseline_is_not_merged(raced_project):
    raced_project.commit({"answer": "right\n"})
    raced_project.commit({"answer": "none\n"})
    raced_project.run_race("--id=again", a=RIGHT)
    assert get_merged_race_ids(raced_project) == set()
