"""Cancellation tokens, signals, and errors that stop a whole race."""

import resource
import signal
import threading
import time

import pytest

from git_speculate import CandidateSpec, HostProvider, SpeculateError, speculate
from git_speculate.engine.commit import CommitBuilder
from git_speculate.engine.watcher import Watcher
from git_speculate.sandboxes.podman.container import PodmanSandbox
from git_speculate.util.cancellation import CancellationToken, CancelledError
from support import (
    RIGHT,
    SLEEP,
    VALIDATE,
    mark_full,
    run_on_first_attempt,
    wait_for_result,
    wait_until,
)


def test_cancellation_reaches_children_but_not_parents():
    parent = CancellationToken()
    child, sibling = parent.create_child(), parent.create_child()
    child.cancel("first")
    child.cancel("second")
    assert (parent.reason, child.reason, sibling.reason) == (None, "first", None)
    parent.cancel("parent")
    with pytest.raises(CancelledError) as exception_info:
        sibling.raise_if_cancelled()
    assert exception_info.value.reason == "parent"


def test_token_is_cancelled_only_while_its_condition_holds():
    reasons = iter([None, "budget", None])
    token = CancellationToken().create_child(lambda: next(reasons))
    assert [token.is_cancelled() for _ in range(3)] == [False, True, False]


@pytest.mark.parametrize("number", [signal.SIGINT, *mark_full(signal.SIGTERM)])
def test_second_signal_kills_a_blocked_coordinator_and_the_race_recovers(
    project, gate, programs, number
):
    block = f"{gate.emit_signal('blocked')}; {gate.await_signal('unblock')}"
    (programs / "git").write_text(
        f'#!/bin/sh\nif test -e {gate.path}/block; then {block}; fi\nexec /usr/bin/git "$@"\n'
    )
    (programs / "git").chmod(0o755)
    work = f"{RIGHT}; {run_on_first_attempt(gate.emit_signal('block'))}"
    coordinator = project.spawn_race(a=work)
    try:
        gate.wait("blocked")
        coordinator.send_signal(number)
        time.sleep(1)  # longer than the interval within which two signals count as one
        assert coordinator.poll() is None
        coordinator.send_signal(number)
        assert coordinator.wait(30) == -number
    finally:
        gate.open("unblock")
    wait_until(lambda: project.run_json("show").status != "running")
    assert project.run_json("recover", "--resume").winner.key == "a"


def test_signal_that_git_forwards_counts_once(project, gate):
    coordinator = project.spawn_race(a=f"{gate.emit_signal('ready')}; {SLEEP}")
    gate.wait("ready")
    coordinator.send_signal(signal.SIGINT)
    coordinator.send_signal(signal.SIGTERM)
    assert wait_for_result(coordinator, status=130).status == "aborted"


def test_error_on_another_thread_cancels_tasks_with_its_own_cause(project, monkeypatch):
    has_started = threading.Event()
    reasons = []

    def fail_when_started(_):
        has_started.wait()
        raise ZeroDivisionError

    class WaitingProvider(HostProvider):
        def open(self, spec):
            has_started.set()
            try:
                wait_until(spec.check_cancelled)
            except CancelledError as error:
                reasons.append(error.reason.text)
                raise

    monkeypatch.setattr(Watcher, "run", fail_when_started)
    with pytest.raises(ZeroDivisionError):
        run_api_race(project, sandbox=WaitingProvider())
    assert set(reasons) == {"the race has stopped: unexpected ZeroDivisionError"}


def test_bug_in_an_attempt_is_raised_unless_a_rival_passes(project, monkeypatch):
    commit_turn = CommitBuilder.commit_turn

    def fail_for_candidate_a(builder):
        if builder._context.attempt.key == "a":
            raise ZeroDivisionError("https://user:hunter2@host")
        return commit_turn(builder)

    with monkeypatch.context() as patch:
        patch.setattr(CommitBuilder, "commit_turn", fail_for_candidate_a)
        candidates = [CandidateSpec(key, command=RIGHT) for key in "ab"]
        result = run_api_race(project, candidates=candidates, select="best")
        assert [candidate.status for candidate in result.candidates] == ["failed", "winner"]
        with pytest.raises(ZeroDivisionError):
            run_api_race(project, id="r")
    history = project.git("log", "--all", "--patch")
    assert "internal error in git-speculate: ZeroDivisionError" in history
    assert "hunter2" not in history
    assert project.run_json("resume", "r").winner.attempt == 2


def test_open_file_limit_is_raised_only_during_a_race(project):
    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limits = []

    def record_limit(_):
        limits.append(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        return True

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, original_limits[1]))
    try:
        run_api_race(project, validate=record_limit)
        record_limit(None)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)
    assert limits == [min(10240, original_limits[1]), 256]


@pytest.mark.parametrize("mode", ["plain"])
def test_allowed_port_that_cannot_be_forwarded_fails_with_its_cause(project, monkeypatch):
    listen = PodmanSandbox.listen

    def listen_except_on_port_80(sandbox, on_connection, port=0):
        if port == 80:
            raise SpeculateError("sandbox", "Permission denied")
        return listen(sandbox, on_connection, port)

    monkeypatch.setattr(PodmanSandbox, "listen", listen_except_on_port_80)
    result = run_api_race(project, sandbox={"workspace": "plain", "allow": ["localhost:80"]})
    (candidate,) = result.candidates
    assert candidate.status == "failed"
    assert "cannot forward localhost:80 into the sandbox: Permission denied" in candidate.reason


def run_api_race(project, **settings):
    candidates = [CandidateSpec("a", command=RIGHT)]
    defaults = {"candidates": candidates, "validate": VALIDATE, "sandbox": "none"}
    return speculate(repo=project.path, **defaults | settings)
