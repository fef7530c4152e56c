"""The training loop. It steps, validates and saves; all reporting is events."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Generator, Iterable, Iterator, Mapping

import jax
from jaxtyping import PyTree

from bdh.errors import Error
from bdh.runtime import hosts
from bdh.training import batches
from bdh.training.checkpoints import Checkpointer, Progress
from bdh.training.events import Artifacts, EpochEnd, Event, Item
from bdh.training.placement import own_rows
from bdh.training.processors import BackgroundProcessor, Processor
from bdh.training.profiling import Profiler
from bdh.training.signals import Stopped, StopRequest
from bdh.training.step import Metrics, TrainState
from bdh.training.stopwatch import Stopwatch
from bdh.training.task import Variables
from bdh.training.trainer import Trainer

logger = logging.getLogger(__name__)

DIVERGED_AFTER = 5  # non-finite steps in a row


def validation_events(
    trainer: Trainer, variables: Variables, split: str, step: int, most: int | None
) -> Generator[Event, None, None]:
    """One pass over each part of the validation data, or over `most` batches of it."""
    parts, size = trainer.task._validation_parts(), trainer.config.training.batch_size
    epoch = max(step - 1, 0) // trainer.steps_per_epoch + 1
    in_flight: collections.deque[Metrics] = collections.deque()
    for name, (examples, _) in parts.items():
        chosen = batches.valid_batches(examples, size, most, functools.partial(own_rows, trainer.mesh))
        with batches.reading(chosen) as source:
            for index, batch in enumerate(source):
                metrics = trainer.validate(variables, batch, step, index)
                in_flight.append(metrics)
                if len(in_flight) >= trainer.config.runtime.tasks_max:
                    jax.block_until_ready(in_flight.popleft())
                yield Item(split, step, epoch, index + 1, len(chosen), metrics, name)
    jax.block_until_ready(list(in_flight))
    if parts:
        yield EpochEnd(split, step, epoch, {name: part.weight for name, part in parts.items() if name})


@dataclasses.dataclass
class Loop:
    trainer: Trainer
    state: TrainState
    progress: Progress
    events: BackgroundProcessor
    checkpointer: Checkpointer
    stop: StopRequest
    profiler: Profiler
    stopwatch: Stopwatch
    waited: float = 0.0  # seconds spent waiting for batches

    def __post_init__(self) -> None:
        self._options = self.trainer.config.training
        self._in_flight: collections.deque[list[Mapping[str, PyTree]]] = collections.deque()
        self._first_step = self.progress.step
        self._fork = self.trainer.config.optimizer.lr_schedule.decay_start(self.trainer.total_steps) or 0
        self._saved_at, self._vote = time.monotonic(), hosts.Vote()
        self._saved_step, self._stopping, self._overdue = self.progress.step, False, False

    def run(self) -> str:
        """Trains until the end or a stop, and says which."""
        trainer, progress, size = self.trainer, self.progress, self._options.batch_size
        if progress.validating:
            self._settle()
        if not (self._done() or progress.validating):
            stream = trainer.task.train_stream(trainer.config.seed, size)
            steps = range(progress.step, trainer.total_steps)
            with batches.reading(
                batches.train_batches(stream, size, steps, functools.partial(own_rows, trainer.mesh))
            ) as source:
                timed = self._timed(source)
                while group := list(itertools.islice(timed, self._steps_to_dispatch())):
                    with self.profiler.around(progress.step, len(group), self._await_steps):
                        self._dispatch(group)
                    self._validate_and_save()
                    if self._done() or self._stopping or progress.validating:
                        break
        if progress.validating or not self._done():
            self._save()
            return "interrupted"
        return "finished" if progress.step >= trainer.total_steps else "stopped early"

    def _ask_hosts(self) -> None:
        """Notes whether any process finds a checkpoint overdue, and raises `Stopped` if any has had a signal."""
        late = time.monotonic() - self._saved_at >= 60 * self._options.checkpoint_minutes
        if late:
            self._saved_at = time.monotonic()  # the answer may lag, and asking twice would save twice
        number, overdue = self._vote([self.stop.signal or 0, late])
        self.stop.signal = self.stop.signal or number or None
        self._stopping, self._overdue = self._stopping or bool(number), self._overdue or bool(overdue)
        if self._stopping:
            raise Stopped

    def _done(self, progress: Progress | None = None) -> bool:
        progress, patience = progress or self.progress, self._options.early_stopping_patience
        return progress.step >= self.trainer.total_steps or progress.stale >= (patience or float("inf"))

    def _timed(self, source: Iterator[batches.Share]) -> Iterator[batches.Share]:
        began = time.monotonic()
        for batch in source:
            self.waited += time.monotonic() - began
            yield batch
            began = time.monotonic()

    def _steps_to_dispatch(self) -> int:
        """A dispatch ends where a validation or a checkpoint is due, where a decay begins, and where a profile does."""
        frequencies = (self._options.eval_frequency, self._options.checkpoint_frequency, self._options.keep_every)
        until = [frequency - self.progress.step % frequency for frequency in frequencies if frequency]
        until += [edge - self.progress.step for edge in (*self.profiler.edges, self._fork) if edge > self.progress.step]
        return min([self.trainer.steps_per_dispatch, *until])

    def _dispatch(self, group: list[batches.Share]) -> None:
        compiles, alone = self.progress.step == self._first_step, not self.trainer.mesh.is_multi_process
        if not compiles:
            self.stopwatch.start()
        with self.stop.with_nothing_to_save() if compiles and alone else contextlib.nullcontext():
            self.state, by_step = self.trainer.dispatch(self.state, group)
        self.stopwatch.start()
        progress, steps_per_epoch = self.progress, self.trainer.steps_per_epoch
        for metrics in by_step:
            epoch, index = divmod(progress.step, steps_per_epoch)
            progress.step += 1
            self.events.emit(Item("train", progress.step, epoch + 1, index + 1, steps_per_epoch, metrics))
            if index + 1 == steps_per_epoch:
                self.events.emit(EpochEnd("train", progress.step, epoch + 1))
        self._in_flight.append(by_step)
        self._await_steps(leave=self.trainer.config.runtime.tasks_max - 1)

    def _await_steps(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            streaks = [int(metrics["streak"]) for metrics in self._in_flight.popleft()]
            self.stopwatch.lap(len(streaks))
            if max(streaks) >= DIVERGED_AFTER:
                raise Error(
                    f"training diverged: the loss or its gradient was non-finite {DIVERGED_AFTER} steps in a row, "
                    f"by step {self.progress.step}; no such step reached the weights or a checkpoint\n"
                    "Lower optimizer.learning_rate, or set optimizer.grad_clip_norm or optimizer.zclip."
                )

    def _validate_and_save(self) -> None:
        """Saves first, so that a stop during a long validation loses nothing. A resumed run then begins with it."""
        options, progress = self._options, self.progress

        def due(frequency: int | None) -> bool:
            return bool(frequency and progress.step % frequency == 0)

        progress.validating = self._done() or due(options.eval_frequency)
        if forks := progress.step == self._fork:  # a longer run will go on from here, with the best so far
            progress.kept = [*progress.kept, *filter(None, (progress.step, progress.best_step))]
        if due(options.checkpoint_frequency) or due(options.keep_every) or forks or self._done():
            self._save()
        self._settle()

    def _settle(self) -> None:
        """Does this step's validation if that is due, and whatever saving follows from it or from the hosts' vote."""
        with contextlib.suppress(Stopped):
            self._ask_hosts()
            if self.progress.validating:
                self._validate()
        if self._stopping or self._overdue or self.progress.best_step == self.progress.step:
            self._save()

    def _save(self) -> None:
        self._await_steps()
        if self._saved_step != self.progress.step:
            self.progress.sums = self.events.settled().sums  # also puts every line up to here on disk first
            self.checkpointer.save(self.state, self.progress)
        self._saved_step, self._saved_at, self._overdue = self.progress.step, time.monotonic(), False

    def _validation(self, most: int | None) -> Iterator[Event]:
        with contextlib.closing(
            validation_events(self.trainer, self.state.averaged, "valid", self.progress.step, most)
        ) as events:
            for event in events:
                self._ask_hosts()
                yield event

    def _validate(self) -> None:
        """The last validation covers the whole split. The best is always chosen on the same examples."""
        self._await_steps()
        self.stopwatch.pause()
        progress, most = self.progress, self._options.eval_batches
        sizes = [len(part.examples) for part in self.trainer.task._validation_parts().values()]
        count = sum(min(size, most * self._options.batch_size) if most else size for size in sizes)
        if count == sum(sizes):
            judged = self._judged(self._report(self._validation(None)), count)
        else:  # judged before it is reported, since that may end the run
            held, scratch = list(self._validation(most)), Processor()
            for event in held:
                scratch.emit(event)
            judged = self._judged(scratch, count)
            if self._done(judged):
                self._save()
            self._report(self._validation(None) if self._done(judged) else held)
        if self._done(judged):
            self._save()
        self._draw(final=self._done(judged))
        self.events.settled()
        vars(progress).update(vars(judged), sums=progress.sums, validating=False)
        if self._saved_step == progress.step:
            self.checkpointer.amend(progress)

    def _draw(self, final: bool) -> None:
        trainer = self.trainer
        if not trainer.task._has_artifacts(final):
            return
        # A user's task gets NumPy arrays, which it may keep after the next step has taken the device's buffers.
        alone, variables = not trainer.mesh.is_multi_process, {**trainer.frozen, **self.state.averaged}
        on_device = trainer.task._draws_on_device and alone
        variables = jax.device_put(variables, trainer.mesh.local_devices[0]) if on_device else hosts.fetch(variables)
        if hosts.is_leader():
            with self.stop.at_once() if alone else contextlib.nullcontext():
                contents = trainer.task.artifacts(variables, final)
            self.events.emit(Artifacts(self.progress.step, contents))

    def _report(self, events: Iterable[Event]) -> Processor:
        for event in events:
            self.events.emit(event)
        return self.events.settled()

    def _judged(self, aggregates: Processor, count: int) -> Progress:
        """The progress after a validation on `count` examples."""
        judged = dataclasses.replace(self.progress, judged_on=count)
        if "valid" not in aggregates.latest:
            return judged
        if judged.best_step is not None and self.progress.judged_on not in (None, count):
            logger.warning(
                "Validation has other examples now, so the best is chosen anew; step %d stays", judged.best_step
            )
            judged.kept, judged.best_loss = [*judged.kept, judged.best_step], None
        loss = aggregates.latest["valid"]["loss"]
        if loss is not None and (judged.best_loss is None or loss < judged.best_loss):
            return dataclasses.replace(judged, best_step=judged.step, best_loss=loss, stale=0)
        return dataclasses.replace(judged, stale=judged.stale + 1)
