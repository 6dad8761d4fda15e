"""The adapters, on output that was captured from the real CLIs."""

import json
import random

import pytest

from git_speculate import Tokens
from git_speculate.agents.registry import BUILT_IN_AGENTS, resolve_agent
from support import ROOT

STREAMS_DIRECTORY = ROOT / "tests/fixtures/streams"
FINAL_TEXT = "Changed a.txt and committed."


def parse_fixtures(*names):
    transcript = resolve_agent(names[0].partition("-")[0], {}).transcript()
    for name in names:
        stream = "stderr" if "rollout" in name or "session" in name else "stdout"
        for line in (STREAMS_DIRECTORY / f"{name}.jsonl").read_text().splitlines(keepends=True):
            transcript.read(stream, line)
    return transcript


def parse_events(agent, *events):
    transcript = resolve_agent(agent, {}).transcript()
    transcript.read("stdout", "".join(f"{json.dumps(event)}\n" for event in events))
    return transcript


@pytest.mark.parametrize(
    ("names", "tokens", "text"),
    [
        (["claude-success"], Tokens(3000, 600, 90, 150), FINAL_TEXT),
        (["claude-partial"], Tokens(3000, 600, 90, 150), FINAL_TEXT),
        (["claude-limit-warning"], Tokens(3000, 600, 90, 150), FINAL_TEXT),
        (["claude-subagent"], Tokens(10000, 2000, 300, 500), "Done."),
        (
            ["codex-rollout", "codex-success", "codex-rollout"],
            Tokens(3000, 600, 0, 150),
            FINAL_TEXT,
        ),
        (["codex-unknown-model"], Tokens(3000, 600, 0, 150), FINAL_TEXT),
        (["gemini-session", "gemini-success"], Tokens(3000, 600, 0, 170), FINAL_TEXT),
        (["opencode-success"], Tokens(3000, 600, 90, 150), FINAL_TEXT),
        (
            ["copilot-session", "copilot-success", "copilot-session"],
            Tokens(3000, 600, 90, 150),
            FINAL_TEXT,
        ),
    ],
)
def test_successful_run_reports_tokens_and_text(names, tokens, text):
    transcript = parse_fixtures(*names)
    assert transcript.tokens == tokens
    assert transcript.text == text
    assert transcript.failure is None
    assert transcript.counted_all
    assert transcript.quota is None


@pytest.mark.parametrize(
    "name", ["claude-sigterm", "codex-rollout", "gemini-session", "copilot-session"]
)
def test_usage_is_reported_before_the_run_ends(name):
    transcript = parse_fixtures(name)
    assert transcript.tokens.input == 3000
    assert transcript.tokens.cached == 600
    assert transcript.counted_all is False


@pytest.mark.parametrize("agent", list(BUILT_IN_AGENTS))
def test_auth_rate_limit_and_server_errors_are_distinguished(agent):
    unauthorized, rate_limited, server_error = (
        parse_fixtures(f"{agent}-{status}") for status in (401, 429, 500)
    )
    assert unauthorized.hopeless
    assert "credential was refused" in unauthorized.failure
    assert not unauthorized.quota
    assert rate_limited.quota
    assert not rate_limited.hopeless
    assert server_error.failure
    assert server_error.quota
    assert not server_error.hopeless


@pytest.mark.parametrize(
    ("names", "reset_at"),
    [
        (["claude-usage-limit"], "2027-01-02T17:40:23Z"),
        (["claude-quota"], None),
        (["codex-usage-limit-weekly"], "2027-01-05T16:43:00Z"),
        (["codex-quota"], None),
        (["gemini-quota"], None),
        (["gemini-usage-limit"], None),
        (["copilot-usage-limit"], None),
        (["opencode-429"], "2027-01-02T16:41:09Z"),
    ],
)
def test_quota_includes_its_reset_time(names, reset_at):
    assert parse_fixtures(*names).quota.reset_at == reset_at


def test_codex_reads_the_exact_reset_time_from_its_rollout():
    assert parse_fixtures("codex-usage-limit").quota.reset_at.endswith("T17:40:00Z")
    assert parse_fixtures(
        "codex-usage-limit", "codex-rollout-usage-limit"
    ).quota.reset_at.startswith("2027-01-02T17:")


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini"])
def test_overload_is_reported_as_a_quota(agent):
    assert parse_fixtures(f"{agent}-overloaded").quota


def test_claude_budget_error_is_a_failure_and_not_a_quota():
    assert parse_fixtures("claude-budget").failure
    assert not parse_fixtures("claude-budget").quota


@pytest.mark.parametrize("message", ["Your workspace is out of credits.", "You hit your spend cap"])
def test_codex_credit_and_spend_limits_are_quotas(message):
    assert parse_events("codex", {"type": "turn.failed", "error": {"message": message}}).quota


def test_gemini_reports_the_cause_of_an_empty_response():
    stats = {"input_tokens": 0, "cached": 0, "total_tokens": 0}
    error_event = {"type": "error", "message": "The response was blocked"}
    transcript = parse_events(
        "gemini", error_event, {"type": "result", "status": "error", "stats": stats}
    )
    assert transcript.failure == "The response was blocked"


def test_opencode_succeeds_after_recovering_from_a_context_overflow():
    overflow_event = {"type": "error", "timestamp": 0, "error": {"name": "ContextOverflowError"}}
    transcript = parse_events("opencode", overflow_event)
    assert transcript.failure
    transcript.read("stdout", (STREAMS_DIRECTORY / "opencode-success.jsonl").read_text())
    assert transcript.failure is None
    assert transcript.finished


def test_corrupted_lines_never_crash_an_adapter_or_lower_its_token_count():
    rng = random.Random(1)
    for path in sorted(STREAMS_DIRECTORY.iterdir()):
        transcript = resolve_agent(path.name.partition("-")[0], {}).transcript()
        previous_total = 0
        for line in path.read_text().splitlines():
            truncated_length = rng.randrange(len(line))
            for corrupted_line in (
                line[:truncated_length],
                line.replace(":{", ':null,"x":{', 1),
                line.replace(":1", ':"a","x":1'),
                line,
            ):
                transcript.read(rng.choice(["stdout", "stderr"]), corrupted_line + "\n")
                assert transcript.tokens.total >= previous_total
                previous_total = transcript.tokens.total
