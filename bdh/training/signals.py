"""Putting off Ctrl-C and SIGTERM until the loop has saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@dataclasses.dataclass
class StopRequest:
    """A signal, or a failure after which the loop can still save."""

    signal: int | None = None
    failure: BaseException | None = None
    _at_once: bool = False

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


class Stopped(BaseException):
    """Leaves a validation. It is no Exception, so that a user's task does not catch it."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes a signal, and raises KeyboardInterrupt or SystemExit for it on leaving. A second Ctrl-C acts at once."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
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
