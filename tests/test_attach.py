"""`Sandbox.attach` runs a command on the caller's standard streams or terminal."""

import os
import pty
import select
import subprocess
import sys
import termios
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from standalone_sandbox import in_both_providers
from support import find_processes, wait_until

ATTACH_PROGRAM = """
import pathlib, sys
from standalone_sandbox import ENV, open_sandbox
directory = pathlib.Path(sys.argv[2])
lower = directory / "lower"
with open_sandbox(sys.argv[1], directory, lower=lower if lower.exists() else None) as sandbox:
    status = sandbox.attach(sys.argv[3], env=ENV)
sys.exit(status)
"""


@contextmanager
def spawn_attached_command(mode, directory, command, prefix=(), **streams):
    arguments = [*prefix, sys.executable, "-c", ATTACH_PROGRAM, mode, directory, command]
    with subprocess.Popen(arguments, cwd=Path(__file__).parent, **streams) as caller:
        try:
            yield caller
        finally:
            caller.kill()


PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@in_both_providers
def test_streams_and_exit_status_are_forwarded(mode, tmp_path):
    (tmp_path / "lower/source").mkdir(parents=True)
    data = os.urandom(3 << 20)
    marker = uuid.uuid4().hex
    rename_command = 'mkdir -p source; python3 -c \'import os; os.rename("source", "moved")\''
    command = f"{rename_command}; cat; echo oops >&2; sh -c 'sleep 600; :' {marker} & exit 7"
    with spawn_attached_command(mode, tmp_path, command, **PIPES) as caller:
        stdout, stderr = caller.communicate(data)
    assert stderr == b"oops\n"
    assert stdout == data
    assert caller.returncode == 7
    assert not find_processes(marker)


@in_both_providers
def test_closed_stdout_ends_the_command_with_sigpipe(mode, tmp_path):
    with spawn_attached_command(mode, tmp_path, "yes", **PIPES) as caller:
        caller.stdout.readline()
        caller.stdout.close()
        assert caller.wait() == 141


@pytest.mark.full
@in_both_providers
def test_command_ends_when_its_caller_is_killed(mode, tmp_path):
    marker = uuid.uuid4().hex
    with spawn_attached_command(
        mode, tmp_path, f"sh -c 'echo up; sleep 600; :' {marker}", **PIPES
    ) as caller:
        caller.stdout.readline()
        assert find_processes(marker)
    wait_until(lambda: not find_processes(marker), 20)


@in_both_providers
def test_terminal_size_and_control_keys_are_forwarded(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "vt220")
    pty_master, pty_slave = pty.openpty()
    termios.tcsetwinsize(pty_master, (31, 97))
    original_attributes = termios.tcgetattr(pty_slave)
    output = bytearray()

    def expect_output(text):
        while text not in output:
            assert select.select([pty_master], [], [], 60)[0], output
            output.extend(os.read(pty_master, 1000))

    command = (
        "echo $TERM $(stty size); until test \"$(stty size)\" = '40 120'; do sleep 0.05; done; "
        "trap 'interrupted=yes' INT; echo resized; until test $interrupted; do sleep 0.05; done; "
        "stty raw; echo one key; head -c1 | od -An -tx1; stty -raw; exit 5"
    )
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], pty_slave)
    with spawn_attached_command(mode, tmp_path, command, ["setsid", "--ctty"], **streams) as caller:
        expect_output(b"vt220 31 97")
        termios.tcsetwinsize(pty_master, (40, 120))
        expect_output(b"resized")
        os.write(pty_master, b"\x03")
        expect_output(b"one key")
        os.write(pty_master, b"\x10")  # Ctrl-P, the first key of Podman's detach sequence
        expect_output(b" 10")
        assert caller.wait() == 5
    lflag_index = 3
    assert termios.tcgetattr(pty_slave)[lflag_index] == original_attributes[lflag_index]
    os.close(pty_master)
    os.close(pty_slave)
