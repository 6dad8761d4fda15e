"""Attempt and token budgets."""

import signal
import time

import pytest

from support import (
    RIGHT,
    SLEEP,
    VALIDATE,
    WRONG,
    in_every_mode_host_first,
    in_plain,
    print_usage,
    wait_for_result,
    wait_until,
)


def test_budget_is_exhausted_when_it_denies_an_attempt(project):
    result = project.run_race("--attempts=2", a=WRONG, b=WRONG, c=RIGHT, status=3)
    assert result.statuses == {"a": "rejected", "b": "rejected", "c": "skipped"}
    assert result.status == "budget-exhausted"
    assert result.error == "the attempts budget is spent (2 of 2)"


@pytest.mark.full
def test_budget_is_not_exhausted_when_it_denies_no_attempt(project):
    assert project.run_race("--attempts=2", a=WRONG, b=WRONG, status=1).status == "no-winner"


def test_running_candidate_can_win_at_the_attempt_limit(project):
    result = project.run_race("--attempts=1", a=RIGHT, b=RIGHT)
    assert result.status == "winner"
    assert result.error is None


@in_every_mode_host_first
def test_token_limit_cancels_every_agent(project, gate):
    result = project.run_race(
        "--tokens=output=100",
        a=f"{print_usage(output=60)}; {gate.emit_signal('a')}; {SLEEP}",
        b=f"{gate.await_signal('a')}; {print_usage(output=60, cacheCreated=3)}; {SLEEP}",
        status=3,
    )
    assert result.statuses == {"a": "cancelled", "b": "cancelled"}
    assert result.error == "the output token budget is spent (120 of 100)"
    assert result.usage.tokens.output == 120
    assert result.usage.tokens.cacheCreated == 3


def test_token_limit_does_not_cancel_a_validating_candidate(project, gate):
    def run_race(*options, status):
        # The baseline check runs the same command, and must not release `spender`.
        pause = f"{gate.emit_signal('validating')}; {gate.await_signal('stopped')}"
        coordinator = project.spawn_race(
            "--tokens=output=100",
            f"--validate=if test $SPECULATE_KEY = done; then {pause}; fi; {VALIDATE}",
            *options,
            done=f"{print_usage(output=1)}; {RIGHT}",
            spender=f"{gate.await_signal('validating')}; {print_usage(output=99)}; {SLEEP}",
        )
        gate.wait("validating")
        wait_until(lambda: project.run_json("show")["spender"].status == "cancelled")
        gate.open("stopped")
        return wait_for_result(coordinator, status)

    result = run_race(status=0)
    assert result.statuses == {"done": "winner", "spender": "cancelled"}
    assert "token budget" in result["spender"].reason

    (gate.path / "validating").unlink()
    (gate.path / "stopped").unlink()
    result = run_race("--select=best", status=3)
    assert result.winner is None
    assert result["done"].accepted


def test_validation_output_is_not_counted_as_token_usage(project):
    result = project.run_race(
        "--tokens=output=10",
        f"--validate={print_usage(output=99)}",
        a=f"{print_usage(output=1)}; {RIGHT}",
    )
    assert result.usage.tokens.output == 1
    assert result.usage.tokens.complete is True


@pytest.mark.full
def test_unknown_usage_stops_admission_unless_attempts_are_limited(project):
    result = project.run_race("-j1", "--tokens=output=10", a=WRONG, b=RIGHT, status=3)
    assert result["b"].status == "skipped"
    assert not result.usage.tokens.complete
    assert "--attempts" in result.error
    assert (
        project.run_race("-j1", "--tokens=output=10", "--attempts=2", a=WRONG, b=RIGHT).winner.key
        == "b"
    )


def test_usage_reports_are_saved_in_batches(project):
    result = project.run_race(a=f"for n in $(seq 2000); do {print_usage(input=1)}; done; {RIGHT}")
    assert result.usage.tokens.input == 2000
    assert int(project.git("rev-list", "--count", f"refs/outpost/races/{result.id}")) < 15


@pytest.mark.full
@in_plain
def test_agent_pauses_while_its_coordinator_is_suspended(project, gate):
    signal_loop = f"until test -e {gate.path}/stop; do {gate.emit_signal('call')}; sleep 0.05; done"
    coordinator = project.spawn_race(a=f"{signal_loop}; {RIGHT}")
    gate.wait("call")

    def is_paused():
        previous_count = gate.count("call")
        time.sleep(1)
        return gate.count("call") == previous_count

    coordinator.send_signal(signal.SIGSTOP)
    try:
        wait_until(is_paused, 20)
        gate.open("stop")
    finally:
        coordinator.send_signal(signal.SIGCONT)
    assert wait_for_result(coordinator).status == "winner"
