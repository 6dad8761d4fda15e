"""Disk usage, stop latency, query time, memory, scaling and the hook's overhead."""

import json
import os
import shutil
import time
from statistics import median

import harness
from harness import (
    BENCH_DIRECTORY,
    DATA_DIRECTORY,
    IMAGE,
    SPECULATE,
    clone_workload,
    measure_median_time,
    measure_resource_usage,
    run_command,
    time_command,
)

START = [SPECULATE, "start", f"--image={IMAGE}", "--validate=test -s answer.txt", "--json"]
ANSWER = "echo $SPECULATE_KEY >answer.txt"
USAGE_REPORT = """'{"type": "usage", "output": 1}'"""


def build_candidate_options(count, command=ANSWER):
    return [f"--candidate=c{index}={command}" for index in range(count)]


def run_json(*command, cwd):
    return json.loads(run_command(*command, cwd=cwd))


def measure_disk_kib(*paths):
    return int(run_command("du", "-skc", *paths).split()[-2])


def measure_disk_usage():
    repo = clone_workload("linux")
    gate = BENCH_DIRECTORY / "gate"
    checkout_kib = measure_disk_kib(repo) - measure_disk_kib(repo / ".git")
    sizes = []
    for count in (1, 8):
        shutil.rmtree(gate, ignore_errors=True)
        gate.mkdir()
        agent_command = f"{ANSWER}; git add -f answer.txt; git commit -qm c; "
        agent_command += "touch /gate/$SPECULATE_KEY; sleep 600"
        run_command(
            *START,
            *build_candidate_options(count, agent_command),
            "-j9",
            f"--mount={gate}:/gate:rw",
            "--detach",
            cwd=repo,
        )
        while len(list(gate.iterdir())) < count:
            time.sleep(0.1)
        sizes.append(
            measure_disk_kib(
                DATA_DIRECTORY / "git-speculate", repo / ".git/outpost", repo / ".git/worktrees"
            )
        )
        run_command(SPECULATE, "abort", cwd=repo)
        race_id = run_json(SPECULATE, "list", "--json", cwd=repo)[0]["id"]
        run_command(SPECULATE, "clean", race_id, cwd=repo)
    yield (
        "Disk for each further running candidate, Linux",
        f"{(sizes[1] - sizes[0]) / 7 / checkout_kib:.2%} of a checkout",
    )


def measure_stop_latency():
    """Compare the mtime of each rival's heartbeat file with that of the winner's validation."""
    repo = clone_workload("small")
    gate = BENCH_DIRECTORY / "gate"
    delays = []
    rival = "while :; do echo >/gate/$SPECULATE_KEY; sleep 0.01; done"
    winner = f"--candidate=winner=until test -e /gate/c6; do sleep 0.1; done; sleep 1; {ANSWER}"
    for _ in range(5):
        shutil.rmtree(gate, ignore_errors=True)
        gate.mkdir()
        options = (
            f"--mount={gate}:/gate:rw",
            "--validate=test -s answer.txt && echo >/gate/passed",
        )
        run_command(*START, *build_candidate_options(7, rival), winner, "-j9", *options, cwd=repo)
        delays.append(
            max(path.stat().st_mtime for path in gate.iterdir()) - (gate / "passed").stat().st_mtime
        )
    yield (
        "From the winner's passing until 7 rivals have stopped, worst of 5",
        f"{max(delays):.2f} s",
    )


def measure_queries():
    repo = clone_workload("small")
    race = run_json(*START, *build_candidate_options(4), "--select=best", cwd=repo)["id"]
    state, options = (
        run_command("git", "show", f"refs/outpost/races/{race}:{name}.json", cwd=repo)
        for name in ("state", "options")
    )
    list_seconds = {}
    for race_count in (100, 1000):
        stream = _build_race_copies_stream(race, state, options, race_count - 1)
        run_command("git", "fast-import", "--force", input=stream, cwd=repo)
        list_seconds[race_count] = measure_median_time(9, SPECULATE, "list", cwd=repo)
    yield "`list`, 1,000 races", f"{list_seconds[1000] * 1000:.0f} ms"
    for command in ("show", "check"):
        yield (
            f"`{command}`, 1,000 races",
            f"{measure_median_time(9, SPECULATE, command, cwd=repo) * 1000:.0f} ms",
        )
    yield (
        "`list`, from 100 races to 1,000",
        f"{list_seconds[1000] / list_seconds[100]:.1f}x the time",
    )


def _build_race_copies_stream(race, state, options, count):
    """Return a fast-import stream of `count` older copies of `race`, with their branches."""
    stream = []
    for index in range(count):
        files = {"state.json": state.replace(race, f"copy{index}"), "options.json": options}
        stream.append(
            f"commit refs/outpost/races/copy{index}\n"
            f"committer A <a@example.com> {index} +0000\ndata 0\n"
        )
        stream += [
            f"M 644 inline {name}\ndata {len(text.encode())}\n{text}\n"
            for name, text in files.items()
        ]
        stream += [
            f"reset refs/heads/outpost/speculation/copy{index}/c{n}\nfrom main\n" for n in range(4)
        ]
    return "".join(stream)


def measure_memory():
    many_lines = f"--candidate=flood=yes $(seq -s ' ' 30) | head -c 1000000000; {ANSWER}"
    long_line = f"--candidate=line=head -c 200000000 /dev/zero | tr '\\0' x; {ANSWER}"
    repo = clone_workload("small")
    options = [*build_candidate_options(62), many_lines, long_line, "--select=best", "-j64"]
    peak_bytes, _ = measure_resource_usage(*START, *options, cwd=repo)
    result = run_json(SPECULATE, "show", "--json", cwd=repo)
    assert all(candidate["accepted"] for candidate in result["candidates"])
    log_kib = measure_disk_kib(*repo.glob(".git/outpost/races/*/logs"))
    yield (
        "Coordinator's peak memory: 64 candidates at once, 1 GB of lines, a 200 MB line",
        f"{peak_bytes / 2**20:.0f} MiB",
    )
    yield "Their logs on disk", f"{log_kib / 1024:.0f} MiB"


def measure_scaling():
    repo = clone_workload("small")
    small_seconds, large_seconds = (
        measure_median_time(3, *START, *build_candidate_options(count), "--select=best", cwd=repo)
        for count in (6, 60)
    )
    yield "From 6 candidates to 60", f"{large_seconds / small_seconds:.1f}x the time"
    reporters = (
        build_candidate_options(1, f"yes {USAGE_REPORT} | head -n {count}; {ANSWER}")
        for count in (50_000, 500_000)
    )
    small_seconds, large_seconds = (
        measure_median_time(3, *START, *reporter, cwd=repo) for reporter in reporters
    )
    yield "From 50,000 usage reports to 500,000", f"{large_seconds / small_seconds:.1f}x the time"


def measure_batches():
    for count in (50, 500):
        repo = clone_workload("small")
        tasks = [f'[[tasks]]\nid = "t{index}"\nbrief = "Answer"\n' for index in range(count)]
        tasks_path = BENCH_DIRECTORY / "tasks.toml"
        tasks_path.write_text("".join(tasks))
        command = [SPECULATE, "batch", tasks_path, *START[2:], *build_candidate_options(1)]
        peak_bytes, seconds = measure_resource_usage(*command, cwd=repo)
        yield (
            f"Coordinator of {count} tasks",
            f"{peak_bytes / 2**20:.0f} MiB, {seconds:.1f} s of CPU",
        )


def measure_hook_overhead():
    path = os.environ["PATH"]
    for directory in ("/usr/bin", harness.TOOLS / "git/bin"):
        os.environ["PATH"] = f"{directory}:{path}"
        repo = clone_workload("small")
        winner = run_json(*START, *build_candidate_options(1), cwd=repo)["winner"]["branch"]
        for index in range(100):
            (repo / "counter").write_text(str(index))
            run_command("sh", "-c", "git add counter && git commit -m count", cwd=repo)
        operations = {
            "a commit": ["commit", "--allow-empty", "-m", "x"],
            "a 100-commit rebase": ["rebase", "--force-rebase", "HEAD~100"],
            "a guarded merge": ["merge", winner],
        }
        for name, operation in operations.items():
            unguarded, guarded = (
                _time_git(repo, action, operation) for action in ("uninstall", "install")
            )
            overhead = f"+{(guarded - unguarded) * 1000:.0f} ms ({guarded / unguarded:.1f}x)"
            yield (
                f"The hook on {name}, {run_command('git', 'version').replace(' version', '')}",
                overhead,
            )
    os.environ["PATH"] = path


def _time_git(repo, action, operation):
    run_command(SPECULATE, "hook", action, cwd=repo)
    head = run_command("git", "rev-parse", "HEAD", cwd=repo)
    durations = []
    for _ in range(7):
        (repo / ".git/outpost-passed").unlink(missing_ok=True)  # the guard's verdict cache
        durations.append(time_command("git", *operation, cwd=repo))
        run_command("git", "reset", "--hard", head, cwd=repo)
    return median(durations)


if __name__ == "__main__":
    harness.run_benchmarks(
        __doc__,
        disk=measure_disk_usage,
        stopping=measure_stop_latency,
        queries=measure_queries,
        memory=measure_memory,
        scaling=measure_scaling,
        batches=measure_batches,
        hook=measure_hook_overhead,
    )
