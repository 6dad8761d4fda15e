"""The user's proxy variables and certificate authorities (CAs)."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY")
CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
)
# The directories in which an administrator adds CAs to the system's.
_CUSTOM_CA_DIRECTORIES = (
    "/usr/local/share/ca-certificates",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
)
SYSTEM_CA_BUNDLE_PATHS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_PEM_CERTIFICATE_PATTERN = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def find_proxy_variable(env: Mapping[str, str], *names: str) -> str:
    """Return the first of `names` that is set in `env`, lower case before upper case, or ""."""
    return next(filter(env.get, [*(name.lower(), name.upper()) for name in names]), "")


def get_proxy_variables() -> dict[str, str]:
    """Return the user's proxy variables in both cases, since programs differ in which they read."""
    variables = {}
    for name in _PROXY_VARIABLES:
        if set_name := find_proxy_variable(os.environ, name):
            variables[name] = variables[name.lower()] = os.environ[set_name]
    return variables


def select_network_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the proxy and CA variables in `env` that the Node.js agent CLIs read."""
    names = ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "NODE_EXTRA_CA_CERTS")
    return {name: value for name, value in env.items() if name.upper() in names}


def parse_proxy_url(value: str) -> SplitResult:
    """Parse the `value` of a proxy variable, whose scheme is optional. Can raise ValueError."""
    return urlsplit(value if "://" in value else f"http://{value}")


def is_loopback_proxy(proxy_url: str) -> bool:
    with suppress(ValueError):
        host = parse_proxy_url(proxy_url).hostname or ""
        return host in ("localhost", "::1") or host.startswith("127.")
    return False


def read_custom_ca_bundle() -> bytes | None:
    """Return all CAs that the user trusts as PEM, or None if they are only the system's."""
    custom_paths = [
        Path(os.environ[name]) for name in CERTIFICATE_VARIABLES if os.environ.get(name)
    ]
    custom_paths += [*sorted(Path(directory).rglob("*")) for directory in _CUSTOM_CA_DIRECTORIES]
    if not custom_paths:
        return None
    # Extract only the certificates, since these files can also hold a private key.
    certificates = []
    for path in [*custom_paths, *map(Path, SYSTEM_CA_BUNDLE_PATHS)]:
        with suppress(OSError):
            certificates += _PEM_CERTIFICATE_PATTERN.findall(path.read_bytes())
    return b"\n".join([*dict.fromkeys(certificates), b""])
