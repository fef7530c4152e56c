"""Progress on standard error, and the closing summary on standard output."""

import datetime
import time
from collections.abc import Iterable

import rich.box
import rich.progress
from etils import epath
from rich.console import Console
from rich.table import Table

from bdh.training.events import End, Item, Record, Sink, Start
from bdh.training.stopwatch import Stopwatch
from bdh.training.task import Artifact

_LABELS = ("step", "split", "epoch")
_QUIET_SECONDS = 30  # without a terminal, the longest time between lines


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _number(value: float | None) -> str:
    return "null" if value is None else str(value) if isinstance(value, int) else f"{value:.5g}"


def _is_shown(name: str, record: Record) -> bool:
    """Of a part of the validation data, only the loss."""
    part, _, metric = name.partition("/")
    return name != "split" and (f"{part}/loss" not in record or metric == "loss")


def _console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


class ProgressSink(Sink):
    """A bar with an ETA on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._console, self._stopwatch = _console(stderr=True), stopwatch
        self._last_line = time.monotonic()
        self._status = self._said = ""
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (self._console.is_terminal or self._console.is_jupyter),
        )

    def _say(self, line: str) -> None:
        if line != self._said:  # a slow step that is also logged
            self._console.print(line, soft_wrap=True)
        self._said, self._last_line = line, time.monotonic()

    def on_start(self, event: Start) -> None:
        self._start = event
        self._say(event.description)
        if 0 < event.step < event.total_steps:
            self._say(f"Resuming at step {event.step}")
        self._task = self._bar.add_task("compiling", total=event.total_steps, completed=event.step)
        if not self._bar.disable:
            self._bar.start()

    def on_item(self, event: Item) -> None:
        if event.split == "train":
            self._status = self._training_status(event)
            self._bar.update(self._task, completed=event.step, total=self._start.total_steps, description=self._status)
        else:
            self._status = f"{event.split} batch {event.index}/{event.batches}"
            self._bar.update(self._task, completed=event.index, total=event.batches, description=self._status)
        if self._bar.disable and time.monotonic() - self._last_line > _QUIET_SECONDS:
            self._say(self._status)

    def _training_status(self, event: Item) -> str:
        total, pace = self._start.total_steps, self._stopwatch.recent_pace
        status = f"step {event.step}/{total}  epoch {event.epoch}  loss {event.metrics['loss']:.4f}"
        if not pace:
            return status
        speed = event.metrics["count"] / pace
        shown = f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
        return f"{status}  {shown} {self._start.unit}/s  ETA {_clock(pace * (total - event.step))}"

    def on_record(self, record: Record) -> None:
        if record["split"] == "valid":
            shown = (name for name in record if name not in _LABELS and _is_shown(name, record))
            values = "  ".join(f"{name} {_number(record[name])}" for name in shown)
            self._say(f"step {record['step']}  valid  {values}")
        elif record["split"] == "train" and self._bar.disable:
            self._say(self._status)

    def on_end(self, event: End) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if event.reason == "interrupted":
            self._say(f"Saved step {event.step}. The same command with this run folder as --workdir resumes.")


class SummarySink(Sink):
    """The closing table, and the last text samples."""

    def __init__(self, workdir: epath.Path, history: Iterable[Record]) -> None:
        self._workdir = workdir
        self._latest = {record["split"]: record for record in history}
        self._texts: dict[str, str] = {}
        self._began = time.monotonic()

    def on_record(self, record: Record) -> None:
        self._latest[record["split"]] = record

    def on_artifact(self, step: int, name: str, value: Artifact) -> None:
        if isinstance(value, str):
            self._texts[name] = value

    def on_end(self, event: End) -> None:
        if event.reason in ("failed", "interrupted"):
            return
        columns = {split: self._latest[split] for split in ("train", "valid") if split in self._latest}
        table = Table("", *columns, box=rich.box.SIMPLE_HEAD)
        for name in dict.fromkeys(name for record in columns.values() for name in record if _is_shown(name, record)):
            table.add_row(name, *(_number(record[name]) if name in record else "" for record in columns.values()))
        console = _console(stderr=False)
        console.print(table)
        console.print(
            f"{event.reason.capitalize()} at step {event.step} after {_clock(time.monotonic() - self._began)}, "
            f"{event.data_share:.1%} of it waiting for data. Run folder: {self._workdir}",
            soft_wrap=True,
        )
        for name, text in self._texts.items():
            console.print(f"\n--- {name} ---\n{text}", soft_wrap=True)
