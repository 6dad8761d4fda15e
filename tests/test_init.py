"""The `init` and `doctor` commands."""

import json
import shutil
import tomllib

import pytest

import git_speculate
from support import RIGHT, in_layered, in_plain

PYTEST = ".venv/bin/python -m pytest -q"
COPY_NODE = "COPY --from=docker.io/library/node:26-slim /usr/local/ /opt/node/"
PYPROJECT = {"pyproject.toml": "[project.optional-dependencies]\ntest = []\n"}


def build_package_json(**scripts):
    return json.dumps(
        {"name": "x", "version": "1.0.0", "scripts": {"test": "node t.js", **scripts}}
    )


def run_init(project, files):
    """Commit `files`, run `init` and return the parsed speculate.toml."""
    project.commit(files)
    project.run_cli("init")
    return tomllib.loads(project.read("speculate.toml"))


def write_script(directory, name, body):
    (directory / name).write_text(f"#!/bin/sh\n{body}\n")
    (directory / name).chmod(0o755)


def run_doctor(project, *options, status):
    """Run `doctor`, assert that it exits with `status`, and return its checks by name."""
    checks = project.run_json("doctor", "--network=none", *options, status=status).checks
    return {check.name: check for check in checks}


@pytest.mark.parametrize(
    ("files", "setup", "validate"),
    [
        (PYPROJECT, "pip install pytest -e '.[test]'", PYTEST),
        (PYPROJECT | {"uv.lock": ""}, "uv sync", PYTEST),
        (PYPROJECT | {"poetry.lock": ""}, "poetry install", "poetry run pytest -q"),
        (PYPROJECT | {"pdm.lock": ""}, "pdm sync", "pdm run pytest -q"),
        (
            {"package.json": build_package_json(prepare="husky"), "package-lock.json": ""},
            "npm ci",
            "npm test",
        ),
        ({"package.json": build_package_json(), "pnpm-lock.yaml": ""}, "pnpm install", "pnpm test"),
        (
            {"package.json": build_package_json(), "yarn.lock": "__metadata:"},
            "--immutable",
            "yarn test",
        ),
        ({"package.json": build_package_json(), "bun.lock": ""}, "bun install", "bun run test"),
        ({"go.mod": "", "go.sum": ""}, "go mod download", "go test ./..."),
        ({"Cargo.toml": "", "Cargo.lock": ""}, "cargo fetch", "cargo test"),
    ],
)
def test_init_detects_setup_command_and_inputs(project, files, setup, validate):
    config = run_init(project, files)
    assert setup in config["setup"]
    assert config["validate"] == validate
    assert config["setup_inputs"] == list(files)


@pytest.mark.parametrize(
    ("files", "validate"),
    [
        ({"pom.xml": "", "mvnw": ""}, "./mvnw --batch-mode test"),
        ({"build.gradle.kts": ""}, "gradle --no-daemon test"),
        ({"Gemfile": "", "spec/a_spec.rb": ""}, "bundle exec rspec"),
        ({"pyproject.toml": "[tool.hatch.envs.default.scripts]\ntest = 'x'"}, "hatch run test"),
        ({"environment.yml": "name: lab\n"}, "conda run -n lab python -m pytest -q"),
        ({"package.json": "not JSON", "Makefile": "check: all\n"}, "make check"),
        ({"package.json": '{"scripts": {"test": "echo no test specified"}}'}, None),
    ],
)
def test_init_detects_validation_command(project, files, validate):
    assert run_init(project, files).get("validate") == validate


@pytest.mark.parametrize(
    "files",
    [
        {
            "package.json": build_package_json(),
            "packages/a/package.json": build_package_json(postinstall="tsc"),
        },
        {"package.json": build_package_json(), "binding.gyp": ""},
        {"package.json": '{"dependencies": {"own": "file:own"}}', "yarn.lock": ""},
        {"setup.py": ""},
        {"pyproject.toml": "[build-system]\nbuild-backend = 'maturin'\n", "uv.lock": ""},
        {"pyproject.toml": "[tool.hatch.build.hooks.custom]\n"},
        {"pyproject.toml": "[tool.uv.sources]\nown = { path = 'own' }\n", "uv.lock": ""},
        {"requirements.txt": "./own\n"},
    ],
)
def test_init_omits_setup_inputs_when_setup_builds_the_project(project, files):
    config = run_init(project, files)
    assert "setup" in config
    assert "setup_inputs" not in config


@pytest.mark.full
@in_layered
def test_generated_npm_config_never_validates_a_stale_build(project):
    files = {
        "package.json": build_package_json(prepare="mkdir -p build && cp source.js build"),
        "source.js": "exports.a = 1\n",
        "t.js": "require('assert').equal(require('./build/source.js').a, 2)\n",
    }
    run_init(project, files)
    result = project.run_json(
        *("start", "--network=none", "--fresh", "--select=best"),
        *("-c", "right=sed -i s/1/2/ source.js"),
        *("-c", "broken=echo 'exports.a = 2' >build/source.js; echo '(' >source.js"),
    )
    assert result.statuses == {"right": "winner", "broken": "rejected"}


@pytest.mark.full
@in_plain
def test_generated_cmake_config_runs_a_race(project):
    add_test = 'add_test(NAME t COMMAND grep -qx right "${CMAKE_SOURCE_DIR}/answer")'
    cmake_lists = (
        f"cmake_minimum_required(VERSION 3.20)\nproject(x NONE)\nenable_testing()\n{add_test}\n"
    )
    if not shutil.which("cmake"):
        pytest.skip("cmake is missing")
    run_init(project, {"CMakeLists.txt": cmake_lists})
    assert project.run_json("start", "--network=none", "-c", f"a={RIGHT}").status == "winner"


def test_init_adds_only_agents_that_have_a_credential(project, programs, monkeypatch):
    write_script(programs, "codex", "")
    write_script(programs, "claude", "")
    monkeypatch.setenv("CODEX_API_KEY", "dummy-key-for-tests")
    process = project.run_cli("init", "--containerfile", "--hook")
    config = tomllib.loads(project.read("speculate.toml"))
    assert config["candidates"] == [{"agent": "codex"}]
    assert "left out claude" in process.stdout
    assert "@openai/codex" in project.read(config["sandbox"]["containerfile"])
    assert project.run_json("hook", "status").installed


def test_init_writes_valid_toml_for_characters_outside_the_basic_multilingual_plane(project):
    config = run_init(project, {"environment.yml": "name: \U00020bb7\n"})
    assert config["validate"] == "conda run -n \U00020bb7 python -m pytest -q"


@pytest.mark.parametrize(
    ("files", "image", "expected_line"),
    [
        (PYPROJECT, "python:3.15", COPY_NODE),
        ({"environment.yml": "name: lab\n"}, "python:3.15", COPY_NODE),
        ({"README": ""}, "node:26", "FROM docker.io/library/node:26"),
        ({"package.json": "{}", "yarn.lock": ""}, "node:26", "RUN npm install -g yarn"),
        (
            {"package.json": '{"packageManager": "pnpm@10.0.0"}'},
            "node:26",
            "RUN npm install -g corepack && corepack enable",
        ),
        ({"pom.xml": ""}, "maven:3", "RUN apt-get update && apt-get install -y libatomic1"),
    ],
)
def test_containerfile_targets_python_3_15_and_node_26(project, files, image, expected_line):
    project.commit(files)
    git_speculate.init_project(repo=project.path, containerfile=True)
    lines = project.read("speculate.Containerfile").splitlines()
    assert f"FROM docker.io/library/{image}" in lines
    assert expected_line in lines


def test_init_requires_force_to_overwrite_the_config(project):
    assert "hook install" in project.run_cli("init").stderr
    assert "--force" in project.expect_error("init")


@in_plain
def test_doctor_reports_a_hint_for_each_failed_check(project, programs, monkeypatch):
    write_script(programs, "claude", "")
    checks = run_doctor(project, status=0)
    assert "podman ran git version" in checks["sandbox"].detail
    assert "hook install" in checks["hook"].detail
    assert "ANTHROPIC_API_KEY" in checks["claude"].detail
    assert checks["validation"].status == "warning"

    project.write({"speculate.toml": '[[candidates]]\nagent = "claude"\n'})
    monkeypatch.setenv("CONTAINER_HOST", f"unix://{programs}/nothing")
    checks = run_doctor(project, status=1)
    assert checks["sandbox"].status == "failed"
    assert checks["claude"].status == "failed"
    assert checks["git"].status == "ok"


@pytest.mark.full
@in_plain
@pytest.mark.parametrize(
    ("options", "name", "expected"),
    [
        (["--validate=true"], "validation", "ok"),
        (["--validate=false"], "validation", "warning"),
        (["--validate=no-such-runner"], "validation", "failed"),
        (["--validate=true", "--setup=false"], "setup", "failed"),
    ],
)
def test_doctor_runs_setup_and_validation(project, options, name, expected):
    checks = run_doctor(project, *options, status=int(expected == "failed"))
    assert checks[name].status == expected


@pytest.mark.full
@in_plain
def test_doctor_reports_a_version_mismatch_between_host_and_sandbox(project, programs, tmp_path):
    (tmp_path / "manager").mkdir()
    (tmp_path / "manager/chosen").write_text("v22.1.0\n")
    write_script(programs, "node", f"cat {tmp_path}/manager/chosen 2>/dev/null || echo v18.0.0")
    checks = run_doctor(project, "--validate=node", status=1)
    assert "your shell has 22.1.0, and a sandbox 18.0.0" in checks["node"].detail
    checks = run_doctor(project, "--validate=node", f"--lend={tmp_path}/manager", status=0)
    assert checks["node"].detail == "22.1.0, as in your shell"


@pytest.mark.full
@in_plain
def test_doctor_starts_the_agent_cli_in_a_sandbox(project, programs, tmp_path, monkeypatch):
    (tmp_path / "needed").write_text("1.2.3\n")
    write_script(programs, "codex", f"cat {tmp_path}/needed")
    monkeypatch.setenv("CODEX_API_KEY", "dummy-key-for-tests")
    options = ["--network=host", "--agent=codex"]
    assert "does not start" in run_doctor(project, *options, status=1)["codex"].detail
    checks = run_doctor(project, *options, f"--lend={tmp_path}/needed", status=0)
    assert checks["codex"].detail.startswith("1.2.3 starts in a sandbox")
