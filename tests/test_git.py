"""The git runner: errors, timeouts, log records and retries, and reads of unreadable objects."""

import logging
import re
import sys
from pathlib import Path

import pytest

from git_speculate.repo.git import GitError
from git_speculate.repo.objects import read_blobs, retry_on_missing_object
from git_speculate.repo.repository import Repository
from git_speculate.repo.secret_detection import has_lent_credential
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import measure_disk_usage
from support import RIGHT, run_command

TOKEN = "dummy-0123456789abcdef"


@pytest.fixture
def repo(project):
    return Repository(project.path)


def get_object_path(project, revision):
    oid = project.git("rev-parse", revision)
    return project.path / ".git/objects" / oid[:2] / oid[2:]


def corrupt_object(project, revision):
    """Truncate a loose object after its header, so that git finds it but cannot inflate it."""
    path = get_object_path(project, revision)
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[:-8])


def count_attempts(repo, *arguments):
    """Return how many times `retry_on_missing_object` runs a git command that always fails."""
    attempts = []

    def run_git():
        attempts.append(arguments)
        repo.git.run(*arguments)

    with pytest.raises(GitError):
        retry_on_missing_object(run_git)
    return len(attempts)


def test_error_has_arguments_exit_status_and_stderr_but_no_global_options(repo):
    with pytest.raises(GitError) as error:
        repo.create_hardened_git(repo.root).run("cat-file", "blob", "no such name")
    assert (error.value.code, error.value.exit_status) == ("git", 128)
    assert str(error.value) == (
        "`git cat-file blob 'no such name'` exited with status 128: "
        "fatal: Not a valid object name no such name"
    )


def test_error_and_log_record_are_redacted(repo, monkeypatch, caplog):
    monkeypatch.setenv("SERVICE_TOKEN", TOKEN)
    with caplog.at_level(logging.DEBUG, "git_speculate"), pytest.raises(GitError) as error:
        repo.git.run("cat-file", "blob", TOKEN)
    assert str(error.value).count("[redacted]") == 2
    assert TOKEN not in str(error.value) + error.value.stderr + caplog.text
    assert re.search(r"git cat-file blob \[redacted] in .*: status 128, [\d.]+s", caplog.text)


def test_hung_git_process_times_out(repo, programs, monkeypatch):
    git = repo.git
    (programs / "git").write_text("#!/bin/sh\nexec sleep 10\n")
    (programs / "git").chmod(0o755)
    monkeypatch.setattr("git_speculate.repo.git._TIMEOUT_SECONDS", 0.1)
    with pytest.raises(SpeculateError, match=r"`git status` timed out after 0\.1s"):
        git.run("status")


def test_hung_file_command_times_out(tmp_path, programs, monkeypatch):
    (programs / "du").write_text("#!/bin/sh\nexec sleep 10\n")
    (programs / "du").chmod(0o755)
    monkeypatch.setattr("git_speculate.util.files._COMMAND_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(SpeculateError, match=r"`du -sk .*` timed out after 0\.1s"):
        measure_disk_usage(tmp_path)


@pytest.mark.parametrize("pruned_revision", ["HEAD", "HEAD^{tree}", "HEAD:docs", "HEAD:docs/guide"])
def test_every_error_from_a_pruned_object_is_retried(project, either_git, repo, pruned_revision):
    baseline = project.git("rev-parse", "HEAD")
    commit = project.commit({"docs/guide": "new\n"})
    tree = project.git("rev-parse", "HEAD^{tree}")
    object_path = get_object_path(project, pruned_revision)
    project.git("reset", "--soft", baseline)
    object_path.unlink()
    assert count_attempts(repo, "rev-list", "--objects", commit) > 1
    error_count = 0
    for command in (
        f"rev-list --objects --quiet {commit} ^{baseline}",
        f"rev-parse {commit}^{{tree}}",
        f"rev-parse --verify {commit}^{{tree}}",
        f"diff-tree -r --numstat {baseline} {commit}",
        f"ls-tree -r {commit}",
        f"cat-file blob {commit}:docs/guide",
        f"commit-tree {tree} -p {commit} -m message",
        f"update-ref refs/heads/new {commit}",
        f"merge-base --is-ancestor {baseline} {commit}",
        f"grep -F new {commit}",
        "pack-objects -q --revs --stdout",
        "checkout-index --all --force --prefix=build/",
        f"read-tree -m -u {baseline} {commit}",
        f"read-tree {commit}",
        "write-tree",
    ):
        try:
            repo.git.run(*command.split(), stdin=f"{commit}\n".encode())
        except GitError as error:
            assert error.may_be_caused_by_prune, str(error)
            error_count += 1
    assert error_count


def test_other_errors_are_not_retried(project, either_git, repo):
    assert count_attempts(repo, "ls-tree", "--no-such-option") == 1
    project.write({".git/index.lock": ""})
    assert count_attempts(repo, "read-tree", "HEAD") == 1


def test_missing_blob_is_empty_and_corrupt_blob_raises(project, either_git, repo):
    project.commit({"answer": str(list(range(1000)))})
    assert read_blobs(repo, ["HEAD:absent", "0" * 40, "HEAD:docs/guide"]) == [b"", b"", b"guide\n"]
    corrupt_object(project, "HEAD:answer")
    with pytest.raises(GitError, match="status 128"):
        read_blobs(repo, ["HEAD:answer", "HEAD:docs/guide"])


def test_corrupt_state_object_hides_no_other_race(project):
    project.run_race("--id=a", a=RIGHT)
    project.run_race("--id=intact", a=RIGHT)
    corrupt_object(project, "refs/outpost/races/a:state.json")
    assert "intact" in project.run_cli("list").stdout
    assert "the state of race a is damaged" in project.expect_error("show", "a")


def test_lent_file_is_read_once_until_it_changes(project, repo, monkeypatch):
    baseline = project.git("rev-parse", "HEAD")
    commit = project.commit({"leak": f"{TOKEN}\n"})
    project.write({".env": f"API_TOKEN={TOKEN}\n"})
    read_paths = []
    read_bytes = Path.read_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: read_paths.append(path) or read_bytes(path)
    )
    assert has_lent_credential(repo, [".env"], baseline, commit)
    assert not has_lent_credential(repo, [".env"], baseline, baseline)
    assert read_paths == [project.path / ".env"]
    project.write({".env": "API_TOKEN=another-dummy-0123456789\n"})
    assert not has_lent_credential(repo, [".env"], baseline, commit)


@pytest.mark.parametrize("line", ["# OLD_TOKEN=%s", 'CONFIG={"token": "%s"}', "token: %s"])
def test_credential_outside_dotenv_syntax_is_detected(project, repo, line):
    baseline = project.git("rev-parse", "HEAD")
    commit = project.commit({"leak": f"{TOKEN}\n"})
    project.write({".env": line % TOKEN})
    assert has_lent_credential(repo, [".env"], baseline, commit)


def test_guard_imports_no_slow_library():
    script = "import sys, git_speculate.repo.guard; print(*sys.modules)"
    modules = run_command(sys.executable, "-c", script).stdout.split()
    assert {"dulwich", "podman", "rich", "click", "platformdirs"}.isdisjoint(modules)
