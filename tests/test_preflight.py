"""Errors that `start` reports before it stores a race. The agent CLIs are empty files."""

import json
import os
import shutil

import pytest

from support import RIGHT, in_plain, mark_full


@pytest.fixture
def expect_start_error(project):
    """A function that asserts that `start` fails and stores no race, and returns its stderr."""

    def expect_error(*options):
        message = project.expect_error(*project.build_start_arguments("Task", *options))
        assert project.run_json("list") == []
        assert project.git("branch", "--list", "outpost/*") == ""
        return message

    return expect_error


def create_empty_executables(programs, *names):
    for name in names:
        (programs / name).touch(0o755)


@pytest.mark.full
def test_missing_cli_or_credential_error_has_a_hint(
    expect_start_error, programs, home, monkeypatch
):
    monkeypatch.setenv("PATH", f"{programs}")
    (programs / "git").symlink_to(shutil.which("git", path=os.defpath))
    assert "npm install -g @anthropic-ai/claude-code" in expect_start_error("-a", "claude")
    create_empty_executables(programs, "claude", "codex", "gemini", "opencode", "copilot")
    assert "ANTHROPIC_API_KEY" in expect_start_error("-a", "claude")
    assert "codex login" in expect_start_error("-a", "codex")
    assert "GEMINI_API_KEY" in expect_start_error("-a", "gemini")
    assert "opencode:PROVIDER/MODEL" in expect_start_error("-a", "opencode")
    assert "COPILOT_GITHUB_TOKEN" in expect_start_error("-c", f"a={RIGHT}", "--review=copilot")
    assert "did you mean claude?" in expect_start_error("-a", "cluade")
    (home / ".claude").mkdir()
    (home / ".claude/.credentials.json").write_text(
        json.dumps({"claudeAiOauth": {"accessToken": "x", "expiresAt": 5}})
    )
    assert "login has expired" in expect_start_error("-a", "claude")


def test_cost_limit_requires_a_model_price(expect_start_error, programs, monkeypatch):
    create_empty_executables(programs, "claude")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    assert '[prices."nonesuch"]' in expect_start_error("-a", "claude:nonesuch", "--max-cost=1")


def test_unsupported_proxy_fails_agents_but_not_command_candidates(
    expect_start_error, project, programs, monkeypatch
):
    create_empty_executables(programs, "claude")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.setenv("ALL_PROXY", "socks5://proxy.invalid:1080")
    assert "cannot use the proxy in ALL_PROXY" in expect_start_error("-a", "claude")
    assert project.run_race(a=RIGHT).winner.key == "a"


@pytest.mark.full
@in_plain
def test_agent_without_network_or_executable_is_rejected(
    expect_start_error, programs, monkeypatch, image
):
    create_empty_executables(programs, "claude")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://localhost:1")
    assert "--network none" in expect_start_error("-a", "claude")
    assert "the image has no claude" in expect_start_error("-a", "claude", f"--image={image}")


def test_missing_podman_does_not_fall_back_to_the_host(project, gate, programs, monkeypatch):
    (programs / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(programs))
    monkeypatch.delenv("CONTAINER_HOST")
    message = project.expect_error("start", "--validate=true", "-c", f"a={gate.emit_signal('ran')}")
    assert "apt-get install podman" in message
    assert gate.count("ran") == 0


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ([], "add -a AGENT"),
        (["-c", "../x=true"], "cannot be a key"),
        (["-c", "a=true", "--validate="], "--validate CMD"),
        (["-c", "a=true", "--timeout=10"], "such as 90s"),
        (["-c", "a=true", "--env=A=secret"], "only the name of 'A'"),
        (["-c", "a=true", "--network=none"], "--sandbox none cannot"),
        (["-c", "a=true", "--allow=https://x/"], "HOST:PORT"),
        ([f"-cc{n}=true" for n in range(65)], "at most 64"),
        *mark_full(
            (["-c", "true"], "write KEY=COMMAND"),
            (["-c", "a=true", "-c", "A=true"], "rename one"),
            (["-c", "a=true", "--id=a/b"], "cannot be a race id"),
            (["-c", "a=true", "--tokens=100"], "KIND=N"),
            (["-c", "a=true", "-j0"], "concurrency"),
            (["-c", "a=true", "--env=UNSET"], "export it"),
            (["-c", "a=true", "--allow=localhost"], "localhost:PORT"),
            (["-c", "a=true", "-F", "brief"], "not both"),
            (["-c", "a=true", "--judge=claude", "--score=true"], "--judge selects the winner"),
        ),
    ],
)
def test_invalid_option_error_has_a_hint(expect_start_error, options, hint):
    assert hint in expect_start_error(*options)


@pytest.mark.parametrize(
    ("command", "is_missing"),
    [("nonesuch --fix", True), *mark_full(("cat", False), ("A=1 cat", False))],
)
def test_doctor_checks_the_executable_of_a_custom_agent(project, home, command, is_missing):
    table = f"[agents.mine]\ncommand = '{command}'\n"
    project.at(home).write({".config/git-speculate/speculate.toml": table})
    report = project.run_json("doctor", "--sandbox=none", "-amine", status=int(is_missing))
    (agent_check,) = (check for check in report.checks if check.name == "mine")
    assert ("has no nonesuch; put it on your PATH" in agent_check.detail) == is_missing
