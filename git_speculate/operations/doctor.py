"""`doctor`: checks that a race can run on this machine, with a fix for each failure."""

import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from git_speculate.agents.registry import BUILT_IN_AGENTS
from git_speculate.config.options import Options
from git_speculate.execution.events import Events
from git_speculate.execution.plan import Plan
from git_speculate.execution.runtime import (
    Runtime,
    check_agent,
    describe_account,
    run_probe,
    start_runtime,
)
from git_speculate.execution.setup import open_trial
from git_speculate.operations.config_loading import get_user_config_path
from git_speculate.operations.plan_builder import build_plan_from_arguments
from git_speculate.operations.project_detection import detect_project
from git_speculate.race.events import Event, ProgressEvent
from git_speculate.race.result import BaselineCheck
from git_speculate.repo.hooks import get_guard_hook_status
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.trust import PROJECT_CONFIG_FILE
from git_speculate.util.cancellation import Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.text import truncate_line
from git_speculate.verdict.baseline import check_baseline
from git_speculate.workspaces.protocol import SandboxShell, WorkspaceRole

logger = get_logger(__name__)

FindingStatus = Literal["ok", "warning", "failed"]

# Only these run on the host, since their version commands are known to have no side effects.
_KNOWN_PROGRAMS = {
    *("python", "python3", "uv", "poetry", "pdm", "hatch", "tox", "pipenv", "conda", "pytest"),
    *("node", "npm", "pnpm", "yarn", "bun", "deno", "cargo", "rustc", "go", "ruby", "bundle"),
    *("java", "mvn", "gradle", "make", "cmake", "cc", "c++", "gcc", "clang", "php"),
}
_VERSION_ARGUMENTS = frozendict(go="version", java="-version")
_PROBE_TIMEOUT_SECONDS = 60
# The first word of a command, if the shell does not expand it.
_PROGRAM_NAME_PATTERN = re.compile(r"\s*([\w./+-]+)(?:[\s;|]|$)")


class Finding(Struct):
    """One check's result. A `warning` blocks no configured race. `detail` includes any fix."""

    name: str
    status: FindingStatus
    detail: str


class _VersionProbe(NamedTuple):
    version: str | None  # None if the program did not run; `output` then has the cause
    output: str


class _AgentProbes(NamedTuple):
    """The results of probing the agents in a sandbox, by agent name."""

    versions: dict[str, _VersionProbe]  # of built-in agents
    missing_programs: dict[str, str]  # of custom agents


def run_diagnostics(
    path: Path,
    settings: Mapping[str, object],
    config_file: Path | None,
    on_progress: Callable[[str], None],
) -> Iterator[Finding]:
    """Yield the findings for the checkout at `path`, skipping checks whose prerequisites failed."""
    repo = plan = runtime = None
    try:
        repo = Repository(path)
        repo.get_head_commit()
        yield Finding("git", "ok", f"{repo.git.read_text('version')}, in {repo.root}")
    except SpeculateError as error:
        repo = None
        yield Finding("git", "failed", str(error))
    root = repo.root if repo else path.resolve()

    try:
        plan = build_plan_from_arguments(root, settings, config_file)
        files = (get_user_config_path(), config_file or root / PROJECT_CONFIG_FILE)
        sources = ", ".join(str(file) for file in files if file.exists())
        yield Finding("config", "ok", sources or "none; `git speculate init` writes one")
    except SpeculateError as error:
        yield Finding("config", "failed", str(error))
    effective_plan = plan or Plan(Options())

    try:
        runtime = start_runtime(root, effective_plan, [], on_progress)
        exit_status, output = run_probe(runtime, "git version")
        if exit_status:
            message = "git does not run in the sandbox; add it to the image"
            raise SpeculateError("sandbox", f"{message}\n{output.strip()}")
        yield Finding("sandbox", "ok", f"{runtime.provider.name} ran {output.strip()}")
    except SpeculateError as error:
        runtime = None
        yield Finding("sandbox", "failed", str(error))

    probes = _AgentProbes({}, {})
    if repo and plan and runtime:
        yield from _check_workspace(repo, plan, runtime, probes, on_progress)
    for spec in _list_agent_specs(effective_plan.options):
        yield _check_agent(effective_plan, spec, runtime, probes)
    if repo and get_guard_hook_status(repo).installed:
        yield Finding("hook", "ok", "merges are guarded")
    elif repo:
        yield Finding("hook", "warning", "merges are not guarded; run `git speculate hook install`")


def _check_workspace(
    repo: Repository,
    plan: Plan,
    runtime: Runtime,
    probes: _AgentProbes,
    on_progress: Callable[[str], None],
) -> list[Finding]:
    """Check the setup, the project's programs and the validation, and populate `probes`."""

    def handle_event(event: Event) -> None:
        if isinstance(event, ProgressEvent) and not event.transient:
            on_progress(event.message)

    options, head = plan.options, repo.get_head_commit()
    findings = []
    try:
        with (
            Events(handle_event) as events,
            open_trial(ObjectStore(repo), plan, events, "doctor", head) as context,
        ):
            if options.setup:
                findings.append(Finding("setup", "ok", f"`{options.setup}` passes"))
            role = WorkspaceRole("baseline", "doctor")
            with context.workspaces.open_temporary_workspace(role, head) as workspace:
                for program in _list_project_programs(repo, options):
                    findings.append(_compare_versions(program, repo, workspace, runtime))
                _probe_agents(options, workspace, probes)
            if plan.validate or not options.validate.strip():
                message = "no command to try; set `validate`, or give --validate CMD"
                findings.append(Finding("validation", "warning", message))
            else:
                findings.append(_create_validation_finding(check_baseline(context)))
    except SpeculateError as error:
        name = "setup" if error.code == "setup" else "workspace"
        findings.append(Finding(name, "failed", str(error)))
    return findings


def _list_project_programs(repo: Repository, options: Options) -> list[str]:
    """Return the known, installed programs that the project or a command in `options` uses."""
    project = detect_project(repo)
    commands = [*project.programs, options.setup or "", options.validate, *options.services]
    words = dict.fromkeys(re.findall(r"[\w+./-]+", " ".join(commands)))
    return [word for word in words if word in _KNOWN_PROGRAMS and shutil.which(word)]


def _compare_versions(
    program: str, repo: Repository, shell: SandboxShell, runtime: Runtime
) -> Finding:
    host = _probe_host_version(program, repo.root)
    if host.version is None:
        return Finding(program, "warning", f"it does not run in your shell: {host.output}")
    sandbox = _probe_sandbox_version(program, shell)
    if sandbox.version == host.version:
        return Finding(program, "ok", f"{sandbox.version}, as in your shell")
    sandbox_version = sandbox.version or f"no working one ({sandbox.output})"
    detail = f"your shell has {host.version}, and a sandbox {sandbox_version}"
    if not runtime.platform.host_tools:
        return Finding(program, "warning", f"{detail}; put yours in the image if that matters")
    return Finding(program, "failed", f"{detail}; give it what it lacks with --lend or --env")


def _create_validation_finding(check: BaselineCheck) -> Finding:
    if check.status == "passes":
        return Finding("validation", "ok", "it passes on HEAD, in a sandbox")
    if check.status == "cannot-run":
        hint = "it cannot run in a sandbox; install what it needs with `setup`, or use --lend"
        return Finding("validation", "failed", f"{hint}\n{check.output}")
    hint = "it fails on HEAD; if it passes in your shell, give what it lacks with --lend or --env"
    return Finding("validation", "warning", f"{hint}\n{check.output}")


def _list_agent_specs(options: Options) -> list[str]:
    """Return the agents in `options`, or else the installed ones, or else the default ones."""
    specs = list(options.agent_names) or list(filter(shutil.which, BUILT_IN_AGENTS))
    return specs or ["claude", "codex"]


def _probe_agents(options: Options, shell: SandboxShell, probes: _AgentProbes) -> None:
    for name in dict.fromkeys(spec.partition(":")[0] for spec in _list_agent_specs(options)):
        if name in BUILT_IN_AGENTS:
            probes.versions[name] = _probe_sandbox_version(name, shell)
        agent = options.agents.get(name) if options.agent_names else None
        match = agent and _PROGRAM_NAME_PATTERN.match(agent.command)
        if match and _run_in_sandbox(f"command -v {match[1]}", shell)[0]:
            probes.missing_programs[name] = match[1]


def _check_agent(plan: Plan, spec: str, runtime: Runtime | None, probes: _AgentProbes) -> Finding:
    severity: FindingStatus = "failed" if plan.options.agent_names else "warning"
    try:
        (launch,) = check_agent(plan, spec, runtime)
    except SpeculateError as error:
        return Finding(spec, severity, str(error))
    name = spec.partition(":")[0]
    if program := probes.missing_programs.get(name):
        hint = "put it on your PATH or in the image, or give its directory with --lend"
        return Finding(spec, severity, f"a sandbox has no {program}; {hint}")
    if name not in BUILT_IN_AGENTS:
        return Finding(spec, "ok", "defined")
    account = f"uses {describe_account(launch)}"
    if not (probe := probes.versions.get(name)):
        return Finding(spec, "ok", account)
    if probe.version is None:
        hint = "give it what it lacks with --lend, or reinstall it"
        return Finding(spec, severity, f"it does not start in a sandbox; {hint}\n{probe.output}")
    return Finding(spec, "ok", f"{probe.version} starts in a sandbox, and {account}")


def _probe_host_version(program: str, checkout: Path) -> _VersionProbe:
    """Run `program` in `checkout`, where a version manager selects the project's version."""
    try:
        process = subprocess.run(
            [program, _VERSION_ARGUMENTS.get(program, "--version")],
            cwd=checkout,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return _VersionProbe(None, str(error))
    logger.debug("%s on the host: status %d", process.args, process.returncode)
    return _parse_version_output(process.returncode, process.stdout)


def _probe_sandbox_version(program: str, shell: SandboxShell) -> _VersionProbe:
    command = f"{program} {_VERSION_ARGUMENTS.get(program, '--version')} 2>&1"
    return _parse_version_output(*_run_in_sandbox(command, shell))


def _run_in_sandbox(command: str, shell: SandboxShell) -> tuple[int | None, bytes]:
    """Return the exit status of `command`, which is None after a timeout, and its output."""
    chunks: list[bytes] = []
    stop = Deadline(_PROBE_TIMEOUT_SECONDS).has_expired
    exit_status = shell.run(
        command, stdin="", env={}, on_output=lambda _, data: chunks.append(data), stop=stop
    )
    logger.debug("`%s` in a sandbox: status %s", command, exit_status)
    return exit_status, b"".join(chunks)


def _parse_version_output(exit_status: int | None, output: bytes) -> _VersionProbe:
    text = output.decode(errors="replace").strip()
    if exit_status is None:
        text = f"it timed out after {_PROBE_TIMEOUT_SECONDS}s\n{text}"
    if exit_status != 0:
        return _VersionProbe(None, truncate_line(text) or f"it ended with status {exit_status}")
    # Warnings come first, and often contain other version numbers.
    lines = [line for line in text.splitlines() if not re.search(r"(?i)warn|picked up|^!", line)]
    match = re.search(r"\d+(\.\d+)+", "\n".join(lines))
    return _VersionProbe(match[0] if match else truncate_line(text), text)
