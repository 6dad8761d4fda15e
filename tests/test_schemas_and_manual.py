"""The JSON output and its schemas, and the manual's examples and links."""

import re
import sys
import tomllib

import jsonschema
import pytest

from support import (
    RIGHT,
    ROOT,
    VALIDATE,
    WRONG,
    in_plain,
    parse_document,
    print_quota,
    print_usage,
    run_command,
    run_on_first_attempt,
)


@pytest.fixture
def schemas(project):
    return project.run_json("schema")


def test_results_and_events_match_their_schemas(project, gate, schemas):
    report_activity = f"{print_usage(input=1)}; echo busy; {gate.await_signal('activity')}"
    candidates = {
        "a": f"{report_activity}; {run_on_first_attempt(print_quota())}; {RIGHT}",
        "b": WRONG,
    }
    coordinator = project.spawn(
        *project.build_start_arguments("--events", "--setup=true", **candidates)
    )
    start_events = []
    for line in coordinator.stdout:
        start_events.append(parse_document(line))
        if start_events[-1].type == "activity":
            gate.open("activity")
    assert coordinator.wait() == 4, coordinator.stderr.read()
    processes = [
        project.run_cli("resume", "--events"),
        project.run_cli("show", "--watch", "--events"),
        project.run_cli("resume", "nonesuch", "--events", status=2),
    ]
    streams = [start_events]
    streams += [list(map(parse_document, process.stdout.splitlines())) for process in processes]
    for event in (event for stream in streams for event in stream):
        jsonschema.validate(event, schemas.events)
        assert event.version == 1
    assert [(stream[0].type, stream[-1].type) for stream in streams] == [("race", "result")] * 3 + [
        ("error", "error")
    ]
    assert {event.type for event in streams[0]} == {
        "race",
        "progress",
        "candidate",
        "activity",
        "result",
    }

    result = project.run_json("show")
    jsonschema.validate(result, schemas.result)
    assert result == streams[1][-1].result | {
        "revision": project.git("rev-parse", f"refs/outpost/races/{result.id}")
    }
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(result | {"status": "nonesuch"}, schemas.result)


def test_errors_are_printed_as_json(project):
    assert project.run_json("show", "nonesuch", status=2).error.code == "not-found"
    assert project.run_json("start", "--nonesuch", status=2).error.code == "usage"


def find_code_blocks(language, *patterns):
    texts = (path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    blocks = [
        block.partition("```")[0] for text in texts for block in text.split(f"```{language}\n")[1:]
    ]
    assert blocks
    return blocks


def test_manual_config_examples_match_the_schema(schemas):
    for example in find_code_blocks("toml", "README.md", "docs/*.md"):
        settings = tomllib.loads(example)
        for task in settings.pop("tasks", []):
            del task["id"]
            jsonschema.validate(task, schemas.config)
        jsonschema.validate(settings, schemas.config)


@pytest.mark.full
@in_plain
def test_manual_python_and_ide_examples_run(project):
    project.write({"speculate.toml": '[sandbox]\nnetwork = "none"\n'})
    (example,) = find_code_blocks("python", "docs/python.md")
    assert run_command(sys.executable, "-c", example, cwd=project.path).stdout == "terse clean\n"

    candidate = f'[[candidates]]\ncommand = "grep -q dashes && {RIGHT}"\n'
    project.write(
        {"speculate.toml": f'validate = "{VALIDATE}"\n{candidate}[sandbox]\nnetwork = "none"\n'}
    )
    (tasks,) = find_code_blocks("json", "docs/scripting.md")
    for task in parse_document(tasks.replace("${input:brief}", "--dashes; and $(more)")).tasks:
        assert "next: git merge" in run_command(task.command, *task.args, cwd=project.path).stdout


@pytest.mark.full
@in_plain
def test_walkthrough_prints_its_documented_output(empty_project, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = "\n".join(find_code_blocks("sh", "docs/walkthrough.md"))
    output = run_command("sh", "-ec", f"exec 2>&1\n{script}", cwd=ROOT).stdout
    for block in find_code_blocks("console", "docs/walkthrough.md"):
        for line in mask_times_and_ids(block).splitlines():
            assert line in mask_times_and_ids(output)


def mask_times_and_ids(text):
    return re.sub(r" +", " ", re.sub(r"\b([0-9a-f]{8,10}|\d+(\.\d+)?s)\b", "X", text))


def test_manual_has_no_broken_links():
    broken_links = []
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target_path = page.parent / target if target else page
            if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
                broken_links.append(f"{page.name}: {target}#{anchor}")
    assert broken_links == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_development_page_names_only_existing_files_and_functions():
    page = (ROOT / "docs/development.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page)
    roots = (ROOT, ROOT / "git_speculate")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
    steps = re.findall(r"^\|.*\| (`.*\.py`) \| (`[\w.`, ]+`) \|$", page, re.MULTILINE)
    assert len(steps) > 10
    for files, functions in steps:
        source = "".join((roots[1] / path).read_text() for path in files[1:-1].split("`, `"))
        for function in functions[1:-1].split("`, `"):
            assert f"def {function.rpartition('.')[2]}(" in source, (files, function)
