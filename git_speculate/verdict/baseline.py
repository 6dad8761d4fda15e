"""The baseline check: the validation's result on the commit that the candidates start from."""

import hashlib
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from git_speculate.execution.context import RaceContext, TaskContext
from git_speculate.race.ranking import get_baseline_status
from git_speculate.race.result import BaselineCheck
from git_speculate.race.state import BRANCH_PREFIX, Reason
from git_speculate.race.transitions.races import mark_race_failed
from git_speculate.race.transitions.winner import needs_baseline_check, record_baseline_check
from git_speculate.util.cancellation import POLL_INTERVAL_SECONDS, CancelledError, Deadline
from git_speculate.util.errors import SpeculateError
from git_speculate.util.files import write_file_durably
from git_speculate.util.logs import get_logger
from git_speculate.verdict.startup_failures import is_environment_failure, is_startup_failure
from git_speculate.verdict.validation import (
    TimeoutGetter,
    ValidationResult,
    get_validation_timeout,
    open_validation_workspace,
    repeat_validation,
)
from git_speculate.workspaces.protocol import WorkspaceRole

_CACHE_FILE = "baseline.json"
_GRACE_SECONDS = 3

logger = get_logger(__name__)


class _CachedCheck(msgspec.Struct):
    """The last check, with a digest of its inputs."""

    inputs: str
    check: BaselineCheck


def check_baseline(
    context: TaskContext, is_broken: Callable[[int | None, str], bool] = is_startup_failure
) -> BaselineCheck:
    """Validate the baseline, ignoring the cache. `is_broken` identifies a `cannot-run` failure."""
    return _classify_result(_validate_baseline(context, lambda: None), is_broken)


class BaselineTask:
    """The baseline check of one race. `run` needs a thread; other threads can wait for it."""

    def __init__(self, context: RaceContext) -> None:
        self._context = context.with_cancellation(self._get_grace_reason)
        self._is_done = threading.Event()
        self._grace_deadline = Deadline(math.inf)
        self.error: Exception | None = None  # why there is no result

    def run(self) -> None:
        self.error = None
        try:
            self._record_check(self._check_with_cache())
        except (CancelledError, SpeculateError) as error:
            self.error = error
        except OSError as error:
            self.error = SpeculateError("io", str(error))
        finally:
            self._context.network.learned_hosts.mark_baseline_finished()
            self._is_done.set()

    def is_failing(self, waiter: RaceContext) -> bool:
        """Wait for the check, unless `waiter` is cancelled. Return whether the baseline fails."""
        while needs_baseline_check(waiter.race):
            waiter.show_activity("waiting for the baseline check")
            has_failed = self._is_done.wait(POLL_INTERVAL_SECONDS) and self.error
            waiter.token.raise_if_cancelled()
            if has_failed:
                raise SpeculateError("sandbox", f"the baseline could not be checked: {self.error}")
        return get_baseline_status(waiter.race) == "fails"

    def wait_until_done(self, *, is_needed: bool) -> None:
        """Wait for the check. Unless it `is_needed`, cancel it after _GRACE_SECONDS."""
        if not is_needed:
            self._grace_deadline = Deadline(_GRACE_SECONDS)
        self._is_done.wait()

    def _get_grace_reason(self) -> Reason | None:
        has_expired = self._grace_deadline.has_expired()
        return Reason("undecided", "no decision depends on the baseline") if has_expired else None

    def _check_with_cache(self) -> BaselineCheck:
        context = self._context
        path = context.repo.local_dir / _CACHE_FILE
        inputs = _hash_inputs(context)
        cached = None
        with suppress(OSError, msgspec.DecodeError):
            cached = msgspec.json.decode(path.read_bytes(), type=_CachedCheck)
        if cached and cached.inputs == inputs:
            context.log.write_heading("cached, since nothing that it depends on has changed")
            context.log.write(f"{cached.check.output}\n")
            return cached.check
        result = _validate_baseline(context, lambda: get_validation_timeout(context.race))
        check = _classify_result(result, is_environment_failure)
        # A timeout or a kill depends on the machine, and a server's responses can change.
        has_exited = result.status is not None and result.status < 126
        if inputs and has_exited and not context.network.has_baseline_connected:
            try:
                write_file_durably(path, msgspec.json.encode(_CachedCheck(inputs, check)))
            except OSError as error:
                logger.warning("cannot cache the baseline check: %s", error)
        return check

    def _record_check(self, check: BaselineCheck) -> None:
        journal, options = self._context.journal, self._context.options
        logger.debug("baseline check: %s", check.status)
        message = None
        if check.status == "cannot-run":
            message = (
                "the validation cannot run on the baseline; correct the command, or install what "
                f"it needs with --setup\n{check.output}"
            )
            # Under --no-fresh, an agent can still install what is missing.
            if options.uses_fresh_validation:
                journal.apply_transition("Stop", mark_race_failed, message, "cannot-run")
        elif check.status == "passes" and options.selection == "first":
            message = "the validation already passes on the baseline, so a win proves little"
        elif check.status == "passes":
            message = "the validation already passes on the baseline, so all candidates will finish"
        journal.record_transition("Check the baseline", record_baseline_check, options, check)
        if message:
            self._context.events.emit_message(message)


def _validate_baseline(context: TaskContext, get_timeout: TimeoutGetter) -> ValidationResult:
    opener = partial(open_validation_workspace, context, WorkspaceRole("baseline", "baseline"))
    run_count = context.options.validate_runs
    return repeat_validation(opener, context.baseline, run_count, get_timeout)[-1]


def _classify_result(
    result: ValidationResult, is_broken: Callable[[int | None, str], bool]
) -> BaselineCheck:
    if not result.error_message:
        return BaselineCheck("passes", result.record.output)
    cannot_run = is_broken(result.status, result.long_tail)
    return BaselineCheck("cannot-run" if cannot_run else "fails", result.explanation)


def _hash_inputs(context: TaskContext) -> str | None:
    """Return a digest of all that the check can read, or None if some of that is not tracked."""
    runtime, options = context.runtime, context.options
    has_open_network = runtime.policy.network not in ("none", "filtered")
    if runtime.platform.host_tools or runtime.mounts or has_open_network:
        return None
    manifest = context.workspaces.base.manifest
    refs = context.repo.list_refs("refs/heads", "refs/tags", "refs/remotes")
    inputs = (
        context.baseline,
        [(ref, oid) for ref, oid in refs.items() if BRANCH_PREFIX not in ref],
        (manifest.family, manifest.recipe),
        (options.validate, options.validate_runs, options.services, options.timeout),
        options.sandbox,
        (runtime.provider.name, runtime.platform.identity(), runtime.env),
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()
