"""The package indexes in the user's settings, with the credentials that sandboxes do not get."""

import base64
import netrc
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from git_speculate.toolchains.config_files import read_tool_config, strip_setting_credentials
from git_speculate.toolchains.ecosystems import ECOSYSTEMS, Ecosystem, ToolConfigFile
from git_speculate.toolchains.host_environment import resolve_tool_location
from git_speculate.util.text import encode_text

_INDEX_URL_PATTERN = re.compile(r"""(?:([\w-]+)=)?(?:sparse\+)?(https?://[^\s"',|\]]+)""")
_INDEX_KEY_PATTERN = re.compile(
    r"(?i)index|registry|url|mirror|channel|source|scopes|links|GOPROXY"
)
_VARIABLE_REFERENCE_PATTERN = re.compile(r"\$\{(?:env\.)?(\w+)\}|^\$(\w+)$")
# The prefix of the variables with a named index's credentials, by ecosystem.
_CREDENTIAL_VARIABLE_PREFIXES = frozendict(
    Rust="CARGO_REGISTRIES_", uv="UV_INDEX_", Poetry="POETRY_HTTP_BASIC_"
)


class PackageIndex(NamedTuple):
    """An index, with the Authorization header for every request under `url`."""

    url: str
    authorization: str | None


def find_package_indexes() -> list[PackageIndex]:
    """Return the indexes in the user's settings and variables, never in a repository's."""
    headers: dict[str, str | None] = {}
    for url, authorization in (*_iter_ecosystem_indexes(ecosystem) for ecosystem in ECOSYSTEMS):
        headers[url] = authorization or headers.get(url)
    return [PackageIndex(url, headers[url] or _get_netrc_authorization(url)) for url in headers]


def _iter_ecosystem_indexes(ecosystem: Ecosystem) -> Iterator[PackageIndex]:
    """Yield the indexes of `ecosystem`. A later setting overrides an earlier one."""
    values = {}
    lent_settings = []
    credential_files = [ToolConfigFile(spec, "") for spec in ecosystem.credential_files]
    for location_spec, allowed_keys, _, is_yaml in (*ecosystem.config_files, *credential_files):
        if location := resolve_tool_location(location_spec, os.environ):
            for key, value in read_tool_config(location.path, allowed_keys, is_yaml=is_yaml).values:
                values[key] = _VARIABLE_REFERENCE_PATTERN.sub(_expand_variable, value)
                if re.fullmatch(allowed_keys, key):
                    lent_settings.append((key, values[key]))
    names = [name for name in os.environ if re.fullmatch(ecosystem.variable_pattern, name)]
    lent_settings += [(name, os.environ[name]) for name in names]

    for key, value in lent_settings:
        is_blocked = values.get(f"{key.rpartition('.')[0]}.blocked") == "true"  # a Maven mirror
        if is_blocked or not _INDEX_KEY_PATTERN.search(key):
            continue
        for name, configured_url in _INDEX_URL_PATTERN.findall(value):
            url = strip_setting_credentials(configured_url)
            authorization = (
                _get_url_authorization(configured_url)
                or _get_npm_authorization(url, values)
                or _get_sibling_key_authorization(key, values, ecosystem)
                or _get_environment_authorization(name or _parse_index_name(key), ecosystem)
            )
            yield PackageIndex(url, authorization)
    yield from _iter_host_credentials(values)


def _expand_variable(reference: re.Match[str]) -> str:
    return os.environ.get(reference[1] or reference[2], "")


def _iter_host_credentials(values: Mapping[str, str]) -> Iterator[PackageIndex]:
    """Yield npm's and Bundler's credentials for indexes that only a project names."""
    for key, value in values.items():
        if key.startswith("//"):
            url = f"https:{key.rpartition(':')[0]}"
            yield PackageIndex(url, _get_npm_authorization(url, values))
        elif re.fullmatch(r"BUNDLE_(?!(MIRROR|BUILD|LOCAL|GEM)__)\w+__[A-Z]+", key):
            host = key.removeprefix("BUNDLE_").replace("___", "-").replace("__", ".").lower()
            user, _, password = value.partition(":")
            yield PackageIndex(f"https://{host}/", _format_basic_authorization(user, password))


def _get_url_authorization(url: str) -> str | None:
    userinfo, separator, _ = url.split("/")[2].rpartition("@")
    user, _, password = userinfo.partition(":")
    return _format_basic_authorization(unquote(user), unquote(password)) if separator else None


def _get_npm_authorization(url: str, values: Mapping[str, str]) -> str | None:
    """Return the header from the longest key such as `//host/path/:_authToken` for `url`."""
    scope = url.partition(":")[2].rstrip("/")
    while scope.startswith("//"):
        for prefix in (f"{scope}/:", f"{scope}:"):
            if token := values.get(f"{prefix}_authToken"):
                return f"Bearer {token}"
            if encoded := values.get(f"{prefix}_auth"):
                return f"Basic {encoded}"
            if password := values.get(f"{prefix}_password"):
                decoded = base64.b64decode(encode_text(password + "==")).decode(errors="replace")
                return _format_basic_authorization(values.get(f"{prefix}username", ""), decoded)
        scope = scope.rpartition("/")[0]
    return None


def _get_sibling_key_authorization(
    key: str, values: Mapping[str, str], ecosystem: Ecosystem
) -> str | None:
    """Return the header from `key`'s table, or from Poetry's or Maven's table for the index."""
    table = key[: key.rfind(".") + 1]
    name = _parse_index_name(key)
    for prefix in (table, f"http-basic.{name}.", f"servers.{name}."):
        if token := values.get(f"{prefix}token") or values.get(f"{prefix}npmAuthToken"):
            return token if ecosystem.name == "Rust" else f"Bearer {token}"
        if password := values.get(f"{prefix}password"):
            return _format_basic_authorization(values.get(f"{prefix}username", ""), password)
    return None


def _get_environment_authorization(index_name: str, ecosystem: Ecosystem) -> str | None:
    if ecosystem.name not in _CREDENTIAL_VARIABLE_PREFIXES:
        return None
    prefix = _CREDENTIAL_VARIABLE_PREFIXES[ecosystem.name] + re.sub(r"\W", "_", index_name).upper()
    if password := os.environ.get(f"{prefix}_PASSWORD"):
        return _format_basic_authorization(os.environ.get(f"{prefix}_USERNAME", ""), password)
    return os.environ.get(f"{prefix}_TOKEN")


def _get_netrc_authorization(url: str) -> str | None:
    try:
        accounts = netrc.netrc(os.environ.get("NETRC")).hosts
        user, _, password = accounts[urlsplit(url).hostname or ""]
    except OSError, KeyError, ValueError, netrc.NetrcParseError:
        return None
    return _format_basic_authorization(user, password or "")


def _parse_index_name(key: str) -> str:
    """Return `corp` for `registries.corp.index` or `CARGO_REGISTRIES_CORP_INDEX`."""
    match = re.search(r"([^.]+)\.[^.]+$", key) or re.search(r"IES_(\w+)_[A-Z]+$", key)
    return match[1] if match else ""


def _format_basic_authorization(user: str, password: str) -> str:
    return f"Basic {base64.b64encode(encode_text(f'{user}:{password}')).decode()}"
