"""Routes, through which an agent uses a service without holding its credential."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from git_speculate.util.errors import SpeculateError
from git_speculate.util.redaction import is_secret_variable

# A launch is built before its sandbox exists, when the gateway's address is not yet known.
GATEWAY_URL_PLACEHOLDER = "http://gateway.invalid"
NO_REQUEST_PATTERN = "(?!)"

# Patterns for "METHOD /path". How much of a path belongs to the base URL differs between CLIs.
_OPENAI_PATH_PREFIX = r"(/openai|/anthropic)?(/v1|/deployments/[\w.-]+)?"
_GOOGLE_PATH_PREFIX = (
    r"(/v1\w*)?(/projects/[\w.:-]+/locations/[\w-]+)?(/publishers/[\w-]+)?/models/[\w.@-]+"
)
_BEDROCK_PATH_PREFIX = r"/model/[\w./:-]+"
# Requests that spend tokens, in each API that the gateway can meter.
INFERENCE_REQUEST_PATTERN = (
    rf"POST {_OPENAI_PATH_PREFIX}/(messages|responses|responses/compact|chat/completions)"
    rf"|POST {_GOOGLE_PATH_PREFIX}:(generateContent|streamGenerateContent)"
    rf"|POST {_GOOGLE_PATH_PREFIX}:(rawPredict|streamRawPredict)"
    rf"|POST {_BEDROCK_PATH_PREFIX}/(invoke|invoke-with-response-stream|converse|converse-stream)"
)
TOKEN_COUNT_REQUEST_PATTERN = (
    rf"POST {_OPENAI_PATH_PREFIX}/messages/count_tokens"
    rf"|POST {_GOOGLE_PATH_PREFIX}:countTokens"
    rf"|POST {_BEDROCK_PATH_PREFIX}/count-tokens"
)
METADATA_REQUEST_PATTERN = rf"{TOKEN_COUNT_REQUEST_PATTERN}|GET {_OPENAI_PATH_PREFIX}/models"
# The same, for a service whose base URL is not known exactly.
PREFIXED_INFERENCE_PATTERN, PREFIXED_METADATA_PATTERN = (
    re.sub(r"(GET|POST) ", lambda method: rf"{method[0]}(/[\w.-]+){{0,8}}", pattern)
    for pattern in (INFERENCE_REQUEST_PATTERN, METADATA_REQUEST_PATTERN)
)

# These store files for any API key, so a tunnel to one would allow exfiltration.
MODEL_HOSTS = (
    "api.anthropic.com",
    "api.openai.com",
    "chatgpt.com",
    "generativelanguage.googleapis.com",
)


def build_vertex_url(region: str) -> str:
    if region == "global":
        return "https://aiplatform.googleapis.com"
    if region in ("us", "eu"):
        return f"https://aiplatform.{region}.rep.googleapis.com"
    return f"https://{region}-aiplatform.googleapis.com"


def generate_placeholder(prefix: str = "speculate-") -> str:
    return prefix + os.urandom(16).hex()


@dataclass(frozen=True)
class Credential:
    """A value that stays on the host. The sandbox sends `placeholder` instead."""

    read_value: Callable[[], str]  # called per request, to see renewals; can raise SpeculateError
    placeholder: str = field(default_factory=generate_placeholder)
    header: str | None = None  # None for any header in which APIs usually take a key
    is_secret: bool = True  # it is redacted in responses and logs
    is_allowed_in_sandbox: bool = True  # a sandbox without a gateway can get the real value

    @classmethod
    def from_value(cls, value: str) -> Credential:
        return cls(lambda: value)

    @classmethod
    def from_header(cls, name: str, value: str) -> Credential:
        """Keep a custom header on the host, since any of them can be a secret."""
        return cls(lambda: value, header=name, is_secret=is_secret_variable(name))


@dataclass(frozen=True)
class Route:
    """A service whose requests the gateway parses, checks and authenticates.

    The patterns match "METHOD /path", with the part of the path that follows `url`.
    """

    url: str
    credentials: Sequence[Credential] = ()  # if any, a request must carry a placeholder of one
    metered_pattern: str = INFERENCE_REQUEST_PATTERN  # requests that spend tokens
    unmetered_pattern: str = METADATA_REQUEST_PATTERN  # other allowed requests
    # Headers that the gateway adds, without a placeholder in the sandbox.
    extra_headers: Mapping[str, str] = field(default=frozendict(), repr=False)
    # Proxy and CA variables from the agent's settings, which override the user's environment.
    network_env: Mapping[str, str] = field(default=frozendict(), repr=False)

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if "@" in self.url.partition("//")[2].partition("/")[0]:
            message = "an endpoint has a password in its URL; give it as a key or a header"
            raise SpeculateError("agent", message)
        if not is_valid:
            hint = "begin it with https:// or http:// and a host"
            raise SpeculateError("agent", f"{self.url!r} is not an endpoint; {hint}")

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        default_port = 443 if parts.scheme == "https" else 80
        return str(parts.hostname).removesuffix("."), parts.port or default_port

    @property
    def netloc(self) -> str:
        """The host, and the port if the URL has one."""
        return urlsplit(self.url).netloc

    @property
    def is_for_agent(self) -> bool:
        """False for a package index, to whose requests the gateway only adds the user's token."""
        return bool(self.credentials) or self.metered_pattern != NO_REQUEST_PATTERN

    @property
    def is_intercepted(self) -> bool:
        """Whether a sandbox uses the service's real URL, for which the gateway terminates TLS.

        Some CLIs disable features under any other URL. But they resolve `localhost` in their own
        sandbox, and not all of them send plain HTTP through a proxy.
        """
        host = self.address[0]
        is_local = host == "localhost" or host.endswith(".localhost")
        is_ip_address = re.fullmatch(r"[\d.]+|.*:.*", host)
        return self.url.startswith("https:") and not is_local and not is_ip_address

    @property
    def url_in_sandbox(self) -> str:
        if self.is_intercepted:
            return self.url
        return f"{GATEWAY_URL_PLACEHOLDER}/{self.url.partition('//')[2]}"


def get_endpoint_url(table: Mapping[str, str], key: str) -> str | None:
    """Return the URL in `table[key]`, if set. Raise an error that names `key` if it is invalid."""
    url = table.get(key)
    try:
        return Route(url).url if url else None
    except SpeculateError as error:
        raise SpeculateError("agent", f"{key}: {error}") from None
