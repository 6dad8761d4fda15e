"""The checks on a request to a model, credential injection, and the redaction of responses.

A request must not spend unmetered tokens or make the service fetch a URL, which would send the
user's code to that URL's server.
"""

import hmac
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote

from git_speculate.agents.json_events import JsonObject
from git_speculate.agents.routes import Credential, Route
from git_speculate.gateway.access_rules import RequestDeniedError
from git_speculate.gateway.transport import Headers
from git_speculate.util.errors import SpeculateError
from git_speculate.util.redaction import mask_secrets
from git_speculate.util.text import truncate_line

# The types of tool that the CLI runs itself, or that only search its other tools.
_LOCAL_TOOL_TYPE_PATTERN = re.compile(
    r"function|custom|namespace|local_shell|shell|apply_patch|tool_search"
    r"|(bash|text_editor|computer|memory|advisor|tool_search_tool_\w+)_\d+"
)
# A tool with no type is Anthropic's if it has a name; Gemini and Bedrock put the type in a key.
_LOCAL_TOOL_KEYS = {"functiondeclarations", "toolspec", "cachepoint"}
_REMOTE_FETCH_FIELDS = {"mcpservers", "websearchoptions", "searchparameters", "plugins"}
_URL_FIELDS = {"url", "imageurl", "fileurl", "videourl", "fileuri", "filedata", "uri"}
# These hold a local tool's schema, arguments or results, which the service does not interpret.
_DATA_FIELDS = {
    *("input", "args", "arguments", "response", "json", "action", "citations", "annotations"),
    *("parameters", "inputschema", "outputschema", "schema", "responseschema"),
    *("parametersjsonschema", "responsejsonschema"),
}
_INLINE_CONTENT_PATTERN = re.compile(r"data:.*|[\w+/=\s-]*", re.DOTALL)
_MODEL_PATH_PATTERN = re.compile(r"/models/([^/:]+):|/model/(.+)/[\w-]+$")

_CREDENTIAL_HEADERS = {b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key"}
# A service's error can quote an invalid header, but usually not one with such a name.
_CREDENTIAL_HEADER_PATTERN = re.compile(rb".*(key|token|secret|auth|authorization)")
_CREDENTIAL_QUERY_PARAMETERS = {"key", "$key", "api_key", "api-key", "access_token", "oauth_token"}
_AUTH_SCHEME_PATTERN = re.compile(rb"(?i)(bearer |token )?(.*)", re.DOTALL)
_HEADER_VALUE_PATTERN = re.compile(r"[!-~]([ -~]*[!-~])?")


class InferenceRequest(NamedTuple):
    """The properties of an allowed request to a model."""

    model: str | None
    has_tools: bool


def inspect_inference_request(path: str, body: bytes, is_filtered: bool) -> InferenceRequest:
    """Parse `body`, or raise RequestDeniedError. With `is_filtered`, deny server-side fetches."""
    try:
        request = json.loads(body.decode(), object_pairs_hook=_reject_duplicate_keys)
        _check_meterable(path, request)
        if is_filtered:
            _check_no_remote_fetch(request)
    except ValueError, TypeError, AttributeError, RecursionError:
        raise RequestDeniedError("the request is not a plain JSON object", 400) from None
    return InferenceRequest(_get_requested_model(path, request), has_tools=b'"tools"' in body)


def has_placeholder_header(routes: list[Route], headers: Headers) -> bool:
    values = b" ".join(value for _, value in headers)
    return any(key.placeholder.encode() in values for route in routes for key in route.credentials)


def inject_credentials(route: Route, query: str, headers: Headers) -> tuple[Headers, list[bytes]]:
    """Return `headers` with the real credentials of `route`, and the secrets among those.

    Raise RequestDeniedError for any other credential: with its own key, a sandbox could upload the
    user's code to another account.
    """
    if _CREDENTIAL_QUERY_PARAMETERS & parse_qs(query.lower()).keys():
        raise RequestDeniedError("the query holds a credential")
    extra_headers = route.extra_headers.items()
    new_headers = [(name.lower().encode(), value.encode()) for name, value in extra_headers]
    secrets = [value.rpartition(b" ")[2] for _, value in new_headers]
    is_authenticated = not route.credentials
    for name, value in headers:
        match = _AUTH_SCHEME_PATTERN.fullmatch(value)
        assert match
        scheme, token = match.groups(b"")
        if credential := _find_credential(route, name, token):
            real_token = _read_credential_value(credential)
            new_headers.append((name, scheme + real_token))
            is_authenticated = True
            if credential.is_secret:
                secrets.append(real_token)
        elif name not in _CREDENTIAL_HEADERS:
            new_headers.append((name, value))
        elif token and any(key.header is None for key in route.credentials):
            raise RequestDeniedError("the request holds a credential that is not this attempt's")
    if not is_authenticated:
        raise RequestDeniedError("the request lacks this attempt's credential")
    return new_headers, secrets


class StreamRedactor:
    """A filter that masks secrets in a stream. It keeps lengths, so framing stays valid."""

    def __init__(self, secrets: Iterable[bytes], min_secret_length: int) -> None:
        self._secrets = [secret for secret in secrets if len(secret) >= min_secret_length]
        self._pending_bytes = b""
        self.has_secrets = bool(self._secrets)

    def redact_bytes(self, data: bytes) -> bytes:
        return mask_secrets(data, self._secrets, min_length=1)  # __init__ applied the minimum

    def redact_chunk(self, chunk: bytes) -> bytes:
        """Return the redacted `chunk`, holding back a suffix that could begin a secret."""
        data = self.redact_bytes(self._pending_bytes + chunk)
        starts = (_find_partial_secret_start(secret, data) for secret in self._secrets)
        end = min(starts, default=len(data))
        self._pending_bytes = data[end:]
        return data[:end]

    def flush(self) -> bytes:
        return self._pending_bytes


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    table = dict(pairs)
    if len(table) != len(pairs):  # the service might read the value that the gateway did not
        raise RequestDeniedError("the request repeats a JSON key")
    return table


def _iter_fields(node: JsonObject) -> Iterator[tuple[str, Any]]:
    """Yield the items of `node` with normalized keys: services accept `fileUri` and `file_uri`."""
    return ((key.casefold().replace("_", ""), value) for key, value in node.items())


def _get_requested_model(path: str, request: JsonObject) -> str | None:
    if match := _MODEL_PATH_PATTERN.search(unquote(path)):
        return truncate_line(match[1] or match[2])
    model = request.get("model")
    return truncate_line(model) if isinstance(model, str) else None


def _check_meterable(path: str, request: JsonObject) -> None:
    for name, value in _iter_fields(request):
        if name == "background" and value:
            raise RequestDeniedError("a response in the background could not be metered")
        if name == "stream" and value and path.endswith("/chat/completions"):
            options = request.get("stream_options") or {}
            if options.get("include_usage") is not True:
                raise RequestDeniedError("a stream without include_usage could not be metered")


def _check_no_remote_fetch(request: JsonObject) -> None:
    for name, value in _iter_fields(request):
        if name in _REMOTE_FETCH_FIELDS and value not in (None, []):
            raise RequestDeniedError(f"{name} would have the service reach the internet")
        if name == "model" and str(value).endswith(":online"):
            raise RequestDeniedError("an online model would have the service reach the internet")
        if name == "request":  # Code Assist wraps Gemini's request
            _check_no_remote_fetch(value)
        elif name == "input":  # here it is the conversation, and not a tool's arguments
            _check_content(value)
        else:
            _check_content({name: value})


def _check_content(node: Any) -> None:
    if isinstance(node, list):
        for item in node:
            _check_content(item)
    elif isinstance(node, dict):
        for name, value in _iter_fields(node):
            if name == "tools":
                _check_tools(value)
            elif name in _URL_FIELDS and isinstance(value, str):
                if not _INLINE_CONTENT_PATTERN.fullmatch(value):
                    raise RequestDeniedError("the service would fetch content by its URL")
            elif name not in _DATA_FIELDS:
                _check_content(value)


def _check_tools(tools: Any) -> None:
    for tool in [tools] if isinstance(tools, dict) else tools or []:
        for name, value in _iter_fields(tool):
            if name == "tools":
                _check_tools(value)
        if tool_type := _get_remote_tool_type(tool):
            name = truncate_line(tool_type, 50)
            raise RequestDeniedError(f"the tool {name} would run at the service")


def _get_remote_tool_type(tool: JsonObject) -> str | None:
    """Return the type of `tool`, or None if it is known not to access the internet."""
    types = [value for name, value in _iter_fields(tool) if name == "type" and value is not None]
    for tool_type in types:
        if tool_type == "web_search" and tool.get("external_web_access") is False:
            continue  # it searches a cache
        is_hosted = tool.get("environment") not in (None, {"type": "local"})
        if is_hosted or not _LOCAL_TOOL_TYPE_PATTERN.fullmatch(tool_type):
            return str(tool_type)
    if types or "name" in tool:
        return None
    return next((name for name, _ in _iter_fields(tool) if name not in _LOCAL_TOOL_KEYS), None)


def _find_credential(route: Route, header_name: bytes, header_value: bytes) -> Credential | None:
    for credential in route.credentials:
        if credential.header:
            is_match = header_name == credential.header.lower().encode()
        else:
            is_match = _CREDENTIAL_HEADER_PATTERN.fullmatch(header_name) is not None
        if is_match and hmac.compare_digest(header_value, credential.placeholder.encode()):
            return credential
    return None


def _read_credential_value(credential: Credential) -> bytes:
    value = credential.read_value().strip()
    if not _HEADER_VALUE_PATTERN.fullmatch(value):  # h11's own error would quote the value
        raise SpeculateError("agent", "a credential has characters that are invalid in a header")
    return value.encode()


def _find_partial_secret_start(secret: bytes, data: bytes) -> int:
    start = data.find(secret[0], max(len(data) - len(secret), 0))
    while start >= 0:
        if secret.startswith(data[start:]):
            return start
        start = data.find(secret[0], start + 1)
    return len(data)
