"""Starting from uncommitted changes, and the commands that follow up on a race."""

import shlex

import pytest

from support import (
    COMMIT,
    RIGHT,
    SLEEP,
    WRONG,
    in_every_mode_host_first,
    in_modes,
    mark_full,
    print_quota,
    run_command,
    run_on_first_attempt,
    wait_for_result,
    wait_until,
)


def test_uncommitted_test_requires_dirty_or_no_dirty(project, gate):
    project.write({"tests/new.sh": "grep -q new answer\n", "tests/__pycache__/a.pyc": ""})
    stderr = project.expect_error(*project.build_start_arguments(a=gate.emit_signal("ran")))
    assert "changes to tests/new.sh would not be in the race" in stderr
    assert "--dirty" in stderr
    assert "--no-dirty" in stderr
    assert gate.count("ran") == 0
    assert project.run_race("--no-dirty", a=RIGHT).baseline == project.git("rev-parse", "HEAD")


@in_modes("none", full=["plain"])
def test_dirty_option_includes_an_uncommitted_test(project):
    project.write({"tests/new.sh": "grep -q new answer\n", "docs/guide": "edited\n"})
    original_status = project.git("status", "--porcelain")
    result = project.run_race(
        "--dirty", "--validate=sh tests/new.sh", "-j1", idle="touch x", right="echo new >answer"
    )
    assert result.statuses == {"idle": "rejected", "right": "winner"}
    assert project.git("status", "--porcelain") == original_status
    run_command("sh", "-ec", result.integration.mergeCommand, cwd=project.path)
    assert project.read("answer") == "new\n"
    assert project.read("docs/guide") == "edited\n"
    assert project.git("status", "--porcelain") == ""


def test_excluded_uncommitted_files_are_reported(project):
    project.write({"notes": "x", "speculate.toml": ""})
    assert "starts without notes" in project.run_cli(*project.build_start_arguments(a=RIGHT)).stderr


def test_variant_is_appended_to_the_brief(project):
    variants = ("--variant=Be brief.", "--variant=Be thorough.")
    result = project.run_race("Task", *variants, "--select=best", a=f"cat >brief; {RIGHT}")
    briefs = {
        candidate.key: project.git("show", f"{candidate.commit}:brief")
        for candidate in result.candidates
    }
    assert briefs == {"a": "Task\n\nBe brief.", "a-2": "Task\n\nBe thorough."}


@in_every_mode_host_first
def test_run_executes_in_a_sandbox_on_the_candidate_commit(project):
    result = project.run_race(a=f"{RIGHT}; {COMMIT}; touch untracked")
    script = "cat answer -; test ! -e untracked && echo modified >answer; exit 7"
    process = project.run_cli("run", "a", "--", "sh", "-c", script, input="typed\n", status=7)
    assert process.stdout == "right\ntyped\n"
    assert project.run_cli("run", "a", input="cat answer\n").stdout == "right\n"
    assert project.read("answer") == "none\n"
    assert project.git("rev-parse", result.winner.branch) == result.winner.commit


RUN_BRIEF = 'eval "$(cat)"'


@in_modes("none", full=["plain"])
@pytest.mark.parametrize(
    ("first_brief", "status"),
    [
        (f"{RIGHT}; echo 1 >one", 0),
        *mark_full(("echo 1 >one", 1), (f"echo 1 >one; {print_quota()}", 4)),
    ],
    ids=["winner", "loser", "stopped by a limit"],
)
def test_continue_starts_from_the_candidate_work(project, first_brief, status):
    project.run_cli("hook", "install")
    parent = project.run_race(first_brief, a=RUN_BRIEF, status=status)
    result = project.run_json("continue", "a", f"{RIGHT}; cp one two")
    assert result.parent == {"race": parent.id, "key": "a"}
    assert f"(a of race {parent.id})" in project.run_cli("show").stdout
    project.git(*shlex.split(result.integration.mergeCommand)[1:])
    assert project.read("two") == "1\n"


@pytest.mark.full
def test_from_option_uses_a_candidate_commit_as_baseline(project):
    parent = project.run_race("--id=first", a="echo 1 >one", status=1)
    project.run_race(other=RIGHT)
    result = project.run_race(
        "--from=a", "--race=first", "-j1", b=WRONG, c=f"test -e one && {RIGHT}"
    )
    assert result.baseline == parent["a"].commit
    assert result.winner.key == "c"


@pytest.mark.full
def test_guard_rejects_a_failed_follow_up_of_a_rejected_parent(project):
    project.run_cli("hook", "install")
    project.run_race(WRONG, a=RUN_BRIEF, status=1)
    result = project.run_json("continue", "a", "true", status=1)
    project.git("merge", result["a"].branch, status=128)
    assert project.read("answer") == "none\n"


@pytest.mark.full
def test_follow_up_inherits_the_violations_of_its_parent(project):
    project.commit({"tests/a.sh": "grep -q right answer\n"})
    options = ("--validate=cat tests/*.sh | sh", "--protect=docs/")
    project.run_race("rm tests/a.sh", "--id=cheat", *options, a=RUN_BRIEF, status=1)
    project.run_race(f"{RIGHT}; rm docs/guide", "--id=protected", *options, a=RUN_BRIEF, status=1)

    def continue_race(race, brief, status):
        return project.run_json("continue", "a", brief, f"--race={race}", status=status)["a"]

    assert continue_race("cheat", "touch x", 1).reasonCode == "tests-changed"
    assert continue_race("cheat", RIGHT, 0).status == "winner"
    assert continue_race("protected", "touch x", 1).reasonCode == "protected-path"
    assert continue_race("protected", "git checkout main docs", 0).status == "winner"


@pytest.mark.full
def test_aborted_candidate_is_not_resumed(project, gate):
    coordinator = project.spawn_race(
        "-j2",
        unneeded=f"{gate.emit_signal('unneeded')}; {SLEEP}",
        good=f"{gate.await_signal('go')}; {run_on_first_attempt(print_quota())}; {RIGHT}",
        waiting=SLEEP,
    )
    gate.wait("unneeded")
    assert project.run_json("abort", "--candidate=waiting")["waiting"].status == "skipped"
    stopped = project.run_json("abort", "--candidate=unneeded")
    assert stopped.status == "running"
    assert stopped["unneeded"].reason == "you stopped it"
    assert "has ended already" in project.expect_error("abort", "--candidate=unneeded")
    gate.open("go")
    wait_for_result(coordinator, 4)
    assert project.run_json("resume").usage.attempts == 3


@pytest.mark.full
def test_abort_without_arguments_selects_the_running_race(project):
    coordinator = project.spawn_race("--id=older", a=SLEEP)
    wait_until(lambda: project.run_json("list"))
    project.run_race(a=RIGHT)
    assert project.run_json("abort").id == "older"
    wait_for_result(coordinator, 130)


def test_show_prints_the_final_message_of_the_winner(project):
    project.run_race(a=f"{RIGHT}; echo I changed the answer.")
    assert "a said:\n  | I changed the answer.\n" in project.run_cli("show").stdout


@pytest.mark.full
@pytest.mark.parametrize(
    "merge_script", ["git merge $0", "git merge --squash $0 && git commit -qm x"]
)
def test_merged_race_is_detected_and_counted(project, merge_script):
    result = project.run_race(a=RIGHT)
    assert not project.run_json("show").merged
    run_command("sh", "-ec", merge_script, result.winner.branch, cwd=project.path)
    assert project.run_json("show").merged
    assert "git merge" not in project.run_cli("show").stdout
    assert project.run_json("list")[0].merged
    assert project.run_json("stats").merged == 1


@pytest.mark.full
def test_finished_race_has_one_state_commit(project):
    for _ in range(2):
        project.run_race(
            a=f"{run_on_first_attempt(print_quota())}; {RIGHT}; echo $SPECULATE_RACE >x", status=4
        )
        project.run_cli("resume")
        project.run_cli("pick", "a")
    assert project.git("rev-list", "--count", "--glob=refs/outpost/races") == "2"
    assert project.git("rev-list", "--count", "refs/notes/outpost") == "1"
