"""The commands `recover`, `resume`, `abort` and `start --id`."""

import json
import os
import shutil
import signal
import time
from datetime import datetime
from pathlib import Path

import pytest

import git_speculate
from git_speculate.sandboxes.host import HostProvider
from support import (
    COMMIT,
    RIGHT,
    ROOT,
    SLEEP,
    WRONG,
    find_processes,
    in_every_mode,
    in_plain,
    in_podman,
    mark_full,
    print_quota,
    print_usage,
    run_command,
    run_on_first_attempt,
    run_podman_service,
    wait_for_result,
    wait_until,
)


@pytest.fixture
def hang_once(gate):
    """A command that emits `ready` and hangs on its first attempt, and passes on the next."""
    work = f"echo 1 >first; {COMMIT}; echo draft >draft; {print_usage(output=5)}"
    return (
        run_on_first_attempt(f"{work}; {gate.emit_signal('ready')}; {SLEEP}")
        + f"; {print_usage(output=2)}; {RIGHT}"
    )


@pytest.mark.rootless
@in_every_mode
def test_agents_exit_with_the_coordinator_and_are_replayed(project, gate):
    sleep_argument = f"600.{os.getpid()}"
    work = f"echo 1 >first; {COMMIT}; echo draft >draft; {print_usage(output=5)}; "
    work += f"setsid sleep {sleep_argument} & sleep {sleep_argument}"
    coordinator = project.spawn_race(
        a=f"{run_on_first_attempt(work)}; {print_usage(output=2)}; {RIGHT}"
    )
    wait_until(
        lambda: (
            len(find_processes(sleep_argument)) == 2
            and project.run_json("show").usage.tokens.output
        )
    )
    coordinator.kill()
    wait_until(lambda: not find_processes(sleep_argument), 5)
    assert project.run_json("list")[0].status == "interrupted"
    assert project.run_json("show").status == "interrupted"
    assert "recover --resume" in project.expect_error("resume")
    assert "has not been recovered" in project.run_cli("clean").stdout

    project.run_cli("recover")
    result = project.run_json("resume")
    (first,) = result.previousAttempts
    prefix = f"outpost/speculation/{result.id}"
    assert first.status == "cancelled"
    assert first.branch == f"{prefix}/a/1"
    assert result.winner.branch == f"{prefix}/a/2"
    assert project.git("show", f"{first.branch}:first") == "1"
    assert "first" not in project.list_files(result.winner.commit)
    worktree = project.at(Path(first.retainedDirectory))
    assert worktree.git("status", "--porcelain", "--branch") == f"## {first.branch}\n?? draft"
    assert result.usage.attempts == 2
    assert result.usage.tokens.output == 7
    assert result.usage.tokens.complete is False


@pytest.mark.full
@in_every_mode
@pytest.mark.parametrize("command", ["open", "clean"])
def test_recovered_work_is_accessible_without_a_replay(project, hang_once, command):
    project.crash_race("--id=r", a=hang_once)
    assert "git speculate recover r" in project.expect_error("open", "a")
    assert "its work so far" in project.run_cli("diff", "a").stderr
    project.run_cli("recover")
    if command == "open":
        assert (
            project.at(Path(project.run_json("open", "a").path)).git("status", "--porcelain")
            == "?? draft"
        )
    else:
        assert project.git("show", f"{project.run_json('clean').saved[0].ref}:draft") == "draft"
    assert project.run_cli("diff", "a", "--name-only").stdout.split() == ["draft", "first"]
    assert project.run_json("show").usage.attempts == 1
    assert project.run_json("resume").winner.attempt == 2


@pytest.mark.full
def test_suspended_coordinator_still_owns_its_race(project, gate):
    arguments = project.build_start_arguments(
        "--id=r", a=f"{gate.emit_signal('ready')}; {gate.await_signal('go')}; {RIGHT}"
    )
    coordinator = project.spawn(*arguments, "--json")
    gate.wait("ready")
    coordinator.send_signal(signal.SIGSTOP)
    shown = project.run_json("show")
    assert shown.status == "running"
    assert shown["a"].status == "running"
    forced_recovery = ["recover", "--coordinator-stopped", "--revision", shown.revision]
    for command in (["recover"], forced_recovery, ["resume"], arguments, ["clean", "r"]):
        assert project.run_json(*command, status=2).error.code == "owned"
    coordinator.send_signal(signal.SIGCONT)
    gate.open("go")
    assert wait_for_result(coordinator).status == "winner"


@pytest.mark.full
def test_takeover_from_a_clone_requires_confirmation_and_fences_the_old_owner(
    project, gate, hang_once, tmp_path
):
    coordinator = project.spawn_race("--id=r", a=hang_once)
    gate.wait("ready")
    wait_until(lambda: project.run_json("show").usage.tokens.output)
    project.git("clone", project.path, tmp_path / "clone")
    clone = project.at(tmp_path / "clone")
    clone.git("fetch", "origin", "refs/outpost/*:refs/outpost/*")
    revision = clone.run_json("show").revision
    assert f"--coordinator-stopped --revision {revision}" in clone.expect_error("recover")
    stale_revision = clone.git("rev-parse", f"{revision}~")
    assert (
        clone.run_json(
            "recover", "--coordinator-stopped", "--revision", stale_revision, status=2
        ).error.code
        == "mismatch"
    )
    clone.run_cli("recover", "--coordinator-stopped", "--revision", revision)
    assert clone.run_json("resume", status=2).error.code == "untrusted"
    assert clone.run_json("resume", "--sandbox=none").winner.attempt == 2

    clone.git("push", "origin", "refs/outpost/races/r")
    coordinator.terminate()
    assert wait_for_result(coordinator, 2).error.code == "owned"
    assert project.git("rev-parse", "refs/outpost/races/r") == clone.git(
        "rev-parse", "refs/outpost/races/r"
    )


def test_candidate_accepted_before_a_crash_wins_without_a_rerun(project, gate, hang_once):
    score = "--score=test $SPECULATE_KEY = done && echo 9 || echo 1"
    coordinator = project.spawn_race(
        score, done=f"{gate.emit_signal('done')}; {RIGHT}", interrupted=hang_once
    )
    gate.wait("ready")
    wait_until(lambda: project.run_json("show")["done"].accepted)
    coordinator.kill()
    coordinator.wait()
    result = project.run_json("recover", "--resume")
    assert result.winner.key == "done"
    assert result.winner.score == 9
    assert gate.count("done") == 1
    assert result["interrupted"].attempt == 2
    assert result["interrupted"].accepted is True


def test_aborted_race_can_be_resumed(project, gate, hang_once):
    race_id = project.run_cli(
        *project.build_start_arguments("--detach", a=hang_once)
    ).stdout.strip()
    gate.wait("ready")
    assert project.run_json("abort", race_id).status == "aborted"
    assert "is not running" in project.expect_error("abort")
    assert project.run_json("resume", race_id[:4]).winner.attempt == 2


@pytest.mark.full
def test_named_race_is_reentrant(project, gate):
    command = f"{gate.emit_signal('ran')}; {RIGHT}"
    first = project.run_race("Task", "--id=r", a=command)
    project.commit({"answer": "mine\n"})
    second = project.run_race("Task", "--id=r", a=command)
    assert second.winner == first.winner
    assert gate.count("ran") == 1
    assert second.host.changed
    assert second.integration.status == "conflict"

    differences = {
        "brief": ["Other"],
        "validation": ["Task", "--validate=true"],
        "budget": ["Task", "--attempts=9"],
        "version": ["Task", "--race-version=2"],
        "provider": ["Task", "--sandbox=podman"],
        "candidates": ["Task", "-c", "b=true"],
    }
    for name, options in differences.items():
        error = project.run_race("--id=r", *options, a=command, status=2).error
        assert error.code == "mismatch"
        assert name in error.message
    assert "owner" not in json.loads(project.git("show", "refs/outpost/races/r:state.json"))


@pytest.mark.full
def test_start_rejects_an_interrupted_race(project, hang_once):
    project.crash_race("--id=r", a=hang_once)
    assert (
        "git speculate recover --resume r"
        in project.run_race("--id=r", a=hang_once, status=2).error.message
    )
    project.run_cli("recover")
    assert (
        "git speculate resume r" in project.run_race("--id=r", a=hang_once, status=2).error.message
    )


def test_only_quota_limited_candidates_are_rerun(project, gate):
    candidates = {
        "wrong": f"{gate.emit_signal('wrong')}; {WRONG}",
        "limited": f"{run_on_first_attempt(print_quota())}; {RIGHT}",
    }
    assert project.run_race("--id=r", **candidates, status=4).status == "quota"
    result = project.run_race("--id=r", **candidates)
    assert result.winner.attempt == 2
    assert gate.count("wrong") == 1
    assert result.previousAttempts[0].status == "quota"


@pytest.mark.full
def test_resume_can_wait_for_the_quota_reset(project):
    # The agent computes the reset time, so that the race's startup does not use up the delay.
    fail_with_quota = print_quota("'$(date -u -d '+6 seconds' +%FT%TZ)'")
    result = project.run_race(
        a=f"{run_on_first_attempt(fail_with_quota)}; date +%s >when; {RIGHT}", status=4
    )
    reset_time = datetime.fromisoformat(result.quota.resetAt)
    assert "resuming in" in project.run_cli("resume", "--wait").stderr
    assert (
        int(project.git("show", f"{project.run_json('show').winner.commit}:when"))
        >= reset_time.timestamp()
    )


@pytest.mark.full
def test_raising_an_exhausted_budget_is_recorded(project):
    candidates = {"a": run_on_first_attempt(f"{print_usage(output=10)}; {SLEEP}") + f"; {RIGHT}"}
    project.run_race("--id=r", "--attempts=1", "--tokens=output=10", **candidates, status=3)
    assert project.run_json("resume", status=3).usage.attempts == 1
    assert "higher total" in project.expect_error("resume", "--tokens=output=5")
    assert "attempts budget" in project.run_json("resume", "--tokens=output=20", status=3).error
    assert project.run_json("resume", "--attempts=2").winner.attempt == 2
    assert project.git("log", "--format=%B", "refs/outpost/races/r").count("raised budget") == 2


@pytest.mark.full
@in_podman
def test_recovery_tolerates_stale_locks_and_a_deleted_worktree(project, hang_once):
    coordinator = project.spawn_race("--id=r", a=hang_once)
    project.gate.wait("ready")
    wait_until(lambda: project.run_json("show").baselineCheck)
    coordinator.kill()
    wait_until(lambda: not project.list_containers())
    project.write(
        {".git/refs/outpost/races/r.lock": "", ".git/refs/heads/outpost/speculation/r/a.lock": ""}
    )
    shutil.rmtree(project.run_json("show")["a"].directory)
    result = project.run_json("recover", "--resume")
    assert result.winner.attempt == 2
    assert project.git("show", f"{result.previousAttempts[0].branch}:first") == "1"


@pytest.mark.full
@in_every_mode
def test_concurrent_git_gc_loses_no_work(project, gate):
    work = f"echo $SPECULATE_KEY >own; {RIGHT}; {COMMIT}; echo $SPECULATE_KEY >draft"
    coordinator = project.spawn_race("--select=best", "-j2", **dict.fromkeys("abcd", work))
    while coordinator.poll() is None:
        project.git("gc", "--prune=now", status=None)
        project.git("worktree", "prune")
        time.sleep(0.1)
    result = wait_for_result(coordinator)
    project.git("fsck", "--strict")
    for candidate in result.candidates:
        assert candidate.accepted, candidate.reason
        assert project.git("show", f"{candidate.branch}:own") == candidate.key
        assert Path(candidate.retainedDirectory, "draft").read_text() == f"{candidate.key}\n"


@pytest.mark.full
@in_plain
def test_podman_service_crash_fails_the_attempt_and_resume_replays_it(project, gate, hang_once):
    with run_podman_service() as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINER_HOST", url)
        coordinator = project.spawn_race(a=hang_once)
        gate.wait("ready")
    result = wait_for_result(coordinator, 1)
    assert result["a"].status == "failed"
    assert result["a"].cleanup == "pending"
    assert result["a"].resourceId.startswith("speculate-")
    assert "lost the sandbox" in result["a"].reason
    result = project.run_json("recover", "--resume")
    assert result.winner.attempt == 2
    assert Path(result.previousAttempts[0].retainedDirectory, "draft").exists()


@pytest.mark.rootful
def test_full_disk_loses_no_work(empty_project, gate, hang_once):
    empty_project.path.mkdir()
    run_command("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", empty_project.path)
    try:
        project = empty_project.at(empty_project.path / "project").init()
        coordinator = project.spawn_race(a=hang_once)
        gate.wait("ready")
        run_command("dd", "if=/dev/zero", f"of={empty_project.path}/filler", status=1)
        coordinator.terminate()
        error = wait_for_result(coordinator, 2).error
        assert "No space left on device" in error.message
        assert "recover --resume" in error.message
        (empty_project.path / "filler").unlink()
        result = project.run_json("recover", "--resume")
        assert result.winner.attempt == 2
        assert Path(result.previousAttempts[0].retainedDirectory, "draft").exists()
        project.git("fsck", "--strict")
    finally:
        run_command("umount", "--lazy", empty_project.path)


@pytest.mark.parametrize(
    ("state", "hint"),
    [("{", "git update-ref"), *mark_full(('{"format": 3}', "upgrade git-speculate"))],
)
def test_unreadable_state_is_reported_and_not_modified(project, state, hint):
    project.run_race("--id=good", a=RIGHT)
    blob = project.git("hash-object", "-w", "--stdin", input=state)
    commit = project.git(
        "commit-tree", "-m", "x", project.git("mktree", input=f"100644 blob {blob}\tstate.json\n")
    )
    project.git("update-ref", "refs/outpost/races/bad", commit)
    for command in ("show", "recover", "resume", "clean"):
        assert hint in project.expect_error(command, "bad")
    list_process = project.run_cli("list")
    assert "good" in list_process.stdout
    assert hint in list_process.stderr
    assert project.git("rev-parse", "refs/outpost/races/bad") == commit


@pytest.mark.full
@pytest.mark.parametrize("fixture_name", ["format-1", "format-2"])
def test_races_stored_by_a_release_load_completely(empty_project, fixture_name):
    fixture = ROOT / "tests/fixtures" / fixture_name
    run_command(
        "git", "clone", "--mirror", fixture.with_suffix(".bundle"), empty_project.path / ".git"
    )
    empty_project.git("config", "core.bare", "false")
    empty_project.git("switch", "--force", "main")
    for expected in json.loads(fixture.with_suffix(".json").read_text()):
        shown = empty_project.run_json("show", expected["id"])
        assert {name: shown.get(name) for name in expected} == expected
    revision = empty_project.run_json("show", "interrupted").revision
    empty_project.run_cli("recover", "interrupted", "--coordinator-stopped", "--revision", revision)
    assert empty_project.run_json("resume", "interrupted", "--sandbox=none").winner.attempt == 2


@pytest.mark.parametrize("sandboxes_expire", [False, True])
def test_recover_removes_only_expiring_sandboxes(project, hang_once, monkeypatch, sandboxes_expire):
    project.crash_race("--id=r", a=hang_once)
    removed_names = []
    monkeypatch.setattr(HostProvider, "remove", lambda _, name: removed_names.append(name))
    if sandboxes_expire:
        monkeypatch.setattr(HostProvider, "sandboxes_expire", True, raising=False)
    git_speculate.recover_speculation("r", repo=project.path)
    assert bool(removed_names) == sandboxes_expire
