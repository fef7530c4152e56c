"""costs.jsonl: what a run has spent so far. It stands apart, so that metrics.jsonl never differs by a byte."""

import json
from collections.abc import Mapping

from etils import epath

from bdh.training.events import End, Item, Record, Start
from bdh.training.loggers.files import LogSink
from bdh.training.stopwatch import Stopwatch


class CostsSink(LogSink):
    """`a_step` is what each step costs, by name. Seconds leave out compiling and validation."""

    def __init__(
        self, path: epath.Path, a_step: Mapping[str, int], latest: Record | None, stopwatch: Stopwatch
    ) -> None:
        super().__init__(path)
        self._a_step, self._latest, self._stopwatch = a_step, latest, stopwatch

    def on_start(self, event: Start) -> None:
        self._step = self._written = event.step
        self._before = self._latest or {"step": 0, "seconds": 0.0}

    def on_item(self, event: Item) -> None:
        super().on_item(event)
        if event.split == "train":
            self._step = event.step

    def _write(self) -> None:
        """Steps that the loop has not timed yet count as the others did on average."""
        if self._step == self._written:
            return
        before, self._written = self._before, self._step
        pace = self._stopwatch.pace or before["seconds"] / max(before["step"], 1)
        seconds = before["seconds"] + pace * (self._step - before["step"])
        line = {"step": self._step, **{name: self._step * cost for name, cost in self._a_step.items()}}
        self._log.append(json.dumps({**line, "seconds": round(seconds, 3)}).encode() + b"\n")

    def on_record(self, record: Record) -> None:
        self._write()

    def on_end(self, event: End) -> None:
        if event.reason != "failed":
            self._write()
        super().on_end(event)
