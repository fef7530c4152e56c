"""From a rule for one token of one row to a batch of sequences, with padding, resets and recomputation."""

import functools
import math
import operator
from collections.abc import Callable, Mapping

import flax.errors
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from bdh.errors import Error
from bdh.layer.kernels import fusion_barrier
from bdh.layer.memory.base import Memory, chunk_takes_flags, has_chunk
from bdh.layer.memory.chunks import scan_chunks
from bdh.layer.memory.outer_products import with_fast_outer_products
from bdh.layer.types import Tokens

_BLOCK = 8  # tokens
_SHORT = 32 * _BLOCK

Inputs = tuple[Float[Array, "*rows T H N"], Float[Array, "*rows T d"], Tokens]


def initial_state(rule: Memory) -> PyTree:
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
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)


def initial_states(rule: Memory, *leading: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leading, *leaf.shape)), initial_state(rule))


def example_token(rule: Memory) -> tuple[PyTree, Array, Array, Array]:
    """Arguments for `step`."""
    x, v = jnp.zeros((rule.heads, rule.neurons), jnp.float32), jnp.zeros(rule.width, jnp.float32)
    return initial_state(rule), x, v, jnp.zeros((), jnp.int32)


def call(rule: Memory, variables: Mapping[str, PyTree], method: str, *arguments: PyTree, **flags: PyTree) -> PyTree:
    """`step` or `chunk`, with its result checked."""
    result, name = rule.apply(variables, *arguments, method=method, **flags), f"{type(rule).__name__}.{method}"
    state, x = arguments[:2]
    wanted = (*x.shape[:-1], rule.width)
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "shape", None) == wanted):
        raise Error(f"{name} must return (a, state) with a of shape {wanted}, not {_describe(result)}")
    if _describe(result[1]) != _describe(state):
        raise Error(f"{name} must return a state like the initial one, {_describe(state)}, not {_describe(result[1])}")
    return result[0].astype(jnp.float32), result[1]


def _describe(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)


def _choose(flag: Array | None, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, flag), if_true, if_false)


def by_steps(
    rule: Memory, variables: Mapping[str, PyTree], state: PyTree, inputs: Inputs, unroll: bool = False
) -> tuple[Array, PyTree]:
    """One row, token by token. This defines padding and resets.

    The backward pass keeps one state for each block of tokens, and makes the others anew. In a long row spans of
    blocks are treated so in turn, and the states that are kept grow as √T.
    """

    @jax.jit  # traced once, however often it is unrolled
    def step(state: PyTree, token: Inputs) -> tuple[PyTree, Array]:
        x, v, (position, mask, reset) = token
        if reset is not None:
            state = _choose(reset, initial_state(rule), state)
        read = functools.partial(call, rule, variables, "step")
        a, after = with_fast_outer_products(read, state, x, v, position) if unroll else read(state, x, v, position)
        after = after if mask is None else _choose(mask, after, state)
        return fusion_barrier(after, position) if unroll else after, a  # or each use would redo the updates before it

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


def by_chunk(rule: Memory, variables: Mapping[str, PyTree], state: PyTree, inputs: Inputs) -> tuple[Array, PyTree]:
    """One row, in one call of `chunk`."""
    x, v, (positions, mask, reset) = inputs
    flags = {"mask": mask, "reset": reset} if chunk_takes_flags(type(rule)) else {}
    return call(rule, variables, "chunk", state, x, v, positions, **flags)


def _over_rows(function: Callable[[PyTree, Inputs], PyTree], state: PyTree, inputs: Inputs) -> PyTree:
    if len(inputs[0]) > 1:
        return jax.vmap(function)(state, inputs)
    # A batch axis of one makes XLA copy operands into other layouts.
    return jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], (state, inputs))))


def run(
    rule: Memory, variables: Mapping[str, PyTree], state: PyTree, inputs: Inputs, *, chunk_size: int, for_cpu: bool
) -> tuple[Float[Array, "B T H d"], PyTree]:
    """All rows. `for_cpu` has them step one after another, so that a row's state stays in cache, and unrolled."""
    one_row = functools.partial(by_steps, rule, variables, unroll=for_cpu and not has_chunk(type(rule)))

    def stepwise(state: PyTree, inputs: Inputs) -> tuple[Array, PyTree]:
        if for_cpu:
            return jax.lax.map(lambda row: one_row(*row), (state, inputs))
        return jax.vmap(one_row)(state, inputs)

    if not has_chunk(type(rule)) or inputs[0].shape[1] == 1:
        return stepwise(state, inputs)

    def chunkwise(state: PyTree, inputs: Inputs) -> tuple[Array, PyTree]:
        return _over_rows(functools.partial(by_chunk, rule, variables), state, inputs)

    def chunk(state: PyTree, inputs: Inputs) -> tuple[Array, PyTree]:
        _, mask, reset = inputs[2]
        if chunk_takes_flags(type(rule)) or (mask is None and reset is None):
            return chunkwise(state, inputs)
        unbroken = (mask is None or mask.all()) & (reset is None or ~reset.any())
        return jax.lax.cond(unbroken, chunkwise, stepwise, state, inputs)

    return scan_chunks(chunk, state, inputs, size=chunk_size, axis=1, unrolled=2)
