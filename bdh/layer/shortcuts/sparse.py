"""Products of a vector and a matrix that read only the rows of active neurons. Nothing is approximated.

Each head has a loop of its own, which XLA may run on a core of its own.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer.products import einsum

_TILE = 256  # rows gathered at once


def _active(vector: Array) -> tuple[Array, Array]:
    """The indices of the non-zero entries, padded with one that is out of range, and how many tiles they fill."""
    size = len(vector)

    def append(index: Array, listed: tuple[Array, Array]) -> tuple[Array, Array]:  # faster than `nonzero`
        indices, count = listed
        return jax.lax.dynamic_update_index_in_dim(indices, index, count, 0), count + (vector[index] != 0)

    indices, count = jax.lax.fori_loop(0, size, append, (jnp.zeros(size + -size % _TILE, jnp.int32), jnp.int32(0)))
    return jnp.where(jnp.arange(len(indices)) < count, indices, size).reshape(-1, _TILE), -(-count // _TILE)


def _over_tiles(vector: Array, start: Array, add: Callable[[Array, Array], Array]) -> Array:
    tiles, count = _active(vector)
    return jax.lax.fori_loop(0, count, lambda tile, total: add(total, tiles[tile]), start)


def _rows(matrices: Array, number: int, indices: Array) -> Array:
    """Rows of one of the (..., N, d) matrices, which slicing would copy whole."""
    size, width = matrices.shape[-2:]
    return matrices.reshape(-1, width).at[number * size + indices].get(mode="clip")


def weighted_rows(
    vectors: Float[Array, "H N"], matrices: Float[Array, "L H N d"], layer: int, dtype: jnp.dtype
) -> Float[Array, "H d"]:
    """vectors[h] · matrices[layer, h]."""

    def head(number: int, vector: Array) -> Array:
        def add(total: Array, indices: Array) -> Array:
            factors = vector.at[indices].get(mode="fill", fill_value=0)
            return total + einsum("n,nd->d", factors, _rows(matrices, number, indices), dtype)

        return _over_tiles(vector, jnp.zeros(matrices.shape[-1]), add)

    return jnp.stack([head(layer * len(vectors) + h, vector) for h, vector in enumerate(vectors)])


def row_products(
    vectors: Float[Array, "H d"], matrices: Float[Array, "H N d"], wanted: Float[Array, "H N"], dtype: jnp.dtype
) -> Float[Array, "H N"]:
    """matrices[h] · vectors[h] where `wanted` is not 0; else 0."""

    def head(number: int, vector: Array) -> Array:
        def add(products: Array, indices: Array) -> Array:
            return products.at[indices].set(
                einsum("nd,d->n", _rows(matrices, number, indices), vector, dtype), mode="drop"
            )

        return _over_tiles(wanted[number], jnp.zeros(wanted.shape[1]), add)

    return jnp.stack([head(h, vector) for h, vector in enumerate(vectors)])
