"""The "bdh" logger's handler, and notices that are given once."""

import contextlib
import logging
import sys
from collections.abc import Iterator


class _Messages(logging.Handler):
    """Writes to whatever standard error is now; notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(BrokenPipeError):  # a notice that nobody reads must not end a run
            print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr, flush=True)


_logger = logging.getLogger("bdh")
_logger.addHandler(_Messages())
_logger.propagate = False  # absl, which Orbax logs through, gives the root logger a handler of its own
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


_said: set[str] = set()


def log(message: str, level: int = logging.WARNING) -> None:
    _said.add(message)
    _logger.log(level, "%s", message)


def log_once(message: str, level: int = logging.WARNING) -> None:
    """For what is said where a module is built or traced, which Flax and JAX do many times over."""
    if message not in _said:
        log(message, level)


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    messages, recorder = list[str](), logging.Handler(logging.WARNING)
    recorder.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    _logger.addHandler(recorder)
    try:
        yield messages
    finally:
        _logger.removeHandler(recorder)
