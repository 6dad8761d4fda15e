"""The network isolation of pods."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from namespaces import API_HOST, PYTHON_IMAGE, enforce_policies, run_cluster_script

from support import RIGHT, wait_for_result, wait_until

CREDENTIAL = "sk-the-real-credential-0123456789"
REQUEST_TEMPLATE = """python3 -c '
import os
from urllib.request import Request, urlopen
headers = {"Authorization": "Bearer " + os.environ["MODEL_KEY"]}
print(urlopen(Request("%s", headers=headers)).read().decode())'"""


@pytest.fixture
def model_server(project, home, monkeypatch):
    """A mock model server, which records the Authorization header of each request."""
    authorizations = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            authorizations.append(self.headers["Authorization"])
            self.send_response(200)
            self.send_header("Content-Length", "5")
            self.end_headers()
            self.wfile.write(b"right")

    with ThreadingHTTPServer((API_HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MODEL_KEY", CREDENTIAL)
        server.url = f"http://{API_HOST}:{server.server_port}/"
        server.authorizations = authorizations
        yield server
        server.shutdown()


def define_client_agent(home, model_server, command):
    with (home / ".config/git-speculate/speculate.toml").open("a") as config:
        config.write(f"[agents.client]\ncommand = '''{command}\n'''\n")
        config.write(f'credentials = {{MODEL_KEY = "{model_server.url}"}}\n')


def test_model_is_reachable_only_through_the_gateway_which_adds_the_credential(
    project, model_server, home
):
    direct_request = f"timeout 2 wget -Y off -qO- {model_server.url}"
    request = REQUEST_TEMPLATE % model_server.url
    define_client_agent(
        home,
        model_server,
        f"! {direct_request} && echo $MODEL_KEY | rev >placeholder && {request} >answer",
    )
    result = project.run_race(f"--image={PYTHON_IMAGE}", "--agent=client", "Send a request")
    assert model_server.authorizations == [f"Bearer {CREDENTIAL}"]
    assert project.git("show", f"{result.winner.commit}:placeholder")[::-1] not in (CREDENTIAL, "")


def test_model_requests_stop_when_the_coordinator_dies(project, namespace, model_server, home):
    request = REQUEST_TEMPLATE % model_server.url
    define_client_agent(
        home, model_server, f"while :; do {request} || echo refused >>/tmp/log; sleep 0.2; done"
    )
    race = project.spawn_race(f"--image={PYTHON_IMAGE}", "--agent=client", "Send a request")
    wait_until(lambda: model_server.authorizations, 120)
    race.kill()
    race.wait()
    namespace.run_in_sandbox("client", "sleep 1")
    request_count = len(model_server.authorizations)
    namespace.run_in_sandbox("client", "sleep 3")
    assert len(model_server.authorizations) == request_count


@pytest.fixture
def unenforced_policies():
    run_cluster_script("confine")
    yield
    enforce_policies()


@pytest.mark.usefixtures("unenforced_policies")
def test_cluster_without_policy_enforcement_requires_an_open_network(project, namespace):
    for network in ("filtered", "none"):
        error_message = project.expect_error(
            *project.build_start_arguments(f"--network={network}", a=RIGHT)
        )
        assert "does not enforce network policies" in error_message
        assert "--network open" in error_message
    namespace.wait_until_empty()
    assert project.run_race("--network=open", a=RIGHT).winner


def test_policy_enforcement_is_verified_in_each_pod(project, namespace):
    agent = f"echo waiting; until test -e /tmp/go; do sleep 0.2; done; {RIGHT}"
    race = project.spawn_race(a=agent)
    project.wait_for_log_line("a.1", "waiting")
    run_cluster_script("confine")
    try:
        namespace.run_in_sandbox("a", "touch /tmp/go")
        result = wait_for_result(race, status=1)
    finally:
        enforce_policies()
    assert "does not enforce network policies" in result["a"].reason


def test_other_policy_that_allows_egress_is_rejected(project, namespace):
    namespace.apply_manifest(
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: allow-dns},"
        " spec: {podSelector: {}, policyTypes: [Egress], egress: [{ports: [{port: 53}]}]}}"
    )
    assert "allow-dns" in project.expect_error(*project.build_start_arguments(a=RIGHT))
