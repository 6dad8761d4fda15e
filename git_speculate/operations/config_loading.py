"""Loading and merging the user's settings, the repository's untrusted ones, and overrides."""

import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
lazy import difflib

import msgspec
import platformdirs

from git_speculate.config.options import (
    AgentOptions,
    Budget,
    CandidateOptions,
    KubernetesOptions,
    Options,
    Price,
    SandboxOptions,
)
from git_speculate.config.validation import check_option_values
from git_speculate.repo.repository import Repository
from git_speculate.repo.trust import PROJECT_CONFIG_FILE, is_file_approved
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import read_user_file
from git_speculate.util.logs import get_logger
from git_speculate.util.tables import merge_tables
from git_speculate.util.text import format_list, parse_duration, parse_size

logger = get_logger(__name__)

_MAX_CONFIG_FILE_BYTES = 4 << 20
# For each limit, a sort key that orders its values from strictest to most permissive.
_LIMIT_SORT_KEYS: Mapping[str, Callable[[Any], float]] = frozendict(
    {
        "sandbox.network": ("none", "filtered", "open", "host").index,
        "sandbox.cpus": float,
        "sandbox.memory": parse_size,
        **{f"budget.{name}": float for name in Budget.__struct_fields__},
        "concurrency": float,
        "repairs": float,
        "timeout": parse_duration,
        "idle_timeout": parse_duration,
        "cache_limit": parse_size,
        "fresh": lambda fresh: not fresh,
        "edit_tests": float,
        "validate_runs": lambda run_count: -run_count,
    }
)
_TABLE_TYPES: Mapping[str, type[msgspec.Struct]] = frozendict(
    {"": Options, "sandbox.kubernetes": KubernetesOptions},
    budget=Budget,
    sandbox=SandboxOptions,
    candidates=CandidateOptions,
    agents=AgentOptions,
    prices=Price,
)
_TYPE_DESCRIPTIONS = frozendict(
    str="text in quotes",
    int="a whole number without quotes",
    float="a number without quotes",
    bool="true or false, without quotes",
    array="a list in [brackets]",
    object="a table",
)


def get_user_config_path() -> Path:
    return platformdirs.user_config_path("git-speculate") / PROJECT_CONFIG_FILE


def load_effective_options(
    root: Path,
    overrides: Mapping[str, Any],
    config_file: Path | None,
    emit_message: Callable[[str], None],
) -> Options:
    """Merge the user's settings, the project's in `root`, and `overrides`, in that order.

    `config_file` replaces the project's file, and is trusted. Until the user approves the
    project's file, it can neither set a privileged option nor loosen the user's limits.
    """
    name = PROJECT_CONFIG_FILE
    user_settings = load_user_settings(config_file)
    granted = convert_to_options(merge_tables(user_settings, overrides))
    if config_file or not (root / name).exists():
        return granted
    project_settings = _read_config_file(root / name)
    requested = convert_to_options(merge_tables(user_settings, project_settings, overrides))
    loosened_keys = clamp_to_user_limits(user_settings, project_settings)
    clamped = convert_to_options(merge_tables(user_settings, project_settings, overrides))
    privileges = find_ungranted_privileges(requested, granted)
    if clamped.sandbox.network == "open" and not granted.sandbox.network:
        privileges.append("sandbox.network")
    if (not privileges and clamped == requested) or is_file_approved(Repository(root), name):
        return requested
    if privileges:
        hint = f"read it and run `git speculate trust`, or pass --config {name}"
        raise create_untrusted_error(name, privileges, hint)
    if loosened_keys:
        emit_message(
            f"{name} may only tighten your limits, so your own {format_list(loosened_keys)} stays; "
            "`git speculate trust` lets it loosen them"
        )
    return clamped


def load_user_settings(config_file: Path | None) -> dict[str, Any]:
    """Return the trusted settings: those of the user's file, overridden by `config_file`."""
    user_file = get_user_config_path()
    paths = [user_file if user_file.exists() else None, config_file]
    return merge_tables(*(_read_config_file(path) for path in paths if path))


def find_ungranted_privileges(requested: Options, granted: Options) -> list[str]:
    settings = requested.privileged_settings
    return [key for key, value in settings.items() if granted.privileged_settings.get(key) != value]


def create_untrusted_error(source: str, keys: list[str], hint: str) -> SpeculateError:
    return SpeculateError(
        "untrusted",
        f"{source} sets {format_list(keys)}, which would open the sandbox, and anyone's commit can "
        f"write it. To allow that, {hint}, or set the same in {get_user_config_path()}",
    )


def clamp_to_user_limits(user_settings: Mapping[str, Any], settings: dict[str, Any]) -> list[str]:
    """Make the untrusted `settings` as strict as `user_settings`. Return the loosened keys."""
    loosened_keys = []
    for key, get_sort_key in _LIMIT_SORT_KEYS.items():
        table_name, _, name = key.rpartition(".")
        limit = (user_settings.get(table_name, {}) if table_name else user_settings).get(name)
        if limit is None:
            continue
        table = settings.setdefault(table_name, {}) if table_name else settings
        if table.get(name) is None:
            table[name] = limit
        elif get_sort_key(table[name]) > get_sort_key(limit):
            table[name] = limit
            loosened_keys.append(key)
    if user_globs := user_settings.get("protect"):
        other_globs = [glob for glob in settings.get("protect", []) if glob not in user_globs]
        settings["protect"] = [*other_globs, *user_globs]  # last, so no `!` pattern negates them
    return loosened_keys


def read_toml_file(path: Path, max_bytes: int = _MAX_CONFIG_FILE_BYTES) -> dict[str, Any]:
    logger.debug("reading settings from %s", path)
    text = read_user_file(path, max_bytes)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message = f"{path} is not valid TOML: {error}"
        if error.pos < len(error.doc):
            # ASCII escapes reveal a curly quote or a no-break space.
            message += f"\n  {text.split('\n')[error.lineno - 1][:200]!a}"
        raise SpeculateError("config", message) from None


def convert_to_options(settings: Mapping[str, Any], source_path: Path | None = None) -> Options:
    """Validate and convert `settings`. An error names `source_path`, the file that has them."""
    try:
        options = msgspec.convert(settings, Options)
        msgspec.json.encode(options)  # reject now what could not be saved later
        check_option_values(options)
        return options
    except msgspec.ValidationError as error:
        message = _format_validation_error(error)
    except UnicodeError:
        message = "an option is not valid UTF-8"
    except ValueError as error:
        message = str(error)
    if source_path:
        raise SpeculateError("config", f"{source_path}: {message}")
    raise SpeculateError("usage", message)


def _read_config_file(path: Path) -> dict[str, Any]:
    settings = read_toml_file(path)
    convert_to_options(settings, path)  # before merging, so that an error names the file
    return settings


def _format_validation_error(error: msgspec.ValidationError) -> str:
    """Reword `error` in TOML's terms, with a hint. msgspec has the details only as text."""
    message, _, location = str(error).partition(" - at `$.")
    key = location.removesuffix("`")
    if match := re.match(r"Object contains unknown field `(.*)`", message, re.DOTALL):
        full_key = f"{key}.{match[1]}" if key else match[1]
        return f"unknown key {full_key}; {_suggest_key(match[1], key.partition('[')[0])}"
    if match := re.match(r"Expected `(\w+)[^`]*`, got", message):
        if key == "candidates":
            return "candidates must be written as [[candidates]] tables"
        if key.endswith("timeout"):
            return f'{key} must be a duration in quotes, such as "30m"'
        return f"{key} must be {_TYPE_DESCRIPTIONS[match[1]]}"
    if message.startswith("Invalid enum value"):
        table_name, _, name = key.rpartition(".")
        choices = re.findall(r"'(\w+)'", str(_TABLE_TYPES[table_name].__annotations__[name]))
        return f"{key} must be one of {', '.join(choices)}"
    return f"{key}: {message.replace('`', '')}"


def _suggest_key(name: str, table_name: str) -> str:
    if name == "tasks" and not table_name:
        return "a file of tasks is for `git speculate batch`"
    if name in Options.__struct_encode_fields__:
        return "it belongs at the top, before any [table]"
    for other_table in ("budget", "sandbox"):
        if name in _TABLE_TYPES[other_table].__struct_encode_fields__:
            return f"it belongs under [{other_table}]"
    fields = _TABLE_TYPES[table_name].__struct_encode_fields__
    if matches := difflib.get_close_matches(name.lower(), fields, 1):
        return f"did you mean {matches[0]}?"
    return f"the keys there are {', '.join(fields)}"
