"""Timeouts and cancellation when the Podman service is hung."""

import logging
import os
import re
import signal
import socket
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from git_speculate import PodmanProvider, SandboxSpec, SpeculateError
from git_speculate.config.options import SandboxOptions
from git_speculate.sandboxes import supervisor
from git_speculate.sandboxes.podman import client, installation
from git_speculate.sandboxes.protocol import Policy
from standalone_sandbox import run_shell
from support import (
    OUTER_ENVIRONMENT,
    RIGHT,
    SLEEP,
    find_processes,
    in_plain,
    mark_full,
    run_command,
    run_podman_service,
    wait_for_result,
    wait_until,
)


class TaskCancelledError(Exception):
    pass


def raise_cancelled():
    raise TaskCancelledError


@pytest.fixture
def silent_socket(monkeypatch):
    """The path in CONTAINER_HOST, a unix socket that accepts connections and never responds."""
    with tempfile.TemporaryDirectory() as directory:  # a socket path has at most 108 bytes
        path = f"{directory}/podman.sock"
        monkeypatch.setenv("CONTAINER_HOST", f"unix://{path}")
        with socket.create_server(path, family=socket.AF_UNIX, backlog=16):
            yield path


@pytest.fixture
def frequent_pings(monkeypatch):
    monkeypatch.setattr(client, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(client, "_PING_INTERVAL_SECONDS", 0.05)


@pytest.fixture
def silent_stream():
    """A connection whose peer neither reads nor writes."""
    connection, peer = socket.socketpair()
    with connection, peer:
        yield connection


@pytest.fixture
def own_service_url(monkeypatch):
    """The URL in CONTAINER_HOST, a Podman service that only this test uses."""
    with run_podman_service() as url, monkeypatch.context() as patch:
        patch.setenv("CONTAINER_HOST", url)
        yield url


@contextmanager
def suspend_service(url):
    with ExitStack() as stack:
        for pid in find_processes(url):
            os.kill(pid, signal.SIGSTOP)
            stack.callback(os.kill, pid, signal.SIGCONT)
        yield


def run_supervised(shell, stdin="", stop=lambda: False):
    return shell.run(":", stdin=stdin, env={}, on_output=print, stop=stop)


@pytest.mark.parametrize("limit", ["_PING_TIMEOUT_SECONDS", "_REQUEST_TIMEOUT_SECONDS"])
@pytest.mark.parametrize("operation", ["inspect image", "remove container", "container"])
def test_timeout_error_names_the_request_socket_limit_and_fix(
    silent_socket, frequent_pings, tmp_path, monkeypatch, limit, operation
):
    monkeypatch.setattr(client, limit, 0.1)
    provider = PodmanProvider(SandboxOptions(image="x"))
    actions = {
        "inspect image": lambda: provider.prepare(tmp_path, print),
        "remove container": lambda: provider.remove("x"),
        "container": lambda: provider.open(SandboxSpec("x", "/", [])),
    }
    expected = rf"{operation} x` within 0.1s; check `podman --url unix://{silent_socket} info`"
    with pytest.raises(SpeculateError, match=expected):
        actions[operation]()


def test_attach_request_times_out(silent_socket, monkeypatch):
    monkeypatch.setattr(client, "_ATTACH_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(SpeculateError, match=r"POST /exec/x/start` within 0\.1s"):
        client.PodmanService().open_stream("/exec/x/start")


def test_blocked_create_notices_cancellation(silent_socket):
    with pytest.raises(TaskCancelledError):
        PodmanProvider().open(SandboxSpec("x", "/", [], check_cancelled=raise_cancelled))


def test_full_backlog_does_not_block_finding_the_service(silent_socket):
    for _ in range(64):
        assert str(installation.find_podman_socket()) == silent_socket


def test_podman_machine_command_times_out(programs, tmp_path, monkeypatch):
    (programs / "podman").write_text(f"#!/bin/sh\nexec {SLEEP}\n")
    (programs / "podman").chmod(0o755)
    monkeypatch.delenv("CONTAINER_HOST")
    monkeypatch.setattr(installation, "_get_default_socket_path", lambda: tmp_path / "absent")
    monkeypatch.setattr(installation, "_COMMAND_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SpeculateError, match=r"`podman machine list` did not exit within 0\.1s"):
        installation.find_podman_socket()


def test_blocked_input_notices_stop_and_later_calls_fail_at_once(silent_stream, monkeypatch):
    monkeypatch.setattr(supervisor, "_STOP_TIMEOUT_SECONDS", 0.1)
    shell = supervisor.Supervisor(silent_stream, timeout_hint="the fix")
    expected = r"did not stop its command within 0\.1s; the fix"
    with pytest.raises(SpeculateError, match=expected):
        run_supervised(shell, stdin="x" * (1 << 22), stop=lambda: True)
    with pytest.raises(SpeculateError, match=expected):
        shell.kill_services()


def test_blocked_input_times_out(silent_stream, monkeypatch):
    monkeypatch.setattr(supervisor, "_RESPONSE_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(SpeculateError, match=r"did not read its input within 0\.1s"):
        run_supervised(supervisor.Supervisor(silent_stream), stdin="x" * (1 << 22))


def test_cancelled_stream_fails_if_the_service_is_hung(
    silent_socket, silent_stream, frequent_pings, monkeypatch
):
    monkeypatch.setattr(client, "_CANCELLED_PING_TIMEOUT_SECONDS", 0.1)
    spec = SandboxSpec("x", "/", [], check_cancelled=raise_cancelled)
    watchdog = client.PodmanService().create_stream_watchdog(spec)
    with pytest.raises(SpeculateError, match=r"lost the sandbox: .*attach to x` within 0\.1s"):
        run_supervised(supervisor.Supervisor(silent_stream, watchdog))


@pytest.mark.podman
def test_cleanup_command_completes_in_a_cancelled_sandbox(tmp_path, frequent_pings, caplog):
    caplog.set_level(logging.DEBUG, "git_speculate")
    provider = PodmanProvider()
    provider.prepare(tmp_path, print)
    task = SimpleNamespace(check=lambda: None)
    name = f"speculate-test-{uuid.uuid4().hex}"
    spec = SandboxSpec(name, "/", [], Policy("none"), check_cancelled=lambda: task.check())
    with closing(provider.open(spec)) as sandbox:
        task.check = raise_cancelled
        assert run_shell(sandbox, "sleep 0.5; echo saved").stdout == "saved\n"
    assert re.search(rf"DELETE \S+/containers/{name}: 20\d in [\d.]+s", caplog.text)


@pytest.mark.podman
def test_service_that_hangs_after_the_attach_fails_the_start(
    tmp_path, own_service_url, frequent_pings, monkeypatch
):
    provider = PodmanProvider()
    provider.prepare(tmp_path, print)
    name = f"speculate-test-{uuid.uuid4().hex}"
    launch_container = client.PodmanService.launch_container
    with ExitStack() as stack, monkeypatch.context() as patch:

        def launch_and_suspend(*arguments):
            connection = launch_container(*arguments)
            stack.enter_context(suspend_service(own_service_url))
            patch.setattr(client, "_PING_TIMEOUT_SECONDS", 0.1)
            return connection

        patch.setattr(client.PodmanService, "launch_container", launch_and_suspend)
        with pytest.raises(SpeculateError, match=f"ping during start {name}"):
            provider.open(SandboxSpec(name, "/", [], Policy("none")))
    provider.remove(name)


@pytest.mark.podman
def test_removal_waits_for_an_abandoned_create(tmp_path, own_service_url, caplog):
    caplog.set_level(logging.DEBUG, "git_speculate")
    provider = PodmanProvider()
    provider.prepare(tmp_path, print)
    name = f"speculate-test-{uuid.uuid4().hex}"
    with suspend_service(own_service_url), pytest.raises(TaskCancelledError):
        provider.open(SandboxSpec(name, "/", [], Policy("none"), check_cancelled=raise_cancelled))
    provider.remove(name)
    assert caplog.text.index(f"{name}/start") < caplog.text.index("DELETE")
    run_command("podman", "container", "exists", name, env=OUTER_ENVIRONMENT, status=1)


@pytest.mark.podman
@pytest.mark.full
def test_quiet_build_step_outlasts_the_request_timeout(image, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_REQUEST_TIMEOUT_SECONDS", 3)
    (tmp_path / "Containerfile").write_text(f"FROM {image}\nRUN sleep 4 # {uuid.uuid4()}\n")
    step_times = []

    def record_step(line):
        if "RUN sleep" in line:
            step_times.append(time.monotonic())

    provider = PodmanProvider(SandboxOptions(containerfile="Containerfile"))
    image_id = provider.prepare(tmp_path, record_step).identity()
    assert time.monotonic() - step_times[0] > 2, "progress must be reported during the build"
    run_command("podman", "rmi", image_id, env=OUTER_ENVIRONMENT)


@in_plain
@pytest.mark.parametrize(
    ("phase", "trigger"),
    [
        ("before", "SIGINT"),
        *mark_full(
            ("before", "SIGTERM"),
            ("before", "timeout"),
            ("create", "SIGTERM"),
            ("agent", "SIGINT"),
            ("agent", "SIGTERM"),
            ("agent", "timeout"),
        ),
    ],
)
def test_race_on_a_suspended_service_ends_and_can_be_resumed(
    project, own_service_url, gate, phase, trigger
):
    options = ["--id=hung", "--cleanup-timeout=3s"]
    if trigger == "timeout":
        options.append("--timeout=8s")
    agent = f"test -e {gate.path}/resumed || {{ {gate.emit_signal('ready')}; {SLEEP}; }}; {RIGHT}"
    with ExitStack() as stack:
        if phase == "before":
            stack.enter_context(suspend_service(own_service_url))
        coordinator = project.spawn_race(*options, a=agent)
        if phase == "agent":
            gate.wait("ready")
        elif phase == "create":
            wait_until(project.list_containers)
        else:
            wait_until(lambda: "Open " in project.git("log", "--all", "--format=%B"))
        stack.enter_context(suspend_service(own_service_url))
        if trigger != "timeout":
            coordinator.send_signal(signal.Signals[trigger])
        coordinator.wait(timeout=60 if trigger == "timeout" else 20)
    result = wait_for_result(coordinator, 1 if trigger == "timeout" else 130)
    assert result["a"].cleanup == "pending"
    if trigger == "timeout":
        assert own_service_url in result["a"].reason
    if phase == "before":
        wait_until(project.list_containers)  # the service now handles the queued request
    gate.open("resumed")
    assert project.run_json("recover", "--resume", "hung").status == "winner"
    assert not project.list_containers()
