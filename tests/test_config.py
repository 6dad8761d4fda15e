"""Loading and validating config files and briefs."""

import os

import pytest

from support import RIGHT, VALIDATE, mark_full

CONFIG = f'''\
brief = """
Shared é
"""
validate = """
true
{VALIDATE}
"""

[[candidates]]
key = "a"
command = "cat >brief; {RIGHT}"
brief = "Own"
'''
PRIVILEGED_SETTINGS = [
    'provider = "none"',
    'network = "host"',
    'env = ["HOME"]',
    'mounts = ["/:/host"]',
]


def get_received_brief(project, *options, **run_options):
    """Run a race, and return the size and text of the brief that its winner received."""
    commit = project.run_json("start", "--sandbox=none", *options, **run_options).winner.commit
    return project.git("cat-file", "-s", f"{commit}:brief"), project.git("show", f"{commit}:brief")


@pytest.mark.full
def test_bom_crlf_and_locale_do_not_change_the_brief(project):
    briefs = set()
    for encode in (str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")):
        project.write({"speculate.toml": encode(CONFIG), "task": encode("Shared é\n")})
        briefs |= {
            get_received_brief(project),
            get_received_brief(project, "-F", "task"),
            get_received_brief(project, "-F-", input=encode("Shared é\n").decode()),
        }
    briefs.add(get_received_brief(project, env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}))
    assert briefs == {("15", "Shared é\n\n\nOwn")}


def test_options_override_repository_config_which_overrides_user_config(project, home):
    project.at(home).write(
        {".config/git-speculate/speculate.toml": 'brief = "User"\n[sandbox]\nprovider = "none"\n'}
    )
    project.write({"speculate.toml": CONFIG, "other.toml": CONFIG[CONFIG.index("validate") :]})
    assert project.at(project.path / "docs").run_json("start").status == "winner"
    assert get_received_brief(project, "Option")[1] == "Option\n\nOwn"
    assert get_received_brief(project, "--config=other.toml")[1] == "User\n\nOwn"
    assert project.run_json("start", "-c", f"b={RIGHT}").statuses == {"b": "winner"}


@pytest.mark.parametrize(
    "setting",
    [
        *(f"[sandbox]\n{setting}" for setting in PRIVILEGED_SETTINGS),
        '[agents.x]\ncommand = "env"\nenv = ["HOME"]',
    ],
)
def test_repository_config_cannot_weaken_the_sandbox(project, setting):
    project.write({"speculate.toml": f"{CONFIG}{setting}\n"})
    error = project.run_json("start", status=2).error
    assert error.code == "untrusted"
    assert "--config speculate.toml" in error.message


def test_explicit_config_file_is_trusted(project):
    project.write({"speculate.toml": f'{CONFIG}[sandbox]\nprovider = "none"\nenv = ["LANG"]\n'})
    assert project.run_json("start", "--config=speculate.toml").status == "winner"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('valdate = "x"', "unknown key valdate; did you mean validate?"),
        ("attempts = 3", "unknown key attempts; it belongs under [budget]"),
        *mark_full(
            ('[budget]\nvalidate = "x"', "unknown key budget.validate; it belongs at the top"),
            ('[[candidates]]\nagnet = "x"', "unknown key candidates[0].agnet; did you mean agent?"),
        ),
        ('[budget]\noutput = "20k"', "budget.output must be a whole number"),
        *mark_full(
            ('protect = "tests"', "protect must be a list"),
            ('[candidates]\nagent = "claude"', "candidates must be written as [[candidates]]"),
            ("timeout = 90", 'timeout must be a duration in quotes, such as "30m"'),
        ),
        ('timeout = "1 hour"', "timeout: '1 hour' is not a duration"),
        *mark_full(
            (
                'timeout = "99999999999999w"',
                "timeout: 99999999999999w is over the limit of 100 years",
            ),
            ('protect = ["!"]', "protect: '!' is not a glob"),
            ("setup_inputs = ['tests\\']", "setup_inputs: 'tests\\\\' is not a glob"),
        ),
        ('select = "fastest"', "select must be one of auto, first, best"),
        *mark_full(
            (
                '[sandbox]\nnetwork = "off"',
                "sandbox.network must be one of filtered, open, none, host",
            )
        ),
        ("brief = “x”", "(at line 1, column 9)\n  'brief = \\u201cx\\u201d'"),
        *mark_full(('validate = "npm\N{NO-BREAK SPACE}test"', "validate: it has no-break spaces")),
        ("brief = 'x'".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_config_error_names_the_file_key_and_fix(project, text, message):
    project.write({"speculate.toml": text})
    stderr = project.expect_error("start")
    assert "speculate.toml" in stderr
    assert message in stderr


def test_empty_or_oversized_brief_is_rejected(project):
    assert "is empty" in project.expect_error(
        *project.build_start_arguments("-F", "/dev/null", a=RIGHT)
    )
    assert "over the limit of 1 MiB" in project.expect_error(
        *project.build_start_arguments("-F", "/dev/zero", a=RIGHT)
    )
