"""Layer norm, and products at a chosen precision."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bdh.layer.chips import current_chip
from bdh.layer.types import DType

EPSILON = 1e-5  # under layer norm's root


def layer_norm(x: Array) -> Array:
    """LN without parameters, over the last axis."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + EPSILON)


def einsum(formula: str, a: Array, b: Array, dtype: jnp.dtype, result: DTypeLike = jnp.float32) -> Array:
    """A product whose operands are rounded to `dtype`. It is summed in float32, and then rounded to `result`."""

    def in_float32(a: Array, b: Array) -> Array:  # accelerators round float32 operands unless told not to
        return jnp.einsum(formula, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest").astype(result)

    def natively(a: Array, b: Array) -> Array:
        return jnp.einsum(formula, a, b, preferred_element_type=result)

    if dtype == jnp.float32:
        return in_float32(a, b)
    # XLA's CPU backend lacks some bfloat16 products; widening the rounded operands gives the same values.
    return jax.lax.platform_dependent(a.astype(dtype), b.astype(dtype), cpu=in_float32, default=natively)


def product_dtype(name: DType) -> jnp.dtype:
    """Resolves `auto` for the device that the program is meant for."""
    return jnp.dtype(current_chip().dtype if name == "auto" else name)


def wide_range(dtype: jnp.dtype) -> jnp.dtype:
    """For products with scores or ρ, which overflow float16 unless they are scaled."""
    return jnp.dtype("float32") if dtype == jnp.float16 else dtype
