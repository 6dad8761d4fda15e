"""The user's upstream proxy, and the variables that point a sandbox at the gateway."""

import os
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import SplitResult

from git_speculate.util.errors import SpeculateError
from git_speculate.util.network_environment import (
    CERTIFICATE_VARIABLES,
    SYSTEM_CA_BUNDLE_PATHS,
    find_proxy_variable,
    parse_proxy_url,
)

# Each names a file that an agent's CLI trusts in addition to its own roots.
_EXTRA_CA_VARIABLES = ("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE")
_CA_VARIABLES = (*CERTIFICATE_VARIABLES, "npm_config_cafile", "CODEX_CA_CERTIFICATE")
GATEWAY_CA_FILE_NAME = ".speculate-ca.pem"  # in a sandbox's HOME


def has_upstream_proxy(env: Mapping[str, str]) -> bool:
    """Return whether `env` names a proxy that the gateway can use."""
    for scheme in ("https", "http"):
        with suppress(SpeculateError):
            if get_upstream_proxy(env, scheme):
                return True
    return False


def get_upstream_proxy(env: Mapping[str, str], scheme: str) -> SplitResult | None:
    """Return the proxy for `scheme` in `env`, if any. Raise if it is not an HTTP proxy."""
    if not (name := find_proxy_variable(env, f"{scheme}_proxy", "all_proxy")):
        return None
    with suppress(ValueError):
        url = parse_proxy_url(env[name])
        if url.scheme == "http" and url.hostname and url.port != 0:
            return url
    message = f"the gateway cannot use the proxy in {name}; set it to http://HOST:PORT"
    raise SpeculateError("usage", message)


def find_user_ca_files(env: Mapping[str, str]) -> list[str]:
    paths = {env.get(name, "") for name in _CA_VARIABLES}
    return sorted(path for path in paths if os.path.isfile(path))


def build_gateway_proxy_env(port: int, java_options: str = "") -> dict[str, str]:
    """Return the variables that proxy a sandbox's traffic to `port`, except for its localhost."""
    url = f"http://127.0.0.1:{port}"
    properties = [
        java_options,
        f"-Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort={port}",
        f"-Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort={port}",
        "-Daether.connector.http.useSystemProperties=true",  # Maven 3.9 ignores them otherwise
    ]
    return {
        **dict.fromkeys(("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"), url),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,.localhost,127.0.0.1,0.0.0.0,::1"),
        "YARN_HTTPS_PROXY": url,
        "JAVA_TOOL_OPTIONS": " ".join(properties).strip(),
        "SPECULATE_GATEWAY": url,
    }


def build_ca_bundle_env(bundle_path: str) -> dict[str, str]:
    """Return the variables that make programs trust only the CAs in `bundle_path`."""
    return dict.fromkeys(_CA_VARIABLES, bundle_path)


def build_ca_trust_script(for_all_programs: bool) -> str:
    """Return shell lines that add GATEWAY_CA_FILE_NAME to the CAs that a command trusts.

    An agent's child processes inherit the variables, so by default only the CLIs' own are set.
    """
    variables = _CA_VARIABLES if for_all_programs else _EXTRA_CA_VARIABLES
    sources = '"$NODE_EXTRA_CA_CERTS"'
    if for_all_programs:
        sources += f' "$SSL_CERT_FILE" {" ".join(SYSTEM_CA_BUNDLE_PATHS)}'
    file = f'"$HOME/{GATEWAY_CA_FILE_NAME}"'
    append = f'for ca in {sources}; do cat "$ca" && echo; done >>{file} 2>/dev/null'
    return f"{append}\nexport {' '.join(f'{name}={file}' for name in variables)}\n"
