"""The same race on git-speculate and on Sandcastle, interleaved, as whole processes."""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median

import harness
from harness import (
    CACHE_DIRECTORY,
    IMAGE,
    NPM_CI,
    ROOT,
    SPECULATE,
    TOOLS,
    print_table,
    run_command,
    time_command,
)

# By name: the candidate count, the setup command, and the target ratios in column order.
WORKLOADS = {
    "small": (4, None, "1.5x, 2x, 3x"),
    "medium": (4, None, "2.5x, 6x, 9x"),
    "linux": (4, None, "4x, 15x, 25x"),
    "npm": (8, NPM_CI, "5x, 25x"),
}
CANDIDATE = "echo {0} > answer.txt && git add -f answer.txt && git commit -qm c{0}"
VALIDATE = "test -s answer.txt"
API_SCRIPT = """
import json, sys, git_speculate
assert git_speculate.speculate(**json.loads(sys.argv[1])).status == "winner"
"""


def time_sandcastle(repo, candidate_count, setup):
    script = shutil.copy(ROOT / "bench/sandcastle-race.mjs", TOOLS / "node")
    return time_command("node", script, repo, IMAGE, str(candidate_count), *filter(None, [setup]))


def time_cli(repo, candidate_count, setup, *options):
    # Without `best`, the first proven pass would stop the others, which Sandcastle never does.
    command = [SPECULATE, "start", "--validate", VALIDATE, "--select=best", f"--image={IMAGE}"]
    command += [
        f"--candidate=c{index}={CANDIDATE.format(index)}" for index in range(candidate_count)
    ]
    command += ["--setup", setup, "--setup-input=package-lock.json"] if setup else []
    return time_with_new_service(*command, *options, cwd=repo)


def time_cli_without_fresh(repo, candidate_count, setup):
    return time_cli(repo, candidate_count, setup, "--no-fresh")


def time_api(repo, candidate_count, setup):
    settings = {"validate": VALIDATE, "select": "best", "sandbox": {"image": IMAGE}}
    settings["candidates"] = [
        {"key": f"c{index}", "command": CANDIDATE.format(index)} for index in range(candidate_count)
    ]
    settings |= {"setup": setup, "setup_inputs": ["package-lock.json"]} if setup else {}
    program = [sys.executable, "-c", API_SCRIPT, json.dumps(settings)]
    return time_with_new_service(*program, cwd=repo)


def time_with_new_service(*command, cwd):
    """Time `command` with a unique CONTAINERS_* variable, so that it starts its own service."""
    return time_command(
        *command, cwd=cwd, env=os.environ | {"CONTAINERS_BENCH_RUN": str(time.time())}
    )


def compare_tools(repo, candidate_count, setup, rounds):
    """Return the median seconds of Sandcastle and of each of our variants, in column order."""
    variants = [time_sandcastle, time_cli, time_cli, time_cli_without_fresh, time_api]
    durations = [[] for _ in variants]
    for _ in range(rounds):
        state = repo / ".git/outpost"
        run_command("rm", "-rf", CACHE_DIRECTORY, state / "objects", state / "baseline.json")
        for time_variant, seconds in zip(variants, durations, strict=True):
            os.sync()  # so that no run includes the previous run's writeback
            seconds.append(time_variant(repo, candidate_count, setup))
    return [median(seconds) for seconds in durations]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workload", nargs="*", default=list(WORKLOADS), help="workloads, or repositories to clone"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    harness.import_image()
    harness.configure_podman_ulimits()
    rows = []
    for name in arguments.workload:
        candidate_count, setup, targets = WORKLOADS.get(name, (4, None, ""))
        repo = harness.clone_workload(name)
        sandcastle_seconds, *our_seconds = compare_tools(
            repo, candidate_count, setup, arguments.rounds
        )
        file_count = f"{len(run_command('git', 'ls-files', cwd=repo).splitlines()):,}"
        ratios = [
            f"{sandcastle_seconds / seconds:.1f}x ({seconds:.2f} s)" for seconds in our_seconds
        ]
        rows.append([Path(name).name, file_count, f"{sandcastle_seconds:.2f} s", *ratios, targets])
    header = ["Work", "Files", "Sandcastle", "Cold", "Warm", "--no-fresh", "Warm, API", "Targets"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
