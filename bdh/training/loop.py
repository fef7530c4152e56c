"""The training loop. It steps, validates and saves; all reporting is events."""

import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping

import jax
from jaxtyping import PyTree

from bdh import hosts
from bdh.errors import Error
from bdh.training import batches
from bdh.training.checkpoints import Checkpointer, Progress
from bdh.training.events import Artifacts, EpochEnd, Event, Item
from bdh.training.processors import BackgroundProcessor, Processor
from bdh.training.profiling import Profiler
from bdh.training.program import Program
from bdh.training.signals import StopRequest
from bdh.training.step import Metrics, TrainState
from bdh.training.task import Variables

DIVERGED_AFTER = 5  # non-finite steps in a row


def validation_events(
    program: Program, variables: Variables, split: str, step: int, most: int | None
) -> Iterator[Event]:
    """One pass over the validation data, or over `most` batches of it."""
    examples = program.task.valid_data()
    if examples is None or not len(examples):
        return
    chosen = batches.valid_batches(examples, program.config.training.batch_size, most, program.own_rows)
    epoch = max(step - 1, 0) // program.steps_per_epoch + 1
    in_flight: collections.deque[Metrics] = collections.deque()
    with batches.reading(chosen) as source:
        for index, batch in enumerate(source):
            metrics = program.validate(variables, batch, step, index)
            in_flight.append(metrics)
            if len(in_flight) >= program.config.runtime.tasks_max:
                jax.block_until_ready(in_flight.popleft())
            yield Item(split, step, epoch, index + 1, len(chosen), metrics)
    jax.block_until_ready(list(in_flight))
    yield EpochEnd(split, step, epoch)


@dataclasses.dataclass
class Loop:
    program: Program
    state: TrainState
    progress: Progress
    events: BackgroundProcessor
    checkpointer: Checkpointer
    stop: StopRequest
    profiler: Profiler
    waited: float = 0.0  # seconds spent waiting for batches

    def __post_init__(self) -> None:
        self._options = self.program.config.training
        self._in_flight: collections.deque[list[Mapping[str, PyTree]]] = collections.deque()
        self._saved_at, self._vote = time.monotonic(), hosts.Vote()

    def run(self) -> str:
        """Trains until the end or a stop, and says which."""
        program, progress, size = self.program, self.progress, self._options.batch_size
        if not self._done():
            stream = program.task.train_stream(program.config.seed, size)
            steps = range(progress.step, program.total_steps)
            with batches.reading(batches.train_batches(stream, size, steps, program.own_rows)) as source:
                timed = self._timed(source)
                while group := list(itertools.islice(timed, self._steps_to_dispatch())):
                    with self.profiler.around(progress.step, len(group), self._await_steps):
                        self._dispatch(group)
                    stopping, overdue = self._ask_hosts()
                    self._validate_and_save(stopping or overdue)
                    if self._done():
                        break
                    if stopping:
                        return "interrupted"
        return "finished" if progress.step >= program.total_steps else "stopped early"

    def _ask_hosts(self) -> tuple[bool, bool]:
        """Whether any process has had a signal, and whether any finds a checkpoint overdue."""
        late = time.monotonic() - self._saved_at >= 60 * self._options.checkpoint_minutes
        if late:
            self._saved_at = time.monotonic()  # the answer may lag, and asking twice would save twice
        number, overdue = self._vote([self.stop.signal or 0, late])
        self.stop.signal = self.stop.signal or number or None
        return bool(number), bool(overdue)

    def _done(self) -> bool:
        patience = self._options.early_stopping_patience
        return self.progress.step >= self.program.total_steps or self.progress.stale >= (patience or float("inf"))

    def _timed(self, source: Iterator[batches.Share]) -> Iterator[batches.Share]:
        began = time.monotonic()
        for batch in source:
            self.waited += time.monotonic() - began
            yield batch
            began = time.monotonic()

    def _steps_to_dispatch(self) -> int:
        """A dispatch ends where a validation or a checkpoint is due, and where a profile starts or stops."""
        frequencies = (self._options.eval_frequency, self._options.checkpoint_frequency, self._options.keep_every)
        until = [frequency - self.progress.step % frequency for frequency in frequencies if frequency]
        until += [edge - self.progress.step for edge in self.profiler.edges if edge > self.progress.step]
        return min([self.program.steps_per_dispatch, *until])

    def _dispatch(self, group: list[batches.Share]) -> None:
        self.state, by_step = self.program.dispatch(self.state, group)
        progress, steps_per_epoch = self.progress, self.program.steps_per_epoch
        for metrics in by_step:
            epoch, index = divmod(progress.step, steps_per_epoch)
            progress.step += 1
            self.events.emit(Item("train", progress.step, epoch + 1, index + 1, steps_per_epoch, metrics))
            if index + 1 == steps_per_epoch:
                self.events.emit(EpochEnd("train", progress.step, epoch + 1))
        self._in_flight.append(by_step)
        self._await_steps(leave=self.program.config.runtime.tasks_max - 1)

    def _await_steps(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            if max(int(metrics["streak"]) for metrics in self._in_flight.popleft()) >= DIVERGED_AFTER:
                raise Error(
                    f"training diverged: the loss or its gradient was non-finite {DIVERGED_AFTER} steps in a row, "
                    f"by step {self.progress.step}; no such step reached the weights or a checkpoint\n"
                    "Lower optimizer.learning_rate, or set optimizer.grad_clip_norm or optimizer.zclip."
                )

    def _validate_and_save(self, urgent: bool) -> None:
        options, progress = self._options, self.progress

        def due(frequency: int | None) -> bool:
            return bool(frequency and progress.step % frequency == 0)

        if self._done() or due(options.eval_frequency):
            self._validate()
        kept = due(options.checkpoint_frequency) or due(options.keep_every) or progress.best_step == progress.step
        if kept or urgent or self._done():
            self._await_steps()
            progress.sums = self.events.settled().sums  # also puts every line up to here on disk first
            self.checkpointer.save(self.state, progress)
            self._saved_at = time.monotonic()

    def _validate(self) -> None:
        """Validates, keeps track of the best, and writes the task's artifacts."""
        self._await_steps()
        progress, program = self.progress, self.program
        validation = functools.partial(validation_events, program, self.state.variables, "valid", progress.step)
        if self._done():
            self._judge(self._report(validation(None)))
        else:
            # Judged before it is reported: a run that stops early also ends on the whole split.
            held, scratch = list(validation(self._options.eval_batches)), Processor()
            for event in held:
                scratch.emit(event)
            self._judge(scratch)
            self._report(validation(None) if self._done() else held)
        if not program.task._has_artifacts(self._done()):
            return
        # A user's task gets NumPy arrays, which it may keep after the next step has taken the device's buffers.
        on_device = program.task._draws_on_device and not program.mesh.is_multi_process
        variables = {**program.frozen, **self.state.variables}
        variables = jax.device_put(variables, program.mesh.local_devices[0]) if on_device else hosts.fetch(variables)
        if hosts.is_leader():
            self.events.emit(Artifacts(progress.step, program.task.artifacts(variables, self._done())))

    def _report(self, events: Iterable[Event]) -> Processor:
        for event in events:
            self.events.emit(event)
        return self.events.settled()

    def _judge(self, aggregates: Processor) -> None:
        if "valid" not in aggregates.latest:
            return
        progress, loss = self.progress, aggregates.latest["valid"]["loss"]
        if loss is not None and (progress.best_loss is None or loss < progress.best_loss):
            progress.best_step, progress.best_loss, progress.stale = progress.step, loss, 0
        else:
            progress.stale += 1
