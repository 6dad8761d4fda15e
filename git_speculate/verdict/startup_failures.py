"""Distinguishes a test runner that could not start from tests that failed."""

import re

from git_speculate.execution.commands import CANNOT_RUN_STATUSES

_PYTHON_RUNNER_PATTERN = (
    "pytest|nose2?|tox|nox|coverage|mypy|ruff|flake8|pylint|pip|build|hatch|poetry"
)
_TOOL_NAME_PATTERN = (
    f"{_PYTHON_RUNNER_PATTERN}|python[\\d.]*|uv|node|npm|npx|pnpm|yarn|bun|jest|vitest|mocha|tsc"
    "|eslint|cargo|go|make|cmake|ctest|gcc|cc|java|mvn|gradle|ruby|bundle|rspec|rake|php|dotnet"
    "|bats"
)
# The runners' own messages, anchored to the start of a line, where a test rarely prints them.
_STARTUP_FAILURE_PATTERN = re.compile(
    rf"""^(?:
        \S*python[\d.]*:\ No\ module\ named\ '?(?:{_PYTHON_RUNNER_PATTERN})\b
      | (?:E\ +)?ModuleNotFoundError:\ No\ module\ named\ '_?pytest'
      | (?:pytest|__main__\.py|\S+\ -m\ pytest):\ error:\ unrecognized\ arguments
      | ERROR:\ Missing\ required\ plugins | ImportError:\ Error\ importing\ plugin
      | error:\ Failed\ to\ (?:spawn|download|fetch|initialize\ cache) | Command\ not\ found:
      | .*Failed\ to\ fetch:\ `https?://
      | error:\ No\ interpreter\ found | \ *\W\ Failed\ to\ (?:download|fetch)
      | npm\ (?:error|ERR!)\ (?:Missing\ script|enoent|could\ not\ determine\ executable
                              |npx\ canceled|network|code\ (?:ENOTFOUND|EAI_AGAIN|ENOTCACHED))
      | \W*ERR_PNPM_(?:NO_SCRIPT|RECURSIVE_EXEC_FIRST_FAIL|NO_IMPORTER_MANIFEST_FOUND)
      | Usage\ Error:\ Couldn't\ find\ (?:a\ script|the\ node_modules)
      | Error:\ Cannot\ find\ module\ '\S*node_modules/(?:\.bin/)?(?:{_TOOL_NAME_PATTERN})\b
      | (?:Internal\ )?Error:\ Error\ when\ performing\ the\ request
      | error:\ (?:rustup\ could\ not\ choose|no\ default\ toolchain|no\ such\ (?:sub)?command
                 |could\ not\ create\ home\ directory|toolchain\ '.*'\ is\ not\ installed
                 |could\ not\ find\ `Cargo\.toml`|failed\ to\ (?:download|get\ `)
                 |no\ matching\ package\ named|linker\ `\w+`\ not\ found)
      | go:\ (?:cannot\ find\ (?:main\ module|GOROOT)|go\.mod\ file\ not\ found|download\ go1
              |go\.mod\ requires\ go|could\ not\ create\ module\ cache)
      | failed\ to\ initialize\ build\ cache
      | \S+(?::\d+:\d+)?:\ .*(?:module\ lookup\ disabled|@v\S+:\ Get\ ")
      | \[ERROR\]\ .*(?:could\ not\ be\ resolved|Could\ not\ resolve\ dependencies
                      |there\ is\ no\ POM|Non-resolvable\ parent)
      | (?:ERROR:\ |The\ )JAVA_HOME\ .*is\ not | >\ Could\ not\ resolve\ all
      | .*\(Bundler::GemNotFound\) | Could\ not\ locate\ Gemfile
      | make(?:\[\d+\])?:\ \*\*\*\ (?:No\ rule\ to\ make\ target\ '[^']*'\.\ \ Stop
                                    |No\ targets\ specified|.*\ Error\ 127$)
    )""",
    re.VERBOSE | re.MULTILINE,
)
_MISSING_PROGRAM_PATTERN = re.compile(
    r"^(?P<caller>\S+): (?:(?:line )?\d+: )?(?P<program>\S+): "
    r"(?:(?:command )?not found|Permission denied|No such file or directory)$",
    re.MULTILINE,
)
_INSTALLED_PATH_PATTERN = re.compile(r"^/|(^|/)(\.?venv|env|\.tox|node_modules|vendor)/")


def is_startup_failure(exit_status: int | None, output: str) -> bool:
    """Return whether `exit_status` and the tail of a command's `output` show that it never ran."""
    if not exit_status:
        return False
    return exit_status in CANNOT_RUN_STATUSES or bool(_STARTUP_FAILURE_PATTERN.search(output))


def is_environment_failure(exit_status: int | None, output: str) -> bool:
    """Return whether the command could not start, for a cause that no code change can fix.

    A script of the project's, or a function that a test script calls, can be what the candidates
    are asked to write.
    """
    if not is_startup_failure(exit_status, output):
        return False
    missing = list(_MISSING_PROGRAM_PATTERN.finditer(output))
    if not missing:
        return True
    caller = missing[-1]["caller"].rpartition("/")[2]
    program = missing[-1]["program"]
    if "/" in program:
        return bool(_INSTALLED_PATH_PATTERN.search(program))
    is_shell_command = bool(re.fullmatch(r"(ba|da)?sh|make(\[\d+\])?|env|\w+env", caller))
    return is_shell_command or bool(re.fullmatch(_TOOL_NAME_PATTERN, program))
