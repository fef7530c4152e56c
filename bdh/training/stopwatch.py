"""How long training steps take.

The loop keeps the time, since sinks hear of steps late and in bursts: on their own thread, and a dispatch at once.
"""

import collections
import time

_RECENT = 200  # laps


class Stopwatch:
    """`pace` is the seconds of a step so far, and `recent_pace` of the latest ones. Each is None until it is known."""

    def __init__(self) -> None:
        self.pace: float | None = None
        self.recent_pace: float | None = None
        self._steps, self._seconds = 0, 0.0
        self._totals: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT)
        self._mark: float | None = None

    def start(self) -> None:
        if self._mark is None:
            self._mark = time.monotonic()

    def pause(self) -> None:
        self._mark = None

    def lap(self, steps: int) -> None:
        """That many more steps have ended."""
        assert self._mark is not None
        began, self._mark = self._mark, time.monotonic()
        self._steps, self._seconds = self._steps + steps, self._seconds + self._mark - began
        self._totals.append((self._steps, self._seconds))
        self.pace = self._seconds / self._steps
        first_steps, first_seconds = self._totals[0]
        if self._steps > first_steps:
            self.recent_pace = (self._seconds - first_seconds) / (self._steps - first_steps)
