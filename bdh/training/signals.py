"""Putting off Ctrl-C and SIGTERM until the loop has saved."""

import contextlib
import contextvars
import dataclasses
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

OWNS_PROCESS = contextvars.ContextVar("owns_process", default=False)  # a command does, and a library call does not


@dataclasses.dataclass
class StopRequest:
    """A signal, or a failure after which the loop can still save."""

    signal: int | None = None
    failure: BaseException | None = None
    _at_once: bool = False
    _may_exit: bool = False

    def fail(self, error: BaseException) -> None:
        self.failure, self.signal = self.failure or error, self.signal or signal.SIGTERM

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that may be dropped anywhere: a signal raises `Stopped` in it."""
        self._at_once = True
        try:
            yield
        finally:
            self._at_once = False

    @contextlib.contextmanager
    def with_nothing_to_save(self) -> Iterator[None]:
        """A signal ends a command there and then. An exception would not: Python then waits for XLA's compiler."""
        self._may_exit = OWNS_PROCESS.get()
        try:
            yield
        finally:
            self._may_exit = False


class Stopped(BaseException):
    """Leaves a validation. It is no Exception, so that a user's task does not catch it."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes a signal, and raises KeyboardInterrupt or SystemExit for it on leaving. A second Ctrl-C acts at once."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        if request._may_exit:
            os._exit(128 + number)
        if number == request.signal == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number
        if request._at_once:
            raise Stopped

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield request
    if request.failure is not None:
        raise request.failure
    if request.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if request.signal is not None:
        raise SystemExit(128 + request.signal)
