"""Delivers events to the caller's listener, and to the file that `show --watch` follows."""

import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Self

import msgspec

from git_speculate.race.events import ActivityEvent, Event, ProgressEvent
from git_speculate.util.cancellation import Deadline
from git_speculate.util.logs import get_logger
from git_speculate.util.text import strip_control_characters

_PROGRESS_INTERVAL_SECONDS = 0.2
_MAX_BACKLOG_COUNT = 100  # beyond this, transient events are dropped
_SHUTDOWN_TIMEOUT_SECONDS = 2

type OnEvent = Callable[[Event], None]

logger = get_logger(__name__)


class Events:
    """An event queue that any thread can write without waiting for `listener`.

    The listener has its own thread. Leaving the `with` block waits until it has received every
    event, but after an abort for only _SHUTDOWN_TIMEOUT_SECONDS.
    """

    def __init__(self, listener: OnEvent | None = None) -> None:
        self._listener = listener
        self._queue = SimpleQueue[Event | None]()
        self._thread = threading.Thread(target=self._deliver_events, name="listener", daemon=True)
        self._path: Path | None = None
        self._lock = threading.Lock()
        self._next_progress = Deadline(0)
        self.is_aborted = False

    def __enter__(self) -> Self:
        if self._listener:
            self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._listener:
            self._queue.put(None)
            is_interrupted = self.is_aborted or error_type is KeyboardInterrupt
            self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS if is_interrupted else None)

    def record_to_file(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._path = path

    def emit_event(self, event: Event) -> None:
        with self._lock:
            if self._path:
                try:
                    with self._path.open("ab") as file:
                        file.write(msgspec.json.encode(event) + b"\n")
                except OSError as error:
                    logger.warning("cannot append to %s: %s", self._path, error)
            has_backlog = self._queue.qsize() > _MAX_BACKLOG_COUNT
            if self._listener and not (has_backlog and _is_transient(event)):
                self._queue.put(event)

    def emit_message(self, message: str) -> None:
        self.emit_event(ProgressEvent(strip_control_characters(message)))

    def show_progress(self, message: str) -> None:
        """Emit a rate-limited, transient `message`, which the next one replaces."""
        if self._next_progress.has_expired():
            self._next_progress = Deadline(_PROGRESS_INTERVAL_SECONDS)
            self.emit_event(ProgressEvent(strip_control_characters(message), transient=True))

    def _deliver_events(self) -> None:
        assert self._listener
        while event := self._queue.get():
            try:
                self._listener(event)
            except OSError as error:  # such as a closed pipe
                logger.debug("the event listener failed: %s", error)
            except Exception:  # a listener's bug must not end the race
                traceback.print_exc()


def _is_transient(event: Event) -> bool:
    return event.transient if isinstance(event, ProgressEvent) else isinstance(event, ActivityEvent)
