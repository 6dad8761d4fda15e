"""Tools' configuration files: parsed into dotted keys, and copied with only the allowed keys."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
lazy from xml.etree import ElementTree

lazy import tomli_w
lazy import yaml

from git_speculate.util.logs import get_logger
from git_speculate.util.redaction import strip_url_credentials
from git_speculate.util.text import encode_text

logger = get_logger(__name__)

_SECRET_KEY_PATTERN = re.compile(r"token|secret|passw|credential|api[-_]?key|_auth|authident", re.I)
_URL_PATTERN = re.compile(r"""[a-z][a-z0-9+]*://[^\s"'<>,|\]]+""")
_URL_TOKEN_PATTERN = re.compile(r"/t/[^/]+|\?.*")  # conda's /t/TOKEN, or a query
_ASSIGNMENT_PATTERN = re.compile(r"""("[^"]+"|[^\s=]+?)\s*(?:=|:(?=\s|$)|\s)\s*(.*)""")
_COMMENT_PATTERN = re.compile(r"(^|\s)[#;].*")


class ToolConfig(NamedTuple):
    """A parsed file. `values` includes its secrets; `sanitized_content` is safe for a sandbox."""

    values: list[tuple[str, str]]
    sanitized_content: bytes


def read_tool_config(path: Path, allowed_keys: str, *, is_yaml: bool = False) -> ToolConfig:
    """Parse `path`, and sanitize it to the keys that match the regex `allowed_keys`.

    An unreadable or invalid file counts as empty, since nothing in it is known to be safe.
    """
    pattern = re.compile(allowed_keys)
    try:
        text = path.read_text("utf-8-sig")
        if is_yaml or path.name == ".condarc":
            return _parse_yaml_config(text, pattern)
        # Cargo also accepts its config.toml under the name config.
        if path.suffix == ".toml" or (path.name == "config" and text.lstrip().startswith("[")):
            values: list[tuple[str, str]] = []
            table = _sanitize_value(tomllib.loads(text), "", pattern, values)
            return ToolConfig(values, encode_text(tomli_w.dumps(table or {})))
        if path.suffix == ".xml":
            return _parse_xml_config(text, pattern)
        return _parse_line_config(text, pattern)
    except (OSError, ValueError, SyntaxError) as error:
        if not isinstance(error, FileNotFoundError):  # a parser's message can quote a secret
            logger.debug("treating %s as empty: %s", path, type(error).__name__)
        return ToolConfig([], b"")


def strip_setting_credentials(value: str) -> str:
    """Remove from `value` the credentials in URLs, and words such as `-Dproxy.password=x`."""
    value = strip_url_credentials(value)
    words = _URL_PATTERN.sub(lambda url: _URL_TOKEN_PATTERN.sub("", url[0]), value).split(" ")
    return " ".join(
        word for word in words if not _SECRET_KEY_PATTERN.search(word.rpartition("=")[0])
    )


def strip_lock_file_passwords(content: bytes) -> bytes:
    """Remove `user:password@` from the URLs in `content`. A user alone, as in `git@`, stays."""
    return re.sub(rb"(?<=://)[^/\s:@]+:[^/\s@]+@", b"", content)


def _parse_line_config(text: str, allowed_keys: re.Pattern[str]) -> ToolConfig:
    """Parse `text` as INI, Java properties or `key value` lines."""
    values = []
    safe_lines = []
    for line, key, value in _iter_keyed_lines(text):
        values.append((key, value.strip("\"'")))
        is_secret_table = value.startswith("{") and _SECRET_KEY_PATTERN.search(value)
        if not key or (allowed_keys.fullmatch(key) and not is_secret_table):
            safe_lines.append(line.removesuffix(value) + strip_setting_credentials(value) + "\n")
    return ToolConfig(values, encode_text("".join(safe_lines)))


def _iter_keyed_lines(text: str) -> Iterator[tuple[str, str, str]]:
    """Yield (line without its comment, key, value). The key of a section header is empty."""
    key = "?"
    for raw_line in text.splitlines():
        line = _COMMENT_PATTERN.sub("", raw_line).rstrip()
        content = line.lstrip()
        if re.fullmatch(r"\[[\w.:-]+\]", content):
            yield line, "", ""
        elif (match := _ASSIGNMENT_PATTERN.fullmatch(content)) and not _URL_PATTERN.match(content):
            key = match[1].strip('"')
            yield line, key, match[2]
        elif content:  # a continuation of the previous key's value
            yield line, key, content


def _parse_yaml_config(text: str, allowed_keys: re.Pattern[str]) -> ToolConfig:
    values: list[tuple[str, str]] = []
    try:
        table = _sanitize_value(yaml.safe_load(text), "", allowed_keys, values)
    # The other types come from a recursive alias, and from a scalar that contradicts its tag.
    except (yaml.YAMLError, RecursionError, LookupError, AttributeError) as error:
        raise ValueError("invalid YAML") from error
    # Bundler's own YAML parser cannot read a folded line.
    content = yaml.safe_dump(table, sort_keys=False, allow_unicode=True, width=float("inf"))
    return ToolConfig(values, encode_text(content) if table else b"")


def _sanitize_value(
    value: Any, key: str, allowed_keys: re.Pattern[str], values: list[tuple[str, str]]
) -> Any:
    """Return the safe part of a TOML or YAML `value`, or None. Append its scalars to `values`."""

    def sanitize_child(child: Any, name: object) -> Any:
        return _sanitize_value(child, f"{key}.{name}".lstrip("."), allowed_keys, values)

    if isinstance(value, dict):
        table = {name: sanitize_child(child, name) for name, child in value.items()}
        return {name: child for name, child in table.items() if child is not None} or None
    if isinstance(value, list) and value:
        items = [
            sanitize_child(item, item.get("name", "_"))
            if isinstance(item, dict)
            else _sanitize_value(item, key, allowed_keys, values)
            for item in value
        ]
        return [item for item in items if item is not None] or None
    if isinstance(value, None | bytes | set | tuple):  # YAML's null, !!binary, !!set and !!pairs
        return None
    values.append((key, str(value)))
    if not allowed_keys.fullmatch(key) or _SECRET_KEY_PATTERN.search(key.rpartition(".")[2]):
        return None
    return strip_setting_credentials(value) if isinstance(value, str) else value


def _parse_xml_config(text: str, allowed_keys: re.Pattern[str]) -> ToolConfig:
    """Parse a Maven file. An element's id is its name in a key, as in `servers.corp.password`."""
    values = []

    def sanitize_element(element: ElementTree.Element, key: str) -> bool:
        """Remove the unsafe content of `element`, and return whether any content remains."""
        element.tag = element.tag.rpartition("}")[2]
        element.attrib.clear()
        if len(element) == 0:
            value = (element.text or "").strip()
            values.append((key, value))
            element.text = strip_setting_credentials(value)
            return bool(allowed_keys.fullmatch(key))
        for child in list(element):
            name = child.findtext("{*}id", "").replace(".", "-") or child.tag.rpartition("}")[2]
            if not sanitize_element(child, f"{key}.{name}".lstrip(".")):
                element.remove(child)
        return len(element) > 0

    root = ElementTree.fromstring(text)
    sanitize_element(root, "")
    return ToolConfig(values, ElementTree.tostring(root))
