"""A race that can be killed at any point, and the invariants that must hold after its resume."""

from pathlib import Path

from support import COMMIT, RIGHT, VALIDATE, WRONG, parse_document, wait_until

KINDS = ("proven", "cross-tested", "not fresh")
_ATTEMPT_NAME = "$SPECULATE_KEY.$SPECULATE_ATTEMPT"
_RUN_TESTS = "for test in $(find tests -name '*.sh'); do sh $test || exit 1; done"


def build_start_arguments(project, kind="proven"):
    gate = project.gate

    def build_command(work):
        steps = [
            gate.emit_signal(f"{_ATTEMPT_NAME}.start"),
            f"{work}; echo {_ATTEMPT_NAME} >committed",
            # git can fail between the coordinator's death and the kill of this shell.
            f"{COMMIT} || exit",
            gate.emit_signal(f"{_ATTEMPT_NAME}.commit"),
            f"echo {_ATTEMPT_NAME} >draft && {gate.emit_signal(f'{_ATTEMPT_NAME}.draft')}",
        ]
        return "; ".join(steps)

    if kind == "cross-tested":  # the baseline and both candidates pass; cross-tests decide
        options = [f"--validate={_RUN_TESTS}"]
        wrong = f"{WRONG}; echo 'grep -qvx none answer' >tests/wrong.sh"
        right = f"{RIGHT}; echo '{VALIDATE}' >tests/right.sh"
    else:
        options = ["--select=best", "--no-fresh" if kind == "not fresh" else "--fresh"]
        wrong, right = WRONG, RIGHT
    return project.build_start_arguments(
        "--id=r", *options, wrong=build_command(wrong), right=build_command(right)
    )


def load_saved_attempts(project):
    state = project.git("show", "refs/outpost/races/r:state.json", status=None)
    return parse_document(state or "{}").get("attempts", [])


def finish_race(project, kind="proven"):
    """Resume the race, or start it if no state was saved. Return its result."""
    if project.git("for-each-ref", "refs/outpost/races"):
        return project.run_json("recover", "--resume")
    return project.run_json(*build_start_arguments(project, kind))


def assert_recovered(project, result, saved_attempts, kind="proven"):
    """Assert that no work was lost or repeated. `saved_attempts` is the state at the crash."""
    gate = project.gate
    attempts = [*(result.previousAttempts or []), *result.candidates]
    assert result.statuses == {"wrong": "rejected", "right": "winner"}, result
    assert result.winner.evidence == "proven"
    if kind == "cross-tested":
        assert result["wrong"].rivalTests.failed == ["right"], result
    assert result.integration.status == "clean"
    assert project.git("show", f"{result.winner.branch}:answer") == "right"
    project.git("fsck", "--strict")
    wait_until(lambda: not project.list_containers())

    for key in ("wrong", "right"):
        previous = [attempt for attempt in saved_attempts if attempt.key == key]
        has_finished = bool(previous) and previous[-1].turns[-1].verdict in ("accepted", "rejected")
        assert result[key].attempt == len(previous) + (not has_finished), (key, previous)
    assert result.usage.attempts == sum(candidate.attempt for candidate in result.candidates)
    assert len(attempts) == sum(candidate.attempt for candidate in result.candidates)
    started = {path.stem for path in gate.path.glob("*.start")}
    assert started <= {f"{attempt.key}.{attempt.attempt}" for attempt in attempts}

    for attempt in attempts:
        attempt_name = f"{attempt.key}.{attempt.attempt}"
        assert gate.count(f"{attempt_name}.start") <= 1
        if gate.count(f"{attempt_name}.commit"):
            assert project.git("show", f"{attempt.branch}:committed") == attempt_name
        if gate.count(f"{attempt_name}.draft"):
            worktree = project.at(Path(attempt.retainedDirectory))
            assert worktree.read("draft") == f"{attempt_name}\n"
            assert (
                worktree.git("status", "--porcelain", "--branch")
                == f"## {attempt.branch}\n?? draft"
            )
    note = project.git("notes", "--ref=outpost", "show", result.winner.commit)
    assert "Verdict: winner" in note
