"""`batch`: multiple races that share one runtime."""

import json
import signal
from datetime import UTC, datetime, timedelta

import pytest
import tomli_w

from support import (
    SLEEP,
    in_modes,
    mark_full,
    print_quota,
    print_usage,
    run_command,
    run_on_first_attempt,
    wait_for_result,
)

RUN_BRIEF = 'eval "$(cat)"'


@pytest.fixture
def write_batch(project, tmp_path):
    """A function that writes a task file and returns the CLI arguments. Briefs are commands."""

    def write_task_file(tasks, **shared_settings):
        settings = {
            "validate": "test -e done",
            "sandbox": project.sandbox,
            "candidates": [{"key": "a", "command": RUN_BRIEF}],
            **shared_settings,
            "tasks": [
                {"id": name, **(task if isinstance(task, dict) else {"brief": task})}
                for name, task in tasks.items()
            ],
        }
        (tmp_path / "tasks.toml").write_text(tomli_w.dumps(settings))
        return ["batch", str(tmp_path / "tasks.toml")]

    return write_task_file


def get_statuses(result):
    return {race.id: race.status for race in result.races}


@in_modes("none", full=["layered"])
def test_tasks_share_setup_and_finished_tasks_are_not_rerun(project, gate, write_batch):
    tasks = {f"t{n}": f"{gate.emit_signal('ran')}; touch done {n}" for n in range(3)}
    arguments = write_batch(tasks, setup=gate.emit_signal("setup"), setup_inputs=["docs/guide"])
    for _ in range(2):
        assert get_statuses(project.run_json(*arguments)) == dict.fromkeys(tasks, "winner")
    assert gate.count("setup") == 1
    assert gate.count("ran") == 3


@pytest.mark.full
def test_candidates_can_be_passed_as_options(project, write_batch):
    result = project.run_json(*write_batch({"one": "false"}), "-c", "b=touch done")
    assert result.races[0].winner.key == "b"


@pytest.mark.full
def test_changed_validation_command_reruns_the_tasks(project, write_batch):
    tasks = {"one": "touch done"}
    assert get_statuses(
        project.run_json(*write_batch(tasks, validate="tesst -e done"), status=1)
    ) == {"one": "no-winner"}
    assert get_statuses(project.run_json(*write_batch(tasks))) == {"one": "winner"}


@pytest.mark.parametrize("dirty", ["--dirty", *mark_full("--no-dirty")])
def test_printed_merge_commands_succeed_and_omit_a_blocked_winner(project, write_batch, dirty):
    project.write({"build/mine": "user data\n", "docs/guide": "edited\n"})
    project.run_cli("hook", "install")
    tasks = {
        "one": "touch done one",
        "overwriter": "mkdir build; touch done build/mine; git add -f .; git commit -qm x",
        "two": "touch done two",
    }
    _, _, merge_commands = project.run_cli(*write_batch(tasks), dirty).stdout.partition(
        "in this order:\n"
    )
    run_command("sh", "-ec", merge_commands, cwd=project.path)
    assert {"one", "two"} <= set(project.list_files("HEAD"))
    assert project.read("build/mine") == "user data\n"
    assert project.read("docs/guide") == "edited\n"


@pytest.mark.full
def test_concurrency_limit_applies_across_all_races(project, gate, write_batch):
    running_directory = gate.path / "running"
    running_directory.mkdir()
    record_concurrency = (
        f"touch {running_directory}/$$; ls {running_directory} | wc -l >>{gate.path}/counts; "
        f"sleep 0.1; rm {running_directory}/$$"
    )
    arguments = write_batch(
        {f"t{n}": f"{record_concurrency}; touch done" for n in range(4)},
        validate=f"{record_concurrency}; test -e done",
        select="best",
        candidates=[{"key": key, "command": RUN_BRIEF} for key in "abc"],
    )
    project.run_cli(*arguments, "-j2")
    assert max(map(int, (gate.path / "counts").read_text().split())) <= 2
    project.run_cli(*write_batch({"alone": "touch done tests/x"}), "-j1")


@pytest.mark.full
def test_invalid_task_does_not_affect_other_tasks(project, write_batch):
    tasks = {
        "misspelt": {"brief": "touch done", "valdate": "x"},
        "bad id": "touch done",
        "setup": {"brief": "touch done", "setup": "false"},
        "loses": "touch other",
        "wins": "touch done",
    }
    result = project.run_json(*write_batch(tasks), status=1)
    assert get_statuses(result) == {"loses": "no-winner", "wins": "winner"}
    errors = {task_error.id: task_error.error.code for task_error in result.errors}
    assert errors == {"misspelt": "config", "bad id": "usage", "setup": "setup"}
    assert "did you mean validate?" in project.run_cli(*write_batch(tasks), status=1).stdout


@pytest.mark.full
def test_printed_merge_order_succeeds_and_conflicts_are_reported(project, write_batch):
    project.run_cli("hook", "install")
    tasks = {
        "one": "touch done; echo 1 >answer",
        "two": "touch done; echo 2 >answer",
        "independent": "touch done; echo 3 >other",
    }
    result = project.run_json(*write_batch(tasks))
    assert result.mergeOrder == ["one", "independent"]
    assert result.conflicts == [{"race": "two", "rivals": ["one"], "paths": ["answer"]}]
    report = project.run_cli(*write_batch(tasks)).stdout
    assert "conflict: the winner of two, with that of one in answer" in report
    run_command("sh", "-ec", report.partition("in this order:\n")[2], cwd=project.path)
    assert project.read("other") == "3\n"
    assert project.run_json(*write_batch(tasks)).mergeOrder == []


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, *mark_full(signal.SIGINT)])
def test_rerun_resumes_the_batch_after_a_crash_or_abort(project, gate, write_batch, signal_number):
    hang_once = run_on_first_attempt(f"{gate.emit_signal('ready')}; {SLEEP}")
    tasks = {
        "before": f"{gate.emit_signal('before')}; touch done",
        "interrupted": f"{hang_once}; touch done",
        "after": "touch done",
    }
    coordinator = project.spawn(*write_batch(tasks), "-j1", "--json")
    gate.wait("ready")
    coordinator.send_signal(signal_number)
    if signal_number == signal.SIGINT:
        assert wait_for_result(coordinator, 130).unstarted == ["after"]
    coordinator.wait()
    assert get_statuses(project.run_json(*write_batch(tasks))) == dict.fromkeys(tasks, "winner")
    assert gate.count("before") == 1


def test_quota_error_suspends_only_that_agent_until_its_reset(project, gate, write_batch):
    reset_time = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    candidates = [
        {
            "key": "limited",
            "command": f"{gate.emit_signal('asked')}; {print_quota(reset_time.isoformat())}",
        },
        {"key": "free", "command": RUN_BRIEF},
    ]
    arguments = write_batch(
        {"t1": "touch done", "t2": "touch done", "t3": "true"}, candidates=candidates
    )
    result = project.run_json(*arguments, "-j1", status=4)
    assert get_statuses(result) == {"t1": "winner", "t2": "winner", "t3": "quota"}
    assert result.races[2]["limited"].reasonCode == "quota"
    assert gate.count("asked") == 1


@pytest.mark.full
def test_wait_option_resumes_at_the_quota_reset(project, gate, write_batch):
    reset_time = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=4)
    is_before_reset = f"test $(date +%s) -lt {reset_time.timestamp():.0f}"
    fail_until_reset = f"if {is_before_reset}; then {print_quota(reset_time.isoformat())}; fi"
    arguments = write_batch(dict.fromkeys(("t1", "t2"), f"{fail_until_reset}; touch done"))
    assert get_statuses(project.run_json(*arguments, "-j1", "--wait")) == {
        "t1": "winner",
        "t2": "winner",
    }


@pytest.mark.full
def test_max_cost_covers_all_tasks_and_earlier_runs(project, gate, write_batch):
    report_cost = f"{gate.emit_signal('ran')}; {print_usage(output=1, cost=0.6)}"
    hang_once = run_on_first_attempt(SLEEP)
    tasks = {"t1": f"{report_cost}; touch done", "t2": f"{report_cost}; {hang_once}; touch done"}
    arguments = write_batch(tasks | {"t3": f"{report_cost}; touch done"})
    for _ in range(2):
        result = project.run_json(*arguments, "-j1", "--max-cost=1", status=3)
        assert list(get_statuses(result).values()) == [
            "winner",
            "budget-exhausted",
            "budget-exhausted",
        ]
        assert gate.count("ran") == 2
    project.run_cli(*arguments, "--max-cost=5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('validate = "x"', "it has no [[tasks]] table"),
        ('[[tasks]]\nbrief = "x"', "task 1 needs an id"),
        ('[[tasks]]\nid = "a"\n[[tasks]]\nid = "A"', "two tasks have the id 'A'"),
        ("".join(f"[[tasks]]\nid = {json.dumps(str(n))}\n" for n in range(1001)), "1,001 tasks"),
    ],
    ids=["no tasks", "no id", "same id", "too many"],
)
def test_invalid_task_file_is_rejected(project, text, message):
    project.write({"tasks.toml": text})
    assert message in project.expect_error("batch", "tasks.toml")


def test_merge_command_names_the_branch_if_a_tag_shadows_it(project, tmp_path):
    settings = {
        "validate": "test -e done",
        "sandbox": project.sandbox,
        "candidates": [{"key": "a", "command": "touch done"}],
        "tasks": [{"id": "one", "brief": "Create the file"}],
    }
    task_file = tmp_path / "tasks.toml"
    task_file.write_text(tomli_w.dumps(settings))
    (race,) = project.run_json("batch", str(task_file)).races
    project.git("tag", race.winner.branch, "HEAD")
    output = project.run_cli("batch", str(task_file)).stdout
    run_command("sh", "-ec", output.partition("in this order:\n")[2], cwd=project.path)
    assert "done" in project.list_files("HEAD")
