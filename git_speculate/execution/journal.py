"""Applies transitions to a race's state, and saves it as commits."""

import threading
from collections.abc import Callable
from typing import Concatenate

from git_speculate.execution.events import Events
from git_speculate.race.events import CandidateEvent
from git_speculate.race.result_builder import build_candidate_result, get_candidate_status
from git_speculate.race.serialization import encode_race
from git_speculate.race.state import Race, Reason
from git_speculate.race.transitions.attempts import get_cancellation_reason
from git_speculate.repo.objects import REGULAR_FILE_MODE, ObjectStore
from git_speculate.repo.store.races import RACE_OPTIONS_FILE, RACE_REF_PREFIX, RACE_STATE_FILE
from git_speculate.util.cancellation import CancellationToken
from git_speculate.util.errors import SpeculateError
from git_speculate.util.logs import get_logger

_USAGE_SUBJECT = "Count usage"

type Transition[**P] = Callable[Concatenate[Race, P], Race]
type AttemptTransition[**P] = Callable[Concatenate[Race, str, P], Race]

logger = get_logger(__name__)


class Journal:
    """The only holder of a race's current state. Thread-safe.

    Side effects follow `saved_race`, so a crash never loses a state that was acted on.
    """

    def __init__(
        self, objects: ObjectStore, race: Race, revision: str | None, options: bytes, events: Events
    ) -> None:
        """`revision` is the commit that stores `race`, and `options` is its options file."""
        self.objects = objects
        self.race = race
        self.saved_race = race
        self.revision = revision
        self.fetched_revision: str | None = None  # stays an ancestor, so that a push fast-forwards
        self.fatal_error: BaseException | None = None  # once it is set, nothing more is saved
        self.token = CancellationToken[Reason]()  # cancelled by a fatal error
        self.changed = threading.Event()  # set by each save
        self._events = events
        self._options_blob = objects.write_blob(options)
        self._state_lock = threading.Lock()
        self._save_lock = threading.Lock()
        self._unsaved_subjects: list[str] = []

    def record_transition[**P](
        self, subject: str, transition: Transition[P], /, *args: P.args, **kwargs: P.kwargs
    ) -> Race:
        """Apply `transition`, and return its result once saved. Threads may share one commit."""
        race = self.apply_transition(subject, transition, *args, **kwargs)
        self.save_state()
        return race

    def apply_transition[**P](
        self, subject: str | None, transition: Transition[P], /, *args: P.args, **kwargs: P.kwargs
    ) -> Race:
        """Apply `transition` in memory. Without a `subject`, it is saved only with another."""
        with self._state_lock:
            race = self.race = transition(self.race, *args, **kwargs)
            if subject and subject not in self._unsaved_subjects:
                self._unsaved_subjects.append(subject)
                logger.debug("race %s: %s", race.id, subject)
        return race

    def record_usage[**P](
        self, transition: Transition[P], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Apply a `transition` that counts usage, and save at once only if it reaches a limit."""
        race = self.apply_transition(_USAGE_SUBJECT, transition, *args, **kwargs)
        if race.stop != self.saved_race.stop:
            self.save_state()

    def create_attempt_token(self, name: str) -> CancellationToken[Reason]:
        """Return a token that is cancelled while the saved state says to stop attempt `name`."""

        def get_reason() -> Reason | None:
            race = self.saved_race
            return get_cancellation_reason(race, race.get_attempt(name))

        return self.token.create_child(get_reason)

    def set_fatal_error(self, error: BaseException) -> None:
        """Cancel every task, and leave the race as it was last saved, for `recover`."""
        logger.error("race %s has a fatal error", self.race.id, exc_info=error)
        self.fatal_error = self.fatal_error or error
        cause = error if isinstance(error, SpeculateError) else f"unexpected {type(error).__name__}"
        self.token.cancel(Reason("race-error", f"the race has stopped: {cause}"))
        self.changed.set()

    def raise_fatal_error(self) -> None:
        if self.fatal_error:
            raise self.fatal_error

    def save_state(self) -> None:
        with self._save_lock:
            self.raise_fatal_error()
            with self._state_lock:
                race, subjects = self.race, self._unsaved_subjects
                self._unsaved_subjects = []
            if not subjects:
                return
            try:
                self._commit_state(race, subjects)
            except OSError as error:
                message = (
                    f"cannot save the race: {error.strerror}; the work so far is kept; "
                    f"fix that, then run `git speculate recover --resume {race.id}`"
                )
                self.set_fatal_error(SpeculateError("io", message))
            except SpeculateError as error:
                self.set_fatal_error(error)
            self.raise_fatal_error()
            previous, self.saved_race = self.saved_race, race
            self.changed.set()
            self._emit_status_changes(previous, race)

    def _commit_state(self, race: Race, subjects: list[str]) -> None:
        objects = self.objects
        blobs = {
            RACE_OPTIONS_FILE: self._options_blob,
            RACE_STATE_FILE: objects.write_blob(encode_race(race)),
        }
        tree = objects.write_tree({name: (REGULAR_FILE_MODE, oid) for name, oid in blobs.items()})
        *earlier_subjects, subject = subjects
        parent = self.revision
        if race.finished and self.revision:  # one commit, to keep `git log --all` short
            earlier_subjects = [*self._read_saved_subjects(), *earlier_subjects]
            parent = self.fetched_revision
        message = "\n".join([subject, "", *earlier_subjects]).rstrip()
        # With the start time as author date, refs alone identify the latest race.
        commit = objects.write_commit(
            tree, [parent] if parent else [], message, author_time=race.started_at
        )
        ref = RACE_REF_PREFIX + race.id
        if not objects.compare_and_swap_ref(ref, self.revision, commit, subject):
            cause = f"race {race.id} was taken over or moved"
            raise SpeculateError("owned", f"{cause}, so this process has stopped working on it")
        objects.protect_from_prune(commit, parent)
        self.revision = commit

    def _read_saved_subjects(self) -> list[str]:
        log = self.objects.repo.git.read_text(
            "rev-list", "--no-commit-header", "--reverse", "--format=%b%s", str(self.revision)
        )
        return [line for line in log.split("\n") if line and line != _USAGE_SUBJECT]

    def _emit_status_changes(self, previous: Race, race: Race) -> None:
        statuses = {old.name: get_candidate_status(previous, old) for old in previous.attempts}
        for attempt in race.attempts:
            if statuses.get(attempt.name) != get_candidate_status(race, attempt):
                self._events.emit_event(CandidateEvent(build_candidate_result(race, attempt)))
