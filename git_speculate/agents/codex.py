"""The adapter for Codex: its launch, its account and its output."""

import base64
import hashlib
import json
import os
import re
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import tomli_w

from git_speculate.agents.builtin import Account, BuiltInAgent, LaunchContext, format_epoch_seconds
from git_speculate.agents.cli_settings import (
    Settings,
    find_files,
    find_shared_skills,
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
from git_speculate.agents.json_events import OUTAGE_PATTERN, JsonObject, JsonTranscript
from git_speculate.agents.protocol import Launch, Transcript
from git_speculate.agents.routes import NO_REQUEST_PATTERN, Credential, Route, get_endpoint_url
from git_speculate.race.result import Quota, Tokens
from git_speculate.util.errors import SpeculateError

_BASE_COMMAND = (
    "codex exec --json --dangerously-bypass-approvals-and-sandbox "
    "--disable unbounded_connection_retries"
)
# The user's other settings name programs and paths that a sandbox does not have.
_FORWARDED_SETTINGS = (
    r"model|review_model|model_(reasoning_\w+|verbosity|context_window|auto_compact_token_limit)"
    r"|service_tier|personality|developer_instructions|project_doc_\w+|web_search"
)
_ACCOUNT_SETTINGS = "model_providers?|(openai|chatgpt)_base_url|cli_auth_credentials_store"
# The workspace's path is known only in the sandbox.
_TRUST_WORKSPACE_SCRIPT = r"""
printf '\n[projects."%s"]\ntrust_level = "trusted"\n' "$(pwd -P | sed 's/["\\]/\\&/g')" \
	>>"$HOME/.codex/config.toml"
"""
_LOGIN_HINT = "run `codex login`, or set CODEX_API_KEY"
_OPENAI_API_URL = "https://api.openai.com/v1"
_CHATGPT_API_URL = "https://chatgpt.com/backend-api"
_ACCOUNT_CLAIMS_KEY = "https://api.openai.com/auth"
# The CLI cannot run without the first, and the second fetches the managed policy.
_ACCOUNT_REQUESTS = r"GET /(wham|api/codex)/(accounts/check|config/(bundle|requirements))"
_RATE_LIMIT_PATTERN = r"(?i)usage limit|quota exceeded|\b429\b|rate limit|out of credits|spend cap"
_RESET_TIME_PATTERN = r"(?i)try again at (?:(\w{3} \d+)\w\w, (\d{4}) )?(\d+:\d\d [AP]M)"


class Codex(BuiltInAgent):
    def build_launch(self, context: LaunchContext) -> tuple[Launch, Account]:
        directory = get_user_directory("CODEX_HOME", ".codex")
        profile = self.get_option_value("--profile", "-p")
        managed = read_settings(get_system_directory("codex") / "managed_config.toml")
        settings = merge_settings(*_read_settings_layers(directory, profile), managed)
        account = _resolve_account(directory, settings)

        config = select_keys(settings, _FORWARDED_SETTINGS) | account.settings
        files = {".codex/config.toml": tomli_w.dumps(config | _build_overrides(context))}
        if profile:  # config.toml already has the profile's settings
            files[f".codex/{profile}.config.toml"] = ""

        command = self.append_user_options(_BASE_COMMAND)
        model = settings.get("model")
        if context.checkout and _is_checkout_trusted(context.checkout, settings):
            command = _TRUST_WORKSPACE_SCRIPT + command
            project_path = context.checkout / ".codex/config.toml"
            override = managed.get("model") or read_settings(project_path).get("model")
            model = str(override) if override else model
        copies = find_files(directory, ".codex", "AGENTS*.md", "skills/[!.]*", "rules")
        return Launch(
            f"{command} -",
            env={"TZ": "UTC"},  # the CLI prints a limit's reset time without a time zone
            files=files,
            # Stdout reports usage only at the end, and without subagents.
            session=".codex/sessions/*/*/*/rollout-*.jsonl",
            record='"type": ?"token_(usage_record|count)"',
            traces=".codex/shell_snapshots .codex/log .codex/*.sqlite*",
            dispensable_hosts=["ab.chatgpt.com"],
            copies=copies | find_shared_skills(),
            policy=_build_policy_files(),
            conversation=".codex/sessions",
            resume=f"{command} resume --last --all -",
            model=self.requested_model or model,
        ), account

    def transcript(self) -> Transcript:
        return _CodexTranscript()


class _CodexTranscript(JsonTranscript):
    """A parser for `codex exec --json`."""

    def handle_event(self, event: JsonObject) -> str | None:
        match event:
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
                self.text = text
                return text
            case {"type": "item.started", "item": {"type": "command_execution"} as item}:
                return f"$ {item['command']}"
            case {"type": "item.completed", "item": {"type": "file_change", "changes": changes}}:
                return "\n".join(f"{change['kind']} {change['path']}" for change in changes)
            case {"type": "turn.completed", "usage": usage}:
                self.record_total_usage(_parse_usage(usage))
                self.counted_all = True
            case {"type": "error", "message": str(message)}:
                if "401 Unauthorized" in message:
                    self.record_auth_failure("HTTP 401")
                elif "could not be refreshed" in message:  # the CLI would retry for 43 s
                    self.record_auth_failure("the login has expired")
                return message
            case {"type": "turn.failed", "error": {"message": str(message)}} if not self.hopeless:
                self.failure = message
                self.counted_all = True
                if re.search(_RATE_LIMIT_PATTERN, message):
                    self.quota = Quota(message, self.reset_at or _parse_reset_time(message))
                elif OUTAGE_PATTERN.search(message):
                    self.quota = Quota(message)
        return None

    def handle_session_record(self, record: JsonObject) -> None:
        match record:
            case {"type": "token_usage_record", "payload": payload}:
                response_id = f"{payload['thread_id']} {payload['response_id']}"
                self.record_response_usage(response_id, _parse_usage(payload["usage"]))
            case {"payload": {"type": "token_count", "rate_limits": dict(limits)}}:
                windows = [limits.get(name) or {} for name in ("primary", "secondary")]
                exhausted = [window for window in windows if window.get("used_percent", 0) >= 100]
                if reset_times := [window["resets_at"] for window in exhausted]:
                    self.record_reset_time(format_epoch_seconds(max(reset_times)))


def _parse_usage(usage: JsonObject) -> Tokens:
    cached, created = usage.get("cached_input_tokens", 0), usage.get("cache_write_input_tokens", 0)
    return Tokens(usage["input_tokens"] - cached - created, cached, created, usage["output_tokens"])


def _parse_reset_time(message: str) -> str | None:
    """Return the reset time in `message`. A time without a date means its next occurrence."""
    if not (match := re.search(_RESET_TIME_PATTERN, message)):
        return None
    day, year, time_of_day = match.groups()
    now = datetime.now(UTC)
    date = f"{day} {year}" if day else f"{now:%b %d %Y}"
    reset = datetime.strptime(f"{date} {time_of_day}", "%b %d %Y %I:%M %p").replace(tzinfo=UTC)
    if not day and reset < now - timedelta(minutes=1):
        reset += timedelta(days=1)
    return format_epoch_seconds(reset.timestamp())


def _read_settings_layers(directory: Path, profile: str | None) -> list[Settings]:
    """Return the system's, the user's and the profile's settings, in increasing precedence."""
    user_settings = read_settings(directory / "config.toml")
    return [
        read_settings(get_system_directory("codex") / "config.toml"),
        user_settings,
        user_settings.get("profiles", {}).get(profile or user_settings.get("profile"), {}),
        read_settings(directory / f"{profile}.config.toml") if profile else {},
    ]


def _build_overrides(context: LaunchContext) -> Settings:
    overrides: Settings = {
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        "allow_login_shell": False,  # an image's /etc/profile would reset PATH
        # The gateway must parse each request, and denies calls to plugins and apps.
        "features": {"enable_request_compression": False, "plugins": False, "apps": False},
    }
    if context.is_filtered:  # the CLI lists these tools in every request, which would be denied
        overrides["web_search"] = "disabled"
        overrides["features"]["image_generation"] = False
    return overrides


def _is_checkout_trusted(checkout: Path, settings: Settings) -> bool:
    """Return whether `settings` let Codex read .codex/config.toml in `checkout`."""
    return bool(settings.get("projects", {}).get(str(checkout), {}).get("trust_level") == "trusted")


def _build_policy_files() -> dict[str, str]:
    """Return the managed files without their account settings, which only the gateway needs."""
    directory = get_system_directory("codex")
    policy = read_policy_files(directory, "/etc/codex", "skills/**/*", "rules/*")
    for name in ("config.toml", "managed_config.toml", "requirements.toml"):
        if managed := read_settings(directory / name):
            keys = [key for key in managed if not re.fullmatch(_ACCOUNT_SETTINGS, key)]
            table = {key: managed[key] for key in keys}
            policy[f"/etc/codex/{name}"] = tomli_w.dumps(remove_secrets(table))
    return policy


def _resolve_account(directory: Path, settings: Settings) -> Account:
    name = settings.get("model_provider", "openai")
    provider = dict(settings.get("model_providers", {}).get(name, {}))
    if name != "openai" and (not provider or "aws" in provider):
        hint = "define a provider with a base_url and an env_key under [model_providers]"
        raise UnsupportedAuthError("codex", f"its built-in provider {name}", hint)
    keys, env = _extract_provider_credentials(provider)
    url_key = "base_url" if provider else "openai_base_url"
    url = get_endpoint_url(provider or settings, url_key)

    has_own_key = any(key.header is None for key in keys)
    if provider and (has_own_key or not provider.get("requires_openai_auth")):
        account = Account(f"its provider {name}", [Route(url or _OPENAI_API_URL, keys)])
        if variable := provider.get("env_key"):
            account.description = f"{variable} for {account.description}"
    else:
        account = _resolve_openai_account(directory, settings, url, keys)
    account.env |= env
    if provider:
        account.settings |= {"model_provider": name, "model_providers": {name: provider}}
    if url:
        account.description += f" at {account.routes[0].netloc}"
        (provider or account.settings)[url_key] = account.routes[0].url_in_sandbox
    return account


def _extract_provider_credentials(provider: Settings) -> tuple[list[Credential], dict[str, str]]:
    """Replace the credentials in `provider` with placeholders. Return them, and their variables."""
    keys, env = [], {}
    if name := provider.get("env_key"):
        if not os.environ.get(name):
            raise MissingCredentialError("codex", f"set {name}, which its model provider reads")
        keys.append(Credential.from_value(os.environ[name]))
        env[name] = keys[-1].placeholder
    if token := provider.get("experimental_bearer_token"):
        keys.append(Credential.from_value(token))
        provider["experimental_bearer_token"] = keys[-1].placeholder
    if auth := provider.pop("auth", None):
        command = [auth["command"], *auth.get("args", [])]
        seconds = (auth.get("refresh_interval_ms") or 300_000) / 1000
        keys.append(Credential(CredentialHelper("codex's auth command", command, seconds).get_key))
        provider["experimental_bearer_token"] = keys[-1].placeholder

    headers = dict(provider.pop("http_headers", {}))
    for header, name in provider.pop("env_http_headers", {}).items():
        if os.environ.get(name):
            headers[header] = os.environ[name]
    for header, value in headers.items():
        keys.append(Credential.from_header(header, value))
        provider.setdefault("http_headers", {})[header] = keys[-1].placeholder
    return keys, env


def _resolve_openai_account(
    directory: Path, settings: Settings, url: str | None, headers: list[Credential]
) -> Account:
    """Return the account of an API key or of a login. `url` and `headers` are the user's own."""
    description, value = "CODEX_API_KEY", os.environ.get("CODEX_API_KEY")
    uses_login = not value
    if not value:
        if os.environ.get("CODEX_ACCESS_TOKEN"):
            hint = f"unset it, and {_LOGIN_HINT}"
            raise UnsupportedAuthError("codex", "CODEX_ACCESS_TOKEN", hint)
        login = _read_stored_login(directory, settings)
        description, value = "the key from `codex login`", login.get("OPENAI_API_KEY")
        if not value or login.get("auth_mode", "apikey") != "apikey":
            return _resolve_chatgpt_account(directory, settings, url, headers)
    key = Credential.from_value(value)
    routes = [Route(url or _OPENAI_API_URL, [*headers, key])]
    if not url:  # the CLI lists its models there, and retries a blocked host for 6 s
        routes.append(Route(_CHATGPT_API_URL, [key], NO_REQUEST_PATTERN, "GET /codex/models"))
    env = select_keys(os.environ, "OPENAI_(ORGANIZATION|PROJECT)")
    env["CODEX_API_KEY"] = key.placeholder
    return Account(description, routes, env, uses_login=uses_login)


def _resolve_chatgpt_account(
    directory: Path, settings: Settings, url: str | None, headers: list[Credential]
) -> Account:
    def read_token() -> AccessToken | None:
        token = (_read_stored_login(directory, settings).get("tokens") or {}).get("access_token")
        return AccessToken(token, _decode_jwt_claims(token).get("exp")) if token else None

    tokens = _read_stored_login(directory, settings).get("tokens") or {}
    if not tokens.get("access_token"):
        note = " (it ignores OPENAI_API_KEY)" if os.environ.get("OPENAI_API_KEY") else ""
        raise MissingCredentialError("codex", _LOGIN_HINT + note)
    key = Credential(Login("codex", directory, read_token, ["debug", "models"]).get_token)
    claims = _decode_jwt_claims(tokens.get("id_token") or "").get(_ACCOUNT_CLAIMS_KEY, {})
    claims = select_keys(claims, r"chatgpt_(plan_type|account_id|user_id|account_is_fedramp)")
    placeholder_tokens = {
        "id_token": _encode_unsigned_jwt({_ACCOUNT_CLAIMS_KEY: claims}),
        "access_token": key.placeholder,
        "refresh_token": "",
        "account_id": tokens.get("account_id"),
    }
    login = {"tokens": placeholder_tokens, "last_refresh": format_epoch_seconds(time.time())}
    account_url = get_endpoint_url(settings, "chatgpt_base_url") or _CHATGPT_API_URL
    account_route = Route(account_url, [key], NO_REQUEST_PATTERN, _ACCOUNT_REQUESTS)
    plan = f"ChatGPT {str(claims.get('chatgpt_plan_type', '')).title()}".strip()
    return Account(
        f"your {plan} login",
        [Route(url or f"{_CHATGPT_API_URL}/codex", [*headers, key]), account_route],
        settings={"chatgpt_base_url": account_route.url_in_sandbox},
        files={".codex/auth.json": json.dumps(login)},
        is_subscription=True,
        uses_login=True,
    )


def _read_stored_login(directory: Path, settings: Settings) -> Settings:
    store = settings.get("cli_auth_credentials_store", "file")
    if store in ("keyring", "auto"):
        entry = "cli|" + hashlib.sha256(os.fsencode(directory.resolve())).hexdigest()[:16]
        if text := read_keychain("Codex Auth", entry):
            return parse_settings(text, "codex's login in the keyring")
    if store == "keyring":
        raise SpeculateError(
            "agent",
            "cannot read codex's login from the keyring (on Linux that requires secret-tool); "
            'run `codex login`, or set cli_auth_credentials_store = "file" first',
        )
    return read_settings(directory / "auth.json")


def _decode_jwt_claims(jwt: str) -> Settings:
    try:
        return dict(json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "==")))
    except ValueError, LookupError, TypeError:
        return {}


def _encode_unsigned_jwt(claims: Settings) -> str:
    parts = [json.dumps(part).encode() for part in ({"alg": "none"}, claims, "unsigned")]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
