"""A density of y that has a gradient, for `sparsity_penalty`."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer.context import Context

_SILENT = 1e-18  # a smaller sum of squares would overflow the gradient


def soft_density(y: Float[Array, "H B T N"], context: Context) -> Float[Array, ""]:
    """mean(|y|)² / mean(y²) over a head's neurons, averaged over the heads and the real tokens.

    It is the share that fire, if those fire alike. Scaling y, or one head or token of it, does not change it.
    """
    y = y.astype(jnp.float32)
    total, squares = (context.sum_over_shards(each.sum(-1)) for each in (y * jnp.sign(y), y * y))
    neurons = context.sum_over_shards(jnp.float32(y.shape[-1]))
    shares = (total**2 / jnp.where(squares > _SILENT, squares, 1)).mean(0) / neurons
    return (shares * context.mask).sum() / jnp.maximum(context.mask.sum(), 1)
