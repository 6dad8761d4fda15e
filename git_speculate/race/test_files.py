"""Classification of paths as tests, test settings, build files or code.

Some files, such as pyproject.toml or a Rust module, contain test sections among other content.
"""

import io
import re
import tomllib
from collections.abc import Callable, Iterable
from posixpath import basename, normpath
from typing import Any, Literal, NamedTuple
lazy import configparser
lazy import json
lazy import shlex

lazy import tomli_w

from git_speculate.config.globs import GlobSet

# test:      a test, or its data
# settings:  changes what the tests do, and nothing else
# build:     changes what the tests do, and may also build the product
PathKind = Literal["test", "settings", "build", "code"]
type ManifestTable = dict[str, Any]

_TEST_PATH_PATTERN = re.compile(
    r"""(^|/)( (tests?|specs?|__tests__|__snapshots__|__mocks__|testdata|e2e|cypress)/.*
             | test[_-][^/]* | tests?\.\w+ | [^/]*[._-](tests?|spec|cy|test-d)\.\w+
             | [^/]*Tests?\.\w+ | [^/]*\.(bats|snap|t) )$""",
    re.VERBOSE | re.DOTALL,
)
_TEST_SETTINGS_PATH_PATTERN = re.compile(
    r"""(^|/)( conftest\.py | \.?pytest\.(ini|toml) | \.coveragerc | (site|user)customize\.py
             | \.mocharc\.\w+ | \.nycrc[^/]* | \.rspec | phpunit(\.dist)?\.xml(\.dist)?
             | (jest|vitest|playwright|cypress|karma|ava)\.(conf|config|setup|workspace)\.\w+
             | setupTests\.\w+ | nextest\.toml | junit-platform\.properties | speculate\.toml )$
      # With `python -m`, a module at the root shadows the runner.
      | ^(pytest|unittest)(\.py|/__(init|main)__\.py)$""",
    re.VERBOSE,
)
_BUILD_PATH_PATTERN = re.compile(
    r"""(^|/)( (GNUm|[Mm])akefile | [^/]*\.mk | \.?[Jj]ustfile | Taskfile\.ya?ml | Rakefile
             | noxfile\.py | tox\.toml | CMakeLists\.txt | meson\.build | BUILD(\.bazel)?
             | pom\.xml | (build|settings)\.gradle(\.kts)? | gradlew | mvnw | \.mvn/.*
             | \.cargo/config(\.toml)? | \.npmrc | \.yarnrc(\.yml)? | bunfig\.toml | deno\.jsonc?
             | vite\.config\.\w+ | \.?mise\.toml | (node_modules|\.?venv)/.*
             # Linters and type checkers are often part of the validation.
             | \.?ruff\.toml | \.?mypy\.ini | \.flake8 | tsconfig[^/]*\.json
             | \.eslint(rc[^/]*|ignore) | eslint\.config\.\w+ | \.golangci\.\w+ )$""",
    re.VERBOSE | re.DOTALL,
)
_SOURCE_PATH_PATTERN = re.compile(
    r"\.(py|[cm]?[jt]sx?|go|rs|rb|java|kt|scala|php|pl|t|lua|exs?|swift|cs|c|cc|cpp|(ba)?sh|bats)$"
)
_DOCUMENTATION_PATH_PATTERN = re.compile(
    r"\.(md|rst|adoc)$|(^|/)(README|NOTES?|TODO|CHANGELOG)(\.txt)?$", re.IGNORECASE
)
_DEPENDENCY_MANIFEST_PATTERN = re.compile(
    r"""(^|/)( package\.json | pyproject\.toml | setup\.(py|cfg) | Pipfile | environment\.ya?ml
             | requirements[^/]*\.(txt|in) | requirements/[^/]*\.(txt|in) | go\.mod | Cargo\.toml
             | Gemfile | [^/]*\.gemspec | composer\.json | pom\.xml | build\.gradle(\.kts)? )$""",
    re.VERBOSE,
)
_INTERPRETER_PATTERN = re.compile(
    r"(ba|da|z)?sh|\.|source|python[\d.]*|node|tsx|ts-node|ruby|perl|php"
)
_CHECK_SCRIPT_PATTERN = re.compile(r"(.*[_-])?(check|verify|validate|lint|ci)s?(\.\w+)?")
_COMMAND_PREFIX_PATTERN = re.compile(r"\w+=.*|if|then|else|do|!|\{|env|exec|time|npx|uv|poetry|run")
_RUST_TEST_MODULE_PATTERN = re.compile(
    rb"^#\[cfg\(test\)\]\s*(?:#\[[^\n]*\s*)*(?:pub )?mod \w+(?:;| \{\s*?\}| \{\r?\n.*?^\})\r?\n?",
    re.MULTILINE | re.DOTALL,
)


class PathClassifier:
    """The role of each path in one race's validation."""

    def __init__(self, test_globs: GlobSet | None = None, commands: Iterable[str] = ()) -> None:
        """`test_globs` replaces the common names. `commands` are the validation and its scripts."""
        self._test_globs = test_globs if test_globs and test_globs.patterns else None
        self._script_paths: set[str] = set()
        self._command_arguments: set[str] = set()
        for command in commands:
            for words in _split_shell_commands(command):
                self._command_arguments.update(normpath(word.partition("::")[0]) for word in words)
                self._script_paths.update(_find_executed_script(words))

    def classify_path(self, path: str) -> PathKind:
        if _TEST_SETTINGS_PATH_PATTERN.search(path):
            return "settings"
        if self._is_test_path(path):
            return "test"
        # A script that the validation runs may be the product itself, or build it.
        if _BUILD_PATH_PATTERN.search(path) or path in self._script_paths:
            return "build"
        return "code"

    def is_named_in_command(self, path: str) -> bool:
        """Return whether `path` is an argument of the validation command."""
        return path in self._command_arguments

    def _is_test_path(self, path: str) -> bool:
        if self._test_globs:
            return self._test_globs.matches_path(path)
        if path in self._script_paths and _CHECK_SCRIPT_PATTERN.fullmatch(basename(path)):
            return True
        return bool(_TEST_PATH_PATTERN.search(path))


def is_source_file(path: str) -> bool:
    """Return whether a test runner might load `path` as a program."""
    return bool(_SOURCE_PATH_PATTERN.search(path))


def is_documentation_file(path: str) -> bool:
    return bool(_DOCUMENTATION_PATH_PATTERN.search(path))


def is_dependency_manifest(path: str) -> bool:
    return bool(_DEPENDENCY_MANIFEST_PATTERN.search(path))


def _split_shell_commands(script: str) -> list[list[str]]:
    """Return the words of each command in `script`, approximately, without running it."""
    commands = []
    for text in re.split(r"[;&|()`\n]", script):
        try:
            commands.append(shlex.split(text))
        except ValueError:  # the split fell inside quotes
            commands.append(text.split())
    return commands


def _find_executed_script(words: list[str]) -> list[str]:
    """Return the project file that the command `words` runs, as a list of at most one."""
    while words and _COMMAND_PREFIX_PATTERN.fullmatch(words[0]):
        words = words[1:]
    if not words:
        return []
    program, *arguments = words
    if not _INTERPRETER_PATTERN.fullmatch(basename(program)):
        return [normpath(program)] if "/" in program else []
    for argument in arguments:
        if argument in ("-m", "-c"):  # what follows is a module or source text, not a path
            return []
        if not argument.startswith("-"):
            return [normpath(argument)]
    return []


class _ManifestFormat(NamedTuple):
    """How a kind of manifest is read and written, and which of its keys matter.

    A pattern matches a key together with the tables above it, all joined by slashes.
    """

    parse: Callable[[str], ManifestTable]
    serialize: Callable[[ManifestTable], str]
    test_key_pattern: str  # they change what the tests do, and nothing else
    build_key_pattern: str  # they change what the tests do, and may also build the product


def _parse_json(text: str) -> ManifestTable:
    return dict(json.loads(text or "{}"))


def _serialize_json(table: ManifestTable) -> str:
    return json.dumps(table, indent=2, ensure_ascii=False) + "\n"


def _serialize_toml(table: ManifestTable) -> str:
    return tomli_w.dumps(table)


def _parse_ini(text: str) -> ManifestTable:
    parser = configparser.RawConfigParser(default_section="", strict=False)
    parser.read_string(text)
    return {section: dict(parser[section]) for section in parser.sections()}


def _serialize_ini(table: ManifestTable) -> str:
    parser = configparser.RawConfigParser(default_section="")
    parser.read_dict(table)
    text = io.StringIO()
    parser.write(text)
    return text.getvalue()


_PACKAGE_JSON_FORMAT = _ManifestFormat(
    _parse_json,
    _serialize_json,
    test_key_pattern=r"jest|mocha|ava|vitest|nyc|c8|tap|jasmine|"
    r"scripts/(pre|post)?(.*[:_-])?(tests?|specs?|unit|e2e|coverage)([:_-].*)?",
    build_key_pattern=r"scripts/.*|config|eslintConfig|workspaces",
)
_MANIFEST_FORMATS = {
    "package.json": _PACKAGE_JSON_FORMAT,
    "composer.json": _PACKAGE_JSON_FORMAT,
    "pyproject.toml": _ManifestFormat(
        tomllib.loads,
        _serialize_toml,
        test_key_pattern=r"tool/(pytest\w*|coverage)|tool/(poe/tasks|taskipy/tasks|pdm/scripts)/test.*",
        build_key_pattern=r"tool/(tox|poe|taskipy|pdm/scripts|hatch/envs|ruff|mypy|pyright)"
        r"|project/entry-points/pytest11",
    ),
    "Cargo.toml": _ManifestFormat(
        tomllib.loads,
        _serialize_toml,
        test_key_pattern=r"package/autotests|lib/(test|doctest|harness)|profile/test",
        build_key_pattern=r"test|bin|features/default|workspace/(default-members|members|exclude)",
    ),
    "setup.cfg": _ManifestFormat(
        _parse_ini,
        _serialize_ini,
        test_key_pattern=r"tool:pytest|pytest|coverage:.*|nosetests",
        build_key_pattern=r"tox:.*|testenv.*|flake8|mypy.*|aliases",
    ),
    "tox.ini": _ManifestFormat(
        _parse_ini,
        _serialize_ini,
        test_key_pattern=r"pytest|coverage:.*|testenv[^/]*/(commands|ignore_outcome|ignore_errors)",
        build_key_pattern=r"tox|flake8|testenv[^/]*/(?!deps|extras).*",
    ),
}


def can_contain_test_sections(path: str) -> bool:
    return basename(path) in _MANIFEST_FORMATS or path.endswith(".rs")


def replace_test_sections(
    path: str, code_content: bytes, test_content: bytes, *, include_build_keys: bool = False
) -> bytes:
    """Return `code_content` with the test sections of `test_content`, both versions of `path`.

    A missing file is given as empty. If the test sections are equal, return `code_content` itself.
    """
    if path.endswith(".rs"):
        return _replace_rust_test_modules(code_content, test_content)
    manifest_format = _MANIFEST_FORMATS[basename(path)]
    build_pattern = f"|{manifest_format.build_key_pattern}" if include_build_keys else ""
    keys = re.compile(manifest_format.test_key_pattern + build_pattern)
    try:
        code_table = manifest_format.parse(code_content.decode("utf-8-sig"))
        tests_table = manifest_format.parse(test_content.decode("utf-8-sig"))
    except ValueError, TypeError, RecursionError, configparser.Error:
        return test_content  # it cannot be parsed, so the whole file counts as tests
    merged = _replace_test_keys(code_table, tests_table, keys, "")
    if merged == code_table:
        return code_content
    if merged == tests_table:
        return test_content
    return manifest_format.serialize(merged).encode(errors="replace")


def strip_inline_tests(path: str, content: bytes) -> bytes:
    """Return `content`, the source file `path`, without its inline tests."""
    return _RUST_TEST_MODULE_PATTERN.sub(b"", content) if path.endswith(".rs") else content


def find_invoked_package_scripts(package_json: bytes, command: str) -> list[str]:
    """Return the scripts in `package_json` that `command` runs, directly or indirectly."""
    try:
        scripts = dict(_parse_json(package_json.decode("utf-8-sig")).get("scripts", {}))
    except ValueError, TypeError:
        return []
    commands = [command]
    for text in commands:  # the list grows as it is read
        for word in re.findall(r"[\w:.-]+", text):
            if word in scripts:
                commands.append(str(scripts.pop(word)))
    return commands[1:]


def _replace_test_keys(
    code_table: ManifestTable, test_table: ManifestTable, key_pattern: re.Pattern[str], prefix: str
) -> ManifestTable:
    merged = dict(code_table)
    for key in {**code_table, **test_table}:
        code_value = code_table.get(key, {})
        test_value = test_table.get(key, {})
        if key_pattern.fullmatch(prefix + key):
            if key in test_table:
                merged[key] = test_value
            else:
                del merged[key]
        elif isinstance(code_value, dict) and isinstance(test_value, dict):
            inner = _replace_test_keys(code_value, test_value, key_pattern, f"{prefix}{key}/")
            if inner or key in test_table.keys() & code_table.keys():
                merged[key] = inner
            elif code_value:  # the table contained only test settings
                del merged[key]
    return merged


def _replace_rust_test_modules(code_content: bytes, test_content: bytes) -> bytes:
    """Return `code_content` with the `#[cfg(test)]` modules of `test_content`."""
    modules = _RUST_TEST_MODULE_PATTERN.findall(test_content)
    if modules == _RUST_TEST_MODULE_PATTERN.findall(code_content):
        return code_content
    parts = [_RUST_TEST_MODULE_PATTERN.sub(b"", code_content), *modules]
    return b"\n\n".join(part.rstrip() for part in parts) + b"\n"
