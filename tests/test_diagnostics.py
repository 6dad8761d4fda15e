"""`--verbose`, internal errors, and their log files."""

import os
import re
import sys
from pathlib import Path

import pytest

from git_speculate.cli.main import cli
from support import RIGHT, parse_document, run_command, wait_until

RECORD_PATTERN = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} \[[^]]+\] git_speculate\S*: ", re.MULTILINE)
SECRET = "s3cr3t-value-of-a-variable"
# Runs the command line with an API function that raises, after running the real one if asked to.
FAULTY_CLI = """
import sys
from git_speculate import SpeculateError, api
from git_speculate.cli.main import main

function_name, exception, when = sys.argv[1:4]
del sys.argv[1:4]
function = getattr(api, function_name)

def raise_injected_fault(*arguments, **keywords):
    if when == "after":
        function(*arguments, **keywords)
    raise eval(exception)

setattr(api, function_name, raise_injected_fault)
main()
"""


@pytest.fixture
def log_directory(home):
    return home / ".local/state/git-speculate/log"


def run_with_fault(project, *arguments, exception="KeyError('boom')", when="before", status=70):
    function_name = "speculate" if arguments[0] == "start" else "list_speculations"
    command = (sys.executable, "-c", FAULTY_CLI, function_name, exception, when, *arguments)
    return run_command(*command, cwd=project.path, status=status)


def read_named_log(message):
    path = Path(message.split()[-1])
    assert path.stat().st_mode & 0o777 == 0o600
    return path.read_text()


def test_every_command_accepts_verbose():
    for command in (cli, *cli.commands.values(), *cli.commands["hook"].commands.values()):
        assert ["--verbose"] in [parameter.opts for parameter in command.params]


def test_verbose_logs_once_to_stderr_in_any_position(project):
    assert project.run_cli("list", "--json").stderr == ""
    for arguments in ("--verbose list", "list --verbose", "--verbose list --verbose"):
        process = project.run_cli(*arguments.split(), "--json")
        assert process.stdout == "[]\n"
        assert RECORD_PATTERN.match(process.stderr)
        assert process.stderr.count(f": {arguments} --json") == 1


def test_verbose_logs_git_commands_and_decisions(project):
    stderr = project.run_cli(*project.build_start_arguments("--verbose", a=RIGHT)).stderr
    for text in ("git write-tree", "baseline check: fails", "winner: a, as it was the first"):
        assert text in stderr


def test_verbose_config_key_is_not_saved_with_the_race(project):
    arguments = project.build_start_arguments("--id=r", "--json", a=RIGHT)
    project.write({"speculate.toml": "verbose = true\n"})
    assert RECORD_PATTERN.match(project.at(project.path / "docs").run_cli(*arguments).stderr)
    assert "verbose" not in project.git("show", "refs/outpost/races/r:options.json")
    assert parse_document(project.run_cli(*arguments).stdout).status == "winner"
    project.write({"speculate.toml": "verbose = false\n"})
    assert not RECORD_PATTERN.search(project.run_cli(*arguments).stderr)


def test_detached_race_writes_verbose_records_to_a_file(project):
    process = project.run_cli(*project.build_start_arguments("--detach", "--verbose", a=RIGHT))
    assert project.run_json("show", "--watch").id == process.stdout.strip()
    assert RECORD_PATTERN.match(read_named_log(re.search("^log: .*", process.stderr, re.M)[0]))


def test_internal_error_exits_70_and_writes_a_redacted_log(project, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    arguments = ("start", f"use {SECRET}", "--setup=pip install https://me:hunter2@index/x")
    process = run_with_fault(project, *arguments, "--json", exception=f"KeyError('{SECRET}')")
    error = parse_document(process.stdout).error
    assert error.code == "internal-error"
    assert process.stderr == f"error: {error.message}\n"
    log = read_named_log(error.message)
    for pattern in (r"git-speculate \d", r"Python 3\.", "git version", r"click \d", "Traceback"):
        assert re.search(f"^{pattern}", log, re.MULTILINE)
    assert "arguments: start 'use [redacted]'" in log
    assert "in raise_injected_fault" in log
    assert not re.search(f"{SECRET}|hunter2", log + error.message)


@pytest.mark.parametrize("exception", ["EOFError()", "SpeculateError('internal-error', 'boom')"])
def test_internal_error_is_the_last_event(project, exception):
    process = run_with_fault(project, "start", "--events", exception=exception)
    event = parse_document(process.stdout)
    assert (event.type, event.error.code) == ("error", "internal-error")
    assert "Traceback" in read_named_log(event.error.message)


def test_traceback_is_printed_if_the_log_cannot_be_written(project, home):
    (home / ".local").write_text("not a directory")
    assert "in raise_injected_fault" in run_with_fault(project, "list").stderr


def test_only_the_newest_logs_are_kept(project, log_directory):
    log_directory.mkdir(parents=True)
    for number in range(50):
        (log_directory / f"{number}.log").touch()
        os.utime(log_directory / f"{number}.log", (number, number))
    new_name = Path(run_with_fault(project, "list").stderr.split()[-1]).name
    expected = {new_name, *(f"{number}.log" for number in range(11, 50))}
    assert set(os.listdir(log_directory)) == expected


def test_parent_reports_an_internal_error_before_a_detached_race_is_saved(project, log_directory):
    error = parse_document(run_with_fault(project, "start", "--detach", "--json").stdout).error
    assert error.code == "internal-error"
    assert "in raise_injected_fault" in read_named_log(error.message)
    assert len(os.listdir(log_directory)) == 1


@pytest.mark.parametrize("exception", ["KeyError('boom')", "SpeculateError('state', 'boom')"])
def test_detached_race_logs_a_later_error_under_its_id(project, log_directory, exception):
    arguments = project.build_start_arguments("--detach", "--id=nightly", a="true")
    process = run_with_fault(project, *arguments, exception=exception, when="after", status=0)
    assert process.stdout == "nightly\n"
    (path,) = wait_until(lambda: list(log_directory.glob("*nightly*.log")))
    wait_until(lambda: re.search(r"Error: '?boom", path.read_text()))
    assert str(path) in project.run_cli("show", "nightly").stderr
