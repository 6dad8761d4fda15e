"""Network access in a race, with shell commands as agents and only mock servers reachable."""

import json
import os
import signal
import subprocess

import pytest

from mock_network import OfflineRunner
from support import RIGHT, VALIDATE, in_plain, print_usage, run_command, wait_for_result

pytestmark = in_plain

FINAL_STEP = {"text": "Done."}
INTERNET_SCRIPTS = {"internet": [FINAL_STEP]}
AGENT_KEY = "dummy-key-of-my-agent"
REQUEST_BODY = json.dumps({"model": "claude-sonnet-4-5", "tools": [{"name": "Bash"}]})


def write_user_config(project, home, text):
    project.at(home).write({".config/git-speculate/speculate.toml": text})


def build_fetch_command(url):
    return f"curl -fsS -o /dev/null {url if '://' in url else f'https://{url}'}/page"


def build_probe_command(*hosts):
    """Return a command that writes the right answer, and lists reachable `hosts` in `reached`."""
    probes = "; ".join(f"{build_fetch_command(host)} && echo {host}" for host in hosts)
    return f"{{ {probes}; }} >reached; {RIGHT}"


def build_inference_command(url="https://model.test"):
    return f"curl -sS -H \"x-api-key: $MY_KEY\" -d '{REQUEST_BODY}' {url}/v1/messages"


def read_reached_hosts(project, candidate):
    return project.git("show", f"{candidate.commit}:reached").split()


@pytest.fixture
def offline(project, tmp_path, podman_storage):
    return OfflineRunner(project, tmp_path)


@pytest.fixture
def define_agent(project, home, monkeypatch):
    """A function that defines the agent `mine`, which runs `command` with a key for `service`."""

    def define_agent(command, service="model.test", extra_config=""):
        monkeypatch.setenv("MY_KEY", AGENT_KEY)
        agent_config = (
            f"command = {json.dumps(command)}\ncredentials.MY_KEY = {json.dumps(service)}"
        )
        write_user_config(project, home, f"[agents.mine]\n{agent_config}\n{extra_config}")

    return define_agent


def test_candidates_reach_only_learned_and_allowed_hosts(offline, project):
    hosts = ("registry.test", "fixtures.test", "a.allowed.test", "other.test")
    options = (
        f"--setup={build_fetch_command('registry.test')} && echo ran >&2",
        "--setup-input=.gitignore",
        f"--validate={build_fetch_command('fixtures.test')} && {VALIDATE}",
        "--allow=*.allowed.test",
        f"--candidate=a={build_probe_command(*hosts)}",
    )
    for has_cached_base in (False, True):
        result = offline.run_race(INTERNET_SCRIPTS, *options)
        assert ("setup took" not in offline.stderr) == has_cached_base
        assert read_reached_hosts(project, result.winner) == list(hosts[:3])
        assert result.winner.blockedHosts == ["other.test"]
    assert "--allow other.test" in project.run_cli("show").stdout
    assert "--allow other.test" in project.run_cli("logs", "a").stdout


@pytest.mark.full
def test_hosts_are_not_learned_from_candidate_setup_or_validation(offline, project):
    project.commit({"install": "true\n", "check": "true\n"})
    edit_command = (
        f"echo '{build_fetch_command('one.test')}; true' >install; "
        f"echo '{build_fetch_command('two.test')}; true' >check"
    )
    options = ("--setup=sh install", f"--validate=sh check && {VALIDATE}")
    result = offline.run_race(INTERNET_SCRIPTS, *options, f"--candidate=a={edit_command}; {RIGHT}")
    assert result["a"].blockedHosts == ["one.test", "two.test"]
    assert offline.read_requests() == []


def test_sandbox_cannot_bypass_the_gateway(offline, project):
    list_interfaces = "tail -n +3 /proc/net/dev | cut -d: -f1"
    fetch_directly = "curl -s --noproxy '*' http://127.0.0.1:8701/page"
    fetch_through_gateway = "curl -s --noproxy '' http://127.0.0.1:8701/page"
    command = f"{list_interfaces} >reached; {fetch_directly}; {fetch_through_gateway}; {RIGHT}"
    result = offline.run_race({8701: [FINAL_STEP]}, f"--candidate=a={command}")
    assert read_reached_hosts(project, result.winner) == ["lo"]
    assert offline.read_requests(8701) == []


@pytest.mark.full
def test_allowed_localhost_port_is_forwarded_to_the_host(offline, project):
    command = build_probe_command("http://127.0.0.1:8701", "http://127.0.0.1:8702")
    scripts = {8701: [FINAL_STEP], 8702: [FINAL_STEP]}
    result = offline.run_race(scripts, "--allow=127.0.0.1:8701", f"--candidate=a={command}")
    assert read_reached_hosts(project, result.winner) == ["http://127.0.0.1:8701"]


@pytest.mark.full
@pytest.mark.parametrize("index_url", ["https://index.test/simple", "http://127.0.0.1:8701/simple"])
def test_package_index_token_is_added_outside_the_sandbox(offline, project, monkeypatch, index_url):
    monkeypatch.setenv("PIP_INDEX_URL", index_url.replace("://", "://me:dummy-index-token@"))
    command = f"env >seen; curl -d x {index_url}/upload; {build_probe_command(index_url)}"
    result = offline.run_race(INTERNET_SCRIPTS | {8701: [FINAL_STEP]}, f"--candidate=a={command}")
    assert read_reached_hosts(project, result.winner) == [index_url]
    assert "dummy-index" not in project.git("show", f"{result.winner.commit}:seen")
    (request,) = offline.read_requests() + offline.read_requests(8701)
    assert request["headers"]["authorization"] == "Basic bWU6ZHVtbXktaW5kZXgtdG9rZW4="


@pytest.mark.full
def test_image_gets_the_corporate_ca(offline, project, image):
    command = f'cp "$SSL_CERT_FILE" trusted; {RIGHT}'
    result = offline.run_race(INTERNET_SCRIPTS, f"--image={image}", f"--candidate=a={command}")
    ca_bundle = project.git("show", f"{result.winner.commit}:trusted")
    assert (offline.directory / "corporate-ca.pem").read_text().strip() in ca_bundle


@pytest.mark.parametrize(
    "service",
    [
        pytest.param("https://model.test", marks=pytest.mark.rootless),
        pytest.param("http://127.0.0.1:8701", marks=pytest.mark.full),
    ],
)
def test_model_is_reachable_only_by_its_agent(offline, project, define_agent, service):
    define_agent(f"echo $MY_KEY >seen; {build_inference_command(service)}; {RIGHT}", service)
    request_with_placeholder = f"MY_KEY=$(cat seen); {build_inference_command(service)}"
    result = offline.run_race(
        INTERNET_SCRIPTS | {8701: [FINAL_STEP]},
        "--agent=mine",
        "--select=best",
        f"--setup={build_inference_command(service)}; true",
        f"--validate={request_with_placeholder}; {VALIDATE}",
        f"--candidate=rival={build_inference_command(service)}",
    )
    assert project.git("show", f"{result['mine'].commit}:seen").startswith("speculate-")
    (request,) = offline.read_requests() + offline.read_requests(8701)
    assert request["headers"]["x-api-key"] == AGENT_KEY
    assert result["mine"].result.usage.input == 1000
    assert result["mine"].cost == pytest.approx(0.0039225)
    assert result["mine"].model == "claude-sonnet-4-5"


@pytest.mark.full
def test_agent_reaches_a_url_from_its_environment(offline, project, home, monkeypatch):
    monkeypatch.setenv("MY_URL", "https://mine.test/v1")
    command = build_probe_command("mine.test")
    agent_config = f"[agents.mine]\ncommand = {json.dumps(command)}\nenv = ['MY_URL']\n"
    write_user_config(project, home, agent_config)
    assert read_reached_hosts(
        project, offline.run_race(INTERNET_SCRIPTS, "--agent=mine").winner
    ) == ["mine.test"]


@pytest.mark.full
@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_localhost_url_is_reachable_only_by_its_agent(offline, project, home, monkeypatch, host):
    url = f"http://{host}:8701"
    monkeypatch.setenv("MY_URL", url)
    agent_config = (
        f"[agents.mine]\ncommand = {json.dumps(build_probe_command(url))}\nenv = ['MY_URL']\n"
    )
    write_user_config(project, home, agent_config)
    options = (
        f"--validate={build_fetch_command(url)}; {VALIDATE}",
        f"--candidate=rival={build_fetch_command(url)}",
    )
    result = offline.run_race({8701: [FINAL_STEP]}, "--agent=mine", "--select=best", *options)
    assert read_reached_hosts(project, result["mine"]) == [url]
    assert len(offline.read_requests(8701)) == 1


@pytest.mark.full
def test_credential_is_added_on_the_original_localhost_port(offline, define_agent):
    define_agent(
        f"port=8701; {build_inference_command('http://127.0.0.1:$port')}; {RIGHT}",
        "http://127.0.0.1:8701",
    )
    offline.run_race({8701: [FINAL_STEP]}, "--agent=mine")
    (request,) = offline.read_requests(8701)
    assert request["headers"]["x-api-key"] == AGENT_KEY


@pytest.mark.full
def test_configured_price_counts_against_the_cost_limit(offline, define_agent):
    prices = '[prices."claude-sonnet-4-5"]\ninput = 1000\noutput = 0\ncached = 0\ncache_created = 0'
    define_agent(f"while :; do {build_inference_command()}; done", extra_config=prices)
    result = offline.run_race(INTERNET_SCRIPTS, "--agent=mine", "--max-cost=2.5", status=3)
    assert result.usage.cost == pytest.approx(3)
    assert len(offline.read_requests()) == 2


@pytest.mark.full
def test_unpriced_model_is_blocked_under_a_cost_limit(offline, define_agent):
    define_agent(build_inference_command().replace("claude-sonnet-4-5", "nonesuch") + " --fail")
    result = offline.run_race(INTERNET_SCRIPTS, "--agent=mine", "--max-cost=1", status=1)
    assert "the price of nonesuch is unknown" in result["mine"].reason
    assert offline.read_requests() == []


def test_command_reports_its_cost(project):
    result = project.run_race(
        a=f"{print_usage(input=5, cost=0.25)}; {print_usage(cost=0.5)}; {RIGHT}"
    )
    assert result.winner.cost == 0.75


@pytest.mark.full
def test_idle_timeout_excludes_model_and_tool_time(offline, define_agent):
    silent_request = f"{build_inference_command()} >/dev/null"
    define_agent(f"{silent_request}; sleep 3; echo >ran-the-tool; {silent_request}; sleep 600")
    steps = [{"shell": "sleep 3", "stall": 3}, FINAL_STEP]
    result = offline.run_race({"internet": steps}, "--agent=mine", "--idle-timeout=2s", status=1)
    assert "was silent for 2s" in result["mine"].reason
    assert len(offline.read_requests()) == 2


@pytest.mark.full
def test_outage_leaves_the_candidate_resumable(offline, project, define_agent):
    define_agent(f"{build_inference_command()} --fail && {RIGHT}")
    result = offline.run_race({"internet": [{"error": "overloaded"}]}, "-amine", "--id=r", status=4)
    assert result["mine"].quota.message == "HTTP 529: Overloaded."
    run_command(
        *offline.build_command(INTERNET_SCRIPTS, "git", "speculate", "resume", "r"),
        cwd=project.path,
    )
    assert project.run_json("show", "r").winner.key == "mine"


@pytest.mark.full
def test_unreachable_endpoint_is_reported_once(offline, project, define_agent):
    closed_url = "http://127.0.0.1:8799"
    request = build_inference_command(closed_url)
    define_agent(f"{request}; {request} >response; {RIGHT}", closed_url)
    result = offline.run_race(INTERNET_SCRIPTS, "--agent=mine")
    assert offline.stderr.count("mine cannot reach 127.0.0.1:8799: Connection refused") == 1
    assert "cannot reach 127.0.0.1:8799" in project.git("show", f"{result.winner.commit}:response")


@pytest.mark.full
def test_suspended_coordinator_forwards_no_requests(offline, project, define_agent, gate):
    define_agent(
        f"{gate.emit_signal('ready')}; {gate.await_signal('go')}; "
        f"{build_inference_command()} -m 1; {gate.emit_signal('requested')}; {RIGHT}"
    )
    start_script = f'echo $$ >{gate.path}/pid; exec git-speculate start Fix --json -a mine "$@"'
    options = (f"--validate={VALIDATE}", f"--mount={gate.path}:{gate.path}:rw")
    command = offline.build_command(INTERNET_SCRIPTS, "sh", "-c", start_script, "-", *options)
    process = subprocess.Popen(command, cwd=project.path, stdout=-1, stderr=-1, text=True)
    project.children.append(process)
    gate.wait("ready")
    coordinator_pid = int((gate.path / "pid").read_text())
    os.kill(coordinator_pid, signal.SIGSTOP)
    try:
        gate.open("go")
        gate.wait("requested")
        assert offline.read_requests() == []
    finally:
        os.kill(coordinator_pid, signal.SIGCONT)
    wait_for_result(process)


@pytest.mark.full
def test_command_race_does_not_import_gateway_dependencies(project, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    completed = project.run_cli("start", f"--validate={VALIDATE}", f"-ca={RIGHT}")
    assert "git_speculate.gateway.proxy" in completed.stderr
    for module in ("h11", "cryptography", "genai_prices"):
        assert f" {module}\n" not in completed.stderr
