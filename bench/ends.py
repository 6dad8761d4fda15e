"""The latency before and after an agent's run, and the time of commands on large inputs."""

import os
import shutil
import time
from statistics import median

import harness
from harness import (
    BENCH_DIRECTORY,
    IMAGE,
    SPECULATE,
    clone_workload,
    measure_median_time,
    run_command,
    time_command,
)
from limits import ANSWER, START, build_candidate_options

GATE_DIRECTORY = BENCH_DIRECTORY / "gate"
START_WITH_HOST_TOOLS = [SPECULATE, "start", "--validate=test -s answer.txt", "--select=best"]


def measure_latency():
    bare_seconds = measure_median_time(5, "podman", "run", "--rm", "--network=none", IMAGE, "true")
    yield "A bare container, `podman run --rm`", f"{bare_seconds:.2f} s"
    empty_seconds = None
    for name in ("empty", "small", "medium", "linux"):
        repo = clone_workload(name)
        _measure_delays(repo)  # populates the cache
        os.sync()
        start_delay, validation_delay = map(
            median, zip(*(_measure_delays(repo) for _ in range(5)), strict=True)
        )
        empty_seconds = empty_seconds or start_delay
        yield (
            f"{name}: `start` to the agent",
            f"{start_delay / empty_seconds:.2f}x empty ({start_delay:.2f} s)",
        )
        yield (
            f"{name}: its exit to the validation",
            f"{validation_delay / bare_seconds:.2f}x bare ({validation_delay:.2f} s)",
        )


def _measure_delays(repo):
    """Return the seconds from `start` to the agent, and from its exit to the validation."""
    shutil.rmtree(GATE_DIRECTORY, ignore_errors=True)
    GATE_DIRECTORY.mkdir()
    agent = f": >/gate/began; sleep 1; {ANSWER}; git add -f answer.txt; git commit -qm c"
    validation = "--validate=test -s answer.txt && : >/gate/validating"
    options = (
        *build_candidate_options(1, f"{agent}; : >/gate/ended"),
        validation,
        f"--mount={GATE_DIRECTORY}:/gate:rw",
    )
    start_time = time.time()
    run_command(*START, *options, cwd=repo)
    agent_start_time, agent_exit_time, validation_start_time = (
        (GATE_DIRECTORY / name).stat().st_mtime for name in ("began", "ended", "validating")
    )
    return agent_start_time - start_time, validation_start_time - agent_exit_time


def measure_long_history():
    reference = _time_warm_race(clone_workload("small"), START)
    repo = clone_workload("small")
    run_command("git", "fast-import", input=_build_history_stream(50_000, 10_000), cwd=repo)
    run_command("git", "pack-refs", "--all", cwd=repo)
    run_command("git", "reset", "--hard", "long", cwd=repo)
    seconds = _time_warm_race(repo, START)
    yield (
        "A race with 50,000 commits and 10,000 refs",
        _format_ratio(seconds, reference, "a small one"),
    )
    for command in (["list"], ["show"], ["check"], ["diff"], ["stats"], ["report", "--no-open"]):
        seconds = measure_median_time(3, SPECULATE, *command, cwd=repo)
        yield f"`{command[0]}` there", f"{seconds:.2f} s"


def _build_history_stream(commit_count, tag_count):
    stream = []
    for index in range(1, commit_count + 1):
        stream.append(f"commit refs/heads/long\nmark :{index}\n")
        stream.append(f"committer A <a@example.com> {index} +0000\ndata 0\n")
        stream.append("from main\n" if index == 1 else "")
        stream.append(f"M 644 inline counter\ndata {len(str(index))}\n{index}\n")
    for index in range(1, tag_count + 1):
        stream.append(f"reset refs/tags/v{index}\nfrom :{index * commit_count // tag_count}\n")
    return "".join(stream)


def measure_large_dependencies():
    repo = clone_workload("small")
    reference = _time_warm_race(repo, START_WITH_HOST_TOOLS)
    (repo / "package.json").write_text("{}")
    run_command("sh", "-c", "git add package.json && git commit -m Package", cwd=repo)
    (repo / ".git/info/exclude").write_text("node_modules\n")
    for package in range(2000):
        directory = repo / f"node_modules/p{package}/lib"
        directory.mkdir(parents=True)
        for index in range(50):
            (directory / f"{index}.js").write_text(f"{package} {index}\n")
    seconds = _time_warm_race(repo, START_WITH_HOST_TOOLS)
    yield (
        "A race with 100,000 files of `node_modules`",
        _format_ratio(seconds, reference, "one without"),
    )
    lent_directory = shutil.move(repo / "node_modules", BENCH_DIRECTORY / "lent")
    seconds = _time_warm_race(repo, [*START_WITH_HOST_TOOLS, f"--lend={lent_directory}"])
    run_command("rm", "-rf", lent_directory)
    yield ("With those files under `--lend`", _format_ratio(seconds, reference, "one without"))
    seconds = _time_warm_race(repo, [*START_WITH_HOST_TOOLS, "--setup=true"])
    yield ("With a `setup` and no `setup_inputs`", _format_ratio(seconds, reference, "one without"))


def measure_cross_tests():
    """Measure a race whose baseline passes. Each candidate adds a test that only it passes."""
    repo = clone_workload("small")
    test = 'echo "grep -qx $SPECULATE_KEY answer.txt" >tests/$SPECULATE_KEY.sh'
    suite = "--validate=for test in $(find tests -name 'c*.sh'); do sh $test || exit 1; done"
    small_seconds, large_seconds = (
        time_command(*START, suite, *build_candidate_options(count, f"{ANSWER}; {test}"), cwd=repo)
        for count in (8, 64)
    )
    yield "64 candidates with cross-tests", _format_ratio(large_seconds, small_seconds, "8")


def _time_warm_race(repo, start_command):
    command = (*start_command, "--select=best", *build_candidate_options(4))
    run_command(*command, cwd=repo)
    os.sync()
    return measure_median_time(3, *command, cwd=repo)


def _format_ratio(seconds, reference, reference_name):
    return f"{seconds / reference:.1f}x {reference_name} ({seconds:.2f} s)"


if __name__ == "__main__":
    harness.run_benchmarks(
        __doc__,
        ends=measure_latency,
        history=measure_long_history,
        dependencies=measure_large_dependencies,
        crowds=measure_cross_tests,
    )
