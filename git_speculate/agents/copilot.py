"""The adapter for GitHub Copilot CLI: its launch, its account and its output."""

import json
import os

from git_speculate.agents.builtin import Account, BuiltInAgent, LaunchContext
from git_speculate.agents.cli_settings import (
    Settings,
    find_files,
    find_shared_skills,
    get_user_directory,
    merge_settings,
    read_settings,
    select_keys,
)
from git_speculate.agents.credentials import (
    CredentialHelper,
    MissingCredentialError,
    read_keychain,
    try_read_output,
)
from git_speculate.agents.json_events import JsonObject, JsonTranscript, format_tool_call
from git_speculate.agents.protocol import Launch, Transcript
from git_speculate.agents.routes import (
    METADATA_REQUEST_PATTERN,
    NO_REQUEST_PATTERN,
    Credential,
    Route,
    generate_placeholder,
    get_endpoint_url,
)
from git_speculate.race.result import Quota, Tokens

# The built-in MCP server would act on GitHub as the user, which the gateway denies.
_BASE_COMMAND = "copilot --output-format json --allow-all --no-ask-user --disable-builtin-mcps"
_LOGIN_HINT = "run `copilot login`, or set COPILOT_GITHUB_TOKEN"
_PROVIDER_VARIABLES = (
    r"COPILOT_PROVIDER_(TYPE|WIRE_API|WIRE_MODEL|MODEL_ID|AZURE_API_VERSION|MAX_\w+_TOKENS)"
)
# The second fetches the managed policy.
_ACCOUNT_REQUESTS = r"GET /copilot_internal/(user|managed_settings|content_exclusion)"
_METADATA_REQUESTS = rf"{METADATA_REQUEST_PATTERN}|POST /models/session(/intent)?"
_API_SUBDOMAINS = ("api", "api.individual", "api.business", "api.enterprise")


class Copilot(BuiltInAgent):
    def build_launch(self, context: LaunchContext) -> tuple[Launch, Account]:
        directory = get_user_directory("COPILOT_HOME", ".copilot")
        settings = read_settings(directory / "config.json")
        settings |= read_settings(directory / "settings.json")
        if url := get_endpoint_url(os.environ, "COPILOT_PROVIDER_BASE_URL"):
            account = _resolve_provider_account(url)
        else:
            account = _resolve_github_account(settings)
        config = select_keys(settings, "model|effortLevel")
        env = select_keys(os.environ, "COPILOT_(MODEL|OFFLINE|AUTO_TIER)")
        copies = find_files(directory, ".copilot", "*.md", "instructions", "skills", "agents")
        command = self.append_user_options(_BASE_COMMAND)
        return Launch(
            command,
            env=env | {"COPILOT_AUTO_UPDATE": "false"},
            files={".copilot/settings.json": json.dumps(config)},
            session=".copilot/session-state/*/events.jsonl",
            record='"type": ?"session.usage_record"',
            traces=".copilot/logs",
            dispensable_hosts=["*.githubcopilot.com", "api.github.com"],
            copies=copies | find_shared_skills(),
            conversation=".copilot/session-state .copilot/session-store.db*",
            resume=f"{command} --continue",
            model=self.requested_model or env.get("COPILOT_MODEL") or settings.get("model"),
        ), account

    def transcript(self) -> Transcript:
        return _CopilotTranscript()


class _CopilotTranscript(JsonTranscript):
    """A parser for `copilot --output-format json`."""

    def handle_event(self, event: JsonObject) -> str | None:
        match event:
            case {"type": "assistant.message", "data": {"content": str(text)}} if text:
                self.text = text
                return text
            case {"type": "tool.execution_start", "data": call}:
                return format_tool_call(call["toolName"], call["arguments"])
            case {"type": "session.error", "data": {"message": str(message)} as error}:
                self.failure = message
                error_type = error.get("errorType")
                if error_type == "authentication":
                    self.record_auth_failure(message)
                elif error_type in ("rate_limit", "quota") or error.get("statusCode", 0) >= 500:
                    self.quota = Quota(message)
                return message
            case {"type": "result", "exitCode": exit_status}:
                self.counted_all = True
                if exit_status == 0:  # the CLI has recovered from any error
                    self.failure = None
        return None

    def handle_session_record(self, record: JsonObject) -> None:
        usage = record["data"]["usage"]
        cached, created = usage.get("cacheReadTokens", 0), usage.get("cacheWriteTokens", 0)
        uncached = usage["inputTokens"] - cached - created
        tokens = Tokens(uncached, cached, created, usage["outputTokens"])
        self.record_response_usage(record["id"], tokens)


def _resolve_provider_account(url: str) -> Account:
    account = Account("its provider", [Route(url)], select_keys(os.environ, _PROVIDER_VARIABLES))
    if command := os.environ.get("COPILOT_PROVIDER_API_KEY_COMMAND"):
        helper = CredentialHelper("COPILOT_PROVIDER_API_KEY_COMMAND", ["sh", "-c", command], 0)
        account.add_key("COPILOT_PROVIDER_API_KEY", Credential(helper.get_key))
    else:
        account.add_key_variables(os.environ, "COPILOT_PROVIDER_API_KEY")
    account.add_key_variables(os.environ, "COPILOT_PROVIDER_BEARER_TOKEN")
    account.add_custom_headers(os.environ, "COPILOT_PROVIDER_HEADERS", r"\n|\\n")
    return account.set_endpoint_variable("COPILOT_PROVIDER_BASE_URL")


def _resolve_github_account(settings: Settings) -> Account:
    requested_host = os.environ.get("COPILOT_GH_HOST") or os.environ.get("GH_HOST")
    host = _normalize_host(requested_host or "github.com")
    user = settings.get("lastLoggedInUser") or settings.get("last_logged_in_user")
    if variable := _find_token_variable():
        description, token = variable, os.environ[variable]
    elif user and (not requested_host or _normalize_host(user["host"]) == host):
        description, token = f"the login of {user['login']}", _read_stored_token(settings, user)
        host = _normalize_host(user["host"])
    elif token := try_read_output("gh", "auth", "token", "--hostname", host):
        description = "your gh login"
    else:
        raise MissingCredentialError("copilot", _LOGIN_HINT)

    # The CLI rejects a token without one of GitHub's prefixes. Only a token that was created for
    # Copilot alone is unlikely to have push access.
    placeholder = generate_placeholder("github_pat_")
    is_copilot_token = variable == "COPILOT_GITHUB_TOKEN"
    key = Credential(lambda: token, placeholder, is_allowed_in_sandbox=is_copilot_token)
    model_urls = [f"https://copilot-api.{host}"]
    if host == "github.com":
        model_urls = [f"https://{subdomain}.githubcopilot.com" for subdomain in _API_SUBDOMAINS]
    routes = [Route(url, [key], unmetered_pattern=_METADATA_REQUESTS) for url in model_urls]
    routes.append(Route(f"https://api.{host}", [key], NO_REQUEST_PATTERN, _ACCOUNT_REQUESTS))
    env = {"COPILOT_GITHUB_TOKEN": key.placeholder, "COPILOT_GH_HOST": host}
    description += f" on {host}"
    return Account(description, routes, env, is_subscription=True, uses_login=not variable)


def _find_token_variable() -> str | None:
    for name in ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN"):
        value = os.environ.get(name)
        if value and not value.startswith("ghp_"):  # the CLI accepts no classic token
            return name
    return None


def _read_stored_token(settings: Settings, user: Settings) -> str:
    entry = f"{user['host']}:{user['login']}"
    tokens_in_file = merge_settings(*select_keys(settings, "(auth|copilot)(T|_t)okens").values())
    token = read_keychain("copilot-cli", entry) or tokens_in_file.get(entry)
    if isinstance(token, dict):
        token = token.get("token")
    if not token:
        raise MissingCredentialError(
            "copilot",
            f"the login of {user['login']} could not be read from the keyring (on Linux that "
            f"requires secret-tool); {_LOGIN_HINT}",
        )
    return str(token)


def _normalize_host(host: str) -> str:
    return host.removeprefix("https://").rstrip("/")
