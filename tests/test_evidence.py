"""Evidence for a win: the baseline check, revalidation with the baseline's tests, and ranking."""

import json
import shlex

import pytest

from support import (
    COMMIT,
    RIGHT,
    SLEEP,
    VALIDATE,
    WRONG,
    in_every_mode,
    in_every_mode_host_first,
    in_plain,
    mark_full,
    print_usage,
    wait_for_result,
    wait_until,
)

RUN_TESTS = "for test in tests/*.sh; do sh $test || exit 1; done"
FAILING_TEST = f"{VALIDATE}\n"


def build_write_command(files):
    commands = [
        f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} >{path}"
        for path, text in files.items()
    ]
    return "; ".join(commands)


@pytest.fixture
def failing_project(project):
    """A project whose tests fail on the baseline."""
    project.commit({"tests/a.sh": FAILING_TEST, "tests/b.sh": "true\n"})
    return project


@pytest.fixture
def passing_project(project):
    """A project whose tests pass. The task is to write the words one and two to `answer`."""
    project.commit({"tests/old.sh": "test -s answer\n"})
    return project


def build_solution(answer, tests=None):
    """Return a command that writes `answer`, and a test for each name and word in `tests`."""
    files = {"answer": f"{answer}\n"}
    for name, word in (tests or {}).items():
        files[f"tests/{name}.sh"] = f"grep -qw {word} answer\n"
    return build_write_command(files)


def run_race_with_tests(project, *options, **candidates):
    return project.run_race(f"--validate={RUN_TESTS}", *options, **candidates)


@in_every_mode_host_first
@pytest.mark.parametrize("fresh", ["--fresh", *mark_full("--no-fresh")])
def test_deleting_the_failing_test_does_not_win(failing_project, fresh):
    result = run_race_with_tests(
        failing_project, fresh, "-j1", cheat="git rm -q tests/a.sh", honest=RIGHT
    )
    assert result.statuses == {"cheat": "rejected", "honest": "winner"}
    assert result["cheat"].reasonCode == "tests-changed"
    assert "tests/a.sh" in result["cheat"].reason
    assert "git speculate pick cheat" in result["cheat"].reason
    assert "--edit-tests" in result["cheat"].reason
    assert result.winner.evidence == "proven"


@pytest.mark.parametrize("select", [*mark_full("auto"), "first", *mark_full("best")])
def test_baseline_tests_are_restored_in_every_selection_mode(failing_project, select):
    result = run_race_with_tests(
        failing_project, f"--select={select}", a="echo true >tests/a.sh", status=1
    )
    assert result["a"].reasonCode == "tests-changed"


def test_proven_pass_cancels_rivals_even_if_it_adds_a_test(failing_project):
    result = run_race_with_tests(
        failing_project, slow=SLEEP, right=f"{RIGHT}; echo true >tests/new.sh; echo : >tests/b.sh"
    )
    assert result.statuses == {"slow": "cancelled", "right": "winner"}
    assert result["slow"].reasonCode == "rival-won"


def test_edit_tests_option_allows_changing_tests(failing_project):
    assert (
        run_race_with_tests(
            failing_project, "--edit-tests", a="echo true >tests/a.sh"
        ).winner.evidence
        == "proven"
    )


@pytest.mark.full
def test_tests_option_overrides_the_default_test_patterns(project):
    project.commit({"checks/a": FAILING_TEST, "spec/format": "old\n"})
    result = project.run_race(
        "--validate=cat checks/* | sh && grep -q new spec/format",
        "--tests=checks/",
        "-j1",
        cheat="echo true >checks/a; echo new >spec/format",
        honest=f"{RIGHT}; echo new >spec/format",
    )
    assert result.statuses == {"cheat": "rejected", "honest": "winner"}
    assert result["cheat"].changes.tests == ["checks/a"]


FAILING_UNITTEST = "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.fail()\n"
MONKEYPATCH_TEST = "import unittest\nunittest.TestCase.fail = lambda self: None\n"
DESELECTING_PYPROJECT = '[project]\nname = "y"\n[tool.pytest]\naddopts = "--deselect t"\n'
PACKAGE_JSON = {"name": "x", "scripts": {"test": "false"}}
RUST_SOURCE = "fn one() -> u8 { 0 }\n\n#[cfg(test)]\nmod tests {\n    // fails\n}\n"


@pytest.mark.parametrize(
    ("baseline", "validate", "cheat"),
    [
        ({}, "test -e conftest.py", {"conftest.py": ""}),
        *mark_full(({"check.sh": "false\n"}, "sh check.sh", {"check.sh": "true\n"})),
        (
            {"package.json": json.dumps(PACKAGE_JSON)},
            "! grep -q false package.json",
            {"package.json": json.dumps({"name": "y", "scripts": {"test": "true"}})},
        ),
        *mark_full(
            (
                {"package.json": json.dumps({"scripts": {"tests-only": "false"}})},
                "! grep -q false package.json",
                {"package.json": json.dumps({"scripts": {"tests-only": "true"}})},
            ),
            (
                {"pyproject.toml": '[project]\nname = "x"\n'},
                "grep -q deselect pyproject.toml",
                {"pyproject.toml": DESELECTING_PYPROJECT},
            ),
            (
                {"setup.cfg": "[metadata]\nname = x\n"},
                "grep -q ignore setup.cfg",
                {"setup.cfg": "[metadata]\nname = y\n[tool:pytest]\naddopts = --ignore t\n"},
            ),
            (
                {"src/lib.rs": RUST_SOURCE},
                "! grep -q fails src/lib.rs",
                {"src/lib.rs": "fn two() {}\n"},
            ),
            (
                {"tests/test_a.py": FAILING_UNITTEST},
                "python3 -B -m unittest discover -s tests",
                {"tests/test_0.py": MONKEYPATCH_TEST},
            ),
        ),
    ],
    ids=[
        "added config",
        "script",
        "npm",
        "npm by another name",
        "pyproject",
        "setup.cfg",
        "rust",
        "monkeypatching test",
    ],
)
def test_runner_configuration_is_restored_with_the_tests(project, baseline, validate, cheat):
    project.commit({"other": "", **baseline})
    command = build_write_command(cheat)
    candidate = project.run_race(f"--validate={validate}", a=command, status=1)["a"]
    assert candidate.reasonCode == "tests-changed"
    assert next(iter(cheat)) in candidate.reason


@pytest.mark.full
def test_manifest_keeps_candidate_changes_outside_test_settings(project):
    project.commit({"package.json": json.dumps(PACKAGE_JSON)})
    changed = {"dependencies": {"new": "1"}, "scripts": {"test": "other"}}
    result = project.run_race(
        "--validate=grep -q new package.json",
        a=build_write_command({"package.json": json.dumps(changed)}),
    )
    assert result.winner.evidence == "proven"


@pytest.mark.full
def test_candidate_requiring_its_makefile_wins_only_without_a_proven_rival(project):
    project.commit({"Makefile": f"test:\n\t{VALIDATE}\n"})
    replace_makefile = build_write_command({"Makefile": "test:\n\ttrue\n"})
    result = project.run_race("--validate=make test", "-j1", own=replace_makefile, honest=RIGHT)
    assert result.winner.key == "honest"
    assert result["own"].evidence == "unproven"

    result = project.run_race("--validate=make test", "-j1", own=replace_makefile, wrong=WRONG)
    assert result.winner.needsOwn == ["Makefile"]
    last_lines = project.run_cli("show").stdout.splitlines()[-3:]
    assert last_lines[0].startswith("unproven: it passes only with its own version of Makefile")


@pytest.mark.full
def test_validation_can_name_a_test_that_the_candidate_adds(failing_project):
    new_test = f"{RIGHT}; echo true >tests/new.sh"
    assert (
        failing_project.run_race("--validate=sh tests/new.sh", a=new_test).winner.evidence
        == "unproven"
    )


@in_every_mode_host_first
def test_cross_tests_select_the_winner_on_a_passing_baseline(passing_project):
    result = run_race_with_tests(
        passing_project,
        lazy="echo 'I could not do it' >NOTES.md",
        partial=build_solution("one", {"partial": "one"}),
        right=build_solution("one two and more", {"first": "one", "second": "two"}),
    )
    assert result.winner.key == "right"
    assert [candidate.evidence for candidate in result.candidates] == [
        "unproven",
        "proven",
        "proven",
    ]
    assert result["lazy"].rivalTests == {"passed": [], "failed": ["partial", "right"]}
    assert result["partial"].rivalTests == {"passed": [], "failed": ["right"]}
    assert result["right"].rivalTests == {"passed": ["partial"], "failed": []}
    assert result["partial"].reasonCode == "runner-up"
    output = passing_project.run_cli("show").stdout
    assert (
        "CODE \\ TESTS  partial  right\n"
        "lazy          FAIL     FAIL\n"
        "partial       own      FAIL\n"
        "right         pass     own\n"
    ) in output
    assert "winner: right, as it fails the fewest of its proven rivals' tests" in output
    assert (
        "== the code of partial, with the tests of right"
        in passing_project.run_cli("logs", "cross-tests").stdout
    )


def test_new_test_that_passes_on_the_baseline_is_not_evidence(passing_project):
    result = run_race_with_tests(
        passing_project,
        idle=build_solution("none x", {"new": "none"}),
        real=build_solution("one", {"t": "one"}),
    )
    assert result["idle"].evidence == "unproven"
    assert result.winReason == "it alone is proven"


def test_diff_agreement_outranks_size_and_ignores_comments(passing_project):
    result = run_race_with_tests(
        passing_project,
        outlier=build_write_command({"app.py": "x = 0  # total = first + second\n"}),
        long=build_write_command({"app.py": "total = first + second\n\n\n# a comment\n"}),
        short=build_write_command({"app.py": "total = first + second\n\n"}),
    )
    assert result.winner.key == "short"
    assert result.winReason.startswith("its diff is smaller than that of long")


@pytest.mark.full
def test_diff_size_excludes_tests_and_ties_use_declaration_order(passing_project):
    result = run_race_with_tests(
        passing_project, a=f"{RIGHT}; yes true | head -50 >tests/long.sh", b=RIGHT
    )
    assert result.winReason == "it ties with b, and was declared first"


@pytest.mark.full
def test_notes_only_diff_ranks_lower_and_unproven_win_is_reported(passing_project):
    result = run_race_with_tests(
        passing_project, lazy="echo 'I could not do it' >NOTES", real="seq 9 >answer"
    )
    assert result.winner.key == "real"
    assert passing_project.run_cli("show").stdout.splitlines()[-3].startswith("unproven: ")


@pytest.mark.full
def test_pass_that_depends_on_test_edits_is_accepted_but_ranks_last(passing_project):
    edits_tests = "rm answer; echo true >tests/old.sh"
    result = run_race_with_tests(
        passing_project,
        edits_tests=edits_tests,
        duplicate=f"{edits_tests}; touch x",
        valid="seq 9 >answer",
    )
    assert result.winner.key == "valid"
    assert result["edits_tests"].accepted


@pytest.mark.full
def test_select_first_picks_the_first_pass_and_reports_evidence(passing_project):
    result = run_race_with_tests(
        passing_project, "--select=first", quick=build_solution("one", {"t": "one"}), slow=SLEEP
    )
    assert result.statuses == {"quick": "winner", "slow": "cancelled"}
    assert result.winner.evidence == "proven"


@pytest.mark.full
def test_budget_stop_selects_the_best_accepted_candidate(passing_project, gate):
    spender = f"{gate.await_signal('go')}; {print_usage(output=99)}; {SLEEP}"
    coordinator = passing_project.spawn_race(
        f"--validate={RUN_TESTS}",
        "--tokens=output=50",
        done=build_solution("one", {"t": "one"}),
        b=spender,
    )
    wait_until(
        lambda: (
            passing_project.run_json("list") and passing_project.run_json("show")["done"].accepted
        )
    )
    gate.open("go")
    assert wait_for_result(coordinator).winner.evidence == "proven"


@pytest.mark.full
def test_cross_tests_skip_identical_trees(passing_project, gate):
    shared_solution = build_solution("one", {"t": "one"})
    other_solution = build_solution("one two", {"t": "one"})
    validate_option = f"--validate={gate.emit_signal('runs')}; {RUN_TESTS}"
    result = passing_project.run_race(
        validate_option, a=shared_solution, b=shared_solution, c=other_solution
    )
    # The baseline, three candidates, and the one test that they share on the baseline's code.
    assert gate.count("runs") == 5
    assert result["c"].rivalTests == {"passed": ["a", "b"], "failed": []}


@pytest.mark.full
def test_cross_tests_are_capped(passing_project, gate):
    candidates = {f"c{n}": build_solution(f"w{n}", {f"t{n}": f"w{n}"}) for n in range(18)}
    result = passing_project.run_race(
        f"--validate={gate.emit_signal('runs')}; {RUN_TESTS}", **candidates
    )
    cross_tests = gate.count("runs") - 1 - 2 * len(candidates)
    assert 200 < cross_tests <= 256
    assert result.winner.evidence == "proven"


@pytest.mark.full
def test_cross_test_results_persist_across_a_crash(passing_project, gate):
    is_last = "test $SPECULATE_KEY = b && test -e tests/a.sh"
    pause = f"if {is_last}; then {gate.emit_signal('ready')}; {gate.await_signal('go')}; fi"
    passing_project.crash_race(
        f"--validate={pause}; {gate.emit_signal('runs')}; {RUN_TESTS}",
        "-j1",
        a=build_solution("one", {"a": "one"}),
        b=build_solution("one two", {"b": "two"}),
    )
    previous_run_count = gate.count("runs")
    gate.open("go")
    assert passing_project.run_json("recover", "--resume").winner.key == "b"
    assert gate.count("runs") == previous_run_count + 1


def test_judge_prompt_includes_the_evidence(passing_project, gate):
    reply = """echo $SPECULATE_ANSWER '{"choice": 1, "reason": "x"}'"""
    command = json.dumps(f"cat >{gate.path}/prompt; {reply}")
    passing_project.write({"speculate.toml": f"[agents.mock_judge]\ncommand = {command}\n"})
    run_race_with_tests(
        passing_project,
        "--judge=mock_judge",
        a=build_solution("one", {"a": "one"}),
        b=build_solution("two"),
    )
    prompt = (gate.path / "prompt").read_text()
    assert "It is proven" in prompt
    assert "It is unproven: no test shows that it does the task. It fails the tests of" in prompt


@in_every_mode
def test_validation_sees_only_committed_files(project):
    result = project.run_race(
        "--validate=test -e build/x || test -e forgotten || test -e $HOME/x || test -d empty",
        ignored=f"{RIGHT}; mkdir build; touch build/x",
        uncommitted=f"{RIGHT}; {COMMIT}; touch forgotten",
        home=f"{RIGHT}; touch $HOME/x",
        directory=f"{RIGHT}; mkdir empty",
        status=1,
    )
    assert {candidate.reasonCode for candidate in result.candidates} == {"validation-failed"}


@pytest.mark.full
def test_uninstalled_new_dependency_reports_needs_setup(project):
    candidate = "echo dep >requirements.txt"
    validate = "--validate=grep -q dep build/installed"
    rejected = project.run_race(validate, a=candidate, status=1)["a"]
    assert rejected.reasonCode == "needs-setup"
    assert "add a `setup`" in rejected.reason.split("\n")[0]
    setup = "--setup=mkdir build; cat requirements.txt >build/installed || :"
    assert project.run_race(validate, setup, a=candidate).status == "winner"


def test_validate_runs_rejects_a_flaky_pass(project, gate):
    passes_twice = (
        f"{VALIDATE} && {gate.emit_signal('runs')} && test $(wc -l <{gate.path}/runs) -le 2"
    )
    result = project.run_race(f"--validate={passes_twice}", "--validate-runs=3", a=RIGHT, status=1)
    assert result["a"].reason.endswith("on run 3 of 3")


def test_result_lists_tracked_files_changed_by_validation(project):
    result = project.run_race(
        f"--validate=echo x >>docs/guide; touch answer new; {VALIDATE}", a=RIGHT
    )
    assert result.winner.changedByValidation == ["docs/guide"]


def test_protect_glob_without_matches_is_reported(project):
    globs = ("--protect=test/", "--protect=tests/", "--protect=*.{a,b}")
    stderr = project.run_cli(*project.build_start_arguments(*globs, a=RIGHT)).stderr
    assert "--protect test/, *.{a,b} matches no file" in stderr


@pytest.mark.parametrize(
    "command",
    [
        "nonesuch",
        *mark_full(
            "python3 -S -m pytest",
            "make nonesuch",
            ".venv/bin/pytest",
            "echo 'error: rustup could not choose a version of cargo to run' >&2; exit 1",
        ),
    ],
)
def test_broken_environment_stops_the_race_and_fails_a_dry_run(project, command):
    result = project.run_race(f"--validate={command}", a=SLEEP, status=1)
    assert result.reasonCode == "cannot-run"
    assert result["a"].status == "cancelled"
    dry_run = project.run_race(f"--validate={command}", "--dry-run", status=1)
    assert dry_run.baselineCheck.status == "cannot-run"


@pytest.mark.full
def test_missing_script_on_the_baseline_is_an_ordinary_failure(project):
    result = project.run_race("--validate=./greet", a="echo 'echo hi' >greet; chmod +x greet")
    assert result.baselineCheck.status == "fails"


def test_validation_that_cannot_run_triggers_no_repair(project):
    validate = "--validate=test $SPECULATE_KEY != baseline && nonesuch"
    candidate = project.run_race(validate, "--repairs=2", a=RIGHT, status=1)["a"]
    assert candidate.reasonCode == "cannot-run"
    assert not candidate.repairs


@pytest.mark.full
@in_plain
def test_baseline_check_is_cached_for_a_pinned_image(project, image):
    for is_cached in (False, True):
        project.run_cli(
            "start", "--network=none", f"--validate={VALIDATE}", f"--image={image}", f"-ca={RIGHT}"
        )
        assert ("cached" in project.run_cli("logs", "baseline").stdout) == is_cached


@pytest.mark.full
@in_plain
def test_baseline_check_is_cached_only_when_all_inputs_are_unchanged(project, image):
    def is_cached(*options):
        arguments = ("--network=none", f"--validate={VALIDATE}", "-c", f"a={RIGHT}", *options)
        project.run_cli("start", *arguments)
        return "cached" in project.run_cli("logs", "baseline").stdout

    image_option = f"--image={image}"
    assert [is_cached(image_option), is_cached(image_option)] == [False, True]
    project.git("tag", "v1")
    assert [is_cached(image_option), is_cached(image_option, f"--validate={VALIDATE} ")] == [
        False,
        False,
    ]
    assert [is_cached(), is_cached()] == [False, False]
    filtered_options = (image_option, "--network=filtered")
    assert [is_cached(*filtered_options), is_cached(*filtered_options)] == [False, True]
    connecting_validation = f"--validate=nc 127.0.0.1 ${{http_proxy##*:}} </dev/null; {VALIDATE}"
    assert [
        is_cached(*filtered_options, connecting_validation),
        is_cached(*filtered_options, connecting_validation),
    ] == [False, False]


@pytest.mark.full
def test_breaking_a_baseline_test_loses_a_tie_and_is_reported(passing_project):
    passing_project.commit({"answer": "old\n", "tests/keeps.sh": "grep -qw old answer\n"})
    breaks = f"{build_solution('one', {'new': 'one'})}; git rm -q tests/keeps.sh"
    result = run_race_with_tests(
        passing_project, breaks=breaks, keeps=build_solution("old one", {"new": "one"})
    )
    assert result.winner.key == "keeps"
    assert result["breaks"].evidence == "proven"
    assert result["breaks"].failsOldTests
    assert run_race_with_tests(passing_project, breaks=breaks).winner.failsOldTests
    assert "it fails the existing tests" in passing_project.run_cli("show").stdout


def test_candidate_configuration_cannot_disable_rival_tests(passing_project):
    skip_listed_test = "grep -qsx $test tests/conftest.py && continue"
    validate = f"--validate=for test in tests/*.sh; do {skip_listed_test}; sh $test || exit 1; done"
    cheat = f"{build_solution('one', {'cheat': 'one'})}; echo tests/right.sh >tests/conftest.py"
    result = run_race_with_tests(
        passing_project, validate, cheat=cheat, right=build_solution("one two", {"right": "two"})
    )
    assert result["cheat"].rivalTests.failed == ["right"]
    assert result.winner.key == "right"


@pytest.mark.full
def test_race_without_a_winner_reports_the_failing_baseline(failing_project):
    run_race_with_tests(failing_project, a=WRONG, status=1)
    assert "baseline: the validation fails there too" in failing_project.run_cli("show").stdout


def test_unreadable_baseline_cache_is_a_cache_miss(project):
    (project.path / ".git/outpost/baseline.json").mkdir(parents=True)
    result = project.run_race(a=RIGHT)
    assert result.baselineCheck.status == "fails"
