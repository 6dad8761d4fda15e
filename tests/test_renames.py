"""Any directory in an overlay can be renamed."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from git_speculate import Mount, PodmanProvider
from git_speculate.sandboxes.podman.rename_watcher import add_seccomp_listener
from standalone_sandbox import open_sandbox, run_shell
from support import COMMIT, RIGHT, in_layered

LIST_FILES = "find . -mindepth 1 -printf '%p %y %m %T@ %l\\n' | sort"


def build_python_command(code):
    return f"python3 -c {shlex.quote(f'import ctypes, os; {code}')}"


@pytest.fixture
def lower(tmp_path):
    directory = tmp_path / "lower"
    for name in ("src/a", "src/deep/er/b", "src/sealed/c", "other/d", "third/e", "fourth/f"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    (directory / "src/empty").mkdir()
    (directory / "src/link").symlink_to("../other")
    (directory / "src/sealed").chmod(0o555)
    return directory


@in_layered
@pytest.mark.rootless
def test_agent_and_validation_can_rename_directories(project):
    project.commit({"src/deep/a": "a\n"})
    validate = build_python_command("os.rename('docs', 'manual'); os.rename('manual', 'docs')")
    result = project.run_race(f"--validate={validate}", a=f"git mv src lib && {RIGHT} && {COMMIT}")
    files = project.list_files(result.winner.branch)
    assert "lib/deep/a" in files
    assert "src/deep/a" not in files


@in_layered
def test_renamed_directory_keeps_contents_and_metadata(mode, tmp_path, lower):
    with open_sandbox(mode, tmp_path, lower=lower) as sandbox:
        run_shell(sandbox, "echo new >src/deep/new; rm src/a")
        state_before = run_shell(sandbox, f"cd src; {LIST_FILES}").stdout
        run_shell(sandbox, build_python_command("os.rename('src/', 'lib')"))
        assert run_shell(sandbox, f"cd lib; {LIST_FILES}").stdout == state_before
        assert run_shell(sandbox, "ls -A").stdout.split() == ["fourth", "lib", "other", "third"]
    assert (tmp_path / "work/lib/deep/er/b").read_text() == "src/deep/er/b"
    assert (lower / "src/a").exists()


@in_layered
def test_rename_supports_absolute_paths_dir_fds_and_exchange(mode, tmp_path, lower):
    exchange_code = "assert ctypes.CDLL(None).renameat2(-100, b'third', -100, b'fourth', 2) == 0"
    with open_sandbox(mode, tmp_path, lower=lower) as sandbox:
        run_shell(sandbox, build_python_command("os.rename('/workspace/other', 'absolute')"))
        run_shell(
            sandbox,
            build_python_command(
                "os.rename('er', 'at', src_dir_fd=os.open('src/deep', os.O_PATH))"
            ),
        )
        run_shell(sandbox, build_python_command(exchange_code))
        run_shell(sandbox, "test -f absolute/d -a -f at/b -a -f third/f -a -f fourth/e")


@pytest.mark.full
@in_layered
def test_statically_linked_program_can_rename(mode, tmp_path, lower, image):
    with open_sandbox(mode, tmp_path, lower=lower, image=image) as sandbox:
        # If rename() failed, mv would copy, and descriptor 5 would not refer to lib/a.
        run_shell(sandbox, "exec 5>>src/a; busybox mv src lib; echo + >&5")
        assert run_shell(sandbox, "cat lib/a").stdout == "src/a+\n"


@in_layered
def test_invalid_rename_fails_with_the_standard_error_and_changes_nothing(mode, tmp_path, lower):
    with open_sandbox(mode, tmp_path, lower=lower) as sandbox:
        state_before = run_shell(sandbox, LIST_FILES).stdout
        assert (
            "not empty"
            in run_shell(
                sandbox, build_python_command("os.rename('src', 'other')"), status=1
            ).stderr
        )
        assert (
            "No such"
            in run_shell(sandbox, build_python_command("os.rename('absent', 'x')"), status=1).stderr
        )
        assert run_shell(sandbox, LIST_FILES).stdout == state_before


@in_layered
def test_partially_failed_copy_is_rolled_back(mode, tmp_path, lower):
    (tmp_path / "mounted").mkdir()
    (tmp_path / "mounted/sentinel").write_text("sentinel")
    (lower / "src/deep/mounted").mkdir()
    nested_mount = Mount(
        tmp_path / "mounted", str(tmp_path / "work/src/deep/mounted"), writable=True
    )
    with open_sandbox(mode, tmp_path, lower=lower, mounts=[nested_mount]) as sandbox:
        state_before = run_shell(sandbox, LIST_FILES).stdout
        run_shell(sandbox, build_python_command("os.rename('src', 'lib')"), status=1)
        assert run_shell(sandbox, LIST_FILES).stdout == state_before


@in_layered
def test_symlinks_are_resolved_in_the_sandbox_and_not_on_the_host(mode, tmp_path, lower):
    (tmp_path / "private/source").mkdir(parents=True)
    state_before = (tmp_path / "private").stat()
    with open_sandbox(mode, tmp_path, lower=lower) as sandbox:
        run_shell(sandbox, f"ln -s {tmp_path}/private out; ln -s /workspace/src in")
        run_shell(sandbox, build_python_command("os.rename('out/source', 'out/moved')"), status=1)
        run_shell(sandbox, build_python_command("os.rename('in/deep', 'in/moved')"))
    assert (tmp_path / "private").stat().st_ctime_ns == state_before.st_ctime_ns


@in_layered
def test_rename_in_a_lent_directory_does_not_change_the_host(mode, tmp_path, lower):
    with open_sandbox(mode, tmp_path, mounts=[Mount(lower, "/lent", disposable=True)]) as sandbox:
        run_shell(sandbox, build_python_command("os.rename('/lent/src', '/lent/lib')"))
    assert not (lower / "lib").exists()


@in_layered
def test_stacked_overlay_shows_the_changes_of_an_earlier_overlay(mode, tmp_path, lower):
    with open_sandbox(mode, tmp_path, lower=lower) as sandbox:
        run_shell(sandbox, "mv src lib; rm other/d")
    second_directory = tmp_path / "later"
    for name in ("upper", "overlay"):
        (second_directory / name).mkdir(parents=True)
    stacked_mount = Mount(
        second_directory / "upper",
        "/both",
        True,
        False,
        lower,
        second_directory / "overlay",
        tmp_path / "work",
    )
    with open_sandbox(mode, second_directory, mounts=[stacked_mount]) as sandbox:
        run_shell(sandbox, "cd /both; test -f lib/a -a -f third/e -a ! -e src -a ! -e other/d")


@in_layered
def test_layers_are_disabled_without_a_seccomp_profile(mode, tmp_path, monkeypatch):
    assert PodmanProvider().prepare(tmp_path, print).layers
    config_path = Path(tmp_path, "containers.conf")
    config_path.write_text('[containers]\nseccomp_profile = "unconfined"\n')
    monkeypatch.setenv("CONTAINERS_CONF", str(config_path))
    assert not PodmanProvider().prepare(tmp_path, print).layers


@in_layered
def test_layers_are_disabled_if_a_seccomp_listener_already_exists(mode, tmp_path):
    def prepare_as_in_wsl():
        listener = add_seccomp_listener()
        try:
            return PodmanProvider().prepare(tmp_path, print)
        finally:
            os.close(listener)

    with ThreadPoolExecutor(1) as executor:
        assert not executor.submit(prepare_as_in_wsl).result().layers


@pytest.mark.full
@in_layered
def test_renamed_package_keeps_its_lent_dependencies(project):
    project.commit({".gitignore": "node_modules\n", "packages/a/package.json": "{}\n"})
    project.write({"packages/a/node_modules/left-pad/index.js": "1\n"})
    check_dependency = "test -f packages/b/node_modules/left-pad/index.js"
    result = project.run_race(
        a=f"git mv packages/a packages/b && {check_dependency} && {RIGHT} && {COMMIT}"
    )
    assert "packages/b/package.json" in project.list_files(result.winner.branch)
    assert project.read("packages/a/node_modules/left-pad/index.js") == "1\n"
