"""A slow or disconnected consumer of a race's output does not block the race."""

import signal
import subprocess
import threading

import pytest

from git_speculate import CandidateSpec, speculate
from support import RIGHT, SLEEP, VALIDATE, print_usage, run_command, wait_for_result, wait_until


def spawn_race_with_full_pipe(project, *options, **candidates):
    """Start a race whose events go into a pipe that is already full."""
    arguments = project.build_start_arguments("--events", *options, **candidates)
    fill_pipe = (
        "python3 -c 'import fcntl, os; os.write(1, bytes(fcntl.fcntl(1, fcntl.F_GETPIPE_SZ)))'"
    )
    command = ["sh", "-c", f'{fill_pipe}; exec git-speculate "$@"', "sh", *arguments]
    project.children.append(subprocess.Popen(command, cwd=project.path, stdout=subprocess.PIPE))
    return project.children[-1]


@pytest.mark.parametrize("stop_method", ["Ctrl-C", "abort"])
def test_race_can_be_stopped_while_stdout_is_blocked(project, gate, stop_method):
    coordinator = spawn_race_with_full_pipe(project, a=f"{gate.emit_signal('ready')}; {SLEEP}")
    gate.wait("ready")
    if stop_method == "abort":
        project.run_cli("abort")
    else:
        coordinator.send_signal(signal.SIGINT)
    assert coordinator.wait(60) == 130
    assert project.run_json("show").status == "aborted"


def test_budget_is_enforced_while_stdout_is_blocked(project):
    coordinator = spawn_race_with_full_pipe(
        project, "--tokens=output=5", a=f"{print_usage(output=9)}; {SLEEP}"
    )
    wait_until(lambda: [race.status for race in project.run_json("list")] == ["budget-exhausted"])
    assert b'"type":"result"' in coordinator.stdout.read().splitlines()[-1]


def test_blocked_listener_does_not_block_the_race_or_lose_events(project):
    events = []

    def record_event(event):
        if not events:
            wait_until(lambda: project.run_json("show").status == "winner")
        events.append(event)

    result = speculate(
        repo=project.path,
        candidates=[CandidateSpec("a", command=RIGHT)],
        validate=VALIDATE,
        sandbox="none",
        on_event=record_event,
        signal=threading.Event(),
    )
    assert events[-1].result == result


def test_closed_stdout_does_not_affect_the_race_or_exit_status(project, gate):
    coordinator = project.spawn(
        *project.build_start_arguments("--events", a=f"{gate.await_signal('go')}; {RIGHT}")
    )
    coordinator.stdout.readline()
    coordinator.stdout.close()
    gate.open("go")
    assert coordinator.wait(60) == 0
    assert "Traceback" not in coordinator.stderr.read()


def test_enospc_on_stdout_is_an_error_and_the_result_is_stored(project):
    command = ["sh", "-c", 'git speculate "$@" --json >/dev/full', "sh"]
    completed = run_command(
        *command, *project.build_start_arguments(a=RIGHT), cwd=project.path, status=2
    )
    assert "No space left on device" in completed.stderr
    assert "Traceback" not in completed.stderr
    assert project.run_json("show").status == "winner"


@pytest.mark.full
@pytest.mark.parametrize("mode", ["layered"])
def test_concurrent_races_share_one_setup_run(project, gate):
    setup = f"--setup={gate.emit_signal('$SPECULATE_KEY')}; {gate.await_signal('go')}"
    coordinators = [
        project.spawn_race(setup, "--setup-input=docs/guide", a=RIGHT) for _ in range(3)
    ]
    wait_until(lambda: len(project.run_json("list")) == 3)
    gate.open("go")
    assert [wait_for_result(coordinator).status for coordinator in coordinators] == ["winner"] * 3
    assert gate.count("setup") == 1
