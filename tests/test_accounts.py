"""Which account, endpoint and model each built-in agent takes from the user's settings."""

import base64
import hashlib
import io
import json
import subprocess
import sys
import tarfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from git_speculate import SpeculateError
from git_speculate.agents import cli_settings, credentials
from git_speculate.agents.builtin import LaunchContext
from git_speculate.agents.command import CommandAgent
from git_speculate.agents.registry import resolve_agent
from git_speculate.agents.shell_scripts import (
    archive_user_files,
    redact_conversation_archive,
    substitute_real_credentials,
)

CLAUDE_LOGIN = {".claude/.credentials.json": {"claudeAiOauth": {"accessToken": "dummy-login"}}}
CODEX_LOGIN = {".codex/auth.json": {"tokens": {"access_token": "dummy-login"}}}
OPENCODE_AUTH = ".local/share/opencode/auth.json"
OPENCODE_CONFIG = ".config/opencode/opencode.json"


@pytest.fixture
def build_launch(home, monkeypatch):
    """A function that writes `files` in HOME, sets `variables`, and returns the launch of `spec`.

    HOME/etc replaces /etc.
    """
    monkeypatch.setattr(cli_settings, "SYSTEM_CONFIG_DIRECTORY", home / "etc")

    def build_launch(spec, files=None, args=(), **variables):
        for name, content in (files or {}).items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(content if isinstance(content, str) else json.dumps(content))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        agent_launch = resolve_agent(spec, {}, args).launch(LaunchContext(home / "checkout"))
        assert "dummy-" not in repr(
            [agent_launch.command, agent_launch.env, agent_launch.files, agent_launch.policy]
        )
        return agent_launch

    return build_launch


@pytest.fixture
def install_program(programs):
    def install_program(name, body):
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)

    return install_program


def read_endpoint_and_credentials(agent_launch):
    """Return the URL of the first route of `agent_launch`, followed by its credentials."""
    route = agent_launch.routes[0]
    return route.url, *(credential.read_value() for credential in route.credentials)


@pytest.mark.parametrize(
    ("spec", "files", "variables", "expected"),
    [
        (
            "claude",
            CLAUDE_LOGIN,
            {"ANTHROPIC_API_KEY": "dummy-key"},
            ("api.anthropic.com", "dummy-key"),
        ),
        (
            "claude",
            {".claude.json": {"primaryApiKey": "dummy-console"}},
            {},
            ("api.anthropic.com", "dummy-console"),
        ),
        (
            "claude",
            CLAUDE_LOGIN
            | {
                ".claude/settings.json": {
                    "env": {
                        "ANTHROPIC_BASE_URL": "https://a.test",
                        "ANTHROPIC_AUTH_TOKEN": "dummy-a",
                    }
                }
            },
            {"ANTHROPIC_BASE_URL": "https://b.test"},
            ("a.test", "dummy-a"),
        ),
        (
            "codex",
            CODEX_LOGIN,
            {"OPENAI_BASE_URL": "https://a.test", "OPENAI_API_KEY": "dummy-stray"},
            ("chatgpt.com/backend-api/codex", "dummy-login"),
        ),
        (
            "codex",
            {
                ".codex/config.toml": 'model_provider = "a"\n[model_providers.a]\n'
                'base_url = "https://a.test"\nenv_key = "A"\nenv_http_headers.X-Team = "TEAM"\n'
            },
            {"A": "dummy-a", "TEAM": "dummy-team"},
            ("a.test", "dummy-a", "dummy-team"),
        ),
        (
            "gemini",
            {"other/.gemini/.env": "export GEMINI_API_KEY=dummy-key # mine\n"},
            {"GEMINI_CLI_HOME": "other", "GEMINI_CLI_CUSTOM_HEADERS": "X-A: dummy-a,b, X-B: c"},
            ("generativelanguage.googleapis.com", "dummy-key", "dummy-a,b", "c"),
        ),
        (
            "opencode:anthropic/m",
            {OPENCODE_AUTH: {"anthropic": {"type": "api", "key": "dummy-stored"}}},
            {"ANTHROPIC_API_KEY": "dummy-stray"},
            ("api.anthropic.com/v1", "dummy-stored"),
        ),
        (
            "opencode:github-copilot/m",
            {
                OPENCODE_AUTH: {
                    "github-copilot": {"type": "oauth", "refresh": "dummy-r", "expires": 0}
                }
            },
            {},
            ("api.githubcopilot.com", "dummy-r"),
        ),
        (
            "opencode:togetherai/m",
            {".cache/opencode/models.json": {"togetherai": {"env": ["TOGETHER_API_KEY"]}}},
            {"TOGETHER_API_KEY": "dummy-key"},
            ("api.together.xyz/v1", "dummy-key"),
        ),
        (
            "opencode:opencode/m",
            {".cache/opencode/models.json": {"opencode": {"api": "https://opencode.ai/a/v1"}}},
            {},
            ("opencode.ai", "public"),
        ),
        (
            "opencode",
            {
                OPENCODE_CONFIG: '{"model": "ours/m", // a comment\n "provider": {"ours": '
                '{"options": {"baseURL": "https://a.test/v1", "apiKey": "{env:OURS}"},}}}'
            },
            {"OURS": "dummy-key"},
            ("a.test/v1", "dummy-key"),
        ),
        (
            "copilot",
            {},
            {"GH_TOKEN": "dummy-token", "COPILOT_GH_HOST": "ours.ghe.com", "GH_HOST": "a.test"},
            ("copilot-api.ours.ghe.com", "dummy-token"),
        ),
    ],
)
def test_endpoint_and_credentials_come_from_the_cli_settings(
    build_launch, home, monkeypatch, spec, files, variables, expected
):
    monkeypatch.chdir(home)
    assert read_endpoint_and_credentials(build_launch(spec, files, **variables)) == (
        f"https://{expected[0]}",
        *expected[1:],
    )


@pytest.mark.parametrize(
    ("spec", "files", "variables", "error_pattern"),
    [
        ("claude", CLAUDE_LOGIN, {"CLAUDE_CODE_USE_BEDROCK": "1"}, "AWS_BEARER_TOKEN_BEDROCK"),
        ("claude", CLAUDE_LOGIN, {"CLAUDE_CODE_USE_FOUNDRY": "1"}, "Entra"),
        ("claude", CLAUDE_LOGIN, {"CLAUDE_CODE_USE_VERTEX": "1"}, "gcloud auth"),
        ("claude", CLAUDE_LOGIN, {"CLAUDE_CODE_USE_MANTLE": "1"}, "CLAUDE_CODE_USE_MANTLE"),
        (
            "claude",
            CLAUDE_LOGIN,
            {"ANTHROPIC_BASE_URL": "a.test"},
            "ANTHROPIC_BASE_URL: .* http://",
        ),
        ("gemini", {}, {"GEMINI_API_KEY": "dummy-k", "GOOGLE_GEMINI_BASE_URL": "a"}, "BASE_URL: "),
        ("copilot:m", {}, {"COPILOT_PROVIDER_BASE_URL": "a"}, "BASE_URL: "),
        (
            "claude",
            CLAUDE_LOGIN | {".claude/settings.json": {"apiKeyHelper": "false"}},
            {},
            "apiKeyHelper",
        ),
        ("claude", CLAUDE_LOGIN | {".claude/settings.json": "{"}, {}, "settings.json is damaged"),
        ("claude", CLAUDE_LOGIN | {".claude/settings.json": {"env": 1}}, {}, "claude's settings"),
        (
            "claude",
            CLAUDE_LOGIN | {"checkout/.claude/settings.local.json": {"apiKeyHelper": "echo x"}},
            {},
            "settings.local.json sets apiKeyHelper",
        ),
        (
            "codex",
            {".codex/config.toml": 'cli_auth_credentials_store = "keyring"'},
            {"OPENAI_API_KEY": "dummy-stray"},
            "keyring",
        ),
        ("codex", CODEX_LOGIN | {".codex/config.toml": 'model_provider = "ollama"'}, {}, "ollama"),
        (
            "gemini",
            {".gemini/settings.json": {"security": {"auth": {"selectedType": "vertex-ai"}}}},
            {"GEMINI_API_KEY": "dummy-stray"},
            "Vertex",
        ),
    ],
)
def test_unusable_account_raises_an_error_that_names_the_setting(
    build_launch, install_program, spec, files, variables, error_pattern
):
    for name in ("gcloud", "secret-tool"):
        install_program(name, "exit 1")
    with pytest.raises(SpeculateError, match=error_pattern):
        build_launch(spec, files, **variables).all_secrets()


def test_model_comes_from_the_cli_settings(build_launch):
    files = {".claude/settings.json": {"model": "opus"}}
    claude = build_launch("claude", CLAUDE_LOGIN | files, ANTHROPIC_DEFAULT_OPUS_MODEL="ours")
    assert json.loads(claude.files[".claude/settings.json"]) == {"model": "opus"}
    assert claude.env["ANTHROPIC_DEFAULT_OPUS_MODEL"] == "ours"
    assert build_launch("claude", args=["--model", "haiku"]).model == "haiku"
    files = {".gemini/settings.json": {"model": {"name": "ours"}}}
    assert build_launch("gemini", files, GEMINI_API_KEY="dummy-key").model == "ours"


def test_keychain_is_queried_for_the_cli_entry(build_launch, install_program, home, monkeypatch):
    def install_keychain_stub(name, entry, secret):
        install_program(name, f"""case "$*" in *'{entry}'*) echo '{json.dumps(secret)}' ;; esac""")

    directory_hash = hashlib.sha256(str(home / ".codex").encode()).hexdigest()[:16]
    install_keychain_stub(
        "secret-tool", f"Codex Auth username cli|{directory_hash}", {"OPENAI_API_KEY": "dummy-c"}
    )
    files = {".codex/config.toml": 'cli_auth_credentials_store = "keyring"'}
    assert read_endpoint_and_credentials(build_launch("codex", files))[1] == "dummy-c"

    install_keychain_stub(
        "secret-tool", "gemini-cli-api-key", {"token": {"accessToken": "dummy-g"}}
    )
    files = {".gemini/settings.json": {"security": {"auth": {"selectedType": "gemini-api-key"}}}}
    assert read_endpoint_and_credentials(build_launch("gemini", files))[1] == "dummy-g"

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(cli_settings, "MACOS_SYSTEM_CONFIG_DIRECTORY", home / "Library")
    entry = f"Claude Code-credentials-{hashlib.sha256(b'/work-account').hexdigest()[:8]} -a me"
    install_keychain_stub("security", entry, {"claudeAiOauth": {"accessToken": "dummy-k"}})
    assert (
        read_endpoint_and_credentials(
            build_launch("claude", CLAUDE_CONFIG_DIR="/work-account", USER="me")
        )[1]
        == "dummy-k"
    )


def test_concurrent_requests_renew_a_login_once(build_launch, install_program, home):
    path = ".gemini/oauth_creds.json"
    renewed_login = {"access_token": "dummy-new", "expiry_date": (time.time() + 9000) * 1000}
    install_program(
        "gemini",
        f"echo >>{home}/renewals; echo '{json.dumps(renewed_login)}' >new; mv new ~/{path}",
    )
    gemini = build_launch("gemini", {path: {"access_token": "dummy-old", "expiry_date": 1000}})
    with ThreadPoolExecutor(8) as pool:
        assert {token for _, token in pool.map(read_endpoint_and_credentials, [gemini] * 8)} == {
            "dummy-new"
        }
    assert (home / "renewals").read_text() == "\n"


def test_managed_policy_is_copied_without_credentials(build_launch):
    managed_settings = {
        "env": {
            "ANTHROPIC_BASE_URL": "https://a.test",
            "ANTHROPIC_AUTH_TOKEN": "dummy-a",
            "X": "1",
        },
        "permissions": {"deny": ["WebFetch"], "disableBypassPermissionsMode": "disable"},
    }
    files = {
        "etc/claude-code/managed-settings.json": managed_settings,
        "etc/claude-code/managed-settings.d/1.json": {"permissions": {"deny": ["Bash(rm *)"]}},
        "etc/claude-code/CLAUDE.md": "Be careful.",
        "etc/codex/managed_config.toml": 'model = "ours"\n[mcp_servers.a.env]\nTOKEN = "dummy-m"',
    }
    claude = build_launch("claude", CLAUDE_LOGIN | files)
    policy = json.loads(claude.policy["/etc/claude-code/managed-settings.json"])
    assert read_endpoint_and_credentials(claude) == ("https://a.test", "dummy-a")
    assert policy["env"] == {"X": "1"}
    assert policy["permissions"]["deny"] == ["WebFetch", "Bash(rm *)"]
    assert policy["permissions"]["disableBypassPermissionsMode"] == "disable"
    assert claude.policy["/etc/claude-code/CLAUDE.md"] == "Be careful."
    codex = build_launch("codex", CODEX_LOGIN)
    assert tomllib.loads(codex.policy["/etc/codex/managed_config.toml"])["model"] == "ours"


def test_codex_trusts_the_workspace_only_if_the_checkout_is_trusted(build_launch, home):
    assert "trust_level" not in build_launch("codex", CODEX_LOGIN).command
    files = {".codex/config.toml": f'[projects."{home}/checkout"]\ntrust_level = "trusted"'}
    assert "trust_level" in build_launch("codex", files).command


def test_launch_without_gateway_gets_the_real_credential_unless_it_can_push(build_launch):
    variables = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_BASE_URL": "http://localhost:1"}
    assert (
        variables.items()
        <= substitute_real_credentials(build_launch("claude", **variables)).env.items()
    )
    with pytest.raises(SpeculateError, match="GH_TOKEN"):
        substitute_real_credentials(build_launch("copilot", GH_TOKEN="dummy-token"))


def test_skills_are_copied_through_symlinks_without_secrets(build_launch, home):
    files = {f"skill-store/tidy/{name}": "x" for name in ("SKILL.md", ".env", "node_modules/a")}
    build_launch("claude", CLAUDE_LOGIN | files)
    (home / ".claude/skills").symlink_to(home / "skill-store")
    (home / "skill-store/tidy/loop").symlink_to(home / "skill-store")
    with tarfile.open(
        fileobj=io.BytesIO(archive_user_files(build_launch("claude").copies))
    ) as archive:
        assert archive.getnames() == [".claude/skills/tidy/SKILL.md"]


def test_saved_conversation_has_credentials_redacted():
    archive_buffer = io.BytesIO()
    with tarfile.open(fileobj=archive_buffer, mode="w") as archive:
        entry = tarfile.TarInfo("session")
        entry.size = 13
        archive.addfile(entry, io.BytesIO(b"KEY=dummy-key"))
    redacted_archive = redact_conversation_archive(
        base64.encodebytes(archive_buffer.getvalue()), ["dummy-key"]
    )
    with tarfile.open(fileobj=io.BytesIO(redacted_archive)) as archive:
        assert archive.extractfile("session").read() == b"KEY=*********"


def test_repository_sets_the_claude_model_unless_managed_settings_do(build_launch):
    files = {
        ".claude/settings.json": {"model": "sonnet"},
        "checkout/.claude/settings.json": {"model": "haiku"},
    }
    assert build_launch("claude", CLAUDE_LOGIN | files).model == "haiku"
    managed_settings = {"etc/claude-code/managed-settings.json": {"model": "opus"}}
    assert build_launch("claude", managed_settings).model == "opus"


def test_trusted_repository_sets_the_codex_model_but_not_the_endpoint(build_launch, home):
    user_config = 'model = "gpt-5.5"\n'
    files = {
        ".codex/config.toml": user_config,
        "checkout/.codex/config.toml": 'model = "gpt-5.4"\nopenai_base_url = "https://a.test"',
    }
    assert build_launch("codex", CODEX_LOGIN | files).model == "gpt-5.5"
    trust_config = f'[projects."{home}/checkout"]\ntrust_level = "trusted"'
    codex = build_launch("codex", {".codex/config.toml": user_config + trust_config})
    assert codex.model == "gpt-5.4"
    assert codex.routes[0].address == ("chatgpt.com", 443)


def test_account_description_includes_the_credential_source(build_launch):
    files = {".claude/settings.json": {"env": {"ANTHROPIC_AUTH_TOKEN": "dummy-a"}}}
    assert build_launch("claude", files).account == "ANTHROPIC_AUTH_TOKEN from its settings.json"
    files = {".codex/config.toml": 'model_provider = "a"\nmodel_providers.a.env_key = "OURS"'}
    assert build_launch("codex", files, OURS="dummy-a").account == "OURS for its provider a"


def test_account_description_includes_the_endpoint_port(build_launch):
    claude = build_launch("claude", CLAUDE_LOGIN, ANTHROPIC_BASE_URL="http://127.0.0.1:8799")
    assert claude.account.endswith(" at 127.0.0.1:8799")


def test_variable_is_a_secret_only_if_its_name_or_value_resembles_one(monkeypatch):
    variables = {"MY_MODE": "production", "MY_PASSWORD": "swordfish", "MY_ID": "a1b2c3d4e5"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    secrets = CommandAgent("true", env=list(variables)).launch().secrets
    assert set(secrets) == {"swordfish", "a1b2c3d4e5"}


@pytest.mark.parametrize(
    ("spec", "files", "variables", "uses_login"),
    [
        ("claude", CLAUDE_LOGIN, {}, True),
        ("claude", {".claude.json": {"primaryApiKey": "dummy-key"}}, {}, True),
        ("claude", CLAUDE_LOGIN, {"CLAUDE_CODE_OAUTH_TOKEN": "dummy-token"}, False),
        ("codex", CODEX_LOGIN, {}, True),
        ("codex", {".codex/auth.json": {"OPENAI_API_KEY": "dummy-key"}}, {}, True),
        ("codex", CODEX_LOGIN, {"CODEX_API_KEY": "dummy-key"}, False),
        ("gemini", {".gemini/oauth_creds.json": {"access_token": "dummy-login"}}, {}, True),
        ("copilot", {}, {"GH_TOKEN": "dummy-token"}, False),
        ("opencode:openai/m", {OPENCODE_AUTH: {"openai": {"type": "oauth"}}}, {}, True),
        # The account's description contains " login".
        (
            "claude",
            {},
            {"ANTHROPIC_API_KEY": "k", "ANTHROPIC_BASE_URL": "https://login.test"},
            False,
        ),
    ],
)
def test_built_in_launch_reports_whether_it_uses_a_login(
    build_launch, spec, files, variables, uses_login
):
    agent_launch = build_launch(spec, files, **variables)
    assert agent_launch.is_built_in
    assert agent_launch.uses_login is uses_login


def test_command_launch_is_not_built_in():
    agent_launch = CommandAgent("true").launch()
    assert not agent_launch.is_built_in
    assert not agent_launch.uses_login


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('GEMINI_API_KEY="dummy-${HOME}$HOME"', "dummy-${HOME}$HOME"),
        ("GEMINI_API_KEY=dummy-a#comment", "dummy-a"),
        ("GEMINI_API_KEY = 'dummy-a#b' # comment", "dummy-a#b"),
        (r'GEMINI_API_KEY="dummy-\t\\"', r"dummy-\t\\"),
        ("not an assignment\nNO_VALUE\nGEMINI_API_KEY=dummy-a\r\n", "dummy-a"),
        ("\ufeffGEMINI_API_KEY=dummy-a", "dummy-a"),
    ],
)
def test_gemini_dotenv_is_parsed_like_its_cli(build_launch, caplog, text, expected):
    agent_launch = build_launch("gemini", {".gemini/.env": text})
    assert read_endpoint_and_credentials(agent_launch)[1] == expected
    assert [record for record in caplog.records if record.name.startswith("dotenv")] == []


def test_null_setting_is_forwarded(build_launch):
    settings = {"agent": {"build": {"temperature": None}}}
    agent_launch = build_launch(
        "opencode:openai/m", {OPENCODE_CONFIG: settings}, OPENAI_API_KEY="dummy-a"
    )
    assert json.loads(agent_launch.env["OPENCODE_CONFIG_CONTENT"])["agent"] == settings["agent"]


def test_credential_helper_reports_a_timeout_and_logs_no_arguments(monkeypatch, caplog):
    caplog.set_level("DEBUG", "git_speculate")
    assert credentials.CredentialHelper("helper", ["echo", "dummy-a"]).get_key() == "dummy-a"
    monkeypatch.setattr(credentials, "_COMMAND_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(SpeculateError, match=r"helper timed out after 0\.05s"):
        credentials.CredentialHelper("helper", ["sleep", "60"]).get_key()
    assert "ran echo" in caplog.text
    assert "dummy-a" not in caplog.text


def test_resolving_an_agent_imports_only_its_adapter():
    script = (
        "import sys; from git_speculate.agents.registry import resolve_agent;"
        "resolve_agent('gemini', {}); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "git_speculate.agents.gemini" in modules
    assert {"git_speculate.agents.claude", "dotenv", "cryptography"}.isdisjoint(modules)
