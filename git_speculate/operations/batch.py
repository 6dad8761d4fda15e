"""`batch`: running the tasks in a file as named races that share one pool of slots."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from git_speculate.config.validation import check_identifier, check_race_options
from git_speculate.engine.lifecycle import Lifecycle, Origin
from git_speculate.engine.results import build_checked_result, try_read_checkout
from git_speculate.execution.events import Events
from git_speculate.execution.pool import SharedPool
from git_speculate.operations.config_loading import convert_to_options, read_toml_file
from git_speculate.operations.plan_builder import build_plan_from_arguments, normalize_tables
from git_speculate.operations.race_control import recover_race, resume_race, wait_for_quota_reset
from git_speculate.operations.start import has_failed_setup, reconcile_options, resolve_origin
from git_speculate.race.events import Error, Event, ResultEvent
from git_speculate.race.result import SpeculationResult
from git_speculate.race.result_builder import build_race_result, find_earliest_quota
from git_speculate.race.state import Race
from git_speculate.race.transitions.budget import select_increased_limits, sum_known_costs
from git_speculate.race.transitions.races import is_race_final
from git_speculate.repo.merge.integration import build_merge_commands, plan_merge_order
from git_speculate.repo.merge.merged_races import find_merged_race_ids
from git_speculate.repo.objects import ObjectStore
from git_speculate.repo.repository import Repository
from git_speculate.repo.store.races import find_race, load_all_races, load_race
from git_speculate.util.cancellation import abort_on_signals
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger
from git_speculate.util.tables import merge_tables
from git_speculate.util.text import strip_control_characters

logger = get_logger(__name__)

_MAX_TASK_COUNT = 1000
_MAX_TASK_FILE_BYTES = 64 << 20
_MAX_BACKOFF_SECONDS = 600


class TaskError(Struct):
    """The error of a task that has no result."""

    id: str
    error: Error


class MergeConflict(Struct):
    """A winner that is excluded from the merge order. Without `rivals`, it conflicts with HEAD."""

    race: str
    rivals: list[str]
    paths: list[str]


class BatchResult(Struct, rename="camel"):
    """A batch's result. Each task is in `races`, in `errors`, or after an abort, in `unstarted`."""

    races: list[SpeculationResult]
    errors: list[TaskError]
    unstarted: list[str]
    merge_order: list[str]  # the races whose winners merge in sequence
    conflicts: list[MergeConflict]
    is_aborted: bool
    merge_commands: list[str]  # shell commands that merge `merge_order`


class TaskEvent(Struct):
    """An event of one task's race. `task` is empty for an event of the whole batch."""

    task: str
    event: Event
    tasks: int  # the number of tasks in the batch


class BatchRunner:
    """One run of a task file, with as many concurrent races as there are slots."""

    def __init__(
        self,
        repo: Repository,
        path: Path,
        overrides: Mapping[str, Any],
        config_file: Path | None,
        on_event: Callable[[TaskEvent], None] | None,
    ) -> None:
        self._repo = repo
        self._path = path
        self._on_event = on_event
        self._build_plan = partial(build_plan_from_arguments, repo.root, config_file=config_file)
        shared_settings, self._tasks = _read_task_file(path)
        self._settings = merge_tables(shared_settings, normalize_tables(overrides))
        self._events = Events(partial(self._emit_task_event, ""))
        plan = self._build_plan(self._settings, emit_message=self._events.emit_message)
        self._options = plan.options
        self._pool = SharedPool(self._options.concurrency, self._options.budget.cost)
        self._results: dict[str, SpeculationResult] = {}
        self._errors: dict[str, Error] = {}
        self._backoff_seconds = 1

    def run(self, signal: threading.Event | None, *, wait: bool) -> BatchResult:
        """Run the tasks until `signal` is set. With `wait`, retry them after usage limits reset."""
        with self._events, abort_on_signals(signal) as abort_event:
            # Resolve this first, so that an error stops the batch and HEAD may move afterwards.
            origin = resolve_origin(self._repo, self._options, self._events.emit_message)
            for race in self._load_races().values():
                self._pool.record_cost(race.id, sum_known_costs(race))
            pending_ids = list(self._tasks)
            while pending_ids and not abort_event.is_set():
                with ThreadPoolExecutor(self._options.concurrency) as executor:
                    list(executor.map(partial(self._run_task, origin, abort_event), pending_ids))
                pending_ids = self._wait_for_quota_reset(abort_event) if wait else []
            self._events.is_aborted = abort_event.is_set()
        return self._build_result(abort_event.is_set())

    def _load_races(self) -> dict[str, Race]:
        """Return the stored race of each task that has one, in the order of the file."""
        races = {stored.race.id: stored.race for stored in load_all_races(self._repo)[0]}
        return {task_id: races[task_id] for task_id in self._tasks if task_id in races}

    def _run_task(self, origin: Origin, abort_event: threading.Event, task_id: str) -> None:
        if abort_event.is_set():
            return
        with Events(partial(self._emit_task_event, task_id)) as events:
            try:
                check_identifier("race id", task_id)
                convert_to_options(self._tasks[task_id], self._path)
                plan = self._build_plan(merge_tables(self._settings, self._tasks[task_id]))
                check_race_options(plan.options)
                lifecycle = Lifecycle(self._repo, plan, events, abort_event, self._pool)
                self._results[task_id] = self._start_or_resume_race(lifecycle, task_id, origin)
            except (SpeculateError, OSError) as error:
                logger.debug("task %s failed", task_id, exc_info=True)
                code = error.code if isinstance(error, SpeculateError) else "io"
                self._errors[task_id] = Error(code, strip_control_characters(str(error)))
                self._results.pop(task_id, None)
                events.emit_message(f"error: {error}")

    def _start_or_resume_race(
        self, lifecycle: Lifecycle, race_id: str, shared_origin: Origin
    ) -> SpeculationResult:
        def resolve_task_origin() -> Origin:
            options = lifecycle.plan.options
            if options.from_ == self._options.from_ and options.dirty == self._options.dirty:
                return shared_origin
            return resolve_origin(self._repo, options, lifecycle.events.emit_message)

        stored_race = load_race(self._repo, race_id)
        if stored_race is None or has_failed_setup(stored_race.race):
            return lifecycle.start_race(race_id, resolve_task_origin, stored_race)
        lifecycle = reconcile_options(lifecycle, stored_race, mutable_names={"budget"})
        if is_race_final(stored_race.race):
            result = build_race_result(stored_race.race, is_running=False)
            lifecycle.events.emit_event(ResultEvent(result))
            return result
        if stored_race.race.owner:
            recover_race(self._repo, race_id)
            stored_race = find_race(self._repo, race_id)
        budget = select_increased_limits(stored_race.race.budget, lifecycle.plan.options.budget)
        return resume_race(lifecycle, stored_race, budget, wait=False)

    def _wait_for_quota_reset(self, abort_event: threading.Event) -> list[str]:
        """Sleep until the earliest usage limit resets. Return the tasks that reached a limit."""
        reset_times = {}
        for task_id, race in self._load_races().items():
            result, quota = self._results.get(task_id), find_earliest_quota(race)
            if result and result.status == "quota" and quota and quota.reset_at:
                reset_times[task_id] = quota.reset_at
        if reset_at := min(reset_times.values(), default=None):
            if datetime.fromisoformat(reset_at).timestamp() <= time.time():
                # An agent that keeps reporting a time in the past must not run in a busy loop.
                abort_event.wait(self._backoff_seconds)
                self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
            wait_for_quota_reset(reset_at, self._events, abort_event)
        return list(reset_times)

    def _build_result(self, is_aborted: bool) -> BatchResult:
        """Build the result, with the winners checked against the checkout's final state."""
        repo, errors = self._repo, self._errors
        races = {id: race for id, race in self._load_races().items() if id in self._results}
        merged_ids = find_merged_race_ids(repo, races.values())
        status, _ = try_read_checkout(repo)
        results = [
            build_checked_result(repo, race, status, is_merged=race.id in merged_ids)
            for race in races.values()
        ]
        winner_commits = {
            result.id: str(result.integration.candidate_commit)
            for result in results
            if result.integration and result.integration.status != "blocked" and not result.merged
        }
        merge_order, conflicts = plan_merge_order(ObjectStore(repo), winner_commits)
        by_id = {result.id: result for result in results}
        return BatchResult(
            races=results,
            errors=[TaskError(id, errors[id]) for id in self._tasks if id in errors],
            unstarted=[id for id in self._tasks if id not in races and id not in errors],
            merge_order=merge_order,
            conflicts=[MergeConflict(*conflict) for conflict in conflicts],
            is_aborted=is_aborted,
            merge_commands=build_merge_commands(repo, [by_id[id] for id in merge_order]),
        )

    def _emit_task_event(self, task_id: str, event: Event) -> None:
        if self._on_event:
            self._on_event(TaskEvent(task_id, event, len(self._tasks)))


def _read_task_file(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the shared settings in `path`, and each task's unvalidated settings by id."""

    def create_error(message: str) -> SpeculateError:
        return SpeculateError("config", f"{path}: {message}")

    settings = read_toml_file(path, _MAX_TASK_FILE_BYTES)
    tables = settings.pop("tasks", None)
    if not tables or not isinstance(tables, list):
        raise create_error("it has no [[tasks]] table; write one with an id and a brief")
    if len(tables) > _MAX_TASK_COUNT:
        hint = f"split it into files of at most {_MAX_TASK_COUNT:,}"
        raise create_error(f"it has {len(tables):,} tasks; {hint}")
    convert_to_options(settings, path)
    tasks = {}
    lowercase_ids = set()  # ids become file names, which are case-insensitive on macOS
    for number, table in enumerate(tables, 1):
        task_id = table.pop("id", None) if isinstance(table, dict) else None
        if not isinstance(task_id, str):
            raise create_error(f'task {number} needs an id in quotes, such as id = "fix-dates"')
        if task_id.lower() in lowercase_ids:
            raise create_error(f"two tasks have the id {task_id[:80]!r}; rename one")
        lowercase_ids.add(task_id.lower())
        tasks[task_id] = table
    return settings, tasks
