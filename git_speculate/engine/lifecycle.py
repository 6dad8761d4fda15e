"""Owns a race from its first saved state to its result."""

import os
import resource
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from git_speculate.config.options import Budget
from git_speculate.engine.coordinator import Coordinator
from git_speculate.engine.results import build_checked_result, try_read_checkout
from git_speculate.engine.salvage import close_crashed_attempts, remove_sandboxes
from git_speculate.engine.watcher import get_withdrawal_directory
from git_speculate.execution.context import RaceContext, create_task_context
from git_speculate.execution.conversations import PARENT_CONVERSATION, get_conversation_directory
from git_speculate.execution.events import Events
from git_speculate.execution.journal import Journal
from git_speculate.execution.plan import Plan
from git_speculate.execution.pool import Pool
from git_speculate.execution.runtime import Runtime, start_runtime
from git_speculate.race.events import RaceEvent, ResultEvent
from git_speculate.race.result import HostSnapshot, SpeculationResult
from git_speculate.race.result_builder import build_race_result
from git_speculate.race.serialization import encode_options
from git_speculate.race.state import Ancestry, Race
from git_speculate.race.transitions.races import (
    assign_race_owner,
    create_race_state,
    get_replayable_keys,
    mark_race_finished,
    record_host_snapshot,
    reopen_race,
)
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.branches import check_branch_names_available
from git_speculate.repo.store.local_race import LocalRace
from git_speculate.repo.store.notes import publish_notes
from git_speculate.repo.store.races import RACE_REF_PREFIX, StoredRace, list_race_ref_prefixes
from git_speculate.sandboxes.protocol import RecoverableProvider
from git_speculate.util.cancellation import abort_on_signals
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.workspaces.work_extraction import remove_temporary_workspaces

_OPEN_FILE_LIMIT = 10240

logger = get_logger(__name__)


class Origin(NamedTuple):
    """The starting point of a new race."""

    commit: str  # its baseline
    checkout: HostSnapshot
    parent: Ancestry | None = None


class _OpenFileLimit:
    """Raises the soft RLIMIT_NOFILE while any race of this process runs.

    Each sandbox holds several descriptors, and macOS starts a process with a limit of 256.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._race_count = 0
        self._original_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._race_count += 1
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            limit = min(hard, _OPEN_FILE_LIMIT) if hard >= 0 else _OPEN_FILE_LIMIT
            if 0 <= soft < limit:
                self._original_limit = soft
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._race_count -= 1
            if not self._race_count and self._original_limit is not None:
                hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (self._original_limit, hard))
                self._original_limit = None


_open_file_limit = _OpenFileLimit()


@dataclass(frozen=True)
class Lifecycle:
    """Starts or resumes one race, and holds its lock until the result is saved."""

    repo: Repository
    plan: Plan
    events: Events
    signal: threading.Event | None = None  # aborts the race
    pool: Pool = field(default_factory=Pool)
    conversation: Path | None = None  # the directory of a conversation that a new race continues

    def start_race(
        self,
        race_id: str | None,
        find_origin: Callable[[], Origin],
        replaced: StoredRace | None = None,
    ) -> SpeculationResult:
        """Run a new race. `replaced` is a race with the same id whose setup failed."""
        objects = ObjectStore(self.repo)
        check_branch_names_available(objects, race_id)
        with _open_file_limit:
            with ThreadPoolExecutor(1) as executor:  # wait for git and the provider concurrently
                origin_future = executor.submit(find_origin)
                runtime = self._get_runtime(self.plan.options.agent_names)
                origin = origin_future.result()
            if race_id and not isinstance(runtime.provider, RecoverableProvider):
                raise SpeculateError(
                    "sandbox",
                    f"the provider {runtime.provider.name} cannot recover its sandboxes; "
                    "give it a `remove(name)` method, or leave the race unnamed",
                )
            race = create_race_state(
                race_id or os.urandom(4).hex(),
                self.plan.options,
                origin.commit,
                origin.checkout,
                time.time(),
                parent=origin.parent,
                named=bool(race_id),
                needs_python=self.plan.needs_python,
            )
            with LocalRace(self.repo, race.id) as local, abort_on_signals(self.signal) as abort:
                if self.conversation and self.conversation.is_dir():
                    directory = get_conversation_directory(local, PARENT_CONVERSATION)
                    shutil.copytree(self.conversation, directory, dirs_exist_ok=True)
                revision = replaced.revision if replaced else None
                journal = self._claim_race(local, objects, race, revision, race.budget, "Start")
                return self._run_race(local, journal, runtime, abort)

    def resume_race(self, stored: StoredRace, budget: Budget) -> SpeculationResult:
        """Salvage the unfinished attempts of `stored`, and run them again within `budget`."""
        race, revision = stored
        subject = "Resume" if budget == race.budget else "Resume with a raised budget"
        with _open_file_limit, LocalRace(self.repo, race.id) as local:
            runtime = self._get_runtime(self._list_required_agents(race))
            remove_sandboxes(local, race, self.plan)
            with abort_on_signals(self.signal) as abort:
                objects = ObjectStore(self.repo)
                journal = self._claim_race(local, objects, race, revision, budget, subject)
                close_crashed_attempts(local, journal)
                journal.record_transition("Reopen", reopen_race, self.plan.options)
                return self._run_race(local, journal, runtime, abort)

    def _list_required_agents(self, race: Race) -> list[str]:
        """Return the agents that can still run in `race`. Only they need a credential."""
        names = [race.agents[key] for key in get_replayable_keys(race)]
        if names:
            names.append(self.plan.options.review)
        if not race.winner:
            names.append(self.plan.options.judge)
        return [name for name in dict.fromkeys(names) if name]

    def _get_runtime(self, agents: list[str]) -> Runtime:
        options = self.plan.options

        def create_runtime() -> Runtime:
            runtime = start_runtime(self.repo.root, self.plan, agents, self.events.show_progress)
            for warning in runtime.platform.warnings:
                self.events.emit_message(warning)
            return runtime

        arguments = [candidate.args for candidate in options.candidates]
        settings = (options.sandbox, options.agents, options.prices, bool(options.budget.cost))
        key = repr((options.network, settings, agents, arguments))
        return self.pool.get_runtime(key, create_runtime)

    def _claim_race(
        self,
        local: LocalRace,
        objects: ObjectStore,
        race: Race,
        revision: str | None,
        budget: Budget,
        subject: str,
    ) -> Journal:
        """Save this process as the owner of `race`, unless its ref has moved from `revision`."""
        # We hold the race's lock, so any process that left a lock on its refs is dead.
        objects.remove_stale_ref_locks(*list_race_ref_prefixes(race.id))
        if objects.read_ref(RACE_REF_PREFIX + race.id) != revision:
            message = f"race {race.id} has just changed; see `git speculate show {race.id}`"
            raise SpeculateError("owned", message)
        options_file = encode_options(self.plan.options)
        journal = Journal(objects, race, revision, options_file, self.events)
        if revision and not local.has_local_record:
            journal.fetched_revision = revision
        shutil.rmtree(get_withdrawal_directory(local), ignore_errors=True)
        owner = local.register_owner(options_file)
        self.events.record_to_file(local.events_path)
        race = journal.record_transition(subject, assign_race_owner, owner, budget)
        candidates = build_race_result(race, is_running=True).candidates
        self.events.emit_event(RaceEvent(race.id, candidates, race.budget, race.tokens))
        return journal

    def _run_race(
        self, local: LocalRace, journal: Journal, runtime: Runtime, abort_event: threading.Event
    ) -> SpeculationResult:
        race = journal.race
        assert race.owner
        task_context = create_task_context(
            journal.objects,
            self.plan,
            runtime,
            self.events,
            journal.token.create_child(),
            race_id=race.id,
            baseline=race.baseline,
            has_user_baseline=race.has_user_baseline,
            owner=race.owner,
            scratch_directory=local.scratch_directory,
            journal=journal,
        )
        context = RaceContext(**vars(task_context), journal=journal, local=local, pool=self.pool)
        error = Coordinator(context, abort_event).run()
        if not journal.race.sandboxes:
            remove_temporary_workspaces(local, journal.race)
        status, status_error = try_read_checkout(self.repo)
        snapshot = status.snapshot if status else None
        journal.apply_transition(None, record_host_snapshot, snapshot, status_error)
        self._finish_race(local, journal)
        if error:
            raise error
        result = build_checked_result(self.repo, journal.race, status)
        self.events.emit_event(ResultEvent(result))
        return result

    def _finish_race(self, local: LocalRace, journal: Journal) -> None:
        race = journal.apply_transition("Finish", mark_race_finished, self.plan.options)
        logger.debug("winner: %s", race.winner and f"{race.winner}, as {race.win_reason}")
        # Notes come first, so that a crash in between leaves a resumable race.
        try:
            publish_notes(journal.objects, race, self.plan.options)
        except (SpeculateError, OSError) as error:
            journal.save_state()
            self.events.emit_message(
                f"the notes were not written, but `git speculate show` will try again: {error}"
            )
        else:
            journal.save_state()
            local.mark_notes_published(str(journal.revision))
        local.remove_empty_worktrees_directory()
