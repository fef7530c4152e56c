"""Turning the loop's events into aggregates and calls to sinks."""

import contextlib
import copy
import dataclasses
import functools
import math
import queue
import threading
from collections.abc import Callable, Mapping, Sequence

import jax

from bdh.training.events import Artifacts, End, EpochEnd, Event, Item, Record, Sink, Start

Sums = dict[str, dict[str, float]]  # by split: each metric times its count, and the count

_COUNTERS = ("count", "skipped", "streak")
_QUEUE_LENGTH = 256


@dataclasses.dataclass
class Processor:
    """Handles each event at once. `latest` holds the last record of each split.

    Attributes:
        sums: the passes in progress. A checkpoint stores them, so that an epoch survives a resume.
    """

    sinks: Sequence[Sink] = ()
    log_frequency: int = 1
    summarize: Callable[[Mapping[str, float]], Mapping[str, float]] = dict
    sums: Sums = dataclasses.field(default_factory=dict)
    latest: dict[str, Record] = dataclasses.field(default_factory=dict)
    last_step: int = 0

    def emit(self, event: Event) -> None:
        match event:
            case Start():
                self.last_step = event.total_steps
                for sink in self.sinks:
                    sink.on_start(event)
            case Item():
                self._item(event)
            case EpochEnd():
                self._end_of_pass(event)
            case Artifacts():
                for name, value in event.contents.items():
                    for sink in self.sinks:
                        sink.on_artifact(event.step, name, value)
            case End():
                with contextlib.ExitStack() as everyone:  # one sink's failure must not leave another open
                    for sink in reversed(self.sinks):
                        everyone.callback(sink.on_end, event)

    def _means(self, name: str) -> dict[str, float]:
        sums = self.sums.pop(name, {})
        count = sums.pop("count", 0)
        return {name: total / count for name, total in sums.items()} or {"loss": math.nan}

    def _end_of_pass(self, event: EpochEnd) -> None:
        """The parts' metrics are given by name, and averaged by weight."""
        split = "train_epoch" if event.split == "train" else event.split
        if not event.parts:
            return self._record(event.step, split, event.epoch, self._reported(self._means(event.split)))
        parts = {part: self._means(event.split + part) for part in event.parts}
        counted = [(parts[part], weight / sum(event.parts.values())) for part, weight in event.parts.items() if weight]
        shared = [name for name in counted[0][0] if all(name in means for means, _ in counted)]
        reported = self._reported({name: sum(means[name] * share for means, share in counted) for name in shared})
        for part, means in parts.items():
            reported |= {f"{part}/{name}": value for name, value in self._reported(means).items()}
        self._record(event.step, split, event.epoch, reported)

    def _item(self, event: Item) -> None:
        metrics = {name: value.item() for name, value in jax.device_get(dict(event.metrics)).items()}
        means = {name: value for name, value in metrics.items() if name not in _COUNTERS}
        if event.index == 1:
            self.sums.pop(event.split + event.part, None)
        if metrics["count"] > 0 and not metrics.get("streak"):  # a skipped step adds nothing to its epoch
            sums = self.sums.setdefault(event.split + event.part, {})
            for name, value in {**means, "count": 1.0}.items():
                sums[name] = sums.get(name, 0.0) + value * metrics["count"]
        for sink in self.sinks:
            sink.on_item(dataclasses.replace(event, metrics=metrics))
        if event.split == "train" and (event.step % self.log_frequency == 0 or event.step in (1, self.last_step)):
            self._record(event.step, "train", event.epoch, self._reported(means), skipped=metrics.get("skipped", 0))

    def _reported(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"loss": means["loss"], **self.summarize(means)}

    def _record(self, step: int, split: str, epoch: int, reported: Mapping[str, float], **counters: int) -> None:
        finite = {name: float(value) if math.isfinite(value) else None for name, value in reported.items()}
        self.latest[split] = record = {"step": step, "split": split, "epoch": epoch, **finite, **counters}
        for sink in self.sinks:
            sink.on_record(dict(record))


class Guarded(Sink):
    """Hands a sink's exception to `report`, so that the others go on while the loop saves. Then it hears the end."""

    def __init__(self, sink: Sink, report: Callable[[BaseException], None]) -> None:
        self._sink, self._report, self._failed = sink, report, False
        for name in vars(Sink):
            if name.startswith("on_"):
                setattr(self, name, functools.partial(self._call, name))

    def _call(self, name: str, *arguments: object) -> None:
        try:
            if name == "on_end" or not self._failed:
                getattr(self._sink, name)(*arguments)
        except BaseException as error:  # on a closed pipe, rich raises SystemExit
            self._failed = True
            self._report(error)


class BackgroundProcessor:
    """Runs a `Processor` on a thread behind a bounded queue, so that the loop never waits for a log line."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._queue: queue.Queue[Event] = queue.Queue(_QUEUE_LENGTH)
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._drain, name="bdh-events", daemon=True)
        self._thread.start()

    def _drain(self) -> None:
        ended = False
        while not ended:
            event = self._queue.get()
            ended = isinstance(event, End)
            try:
                if ended or self._failure is None:
                    self._processor.emit(event)
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                self._queue.task_done()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def emit(self, event: Event) -> None:
        self._raise_failure()
        self._queue.put(event)

    def settled(self) -> Processor:
        """Waits for all events so far, and returns a snapshot of the aggregates."""
        self._queue.join()
        self._raise_failure()
        inner = self._processor
        return Processor(sums=copy.deepcopy(inner.sums), latest=dict(inner.latest))

    def close(self, event: End) -> None:
        self._queue.put(event)
        self._thread.join()
        self._raise_failure()
