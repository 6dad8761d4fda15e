"""The adapter for OpenCode: its launch, its providers' accounts and its output."""

import json
import mmap
import os
import re
import shutil
import time
from functools import cache
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import urlsplit

from git_speculate.agents.builtin import Account, BuiltInAgent, LaunchContext, format_epoch_seconds
from git_speculate.agents.cli_settings import (
    Settings,
    find_files,
    find_shared_skills,
    get_system_directory,
    get_user_directory,
    merge_settings,
    parse_settings,
    read_settings,
    remove_secrets,
    select_keys,
)
from git_speculate.agents.credentials import (
    AccessToken,
    Login,
    MissingCredentialError,
    UnsupportedAuthError,
)
from git_speculate.agents.json_events import JsonObject, JsonTranscript, format_tool_call
from git_speculate.agents.protocol import Launch, Transcript
from git_speculate.agents.routes import PREFIXED_INFERENCE_PATTERN, Credential, Route
from git_speculate.race.result import Quota, Tokens
from git_speculate.util.errors import SpeculateError

_BASE_COMMAND = "opencode run --format json --auto"
_LOGIN_HINT = "set its provider's API key, such as ANTHROPIC_API_KEY, or run `opencode auth login`"
# The user's other settings name plugins, servers and paths that a sandbox does not have.
_FORWARDED_SETTINGS = "model|agent|default_agent|compaction|permission|tools"
# Without these files the CLI installs this package from npm at each start, even with no plugins.
_PLUGIN_SDK_MANIFEST = {"dependencies": {"@opencode-ai/plugin": "*"}}
_PLUGIN_SDK_STUB_FILES = frozendict(
    {
        ".config/opencode/package.json": json.dumps(_PLUGIN_SDK_MANIFEST),
        ".config/opencode/package-lock.json": json.dumps({"packages": {"": _PLUGIN_SDK_MANIFEST}}),
        ".config/opencode/node_modules/.keep": "",
    }
)
# The CLI's catalog has no URL for these providers, since their SDKs have a default.
_SDK_DEFAULT_URLS = frozendict(
    {
        "anthropic": "https://api.anthropic.com/v1",
        "openai": "https://api.openai.com/v1",
        "google": "https://generativelanguage.googleapis.com/v1beta",
        "amazon-bedrock": "https://bedrock-runtime.${AWS_REGION}.amazonaws.com",
        "azure": "https://${AZURE_RESOURCE_NAME}.openai.azure.com/openai",
        "cerebras": "https://api.cerebras.ai/v1",
        "deepinfra": "https://api.deepinfra.com/v1/openai",
        "groq": "https://api.groq.com/openai/v1",
        "mistral": "https://api.mistral.ai/v1",
        "togetherai": "https://api.together.xyz/v1",
        "xai": "https://api.x.ai/v1",
    }
)
_EMBEDDED_ENTRY_PATTERN = rb'\{id:"[^"]*",env:\[([^\]]*)\],npm:"[^"]*"(?:,api:"([^"]*)")?'
_API_KEY_VARIABLE_PATTERN = re.compile(r"(?!AWS_SECRET)\w*(KEY|TOKEN|PAT|TOKEN_BEDROCK)")
_ENDPOINT_VARIABLE_PATTERN = re.compile(r"\w*(_REGION|_NAME|_HOST|_ACCOUNT|(?<!KEY)_ID|_URL)")
_PLACEHOLDER_TTL_SECONDS = 365 * 86400  # so that the CLI never tries to renew a placeholder


class OpenCode(BuiltInAgent):
    def build_launch(self, context: LaunchContext) -> tuple[Launch, Account]:
        directory = get_user_directory("XDG_CONFIG_HOME", ".config") / "opencode"
        managed = _read_config_directory(get_system_directory("opencode"))
        settings = merge_settings(_read_user_settings(directory), managed)
        model = self.requested_model or settings.get("model") or ""
        provider, slash, _ = model.partition("/")
        if not slash:  # the provider also determines the credential
            message = "opencode needs a provider and a model: -a opencode:PROVIDER/MODEL"
            raise SpeculateError("agent", message)
        provider_settings = settings.get("provider", {}).get(provider, {})
        account = _resolve_account(provider, _expand_references(provider_settings, directory))

        config = select_keys(settings, _FORWARDED_SETTINGS) | account.settings
        if settings.get("small_model", "").startswith(f"{provider}/"):
            config["small_model"] = settings["small_model"]
        policy = {}
        if managed:
            managed.pop("provider", None)
            policy["/etc/opencode/opencode.json"] = json.dumps(remove_secrets(managed))
        copies = find_files(directory, ".config/opencode", "AGENTS.md", "skill*", "agent*")
        copies |= find_files(Path.home() / ".claude", ".claude", "CLAUDE.md", "skills")
        # The catalog that the CLI last fetched has the newest models.
        copies |= find_files(_get_cache_directory(), ".cache/opencode", "models.json")
        command = self.append_user_options(_BASE_COMMAND)
        return Launch(
            command,
            env={
                "OPENCODE_CONFIG_CONTENT": json.dumps(config),
                "OPENCODE_DISABLE_AUTOUPDATE": "1",
                "OPENCODE_DISABLE_MODELS_FETCH": "1",
            },
            files=_PLUGIN_SDK_STUB_FILES,
            traces=".local/share/opencode",
            copies=copies | find_shared_skills(),
            policy=policy,
            conversation=".local/share/opencode/opencode.db*",
            resume=f"{command} --continue",
            model=model,
        ), account

    def transcript(self) -> Transcript:
        return _OpenCodeTranscript()


class _OpenCodeTranscript(JsonTranscript):
    """A parser for `opencode run --format json`."""

    _has_used_subagent = False  # the stream omits a subagent's steps
    _has_context_overflow = False

    def handle_event(self, event: JsonObject) -> str | None:
        match event:
            case {"type": "text", "part": {"text": str(text)}}:
                self.text = text
                return text
            case {"type": "tool_use", "part": {"tool": name, "state": {"input": arguments}}}:
                self._has_used_subagent |= name == "task"
                return format_tool_call(name, arguments)
            case {"type": "step_finish", "part": step}:
                self._handle_step_finish(step)
            case {"type": "error", "error": error}:
                self._record_failure(error, event["timestamp"] / 1000)
                return self.failure
        return None

    def _handle_step_finish(self, step: JsonObject) -> None:
        usage = step["tokens"]
        output = usage["output"] + usage["reasoning"]
        tokens = Tokens(usage["input"], usage["cache"]["read"], usage["cache"]["write"], output)
        self.record_response_usage(step["id"], tokens)
        self.counted_all = not self._has_used_subagent
        # After an overflow the CLI compacts its context and finishes, but still exits with 1.
        if self._has_context_overflow:
            self.failure = None
            self.finished = step.get("reason") == "stop"

    def _record_failure(self, error: JsonObject, event_time: float) -> None:
        details = error.get("data", {})
        self.failure = message = str(details.get("message") or error.get("name"))
        self.finished = False
        self.counted_all = not self._has_used_subagent
        self._has_context_overflow = error.get("name") == "ContextOverflowError"
        status = details.get("statusCode") or 0
        if status == 401:
            self.record_auth_failure(message)
        elif status in (402, 429) or status >= 500:
            delay = details.get("responseHeaders", {}).get("retry-after", "")
            reset_at = format_epoch_seconds(event_time + int(delay)) if delay.isdigit() else None
            self.quota = Quota(message, reset_at)


def _read_config_directory(directory: Path) -> Settings:
    names = ("config.json", "opencode.json", "opencode.jsonc")
    return merge_settings(*(read_settings(directory / name) for name in names))


def _read_user_settings(directory: Path) -> Settings:
    path = os.environ.get("OPENCODE_CONFIG")
    layers = [_read_config_directory(directory), read_settings(Path(path)) if path else {}]
    inline_text = os.environ.get("OPENCODE_CONFIG_CONTENT", "")
    return merge_settings(*layers, parse_settings(inline_text, "OPENCODE_CONFIG_CONTENT"))


def _expand_references(node: Any, directory: Path) -> Any:
    """Return `node` with each `{env:NAME}` and `{file:PATH}` replaced by its value."""

    def read_value(reference: re.Match[str]) -> str:
        source, name = reference.groups()
        if source == "env":
            return os.environ.get(name, "")
        try:
            return (directory / Path(name).expanduser()).read_text().strip()
        except OSError as error:
            message = f"cannot read {reference[0]} in opencode's settings: {error}"
            raise SpeculateError("agent", message) from None

    if isinstance(node, dict):
        return {key: _expand_references(item, directory) for key, item in node.items()}
    return re.sub(r"\{(env|file):([^}]+)\}", read_value, node) if isinstance(node, str) else node


def _get_cache_directory() -> Path:
    return get_user_directory("XDG_CACHE_HOME", ".cache") / "opencode"


def _read_catalog_entry(provider: str) -> Settings:
    """Return the variables of `provider` as "env", and its URL template as "api", if known."""
    if provider in ("anthropic", "openai"):  # the most common ones skip the search
        return {"env": [f"{provider.upper()}_API_KEY"]}
    cached_entry = read_settings(_get_cache_directory() / "models.json").get(provider)
    return cached_entry or _read_embedded_entry(shutil.which("opencode"), provider)


@cache
def _read_embedded_entry(executable: str | None, provider: str) -> Settings:
    """Search the catalog that is compiled into `executable`. No command of the CLI prints it."""
    if not executable or not Path(executable).stat().st_size:
        return {}
    with open(executable, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        start = data.rfind(f'{{id:"{provider}",env:['.encode())
        text = data[start : start + 1000] if start >= 0 else b""
    if not (match := re.match(_EMBEDDED_ENTRY_PATTERN, text)):
        return {}
    return {"env": re.findall(r"\w+", match[1].decode()), "api": (match[2] or b"").decode()}


def _resolve_account(provider: str, provider_settings: Settings) -> Account:
    options = provider_settings.get("options", {})
    custom_url = options.get("baseURL")
    if not custom_url and provider in ("anthropic", "openai"):  # only their SDKs read a variable
        custom_url = os.environ.get(f"{provider.upper()}_BASE_URL")
    auth_path = get_user_directory("XDG_DATA_HOME", ".local/share") / "opencode/auth.json"
    login = read_settings(auth_path).get(provider) or {}
    if login.get("type") == "oauth":
        account = _resolve_oauth_account(provider, auth_path, login, custom_url)
    elif login.get("type") in (None, "api"):
        account = _resolve_key_account(provider, provider_settings, custom_url, login.get("key"))
    else:
        raise UnsupportedAuthError("opencode", f"a {login['type']} login", _LOGIN_HINT)

    route = account.routes[0]
    sandbox_options = remove_secrets(options)
    if custom_url or not route.is_intercepted:
        sandbox_options["baseURL"] = route.url_in_sandbox
        account.description += f" at {route.netloc}"
    if headers := [Credential.from_header(*item) for item in options.get("headers", {}).items()]:
        account.add_credentials(headers)
        sandbox_options["headers"] = {key.header: key.placeholder for key in headers}
    if not account.uses_login and route.credentials and route.credentials[0].is_secret:
        sandbox_options["apiKey"] = route.credentials[0].placeholder
    table = remove_secrets(provider_settings) | {"options": sandbox_options}
    account.settings = {"provider": {provider: table}}
    return account


def _resolve_key_account(
    provider: str, provider_settings: Settings, custom_url: str | None, stored_key: str | None
) -> Account:
    entry = _read_catalog_entry(provider)
    variables = provider_settings.get("env") or entry.get("env", [])
    key_names = list(filter(_API_KEY_VARIABLE_PATTERN.fullmatch, variables))
    endpoint_names = filter(_ENDPOINT_VARIABLE_PATTERN.fullmatch, variables)
    env = {name: os.environ[name] for name in endpoint_names if os.environ.get(name)}

    default_url = entry.get("api") or _SDK_DEFAULT_URLS.get(provider)
    if not (url := custom_url or provider_settings.get("api") or default_url):
        hint = "give it a baseURL in opencode.json"
        raise UnsupportedAuthError("opencode", f"the provider {provider}", hint)
    url = Template(url).safe_substitute({"AWS_REGION": "us-east-1"} | env)

    keys_by_source = {  # in order of precedence
        "the key in its settings": provider_settings.get("options", {}).get("apiKey"),
        "its stored key": stored_key,
        **{name: os.environ.get(name) for name in key_names},
    }
    if source := next(filter(keys_by_source.get, keys_by_source), None):
        keys = [Credential.from_value(keys_by_source[source])]
        if key_names:  # the CLI loads some providers only if their variable is set
            env[key_names[0]] = keys[0].placeholder
    elif provider == "opencode":
        source, keys = "its free models", [Credential(lambda: "public", "public", is_secret=False)]
    elif custom_url or not Route(url).is_intercepted:
        source, keys = "no key", []
    else:
        hint = f"set {' or '.join(key_names) or 'its key'}, or run `opencode auth login`"
        raise MissingCredentialError("opencode", hint)

    if provider.startswith("opencode") and not custom_url:  # each model family has its own base URL
        route = Route(f"https://{urlsplit(url).netloc}", keys, PREFIXED_INFERENCE_PATTERN)
    else:
        route = Route(url, keys)
    return Account(f"{provider} with {source}", [route], env)


def _resolve_oauth_account(provider: str, path: Path, login: Settings, url: str | None) -> Account:
    def read_token() -> AccessToken | None:
        current = read_settings(path).get(provider) or {}
        if provider == "github-copilot":  # the CLI sends the refresh token, which does not expire
            return AccessToken(current["refresh"], None) if current.get("refresh") else None
        return AccessToken.parse(current, "access", "expires")

    if provider == "openai":
        url = "https://chatgpt.com/backend-api/codex"
    elif provider == "github-copilot":
        host = login.get("enterpriseUrl", "").removeprefix("https://").rstrip("/")
        url = url or (f"https://copilot-api.{host}" if host else "https://api.githubcopilot.com")
    else:
        raise UnsupportedAuthError("opencode", f"a login to {provider}", "use an API key")
    # The CLI renews a login only during a model request, so there is no renewal command.
    get_token = Login("opencode", path.parent, read_token).get_token
    key = Credential(get_token, is_allowed_in_sandbox=provider == "openai")
    sandbox_login = select_keys(login, "type|accountId|enterpriseUrl")
    sandbox_login |= {"access": key.placeholder, "refresh": key.placeholder}
    sandbox_login["expires"] = int(time.time() + _PLACEHOLDER_TTL_SECONDS) * 1000
    files = {".local/share/opencode/auth.json": json.dumps({provider: sandbox_login})}
    description, routes = f"your {provider} login", [Route(url, [key])]
    return Account(description, routes, files=files, is_subscription=True, uses_login=True)
