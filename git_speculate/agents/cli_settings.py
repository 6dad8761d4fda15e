"""Readers and filters for the user's and the managed settings of an agent CLI."""

import json
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from git_speculate.util.errors import SpeculateError
from git_speculate.util.tables import merge_tables

type Settings = dict[str, Any]

SYSTEM_CONFIG_DIRECTORY = Path("/etc")
MACOS_SYSTEM_CONFIG_DIRECTORY = Path("/Library/Application Support")

_JSON_STRING_PATTERN = r'"(?:\\.|[^"\\])*"'
_JSON_COMMENT_PATTERN = re.compile(rf"({_JSON_STRING_PATTERN})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA_PATTERN = re.compile(rf"({_JSON_STRING_PATTERN})|,(?=\s*[}}\]])")
_SECRET_KEY_PATTERN = re.compile(
    r"(?i).*(key|token|secret|password|credentials?|authorization|headers|helper|proxy)"
)


def get_user_directory(variable: str, default: str = "") -> Path:
    """Return the directory in the environment `variable`, or else `default` under HOME."""
    return Path(os.environ.get(variable) or Path.home() / default)


def get_system_directory(name: str, macos_name: str = "") -> Path:
    """Return a CLI's directory of managed settings. Without `macos_name`, macOS uses /etc too."""
    if macos_name and sys.platform == "darwin":
        return MACOS_SYSTEM_CONFIG_DIRECTORY / macos_name
    return SYSTEM_CONFIG_DIRECTORY / name


def read_settings(path: Path) -> Settings:
    """Parse the file at `path`. Return an empty table if it does not exist."""
    try:
        text = path.read_text("utf-8-sig")
    except FileNotFoundError, NotADirectoryError:
        return {}
    except (OSError, ValueError) as error:
        raise SpeculateError("agent", f"cannot read {path}: {error}") from None
    return parse_settings(text, str(path))


def parse_settings(text: str, source: str) -> Settings:
    """Parse `text` as TOML if `source` ends in .toml, and otherwise as JSON with comments."""
    try:
        if source.endswith(".toml"):
            return tomllib.loads(text)
        text = _TRAILING_COMMA_PATTERN.sub(r"\1", _JSON_COMMENT_PATTERN.sub(r"\1", text))
        return dict(json.loads(text.strip() or "{}"))
    except (ValueError, TypeError) as error:
        raise SpeculateError("agent", f"{source} is damaged ({error}); repair it") from None


def merge_settings(*layers: Settings, join_lists: bool = False) -> Settings:
    """Merge `layers` as the CLIs do, for which null is a value that overrides an earlier one."""
    return merge_tables(*layers, join_lists=join_lists, keep_none=True)


def select_keys(table: Mapping[str, Any], pattern: str) -> Settings:
    """Return the entries of `table` whose keys match `pattern`, except empty strings."""
    return {key: table[key] for key in table if re.fullmatch(pattern, key) and table[key] != ""}


def remove_secrets(node: Any) -> Any:
    """Return a copy of the settings in `node` without the keys that suggest a credential."""
    if isinstance(node, list):
        return [remove_secrets(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: remove_secrets(value)
        for key, value in node.items()
        if isinstance(value, bool) or not _SECRET_KEY_PATTERN.fullmatch(key)
    }


def find_files(source: Path, target: str, *globs: str) -> dict[str, Path]:
    """Return the matches of `globs` in the directory `source`, by their paths under `target`."""
    paths = [*sorted(source.glob(glob)) for glob in globs]
    return {f"{target}/{path.relative_to(source)}": path for path in paths}


def find_shared_skills() -> dict[str, Path]:
    """Return `Launch.copies` for the skills that the user keeps for all agents."""
    return find_files(Path.home() / ".agents", ".agents", "skills")


def read_policy_files(source: Path, target: str, *globs: str) -> dict[str, str]:
    """Return `Launch.policy` for the readable files that `find_files` finds."""
    return {
        name: path.read_text(errors="surrogateescape")
        for name, path in find_files(source, target, *globs).items()
        if path.is_file() and os.access(path, os.R_OK)
    }
