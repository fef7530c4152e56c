"""From a rule for one token of one row to a batch of sequences, with padding, resets and recomputation."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.errors import Error
from bdh.layer.context import Context, State
from bdh.layer.memory import shift
from bdh.layer.memory.chunks import scan_chunks
from bdh.layer.positions import Tokens

Rule = Any  # a `Memory`, whose call comes here

_BLOCK = 8  # tokens
_SHORT = 32 * _BLOCK

Inputs = tuple[Float[Array, "*rows T H N"], Float[Array, "*rows T d"], Tokens]


def has_chunk(rule: Rule) -> bool:
    """An inherited `chunk` does not count below a new `step`, since it computes the old one."""
    chunks, steps = ([each for each in type(rule).__mro__ if name in vars(each)] for name in ("chunk", "step"))
    return len(chunks) > 1 and issubclass(chunks[0], steps[0])  # the last is the interface's


def chunk_takes_flags(rule: Rule) -> bool:
    return {"mask", "reset"} <= inspect.signature(rule.chunk).parameters.keys()


def initial_state(rule: Rule) -> PyTree:
    """For one row and layer, as arrays of definite dtypes."""
    try:
        state = rule.apply({}, method="initial_state")
    except (flax.errors.ScopeCollectionNotFound, flax.errors.ScopeParamNotFoundError):
        # `setup` makes parameters, which the state may not depend on. Without a scope, Flax skips `setup`.
        try:
            state = rule.initial_state()
        except (AttributeError, flax.errors.FlaxError) as error:
            raise Error(
                f"{type(rule).__name__}.initial_state may not use parameters, or anything else that `setup` makes "
                "beside them; for a learned start, test position == 0 in step"
            ) from error
    return as_arrays(state)


def as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def repeated(tree: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leading, *leaf.shape)), tree)


def as_state(own: PyTree) -> State:
    """A rule's state as users see it, with `rho` apart from the shifted heads' key."""
    rho, key = shift.split(own)
    return State(rho, key=key)


def example_token(rule: Rule) -> tuple[PyTree, Array, Array, Array]:
    """Arguments for `step`."""
    x, v = jnp.zeros((rule.heads, rule.neurons), jnp.float32), jnp.zeros(rule.width, jnp.float32)
    return initial_state(rule), x, v, jnp.zeros((), jnp.int32)


def call(rule: Rule, variables: Mapping[str, PyTree], method: str, *arguments: PyTree, **flags: PyTree) -> PyTree:
    """`step` or `chunk`, with its result checked."""
    result, name = rule.apply(variables, *arguments, method=method, **flags), f"{type(rule).__name__}.{method}"
    state, x = arguments[:2]
    wanted = (*x.shape[:-1], rule.width)
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "shape", None) == wanted):
        raise Error(f"{name} must return (a, state) with a of shape {wanted}, not {describe(result)}")
    if describe(result[1]) != describe(state):
        raise Error(f"{name} must return a state like the initial one, {describe(state)}, not {describe(result[1])}")
    return result[0].astype(jnp.float32), result[1]


def describe(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)


def _choose(flag: Array | None, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, flag), if_true, if_false)


def over_tokens(
    step: Callable[[PyTree, Array], tuple[Array, PyTree]], first: PyTree, state: PyTree, inputs: Array, tokens: Tokens
) -> tuple[Array, PyTree]:
    """Any recurrence along one row, whose state is `first` at the start of a document."""

    def advance(state: PyTree, token: tuple[Array, Tokens]) -> tuple[PyTree, Array]:
        return _flagged(lambda state: step(state, token[0]), first, state, token[1])[::-1]

    return jax.lax.scan(advance, state, (inputs, tokens))[::-1]


def _flagged(step: Callable[[PyTree], PyTree], first: PyTree, state: PyTree, token: Tokens) -> tuple[Array, PyTree]:
    """This defines padding and resets."""
    state = state if token.reset is None else _choose(token.reset, first, state)
    output, after = step(state)
    return output, after if token.mask is None else _choose(token.mask, after, state)


def by_steps(
    rule: Rule, variables: Mapping[str, PyTree], state: PyTree, inputs: Inputs, unroll: bool = False
) -> tuple[Array, PyTree]:
    """One row, token by token.

    The backward pass keeps one state for each block of tokens, and makes the others anew. In a long row spans of
    blocks are treated so in turn, and the states that are kept grow as √T.
    """

    @jax.jit  # traced once, however often it is unrolled
    def step(state: PyTree, token: Inputs) -> tuple[PyTree, Array]:
        x, v, place = token
        a, after = _flagged(
            lambda state: call(rule, variables, "step", state, x, v, place.positions), initial_state(rule), state, place
        )
        return _fusion_barrier(after, place.positions) if unroll else after, a  # or each use would redo the updates

    @jax.checkpoint
    def block(state: PyTree, tokens: Inputs) -> tuple[Array, PyTree]:
        if not unroll:
            return jax.lax.scan(step, state, tokens)[::-1]
        reads = []  # on a CPU, a loop spends half its time copying states onto a stack and back
        for index in range(len(tokens[0])):
            state, a = step(state, jax.tree.map(operator.itemgetter(index), tokens))
            reads.append(a)
        return jnp.stack(reads), state

    def blocks(state: PyTree, tokens: Inputs) -> tuple[Array, PyTree]:
        return scan_chunks(block, state, tokens, size=_BLOCK, axis=0, unrolled=1)

    length = len(inputs[0])
    if length <= _SHORT:
        return blocks(state, inputs)
    return scan_chunks(jax.checkpoint(blocks), state, inputs, size=_BLOCK * states_kept(length), axis=0, unrolled=1)


def states_kept(length: int) -> int:
    return length // _BLOCK if length <= _SHORT else math.isqrt(length // _BLOCK)


def by_chunk(rule: Rule, variables: Mapping[str, PyTree], state: PyTree, inputs: Inputs) -> tuple[Array, PyTree]:
    """One row, in one call of `chunk`."""
    x, v, (positions, mask, reset) = inputs
    flags = {"mask": mask, "reset": reset} if chunk_takes_flags(rule) else {}
    return call(rule, variables, "chunk", state, x, v, positions, **flags)


def _over_rows(function: Callable[[PyTree, Inputs], PyTree], state: PyTree, inputs: Inputs) -> PyTree:
    if len(inputs[0]) > 1:
        return jax.vmap(function)(state, inputs)
    # A batch axis of one makes XLA copy operands into other layouts.
    return jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], (state, inputs))))


def run(
    rule: Rule, variables: Mapping[str, PyTree], x: Float[Array, "H B T N"], v: Array, state: State, context: Context
) -> tuple[Float[Array, "H B T d"], State]:
    own = repeated(initial_state(rule), len(v)) if state.rho is None else shift.join(state.rho, state.key)
    inputs = (jnp.moveaxis(x, 0, 2).astype(jnp.float32), v, context.tokens)
    a, own = _all_rows(rule, variables, own, inputs, context.plan.chunk, context.plan.for_cpu and x.shape[2] > 1)
    return jnp.moveaxis(a, 2, 0), as_state(own)


def _all_rows(
    rule: Rule, variables: Mapping[str, PyTree], state: PyTree, inputs: Inputs, chunk_size: int, for_cpu: bool
) -> tuple[Float[Array, "B T H d"], PyTree]:
    """`for_cpu` has the rows step one after another, so that a row's state stays in cache, and unrolled."""
    one_row = functools.partial(by_steps, rule, variables, unroll=for_cpu and not has_chunk(rule))

    def stepwise(state: PyTree, inputs: Inputs) -> tuple[Array, PyTree]:
        if for_cpu:
            return jax.lax.map(lambda row: one_row(*row), (state, inputs))
        return jax.vmap(one_row)(state, inputs)

    if not has_chunk(rule) or inputs[0].shape[1] == 1:
        return stepwise(state, inputs)

    def chunkwise(state: PyTree, inputs: Inputs) -> tuple[Array, PyTree]:
        return _over_rows(functools.partial(by_chunk, rule, variables), state, inputs)

    def chunk(state: PyTree, inputs: Inputs) -> tuple[Array, PyTree]:
        _, mask, reset = inputs[2]
        if chunk_takes_flags(rule) or (mask is None and reset is None):
            return chunkwise(state, inputs)
        unbroken = (mask is None or mask.all()) & (reset is None or ~reset.any())
        return jax.lax.cond(unbroken, chunkwise, stepwise, state, inputs)

    return scan_chunks(chunk, state, inputs, size=chunk_size, axis=1, unrolled=2)


@jax.custom_vjp
def _fusion_barrier(arrays: PyTree, unknown: Int[Array, ""]) -> PyTree:
    """The identity, which XLA's CPU backend cannot fuse across, as it does across `optimization_barrier`.

    It is a loop that runs no round, which XLA cannot tell as long as it does not know the integer.
    """
    rounds = ((unknown | 1) == 0).astype(jnp.int32)
    return jax.lax.fori_loop(0, rounds, lambda _, arrays: jax.tree.map(_changed, arrays), arrays)


def _changed(leaf: Array) -> Array:
    return -leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def _barrier_backward(unknown: Array, g: PyTree) -> tuple[PyTree, None]:
    return _fusion_barrier(
        jax.tree.map(lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, g), unknown
    ), None


_fusion_barrier.defvjp(lambda arrays, unknown: (_fusion_barrier(arrays, unknown), unknown), _barrier_backward)
