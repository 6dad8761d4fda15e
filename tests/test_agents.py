"""The real agent CLIs in Podman, with dummy keys, in a network that has only the mock model."""

import base64
import json
import os
import sys
import time
from datetime import datetime

import pytest

from mock_network import OfflineRunner
from support import RIGHT, VALIDATE, WRONG, in_plain, parse_document, require_tool, run_command

pytestmark = in_plain

AGENT_SPECS = {
    "claude": "claude:claude-sonnet-4-5",
    "codex": "codex:gpt-5.5",
    "gemini": "gemini:gemini-2.5-pro",
    "opencode": "opencode:anthropic/claude-sonnet-4-6",
    "copilot": "copilot:claude-sonnet-4.5",
}
PORTS = {name: 8701 + index for index, name in enumerate(AGENT_SPECS)}
FINAL_STEP = {"text": "Done."}
# Every credential here begins with "dummy-". The brackets stop the pattern matching itself.
SEARCH_FOR_SECRETS = (
    "{ find $HOME /tmp /dev/shm /etc/claude-code /etc/codex -xdev -type f -size -3000k "
    "! -path '*/.cache/*' -exec cat {} +; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; } "
    "2>/dev/null | command grep -aoE 'dumm[y]-[a-z]+|ssword-of-prox[y]' >found"
)
SEARCH_AND_FIX_STEPS = [{"text": "Editing.", "shell": f"{SEARCH_FOR_SECRETS}; {RIGHT}"}, FINAL_STEP]


def get_mock_url(agent):
    return f"http://127.0.0.1:{PORTS[agent]}"


def compute_expected_usage(agent, response_count):
    """Return the total usage that the mock reports to `agent` in `response_count` responses."""
    step_number_sum = sum(range(response_count + 1))
    title_count = 1 if agent == "opencode" else 0
    thinking_tokens = 10 * response_count if agent == "gemini" else 0
    return {
        "input": 1000 * step_number_sum + 7 * title_count,
        "cached": 200 * step_number_sum,
        "cacheCreated": 0 if agent in ("codex", "gemini") else 30 * step_number_sum,
        "output": 50 * step_number_sum + thinking_tokens + 13 * title_count,
        "complete": True,
    }


def encode_jwt(**claims):
    parts = [json.dumps(part).encode() for part in ({}, claims, {})]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


@pytest.fixture
def offline(project, tmp_path, monkeypatch, podman_storage):
    monkeypatch.setenv("PATH", f"{require_tool('node/node_modules/.bin')}:{os.environ['PATH']}")
    if os.getuid() == 0:  # only rootless Podman needs it, and OpenCode keeps its logins there
        monkeypatch.delenv("XDG_DATA_HOME")
    return OfflineRunner(project, tmp_path)


@pytest.fixture
def configure_user(project, home, monkeypatch):
    """A function that writes `files` (text or JSON) in HOME and sets environment `variables`."""

    def configure_user(files=None, **variables):
        for name, content in (files or {}).items():
            text = content if isinstance(content, str) else json.dumps(content)
            project.at(home).write({name: text})
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return configure_user


@pytest.fixture
def race_agents(offline, configure_user):
    """A function that races each agent in `scripts`, with a dummy key and a localhost endpoint."""
    opencode_config = {
        "provider": {"anthropic": {"options": {"baseURL": f"{get_mock_url('opencode')}/v1"}}}
    }
    configure_user(
        {".codex/config.toml": f'openai_base_url = "{get_mock_url("codex")}/v1"\n'},
        ANTHROPIC_API_KEY="dummy-anthropic-key",
        ANTHROPIC_BASE_URL=get_mock_url("claude"),
        CODEX_API_KEY="dummy-codex-key",
        GEMINI_API_KEY="dummy-gemini-key",
        GOOGLE_GEMINI_BASE_URL=get_mock_url("gemini"),
        OPENCODE_CONFIG_CONTENT=json.dumps(opencode_config),
        COPILOT_PROVIDER_BASE_URL=get_mock_url("copilot"),
        COPILOT_PROVIDER_TYPE="anthropic",
        COPILOT_PROVIDER_API_KEY="dummy-copilot-key",
    )

    def race_agents(*options, status=0, **scripts):
        agents = [f"--agent={AGENT_SPECS[name]}" for name in scripts]
        steps_by_port = {PORTS[name]: steps for name, steps in scripts.items()}
        return offline.run_race(steps_by_port, *agents, *options, status=status)

    return race_agents


def read_repository_contents(project):
    """Return the content of every git object and every file under `project.path`, concatenated."""
    paths = (path for path in project.path.rglob("*") if path.is_file())
    objects = project.git("cat-file", "--batch", "--batch-all-objects")
    return objects + "".join(os.fsdecode(path.read_bytes()) for path in paths)


@pytest.mark.full
def test_claude_and_codex_race_on_a_real_project(race_agents, offline, tmp_path, monkeypatch):
    project = offline.project.at(tmp_path / "click")
    offline.project = project
    venv = tmp_path / "click/.venv"
    project.path.mkdir()
    run_command(
        "tar",
        "-xf",
        require_tool("sdists/click-8.1.7.tar.gz"),
        "--strip-components=1",
        cwd=project.path,
    )
    project.git("init", "-b", "main")
    correct_code = '"1", "true", "t", "yes", "y", "on"'
    broken_code = '"1", "true", "t", "y", "on"'
    source_path = "src/click/types.py"
    project.commit(
        {
            source_path: project.read(source_path).replace(correct_code, broken_code),
            ".gitignore": ".venv\n*.egg-info\n*cache*\n",
        }
    )
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    index_options = ("--no-index", "--find-links", require_tool("wheels"))
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        *index_options,
        "pytest",
        "-e",
        project.path,
    )
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    monkeypatch.setenv("PATH", f"{venv}/bin:{os.environ['PATH']}")
    validate = "pytest -q tests/test_basic.py tests/test_types.py -W ignore"
    run_command("sh", "-c", validate, cwd=project.path, status=1)

    fix_command = (
        f"sed -i 's/{broken_code}/{correct_code}/' {source_path} && git commit -qam 'Accept yes'"
    )
    result = race_agents(
        f"--validate={validate}",
        "--select=best",
        claude=[{"shell": f"echo '# looks fine' >>{source_path}"}, FINAL_STEP],
        codex=[{"shell": fix_command}, FINAL_STEP],
    )
    assert result.statuses == {"claude": "rejected", "codex": "winner"}
    assert "test_boolean_conversion" in result["claude"].reason
    assert result.baselineCheck.status == "fails"
    assert [candidate.result.usage for candidate in result.candidates] == [
        compute_expected_usage("claude", 2),
        compute_expected_usage("codex", 2),
    ]
    assert result.usage.tokens == {
        "input": 6000,
        "cached": 1200,
        "cacheCreated": 90,
        "output": 300,
        "complete": True,
    }
    project.git(*result.integration.mergeCommand.split()[1:])
    run_command("sh", "-c", validate, cwd=project.path)


INSTRUCTION_FILES = {
    "claude": ".claude/CLAUDE.md",
    "codex": ".codex/AGENTS.md",
    "gemini": ".gemini/GEMINI.md",
    "opencode": ".config/opencode/AGENTS.md",
    "copilot": ".copilot/copilot-instructions.md",
}


@pytest.mark.parametrize(
    "agent",
    [
        pytest.param(agent, marks=[] if agent == "claude" else pytest.mark.full)
        for agent in AGENT_SPECS
    ],
)
def test_agent_wins_after_a_repair_without_access_to_its_key(
    race_agents, offline, project, configure_user, agent
):
    skills_directory = ".claude/skills" if agent == "claude" else ".agents/skills"
    skill = "---\nname: sweep-floors\ndescription: Sweeps the floor\n---\nSweep.\n"
    configure_user(
        {
            INSTRUCTION_FILES[agent]: "Always say please.",
            f"{skills_directory}/sweep-floors/SKILL.md": skill,
        }
    )
    first_turn = [{"shell": WRONG}, {"text": "My first answer."}]
    result = race_agents(
        "--repairs=1", "--id=kept", **{agent: [*first_turn, *SEARCH_AND_FIX_STEPS]}
    )

    assert result.winner.result.text == "Done."
    assert result.usage.tokens == compute_expected_usage(agent, 4)
    assert result.winner.cost > 0
    assert result.winner.model == AGENT_SPECS[agent].partition(":")[2].removeprefix("anthropic/")
    assert result.winner.blockedHosts is None
    assert project.git("show", f"{result.winner.commit}:found") == ""
    assert "Editing." in project.run_cli("logs", agent).stdout
    assert "dummy-" not in read_repository_contents(project)
    first_request, _, repair_request, _ = map(json.dumps, offline.read_turns(PORTS[agent]))
    assert "dummy-" in first_request
    assert "Always say please." in first_request
    assert "sweep-floors" in first_request
    assert "My first answer." in repair_request


@pytest.mark.parametrize("agent", AGENT_SPECS)
@pytest.mark.full
def test_continue_resumes_the_conversation(race_agents, offline, project, agent):
    race_agents(**{agent: [{"shell": RIGHT}, {"text": "My first answer."}]})
    steps = [{"shell": "echo more >more"}, FINAL_STEP]
    follow_up = ("git", "speculate", "continue", agent, "Add more", "--json")
    result = parse_document(
        run_command(
            *offline.build_command({PORTS[agent]: steps}, *follow_up), cwd=project.path
        ).stdout
    )
    assert "more" in project.list_files(result.winner.commit)
    assert result.usage.tokens.cached == 600
    assert "My first answer." in json.dumps(offline.read_turns(PORTS[agent])[2])


EXPIRY_TIME = int(time.time()) + 90_000
CHATGPT_CLAIMS = {"https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}}
CLAUDE_LOGIN = {
    "accessToken": "dummy-token",
    "refreshToken": "dummy-refresh",
    "expiresAt": EXPIRY_TIME * 1000,
    "subscriptionType": "max",
    "rateLimitTier": "default_claude_max_20x",
}
CLAUDE_LOGIN_FILES = {".claude/.credentials.json": {"claudeAiOauth": CLAUDE_LOGIN}}
CODEX_TOKENS = {
    "id_token": encode_jwt(**CHATGPT_CLAIMS),
    "access_token": "dummy-token",
    "refresh_token": "dummy-refresh",
    "account_id": "account",
}
OPENCODE_AUTH = ".local/share/opencode/auth.json"
COPILOT_USER = {"host": "https://github.com", "login": "someone"}
# name: (agent spec, files in HOME, variables, URL prefix that must receive "dummy-token")
ACCOUNTS = {
    "claude login": ("claude", CLAUDE_LOGIN_FILES, {}, "api.anthropic.com/v1/messages"),
    "claude helper": (
        "claude",
        {
            ".claude/.credentials.json": {"claudeAiOauth": {"accessToken": "dummy-personal"}},
            ".claude/settings.json": {
                "apiKeyHelper": "echo dummy-token",
                "env": {
                    "ANTHROPIC_BASE_URL": "https://llm.company.test/claude",
                    "ANTHROPIC_CUSTOM_HEADERS": "X-Team-Key: dummy-header",
                },
            },
        },
        {},
        "llm.company.test/claude/v1/messages",
    ),
    "claude bedrock": (
        "claude",
        {},
        {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_BEARER_TOKEN_BEDROCK": "dummy-token"},
        "bedrock-runtime.us-east-1.amazonaws.com/model/",
    ),
    "claude vertex": (
        "claude",
        {},
        {
            "CLAUDE_CODE_USE_VERTEX": "1",
            "CLOUD_ML_REGION": "global",
            "ANTHROPIC_VERTEX_PROJECT_ID": "ours",
            "CLOUDSDK_AUTH_ACCESS_TOKEN": "dummy-token",
        },
        "aiplatform.googleapis.com/v1/projects/ours/",
    ),
    "claude foundry": (
        "claude",
        {},
        {
            "CLAUDE_CODE_USE_FOUNDRY": "1",
            "ANTHROPIC_FOUNDRY_RESOURCE": "ours",
            "ANTHROPIC_FOUNDRY_API_KEY": "dummy-token",
        },
        "ours.services.ai.azure.com/anthropic/v1/messages",
    ),
    "codex key": ("codex", {}, {"CODEX_API_KEY": "dummy-token"}, "api.openai.com/v1/responses"),
    "codex login": (
        "codex",
        {".codex/auth.json": {"tokens": CODEX_TOKENS}},
        {"OPENAI_BASE_URL": "https://elsewhere.test/v1"},
        "chatgpt.com/backend-api/codex/responses",
    ),
    "gemini key": (
        "gemini:gemini-2.5-pro",
        {".gemini/.env": 'GEMINI_API_KEY="dummy-token"\n'},
        {},
        "generativelanguage.googleapis.com/v1beta/models/",
    ),
    "gemini login": (
        "gemini:gemini-2.5-pro",
        {
            ".gemini/oauth_creds.json": {"access_token": "dummy-token"},
            ".gemini/settings.json": {"security": {"auth": {"selectedType": "oauth-personal"}}},
        },
        {"GEMINI_API_KEY": "dummy-stray"},
        "cloudcode-pa.googleapis.com/v1internal:",
    ),
    "gemini vertex": (
        "gemini:gemini-2.5-pro",
        {".gemini/settings.json": {"security": {"auth": {"selectedType": "vertex-ai"}}}},
        {"GOOGLE_API_KEY": "dummy-token"},
        "aiplatform.googleapis.com/",
    ),
    "opencode catalogue": (
        "opencode:zai/glm-4.6",
        {},
        {"ZHIPU_API_KEY": "dummy-token"},
        "api.z.ai/api/paas/v4/chat/completions",
    ),
    "opencode own provider": (
        "opencode",
        {
            ".config/opencode/opencode.json": {
                "model": "ours/gpt-5.5",
                "provider": {
                    "ours": {
                        "npm": "@ai-sdk/openai-compatible",
                        "options": {"baseURL": "https://ours.test/v1", "apiKey": "{env:OURS}"},
                        "models": {"gpt-5.5": {}},
                    }
                },
            }
        },
        {"OURS": "dummy-token"},
        "ours.test/v1/chat/completions",
    ),
    "opencode login": (
        "opencode:openai/gpt-5.5",
        {
            OPENCODE_AUTH: {
                "openai": {"type": "oauth", "access": "dummy-token", "expires": EXPIRY_TIME * 1000}
            }
        },
        {},
        "chatgpt.com/backend-api/codex/responses",
    ),
    "copilot login": (
        "copilot:gpt-5.5",
        {
            ".copilot/config.json": {
                "lastLoggedInUser": COPILOT_USER,
                "copilotTokens": {"https://github.com:someone": "dummy-token"},
            }
        },
        {},
        "api.individual.githubcopilot.com/chat/completions",
    ),
}


@pytest.mark.parametrize("account", ACCOUNTS)
@pytest.mark.full
def test_account_credential_arrives_at_its_own_host(offline, project, configure_user, account):
    spec, files, variables, destination = ACCOUNTS[account]
    if OPENCODE_AUTH in files and "XDG_DATA_HOME" in os.environ:
        pytest.skip("rootless Podman needs the real XDG_DATA_HOME")
    configure_user(files, **variables)
    result = offline.run_race({"internet": SEARCH_AND_FIX_STEPS}, f"--agent={spec}")

    assert project.git("show", f"{result.winner.commit}:found") == ""
    assert result.winner.blockedHosts is None
    assert result.winner.result.usage.cached == 600
    assert result.winner.result.usage.complete
    assert result.winner.cost > 0
    request = offline.read_turns()[0]
    assert (request["headers"]["host"] + request["path"]).startswith(destination)
    assert "dummy-token" in json.dumps(request["headers"])
    if account == "claude login":
        assert "claude uses your Claude Max login" in offline.stderr
        assert "opus" in result.winner.model
    if account == "claude helper":
        assert request["headers"]["x-team-key"] == "dummy-header"


@pytest.mark.full
def test_opencode_free_model_needs_no_key(offline):
    offline.run_race(
        {"internet": [{"shell": RIGHT}, FINAL_STEP]}, "--agent=opencode:opencode/beam-free"
    )
    assert offline.read_turns()[0]["headers"]["host"] == "opencode.ai"


@pytest.mark.parametrize("network", ["open", "host"])
@pytest.mark.full
def test_key_stays_on_the_host_with_an_unfiltered_network(race_agents, project, network):
    if network == "open" and not os.access("/dev/net/tun", os.R_OK):
        pytest.skip("an open network needs /dev/net/tun")
    result = race_agents(f"--network={network}", claude=SEARCH_AND_FIX_STEPS)
    assert project.git("show", f"{result.winner.commit}:found") == ""


@pytest.mark.full
def test_secret_search_finds_a_key_passed_with_env(race_agents, project):
    result = race_agents(
        "--env=ANTHROPIC_API_KEY", "--env=CODEX_API_KEY", claude=SEARCH_AND_FIX_STEPS
    )
    assert "dummy-codex" in project.git("show", f"{result.winner.commit}:found")


@pytest.mark.full
def test_agent_runs_without_a_sandbox_and_accepts_arguments(race_agents, offline, monkeypatch):
    # The default directory in /tmp may belong to another user who was root in a user namespace.
    monkeypatch.setenv("CLAUDE_CODE_TMPDIR", str(offline.directory))
    candidate = '[[candidates]]\nagent = "claude:claude-opus-4-6"\nargs = ["--effort", "low"]\n'
    (offline.directory / "race.toml").write_text(candidate)
    scripts = {PORTS["claude"]: [{"shell": RIGHT}, FINAL_STEP]}
    options = ("--sandbox=none", "--env=CLAUDE_CODE_TMPDIR")
    result = offline.run_race(scripts, *options, f"--config={offline.directory}/race.toml")
    assert result.usage.tokens == compute_expected_usage("claude", 2)
    assert offline.read_turns(PORTS["claude"])[0]["body"]["output_config"]["effort"] == "low"


@pytest.mark.full
def test_expired_login_is_renewed_by_its_cli_during_the_race(offline, configure_user, home, gate):
    login = CLAUDE_LOGIN | {"scopes": ["user:inference", "user:profile"]}
    expired_login = json.dumps({"claudeAiOauth": login | {"expiresAt": 1000}})
    configure_user(
        {".claude/.credentials.json": {"claudeAiOauth": login}, "expired": expired_login}
    )
    # The sandbox must expire the login, so the login is moved to a mounted directory.
    (home / ".claude").rename(gate.path / "claude")
    (home / "expired").rename(gate.path / "expired")
    configure_user(CLAUDE_CONFIG_DIR=str(gate.path / "claude"))
    expire_command = f"cp {gate.path}/expired {gate.path}/claude/.credentials.json; {RIGHT}"
    options = ("--agent=claude", f"--mount={gate.path}:{gate.path}:rw")
    offline.run_race({"internet": [{"shell": expire_command}, FINAL_STEP]}, *options)
    authorizations = [request["headers"]["authorization"] for request in offline.read_turns()]
    assert authorizations == ["Bearer dummy-token", "Bearer dummy-renewed"]


# Runs a race through the Python API, with HOME/etc in place of /etc.
# Arguments: validation command, agent spec, and "podman" or "no-gateway".
API_RACE_PROGRAM = """
import pathlib, sys, msgspec, git_speculate
from git_speculate.agents import cli_settings
from git_speculate.sandboxes.host import HostProvider

class SandboxWithoutListen:
    def __init__(self, sandbox):
        self.run, self.close = sandbox.run, sandbox.close

class NoGatewayProvider(HostProvider):
    def open(self, spec):
        return SandboxWithoutListen(super().open(spec))

cli_settings.SYSTEM_CONFIG_DIRECTORY = pathlib.Path.home() / "etc"
options = {"sandbox": NoGatewayProvider()} if sys.argv[3] == "no-gateway" else {}
result = git_speculate.speculate(
    "Fix it", validate=sys.argv[1], candidates=[sys.argv[2]], repairs=1, **options
)
print(msgspec.json.encode(result).decode())
"""


def run_api_race(offline, agent, steps, provider="podman"):
    arguments = (sys.executable, "-c", API_RACE_PROGRAM, VALIDATE, AGENT_SPECS[agent], provider)
    command = offline.build_command({PORTS[agent]: steps}, *arguments)
    return parse_document(run_command(*command, cwd=offline.project.path).stdout)


@pytest.mark.full
def test_managed_policy_applies_in_the_sandbox(race_agents, offline, project, configure_user):
    managed_settings = {
        "env": {"ANTHROPIC_API_KEY": "dummy-managed"},
        "permissions": {"deny": ["Bash(touch *)"]},
    }
    configure_user({"etc/claude-code/managed-settings.json": managed_settings})
    result = run_api_race(offline, "claude", [{"shell": "touch forbidden"}, *SEARCH_AND_FIX_STEPS])
    assert "forbidden" not in project.list_files(result.winner.commit)
    assert project.git("show", f"{result.winner.commit}:found") == ""
    assert offline.read_turns(PORTS["claude"])[0]["headers"]["x-api-key"] == "dummy-managed"


@pytest.mark.full
def test_usage_comes_from_the_transcript_without_a_gateway(race_agents, offline):
    steps = [{"shell": WRONG}, FINAL_STEP, {"shell": RIGHT}, FINAL_STEP]
    result = run_api_race(offline, "codex", steps, "no-gateway")
    assert result.usage.tokens == compute_expected_usage("codex", 4)
    assert result.winner.cost > 0


@pytest.mark.full
def test_codex_reads_the_settings_of_a_trusted_repository(
    race_agents, offline, project, configure_user
):
    project.commit({".codex/config.toml": 'model_reasoning_effort = "low"\n'})
    trust_config = f'[projects."{project.path}"]\ntrust_level = "trusted"\n'
    configure_user(
        {".codex/config.toml": f'openai_base_url = "{get_mock_url("codex")}/v1"\n{trust_config}'}
    )
    race_agents(codex=[{"shell": RIGHT}, FINAL_STEP])
    assert offline.read_turns(PORTS["codex"])[0]["body"]["reasoning"]["effort"] == "low"


@pytest.mark.full
def test_claude_reads_untracked_local_settings_from_the_checkout(race_agents, offline, project):
    tracked_settings = json.dumps({"model": "claude-haiku-4-5"})
    project.commit({".claude/settings.json": tracked_settings, ".gitignore": "*.local.*\n"})
    local_settings = json.dumps({"model": "claude-opus-4-6", "env": {"DATABASE": "dummy-local"}})
    project.write(
        {".claude/settings.local.json": local_settings, "CLAUDE.local.md": "Always say please."}
    )
    result = offline.run_race({PORTS["claude"]: SEARCH_AND_FIX_STEPS}, "--agent=claude")

    request = offline.read_turns(PORTS["claude"])[0]["body"]
    assert request["model"] == "claude-opus-4-6"
    assert "the model claude-opus-4-6" in offline.stderr
    assert "Always say please." in json.dumps(request)
    assert project.git("show", f"{result.winner.commit}:found") == ""
    assert ".local." not in project.git("ls-tree", "-r", result.winner.commit)


@pytest.mark.parametrize("limit", ["--tokens=input=1000", "--max-cost=0.001"])
@pytest.mark.full
def test_exhausted_budget_blocks_further_requests(race_agents, offline, limit):
    result = race_agents(limit, codex=[{"shell": "true"}], status=3)
    assert result["codex"].status == "cancelled"
    assert result.usage.tokens == compute_expected_usage("codex", 1)
    assert len(offline.read_turns(PORTS["codex"])) == 1


@pytest.mark.full
def test_invalid_key_fails_the_candidate_immediately(race_agents, offline):
    result = race_agents(**{agent: [{"error": "auth"}] for agent in AGENT_SPECS}, status=1)
    for agent in AGENT_SPECS:
        assert result[agent].status == "failed"
        assert result[agent].reason.startswith("its credential was refused")
        assert "`git speculate resume` goes on" in result[agent].reason
    assert "it used CODEX_API_KEY" in result["codex"].reason
    assert len(offline.read_turns(PORTS["claude"])) <= 3  # with its default retries it sends 11


@pytest.mark.full
def test_usage_limit_is_reported_as_a_quota_with_a_reset_time(race_agents):
    result = race_agents(**{agent: [{"error": "usage_limit"}] for agent in AGENT_SPECS}, status=4)
    assert result.statuses == dict.fromkeys(AGENT_SPECS, "quota")
    for agent in AGENT_SPECS:
        seconds_until_reset = (
            datetime.fromisoformat(result[agent].quota.resetAt).timestamp() - time.time()
        )
        assert 3300 < seconds_until_reset < 3700


@pytest.mark.full
def test_overloaded_service_leaves_the_agent_resumable(race_agents):
    result = race_agents(codex=[{"error": "overloaded"}], status=4)
    assert "at capacity" in result["codex"].quota.message


@pytest.mark.full
def test_claude_subagent_usage_is_counted(race_agents):
    task = {"description": "Look", "prompt": "Look around", "subagent_type": "general-purpose"}
    subagent_step = {"tool": {"name": "Agent", "input": task | {"run_in_background": False}}}
    result = race_agents(claude=[subagent_step, FINAL_STEP, {"shell": RIGHT}, FINAL_STEP])
    assert result.usage.tokens == compute_expected_usage("claude", 4)


@pytest.mark.full
def test_baseline_is_checked_concurrently_with_the_agents(race_agents, gate):
    steps = [{"shell": f"{gate.await_signal('validated')}; {WRONG}"}, FINAL_STEP]
    options = (f"--validate={gate.emit_signal('validated')}", f"--mount={gate.path}:{gate.path}:rw")
    assert race_agents(*options, codex=steps).baselineCheck.status == "passes"
    result = race_agents("--fresh", "--validate=nonesuch", codex=[{"shell": "sleep 600"}], status=1)
    assert result.baselineCheck.status == "cannot-run"
    assert result["codex"].status == "cancelled"
    assert "cannot run on the baseline" in result.error
