"""The Python API."""

import ast
import asyncio
import threading
from dataclasses import dataclass
from unittest.mock import Mock

import pytest

import git_speculate
from git_speculate import (
    Budget,
    CandidateSpec,
    HostProvider,
    Launch,
    PodmanProvider,
    SpeculateError,
    Tokens,
    Transcript,
    check_integration,
    recover_speculation,
    show_speculation,
    speculate,
)
from support import (
    RIGHT,
    ROOT,
    SLEEP,
    VALIDATE,
    WRONG,
    in_every_mode_host_first,
    in_plain,
    print_usage,
    run_on_first_attempt,
)


@pytest.fixture
def run_race(project):
    def run_race(*brief, candidates, **settings):
        specs = [
            CandidateSpec(key, command=spec) if isinstance(spec, str) else spec
            for key, spec in candidates.items()
        ]
        settings = {"validate": VALIDATE, "sandbox": project.sandbox} | settings
        return speculate(*brief, repo=project.path, candidates=specs, **settings)

    return run_race


@dataclass
class Estimate:
    hours: int


class WordCountTranscript(Transcript):
    def read(self, stream, lines):
        self.tokens = self.tokens + Tokens(output=len(lines.split()))
        self.counted_all = True
        return super().read(stream, lines)


@dataclass
class ScriptedAgent:
    command: str
    name: str = "scripted"

    def launch(self):
        return Launch(self.command, files={".login": "a secret login"})

    def transcript(self):
        return WordCountTranscript()


class BlockingProvider(HostProvider):
    """A provider whose sandboxes block in `close` until `unblocked` is set."""

    def __init__(self):
        self.unblocked = threading.Event()
        self.removed = []

    def open(self, spec):
        sandbox = super().open(spec)
        sandbox.close = self.unblocked.wait
        return sandbox

    def remove(self, name):
        self.removed.append(name)


def test_api_and_cli_share_stored_races(run_race, project):
    events = []
    result = run_race(
        candidates={"a": f"{print_usage(cacheCreated=3)}; {RIGHT}"},
        budget=Budget(attempts=1),
        on_event=events.append,
    )
    assert result.status == "winner"
    assert result.usage.tokens.cache_created == 3
    assert result.host.changed is False
    assert events[-1].result == result
    assert project.run_json("show").winner.commit == result.winner.commit
    assert check_integration(repo=project.path).candidate_commit == result.winner.commit


@in_every_mode_host_first
def test_callables_receive_the_open_sandbox(run_race):
    def validate_candidate(candidate):
        review = candidate.sandbox.dispatch(
            ScriptedAgent("cat answer $HOME/.login"), "Is it right?"
        )
        assert not candidate.sandbox.run("test -e $HOME/.login")
        return review.text == "right\na secret login" and candidate.result.text == candidate.key

    def score_candidate(candidate):
        return float(candidate.sandbox.run("cat - points", stdin="1").stdout)

    commands = {
        "low": f"{RIGHT}; echo 1 >points",
        "high": f"{RIGHT}; echo 2 >points",
        "wrong": WRONG,
        "unscored": f"{RIGHT}; echo x >points",
    }
    candidates = {key: f"{command}; echo {key}" for key, command in commands.items()}
    result = run_race(
        candidates=candidates,
        validate=validate_candidate,
        score=score_candidate,
        budget={"output": 1, "attempts": 4},
    )
    assert [candidate.status for candidate in result.candidates] == [
        "rejected",
        "winner",
        "rejected",
        "failed",
    ]
    assert result.winner.score == 12
    assert "ValueError" in result.candidates[3].reason
    assert result.usage.tokens.output == 0
    assert result.review_tokens.output == 16


def test_callable_of_a_losing_candidate_is_signalled(run_race, gate):
    wait_results = []

    def validate_candidate(candidate):
        if candidate.key == "slow":
            gate.open("validating")
            wait_results.append(candidate.signal.wait(60))
        return True

    result = run_race(
        candidates={"slow": RIGHT, "fast": f"{gate.await_signal('validating')}; {RIGHT}"},
        validate=validate_candidate,
    )
    assert result.winner.key == "fast"
    assert result.candidates[0].status == "cancelled"
    assert wait_results == [True]


def test_typed_answer_is_saved_as_the_result_value(run_race, project):
    def build_candidate(key, text):
        return CandidateSpec(
            key, ScriptedAgent(f"{RIGHT}; echo $SPECULATE_ANSWER '{text}'"), answer=Estimate
        )

    candidates = {
        "a": build_candidate("a", '{"hours": 3}'),
        "b": build_candidate("b", '{"hours": "few"}'),
    }
    result = run_race("Estimate it", candidates=candidates, select="best")
    assert result.winner.result.value == Estimate(3)
    assert "no valid answer" in result.candidates[1].reason
    assert project.run_json("show").winner.result.value == {"hours": 3}


def test_race_with_callables_resumes_only_through_the_api(run_race, project):
    signal = threading.Event()
    settings = {
        "id": "r",
        "candidates": {"a": f"{run_on_first_attempt(SLEEP)}; {RIGHT}"},
        "validate": lambda _: True,
    }
    assert (
        run_race(
            **settings,
            signal=signal,
            on_event=lambda event: hasattr(event, "candidate") and signal.set(),
        ).status
        == "aborted"
    )
    assert 'resume="retry-incomplete"' in project.expect_error("resume")
    assert run_race(**settings).status == "aborted"
    assert run_race(**settings, resume="retry-incomplete").winner.attempt == 2


def test_race_stays_owned_while_sandbox_cleanup_is_pending(run_race, project, gate):
    provider = BlockingProvider()
    settings = {
        "id": "r",
        "candidates": {"a": f"{gate.emit_signal('ran')}; {RIGHT}"},
        "sandbox": provider,
        "cleanup_timeout": "100ms",
    }
    (candidate,) = run_race(**settings).candidates
    assert candidate.status == "failed"
    assert candidate.accepted is True
    assert candidate.cleanup == "pending"
    with pytest.raises(SpeculateError, match="did not close and is still owned"):
        run_race(**settings, resume="retry-incomplete")
    recover_speculation("r", repo=project.path)
    assert run_race(**settings, resume="retry-incomplete").winner.attempt == 1
    assert gate.count("ran") == 1
    assert candidate.resource_id in provider.removed
    assert show_speculation(repo=project.path).winner.cleanup == "done"
    provider.unblocked.set()


def test_named_race_requires_a_recoverable_provider(run_race):
    class UnrecoverableProvider:
        name = "unrecoverable"
        prepare = HostProvider.prepare
        open = HostProvider.open

    assert run_race(candidates={"a": RIGHT}, sandbox=UnrecoverableProvider()).status == "winner"
    with pytest.raises(SpeculateError, match="cannot recover its sandboxes"):
        run_race(id="r", candidates={"a": RIGHT}, sandbox=UnrecoverableProvider())


@pytest.mark.full
@in_plain
def test_provider_object_inherits_config_file_settings(run_race, project):
    project.commit({"speculate.toml": '[sandbox]\nnetwork = "none"\n'})
    is_offline = 'test -z "$http_proxy" && test "$(ls /sys/class/net)" = lo'
    result = run_race(candidates={"a": f"{is_offline} && {RIGHT}"}, sandbox=PodmanProvider())
    assert result.status == "winner"


def test_async_or_raising_callable_accepts_no_candidate(run_race):
    async def validate_async(evaluation):
        return False

    with pytest.raises(SpeculateError, match="async"):
        run_race(candidates={"a": RIGHT}, validate=validate_async)
    for validate in (lambda evaluation: asyncio.Future(loop=Mock()), lambda evaluation: 1 / 0):
        events = []
        result = run_race(candidates={"a": RIGHT}, validate=validate, on_event=events.append)
        assert result.candidates[0].reason_code == "callable-failed"
        assert events[-1].type == "result"


def test_misspelled_argument_is_a_usage_error(run_race):
    with pytest.raises(SpeculateError, match="did you mean protect") as exception_info:
        run_race(candidates={"a": RIGHT}, protcet=["x"])
    assert exception_info.value.code == "usage"


def test_every_lazy_import_is_exported_and_resolves():
    package = ast.parse((ROOT / "git_speculate/__init__.py").read_text())
    imports = {
        alias.name: node.module
        for node in package.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    assert imports.keys() == set(git_speculate.__all__)
    assert all(
        getattr(git_speculate, name) is getattr(__import__(module, fromlist=["_"]), name)
        for name, module in imports.items()
    )
