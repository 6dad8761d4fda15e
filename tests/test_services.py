"""Services persist across commands, restart after they exit, and stop with their sandbox."""

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from git_speculate import SpeculateError
from git_speculate.sandboxes import services
from standalone_sandbox import ENV, in_both_providers, open_sandbox, run_shell
from support import RIGHT, ROOT, VALIDATE, find_processes, in_plain, wait_until

SERVER_PROGRAM = """
import os, socket, sys
if os.path.exists("socket"):
    os.unlink("socket")
server = socket.socket(socket.AF_UNIX)
server.bind("socket")
server.listen()
print("listening", flush=True)
while True:
    server.accept()[0].sendall(b"%d" % os.getpid())
"""
QUERY_SERVER_PID = (
    "python3 -c 'import socket; s = socket.socket(1); s.connect(\"socket\"); print(int(s.recv(9)))'"
)


@pytest.fixture
def marker():
    return uuid.uuid4().hex


@pytest.fixture
def server_command(marker):
    """The command of a server that sends its pid to each client."""
    return f"/usr/bin/python3 -c {shlex.quote(SERVER_PROGRAM)} {marker}"


def build_daemon_command(command):
    return f"env -i setsid {command} &"


def start_service(sandbox, command):
    sandbox.start_service(command, env=ENV, stop=lambda: False)


@in_both_providers
@pytest.mark.parametrize("is_daemon", [pytest.param(False, marks=pytest.mark.full), True])
def test_service_starts_persists_restarts_and_stops(
    mode, tmp_path, server_command, marker, is_daemon
):
    command = "sleep 0.3; " + (
        build_daemon_command(server_command) if is_daemon else f"exec {server_command}"
    )
    with open_sandbox(mode, tmp_path) as sandbox:
        start_service(sandbox, command)
        first_pid = run_shell(sandbox, QUERY_SERVER_PID).stdout
        start_service(sandbox, command)
        assert run_shell(sandbox, QUERY_SERVER_PID).stdout == first_pid

        run_shell(sandbox, f"kill -9 {first_pid}")
        start_service(sandbox, command)
        assert run_shell(sandbox, QUERY_SERVER_PID).stdout != first_pid
        assert len(find_processes(marker)) == 1

        assert sandbox.stop_services().count(b"listening\n") == 2
        assert not find_processes(marker)
        start_service(sandbox, command)
        run_shell(sandbox, QUERY_SERVER_PID)
    assert not find_processes(marker)


@in_both_providers
def test_repeatedly_failing_service_raises_an_error_with_its_output(mode, tmp_path):
    with open_sandbox(mode, tmp_path) as sandbox, pytest.raises(SpeculateError, match="not found"):
        start_service(sandbox, "redis-servr")


@in_both_providers
def test_service_without_a_listening_socket_starts(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(services, "_IDLE_TIMEOUT_SECONDS", 0.2)
    with open_sandbox(mode, tmp_path) as sandbox:
        start_service(sandbox, "echo $$ >pid; exec sleep 600")
        run_shell(sandbox, "kill -0 $(cat pid)")


@in_both_providers
def test_services_stop_when_the_coordinator_is_killed(mode, tmp_path, server_command, marker):
    program = (
        "import pathlib, sys\n"
        "from standalone_sandbox import ENV, open_sandbox\n"
        "with open_sandbox(sys.argv[1], pathlib.Path(sys.argv[2])) as sandbox:\n"
        "    sandbox.start_service(sys.argv[3], env=ENV, stop=lambda: False)\n"
        "    sys.stdin.read()\n"
    )
    arguments = [
        sys.executable,
        "-c",
        program,
        mode,
        tmp_path,
        build_daemon_command(server_command),
    ]
    with subprocess.Popen(
        arguments, cwd=Path(__file__).parent, stdin=subprocess.PIPE
    ) as coordinator:
        wait_until(lambda: find_processes(marker))
        coordinator.kill()
    wait_until(lambda: not find_processes(marker), 20)


def read_documented_config(name):
    """Return the TOML example under the heading `name` in docs/services.md."""
    manual = (ROOT / "docs/services.md").read_text()
    return re.search(rf"### {name}\n.*?```toml\n(.*?)```", manual, re.DOTALL)[1]


def require_program(program):
    if not (shutil.which(program) or glob.glob(f"/usr/lib/postgresql/*/bin/{program}")):
        (pytest.fail if os.environ.get("SPECULATE_TEST_ALL") else pytest.skip)(f"no {program}")


@pytest.mark.full
@in_plain
def test_documented_redis_config_gives_each_sandbox_its_own_server(project):
    require_program("redis-server")
    project.commit({"speculate.toml": read_documented_config("Redis")})
    is_first = 'test "$(redis-cli incr $role)" = 1'
    agent = f"role=agent; {is_first} && {RIGHT}"
    validate = f"--validate=role=validation; {is_first} && {VALIDATE}"
    result = project.run_race("--select=best", validate, a=agent, b=agent)
    assert [candidate.accepted for candidate in result.candidates] == [True, True]
    assert result.winner.changes.files == 1
    assert "Ready to accept connections" in project.run_cli("logs", "a").stdout


@in_plain
@pytest.mark.full
def test_documented_postgresql_config_works(project):
    require_program("initdb")
    project.commit({"speculate.toml": read_documented_config("PostgreSQL")})
    psql = "psql -h localhost -U postgres -At"
    validate = f"--validate={psql} -c 'create table checked ()' && {VALIDATE}"
    result = project.run_race(validate, a=f"{psql} -c \"select 'right'\" >answer")
    assert result.status == "winner"
