"""One optimizer step and one validation step, as pure functions of a task."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Int, PyTree

from bdh.errors import Error
from bdh.training.freezing import held
from bdh.training.loss_scaling import LossScale
from bdh.training.task import Context, Outputs, Task, Variables

Metrics = dict[str, Array]

_INIT, _TRAIN, _VALID = range(3)  # the streams of randomness that a seed gives
_RESERVED = {"step", "split", "loss", "count"}


class TrainState(NamedTuple):
    """All that the next step depends on."""

    step: Int[Array, ""]  # batches consumed
    variables: Variables
    optimizer: optax.OptState
    carry: PyTree
    skipped: Int[Array, ""]  # steps dropped for a non-finite loss or gradient
    streak: Int[Array, ""]  # how many of those came last in a row
    loss_scale: LossScale | None = None  # in float16
    average: PyTree = None  # of the params, under `optimizer.ema`

    @property
    def averaged(self) -> Variables:
        """The variables that are measured and used."""
        return self.variables if self.average is None else {**self.variables, "params": self.average}

    @property
    def params(self) -> PyTree:
        return self.variables["params"]


class Split(NamedTuple):
    """How a batch is cut: among devices, and on each into micro-batches."""

    devices: int
    micro_batches: int

    def grouped(self, leaf: Array) -> Array:
        """(B, ...) to (devices, micro-batches, rows, ...)."""
        return leaf.reshape(self.devices, self.micro_batches, -1, *leaf.shape[1:])

    def scatter(self, leaf: Array) -> Array:
        """(B, ...) to (micro-batches, B / micro-batches, ...), leaving each row on its device."""
        return self.grouped(leaf).swapaxes(0, 1).reshape(self.micro_batches, -1, *leaf.shape[1:])


def _key(seed: Array, stream: int, index: Array | int = 0) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), index)


def initial_state(
    task: Task,
    tx: optax.GradientTransformation,
    batch_size: int,
    seed: Array,
    scale_loss: bool = False,
    ema: bool = False,
) -> TrainState:
    variables = dict(task.init(_key(seed, _INIT)))
    if "params" not in variables:
        raise Error(f'{type(task).__name__}.init must return a dict with the trained arrays under "params"')
    zero = jnp.zeros((), jnp.int32)
    return TrainState(
        step=zero,
        variables=variables,
        optimizer=tx.init(variables["params"]),
        carry=task.initial_carry(batch_size),
        skipped=zero,
        streak=zero,
        loss_scale=LossScale.initial() if scale_loss else None,
        average=variables["params"] if ema else None,
    )


def _call(task: Task, variables: Variables, batch: PyTree, context: Context) -> tuple[Metrics, Outputs]:
    result = task.loss(variables, batch, context)
    outputs = result if isinstance(result, Outputs) else Outputs(result)
    if taken := _RESERVED & set(outputs.metrics):
        raise Error(f"{type(task).__name__}.loss may not name a metric {', '.join(sorted(taken))}")
    structures = {jax.tree.structure(carry) for carry in (outputs.carry, context.carry)}
    if context.train and len(structures) > 1:
        raise Error(f"{type(task).__name__}.loss must return Outputs.carry with the structure of initial_carry")
    count = len(context.rows) if outputs.count is None else outputs.count
    metrics = {"loss": outputs.loss, **outputs.metrics, "count": count}
    for name, value in metrics.items():
        if jnp.ndim(value):
            raise Error(f"{type(task).__name__}.loss must give a scalar for {name}, not shape {jnp.shape(value)}")
    return {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}, outputs


def _merge(parts: Metrics) -> Metrics:
    """The metrics of a batch from those of its micro-batches, stacked."""
    counts = parts["count"]
    means = {name: jnp.where(counts > 0, values * counts, 0).sum() / counts.sum() for name, values in parts.items()}
    return {**means, "count": counts.sum()}


def _gradients(
    task: Task, state: TrainState, frozen: Variables, batch: PyTree, key: Array, split: Split, freeze: Sequence[str]
) -> tuple[PyTree, Metrics, PyTree, Variables]:
    """The gradient of the batch's mean loss, its metrics, the next carry and the untrained variables."""
    others: Variables = {name: value for name, value in state.variables.items() if name != "params"}
    pieces = (batch, jnp.arange(len(jax.tree.leaves(batch)[0])))
    scale = 1.0 if state.loss_scale is None else state.loss_scale.factor

    def loss(params: PyTree, others: Variables, piece: PyTree, carry: PyTree) -> tuple[Array, PyTree]:
        batch, rows = piece
        context = Context(step=state.step, key=key, train=True, rows=rows, carry=carry)
        metrics, outputs = _call(task, {**frozen, **others, "params": held(freeze, params)}, batch, context)
        return scale * metrics["loss"], (metrics, outputs.carry, {**others, **outputs.updates})

    differentiate = jax.grad(loss, has_aux=True)
    if split.micro_batches == 1:
        grads, (metrics, carry, others) = differentiate(state.params, others, pieces, state.carry)
        return optax.tree.scale(1 / scale, grads), metrics, carry, others

    def accumulate(running: PyTree, numbered: tuple[Array, PyTree]) -> tuple[PyTree, Metrics]:
        """The carry is updated in place: for a large model it is most of the memory."""
        (total, others, carry), (index, piece) = running, numbered
        own = jax.tree.map(lambda leaf: _row_major(leaf[:, index].reshape(-1, *leaf.shape[3:])), carry)
        grads, (metrics, own, others) = differentiate(state.params, others, piece, own)
        carry = jax.tree.map(lambda leaf, new: _with_slice(leaf, _row_major(new), index, axis=1), carry, own)
        return (optax.tree.add_scale(total, metrics["count"], grads), others, carry), metrics

    start = (optax.tree.zeros_like(state.params), others, jax.tree.map(split.grouped, state.carry))
    numbered = (jnp.arange(split.micro_batches), jax.tree.map(split.scatter, pieces))
    (total, others, carry), parts = jax.lax.scan(accumulate, start, numbered)
    metrics, carry = _merge(parts), jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[3:]), carry)
    return optax.tree.scale(1 / (scale * metrics["count"]), total), metrics, carry, others


def _row_major(array: Array) -> Array:
    """Or XLA gives the whole carry the layout that suits a slice's products, and copies it in and out."""
    if jax.sharding.get_abstract_mesh().size > 1:  # XLA would gather the array to constrain it
        return array
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def _with_slice(array: Array, new: Array, index: Array, axis: int) -> Array:
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    return jax.lax.dynamic_update_index_in_dim(array, new.reshape(shape).astype(array.dtype), index, axis)


def train_step(
    state: TrainState,
    frozen: Variables,
    batch: PyTree,
    seed: Array,
    *,
    task: Task,
    tx: optax.GradientTransformationExtraArgs,
    rate: optax.Schedule,
    split: Split,
    freeze: Sequence[str] = (),
    ema: float | None = None,
) -> tuple[TrainState, Metrics]:
    """Consumes a batch. Anything non-finite leaves weights and optimizer as they were, and resets the carry."""
    key = _key(seed, _TRAIN, state.step)
    grads, metrics, carry, others = _gradients(task, state, frozen, batch, key, split, freeze)
    updates, optimizer = tx.update(grads, state.optimizer, state.params, value=metrics["loss"])
    variables = {**others, "params": optax.apply_updates(state.params, updates)}

    grad_norm = optax.tree.norm(grads)
    first_carry = task.initial_carry(len(jax.tree.leaves(batch)[0]))
    # A carry may keep an infinity that it began with, such as a running maximum's.
    sound = jax.tree.map(lambda leaf, first: jnp.isfinite(leaf) | (leaf == first), carry, first_carry)
    forward_good = _all((jnp.isfinite(metrics["loss"]), sound))
    good = forward_good & _all(jax.tree.map(jnp.isfinite, (grad_norm, variables)))
    # A gradient that overflowed under too large a loss scale is routine: it is skipped, and is no sign of divergence.
    overflowed, loss_scale = jnp.array(False), state.loss_scale
    if loss_scale is not None:
        overflowed = forward_good & ~jnp.isfinite(grad_norm) & loss_scale.can_shrink
        metrics["loss_scale"], loss_scale = loss_scale.factor, loss_scale.adjusted(overflowed)
    variables, optimizer = optax.tree.where(good, (variables, optimizer), (dict(state.variables), state.optimizer))
    if ema:  # not optax.incremental_update, whose rounding would move a frozen weight
        moved = optax.tree.add_scale(state.average, 1 - ema, optax.tree.sub(variables["params"], state.average))
        state = state._replace(average=optax.tree.where(good, moved, state.average))
    carry = optax.tree.where(good | overflowed, carry, first_carry)
    skipped, streak = state.skipped + ~good, jnp.where(good, 0, jnp.where(overflowed, 1, state.streak + 1))
    metrics |= {
        "loss": jnp.where(good | overflowed, metrics["loss"], jnp.nan),
        "grad_norm": grad_norm,
        "learning_rate": jnp.asarray(rate(state.step - state.skipped)),
        "skipped": skipped,
        "streak": streak,
    }
    after = state._replace(step=state.step + 1, variables=variables, optimizer=optimizer, carry=carry)
    return after._replace(skipped=skipped, streak=streak, loss_scale=loss_scale), metrics


def _all(flags: PyTree) -> Array:
    return jnp.stack([leaf.all() for leaf in jax.tree.leaves(flags)]).all()


def train_steps(
    one_step: Callable[..., tuple[TrainState, Metrics]],
    state: TrainState,
    frozen: Variables,
    batches: PyTree,
    seed: Array,
    count: Int[Array, ""],
) -> tuple[TrainState, Metrics]:
    """Consumes the first `count` of some stacked batches, and stacks their metrics."""
    traced = jax.jit(one_step, inline=True)

    def take(index: Array | int, state: TrainState) -> tuple[TrainState, Metrics]:
        return traced(state, frozen, jax.tree.map(lambda leaf: leaf[index], batches), seed)

    def advance(index: Array, running: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
        state, metrics = take(index, running[0])
        return state, jax.tree.map(lambda stack, new: _with_slice(stack, new, index, axis=0), running[1], metrics)

    room, (_, metrics) = len(jax.tree.leaves(batches)[0]), jax.eval_shape(take, 0, state)
    return jax.lax.fori_loop(
        0, count, advance, (state, jax.tree.map(lambda leaf: jnp.zeros(room, leaf.dtype), metrics))
    )


def valid_step(
    variables: Variables, batch: PyTree, step: Array, index: Array, seed: Array, *, task: Task, split: Split
) -> Metrics:
    def measure(piece: PyTree) -> Metrics:
        batch, rows = piece
        return _call(task, variables, batch, Context(step, _key(seed, _VALID, index), False, rows))[0]

    pieces = (batch, jnp.arange(len(jax.tree.leaves(batch)[0])))
    if split.micro_batches == 1:
        return measure(pieces)
    return _merge(jax.lax.map(measure, jax.tree.map(split.scatter, pieces)))
