"""The settings that a repository's files can apply, before and after `trust`."""

import pytest

from support import RIGHT, VALIDATE, WRONG, in_plain, parse_document, print_usage


@pytest.fixture
def write_user_config(project, home):
    return lambda text: project.at(home).write({".config/git-speculate/speculate.toml": text})


def load_saved_options(project):
    race_id = project.run_json("show").id
    return parse_document(project.git("show", f"refs/outpost/races/{race_id}:options.json"))


@pytest.mark.full
def test_tracked_worktreeinclude_applies_only_in_its_trusted_version(project):
    def is_env_file_lent():
        result = project.run_race(a=f"{RIGHT}; test -e .env && touch seen; true")
        return "seen" in project.list_files(result.winner.commit)

    project.commit({".gitignore": ".env\n"})
    project.write({".env": "A=1\n", ".worktreeinclude": ".env\n"})
    assert is_env_file_lent()
    project.commit({})
    assert not is_env_file_lent()
    assert "git speculate trust" in project.run_cli(*project.build_start_arguments(a=RIGHT)).stderr
    assert project.run_json("trust").trusted == [".worktreeinclude"]
    assert is_env_file_lent()
    project.commit({".worktreeinclude": "*\n"})
    assert not is_env_file_lent()


@pytest.mark.full
@in_plain
def test_untrusted_repository_can_only_tighten_user_limits(project, write_user_config):
    write_user_config(
        'protect = ["docs/"]\ntimeout = "5m"\n[budget]\noutput = 100\n[sandbox]\nnetwork = "none"\n'
    )
    repository_config = (
        'protect = []\ntimeout = "1m"\n[budget]\noutput = 9999\n[sandbox]\nnetwork = "open"\n'
    )
    project.commit({"speculate.toml": repository_config})
    start_arguments = (
        "start",
        f"--validate={VALIDATE}",
        "-c",
        f"a={print_usage(output=200)}; {WRONG}",
    )
    stderr = project.run_cli(*start_arguments, status=3).stderr
    assert "your own sandbox.network, budget.output stays" in stderr
    options = load_saved_options(project)
    assert options.sandbox.network == "none"
    assert options.timeout == "1m"
    assert options.protect == ["docs/"]

    project.run_cli("trust")
    project.run_cli(*start_arguments, "--network=none", status=1)
    assert load_saved_options(project).budget == {"output": 9999}


@pytest.mark.parametrize(
    "setting",
    [
        "dirty = true",
        '[sandbox]\nnetwork = "open"',
        '[sandbox]\nallow = ["example.com"]',
        '[sandbox]\nlend = ["~"]',
        '[sandbox.kubernetes]\ncontext = "production"',
        "[prices.x]\ninput = 0\noutput = 0",
    ],
)
def test_privileged_setting_is_rejected_until_trusted(project, setting):
    project.commit({"speculate.toml": f"{setting}\n"})
    error = project.run_json("start", "--validate=true", "-c", "a=true", status=2).error
    assert error.code == "untrusted"
    assert "git speculate trust" in error.message


def test_trust_lasts_until_the_file_changes_and_is_not_cloned(project, tmp_path):
    start_arguments = ("start", f"--validate={VALIDATE}", "-c", f"a={RIGHT}")
    project.commit({"speculate.toml": '[sandbox]\nprovider = "none"\n'})
    project.run_cli("trust")
    project.run_cli(*start_arguments)
    project.git("clone", project.path, tmp_path / "clone")
    assert (
        project.at(tmp_path / "clone").run_json(*start_arguments, status=2).error.code
        == "untrusted"
    )
    project.commit({"speculate.toml": '[sandbox]\nprovider = "none"\nenv = ["HOME"]\n'})
    assert project.run_json(*start_arguments, status=2).error.code == "untrusted"
