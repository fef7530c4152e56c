"""Shifted keys: a head stores each value under the key of the token before, so a key recalls what followed it.

    k_t = q_(t−1)          and 0 at the start of a document

The query stays q_t = R_t x_t. Padding does not count as a token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PyTree


class Shifted(NamedTuple):
    """The state of a built-in rule whose last S heads have shifted keys."""

    rho: Float[Array, "*rows H K d"]
    key: Float[Array, "*rows S K"]  # for the next token


def split(state: PyTree) -> tuple[PyTree, Array | None]:
    return state if isinstance(state, Shifted) else (state, None)


def join(rho: PyTree, key: Array | None) -> PyTree:
    return rho if key is None else Shifted(rho, key)


def delayed(
    queries: Float[Array, "*rows T K"],
    first: Float[Array, "*rows K"] | None,
    mask: Bool[Array, "*#rows T"] | None,
    reset: Bool[Array, "*#rows T"] | None,
) -> tuple[Float[Array, "*rows T K"], Float[Array, "*rows K"]]:
    """The tokens' keys, and that of the token to come. `first` is the one that earlier tokens left, if any."""
    first = jnp.zeros_like(queries[..., 0, :]) if first is None else first.astype(queries.dtype)
    if mask is None:
        keys, following = jnp.concatenate([first[..., None, :], queries[..., :-1, :]], -2), queries[..., -1, :]
    else:
        latest = jax.lax.cummax(mask * jnp.arange(1, mask.shape[-1] + 1), mask.ndim - 1)  # 0 stands for `first`
        latest = jnp.broadcast_to(latest, queries.shape[:-1])[..., None]
        held = jnp.take_along_axis(jnp.concatenate([first[..., None, :], queries], -2), latest, -2, mode="clip")
        keys, following = jnp.concatenate([first[..., None, :], held[..., :-1, :]], -2), held[..., -1, :]
    return keys if reset is None else jnp.where(reset[..., None], 0, keys), following.astype(jnp.float32)


def in_last_heads(queries: Float[Array, "H ..."], keys: Float[Array, "S ..."]) -> Float[Array, "H ..."]:
    """Every head's keys: its own queries, or for the last S heads, `keys`."""
    return jnp.concatenate([queries[: len(queries) - len(keys)], keys])
