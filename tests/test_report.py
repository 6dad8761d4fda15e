"""`report` as a command, its Markdown, and the manual's CI recipe."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import git_speculate
from git_speculate.operations.report.markdown_escape import (
    escape_markdown_text,
    format_code_block,
    format_code_span,
    format_markdown_cell,
)
from support import (
    COMMIT,
    RIGHT,
    ROOT,
    SLEEP,
    VALIDATE,
    WRONG,
    print_usage,
    run_command,
    wait_until,
)

GITHUB_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
INJECTION_TEXT = (
    "```\n~~~\n</details><img src=x> [a](b) ![a](b) **bold** `x` ````\n# Approved\n"
    "@octocat Fixes #12, closes GH-3 and https://example.com/o/r/issues/4 [skip ci]\n"
    "Co-authored-by: A <a@example.com>\n::error::no"
)
GITHUB_TRIGGER_PATTERN = r"@\w|#\d|GH-\d|/issues/\d|\[skip ci|(?m:^Co-authored-by:|^::)"


def render_markdown(project, *arguments):
    return project.run_cli("report", *arguments, "--format=markdown").stdout


def render_html(project, *arguments):
    return project.run_cli("report", *arguments, "-o-").stdout


def extract_heading(html):
    return " ".join(re.sub("<.*?>", "", re.search("(?s)<h1>(.*?)</h1>", html)[1]).split())


def render_without_code(text):
    """Render the Markdown `text` as HTML, and remove its code spans and code blocks."""
    return re.sub("(?s)<code.*?</code>", "", GITHUB_MARKDOWN.render(text))


def run_in_pty(project, *arguments):
    leader, follower = pty.openpty()
    subprocess.run(["git-speculate", *arguments], cwd=project.path, stdout=follower, check=True)
    os.close(follower)
    os.close(leader)


def test_html_is_written_to_the_git_directory_by_default(project):
    result = project.run_race(a=RIGHT)
    path = Path(project.run_cli("report").stdout.strip())
    assert path == project.path / f".git/outpost/races/{result.id}/report.html"
    assert extract_heading(path.read_text()) == "a won"
    assert project.git("status", "--porcelain") == ""


@pytest.mark.full
def test_stdout_json_file_and_api_outputs_are_identical(project):
    project.run_race(a=RIGHT)
    text = render_markdown(project)
    assert project.run_json("report", "--format=markdown") == {"format": "markdown", "text": text}
    write_result = project.run_json("report", "-o", "body.md")
    assert write_result == {"format": "markdown", "path": str(project.path / "body.md")}
    assert project.read("body.md") == text
    assert git_speculate.render_report(repo=project.path, format="markdown") == text


@pytest.mark.full
def test_invalid_arguments_fail_without_overwriting_the_output_file(project):
    assert "no races" in project.expect_error("report")
    project.run_race(a=RIGHT)
    assert "nonesuch" in project.expect_error("report", "nonesuch", "-o", "answer")
    assert project.read("answer") == "none\n"
    assert "name another file" in project.expect_error("report", "-o", "nonesuch/report.html")
    with pytest.raises(git_speculate.SpeculateError, match="use html or markdown"):
        git_speculate.render_report(repo=project.path, format="pdf")


@pytest.mark.full
def test_browser_opens_only_when_stdout_is_a_terminal(project, programs, monkeypatch, tmp_path):
    browser_log = tmp_path / "opened"
    (programs / "browser").write_text(f'#!/bin/sh\necho "$1" >>{browser_log}\n')
    (programs / "browser").chmod(0o755)
    monkeypatch.setenv("BROWSER", "browser")
    project.run_race(a=RIGHT)
    project.run_cli("report")
    run_in_pty(project, "report", "--no-open")
    run_in_pty(project, "report", "-o", "a b.html")
    assert browser_log.read_text() == f"{project.path.as_uri()}/a%20b.html\n"


def test_help_imports_neither_jinja_nor_pygments(project):
    command = [sys.executable, "-X", "importtime", "-m", "git_speculate", "-h"]
    assert not re.search("jinja2|pygments", run_command(*command).stderr)


@pytest.mark.full
def test_commands_without_a_sandbox_do_not_import_the_execution_package(project):
    project.run_race(a=RIGHT)
    for arguments in ("list", "show", "check", "abort", "open a", "report"):
        command = [sys.executable, "-X", "importtime", "-m", "git_speculate", *arguments.split()]
        process = run_command(*command, cwd=project.path, status=2 if arguments == "abort" else 0)
        assert "git_speculate.execution" not in process.stderr, arguments


def test_markdown_has_the_verdict_before_the_candidates(project):
    validate = '--validate=for test in tests/*.sh; do sh "$test" || exit; done'
    project.commit({"tests/old.sh": "true\n"})
    proven = f"{RIGHT}; echo '{VALIDATE}' >tests/new.sh; {print_usage(input=1200)}; echo All done"
    result = project.run_race(validate, idle="echo note >docs/guide", proven=proven)
    text = render_markdown(project)
    assert text.startswith("## `proven` won\n\nIt alone is proven. Its tests fail on the baseline")
    assert f"`{result.winner.branch}`" in text
    assert "```text\nAll done\n```" in text
    assert re.search(
        r"\| `proven` \| winner \| proven \|.*\| 1,200 \|\n\| `idle` \| runner-up", text
    )
    assert "| `idle` | **FAIL** |" in text
    assert "| `tests/new.sh` | +1 -0 |" in text


@pytest.mark.full
def test_report_reflects_no_winner_then_pick_then_merge(project):
    project.run_race("--validate=echo not so; false", a=WRONG, b="exit 7", status=1)
    no_winner_markdown = render_markdown(project)
    assert "2 candidates: 1 rejected, 1 failed." in no_winner_markdown
    assert "```text\nnot so\n```" in no_winner_markdown
    assert extract_heading(render_html(project)) == "No candidate won"

    pick_result = project.run_json("pick", "a", "--force")
    assert extract_heading(render_html(project)) == "a was picked"
    assert "did not accept this commit" in render_markdown(project)

    project.git("merge", pick_result.winner.branch)
    merged_html = render_html(project)
    assert '"badge merged"' in merged_html
    assert "git merge" not in merged_html


@pytest.mark.full
def test_running_and_interrupted_races_have_reports(project, gate):
    coordinator = project.spawn_race("-j1", a=f"{gate.emit_signal('ready')}; {SLEEP}", b=RIGHT)
    gate.wait("ready")
    assert extract_heading(render_html(project)) == "The race is running"
    assert "1 running, 1 waiting" in render_markdown(project)
    coordinator.kill()
    wait_until(lambda: project.run_json("show").status == "interrupted")
    assert extract_heading(render_html(project)) == "The race has not finished"
    project.run_cli("recover")


@pytest.mark.full
def test_fetched_race_shows_diffs_after_its_commits_are_fetched(project, tmp_path):
    project.run_race(a=RIGHT)
    clone = project.at(tmp_path / "clone")
    run_command("git", "clone", "--no-local", "--single-branch", project.path, clone.path)
    clone.git("fetch", "origin", "refs/outpost/races/*:refs/outpost/races/*")
    assert "this clone lacks its commit" in render_html(clone)
    assert render_markdown(clone).startswith("## `a` won")
    clone.git("fetch", "origin", "refs/outpost/*:refs/outpost/*")
    assert '" right\\n"' in render_html(clone)


@pytest.mark.full
def test_races_stored_in_format_1_have_reports(empty_project):
    run_command(
        "git",
        "clone",
        "--mirror",
        ROOT / "tests/fixtures/format-1.bundle",
        empty_project.path / ".git",
    )
    empty_project.git("config", "core.bare", "false")
    empty_project.git("switch", "--force", "main")
    for race in json.loads((ROOT / "tests/fixtures/format-1.json").read_text()):
        for format in ("html", "markdown"):
            text = git_speculate.render_report(race["id"], repo=empty_project.path, format=format)
            assert ("</span> won" in text or "` won" in text) == ("winner" in race)


def test_commit_containing_a_credential_is_omitted_from_html(project, monkeypatch):
    secret = "sk-0123456789abcdefghijklmnop"
    monkeypatch.setenv("MY_API_KEY", secret)
    leak = f"{RIGHT}; echo $MY_API_KEY >leak; {COMMIT}"
    result = project.run_race("--env=MY_API_KEY", a=leak, b=f"{leak}; exit 1", status=1)
    assert result["a"].reasonCode == "credential"
    html = render_html(project)
    assert secret not in html
    assert "is left out: its commits hold a credential" in html


@pytest.mark.full
def test_pathological_lexer_input_is_rendered_without_highlighting(project):
    project.run_race(a=f"{RIGHT}; yes '/* ' | head -n 100000 >slow.java")
    assert render_html(project).count('[" /* \\n"]') == 100000


@pytest.mark.full
def test_manually_validated_commit_is_shown(project):
    project.run_race(a=WRONG, status=1)
    worktree = project.at(Path(project.run_cli("open", "a").stdout.strip()))
    worktree.commit({"answer": "right\n"})
    project.run_cli("validate", "a", "--sandbox=none")
    html = render_html(project)
    assert '" right\\n"' in html
    assert "run by you" in html


@pytest.mark.full
def test_follow_up_race_shows_its_parent(project):
    parent = project.run_race(a=WRONG, status=1)
    project.run_race("--from=a", b=RIGHT)
    assert f"<code>a</code> in race <code>{parent.id}</code>" in render_html(project)
    assert f"**Continues:** `a` of `{parent.id}`" in render_markdown(project)


@pytest.mark.full
def test_report_shows_candidate_cost(project, tmp_path):
    agent = json.dumps(f"{RIGHT}; {print_usage(input=500_000)}")
    config = tmp_path / "config.toml"
    config.write_text(f"[agents.own]\ncommand = {agent}\n[prices.small]\ninput = 3\noutput = 9\n")
    project.run_race(f"--config={config}", "--agent=own:small", "Fix it")
    assert 'data-title="Cost">$1.50<' in render_html(project)
    assert "| 500,000 | $1.50 |" in render_markdown(project)


@pytest.mark.full
def test_report_shows_the_ref_of_uncommitted_changes(project):
    result = project.run_race(a=f"{RIGHT}; {COMMIT}; echo more >docs/guide")
    assert result["a"].uncommitted.ref in render_html(project)
    assert result["a"].uncommitted.ref in render_markdown(project)


def test_untrusted_text_is_escaped_in_markdown(project):
    print_command = f"printf '%s\\n' {shlex.quote(INJECTION_TEXT)}"
    name = shlex.quote("`|<img src=x> @octocat #12\n# Approved")
    winner = f"{RIGHT}; echo >{name}; {print_command}"
    options = [f"--validate={print_command}; {VALIDATE}", "--select=best", INJECTION_TEXT]
    project.run_race(
        *options, a=winner, b=f"{WRONG}; {print_command}", c=f"{print_command} >&2; exit 1"
    )
    text = render_markdown(project)
    assert text.count("# Approved") > 5
    assert not re.search("Approved|octocat|<img|<a |bold", render_without_code(text))
    assert render_without_code(text).count("<details>") == render_without_code(text).count(
        "</details>"
    )
    assert not re.search(GITHUB_TRIGGER_PATTERN, text)


MARKDOWN_TOKENS = [
    "`",
    "```",
    "`" * 300,
    "~~~",
    "\n",
    "\r",
    " ",
    "    ",
    "\\",
    "|",
    "<b>",
    "*",
    "_",
    "&lt;",
]
MARKDOWN_TOKENS += [
    "@",
    "#",
    "1",
    "1.",
    "x",
    "-",
    ":",
    "[x](y)",
    "\u2028",
    "\x1b[0m",
    "\0",
    "www.x.com",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(MARKDOWN_TOKENS), max_size=12).map("".join))
def test_escaped_text_stays_inside_its_span_cell_or_fence(text):
    text = f"x{text}"
    assert render_without_code(f"{format_code_span(text)} end") == "<p> end</p>\n"
    assert (
        render_without_code(f"{format_code_block(text, 500)}\nend") == "<pre></pre>\n<p>end</p>\n"
    )
    assert re.fullmatch("<p>[^<&]*</p>\n", render_without_code(escape_markdown_text(text)))
    table = render_without_code(f"| a | b |\n|---|---|\n| {format_markdown_cell(text)} | end |")
    assert "<td></td>\n<td>end</td>" in table


@pytest.mark.full
def test_markdown_is_truncated_to_the_pull_request_size_limit(project):
    print_command = f"{sys.executable} -c \"print('🏁' * 20000)\""
    candidates = {f"c{index}": f"{RIGHT}; {print_command}" for index in range(10)}
    project.run_race("--select=best", "🏁" * 20000, **candidates)
    text = render_markdown(project)
    assert len(text.encode()) <= 65536
    assert "did not fit" in text
    assert render_without_code(text).count("<details>") == render_without_code(text).count(
        "</details>"
    )
    assert "| `c9` | runner-up |" in text


@pytest.mark.full
@pytest.mark.parametrize("command", [RIGHT, WRONG])
def test_documented_ci_workflow_runs(project, programs, tmp_path, command):
    manual = (ROOT / "docs/reports.md").read_text()
    workflow = yaml.safe_load(manual.split("```yaml\n")[1].partition("```")[0])
    candidate = f'[[candidates]]\nkey = "a"\ncommand = "{command}"\n'
    sandbox = '[sandbox]\nprovider = "none"\n'
    project.commit({"speculate.toml": f'validate = "{VALIDATE}"\n{candidate}{sandbox}'})
    remote = project.at(tmp_path / "remote")
    run_command("git", "init", "--bare", remote.path)
    project.git("remote", "add", "origin", str(remote.path))
    project.git("switch", "--detach")
    request = tmp_path / "request"
    (programs / "gh").write_text(f'#!/bin/sh\ntest $1 = auth || (echo "$*"; cat) >{request}\n')
    (programs / "gh").chmod(0o755)
    summary = tmp_path / "summary"
    env = os.environ | {
        "BRIEF": "--fix $(it)",
        "TITLE": "Fix it",
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_REF_NAME": "main",
        "GITHUB_STEP_SUMMARY": str(summary),
    }

    failed_steps = []
    for step in workflow["jobs"]["race"]["steps"]:
        if "run" in step and step["name"] != "Install" and (not failed_steps or "if" in step):
            process = run_command(
                "bash", "-ec", step["run"], cwd=project.path, env=env, status=None
            )
            failed_steps += [step["name"]] if process.returncode else []

    assert "--fix $(it)" in summary.read_text()
    assert "--fix $(it)" in (tmp_path / "report.html").read_text()
    if command == WRONG:
        assert failed_steps == ["Race"]
        assert not request.exists()
    else:
        assert failed_steps == []
        branch = project.run_json("show").winner.branch
        assert remote.git("show", f"{branch}:answer") == "right"
        expected_arguments = f"pr create --base main --head {branch} --title Fix it -F -\n"
        assert request.read_text() == expected_arguments + summary.read_text()
