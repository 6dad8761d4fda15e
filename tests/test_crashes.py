"""Recovery from a SIGKILL after each ref update. Every saved transition is a ref update."""

import itertools
import sys

import pytest

import crash_scenario
from support import ROOT, Gate, Project, in_layered, in_plain, run_command

SIGKILL_STATUS = -9


def run_until_killed(project, update_count, *arguments):
    """Run the CLI and kill it after `update_count` ref updates. Return False if it exited first."""
    process = run_command(
        sys.executable,
        ROOT / "tests/kill_after_ref_update.py",
        str(update_count),
        *arguments,
        cwd=project.path,
        status=None,
    )
    assert process.returncode in (0, SIGKILL_STATUS), process.stderr
    return process.returncode == SIGKILL_STATUS


def iter_projects(directory, mode, update_counts):
    """Yield each of `update_counts` with a new project under `directory`."""
    for update_count in update_counts:
        (directory / f"gate{update_count}").mkdir()
        yield (
            update_count,
            Project(
                directory / f"project{update_count}", mode, Gate(directory / f"gate{update_count}")
            ).init(),
        )


@pytest.mark.rootless
@in_layered
def test_race_recovers_from_sigkill_at_a_sample_transition(tmp_path, mode):
    for update_count, project in iter_projects(tmp_path, mode, [7]):
        assert run_until_killed(
            project, update_count, *crash_scenario.build_start_arguments(project)
        )
        saved_attempts = crash_scenario.load_saved_attempts(project)
        crash_scenario.assert_recovered(
            project, crash_scenario.finish_race(project), saved_attempts
        )


@pytest.mark.full
@in_layered
@pytest.mark.timeout(900)  # it runs dozens of races
def test_race_recovers_from_sigkill_at_each_transition(tmp_path, mode):
    for update_count, project in iter_projects(tmp_path, mode, itertools.count(1)):
        if not run_until_killed(
            project, update_count, *crash_scenario.build_start_arguments(project)
        ):
            break
        saved_attempts = crash_scenario.load_saved_attempts(project)
        crash_scenario.assert_recovered(
            project, crash_scenario.finish_race(project), saved_attempts
        )
    assert update_count > 12


@pytest.mark.full
@in_plain
@pytest.mark.timeout(900)  # it runs dozens of races
def test_race_recovers_from_sigkill_at_each_transition_of_a_resume(tmp_path, mode):
    for update_count, project in iter_projects(tmp_path, mode, itertools.count(1)):
        # By the fifth ref update both candidates have a branch, and one has finished its work.
        assert run_until_killed(project, 5, *crash_scenario.build_start_arguments(project))
        if not run_until_killed(project, update_count, "recover", "--resume"):
            break
        saved_attempts = crash_scenario.load_saved_attempts(project)
        crash_scenario.assert_recovered(
            project, crash_scenario.finish_race(project), saved_attempts
        )
    assert update_count > 20
