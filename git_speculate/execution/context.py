"""The state that a task needs to run commands in a race's sandboxes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from git_speculate.config.options import Options
from git_speculate.execution.events import Events
from git_speculate.execution.journal import AttemptTransition, Journal
from git_speculate.execution.network import RaceNetwork
from git_speculate.execution.output import TaskLog
from git_speculate.execution.plan import Plan
from git_speculate.execution.pool import Pool
from git_speculate.execution.runtime import Runtime
from git_speculate.execution.sandboxes import SandboxManager
from git_speculate.gateway.allowed_hosts import LearnedHosts
from git_speculate.race.state import Attempt, Owner, Race, Reason
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.util.cancellation import CancellationToken
from git_speculate.util.redaction import Secrets, process_secrets
from git_speculate.workspaces.factory import WorkspaceFactory
from git_speculate.workspaces.workspace_sandbox import WorkspaceConfig


@dataclass(frozen=True)
class TaskContext:
    """The context of one task, such as the setup or a validation, in a race or in a trial.

    All tasks of a race share the thread-safe services. The last three fields belong to one task.
    """

    objects: ObjectStore
    plan: Plan
    runtime: Runtime
    race_id: str
    baseline: str
    secrets: Secrets
    events: Events
    network: RaceNetwork
    workspaces: WorkspaceFactory
    log: TaskLog
    token: CancellationToken[Reason]
    show_activity: Callable[[str], None] = lambda _: None  # receives the task's latest line

    @property
    def repo(self) -> Repository:
        return self.objects.repo

    @property
    def options(self) -> Options:
        return self.plan.options

    def write_log(self, text: str) -> None:
        self.log.write(self.secrets.redact_secrets(text))

    def with_cancellation(self, condition: Callable[[], Reason | None]) -> Self:
        """Return a copy that is also cancelled while `condition` returns a reason."""
        return replace(self, token=self.token.create_child(condition))


@dataclass(frozen=True, kw_only=True)
class RaceContext(TaskContext):
    """The context of a task in a running race, which can change the race through its journal."""

    journal: Journal
    local: LocalRace
    pool: Pool
    attempt_name: str = ""  # empty unless the task is an attempt

    @property
    def race(self) -> Race:
        return self.journal.race

    @property
    def attempt(self) -> Attempt:
        return self.race.get_attempt(self.attempt_name)

    @property
    def attempt_commit(self) -> str:
        """The attempt's latest commit, or the baseline if it has none."""
        return self.attempt.commit or self.baseline

    def with_log(self, name: str) -> Self:
        return replace(self, log=TaskLog(self.local.get_log_path(name)))

    def update_attempt[**P](
        self, step: str | None, transition: AttemptTransition[P], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Apply `transition` to the attempt, without saving. `step` names it in the history."""
        name = self.attempt_name
        self.journal.apply_transition(step and f"{name}: {step}", transition, name, *args, **kwargs)


def create_task_context(
    objects: ObjectStore,
    plan: Plan,
    runtime: Runtime,
    events: Events,
    token: CancellationToken[Reason],
    *,
    race_id: str,
    baseline: str,
    has_user_baseline: bool,
    owner: Owner,
    scratch_directory: Path,
    journal: Journal | None,
) -> TaskContext:
    """Create the services of a race, or of a trial if `journal` is None.

    Unless `has_user_baseline`, the baseline contains an agent's work, and gets only the network
    access that a candidate gets.
    """
    for account in runtime.account_descriptions:
        events.emit_message(account)
    options = plan.options
    learned_hosts = LearnedHosts(objects.repo.root, options, baseline, can_learn=has_user_baseline)
    network = RaceNetwork(runtime, options, learned_hosts, scratch_directory, journal, events)
    config = WorkspaceConfig(
        repo=objects.repo,
        options=options,
        race_id=race_id,
        baseline=baseline,
        scratch_directory=scratch_directory,
        platform=runtime.platform,
        provider_name=runtime.provider.name,
        sandboxes=SandboxManager(runtime, options, owner, journal, events, network, token),
        env=runtime.env,
        mounts=runtime.mounts,
    )
    secrets = Secrets(runtime.secrets, process_secrets)
    workspaces = WorkspaceFactory(config)
    log = TaskLog(scratch_directory / "log")
    return TaskContext(
        objects, plan, runtime, race_id, baseline, secrets, events, network, workspaces, log, token
    )
