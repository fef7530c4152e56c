"""Running a recurrence over a sequence, a chunk at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

UNROLLED = 4  # more chunks than this go through a scan, which keeps compile time flat


def scan_chunks(
    function: Callable[[PyTree, PyTree], tuple[Array, PyTree]],
    state: PyTree,
    sequence: PyTree,
    *,
    size: int,
    axis: int,
    unrolled: int = UNROLLED,
) -> tuple[Array, PyTree]:
    """Joins the outputs of `function(state, chunk) -> (output, state)`. Time is `axis` of every array."""
    length = jax.tree.leaves(sequence)[0].shape[axis]

    def cut(start: int, stop: int) -> PyTree:
        return jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, start, stop, axis=axis), sequence)

    def chunks_first(leaf: Array) -> Array:
        return jnp.moveaxis(leaf.reshape(*leaf.shape[:axis], -1, size, *leaf.shape[axis + 1 :]), axis, 0)

    outputs, done = [], 0
    if length // size > unrolled:
        done = length // size * size
        chunks = jax.tree.map(chunks_first, cut(0, done))
        state, scanned = jax.lax.scan(lambda state, chunk: function(state, chunk)[::-1], state, chunks)
        scanned = jnp.moveaxis(scanned, 0, axis)
        outputs.append(scanned.reshape(*scanned.shape[:axis], done, *scanned.shape[axis + 2 :]))
    for first in range(done, length, size):
        output, state = function(state, cut(first, min(first + size, length)))
        outputs.append(output)
    return jnp.concatenate(outputs, axis), state
