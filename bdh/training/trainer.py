"""A task's steps, compiled for a mesh."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from bdh.errors import Error, first_line
from bdh.layer.chips import chip_of
from bdh.migration import migrate_labels
from bdh.runtime.config import MeshConfig
from bdh.runtime.mesh import check_mesh, make_mesh
from bdh.training import costs, optimizer, step
from bdh.training.batches import Share
from bdh.training.config import MOST_STEPS, RunConfig
from bdh.training.step import Metrics, Split, TrainState
from bdh.training.task import Task, Variables

_MEMORY_SHARE = 0.8  # of an accelerator's, that the estimate may fill; the rest is for its error
_PACKING = 1.15  # XLA's work space over the estimated live arrays, as typical of the presets on GPUs
_SMALL_MODEL, _SMALL_BATCH = 4_000_000, 1 << 20  # parameters and bytes, below which the host may be the slower
_STEPS_A_DISPATCH = 10


class Footprint(NamedTuple):
    """Of one step, estimated. The bytes are one device's, and the FLOPs those of one device's rows."""

    flops: int
    state_bytes: int
    work_bytes: int


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Trainer:
    """Everything that runs on devices. Making one checks the config against the task and compiles nothing.

    With `absent_mesh`, the batch is split as for a mesh of that shape, to plan for it. `stored_names` are those in
    the checkpoint that it is to resume.
    """

    def __init__(
        self,
        task: Task,
        config: RunConfig,
        devices: list[jax.Device],
        absent_mesh: MeshConfig | None = None,
        stored_names: Collection[str] = (),
    ) -> None:
        training = config.training
        if task.spans_batch and training.grad_accum_steps > 1:
            raise Error("training.grad_accum_steps must be 1: this task's loss has statistics over the whole batch")
        examples = len(task.train_data())
        if not examples:
            raise Error(f"{type(task).__name__}.train_data() is empty")
        self.task, self.config = task, config
        self.seed = np.uint32(config.seed)  # an argument, so that all seeds share compiled programs
        self.steps_per_epoch = math.ceil(examples / training.batch_size)
        self.total_steps = training.epochs * self.steps_per_epoch if training.epochs else training.max_iters
        if self.total_steps > MOST_STEPS:
            raise Error(f"training.epochs gives {self.total_steps:,} steps, and the limit is {MOST_STEPS:,}")

        self.rate = optimizer.make_schedule(config.optimizer, self.total_steps, task.width)
        self._tx = optimizer.chain(
            config.optimizer, self.rate, lambda params: migrate_labels(task.optimizer_labels(params), stored_names)
        )

        initial = self._initializer(training.batch_size)
        shapes = jax.eval_shape(initial, self.seed)
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(shapes.params))
        rows = training.batch_size // training.grad_accum_steps
        wanted = MeshConfig() if absent_mesh else config.runtime.mesh
        self.mesh = make_mesh(devices, wanted, rows, task.neuron_groups, self.parameter_count)
        self._axes: Mapping[str, int] = self.mesh.shape
        if absent_mesh:
            check_mesh(absent_mesh, rows, task.neuron_groups)
            self._axes = vars(absent_mesh)
        self._chip = chip_of(self.mesh.local_devices[0])
        shardings = jax.tree.map_with_path(self._sharding, shapes)
        self.abstract_state: TrainState = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes, shardings
        )
        whole = NamedSharding(self.mesh, PartitionSpec())
        self.frozen = jax.device_put(task.frozen(), whole)
        self._initial = jax.jit(initial, out_shardings=shardings)
        self._valid = jax.jit(functools.partial(step.valid_step, task=task), static_argnames="split")

        self._most_rows = self._rows_at_once()
        self.split = self._split(training.batch_size)
        one_step = functools.partial(step.train_step, task=task, tx=self._tx, rate=self.rate, split=self.split)
        compiled = functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, whole))
        self.step, self._steps = compiled(one_step), compiled(functools.partial(step.train_steps, one_step))
        self.steps_per_dispatch = config.runtime.steps_per_dispatch or self._automatic_steps()

    def _initializer(self, rows: int) -> jax.stages.Wrapped:
        scaled = self.config.product_dtype() == "float16"
        return jax.jit(functools.partial(step.initial_state, self.task, self._tx, rows, scale_loss=scaled))

    def _sharding(self, path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        spec = self.task.partition(optimizer.path_names(path), leaf.shape)
        fits = all(size % self.mesh.shape.get(axis, 1) == 0 for size, axis in zip(leaf.shape, spec, strict=False))
        return NamedSharding(self.mesh, spec if fits else PartitionSpec())

    def _devices_for(self, rows: int) -> int:
        """Validation's last batch may not divide; every device then takes all of it."""
        return self._axes["data"] if rows % self._axes["data"] == 0 else 1

    def _rows_at_once(self) -> int:
        """On one device: what the config and the task allow, and for a task of ours, what fits in memory."""
        training = self.config.training
        own = training.batch_size // self._axes["data"]
        most = min(own // training.grad_accum_steps, self.task.micro_batch_rows(self.mesh.local_devices[0]) or own)
        if self.task.spans_batch or not (self._chip.memory and self.task._fits_itself_to_memory):
            return most
        while True:
            most = max(rows for rows in range(1, most + 1) if own % rows == 0)
            needs = self.footprint(own // most)
            room = _MEMORY_SHARE * self._chip.memory - needs.state_bytes
            if most == 1 or needs.work_bytes <= room:
                return most
            most = max(1, int(most * room / needs.work_bytes))

    def _split(self, rows: int) -> Split:
        devices = self._devices_for(rows)
        own, most = rows // devices, rows if self.task.spans_batch else self._most_rows
        return Split(devices, next(count for count in range(1, own + 1) if own % count == 0 and own // count <= most))

    def footprint(self, micro_batches: int) -> Footprint:
        """From the step traced for one device's rows. The neuron axis is taken to divide all of its memory."""
        rows, split = self.config.training.batch_size // self._axes["data"], Split(1, micro_batches)
        one_step = functools.partial(step.train_step, task=self.task, tx=self._tx, rate=self.rate, split=split)
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            frozen = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self.frozen)
            arguments = (
                jax.eval_shape(self._initializer(rows), self.seed),
                frozen,
                self._abstract_batch(rows),
                self.seed,
            )
            cost = costs.cost_of(jax.make_jaxpr(one_step)(*arguments).jaxpr)
        return Footprint(
            cost.flops,
            _bytes(arguments) // self._axes["neuron"],
            int(_PACKING * cost.work_bytes) // self._axes["neuron"],
        )

    def step_costs(self) -> dict[str, int]:
        """What a step consumes, and its FLOPs on all devices. The first step then finds its trace made."""
        rows, length = self.config.training.batch_size, self.task._tokens_a_row
        with jax.set_mesh(self.mesh), jax.disable_jit(False):
            flops = costs.cost_of(self.step.trace(*self.abstract_arguments()).jaxpr.jaxpr).flops
        return {**({"tokens": rows * length} if length else {"examples": rows}), "flops": flops}

    def _automatic_steps(self) -> int:
        if self._chip.platform == "cpu" or self.parameter_count > _SMALL_MODEL or not self.config.runtime.jit:
            return 1
        return _STEPS_A_DISPATCH if _bytes(self._abstract_batch(self.config.training.batch_size)) <= _SMALL_BATCH else 1

    def _batch_sharding(self, rows: int, *leading: None) -> NamedSharding:
        return NamedSharding(
            self.mesh, PartitionSpec(*leading, "data") if self._devices_for(rows) > 1 else PartitionSpec()
        )

    def own_rows(self, rows: int) -> range:
        """The rows of a batch that lie on this process's devices."""
        places = self._batch_sharding(rows).addressable_devices_indices_map((rows,)).values()
        spans = [range(rows)[place[0]] for place in places if place]
        return range(min(span.start for span in spans), max(span.stop for span in spans))

    def place(self, share: Share, *leading: None) -> PyTree:
        """`leading` stands for the axes before the rows."""
        sharding, axis = self._batch_sharding(share.rows, *leading), len(leading)
        if not self.mesh.is_multi_process:
            return jax.device_put(share.arrays, sharding)

        def spread(own: np.ndarray) -> jax.Array:
            shape = (*own.shape[:axis], share.rows, *own.shape[axis + 1 :])
            return jax.make_array_from_process_local_data(sharding, own, shape)

        return jax.tree.map(spread, share.arrays)

    def check_size(self) -> None:
        """A CPU would swap, or be killed, where an accelerator reports that its memory is full."""
        if self._chip.platform == "cpu" and hasattr(os, "sysconf"):
            needed = _bytes(self.abstract_state) / jax.process_count()
            if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
                raise Error(
                    f"out of memory ({self.parameter_count:,} parameters and their training state need "
                    f"{needed / 1e9:,.0f} GB, and this machine has {memory / 1e9:,.0f})\n{self.memory_advice()}"
                )

    def initial_state(self) -> TrainState:
        with jax.set_mesh(self.mesh):
            return self._initial(self.seed)

    def train(self, state: TrainState, batch: Share) -> tuple[TrainState, Metrics]:
        """Queues one step. It takes over the buffers of `state`."""
        with jax.set_mesh(self.mesh):
            return self.step(state, self.frozen, self.place(batch), self.seed)

    def dispatch(self, state: TrainState, batches: Sequence[Share]) -> tuple[TrainState, list[Mapping[str, PyTree]]]:
        """Queues up to `steps_per_dispatch` steps at once, and gives each one's metrics."""
        if self.steps_per_dispatch == 1:
            state, metrics = self.train(state, *batches)
            return state, [metrics]
        # One program for any count, so that where a run was interrupted changes no bit.
        padded = [batch.arrays for batch in (*batches, *[batches[0]] * (self.steps_per_dispatch - len(batches)))]
        stacked = Share(jax.tree.map(lambda *each: np.stack(each), *padded), batches[0].rows)
        with jax.set_mesh(self.mesh):
            state, metrics = self._steps(
                state, self.frozen, self.place(stacked, None), self.seed, np.int32(len(batches))
            )
        return state, [_StepMetrics(metrics, index) for index in range(len(batches))]

    def _abstract_batch(self, rows: int, sharding: NamedSharding | None = None) -> PyTree:
        example = self.task.train_stream(0, rows)[:1].batch(1)[0]
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype, sharding=sharding), example
        )

    def abstract_arguments(self) -> tuple[PyTree, ...]:
        """What `step` takes, as shapes, for lowering it without allocating."""
        rows = self.config.training.batch_size
        return self.abstract_state, self.frozen, self._abstract_batch(rows, self._batch_sharding(rows)), self.seed

    def validate(self, variables: Variables, batch: Share, at_step: int, index: int) -> Metrics:
        split = self._split(batch.rows)
        with jax.set_mesh(self.mesh):
            everything = {**self.frozen, **variables}
            return self._valid(
                everything, self.place(batch), np.int32(at_step), np.int32(index), self.seed, split=split
            )

    def memory_advice(self) -> str:
        """Names only the options that would lower this run's memory."""
        training, task = self.config.training, self.task
        divisible = not task.spans_batch and training.batch_size // self.split.devices > self.split.micro_batches
        smaller = ["training.batch_size"] * (divisible or task.spans_batch or self.abstract_state.carry is not None)
        cures = [f"raise training.grad_accum_steps above {self.split.micro_batches}"] * divisible
        cures += [f"lower {' or '.join([*smaller, *task._size_options] or ['the size of the model'])}"]
        cures += ["spread the neurons over more devices with runtime.mesh.neuron"] * (task.neuron_groups > 1)
        return f"To need less, {', or '.join(cures)}."

    @contextlib.contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turns running out of memory into an `Error` that says which keys to change."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
            text = str(error).lower()
            if not (isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text):
                raise
            raise Error(f"out of memory ({first_line(error)})\n{self.memory_advice()}") from error


@dataclasses.dataclass(frozen=True, eq=False)
class _StepMetrics(Mapping[str, np.generic]):
    """One step's part of a dispatch's metrics. Reading it waits for the device, and queues nothing there."""

    stacked: Metrics
    index: int

    def __getitem__(self, name: str) -> np.generic:
        return np.asarray(self.stacked[name])[self.index]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stacked)

    def __len__(self) -> int:
        return len(self.stacked)
