"""Putting off Ctrl-C and SIGTERM until the loop has saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@dataclasses.dataclass
class StopRequest:
    signal: int | None = None


@contextlib.contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes a signal, and raises KeyboardInterrupt or SystemExit for it on leaving. A second Ctrl-C acts at once."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        if number == request.signal == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield request
    if request.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if request.signal is not None:
        raise SystemExit(128 + request.signal)
