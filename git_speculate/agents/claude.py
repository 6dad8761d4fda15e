"""The adapter for Claude Code: its launch, its account and its output."""

import getpass
import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from git_speculate.agents.builtin import Account, BuiltInAgent, LaunchContext, format_epoch_seconds
from git_speculate.agents.cli_settings import (
    Settings,
    find_files,
    get_system_directory,
    get_user_directory,
    merge_settings,
    parse_settings,
    read_policy_files,
    read_settings,
    remove_secrets,
    select_keys,
)
from git_speculate.agents.credentials import (
    AccessToken,
    CredentialHelper,
    Login,
    MissingCredentialError,
    UnsupportedAuthError,
    read_keychain,
)
from git_speculate.agents.json_events import (
    JsonObject,
    JsonTranscript,
    format_tool_call,
    parse_anthropic_usage,
)
from git_speculate.agents.protocol import Launch, Transcript
from git_speculate.agents.routes import (
    METADATA_REQUEST_PATTERN,
    NO_REQUEST_PATTERN,
    Credential,
    Route,
    build_vertex_url,
    get_endpoint_url,
)
from git_speculate.race.result import Quota, Tokens
from git_speculate.util.errors import SpeculateError
from git_speculate.util.text import truncate_line

_BASE_COMMAND = (
    "claude -p --output-format stream-json --verbose --include-partial-messages "
    "--forward-subagent-text --dangerously-skip-permissions"
)
# The user's other settings name hooks, servers and paths that a sandbox does not have.
_FORWARDED_SETTINGS = (
    "model|fallbackModel|modelOverrides|effortLevel|alwaysThinkingEnabled|language|outputStyle"
    "|attribution|includeCoAuthoredBy"
)
_FORWARDED_VARIABLES = (
    r"ANTHROPIC_(\w+_)?MODEL(_\w+)?|ANTHROPIC_BETAS|MAX_THINKING_TOKENS|API_TIMEOUT_MS"
    r"|BASH_\w+_TIMEOUT_MS|DISABLE_PROMPT_CACHING\w*|CLAUDE_CODE_(MAX_RETRIES|EFFORT_LEVEL"
    r"|MAX_OUTPUT_TOKENS|SUBAGENT_MODEL|DISABLE_EXPERIMENTAL_BETAS)"
)
_ACCOUNT_VARIABLES = (
    r"ANTHROPIC_\w*(BASE_URL|API_KEY|AUTH_TOKEN|CUSTOM_HEADERS)|AWS_BEARER_TOKEN_BEDROCK"
    r"|CLAUDE_CODE_(OAUTH_TOKEN|USE_BEDROCK|USE_VERTEX|USE_FOUNDRY|SKIP_\w+_AUTH)"
)
_UNSUPPORTED_VARIABLES = (
    r"CLAUDE_CODE_(USE_(ANTHROPIC_AWS|ANTHROPIC_GOOGLE_CLOUD|MANTLE|GATEWAY)|CLIENT_CERT)"
    r"|ANTHROPIC_(PROFILE|UNIX_SOCKET|FEDERATION_RULE_ID)"
)
# If the first two were denied, the CLI would run without the managed policy.
_ACCOUNT_REQUESTS = r"GET /api/(claude_code/(settings|policy_limits)|oauth/profile)"
_SANDBOX_POLICY_DIRECTORY = "/etc/claude-code"
_LOCAL_SETTINGS_PATH = ".claude/settings.local.json"
_USER_FILE_GLOBS = ("*.md", "rules", "skills", "agents", "commands", "output-styles")
_TRANSIENT_ERROR_TYPES = ("rate_limit", "billing_error", "server_error", "overloaded")


class Claude(BuiltInAgent):
    def build_launch(self, context: LaunchContext) -> tuple[Launch, Account]:
        directory = get_user_directory("CLAUDE_CONFIG_DIR", ".claude")
        policy_directory = get_system_directory("claude-code", "ClaudeCode")
        managed = _read_managed_settings(policy_directory)
        settings = merge_settings(read_settings(directory / "settings.json"), managed)
        env = {**os.environ, **_get_settings_env(settings)}
        project_settings = {
            name: _read_project_settings(context.checkout / name, settings, env)
            for name in (".claude/settings.json", _LOCAL_SETTINGS_PATH)
            if context.checkout
        }
        account = _resolve_account(directory, settings, env)

        config = _select_forwarded_settings(settings) | account.settings
        if context.is_filtered:  # the gateway would deny its query to Anthropic about each host
            config["skipWebFetchPreflight"] = True
        files = {".claude/settings.json": json.dumps(config)}
        copies = find_files(directory, ".claude", *_USER_FILE_GLOBS)

        # The user's untracked files in the checkout go to HOME, so that no commit includes them.
        command = _BASE_COMMAND
        if context.is_untracked(_LOCAL_SETTINGS_PATH):
            local_settings = project_settings[_LOCAL_SETTINGS_PATH]
            local_env = select_keys(_get_settings_env(local_settings), _FORWARDED_VARIABLES)
            local_config = _select_forwarded_settings(local_settings) | {"env": local_env}
            files[_LOCAL_SETTINGS_PATH] = json.dumps(local_config)
            command += f' --settings "$HOME/{_LOCAL_SETTINGS_PATH}"'  # overrides the repository's
        if context.checkout and context.is_untracked("CLAUDE.local.md"):
            copies[".claude/rules/CLAUDE.local.md"] = context.checkout / "CLAUDE.local.md"
        command = self.append_user_options(command)
        layers = [settings, *project_settings.values(), managed]
        return Launch(
            command,
            env={
                **select_keys(env, _FORWARDED_VARIABLES),
                "IS_SANDBOX": "1",  # otherwise the CLI refuses to run as root
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            },
            files=files,
            # The stream does not report a subagent's output tokens.
            session=".claude/projects/*/*/subagents/*.jsonl",
            record='"output_tokens"',
            traces=".claude/shell-snapshots .claude/session-env .claude.json .claude/backups",
            copies=copies,
            policy=_build_policy_files(policy_directory, managed),
            conversation=".claude/projects",
            resume=f"{command} --continue",
            model=self.requested_model or _get_configured_model(merge_settings(*layers)),
        ), account

    def transcript(self) -> Transcript:
        return _ClaudeTranscript()


class _ClaudeTranscript(JsonTranscript):
    """A parser for `claude --output-format stream-json`."""

    _error_type: str | None = None

    def handle_event(self, event: JsonObject) -> str | None:
        match event:
            case {"type": "system", "subtype": "init", "model": str(model)}:
                self.model = truncate_line(model)
            case {"type": "assistant", "message": message}:
                self._error_type = event.get("error")
                self.handle_session_record(event)
                return "\n".join(filter(None, map(_format_content_block, message["content"])))
            case {"type": "stream_event", "event": {"type": "message_start"} as start}:
                self.handle_session_record(start)
            case {"type": "stream_event", "event": {"type": "message_delta", "usage": usage}}:
                self.record_response_usage(event["api_message_id"], parse_anthropic_usage(usage))
            case {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected"} as limit}:
                self.reset_at = format_epoch_seconds(limit["resetsAt"])
            case {"subtype": "api_retry", "error_status": status}:
                if status == 401:  # the CLI would retry for three minutes
                    self.record_auth_failure("HTTP 401")
                return f"retrying after {event.get('error')} ({status})"
            case {"type": "result"}:
                self._handle_result(event)
        return None

    def handle_session_record(self, record: JsonObject) -> None:
        message = record["message"]
        self.record_response_usage(message["id"], parse_anthropic_usage(message["usage"]))

    def _handle_result(self, result: JsonObject) -> None:
        keys = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")
        usages = result.get("modelUsage", {}).values()
        model_tokens = [Tokens(*[usage.get(key, 0) for key in keys]) for usage in usages]
        self.record_total_usage(sum(model_tokens, Tokens()))
        self.text = str(result.get("result") or "")
        self.counted_all = True
        if result.get("is_error"):  # the subtype is "success" even then
            self.failure = self.text or str(result.get("subtype"))
            if self._error_type == "authentication_failed":
                self.record_auth_failure(self.failure)
            elif self._error_type in _TRANSIENT_ERROR_TYPES:
                self.quota = Quota(self.failure, self.reset_at)


def _format_content_block(block: JsonObject) -> str | None:
    is_tool_call = block["type"] == "tool_use"
    return format_tool_call(block["name"], block["input"]) if is_tool_call else block.get("text")


def _get_settings_env(settings: Settings) -> dict[str, str]:
    return {name: str(value) for name, value in settings.get("env", {}).items()}


def _select_forwarded_settings(settings: Settings) -> Settings:
    forwarded = select_keys(settings, _FORWARDED_SETTINGS)
    if deny_rules := settings.get("permissions", {}).get("deny"):
        forwarded["permissions"] = {"deny": deny_rules}
    return forwarded


def _get_configured_model(settings: Settings) -> str | None:
    env = {**os.environ, **_get_settings_env(settings)}
    model = env.get("ANTHROPIC_MODEL") or settings.get("model")
    return str(model) if model else None


def _read_project_settings(path: Path, user_settings: Settings, env: dict[str, str]) -> Settings:
    """Read `path`. Raise if it changes the account: a checkout is not trusted with a credential."""
    settings = read_settings(path)
    account_env = select_keys(_get_settings_env(settings), _ACCOUNT_VARIABLES)
    conflicts = [name for name, value in account_env.items() if env.get(name) != value]
    if settings.get("apiKeyHelper") not in (None, user_settings.get("apiKeyHelper")):
        conflicts.append("apiKeyHelper")
    if conflicts:
        raise SpeculateError(
            "agent",
            f"{path} sets {conflicts[0]}, but a race takes claude's account only from outside the "
            "checkout; set it in your environment or your own settings.json too",
        )
    return settings


def _read_managed_settings(directory: Path) -> Settings:
    drop_ins = sorted(directory.glob("managed-settings.d/*.json"))
    layers = map(read_settings, [directory / "managed-settings.json", *drop_ins])
    return merge_settings(*layers, join_lists=True)


def _build_policy_files(directory: Path, managed: Settings) -> dict[str, str]:
    """Return the managed files without their account settings, which only the gateway needs."""
    target = _SANDBOX_POLICY_DIRECTORY
    policy = read_policy_files(directory, target, "*.md", ".claude/**/*")
    if (directory / "managed-mcp.json").exists():  # its presence forbids all other servers
        policy[f"{target}/managed-mcp.json"] = '{"mcpServers": {}}'
    if not managed:
        return policy
    settings = remove_secrets(managed)
    for name in list(settings.get("env", {})):
        if re.fullmatch(f"{_ACCOUNT_VARIABLES}|NODE_EXTRA_CA_CERTS", name):
            del settings["env"][name]
    policy[f"{target}/managed-settings.json"] = json.dumps(settings).replace(str(directory), target)
    hooks = re.findall(rf"{re.escape(str(directory))}/(\w[\w./-]*)", str(settings.get("hooks")))
    return read_policy_files(directory, target, *hooks) | policy


def _resolve_account(directory: Path, settings: Settings, env: dict[str, str]) -> Account:
    for name, value in select_keys(env, _UNSUPPORTED_VARIABLES).items():
        if value.lower() not in ("0", "false"):
            raise UnsupportedAuthError("claude", name, "unset it to race with another account")
    if _is_enabled(env, "CLAUDE_CODE_USE_BEDROCK"):
        account = _resolve_bedrock_account(env)
    elif _is_enabled(env, "CLAUDE_CODE_USE_VERTEX"):
        account = _resolve_vertex_account(env)
    elif _is_enabled(env, "CLAUDE_CODE_USE_FOUNDRY"):
        account = _resolve_foundry_account(env)
    else:
        account = _resolve_anthropic_account(directory, settings, env)
        if env.get("ANTHROPIC_BASE_URL"):
            account.set_endpoint_variable("ANTHROPIC_BASE_URL")
    account.add_custom_headers(env, "ANTHROPIC_CUSTOM_HEADERS", r"\r?\n")
    account.set_network_env(env)
    return account


def _is_enabled(env: Mapping[str, str], name: str) -> bool:
    return env.get(name, "").lower() in ("1", "true", "yes", "on")


def _resolve_anthropic_account(directory: Path, settings: Settings, env: dict[str, str]) -> Account:
    url = get_endpoint_url(env, "ANTHROPIC_BASE_URL") or "https://api.anthropic.com"
    route = Route(url, (), "POST /v1/messages", f"{METADATA_REQUEST_PATTERN}|{_ACCOUNT_REQUESTS}")
    account = Account("", [route])

    def try_add_keys(*names: str) -> bool:
        set_names = account.add_key_variables(env, *names)
        account.description = " and ".join(
            f"{name} from its settings.json" if name in settings.get("env", {}) else name
            for name in set_names
        )
        return bool(set_names)

    if try_add_keys("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"):
        return account
    if command := settings.get("apiKeyHelper"):
        ttl_ms = env.get("CLAUDE_CODE_API_KEY_HELPER_TTL_MS", "")
        ttl_seconds = int(ttl_ms) / 1000 if ttl_ms.isdecimal() else 300
        helper = CredentialHelper("claude's apiKeyHelper", ["sh", "-c", command], ttl_seconds, env)
        key = Credential(helper.get_key)
        account.description = "the key from apiKeyHelper"
        account.add_credentials([key])
        # The CLI sends only a helper's key in both of the headers that a company's gateway reads.
        account.settings["apiKeyHelper"] = f"echo {shlex.quote(key.placeholder)}"
    elif try_add_keys("CLAUDE_CODE_OAUTH_TOKEN"):
        account.env |= select_keys(env, "CLAUDE_CODE_(SUBSCRIPTION_TYPE|RATE_LIMIT_TIER)")
        account.is_subscription = True
    elif console_key := _read_console_key():
        account.description, account.uses_login = "your Console login", True
        account.add_key("ANTHROPIC_API_KEY", Credential.from_value(console_key))
    else:
        _add_subscription_login(account, directory)
    return account


def _add_subscription_login(account: Account, directory: Path) -> None:
    def read_token() -> AccessToken | None:
        return AccessToken.parse(_read_stored_login(directory), "accessToken", "expiresAt")

    stored_login = _read_stored_login(directory)
    if not stored_login.get("accessToken"):
        raise MissingCredentialError("claude", "run `claude` and log in, or set ANTHROPIC_API_KEY")
    login = Login("claude", directory, read_token, ["auth", "status"])
    account.add_key("CLAUDE_CODE_OAUTH_TOKEN", Credential(login.get_token))
    # The plan and the tier determine the CLI's default model.
    if plan := stored_login.get("subscriptionType"):
        account.env["CLAUDE_CODE_SUBSCRIPTION_TYPE"] = plan
    if tier := stored_login.get("rateLimitTier"):
        account.env["CLAUDE_CODE_RATE_LIMIT_TIER"] = tier
    account.description = f"your Claude {plan.title()} login" if plan else "your Claude login"
    account.is_subscription = account.uses_login = True


def _read_keychain_entry(service: str) -> str:
    if sys.platform != "darwin":
        return ""
    if directory := os.environ.get("CLAUDE_CONFIG_DIR"):
        service += "-" + hashlib.sha256(os.fsencode(directory)).hexdigest()[:8]
    return read_keychain(service, os.environ.get("USER") or getpass.getuser())


def _read_console_key() -> str:
    state = read_settings(get_user_directory("CLAUDE_CONFIG_DIR") / ".claude.json")
    return str(state.get("primaryApiKey") or _read_keychain_entry("Claude Code"))


def _read_stored_login(directory: Path) -> Settings:
    if text := _read_keychain_entry("Claude Code-credentials"):
        return parse_settings(text, "claude's login in the Keychain").get("claudeAiOauth") or {}
    return read_settings(directory / ".credentials.json").get("claudeAiOauth") or {}


def _resolve_bedrock_account(env: dict[str, str]) -> Account:
    key_names = ["AWS_BEARER_TOKEN_BEDROCK"]
    if _is_enabled(env, "CLAUDE_CODE_SKIP_BEDROCK_AUTH"):
        key_names.append("ANTHROPIC_AUTH_TOKEN")
    elif not any(map(env.get, key_names)):
        hint = "set AWS_BEARER_TOKEN_BEDROCK to a Bedrock API key"
        raise UnsupportedAuthError("claude", "Bedrock with AWS access keys", hint)
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"
    variables = select_keys(
        env, r"CLAUDE_CODE_(USE_BEDROCK|SKIP_BEDROCK_AUTH)|ANTHROPIC_BEDROCK_\w+"
    )
    variables["AWS_REGION"] = region
    lookups = rf"{METADATA_REQUEST_PATTERN}|GET /inference-profiles(/.*)?"
    if url := get_endpoint_url(env, "ANTHROPIC_BEDROCK_BASE_URL"):
        account = Account("Bedrock", [Route(url, unmetered_pattern=lookups)], variables)
        account.set_endpoint_variable("ANTHROPIC_BEDROCK_BASE_URL")
    else:
        routes = [Route(f"https://bedrock.{region}.amazonaws.com", (), NO_REQUEST_PATTERN, lookups)]
        regions = {region, env.get("ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION") or region}
        routes += [Route(f"https://bedrock-runtime.{name}.amazonaws.com") for name in regions]
        account = Account(f"Bedrock in {region}", routes, variables)
    account.add_key_variables(env, *key_names)
    return account


def _resolve_vertex_account(env: dict[str, str]) -> Account:
    """Make the CLI skip Google's authentication, and send a placeholder in a custom header."""
    variables = select_keys(env, r"CLOUD_ML_REGION|VERTEX_REGION_\w+")
    regions = {"us-east5", *variables.values()}
    variables |= select_keys(env, "ANTHROPIC_VERTEX_PROJECT_ID|GOOGLE_CLOUD_PROJECT|GCLOUD_PROJECT")
    variables |= {"CLAUDE_CODE_USE_VERTEX": "1", "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1"}

    keys = []
    if token := env.get("ANTHROPIC_AUTH_TOKEN") or env.get("CLOUDSDK_AUTH_ACCESS_TOKEN"):
        keys.append(Credential.from_header("Authorization", f"Bearer {token}"))
    elif not _is_enabled(env, "CLAUDE_CODE_SKIP_VERTEX_AUTH"):
        command = ["gcloud", "auth", "application-default", "print-access-token"]
        helper = CredentialHelper(f"for Vertex, `{shlex.join(command)}`", command, env=env)
        keys.append(Credential(lambda: f"Bearer {helper.get_key()}", header="Authorization"))

    if url := get_endpoint_url(env, "ANTHROPIC_VERTEX_BASE_URL"):
        account = Account("Vertex", [Route(url, keys)], variables)
        return account.set_endpoint_variable("ANTHROPIC_VERTEX_BASE_URL")
    routes = [Route(build_vertex_url(region), keys) for region in sorted(regions)]
    return Account(f"Vertex in {env.get('CLOUD_ML_REGION') or 'us-east5'}", routes, variables)


def _resolve_foundry_account(env: dict[str, str]) -> Account:
    key_names = ["ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN"]
    if _is_enabled(env, "CLAUDE_CODE_SKIP_FOUNDRY_AUTH"):
        key_names.append("ANTHROPIC_AUTH_TOKEN")
    elif not any(map(env.get, key_names)):
        hint = f"set {' or '.join(key_names)}"
        raise UnsupportedAuthError("claude", "Foundry with an Entra sign-in", hint)
    url = get_endpoint_url(env, "ANTHROPIC_FOUNDRY_BASE_URL")
    resource = env.get("ANTHROPIC_FOUNDRY_RESOURCE")
    if not url and not resource:
        raise MissingCredentialError("claude", "set ANTHROPIC_FOUNDRY_RESOURCE for Foundry")
    route = Route(url or f"https://{resource}.services.ai.azure.com/anthropic")
    variables = select_keys(env, "CLAUDE_CODE_(USE_FOUNDRY|SKIP_FOUNDRY_AUTH)")
    account = Account("Foundry", [route], variables)
    account.add_key_variables(env, *key_names)
    return account.set_endpoint_variable("ANTHROPIC_FOUNDRY_BASE_URL")
