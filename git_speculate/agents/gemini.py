"""The adapter for Gemini CLI: its launch, its account and its output."""

import getpass
import hashlib
import io
import json
import os
import re
import socket
import time
from pathlib import Path

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM
lazy from dotenv.parser import parse_stream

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
    Login,
    MissingCredentialError,
    UnsupportedAuthError,
    read_keychain,
)
from git_speculate.agents.json_events import (
    OUTAGE_PATTERN,
    JsonObject,
    JsonTranscript,
    format_tool_call,
)
from git_speculate.agents.protocol import MAX_REPLY_LENGTH, Launch, Transcript
from git_speculate.agents.routes import Credential, Route, build_vertex_url, get_endpoint_url
from git_speculate.race.result import Quota, Tokens
from git_speculate.util.logs import get_logger
from git_speculate.util.text import Stream

logger = get_logger(__name__)

_BASE_COMMAND = "gemini --output-format stream-json --approval-mode yolo --skip-trust"
_PROJECT_VARIABLES = "GOOGLE_CLOUD_(PROJECT|PROJECT_ID|LOCATION)"
_CODE_ASSIST_INFERENCE_REQUESTS = r"POST /v1internal:(generateContent|streamGenerateContent)"
_CODE_ASSIST_METADATA_REQUESTS = (
    r"POST /v1internal:(loadCodeAssist|countTokens|retrieveUserQuota|listExperiments"
    r"|fetchAdminControls)"  # the managed policy
)
_RATE_LIMIT_PATTERN = re.compile(r"(?i)quota|rate limit|usage limit|RESOURCE_EXHAUSTED")
_AUTH_FAILURE_PATTERN = re.compile(r"(?i)API.key|UNAUTHENTICATED|invalid authentication")


class Gemini(BuiltInAgent):
    def build_launch(self, context: LaunchContext) -> tuple[Launch, Account]:
        home = get_user_directory("GEMINI_CLI_HOME")
        directory = home / ".gemini"
        defaults_path, overrides_path = _get_managed_settings_paths()
        defaults, overrides = read_settings(defaults_path), read_settings(overrides_path)
        settings = merge_settings(defaults, read_settings(directory / "settings.json"), overrides)
        dotenv_path = next(filter(Path.is_file, [directory / ".env", home / ".env"]), None)
        env = {**(_read_dotenv(dotenv_path) if dotenv_path else {}), **os.environ}
        account = _resolve_account(directory, settings, env)

        # The user's other settings name hooks, servers and paths that a sandbox does not have.
        config = select_keys(settings, "model|modelConfigs") | account.settings
        config["context"] = select_keys(settings.get("context", {}), "fileName")
        config["general"] = select_keys(settings.get("general", {}), "maxAttempts")
        config["general"]["enableAutoUpdate"] = False
        config["privacy"] = {"usageStatisticsEnabled": False}
        policy = read_policy_files(overrides_path.parent, "/etc/gemini-cli", "policies/*.toml")
        for name, managed in (("system-defaults.json", defaults), ("settings.json", overrides)):
            if managed:
                policy[f"/etc/gemini-cli/{name}"] = json.dumps(remove_secrets(managed))
        copies = find_files(directory, ".gemini", "*.md", "skills", "agents", "policies")
        command = self.append_user_options(_BASE_COMMAND)
        model = self.requested_model or env.get("GEMINI_MODEL") or _get_configured_model(settings)
        return Launch(
            command,
            env=select_keys(env, "GEMINI_MODEL"),
            files={".gemini/settings.json": json.dumps(config)},
            session=".gemini/tmp/*/chats/*.jsonl .gemini/tmp/*/chats/*/*.jsonl",
            record='"tokens": ?[{]',
            traces=".gemini/tmp",
            dispensable_hosts=["www.googleapis.com", "oauth2.googleapis.com"],
            copies=copies | find_shared_skills(),
            policy=policy,
            conversation=".gemini/tmp/*/chats .gemini/tmp/*/.project_root .gemini/projects.json",
            resume=f"{command} --resume latest",
            model=model,
        ), account

    def transcript(self) -> Transcript:
        return _GeminiTranscript()


class _GeminiTranscript(JsonTranscript):
    """A parser for `gemini --output-format stream-json`."""

    _last_error = "it gave no reason"

    def read(self, stream: Stream, lines: str) -> str:
        if stream == "stderr" and (delay := re.search(r"retryDelayMs: (\d{1,12})", lines)):
            self.record_reset_time(format_epoch_seconds(time.time() + int(delay[1]) / 1000))
        return super().read(stream, lines)

    def handle_event(self, event: JsonObject) -> str | None:
        match event:
            case {"type": "message", "role": "assistant", "content": str(delta)}:
                self.text = (self.text + delta)[-MAX_REPLY_LENGTH:]
            case {"type": "tool_use", "tool_name": name, "parameters": parameters}:
                preceding_text, self.text = self.text, ""
                return f"{preceding_text}\n{format_tool_call(name, parameters)}".strip()
            case {"type": "error", "message": str(message)}:
                self._last_error = message
                return message
            case {"type": "result", "stats": {"input_tokens": prompt, "cached": cached} as stats}:
                output = stats["total_tokens"] - prompt
                self.record_total_usage(Tokens(prompt - cached, cached, 0, output))
                self.counted_all = True
                if event["status"] != "success":
                    # After an empty or a blocked response, the result has no error message.
                    reason = event.get("error", {}).get("message") or self._last_error
                    self._record_failure(str(reason).partition("\n")[0])
                return self.failure or self.text
        return None

    def handle_session_record(self, record: JsonObject) -> None:
        usage = record["tokens"]
        output = usage["output"] + usage.get("thoughts", 0)  # thinking is billed as output
        tokens = Tokens(usage["input"] - usage["cached"], usage["cached"], 0, output)
        self.record_response_usage(record["id"], tokens)

    def _record_failure(self, message: str) -> None:
        self.failure = message
        if _RATE_LIMIT_PATTERN.search(message):
            self.quota = Quota(message, self.reset_at)
        elif _AUTH_FAILURE_PATTERN.search(message):
            self.record_auth_failure(message)
        elif OUTAGE_PATTERN.search(message):
            self.quota = Quota(message)


def _get_configured_model(settings: Settings) -> str | None:
    model = settings.get("model", {})  # older versions of the CLI write a string
    return model if isinstance(model, str) else model.get("name")


def _read_dotenv(path: Path) -> dict[str, str]:
    """Parse `path` like Node's dotenv: `$` and backslashes are literal; `#` ends a bare value."""
    text = path.read_text(errors="replace").replace("\\", "\0")  # hides escapes from the parser
    env = {}
    for name, value, source, _ in parse_stream(io.StringIO(text)):
        if name and value is not None:
            if not re.match(r"""[^=]*=\s*["']""", source.string):
                value = value.partition("#")[0]
            env[name] = value.replace("\0", "\\")
    return env


def _get_managed_settings_paths() -> tuple[Path, Path]:
    """Return the paths of the managed defaults and of the managed overrides."""
    standard_path = get_system_directory("gemini-cli", "GeminiCli") / "settings.json"
    overrides_path = Path(os.environ.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or standard_path)
    defaults_path = os.environ.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH")
    return Path(defaults_path or overrides_path.with_name("system-defaults.json")), overrides_path


def _resolve_account(directory: Path, settings: Settings, env: dict[str, str]) -> Account:
    selected_type = settings.get("security", {}).get("auth", {}).get("selectedType")
    auth_type = selected_type or _infer_auth_type(env)
    if auth_type == "oauth-personal":
        account = _resolve_oauth_account(directory, env)
    elif auth_type in ("gemini-api-key", "gateway"):
        account = _resolve_api_key_account(directory, env)
    elif auth_type == "vertex-ai":
        account = _resolve_vertex_account(env)
    else:
        hint = "choose another with /auth"
        raise UnsupportedAuthError("gemini", f"the sign-in {auth_type}", hint)
    account.settings = {"security": {"auth": {"selectedType": auth_type}}}
    account.env |= select_keys(env, "GEMINI_API_KEY_AUTH_MECHANISM|GOOGLE_GENAI_API_VERSION")
    # A comma separates two headers only if a name and a colon follow it.
    account.add_custom_headers(env, "GEMINI_CLI_CUSTOM_HEADERS", r",(?=\s*[^,:]+:)", ",")
    account.set_network_env(env)
    return account


def _infer_auth_type(env: dict[str, str]) -> str:
    if env.get("GOOGLE_GENAI_USE_GCA") == "true":
        return "oauth-personal"
    if env.get("GOOGLE_GENAI_USE_VERTEXAI") == "true":
        return "vertex-ai"
    if env.get("GEMINI_API_KEY") or env.get("GOOGLE_GEMINI_BASE_URL"):
        return "gemini-api-key"
    return "oauth-personal"


def _resolve_api_key_account(directory: Path, env: dict[str, str]) -> Account:
    description, key = "GEMINI_API_KEY", env.get("GEMINI_API_KEY")
    if not key:
        stored_token = _read_stored_token(directory, "gemini-cli-api-key", "default-api-key")
        description, key = "its stored key", stored_token.get("accessToken")
    if not key:
        raise MissingCredentialError("gemini", "set GEMINI_API_KEY")
    url = get_endpoint_url(env, "GOOGLE_GEMINI_BASE_URL")
    account = Account(description, [Route(url or "https://generativelanguage.googleapis.com")])
    account.add_key("GEMINI_API_KEY", Credential.from_value(key))
    return account.set_endpoint_variable("GOOGLE_GEMINI_BASE_URL") if url else account


def _resolve_vertex_account(env: dict[str, str]) -> Account:
    if not env.get("GOOGLE_API_KEY"):
        auth_method = "Vertex with Google's default credentials"
        raise UnsupportedAuthError("gemini", auth_method, "set GOOGLE_API_KEY")
    if url := get_endpoint_url(env, "GOOGLE_VERTEX_BASE_URL"):
        account = Account("Vertex", [Route(url)]).set_endpoint_variable("GOOGLE_VERTEX_BASE_URL")
    else:
        regions = {"global", env.get("GOOGLE_CLOUD_LOCATION") or "global"}
        routes = [Route(build_vertex_url(region)) for region in sorted(regions)]
        account = Account("Vertex with GOOGLE_API_KEY", routes)
    account.env |= select_keys(env, _PROJECT_VARIABLES)
    account.add_key_variables(env, "GOOGLE_API_KEY")
    return account


def _resolve_oauth_account(directory: Path, env: dict[str, str]) -> Account:
    login = Login("gemini", directory, lambda: _read_access_token(directory), ["--list-sessions"])
    if env.get("GOOGLE_GENAI_USE_GCA") == "true" and env.get("GOOGLE_CLOUD_ACCESS_TOKEN"):
        token = Credential.from_value(env["GOOGLE_CLOUD_ACCESS_TOKEN"])
    elif login.read_token():
        token = Credential(login.get_token)
    else:
        raise MissingCredentialError("gemini", "set GEMINI_API_KEY, or run `gemini` and log in")
    url = env.get("CODE_ASSIST_ENDPOINT") or "https://cloudcode-pa.googleapis.com"
    route = Route(url, [token], _CODE_ASSIST_INFERENCE_REQUESTS, _CODE_ASSIST_METADATA_REQUESTS)
    variables = select_keys(env, _PROJECT_VARIABLES) | {
        "GOOGLE_GENAI_USE_GCA": "true",
        "GOOGLE_CLOUD_ACCESS_TOKEN": token.placeholder,
        "CODE_ASSIST_ENDPOINT": route.url_in_sandbox,
    }
    return Account("your Google login", [route], variables, is_subscription=True, uses_login=True)


def _read_access_token(directory: Path) -> AccessToken | None:
    login = read_settings(directory / "oauth_creds.json")
    if token := AccessToken.parse(login, "access_token", "expiry_date"):
        return token
    login = _read_stored_token(directory, "gemini-cli-oauth", "main-account")
    return AccessToken.parse(login, "accessToken", "expiresAt")


def _read_stored_token(directory: Path, service: str, entry: str) -> Settings:
    text = read_keychain(service, entry)
    if not text and (path := directory / "gemini-credentials.json").is_file():
        text = _decrypt_credentials_file(path).get(service, {}).get(entry, "")
    return parse_settings(text, "gemini's entry in the keychain").get("token") or {}


def _decrypt_credentials_file(path: Path) -> Settings:
    """Decrypt the CLI's fallback for a keychain, whose key derives from the host and user names."""
    salt = f"{socket.gethostname()}-{getpass.getuser()}-gemini-cli".encode()
    key = hashlib.scrypt(b"gemini-cli-oauth", salt=salt, n=16384, r=8, p=1, dklen=32)
    try:
        nonce, tag, ciphertext = map(bytes.fromhex, path.read_text().split(":"))
        return dict(json.loads(AESGCM(key).decrypt(nonce, ciphertext + tag, None)))
    except (ValueError, InvalidTag) as error:
        logger.debug("cannot decrypt %s: %s", path, type(error).__name__)
        return {}
