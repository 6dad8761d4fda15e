"""Deadlines, cancellation tokens, and the signals that cancel a race."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

POLL_INTERVAL_SECONDS = 0.05
# git forwards to its child each signal that it gets, so one Ctrl-C arrives twice.
_DUPLICATE_SIGNAL_SECONDS = 0.5
_SHOW_CURSOR = b"\x1b[?25h"


class Deadline:
    """A time on the monotonic clock, `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._expires_at = time.monotonic() + seconds

    @property
    def remaining_seconds(self) -> float:
        return max(self._expires_at - time.monotonic(), 0)

    def has_expired(self) -> bool:
        return time.monotonic() >= self._expires_at


def wait_until[T](
    condition: Callable[[], T], timeout: float = math.inf, interval: float = POLL_INTERVAL_SECONDS
) -> T:
    """Poll `condition` until it is true or `timeout` seconds pass. Return its last value.

    The delay between polls doubles from 1 ms up to `interval` seconds.
    """
    deadline = Deadline(timeout)
    delay = 0.001
    while not (value := condition()) and not deadline.has_expired():
        time.sleep(min(delay, interval, deadline.remaining_seconds))
        delay = min(delay * 2, interval)
    return value


def run_with_timeout(action: Callable[[], object], timeout: float) -> str | None:
    """Run `action` on a daemon thread for up to `timeout` seconds. Return its error, if any."""
    error_message: str | None = f"it took more than {timeout:g}s"

    def run_action() -> None:
        nonlocal error_message
        try:
            action()
            error_message = None
        except Exception as error:
            error_message = str(error) or repr(error)

    thread = threading.Thread(target=run_action, daemon=True)
    thread.start()
    thread.join(timeout)
    return error_message


class CancelledError(Exception):
    """Raised in a task whose token is cancelled. `reason` is the token's."""

    def __init__(self, reason: Any) -> None:
        super().__init__(str(reason))
        self.reason = reason


class CancellationToken[R]:
    """Tells a task whether to stop, with a reason of type `R`. Thread-safe.

    A token is cancelled after `cancel()`, while its parent is cancelled, and while `condition`
    returns a reason. A condition can clear: a token budget stops an agent but not its validation.
    """

    def __init__(
        self,
        parent: CancellationToken[R] | None = None,
        condition: Callable[[], R | None] = lambda: None,
    ) -> None:
        self._parent = parent
        self._condition = condition
        self._reason: R | None = None

    @property
    def reason(self) -> R | None:
        """Why the task must stop, or None. The parent's reason takes precedence."""
        return (self._parent and self._parent.reason) or self._reason or self._condition()

    def cancel(self, reason: R) -> None:
        self._reason = self._reason or reason

    def is_cancelled(self) -> bool:
        return self.reason is not None

    def raise_if_cancelled(self) -> None:
        if reason := self.reason:
            raise CancelledError(reason)

    def create_child(
        self, condition: Callable[[], R | None] = lambda: None
    ) -> CancellationToken[R]:
        """Return a token that is cancelled with this one, and while `condition` gives a reason."""
        return CancellationToken(self, condition)


class _SignalHandler:
    """Calls `on_first_signal` once. A second signal kills the process; the race can resume."""

    def __init__(self, on_first_signal: Callable[[], None]) -> None:
        self._on_first_signal = on_first_signal
        # Nested handlers count signals together.
        outer = signal.getsignal(signal.SIGINT)
        self._times: list[float] = outer._times if isinstance(outer, _SignalHandler) else []

    def __call__(self, number: int, _: FrameType | None) -> None:
        self._times.append(time.monotonic())
        if len(self._times) == 1:
            self._on_first_signal()
        elif self._times[-1] - self._times[0] > _DUPLICATE_SIGNAL_SECONDS:
            _kill_process(number)


@contextmanager
def abort_on_signals(abort_event: threading.Event | None = None) -> Iterator[threading.Event]:
    """Set `abort_event`, or a new event, on SIGINT, SIGTERM or SIGHUP. Yield that event."""
    event = abort_event or threading.Event()
    with _handle_signals(event.set):
        yield event


def interrupt_on_signals() -> AbstractContextManager[None]:
    """Raise KeyboardInterrupt on SIGINT, SIGTERM or SIGHUP, for a call that takes no token."""
    return _handle_signals(_raise_interrupt)


def install_interrupt_handler() -> None:
    """Make a second SIGINT kill the process, even if it is blocked in cleanup from the first."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _SignalHandler(_raise_interrupt))


@contextmanager
def _handle_signals(on_first_signal: Callable[[], None]) -> Iterator[None]:
    numbers = []
    if threading.current_thread() is threading.main_thread():  # only it can install handlers
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
    handler = _SignalHandler(on_first_signal)
    previous_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _raise_interrupt() -> None:
    raise KeyboardInterrupt


def _kill_process(signal_number: int) -> None:
    if os.isatty(2):  # the live table hides the cursor
        run_with_timeout(lambda: os.write(2, _SHOW_CURSOR), POLL_INTERVAL_SECONDS)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # process 1 of a container ignores the default action
