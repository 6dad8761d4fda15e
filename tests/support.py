"""Test utilities: a temporary repository driven through the CLI, and shell command builders."""

import importlib
import json
import os
import pkgutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest
from podman import PodmanClient

import git_speculate

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools"
OUTER_ENVIRONMENT = dict(os.environ)

RIGHT = "echo right >answer"
WRONG = "echo wrong >answer"
COMMIT = "git add -A && git commit -qm work"
VALIDATE = "grep -qx right answer"
SLEEP = "sleep 600"


def print_usage(**tokens):
    return f"echo '{json.dumps({'type': 'usage', **tokens})}'"


def print_quota(reset_at=None):
    line = json.dumps({"type": "quota", "message": "limit reached", "resetAt": reset_at})
    return f"echo '{line}'; exit 1"


def run_on_first_attempt(command):
    return f'if test "$SPECULATE_ATTEMPT" = 1; then {command}; fi'


def require_tool(path):
    """Return `.tools/<path>`. If it is missing, skip the test, or fail under SPECULATE_TEST_ALL."""
    if not (TOOLS / path).exists():
        (pytest.fail if os.environ.get("SPECULATE_TEST_ALL") else pytest.skip)(
            f".tools/{path} is missing"
        )
    return TOOLS / path


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {seconds} seconds"
        time.sleep(0.02)
    return value


def run_command(*command, cwd=None, status=0, **options):
    process = subprocess.run(
        command, cwd=cwd, capture_output=True, errors="surrogateescape", **options
    )
    assert status is None or process.returncode == status, (
        f"exit {process.returncode}\n{process.stdout}\n{process.stderr}"
    )
    return process


@contextmanager
def run_podman_service(**env):
    """Start a Podman service with the extra variables `env`, yield its URL, then kill it."""
    with tempfile.TemporaryDirectory() as directory:  # a socket path has at most 108 bytes
        url = f"unix://{directory}/podman.sock"
        command = ["podman", "system", "service", "--time=0", url]
        # conmon writes a file named `oom` into the service's working directory.
        with subprocess.Popen(
            command,
            cwd=directory,
            env=OUTER_ENVIRONMENT | env,
            stderr=subprocess.DEVNULL,
            process_group=0,
        ) as service:
            try:
                wait_until(Path(directory, "podman.sock").exists)
                yield url
            finally:
                # Rootless Podman may re-execute itself as a child process.
                os.killpg(service.pid, signal.SIGKILL)


def find_processes(argument):
    """Return the PIDs of the host and container processes that have `argument` in their argv."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            arguments = path.read_bytes().split(b"\0")
        except OSError:
            continue
        if argument.encode() in arguments:
            pids.append(int(path.parent.name))
    return pids


@cache
def list_document_types():
    """Return (all field names, required field names) for each struct that is output as JSON."""
    types = []
    for module in pkgutil.walk_packages(git_speculate.__path__, "git_speculate."):
        if module.name.split(".")[1] not in ("race", "operations", "repo"):
            continue
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, msgspec.Struct):
                names = value.__struct_encode_fields__
                required = names[: len(names) - len(value.__struct_defaults__)]
                types.append(({*names, value.__struct_config__.tag_field}, set(required)))
    return types


class Document(dict):
    """A JSON object whose fields are attributes. `result[key]` returns that candidate.

    An omitted field is None if a struct that matches this object declares it. Any other name
    raises AttributeError, so that a typo fails the test.
    """

    def __getattr__(self, name):
        if name in self:
            return self[name]
        for names, required in list_document_types():
            if name in names and required <= self.keys() <= names:
                return None
        raise AttributeError(f"a document with {list(self)} has no field {name!r}")

    def __missing__(self, key):
        return {candidate.key: candidate for candidate in self.get("candidates", [])}[key]

    @property
    def statuses(self):
        return {candidate.key: candidate.status for candidate in self.candidates}


def parse_document(text):
    return json.loads(text, object_hook=Document)


class Gate(NamedTuple):
    """Synchronizes a test and its candidates through signal files in the directory `path`.

    `emit_signal` and `await_signal` return shell commands. The other methods run in the test.
    """

    path: Path

    def emit_signal(self, name):
        return f"echo >>{self.path}/{name}"

    def await_signal(self, name):
        return f"until test -e {self.path}/{name}; do sleep 0.05; done"

    def open(self, name):
        (self.path / name).touch()

    def wait(self, *names):
        wait_until(lambda: all((self.path / name).exists() for name in names))

    def count(self, name):
        return len((self.path / name).read_text()) if (self.path / name).exists() else 0


class Project:
    """A git repository at `path`. `mode` is "plain" or "layered" (Podman), or "none" (host)."""

    def __init__(self, path, mode, gate):
        self.path = path
        self.mode = mode
        self.gate = gate
        self.children = []

    def at(self, path):
        other = Project(path, self.mode, self.gate)
        other.children = self.children
        return other

    def init(self, *options):
        self.path.mkdir(parents=True)
        self.git("init", "-b", "main", *options)
        self.commit(
            {
                "answer": "none\n",
                "docs/guide": "guide\n",
                "tests/test_a": "a\n",
                ".gitignore": "build/\n",
            }
        )
        return self

    def git(self, *arguments, **options):
        return run_command("git", *arguments, cwd=self.path, **options).stdout.rstrip("\n")

    def write(self, files):
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )

    def read(self, name):
        return (self.path / name).read_text()

    def commit(self, files):
        self.write(files)
        self.git("add", "-A")
        self.git("commit", "-m", "Change " + ", ".join(list(files)[:3]))
        return self.git("rev-parse", "HEAD")

    def list_files(self, revision):
        return self.git("ls-tree", "-r", "-z", "--name-only", revision).split("\0")[:-1]

    def run_cli(self, *arguments, **options):
        return run_command("git", "speculate", *arguments, cwd=self.path, **options)

    def run_json(self, *arguments, **options):
        return parse_document(self.run_cli(*arguments, "--json", **options).stdout)

    def expect_error(self, *arguments, **options):
        process = self.run_cli(*arguments, status=2, **options)
        assert "Traceback" not in process.stderr
        return process.stderr

    @property
    def sandbox(self):
        """The sandbox settings for `mode`, in the format of the API and the config file."""
        if self.mode == "none":
            return {"provider": "none"}
        return {
            "workspace": self.mode,
            "network": "none",
            "mounts": [f"{self.gate.path}:{self.gate.path}:rw"],
        }

    def build_start_arguments(self, *options, **candidates):
        flags = {
            "provider": "--sandbox",
            "workspace": "--workspace",
            "network": "--network",
            "mounts": "--mount",
        }
        sandbox = [
            f"{flags[key]}={value[0] if key == 'mounts' else value}"
            for key, value in self.sandbox.items()
        ]
        candidate_options = [f"--candidate={key}={command}" for key, command in candidates.items()]
        return ["start", f"--validate={VALIDATE}", *sandbox, *candidate_options, *options]

    def run_race(self, *options, status=0, **candidates):
        return self.run_json(*self.build_start_arguments(*options, **candidates), status=status)

    def spawn(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.children.append(
            subprocess.Popen(["git-speculate", *arguments], cwd=self.path, text=True, **pipes)
        )
        return self.children[-1]

    def spawn_race(self, *options, **candidates):
        return self.spawn(*self.build_start_arguments(*options, **candidates), "--json")

    def crash_race(self, *options, **candidates):
        """Start a race, and kill its coordinator once a candidate has opened the gate `ready`."""
        coordinator = self.spawn_race(*options, **candidates)
        self.gate.wait("ready")
        coordinator.kill()
        coordinator.communicate()

    def list_containers(self):
        """Return the names of the containers of this repository's races."""
        if self.mode == "none":  # CONTAINER_HOST names no service
            return []
        records = Path(self.git("rev-parse", "--path-format=absolute", "--git-common-dir")).glob(
            "outpost/races/*/*.json"
        )
        tokens = [
            owner.token for record in records for owner in parse_document(record.read_text()).owners
        ]
        with PodmanClient(base_url=os.environ["CONTAINER_HOST"]) as client:
            containers = (
                client.api.get("/containers/json", params={"all": True, "sync": False}).json()
                if tokens
                else []
            )
        return [
            container["Names"][0]
            for container in containers
            if any(token in container["Names"][0] for token in tokens)
        ]


def wait_for_result(process, status=0):
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == status, f"exit {process.returncode}\n{stdout}\n{stderr}"
    return parse_document(stdout)


def mark_full(*cases):
    """Return `cases` as parameters that run only with --full. A tuple is a list of arguments."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.full)
        for case in cases
    ]


def in_modes(*fast_modes, full=()):
    """Parametrize a test over sandbox modes. Those in `full` run only with --full."""
    return pytest.mark.parametrize("mode", [*fast_modes, *mark_full(*full)])


in_podman = in_modes("layered", full=["plain"])
in_every_mode = in_modes("layered", full=["plain", "none"])
# For a test whose subject is not the sandbox.
in_every_mode_host_first = in_modes("none", full=["plain", "layered"])
in_plain = in_modes("plain")
in_layered = in_modes("layered")
