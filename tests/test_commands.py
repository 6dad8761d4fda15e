"""How a sandbox runs a command, and the limits on it."""

import os
import uuid

import pytest

from git_speculate import PodmanProvider, SpeculateError
from standalone_sandbox import in_both_providers, open_sandbox, run_shell
from support import OUTER_ENVIRONMENT, find_processes, in_plain, run_command

SHELL_NAMES = [
    pytest.param("host", marks=pytest.mark.rootless),
    "busybox",
    pytest.param("bash", marks=pytest.mark.full),
]


@pytest.fixture(scope="session")
def derive_image(image):
    """A function that builds an image from the test image plus `RUN step`, and returns its name."""
    image_names = []

    def build_image(step):
        image_names.append(f"localhost/git-speculate-test:{uuid.uuid4().hex}")
        containerfile = f"FROM {image}\nRUN {step}\n"
        options = ["--quiet", "--network=none", "--ulimit=nofile=1024", "--ulimit=nproc=4096"]
        run_command(
            "podman",
            "build",
            *options,
            "-t",
            image_names[-1],
            "-",
            input=containerfile,
            env=OUTER_ENVIRONMENT,
        )
        return image_names[-1]

    yield build_image
    for name in image_names:
        run_command("podman", "rmi", "--no-prune", name, env=OUTER_ENVIRONMENT)


@pytest.fixture(params=SHELL_NAMES)
def sandbox_with_each_shell(request, image, derive_image, tmp_path):
    """A container whose /bin/sh is the host's, static busybox, or bash."""
    name = request.param
    if name == "bash":
        name = derive_image("ln -sf /usr/bin/bash /bin/sh")
    elif name == "busybox":
        name = image
    with open_sandbox("plain", tmp_path, image=name) as sandbox:
        yield sandbox


@pytest.mark.podman
def test_supervisor_works_with_every_shell(sandbox_with_each_shell, tmp_path):
    sandbox = sandbox_with_each_shell
    for proc_entry in ("environ", "fd/0", "mem"):
        assert (
            "denied" in run_shell(sandbox, f"exec head -c0 /proc/1/{proc_entry}", status=1).stderr
        )
    assert "PATH=" in run_shell(sandbox, "cat /proc/$$/environ").stdout

    run_shell(sandbox, "head -c 99999999 /dev/zero >/run/speculate-supervisor/filler", status=1)
    assert run_shell(sandbox, "sh -s", stdin="echo ran; exit 3", status=3).stdout == "ran\n"
    run_shell(sandbox, "trap '' TERM; kill 0; exit 4", status=4)
    run_shell(sandbox, "kill -9 -1; kill -9 $$", status=137)

    def start_service():
        service = "echo $$ >pid; exec busybox nc -ll -p 4000 -e true"
        sandbox.start_service(service, env={"PATH": os.defpath}, stop=lambda: False)

    start_service()
    run_shell(sandbox, "cp pid first; setsid sleep 600 & echo $! >orphan; trap '' TERM; kill 0")
    run_shell(
        sandbox, "touch started; sleep 600", stop=(tmp_path / "work/started").exists, status=None
    )
    run_shell(sandbox, "! test -e /proc/$(cat orphan)")
    run_shell(sandbox, "kill -0 $(cat first)")
    run_shell(sandbox, "kill -9 -1; kill -9 $$", status=137)
    start_service()
    run_shell(sandbox, "kill -0 $(cat pid)")


@in_plain
def test_image_without_cp_for_the_supervisor_is_rejected(mode, derive_image, tmp_path):
    image_without_cp = derive_image("ln -sf /usr/bin/bash /bin/sh && rm /bin/cp")
    with (
        pytest.raises(SpeculateError, match="needs `cp`"),
        open_sandbox(mode, tmp_path, image=image_without_cp),
    ):
        pass


@in_plain
def test_commands_run_when_dev_shm_is_full(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "git_speculate.sandboxes.podman.container_spec.get_shared_memory_bytes", lambda: 1 << 20
    )
    with open_sandbox(mode, tmp_path) as sandbox:
        assert "No space" in run_shell(sandbox, "cat /dev/zero >/dev/shm/filler", status=1).stderr
        assert run_shell(sandbox, "sh -s", stdin="echo ran; exit 3", status=3).stdout == "ran\n"


@in_plain
def test_dev_shm_holds_100_megabytes(mode, tmp_path):
    with open_sandbox(mode, tmp_path) as sandbox:
        run_shell(sandbox, "head -c 100M /dev/zero >/dev/shm/pages")


@in_both_providers
def test_large_stdin_is_delivered_intact_and_may_stay_unread(mode, tmp_path):
    text = "it's $HOME\n" * 50_000
    marker = uuid.uuid4().hex
    with open_sandbox(mode, tmp_path) as sandbox:
        assert run_shell(sandbox, "cat", stdin=text).stdout == text
        hold_stdin_open = f"exec 5<&0; sh -c 'sleep 600; :' {marker} <&5 &"
        run_shell(sandbox, hold_stdin_open, stdin=text)
        assert not find_processes(marker)


@in_plain
@pytest.mark.parametrize(
    ("limit", "value"),
    [pytest.param("memory", 64 << 20, marks=pytest.mark.rootless), ("cpus", 0.5)],
)
def test_resource_limit_is_enforced_or_rejected(mode, tmp_path, limit, value):
    platform = PodmanProvider().prepare(tmp_path, print)
    if limit not in platform.enforces:
        assert "cgroup" in platform.advice[limit]
        with pytest.raises(SpeculateError), open_sandbox(mode, tmp_path, **{limit: value}):
            pass
        return
    with open_sandbox(mode, tmp_path, **{limit: value}) as sandbox:
        if limit == "memory":
            run_shell(sandbox, "head -c 500m /dev/zero | tail -c 400m | wc -c", status=137)
        else:
            read_cpu_quota = "cd /sys/fs/cgroup; cat cpu.max || cat cpu/cpu.cfs_quota_us"
            assert run_shell(sandbox, read_cpu_quota).stdout.split()[0] == "50000"


@in_plain
def test_resource_limit_that_podman_ignores_is_an_error(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "git_speculate.sandboxes.podman.container_spec.build_cgroup_limits", lambda *_: {}
    )
    with (
        pytest.raises(SpeculateError, match="the limit on memory is not enforced"),
        open_sandbox(mode, tmp_path, memory=64 << 20),
    ):
        pass
