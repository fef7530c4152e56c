"""A density of y that has a gradient, for `sparsity_penalty`."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer.context import Context

_HALF = 0.5  # a neuron at this many times the head's root mean square counts as half
_SILENT = 1e-18  # a smaller mean square would overflow the gradient


def soft_density(y: Float[Array, "H B T N"], context: Context) -> Float[Array, ""]:
    """The mean of z / (z + ½) over the neurons and the real tokens, where z is |y| over its head's root mean square.

    Scaling y, or one head or token of it, does not change it. It saturates, so it silences weak neurons and spares
    strong ones. mean(|y|)² / mean(y²) shrinks both, and costs more loss for the same density.
    """
    y, neurons = y.astype(jnp.float32), context.sum_over_shards(jnp.float32(y.shape[-1]))
    squares = context.sum_over_shards((y * y).sum(-1, keepdims=True)) / neurons
    z = y * jnp.sign(y) * jax.lax.rsqrt(jnp.where(squares > _SILENT, squares, 1))
    shares = context.sum_over_shards((z / (z + _HALF)).sum(-1)).mean(0) / neurons
    return (shares * context.mask).sum() / jnp.maximum(context.mask.sum(), 1)
