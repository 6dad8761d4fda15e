"""Failures in the cluster, and in the network between it and the coordinator."""

import json
import signal
import time
from pathlib import Path

import pytest
from namespaces import ROLE, run_cluster_script

from support import COMMIT, RIGHT, SLEEP, run_on_first_attempt, wait_for_result, wait_until

WAIT_FOR_GO_FILE = "echo waiting; until test -e /tmp/go; do sleep 0.2; done"
WRITE_CHANGES = f"echo 1 >committed; {COMMIT}; echo 2 >uncommitted"
BLOCK_FIRST_ATTEMPT = f"{run_on_first_attempt(f'{WRITE_CHANGES}; {WAIT_FOR_GO_FILE}')}; {RIGHT}"


def start_waiting_race(project, command, *options):
    race = project.spawn_race("--id=r", *options, a=command)
    project.wait_for_log_line("a.1", "waiting")
    return race


def assert_first_attempt_is_saved(project):
    assert project.git("show", "outpost/speculation/r/a/1:committed") == "1"
    (worktree,) = Path.home().glob(".local/share/git-speculate/**/uncommitted")
    assert worktree.read_text() == "2\n"


def get_sandbox_state(namespace, key):
    statuses = namespace.get_candidate_pod(key)["status"]["containerStatuses"]
    return next(status["state"] for status in statuses if status["name"] == "sandbox")


def test_reconnection_preserves_the_agent_and_its_output(project, namespace):
    print_lines = "n=0; until test -e /tmp/go; do n=$((n + 1)); echo line $n; sleep 0.05; done"
    race = start_waiting_race(project, f"echo waiting; {print_lines}; echo $n >count; {RIGHT}")
    for _ in range(3):
        namespace.proxy.close_connections()
        time.sleep(1)
    namespace.proxy.drop_packets()
    namespace.run_in_sandbox("a", "sleep 1; touch /tmp/go")
    winner = wait_for_result(race).winner
    line_count = int(project.git("show", f"{winner.commit}:count"))
    log = project.run_cli("logs", "a").stdout.splitlines()
    lines = [line for line in log if line.startswith("line ")]
    assert lines == [f"line {number}" for number in range(1, line_count + 1)]


def test_changes_survive_a_network_outage_longer_than_the_lease(project, namespace):
    project.configure(lease="10s")
    race = start_waiting_race(project, BLOCK_FIRST_ATTEMPT)
    namespace.proxy.is_accepting = False
    namespace.proxy.close_connections()
    race.communicate(timeout=120)
    namespace.proxy.is_accepting = True
    assert project.run_json("recover", "--resume", "r").winner.key == "a"
    assert_first_attempt_is_saved(project)
    namespace.wait_until_empty()


def test_recover_downloads_changes_after_the_lease_expires(project, namespace):
    project.configure(lease="10s")
    race = start_waiting_race(project, BLOCK_FIRST_ATTEMPT)
    race.kill()
    race.wait()
    wait_until(lambda: time.sleep(1) or "terminated" in get_sandbox_state(namespace, "a"))
    project.run_cli("recover", "r")
    namespace.wait_until_empty()
    assert project.run_json("resume", "r").winner.key == "a"
    assert_first_attempt_is_saved(project)


def test_pods_are_deleted_without_recovery(project, namespace):
    project.configure(lease="10s", keep="5s")
    start_waiting_race(project, BLOCK_FIRST_ATTEMPT).kill()
    namespace.wait_until_empty()
    assert project.run_json("recover", "--resume", "r").winner.key == "a"


def test_abort_saves_committed_and_uncommitted_changes(project, namespace):
    race = start_waiting_race(project, BLOCK_FIRST_ATTEMPT)
    race.send_signal(signal.SIGINT)
    race.communicate(timeout=120)
    attempt = project.run_json("show", "r")["a"]
    assert "committed" in project.list_files(attempt.commit)
    assert Path(attempt.retainedDirectory, "uncommitted").read_text() == "2\n"
    namespace.wait_until_empty()


def test_evicted_attempt_is_saved_and_replayed(project, namespace):
    race = start_waiting_race(project, BLOCK_FIRST_ATTEMPT)
    name = namespace.get_candidate_pod("a")["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
    namespace.run_kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))
    assert "evicted" in wait_for_result(race, status=1)["a"].reason
    assert project.run_json("resume", "r").winner.key == "a"
    assert_first_attempt_is_saved(project)


def test_node_loss_keeps_downloaded_changes_and_allows_a_replay(project, namespace):
    project.configure(lease="10s")
    race = start_waiting_race(project, BLOCK_FIRST_ATTEMPT)
    wait_until(lambda: time.sleep(1) or list(Path.home().glob(".local/share/**/uncommitted")))
    time.sleep(2)  # for the git directory, which is downloaded next
    node = namespace.get_candidate_pod("a")["spec"]["nodeName"]
    run_cluster_script("run", "ip", "link", "set", node, "down")
    try:
        result = wait_for_result(race, status=1)
    finally:
        run_cluster_script("run", "ip", "link", "set", node, "up")
    assert "its node may be lost" in result["a"].reason
    assert project.run_json("resume", "r").winner.key == "a"
    assert_first_attempt_is_saved(project)


def test_deleted_hub_is_replaced_without_stopping_the_agent(project, namespace):
    race = start_waiting_race(project, f"{WAIT_FOR_GO_FILE}; {RIGHT}")
    namespace.run_kubectl("delete", "pod", namespace.find_pod("-hub-")["metadata"]["name"])
    namespace.run_in_sandbox("a", "touch /tmp/go")
    assert wait_for_result(race).winner.key == "a"


def test_race_completes_with_quota_for_one_sandbox(project, namespace):
    namespace.set_quota("pods=2")
    agent = f"if test -e $HOME/memory; then {RIGHT}; else touch uncommitted $HOME/memory; fi"
    result = project.run_race("--repairs=1", "--select=best", "--score=echo 1", a=agent, b=RIGHT)
    assert result["a"].accepted
    assert result["b"].accepted
    assert result["a"].repairs == 1


def test_waiting_for_quota_can_be_aborted(project, namespace):
    race = start_waiting_race(project, f"{WAIT_FOR_GO_FILE}; {RIGHT}")
    namespace.set_quota("pods=0")
    namespace.run_in_sandbox("a", "touch /tmp/go")
    wait_until(lambda: time.sleep(1) or len(namespace.list_resources("pods")) == 1)  # the hub
    race.send_signal(signal.SIGINT)
    race.communicate(timeout=60)
    assert project.run_json("show", "r")["a"].status == "cancelled"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"cpus": 1000}, "Insufficient cpu"),
        ({"image": "localhost/absent:1"}, "cannot pull the image localhost/absent:1"),
        ({"mounts": ["/tmp:/mnt:rw"]}, "drop :rw"),
    ],
)
def test_pod_start_error_names_the_cause(project, namespace, setting, cause):
    project.configure(setting, start_timeout="20s")
    assert cause in project.expect_error(*project.build_start_arguments(a=SLEEP))
    namespace.wait_until_empty()


@pytest.mark.parametrize("resource", ["jobs", "pods/exec", "networkpolicies"])
def test_missing_rbac_permission_error_names_the_resource(project, namespace, resource):
    namespace.apply_manifest(ROLE.replace(f"[{resource}]", "[nothing]"))
    error_message = project.expect_error(*project.build_start_arguments(a=RIGHT))
    assert "missing RBAC permission" in error_message
    assert resource in error_message


def test_quota_that_requires_limits_reports_the_options(project, namespace):
    namespace.set_quota("limits.cpu=10,limits.memory=10Gi")
    assert "sandbox.cpus" in project.expect_error(*project.build_start_arguments(a=RIGHT))
    project.configure({"cpus": 0.5, "memory": "200m"})
    assert project.run_race(a=RIGHT).winner
