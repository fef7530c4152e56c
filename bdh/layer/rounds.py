"""A block's rounds, one after another, as a pure function of their variables."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Key, PyTree

from bdh.errors import Error
from bdh.layer import dropout, edits
from bdh.layer.block import Block, Vectors
from bdh.layer.context import Context, State
from bdh.layer.memory.sequence import describe

Variables = Mapping[str, PyTree]

KEEP_SUMS = jax.checkpoint_policies.save_only_these_names("scores", "a")  # narrow, and dear to make


class Results(NamedTuple):
    v: Vectors
    state: State  # its arrays begin with (B, L)
    density: Mapping[str, Float[Array, "B samples"]]  # of x and y
    activity: Mapping[str, Float[Array, "B L T n"]]
    losses: Mapping[str, Float[Array, ""]]  # summed over the rounds
    changed: Sequence[Variables]  # the collections that blocks may change, such as "batch_stats"


class Extras(NamedTuple):
    """What only a block of the user's own, or one that is being watched, has use for."""

    first_round: PyTree = 0
    key: Key[Array, ""] | None = None  # for its own dropout
    edit: edits.Edit | None = None
    mutable: tuple[str, ...] = ()


def run(
    block: Block, weights: Sequence[Variables], v: Vectors, state: State, context: Context, extras: Extras
) -> Results:
    """`weights` has one entry for all rounds, or one for each."""
    depth, weights, plan = block.config.n_layer, list(weights), context.plan

    def one_round(number: PyTree, variables: Variables, v: Vectors, state: State, *earlier: Vectors) -> PyTree:
        round, seeds = extras.first_round + number, context.seeds and dropout.for_layer(context.seeds, number)
        edit = extras.edit and functools.partial(edits.edited, extras.edit, round)
        own = context.replace(round=round, seeds=seeds, edit=edit, earlier=earlier)  # type: ignore[attr-defined]
        rngs = {} if extras.key is None else {"dropout": _fold_in(extras.key, number, context.rows[0])}
        result, sown = block.apply(variables, v, state, own, rngs=rngs, mutable=["density", "losses", *extras.mutable])
        after, state = _checked(block, result, v, state)
        return after, (state, sown)

    def state_of(number: int | Array) -> State:
        return jax.tree.map(lambda leaf: leaf[:, number], state)

    if context.stock and plan.recompute:  # in a loop, XLA cannot hold several rounds' recomputed arrays at once
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *weights) if len(weights) > 1 else None
        again = one_round if type(block) is not Block else jax.checkpoint(one_round, policy=KEEP_SUMS)
        v, scanned = jax.lax.scan(
            lambda v, own: again(own[0], own[1] or weights[0], v, state_of(own[0])), v, (jnp.arange(depth), stacked)
        )
        # Not a transpose, whose layout XLA would give to a run's whole carry, at the price of a copy of that.
        leaves, structure = jax.tree.flatten(scanned)
        outputs = [jax.tree.unflatten(structure, own) for own in zip(*map(jnp.unstack, leaves), strict=True)]
    else:
        traced_once, outputs = jax.jit(one_round), []
        earlier: list[Vectors] = []
        for number in range(depth):
            call: Callable[..., PyTree] = functools.partial(traced_once if context.stock else one_round, number)
            call = jax.checkpoint(call, policy=KEEP_SUMS) if plan.recompute else call
            v, (after, sown) = call(own := weights[number % len(weights)], v, state_of(number), *earlier)
            earlier += [] if context.stock else [v]
            weights[number % len(weights)] = {**own, **{name: sown[name] for name in own if name in extras.mutable}}
            outputs.append((after, sown))

    def gathered(collection: str) -> dict[str, list[Array]]:
        found: dict[str, list[Array]] = {}
        for _, sown in outputs:
            for path, leaf in jax.tree.leaves_with_path(sown.get(collection, {})):
                found.setdefault(path[-2].key, []).append(leaf)
        return found

    return Results(
        v=v,
        state=jax.tree.map(lambda *each: jnp.stack(each, 1), *(after for after, _ in outputs)),
        density={name: jnp.stack(each).mean(0) for name, each in gathered("density").items()},
        activity={
            name: jnp.stack(list(map(edits.side_by_side, each)), 1, dtype=jnp.float32)
            for name, each in gathered("activity").items()
        },
        losses={name: _sum(name, each) for name, each in gathered("losses").items()},
        changed=[{name: own[name] for name in own if name in extras.mutable} for own in weights],
    )


def _fold_in(key: Array, *numbers: int | Array) -> Array:
    return functools.reduce(jax.random.fold_in, numbers, key)


def _checked(block: Block, result: PyTree, v: Vectors, before: State) -> tuple[Vectors, State]:
    name = type(block).__name__
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], State)
    if not paired or getattr(result[0], "shape", None) != v.shape:
        raise Error(f"{name} must return (v, state) with v of shape {v.shape}, not {describe(result)}")
    if describe(result[1].own) != describe(before.own):
        raise Error(f"{name} must return a state.own like {describe(before.own)}, not {describe(result[1].own)}")
    return result[0].astype(jnp.float32), result[1]


def _sum(name: str, losses: list[Array]) -> Float[Array, ""]:
    if shapes := [jnp.shape(loss) for loss in losses if jnp.ndim(loss)]:
        raise Error(f"add_loss needs a scalar for {name}, such as a mean, not the shape {shapes[0]}")
    return jnp.stack(losses, dtype=jnp.float32).sum()
