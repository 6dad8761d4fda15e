"""Images, networks and Podman's service."""

import json
import os
import socket
import sys
import threading
import uuid
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from git_speculate import PodmanProvider
from git_speculate.config.options import SandboxOptions
from git_speculate.sandboxes.podman import installation
from git_speculate.sandboxes.podman.installation import ensure_runtime_directory, find_podman_socket
from standalone_sandbox import open_sandbox, run_shell
from support import (
    COMMIT,
    OUTER_ENVIRONMENT,
    RIGHT,
    find_processes,
    in_plain,
    in_podman,
    run_command,
    run_podman_service,
    wait_until,
)


@in_podman
def test_image_needs_only_sh_and_git(project, image):
    result = project.run_race(
        f"--image={image}", a=f"test $PWD = /workspace && ! command -v perl && {RIGHT} && {COMMIT}"
    )
    assert result.status == "winner"


class RegistryHandler(SimpleHTTPRequestHandler):
    """Serves an OCI layout directory as the image `pulled`, directly or as an HTTP proxy."""

    def do_GET(self):
        directory = Path(self.directory)
        name = self.path.rpartition("/")[2]
        if self.path.endswith("/v2/pulled/manifests/latest"):
            name = json.loads((directory / "index.json").read_text())["manifests"][0]["digest"]
        self.path = f"/blobs/{name.replace(':', '/')}" if name else "/oci-layout"
        super().do_GET()

    def guess_type(self, path):
        return "application/vnd.oci.image.manifest.v1+json"


@contextmanager
def run_http_server(handler, directory):
    """Serve `directory` with `handler`, and yield the server's address as HOST:PORT."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def registry(image, tmp_path):
    run_command(
        "podman", "save", "--format=oci-dir", "-o", tmp_path / "oci", image, env=OUTER_ENVIRONMENT
    )
    with run_http_server(RegistryHandler, tmp_path / "oci") as host:
        yield host


def allow_plain_http(directory, host):
    """Write a registries.conf in `directory` that marks `host` insecure, and return its path."""
    path = directory / "registries.conf"
    path.write_text(f'[[registry]]\nlocation = "{host}"\ninsecure = true\n')
    return path


@in_plain
def test_missing_image_is_pulled_with_progress(project, registry, tmp_path, monkeypatch):
    name = f"{registry}/pulled"
    with (
        run_podman_service(CONTAINERS_REGISTRIES_CONF=allow_plain_http(tmp_path, registry)) as url,
        monkeypatch.context() as patch,
    ):
        patch.setenv("CONTAINER_HOST", url)
        completed = project.run_cli(*project.build_start_arguments(f"--image={name}", a=RIGHT))
        error_output = project.expect_error(
            *project.build_start_arguments(f"--image={registry}/nonesuch", a=RIGHT)
        )
    run_command("podman", "untag", name, name, env=OUTER_ENVIRONMENT)
    assert f"pulling {name}" in completed.stderr
    assert f"cannot pull {registry}/nonesuch" in error_output


@pytest.mark.podman
def test_pull_uses_the_configured_proxy(registry, tmp_path, monkeypatch, podman_storage):
    name = "registry.invalid/pulled"
    config_path = allow_plain_http(tmp_path, "registry.invalid")
    monkeypatch.delenv("CONTAINER_HOST")
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(config_path))
    socket_without_proxy = find_podman_socket()
    for variable in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(variable, f"http://{registry}")
    assert find_podman_socket() != socket_without_proxy
    PodmanProvider(SandboxOptions(image=name)).prepare(tmp_path, print)
    run_command("podman", "untag", name, name, env=OUTER_ENVIRONMENT)


class EchoProxyHandler(SimpleHTTPRequestHandler):
    """An HTTP proxy that responds to every request with the requested URL."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.path.encode())


@pytest.mark.full
@in_plain
def test_build_uses_the_proxy_and_ca_without_storing_them_in_the_image(
    mode, image, tmp_path, monkeypatch
):
    pem_template = "-----BEGIN {0}-----\n{1}\n-----END {0}-----\n"
    ca_path = tmp_path / "corporate-ca.pem"
    ca_path.write_text(
        pem_template.format("CERTIFICATE", "Corporate")
        + pem_template.format("PRIVATE KEY", "Secret")
    )
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(ca_path))
    monkeypatch.setenv("NO_PROXY", "inside.invalid")
    (tmp_path / "Containerfile").write_text(
        f"FROM {image} AS first\nLABEL test={uuid.uuid4()}\n"
        "RUN wget -qO /page http://outside.invalid/page && echo $no_proxy >/exempt\n"
        "FROM first\nRUN cat $SSL_CERT_FILE >/authorities\n"
    )
    with run_http_server(EchoProxyHandler, tmp_path) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://user:hunter2@{proxy}")
        provider = PodmanProvider(SandboxOptions(containerfile="Containerfile"))
        image_id = provider.prepare(tmp_path, print).identity()
    with open_sandbox(mode, tmp_path, image=image_id) as sandbox:
        assert run_shell(sandbox, "cat /page").stdout == "http://outside.invalid/page"
        assert run_shell(sandbox, "cat /exempt").stdout == "inside.invalid\n"
        ca_bundle = run_shell(sandbox, "cat /authorities").stdout
        environment = run_shell(sandbox, "env").stdout
    description = run_command("podman", "image", "inspect", image_id, env=OUTER_ENVIRONMENT).stdout
    run_command("podman", "rmi", image_id, env=OUTER_ENVIRONMENT)
    assert "Corporate" in ca_bundle
    assert "Secret" not in ca_bundle
    assert "SSL_CERT_FILE" not in environment
    assert "hunter2" not in environment + description


def test_any_running_podman_machine_is_found(programs, tmp_path, monkeypatch):
    machines = [
        {"Name": "podman-machine-default", "Running": False},
        {"Name": "work", "Running": True},
    ]
    (programs / "podman").write_text(
        f"#!/bin/sh\ntest $2 = list && echo '{json.dumps(machines)}' || echo $5.sock\n"
    )
    (programs / "podman").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CONTAINER_HOST")
    monkeypatch.setattr(installation, "_get_default_socket_path", lambda: tmp_path / "absent")
    monkeypatch.setattr(sys, "platform", "darwin")
    with socket.create_server("work.sock", family=socket.AF_UNIX):
        assert find_podman_socket() == Path("work.sock")


@in_plain
@pytest.mark.full
def test_race_works_when_sh_is_bash(project, image, gate):
    project.write({"speculate.toml": '[sandbox]\ncontainerfile = "Containerfile"\n'})
    project.write({"Containerfile": f"FROM {image}\nRUN ln -sf /usr/bin/bash /bin/sh\n"})
    result = project.run_race(
        "it's\n!x",
        slow=f"{gate.emit_signal('slow')}; sleep 600",
        fast=f"{gate.await_signal('slow')}; test $BASH_VERSION && cat && {RIGHT}; sleep 600 &",
    )
    assert result.statuses == {"slow": "cancelled", "fast": "winner"}
    assert result.winner.result.text == "it's\n!x"
    assert result["slow"].reason == "fast won"


@pytest.mark.full
@in_plain
def test_containerfile_is_rebuilt_only_when_changed(project, image):
    project.write({"speculate.toml": '[sandbox]\ncontainerfile = "Containerfile"\n'})
    for word, is_built in (("wrong", True), ("right", True), ("right", False)):
        project.write(
            {"Containerfile": f"FROM {image}\nLABEL test={project.path}\nRUN echo {word} >/word\n"}
        )
        completed = project.run_cli(
            *project.build_start_arguments(a="cat /word >answer"), status=int(word == "wrong")
        )
        assert ("building Containerfile" in completed.stderr) == is_built


@pytest.mark.full
@in_plain
@pytest.mark.rootful
def test_open_and_none_networks_use_a_separate_namespace(project):
    has_own_namespace = (
        f"test $(readlink /proc/self/ns/net) != '{os.readlink('/proc/self/ns/net')}'"
    )
    has_route = "test $(wc -l </proc/net/route) -gt 1"
    assert (
        project.run_race(
            "--network=open", a=f"{has_own_namespace} && {has_route} && {RIGHT}"
        ).status
        == "winner"
    )
    assert (
        project.run_race(
            "--network=none", a=f"{has_own_namespace} && ! {has_route} && {RIGHT}"
        ).status
        == "winner"
    )


@in_plain
@pytest.mark.full
def test_spawned_podman_service_exits_when_idle(project, home, podman_storage):
    def list_service_pids():
        pids = set(find_processes("podman")) & set(find_processes("service"))
        return [
            pid
            for pid in pids
            if f"HOME={home}" in run_command("cat", f"/proc/{pid}/environ", status=None).stdout
        ]

    env = {name: value for name, value in os.environ.items() if name != "CONTAINER_HOST"}
    project.run_cli(*project.build_start_arguments(a=RIGHT), env=env)
    # conmon writes a file in the working directory when a container runs out of memory.
    assert os.readlink(f"/proc/{list_service_pids()[0]}/cwd") == str(ensure_runtime_directory())
    wait_until(lambda: not list_service_pids(), 30)


@pytest.mark.parametrize("mode", ["auto"])
@pytest.mark.rootless
def test_race_works_in_a_directory_owned_by_another_group(project, tmp_path):
    other_groups = set(os.getgroups() if os.getuid() else [100]) - {os.getgid()}
    if not other_groups:
        pytest.skip("this user has only one group")
    os.chown(tmp_path, -1, other_groups.pop())
    tmp_path.chmod(0o750)
    assert project.run_race("--setup=true", a=RIGHT).status == "winner"


@pytest.mark.full
@in_plain
def test_nonblocking_output_does_not_affect_the_next_command(project):
    set_nonblocking = "python3 -c 'import os; os.set_blocking(1, False); os.set_blocking(2, False)'"
    check_blocking = "python3 -c 'import os; exit(not (os.get_blocking(1) and os.get_blocking(2)))'"
    result = project.run_race(
        "--no-fresh", f"--validate={check_blocking}", a=f"{set_nonblocking} && {RIGHT}"
    )
    assert result.status == "winner"


@in_plain
def test_kernel_before_5_11_gets_no_overlays(tmp_path, mode, monkeypatch):
    uname = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result([*uname[:2], "5.10.0-28", *uname[3:]]))
    assert not PodmanProvider().prepare(tmp_path, print).layers
