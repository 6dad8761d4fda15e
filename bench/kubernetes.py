"""Races on the test cluster: their traffic, and whether killing the coordinator loses changes.

scripts/test-cluster --run python bench/kubernetes.py sizes [CANDIDATES...]
scripts/test-cluster --run python bench/kubernetes.py kills [COUNT [SEED]]
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from harness import ROOT, SPECULATE, print_table, run_command

sys.path += [str(ROOT / "tests"), str(ROOT / "tests/cluster")]

from namespaces import IMAGE, PYTHON_IMAGE, Namespace, enforce_policies

MIB = 1 << 20
MAX_KILLS_PER_RACE = 5
# Each step writes a file and then logs its name. Every second step commits.
AGENT_SCRIPT = """
for step in 1 2 3 4 5
do
    name=step-$SPECULATE_KEY-$SPECULATE_ATTEMPT-$step
    echo $name >$name
    test $((step % 2)) = 1 || { git add -A && git commit -qm $name; }
    echo wrote $name
    sleep 0.5
done
echo right >answer && git add -A && git commit -qm done
"""
STEP_FILE_PATTERN = r"step-\w+-\d+-\d"


def configure_environment(directory, namespace):
    namespace.write_kubeconfig(directory / "kubeconfig")
    os.environ["KUBECONFIG"] = str(directory / "kubeconfig")
    for kind in ("CONFIG", "CACHE", "DATA", "STATE"):
        os.environ[f"XDG_{kind}_HOME"] = str(directory / kind.lower())
    (directory / "config/git-speculate").mkdir(parents=True)
    (directory / "config/git-speculate/speculate.toml").write_text(
        'validate = "grep -qx right answer"\n'
        f'[sandbox]\nprovider = "kubernetes"\nimage = "{IMAGE}"\n'
        f'[sandbox.kubernetes]\nkeeper_image = "{PYTHON_IMAGE}"\nlease = "40s"\nkeep = "1m"\n'
    )


def create_repository(path, file_count):
    """Create a repository of `file_count` incompressible files of 10 KiB each."""
    (path / "data").mkdir(parents=True)
    (path / "answer").write_text("none\n")
    for index in range(file_count):
        (path / f"data/{index}").write_bytes(os.urandom(10 << 10))
    run_command("git", "init", "-b", "main", cwd=path)
    run_command("git", "add", ".", cwd=path)
    run_command("git", "commit", "-m", "Start", cwd=path)
    return path


def measure_sizes(directory, namespace, counts):
    def measure_race(count):
        repository = create_repository(directory / f"sizes-{count}", 512)
        # Only the last candidate passes, so that all of them run and are validated.
        answers = [*(f"wrong{index}" for index in range(1, count)), "right"]
        candidates = [f"--candidate={answer}=echo {answer} >answer" for answer in answers]
        initial_counts = dict(namespace.proxy.byte_counts)
        start_time = time.monotonic()
        arguments = ["start", "--select=best", "--score=echo 1", *candidates]
        run_command(SPECULATE, *arguments, cwd=repository)
        seconds = time.monotonic() - start_time
        traffic = [
            f"{(namespace.proxy.byte_counts[direction] - initial_counts[direction]) / MIB:.1f} MiB"
            for direction in initial_counts
        ]
        namespace.wait_until_empty()
        return [str(count), *traffic, f"{seconds:.0f} s"]

    print_table(["Candidates", "Sent", "Received", "Time"], map(measure_race, counts or [4, 32]))


def list_files_in_pods(namespace):
    """Return the step files that are in the pods, as read by the cluster's administrator."""
    names = set()
    for pod in namespace.list_resources("pods"):
        name = pod["metadata"]["name"]
        if re.search(r"-[ab]-\d+-[0-9a-f]{8}$", name):
            exec_arguments = ["--container=keeper", "--", "sh", "-c", "cat /volume/*/step-*"]
            output = namespace.run_kubectl("exec", name, *exec_arguments, status=None)
            names.update(re.findall(STEP_FILE_PATTERN, output))
    return names


def list_logged_files(repository):
    logs = repository.glob(".git/outpost/races/*/logs/*.log")
    return {
        name for log in logs for name in re.findall(f"wrote ({STEP_FILE_PATTERN})", log.read_text())
    }


def list_saved_files(repository):
    """Return the step files that are reachable from a branch or a snapshot ref."""
    history = run_command("git", "log", "--all", "--format=", "--name-only", cwd=repository)
    return set(re.findall(STEP_FILE_PATTERN, history))


def kill_and_recover(repository, namespace, delays):
    """Run one race to completion, killing a coordinator after each of `delays`.

    Return the number of kills, the files written, and the files lost.
    """
    candidates = [f"--candidate={key}={AGENT_SCRIPT}" for key in "ab"]
    start = [SPECULATE, "start", "--id=r", "--select=best", "--score=echo 1", *candidates, "--json"]
    written_files = set()
    kill_count = 0
    while True:
        is_stored = bool(run_command("git", "for-each-ref", "refs/outpost/races", cwd=repository))
        if is_stored:
            run_command(SPECULATE, "recover", "r", cwd=repository)
        command = [SPECULATE, "resume", "r", "--json"] if is_stored else start
        with subprocess.Popen(
            command, cwd=repository, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as coordinator:
            timeout = delays[kill_count] if kill_count < len(delays) else None
            try:
                output, stderr = coordinator.communicate(timeout=timeout)
                break
            except subprocess.TimeoutExpired:
                coordinator.kill()
        kill_count += 1
        written_files |= list_files_in_pods(namespace)
    if coordinator.returncode or not json.loads(output)["winner"]:
        sys.exit(f"the race has no winner:\n{output}{stderr}")
    run_command("git", "fsck", "--no-dangling", cwd=repository)
    written_files |= list_logged_files(repository)
    return kill_count, written_files, written_files - list_saved_files(repository)


def measure_kills(directory, namespace, requested_kill_count=50, seed=1):
    rng = random.Random(seed)
    start_time = time.monotonic()
    kill_and_recover(create_repository(directory / "reference", 1), namespace, [])
    seconds = time.monotonic() - start_time
    print(f"a race takes {seconds:.0f} s, and each kill comes at random within that", flush=True)
    kill_count = 0
    file_count = 0
    while kill_count < requested_kill_count:
        repository = create_repository(Path(tempfile.mkdtemp(dir=directory)), 1)
        delays = [
            rng.uniform(0, seconds)
            for _ in range(min(MAX_KILLS_PER_RACE, requested_kill_count - kill_count))
        ]
        count, written_files, lost_files = kill_and_recover(repository, namespace, delays)
        if lost_files:
            sys.exit(f"lost {sorted(lost_files)}")
        kill_count += count
        file_count += len(written_files)
        print(
            f"{kill_count} kills; all {file_count} files that the agents wrote are kept", flush=True
        )
    namespace.wait_until_empty(300)
    print("no resources remain in the cluster")


def main(benchmark, *arguments):
    numbers = [int(argument) for argument in arguments]
    enforce_policies()
    with tempfile.TemporaryDirectory() as directory, closing(Namespace()) as namespace:
        configure_environment(Path(directory), namespace)
        if benchmark == "sizes":
            measure_sizes(Path(directory), namespace, numbers)
        else:
            measure_kills(Path(directory), namespace, *numbers)


if __name__ == "__main__":
    if sys.argv[1:2] not in (["sizes"], ["kills"]):
        sys.exit(__doc__)
    main(*sys.argv[1:])
