"""The base cache: integrity checks, locks, manifests and the decisions that it logs."""

import json
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from git_speculate import CandidateSpec, speculate
from git_speculate.repo.repository import Repository
from git_speculate.util.errors import SpeculateError
from git_speculate.util.locks import try_lock
from git_speculate.workspaces import base as base_module
from git_speculate.workspaces import base_cache
from git_speculate.workspaces.base import (
    MANIFEST_VERSION,
    BaseManifest,
    read_boot_id,
    read_manifest,
)
from git_speculate.workspaces.base_cache import acquire_cached_base, evict_cached_bases
from support import COMMIT, RIGHT, VALIDATE, run_command, wait_until

LATIN1_NAME = os.fsdecode(b"caf\xe9")


@pytest.fixture
def acquire_base(project):
    """A function that acquires a base of `project`, with `lent/file` lent, and unlocks it."""
    repo = Repository(project.path)
    tree = project.git("rev-parse", "HEAD^{tree}")

    def acquire_base(family="a-", on_build=lambda base: None, check_cancelled=lambda: None):
        manifest = BaseManifest(MANIFEST_VERSION, family, "r", tree, read_boot_id(), lent=["lent"])

        def add_untracked_files(base):
            (base.tree_directory / "lent").mkdir()
            (base.tree_directory / "lent/file").touch()
            on_build(base)
            return True

        def build_base(base):
            base.update_cache_entry(repo, manifest, [], add_untracked_files)

        base = acquire_cached_base(manifest, 1 << 30, build_base, check_cancelled)
        base.release_lock()
        return base

    return acquire_base


def wait_for_clock_tick(base, tmp_path):
    """Wait until a change gets a later timestamp than the manifest of `base`."""

    def has_ticked():
        (tmp_path / "clock").touch()
        manifest_time = (base.directory / "manifest.json").stat().st_mtime_ns
        return (tmp_path / "clock").stat().st_ctime_ns > manifest_time

    wait_until(has_ticked)


def is_unlocked(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return try_lock(descriptor)
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("find", ["system", "busybox", "missing"])
@pytest.mark.parametrize(
    ("command", "is_intact"),
    [
        ("echo reinstalled >tree/lent/file", True),
        ("rm tree/lent/file", False),
        ("rm tree/tests/test_a", False),
        ("echo b >tree/tests/test_a; touch -t 200001010000 tree/tests/test_a", False),
    ],
)
def test_integrity_check_is_independent_of_find(
    acquire_base, programs, tmp_path, monkeypatch, find, command, is_intact
):
    base = acquire_base()
    wait_for_clock_tick(base, tmp_path)
    run_command("sh", "-ec", command, cwd=base.directory)
    if find == "busybox":
        (programs / "find").symlink_to(shutil.which("busybox"))
    with monkeypatch.context() as patch:
        if find == "missing":
            patch.setenv("PATH", str(programs))
        assert base.is_intact(base.manifest) == is_intact


def test_hung_integrity_check_times_out(acquire_base, programs, monkeypatch):
    base = acquire_base()
    (programs / "find").write_text("#!/bin/sh\nexec sleep 600\n")
    (programs / "find").chmod(0o755)
    monkeypatch.setattr(base_module, "_FIND_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(SpeculateError, match=r"took more than 0\.1s"):
        base.verify_integrity()


def test_build_lock_excludes_a_newcomer_after_passing_to_a_waiter(acquire_base):
    is_waiting = threading.Event()

    def reject_waiting():
        raise TimeoutError

    def build_as_waiter(base):
        with pytest.raises(TimeoutError):
            acquire_base(check_cancelled=reject_waiting)

    with ThreadPoolExecutor() as executor:
        waiters = []

        def fail_build_with_a_waiter(base):
            waiters.append(executor.submit(acquire_base, "a-", build_as_waiter, is_waiting.set))
            assert is_waiting.wait(60)
            raise InterruptedError

        with suppress(InterruptedError):
            acquire_base(on_build=fail_build_with_a_waiter)
        waiters[0].result()


def test_base_that_is_evicted_while_being_locked_is_not_reused(acquire_base, monkeypatch):
    old_base = acquire_base()
    old_base.invalidate_manifest()

    def evict_and_lock(descriptor, *, shared):
        if not shared and Path(f"/proc/self/fd/{descriptor}").resolve() == old_base.directory:
            shutil.rmtree(old_base.directory)
        return try_lock(descriptor, shared=shared)

    monkeypatch.setattr(base_cache, "try_lock", evict_and_lock)
    assert acquire_base().directory != old_base.directory


def test_failed_eviction_releases_every_lock(acquire_base, monkeypatch):
    directories = [acquire_base(family).directory for family in ("a-", "b-")]

    def fail_removal(path):
        raise SpeculateError("io", "read-only file system")

    monkeypatch.setattr(base_cache, "remove_path", fail_removal)
    with pytest.raises(SpeculateError, match="read-only"):
        evict_cached_bases()
    assert all(map(is_unlocked, directories))


def test_manifest_preserves_paths_that_are_not_utf8(acquire_base):
    base = acquire_base(on_build=lambda base: (base.tree_directory / LATIN1_NAME).touch())
    assert read_manifest(base.directory).setup_outputs == [LATIN1_NAME]


@pytest.mark.full
def test_setup_changes_to_paths_that_are_not_utf8_are_excluded_from_the_commit(project):
    project.commit({LATIN1_NAME: "tracked\n"})
    setup = "--setup=for name in caf*; do echo x >>$name; touch $name.generated; done"
    for _ in ("cache miss", "cache hit"):
        result = project.run_race(setup, a=f"{RIGHT}; {COMMIT}")
        assert project.git("diff", "--name-only", "main", result.winner.commit) == "answer"


def test_base_with_an_unversioned_manifest_is_rebuilt(acquire_base):
    manifest_path = acquire_base().directory / "manifest.json"
    fields = json.loads(manifest_path.read_text()) | {"setup_outputs": ["caf\ufffd"]}
    del fields["version"]
    manifest_path.write_text(json.dumps(fields))
    assert acquire_base().manifest.setup_outputs == []


def test_cache_layering_and_lending_decisions_are_logged(project, caplog):
    project.commit({".gitignore": "node_modules\n", "package.json": "{}"})
    project.write({"node_modules/dep/index.js": "", "node_modules/dep/.env": "DUMMY"})
    caplog.set_level(logging.DEBUG, "git_speculate")

    def log_race():
        caplog.clear()
        candidates = [CandidateSpec("a", command=RIGHT)]
        options = {"repo": project.path, "validate": VALIDATE, "sandbox": project.sandbox}
        speculate("Fix it", candidates=candidates, **options)
        return caplog.text

    log = log_race()
    assert "base cache miss" in log
    assert "using plain workspaces: " in log
    assert "lending from the checkout: ['node_modules']" in log
    assert f"withholding the secrets in {project.path}/node_modules/dep/.env" in log
    assert "base cache hit" in log_race()
    project.write({"node_modules/other/index.js": ""})
    assert "setup's inputs or the lent files differ" in log_race()
