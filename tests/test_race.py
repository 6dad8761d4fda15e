"""The lifecycle of a race, from `start` to the result."""

import signal
from pathlib import Path

import pytest

from support import (
    COMMIT,
    RIGHT,
    SLEEP,
    VALIDATE,
    WRONG,
    find_processes,
    in_every_mode,
    in_every_mode_host_first,
    in_plain,
    mark_full,
    print_quota,
    print_usage,
    wait_for_result,
    wait_until,
)


@pytest.mark.rootless
@in_every_mode
def test_first_passing_candidate_wins_and_merges(project, gate):
    baseline = project.git("rev-parse", "HEAD")
    coordinator = project.spawn_race(
        "Fix the answer",
        "-j3",
        f"--validate={VALIDATE} || {{ echo expected right; exit 1; }}",
        wrong=WRONG,
        slow=f"echo draft >draft; {gate.emit_signal('started')}; {SLEEP}",
        right=f"{gate.await_signal('go')}; {RIGHT}; {print_usage(input=5, output=7)}",
    )
    gate.wait("started")
    wait_until(lambda: project.run_json("show")["wrong"].status == "rejected")
    gate.open("go")
    result = wait_for_result(coordinator)
    assert result.status == "winner"
    assert result.baseline == baseline
    assert result.statuses == {"wrong": "rejected", "slow": "cancelled", "right": "winner"}
    assert result["wrong"].reason == "validation exited with status 1\nexpected right"
    assert Path(result["slow"].retainedDirectory, "draft").read_text() == "draft\n"
    assert result.winner.retainedDirectory is None
    assert not Path(result.winner.directory).exists()
    assert result.winner.result.commits == [
        {"oid": result.winner.commit, "subject": "Update answer"}
    ]
    assert result.usage == {
        "attempts": 3,
        "tokens": {"input": 5, "cached": 0, "cacheCreated": 0, "output": 7, "complete": False},
    }
    assert result.host.changed is False
    assert result.host.before == result.host.after
    assert result.integration.status == "clean"
    assert result.integration.candidateCommit == result.winner.commit
    assert project.list_containers() == []
    assert project.git("status", "--porcelain") == ""

    assert result.integration.mergeCommand == f"git merge outpost/speculation/{result.id}/right"
    project.git(*result.integration.mergeCommand.split()[1:])
    assert project.read("answer") == "right\n"
    note = project.git("log", "-1", "--notes=outpost", "--format=%N").splitlines()
    assert {f"Race: {result.id}", "Key: right", "Verdict: winner"} <= set(note)
    project.git("fsck", "--strict")


@in_every_mode_host_first
def test_candidate_receives_its_brief_and_environment_variables(project):
    brief = 'It\'s $(touch x) `y` "quoted" \\n %s é\nsecond line'
    variables = "$SPECULATE_RACE $SPECULATE_KEY $SPECULATE_ATTEMPT $SPECULATE_BASELINE"
    result = project.run_race(brief, a=f"cat >brief; echo {variables} >names; {RIGHT}")
    assert project.git("show", f"{result.winner.commit}:brief") == brief
    assert (
        project.git("show", f"{result.winner.commit}:names") == f"{result.id} a 1 {result.baseline}"
    )


@pytest.mark.full
@in_plain
def test_maximum_size_brief_is_not_truncated(project, tmp_path):
    (tmp_path / "brief").write_text("'x\n" * 349_525)
    result = project.run_race("-F", tmp_path / "brief", a=f"wc -c >size; {RIGHT}")
    assert project.git("show", f"{result.winner.commit}:size") == "1048575"


def test_waiting_candidates_are_skipped_after_a_win(project):
    result = project.run_race("-j1", a=RIGHT, b=RIGHT)
    assert result.statuses == {"a": "winner", "b": "skipped"}
    assert result.usage.attempts == 1


@in_every_mode_host_first
def test_only_exit_status_zero_passes(project):
    result = project.run_race(
        "--timeout=3s",
        "--idle-timeout=1s",
        "--validate=case $SPECULATE_KEY in signalled) kill -TERM $$;; "
        "late) sleep 600;; missing) nonesuch;; esac",
        signalled=RIGHT,
        late=RIGHT,
        missing=RIGHT,
        crashed=f"{RIGHT}; echo it broke >&2; exit 3",
        silent=f"{RIGHT}; {SLEEP}",
        idle="true",
        status=1,
    )
    assert result.status == "no-winner"
    assert not any(candidate.accepted for candidate in result.candidates)
    assert "killed by SIGTERM" in result["signalled"].reason
    assert "timed out after 3s" in result["late"].reason
    assert "a program is missing" in result["missing"].reason
    assert "--idle-timeout" in result["silent"].reason
    assert result["idle"].reason == "it made no change"
    assert result["crashed"].status == "failed"
    assert result["crashed"].error == "the command exited with status 3\nit broke"
    assert Path(result["crashed"].retainedDirectory, "answer").read_text() == "right\n"


@in_every_mode
def test_agent_background_processes_are_killed_before_validation(project, gate):
    late_write = f"{gate.await_signal('validating-a')}; {WRONG}; {gate.emit_signal('survived')}"
    result = project.run_race(
        f"--validate={gate.emit_signal('validating-$SPECULATE_KEY')}; sleep 0.5; {VALIDATE}",
        a=f"{RIGHT}; setsid sh -c '{late_write}' & sleep 600.1 & (setsid sleep 600.1 &)",
    )
    assert result.status == "winner"
    assert gate.count("survived") == 0
    assert not find_processes("600.1")


def test_best_selects_the_highest_finite_score(project):
    scores = {
        "low": "1",
        "high": "2.5",
        "tied": "2.5",
        "infinite": "inf",
        "words": "many",
        "broken": "9",
    }
    result = project.run_race(
        "--score=echo noise; cat score; test $SPECULATE_KEY != broken",
        **{key: f"{RIGHT}; echo {score} >score" for key, score in scores.items()},
    )
    assert result.winner.key == "high"
    assert result.winner.score == 2.5
    assert [
        (candidate.status, candidate.accepted)
        for candidate in result.candidates
        if candidate.key != "high"
    ] == [*[("rejected", True)] * 2, *[("failed", False)] * 3]
    assert "not a finite number" in result["infinite"].reason


@pytest.mark.full
def test_best_without_a_scorer_selects_the_smallest_diff(project):
    result = project.run_race(
        "--select=best",
        long=f"{RIGHT}; seq 9 >x",
        binary=f"{RIGHT}; head -c 9999 /dev/zero >x",
        short=f"sleep 0.5; {RIGHT}",
    )
    assert result.winner.key == "short"
    assert result["long"].changes == {"files": 2, "added": 10, "deleted": 1, "tests": []}


def test_quota_result_reports_the_earliest_reset(project):
    result = project.run_race(
        a=print_quota(),
        b=print_quota("2031-01-01T12:00:00Z"),
        c=print_quota("2031-01-01T13:00:00+02:00"),
        d=WRONG,
        status=4,
    )
    assert result.statuses == {"a": "quota", "b": "quota", "c": "quota", "d": "rejected"}
    assert result.status == "quota"
    assert result.quota == {"message": "limit reached", "resetAt": "2031-01-01T11:00:00Z"}


def test_quota_message_is_ignored_when_the_agent_succeeds(project):
    assert project.run_race(a=f"{RIGHT}; ({print_quota()}); true").status == "winner"


@in_every_mode
@pytest.mark.parametrize("signal_number", [signal.SIGINT, *mark_full(signal.SIGTERM)])
def test_signal_aborts_the_race_and_retains_work(project, gate, signal_number):
    coordinator = project.spawn_race(
        a=f"{WRONG}; {COMMIT}; echo draft >draft; {gate.emit_signal('ready')}; sleep 600.2"
    )
    gate.wait("ready")
    coordinator.send_signal(signal_number)
    result = wait_for_result(coordinator, 130)
    assert result.status == "aborted"
    assert result["a"].status == "cancelled"
    assert result["a"].cleanup == "done"
    assert project.git("show", f"{result['a'].branch}:answer") == "wrong"
    assert (
        project.at(Path(result["a"].retainedDirectory)).git("status", "--porcelain") == "?? draft"
    )
    assert project.list_containers() == []
    assert not find_processes("600.2")


def test_aborted_race_selects_no_winner(project, gate):
    coordinator = project.spawn_race(
        "--select=best", a=RIGHT, b=f"{gate.emit_signal('ready')}; {SLEEP}"
    )
    gate.wait("ready")
    wait_until(lambda: project.run_json("show")["a"].accepted)
    assert project.run_json("abort").status == "aborted"
    assert wait_for_result(coordinator, 130).winner is None


def test_checkout_change_during_the_race_is_reported(project, gate):
    project.write({"docs/guide": "draft 1\n"})
    coordinator = project.spawn_race(
        a=f"{gate.emit_signal('ready')}; {gate.await_signal('go')}; {RIGHT}; cp docs/guide seen"
    )
    gate.wait("ready")
    project.write({"docs/guide": "draft 2\n"})
    gate.open("go")
    stdout, stderr = coordinator.communicate()
    result = project.run_json("show")
    assert "your uncommitted changes are not in the race" in stderr
    assert result.id in stdout
    assert result.host.changed
    assert result.host.before.dirty
    assert result.integration.status == "clean"
    assert project.git("show", f"{result.winner.commit}:seen") == "guide"
    assert project.read("docs/guide") == "draft 2\n"


@pytest.mark.full
def test_concurrent_races_lose_no_state_or_notes(project, gate):
    candidates = {
        f"c{n}": f"{gate.await_signal('go')}; {RIGHT}; echo $SPECULATE_RACE {n} >x"
        for n in range(3)
    }
    coordinators = [project.spawn_race("--select=best", **candidates) for _ in range(3)]
    gate.open("go")
    results = [wait_for_result(coordinator) for coordinator in coordinators]
    assert {race.id for race in project.run_json("list")} == {result.id for result in results}
    noted_commits = {
        line.split()[1] for line in project.git("notes", "--ref=outpost", "list").splitlines()
    }
    assert noted_commits == {
        candidate.commit for result in results for candidate in result.candidates
    }
    assert len(noted_commits) == 9


def test_excessive_output_is_truncated_with_a_marker(project):
    result = project.run_race(
        a=f"head -c 3000000 /dev/zero | tr '\\0' x; echo; "
        f"yes | head -c 30000000; echo last; {RIGHT}"
    )
    log = project.run_cli("logs", "a").stdout
    assert result.status == "winner"
    assert len(log) < 17 << 20
    assert "[the rest of this line was cut]" in log
    assert "bytes were cut here]" in log
    assert "\nlast\n" in log
