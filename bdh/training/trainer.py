"""A task's steps, compiled for a mesh."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from bdh.errors import Error
from bdh.layer.chips import chip_of
from bdh.migration import migrate_role
from bdh.runtime.config import MeshConfig
from bdh.runtime.mesh import check_mesh, make_mesh
from bdh.training import costs, optimizer, step
from bdh.training.batches import Share
from bdh.training.config import MOST_STEPS, RunConfig
from bdh.training.freezing import frozen_among
from bdh.training.placement import batch_sharding, place
from bdh.training.sizing import Sizing, size_in_bytes
from bdh.training.step import Metrics, Split, TrainState
from bdh.training.task import Task, Variables

_SMALL_MODEL, _SMALL_BATCH = 4_000_000, 1 << 20  # parameters and bytes, below which the host may be the slower
_STEPS_A_DISPATCH = 10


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
        self.total_steps = training.total_steps(examples)
        if self.total_steps > MOST_STEPS:
            raise Error(f"training.epochs gives {self.total_steps:,} steps, and the limit is {MOST_STEPS:,}")

        self.rate = optimizer.make_schedule(config.optimizer, self.total_steps, task.width)
        self._stored_names = stored_names
        self._tx = optimizer.chain(config.optimizer, self.rate, self._labels)
        self._one_step = functools.partial(
            step.train_step, task=task, tx=self._tx, rate=self.rate, freeze=training.freeze, ema=config.optimizer.ema
        )

        initial = self._initializer(training.batch_size)
        shapes = jax.eval_shape(initial, self.seed)
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(shapes.params))
        rows = training.batch_size // training.grad_accum_steps
        wanted = MeshConfig() if absent_mesh else config.runtime.mesh
        self.mesh = make_mesh(devices, wanted, rows, task.neuron_groups, self.parameter_count)
        if absent_mesh:
            check_mesh(absent_mesh, rows, task.neuron_groups)
        shardings = jax.tree.map_with_path(self._sharding, shapes)
        self.abstract_state: TrainState = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes, shardings
        )
        whole = NamedSharding(self.mesh, PartitionSpec())
        self.frozen = jax.device_put(task.frozen(), whole)
        self._initial = jax.jit(initial, out_shardings=shardings)
        self._valid = jax.jit(functools.partial(step.valid_step, task=task), static_argnames="split")

        axes, device = vars(absent_mesh) if absent_mesh else self.mesh.shape, self.mesh.local_devices[0]
        self.sizing = Sizing(
            task, training, axes, device, config.chip or chip_of(device), self.abstract_state, self._trace
        )
        self.split = self.sizing.split(training.batch_size)
        one_step = functools.partial(self._one_step, split=self.split)
        compiled = functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, whole))
        self.step, self._steps = compiled(one_step), compiled(functools.partial(step.train_steps, one_step))
        self.steps_per_dispatch = config.runtime.steps_per_dispatch or self._automatic_steps()

    def _initializer(self, rows: int) -> jax.stages.Wrapped:
        scaled, ema = self.config.product_dtype() == "float16", bool(self.config.optimizer.ema)
        return jax.jit(functools.partial(step.initial_state, self.task, self._tx, rows, scale_loss=scaled, ema=ema))

    def _sharding(self, path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        first, *rest = optimizer.path_names(path)
        spec = self.task.partition(("variables", "params", *rest) if first == "average" else (first, *rest), leaf.shape)
        fits = all(size % self.mesh.shape.get(axis, 1) == 0 for size, axis in zip(leaf.shape, spec, strict=False))
        return NamedSharding(self.mesh, spec if fits else PartitionSpec())

    def _labels(self, params: PyTree) -> PyTree:
        def label(path: jax.tree_util.KeyPath, role: str, is_frozen: bool) -> str:
            return "frozen" if is_frozen else migrate_role(role, optimizer.path_names(path), self._stored_names)

        roles = jax.tree.broadcast(self.task.optimizer_labels(params), params)
        return jax.tree.map_with_path(label, roles, frozen_among(params, self.config.training.freeze))

    def count_parameters(self) -> str:
        params = self.abstract_state.params
        sizes = jax.tree.map(lambda role, part: (role != "frozen") * part.size, self._labels(params), params)
        trained = sum(jax.tree.leaves(sizes))
        return f"{self.parameter_count:,} parameters" + f", of which {trained:,} train" * (
            trained < self.parameter_count
        )

    def _trace(self, rows: int, micro_batches: int) -> ClosedJaxpr:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            state = jax.eval_shape(self._initializer(rows), self.seed)
            frozen = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self.frozen)
            one_step = functools.partial(self._one_step, split=Split(1, micro_batches))
            return jax.make_jaxpr(one_step)(state, frozen, self._abstract_batch(rows), self.seed)

    def step_costs(self) -> dict[str, int]:
        """What a step consumes, and its FLOPs on all devices. The first step then finds its trace made."""
        rows, length = self.config.training.batch_size, self.task._tokens_a_row
        with jax.set_mesh(self.mesh), jax.disable_jit(False):
            flops = costs.cost_of(self.step.trace(*self.abstract_arguments()).jaxpr.jaxpr).flops
        return {**({"tokens": rows * length} if length else {"examples": rows}), "flops": flops}

    def _automatic_steps(self) -> int:
        if self.sizing.chip.platform == "cpu" or self.parameter_count > _SMALL_MODEL or not self.config.runtime.jit:
            return 1
        return (
            _STEPS_A_DISPATCH
            if size_in_bytes(self._abstract_batch(self.config.training.batch_size)) <= _SMALL_BATCH
            else 1
        )

    def initial_state(self) -> TrainState:
        with jax.set_mesh(self.mesh):
            return self._initial(self.seed)

    def train(self, state: TrainState, batch: Share) -> tuple[TrainState, Metrics]:
        """Queues one step. It takes over the buffers of `state`."""
        with jax.set_mesh(self.mesh):
            return self.step(state, self.frozen, place(self.mesh, batch), self.seed)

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
                state, self.frozen, place(self.mesh, stacked, None), self.seed, np.int32(len(batches))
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
        return self.abstract_state, self.frozen, self._abstract_batch(rows, batch_sharding(self.mesh, rows)), self.seed

    def validate(self, variables: Variables, batch: Share, at_step: int, index: int) -> Metrics:
        split = self.sizing.split(batch.rows)
        with jax.set_mesh(self.mesh):
            everything = {**self.frozen, **variables}
            return self._valid(
                everything, place(self.mesh, batch), np.int32(at_step), np.int32(index), self.seed, split=split
            )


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
