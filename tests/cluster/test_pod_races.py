"""Races in the cluster, without injected failures."""

import json
import os
import pty
import subprocess
from pathlib import Path

from namespaces import PYTHON_IMAGE, run_cluster_script

from git_speculate.sandboxes.podman.sidecar import FALLBACK_PYTHON_IMAGE
from support import COMMIT, OUTER_ENVIRONMENT, RIGHT, VALIDATE, WRONG, run_command, wait_for_result

MIB = 1 << 20
WAIT_FOR_GO_FILE = "echo waiting; until test -e /tmp/go; do sleep 0.2; done"


def test_winner_can_be_merged_and_all_resources_are_deleted(project, namespace):
    result = project.run_race(
        "--select=best", "--score=echo 1", a=f"echo agent-output; {RIGHT}", b=WRONG
    )
    assert result.winner.key == "a"
    assert result["b"].status == "rejected"
    assert "agent-output" in project.run_cli("logs", "a").stdout
    namespace.wait_until_empty()
    project.run_cli("hook", "install")
    merge = run_command(
        "git", "merge", "--ff-only", result["b"].branch, cwd=project.path, status=None
    )
    assert "merge refused" in merge.stderr
    project.git("reset", "--hard")
    project.git("merge", "--no-ff", "--no-edit", result.winner.branch)
    assert project.read("answer") == "right\n"


def test_cross_tests_run_in_pods(project):
    project.commit({"run": "for test in tests/*.sh; do . $test || exit; done\n"})
    project.commit({"tests/old.sh": "true\n"})
    result = project.run_race(
        "--validate=sh run",
        a=f"{RIGHT}; touch both; echo 'test -e both' >tests/a.sh",
        b=f"{RIGHT}; echo 'grep -qx right answer' >tests/b.sh",
    )
    assert result.winner.key == "a"
    assert "the code of b, with the tests of a" in project.run_cli("logs", "cross-tests").stdout


def test_pod_has_no_token_no_secret_in_its_manifest_and_no_output_in_its_log(
    project, namespace, monkeypatch
):
    monkeypatch.setenv("USER_VARIABLE", "user-supplied-value")
    agent = f"test ! -e /var/run/secrets && echo $USER_VARIABLE && {WAIT_FOR_GO_FILE} && {RIGHT}"
    race = project.spawn_race("--env=USER_VARIABLE", a=agent)
    project.wait_for_log_line("a.1", "waiting")
    pod = namespace.get_candidate_pod("a")
    assert pod["spec"]["automountServiceAccountToken"] is False
    assert "user-supplied-value" not in json.dumps(namespace.list_resources())
    assert namespace.run_kubectl("logs", "--all-containers", pod["metadata"]["name"]) == ""
    namespace.run_in_sandbox("a", "touch /tmp/go")
    assert wait_for_result(race).winner.key == "a"


def test_repository_is_uploaded_once_and_build_output_is_not_downloaded(project, namespace):
    project.commit({"data": os.urandom(4 * MIB)})
    build = f"mkdir -p build && head -c {8 * MIB} /dev/urandom >build/out"
    setup = f"echo ran setup; head -c {4 * MIB} /dev/urandom >$HOME/installed"
    result = project.run_race(
        f"--setup={setup}",
        "--setup-input=docs/",
        f"--validate={build} && test -s $HOME/installed && {VALIDATE}",
        "--select=best",
        "--score=echo 1",
        **dict.fromkeys("abc", f"{build}; {RIGHT}"),
    )
    assert result.winner
    byte_counts = namespace.proxy.byte_counts
    assert 8 * MIB < byte_counts["sent"] < 10 * MIB  # as a file, and as a git object
    assert 4 * MIB < byte_counts["received"] < 8 * MIB  # setup's output, for the cache


def test_batch_uploads_once_and_runs_setup_once(project, namespace, tmp_path):
    project.commit({"data": os.urandom(4 * MIB)})
    tasks = "".join(f'[[tasks]]\nid = "t{index}"\nbrief = "Fix it"\n' for index in range(3))
    candidate = f'[[candidates]]\nkey = "a"\ncommand = "cp $HOME/generated generated; {RIGHT}"\n'
    (tmp_path / "tasks.toml").write_text(candidate + tasks)
    setup = "head -c 8 /dev/urandom | od -x >$HOME/generated"
    options = [f"--validate={VALIDATE}", f"--setup={setup}", "--setup-input=docs/"]
    project.run_cli("batch", tmp_path / "tasks.toml", *options)
    winners = [project.run_json("show", f"t{index}").winner for index in range(3)]
    assert len({project.git("show", f"{winner.commit}:generated") for winner in winners}) == 1
    assert namespace.proxy.byte_counts["sent"] < 10 * MIB
    namespace.wait_until_empty()


def test_force_added_file_is_downloaded_from_a_large_ignored_directory(project):
    build = f"mkdir build; head -c {8 * MIB} /dev/zero >build/out; echo 1 >build/forced"
    winner = project.run_race(a=f"{build}; {RIGHT}; git add -f build/forced; {COMMIT}").winner
    assert "build/forced" in project.list_files(winner.commit)
    assert winner.uncommitted is None


def test_large_directory_is_downloaded_once_it_is_not_ignored(project):
    build = f"mkdir build; head -c {8 * MIB} /dev/zero >build/out"
    winner = project.run_race(a=f"{build}; rm .gitignore; {RIGHT}").winner
    assert "build/out" in project.list_files(winner.commit)


def test_service_serves_a_mounted_directory(project, tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/answer").write_text("right\n")
    (tmp_path / "expected").write_text("right\n")
    fetch = "wget -Y off -qO- 127.0.0.1:8000/answer"
    result = project.run_race(
        f"--mount={tmp_path}/served:/srv/$(HOME)",
        f"--mount={tmp_path}/expected:/workspace/docs/expected",
        "--service=httpd -f -p 8000 -h '/srv/$(HOME)'",
        f"--validate={fetch} | cmp - answer && cmp answer docs/expected",
        a=f"{fetch} >answer",
    )
    assert project.git("diff", "--name-only", "HEAD", result.winner.commit) == "answer"


def test_run_attaches_pipes_or_a_terminal_and_continue_adds_a_commit(project):
    project.run_race(a=f"if grep -q right answer; then touch more; else {RIGHT}; fi")
    command = ["run", "a", "--", "sh", "-c", "cat answer -; exit 3"]
    assert project.run_cli(*command, input="typed\n", status=3).stdout == "right\ntyped\n"

    leader, follower = pty.openpty()
    terminal_command = [*command[:-1], "test -t 0 && echo $SPECULATE_KEY on a terminal; exit 4"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], follower)
    process = subprocess.run(["git-speculate", *terminal_command], cwd=project.path, **streams)
    os.close(follower)
    with open(leader, "rb", buffering=0) as terminal:
        assert b"a on a terminal" in terminal.read(1 << 16)
    assert process.returncode == 4

    second_race = project.run_json("continue", "a", "Add more")
    assert "more" in project.list_files(second_race.winner.commit)


def test_doctor_runs_a_command_in_a_pod(project):
    assert "kubernetes ran git version" in project.run_cli("doctor", status=None).stdout


def test_keeper_image_defaults_to_the_sandbox_image_then_the_fallback(project):
    project.configure(keeper_image=None)
    assert project.run_race(f"--image={PYTHON_IMAGE}", a=RIGHT).winner
    for node in Path(OUTER_ENVIRONMENT["CLUSTER_STATE"]).glob("node?"):
        tag = ["ctr", "--namespace=k8s.io", "images", "tag", "--force"]
        run_cluster_script("node", node.name[-1], *tag, PYTHON_IMAGE, FALLBACK_PYTHON_IMAGE)
    assert project.run_race(a=RIGHT).winner
