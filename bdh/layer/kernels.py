"""The operations that `fused_kernels` turns on, each with a hand-written gradient.

Autodiff gives the same values, but keeps more arrays for the backward pass (masks, both sides of
each product) and transposes large ones in memory, which costs as much as a product on a CPU.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Float, Int, PyTree, UInt32

from bdh.layer import numerics
from bdh.layer.dropout import keep_factor
from bdh.layer.positions import Rotation

_FORMULAS = {"ab": "...ik,...kj->...ij", "abT": "...ik,...jk->...ij", "aTb": "...ki,...kj->...ij"}


def _multiply(form: str, a: Array, b: Array, dtype: jnp.dtype, result: DTypeLike = jnp.float32) -> Array:
    return numerics.einsum(_FORMULAS[form], a, b, dtype, result)


def product(a: Array, b: Array, dtype: jnp.dtype, form: str = "ab", *, narrow: bool = False) -> Array:
    """a·b, or aᵀ·b or a·bᵀ with the forms "aTb" and "abT", over equal leading axes.

    The result is float32, or with `narrow` of the operands' `dtype`. A gradient has the dtype of its array.
    """
    return _product(a, b, dtype, form, (a.dtype, b.dtype, dtype if narrow else jnp.float32))


_DTypes = tuple[DTypeLike, DTypeLike, DTypeLike]  # of a, b and the result


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _product(a: Array, b: Array, dtype: jnp.dtype, form: str, dtypes: _DTypes) -> Array:
    return _multiply(form, a, b, dtype, dtypes[2])


def _product_forward(
    left: CustomVJPPrimal, right: CustomVJPPrimal, dtype: jnp.dtype, form: str, dtypes: _DTypes
) -> tuple[Array, PyTree]:
    a, b = left.value.astype(dtype), right.value.astype(dtype)
    return _multiply(form, a, b, dtype, dtypes[2]), (a, b)


def _product_backward(dtype: jnp.dtype, form: str, dtypes: _DTypes, kept: PyTree, g: Array) -> PyTree:
    if isinstance(g, SymbolicZero):  # XLA would multiply by the zeros
        return None, None
    a, b = kept
    for_a, for_b = {
        "ab": (("abT", g, b), ("aTb", a, g)),
        "aTb": (("abT", b, g), ("ab", a, g)),
        "abT": (("ab", g, b), ("aTb", g, a)),
    }[form]
    return _multiply(*for_a, dtype, dtypes[0]), _multiply(*for_b, dtype, dtypes[1])


_product.defvjp(_product_forward, _product_backward, symbolic_zeros=True)


def gram(
    q: Float[Array, "... T K"], dtype: jnp.dtype, detach: bool = False, *, narrow: bool = False
) -> Float[Array, "... T T"]:
    """q·qᵀ. Queries are keys, so the gradient is the one product (g + gᵀ)·q, or g·q with the keys detached."""
    return _gram(q, dtype, detach, (q.dtype, q.dtype, dtype if narrow else jnp.float32))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gram(q: Array, dtype: jnp.dtype, detach: bool, dtypes: _DTypes) -> Array:
    return _multiply("abT", q, q, dtype, dtypes[2])


_gram.defvjp(
    lambda q, dtype, detach, dtypes: (_multiply("abT", q, q, dtype, dtypes[2]), q.astype(dtype)),
    lambda dtype, detach, dtypes, q, g: (_multiply("ab", g if detach else g + g.mT, q, dtype, dtypes[0]),),
)


@dataclasses.dataclass(frozen=True)
class Products:
    """Matrix products for code that runs on several paths. Leading axes broadcast."""

    dtype: jnp.dtype
    tuned: bool = False  # whether they have hand-written gradients, and are 2-D where there is only one

    def __call__(self, a: Array, b: Array, form: str = "ab") -> Array:
        leading, same = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a is b
        inner = () if self.tuned and math.prod(leading) == 1 else leading
        a, b = (
            jnp.broadcast_to(each, (*leading, *each.shape[-2:])).reshape(*inner, *each.shape[-2:]) for each in (a, b)
        )
        if not self.tuned:
            return _multiply(form, a, b, self.dtype)
        result = gram(a, self.dtype) if same and form == "abT" else product(a, b, self.dtype, form)
        return result.reshape(*leading, *result.shape[-2:])

    def scale_rows(self, factors: Float[Array, "... T 1"], matrix: Float[Array, "... T d"]) -> Float[Array, "... T d"]:
        """factors · matrix. Tuned, the factors' gradient is a product, which a CPU does far faster than a sum."""
        return (self.exact()(factors, jnp.ones((1, matrix.shape[-1]))) if self.tuned else factors) * matrix

    def row_sums(self, matrix: Float[Array, "... T d"]) -> Float[Array, "... T 1"]:
        return self.exact()(matrix, jnp.ones((matrix.shape[-1], 1))) if self.tuned else matrix.sum(-1, keepdims=True)

    def exact(self) -> "Products":
        return dataclasses.replace(self, dtype=jnp.dtype("float32"))


@jax.custom_vjp
def layer_norm(x: Array) -> Array:
    """It computes in float32, and gives and keeps arrays of the dtype of x."""
    return _layer_norm_forward(x)[0]


def _layer_norm_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + numerics.EPSILON)
    y = (centred * scale).astype(x.dtype)
    return y, (y, scale)


def _layer_norm_backward(kept: tuple[Array, Array], g: Array) -> tuple[Array]:
    dtype, (y, scale, g) = g.dtype, (each.astype(jnp.float32) for each in (*kept, g))
    return ((scale * (g - g.mean(-1, keepdims=True) - y * jnp.mean(g * y, -1, keepdims=True))).astype(dtype),)


layer_norm.defvjp(_layer_norm_forward, _layer_norm_backward)


@jax.custom_vjp
def relu(x: Array) -> Array:
    """Its output tells where the gradient passes, so nothing else is kept."""
    return jnp.maximum(x, 0)


relu.defvjp(lambda x: (y := relu(x), y), lambda y, g: (jnp.where(y > 0, g, 0),))


@jax.custom_vjp
def rope(x: Float[Array, "... N"], rotation: Rotation) -> Float[Array, "... N"]:
    """`positions.rope`. Its gradient is the turn back."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)])
    partner = jnp.where(jnp.arange(x.shape[-1]) % 2 == 0, -padded[..., 2:], padded[..., :-2])
    return x * rotation.cos + partner * rotation.sin


rope.defvjp(
    lambda x, rotation: (rope(x, rotation), rotation),
    lambda rotation, g: (rope(g, Rotation(rotation.cos, -rotation.sin)), None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def dropout(
    y: Float[Array, "*H T N"], token_seeds: UInt32[Array, "T 1"], neuron_seeds: UInt32[Array, "... N"], rate: float
) -> Float[Array, "*H T N"]:
    """The backward pass hashes the seeds again, and so keeps no mask."""
    return y * keep_factor(token_seeds, neuron_seeds, rate).astype(y.dtype)


dropout.defvjp(
    lambda y, tokens, neurons, rate: (dropout(y, tokens, neurons, rate), (tokens, neurons)),
    lambda rate, seeds, g: (dropout(g, *seeds, rate), None, None),
)


@jax.custom_vjp
def fusion_barrier(arrays: PyTree, unknown: Int[Array, ""]) -> PyTree:
    """The identity, which XLA's CPU backend cannot fuse across, as it does across `optimization_barrier`.

    It is a loop that runs no round, which XLA cannot tell as long as it does not know the integer.
    """
    rounds = ((unknown | 1) == 0).astype(jnp.int32)
    return jax.lax.fori_loop(0, rounds, lambda _, arrays: jax.tree.map(_changed, arrays), arrays)


def _changed(leaf: Array) -> Array:
    return -leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def _barrier_backward(unknown: Array, g: PyTree) -> tuple[PyTree, None]:
    return fusion_barrier(
        jax.tree.map(lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, g), unknown
    ), None


fusion_barrier.defvjp(lambda arrays, unknown: (fusion_barrier(arrays, unknown), unknown), _barrier_backward)
