"""`init`: generating a speculate.toml, and a Containerfile where one is needed."""

import shutil
import sys
import textwrap

import tomli_w
from msgspec import Struct

from git_speculate.agents.registry import BUILT_IN_AGENTS, resolve_agent
from git_speculate.operations.project_detection import NODE_IMAGE, ProjectProfile, detect_project
from git_speculate.repo.repository import Repository
from git_speculate.repo.trust import PROJECT_CONFIG_FILE
from git_speculate.util.errors import SpeculateError
from git_speculate.util.mounts import SANDBOX_HOME

_CONTAINERFILE_NAME = "speculate.Containerfile"
_CONFIG_TEMPLATE = """\
# Settings for `git speculate start`, whose options override them.

# Runs once a race, in a sandbox. Every candidate starts from its result.
{setup}

{setup_inputs}

# Exit status 0 accepts a candidate.
{validate}

# Paths that no candidate may add, change or delete.
# protect = ["tests/"]

# Limits on a whole race.
# [budget]
# attempts = 3
# output = 200_000
"""
_INPUTS_COMMENT = (
    "# The result is reused until one of these changes. Add every file that setup reads.\n"
)
_NO_INPUTS_COMMENT = """\
# This setup may build from the sources, so it runs again for each commit that is validated.
# Setting setup_inputs would have the tests run on an old build."""
_SANDBOX_SECTION = f"""
[sandbox]
# Built on first use, and again when it changes.
containerfile = "{_CONTAINERFILE_NAME}"
"""
_NO_CANDIDATES_COMMENT = """
# No agent is installed with a credential. Name each one that should race:
# [[candidates]]
# agent = "claude"
"""
# The downloads of `setup` persist only under HOME or in the workspace.
_IMAGE_VARIABLES = frozendict(
    Rust=f"CARGO_HOME={SANDBOX_HOME}/.cargo",
    Go=f"GOPATH={SANDBOX_HOME}/go",
    Ruby=f"GEM_HOME={SANDBOX_HOME}/.gem BUNDLE_APP_CONFIG={SANDBOX_HOME}/.bundle",
)


class InitResult(Struct):
    """The result of `init`. `left_out` maps each other installed agent to why it was omitted."""

    files: list[str]
    language: str | None
    agents: list[str]
    validate: str | None = None
    left_out: dict[str, str] = {}


def write_initial_config(
    repo: Repository, *, containerfile: bool | None, force: bool
) -> InitResult:
    if containerfile is None:
        containerfile = sys.platform != "linux"
    project = detect_project(repo)
    agents, omitted_agents = _find_usable_agents()
    files = {PROJECT_CONFIG_FILE: _render_config(project, agents, containerfile)}
    if containerfile:
        files[_CONTAINERFILE_NAME] = _render_containerfile(project, agents or ["claude", "codex"])
    for name in files:
        if (repo.root / name).exists() and not force:
            raise SpeculateError("usage", f"{name} exists; edit it, or replace it with --force")
    for name, text in files.items():
        (repo.root / name).unlink(missing_ok=True)  # it may be a tracked symbolic link
        (repo.root / name).write_text(text, encoding="utf-8")
    return InitResult(list(files), project.language, agents, project.validate, omitted_agents)


def _find_usable_agents() -> tuple[list[str], dict[str, str]]:
    """Return the installed agents that have a credential, and an error for each other one."""
    agents, errors = [], {}
    for name in filter(shutil.which, BUILT_IN_AGENTS):
        if name == "opencode":
            errors[name] = "only you can choose its model; add it as opencode:PROVIDER/MODEL"
            continue
        try:
            resolve_agent(name, {}).launch()
            agents.append(name)
        except SpeculateError as error:
            errors[name] = str(error)
    return agents, errors


def _render_config(project: ProjectProfile, agents: list[str], has_containerfile: bool) -> str:
    inputs = _format_setting("setup_inputs", project.setup_inputs, ["Makefile"])
    is_source_dependent = project.setup and project.setup_inputs is None
    text = _CONFIG_TEMPLATE.format(
        setup=_format_setting("setup", project.setup, "make deps"),
        setup_inputs=_NO_INPUTS_COMMENT if is_source_dependent else _INPUTS_COMMENT + inputs,
        validate=_format_setting("validate", project.validate, "make test"),
    )
    if has_containerfile:
        text += _SANDBOX_SECTION
    tables = [f"\n[[candidates]]\n{tomli_w.dumps({'agent': name})}" for name in agents]
    return text + ("".join(tables) or _NO_CANDIDATES_COMMENT)


def _format_setting(key: str, value: object, example: object) -> str:
    """Return the TOML that sets `key` to `value`, or without one, a comment with `example`."""
    text = tomli_w.dumps({key: value or example}).rstrip()
    return text if value else textwrap.indent(text, "# ")


def _render_containerfile(project: ProjectProfile, agents: list[str]) -> str:
    lines = [
        "# The sandbox's image. It is built without context, so it cannot COPY the project.",
        f"FROM docker.io/library/{project.image}",
    ]
    if project.image != NODE_IMAGE:  # the agents need Node.js
        lines.append(f"COPY --from=docker.io/library/{NODE_IMAGE}-slim /usr/local/ /opt/node/")
        lines.append("ENV PATH=$PATH:/opt/node/bin")
    if project.language == "Java":  # Node.js links to libatomic, which other images get with gcc
        lines.append("RUN apt-get update && apt-get install -y libatomic1")
    packages = " ".join(BUILT_IN_AGENTS[name].npm_package for name in agents)
    lines.append(f"RUN npm install -g {packages}")
    if project.image_setup:
        lines.append(f"RUN {project.image_setup}")
    if variables := _IMAGE_VARIABLES.get(project.language or ""):
        lines.append(f"ENV {variables}")
    return "\n".join(lines) + "\n"
