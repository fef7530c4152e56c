"""The layer's elementwise steps, written so that the backward pass keeps few arrays."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, UInt32

from bdh.layer.dropout import keep_factor

EPSILON = 1e-5  # under layer norm's root


def layer_norm(x: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """LN without parameters. It computes in float32, and gives the dtype of x."""
    wide = x.astype(jnp.float32).reshape(-1, x.shape[-1])  # a CPU sums the rows of a matrix fastest
    return rms_norm(wide - wide.mean(-1, keepdims=True), x.dtype).reshape(x.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rms_norm(x: Float[Array, "... d"], dtype: jnp.dtype) -> Float[Array, "... d"]:
    """Its derivative is written in terms of its output, so its input need not be kept."""
    return (x * _inverse_rms(x)).astype(dtype)


def _inverse_rms(x: Array) -> Array:
    return jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + EPSILON)


@rms_norm.defjvp
def _(dtype: jnp.dtype, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def derivative(y: Array, scale: Array, change: Array) -> Array:
        y = y.astype(change.dtype)
        return (scale * (change - y * jnp.mean(change * y, -1, keepdims=True))).astype(dtype)

    y = rms_norm(*primals, dtype)
    return y, derivative(y, _inverse_rms(*primals), *tangents)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """Its output tells where the gradient passes, so its input need not be kept."""
    return jnp.maximum(x, 0)


relu.defjvps(
    lambda change, y, _: jax.checkpoint(lambda y, change: jnp.where(y > 0, change, 0), prevent_cse=False)(y, change)
)


@functools.partial(jax.checkpoint, static_argnums=3, prevent_cse=False)
def dropout(y: Array, token_seeds: UInt32[Array, "..."], neuron_seeds: UInt32[Array, "..."], rate: float) -> Array:
    """The seeds broadcast against y. The backward pass hashes them again, and so keeps no mask."""
    return y * keep_factor(token_seeds, neuron_seeds, rate).astype(y.dtype)
