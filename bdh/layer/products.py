"""Matrix products at a chosen precision, with hand-written gradients.

Autodiff gives the same values, but keeps more arrays for the backward pass, and transposes large ones in memory, which
costs as much as a product on a CPU.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

_FORMULAS = {"ab": "...ik,...kj->...ij", "abT": "...ik,...jk->...ij", "aTb": "...ki,...kj->...ij"}


@dataclasses.dataclass(frozen=True)
class Products:
    """How a layer multiplies. Leading axes broadcast."""

    dtype: jnp.dtype  # of the operands
    tuned: bool = False  # whether gradients are hand-written, which rules out forward mode
    narrow: bool = False  # whether large results may have `dtype` too, where memory traffic is the cost
    by_head: bool = False  # whether the first axis is a loop, since a CPU is faster at plain 2-D products

    def __call__(self, a: Array, b: Array, form: str = "ab", *, narrow: bool = False) -> Array:
        """a·b, or aᵀ·b or a·bᵀ with the forms "aTb" and "abT". It is float32 unless both may be `narrow`."""
        leading, same = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a is b
        if self.by_head and len(leading) and leading[0] > 1:
            whole = dataclasses.replace(self, by_head=False)
            left = _heads(a, leading)
            right = left if same else _heads(b, leading)
            return jnp.stack([whole(*pair, form, narrow=narrow) for pair in zip(left, right, strict=True)])
        inner = tuple(size for size in leading if size > 1)  # an axis of one makes XLA copy operands into other layouts
        a, b = (
            jnp.broadcast_to(each, (*leading, *each.shape[-2:])).reshape(*inner, *each.shape[-2:]) for each in (a, b)
        )
        if not self.tuned:
            result = _multiply(form, a, b, self.dtype)
        elif same and form == "abT":
            result = _gram(a, self.dtype, (a.dtype, a.dtype, self.dtype if narrow and self.narrow else jnp.float32))
        else:
            result = product(a, b, self.dtype, form, narrow=narrow and self.narrow)
        return result.reshape(*leading, *result.shape[-2:])

    def to_neurons(self, vectors: Float[Array, "*H B T d"], matrices: Float[Array, "H d N"]) -> Float[Array, "H B T N"]:
        """Each head's product with its own vectors, or with those that all heads share."""
        flat = self.rounded(vectors).reshape(-1, math.prod(vectors.shape[-3:-1]), vectors.shape[-1])
        return self(flat, matrices, narrow=True).reshape(len(matrices), *vectors.shape[-3:-1], -1)

    def from_neurons(self, y: Float[Array, "H B T N"], matrices: Float[Array, "H N d"]) -> Float[Array, "B T d"]:
        """The sum of the heads' products, in float32."""
        by_head = self(y.reshape(len(y), -1, y.shape[-1]), matrices, narrow=self.has_range)
        total = functools.reduce(jnp.add, jnp.unstack(by_head)) if self.by_head else by_head.sum(0, jnp.float32)
        return total.astype(jnp.float32).reshape(*y.shape[1:3], -1)

    @property
    def has_range(self) -> bool:
        """Whether a sum over many neurons or tokens fits in `dtype`."""
        return self.dtype != jnp.float16

    def rounded(self, operand: Array) -> Array:
        return operand.astype(self.dtype) if self.narrow else operand

    def scale_rows(self, factors: Float[Array, "... T 1"], matrix: Float[Array, "... T d"]) -> Float[Array, "... T d"]:
        """factors · matrix. On a CPU the factors' gradient is a product, which is far faster there than a sum."""
        return (self.exact()(factors, jnp.ones((1, matrix.shape[-1]))) if self.by_head else factors) * matrix

    def row_sums(self, matrix: Float[Array, "... T d"]) -> Float[Array, "... T 1"]:
        return self.exact()(matrix, jnp.ones((matrix.shape[-1], 1))) if self.by_head else matrix.sum(-1, keepdims=True)

    def exact(self) -> "Products":
        return dataclasses.replace(self, dtype=jnp.dtype("float32"), narrow=False)


def _heads(operand: Array, leading: tuple[int, ...]) -> list[Array]:
    """Unstacked, since an index's gradient is a padded array."""
    if operand.ndim - 2 < len(leading):
        return [operand] * leading[0]
    return list(jnp.unstack(operand)) * (leading[0] // len(operand))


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


def _multiply(form: str, a: Array, b: Array, dtype: jnp.dtype, result: DTypeLike = jnp.float32) -> Array:
    def directly(a: Array, b: Array) -> Array:
        return einsum(_FORMULAS[form], a, b, dtype, result)

    def turned(a: Array, b: Array) -> Array:
        """A CPU has no fast aᵀ·b, so the smaller operand is transposed in memory. XLA would undo that if it could."""
        stored = jax.lax.optimization_barrier
        if a.size <= b.size:
            return _multiply("ab", stored(a.mT), b, dtype, result)
        return stored(turned(b, a)).mT

    return jax.lax.platform_dependent(a, b, cpu=turned, default=directly) if form == "aTb" else directly(a, b)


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gram(q: Float[Array, "... T K"], dtype: jnp.dtype, dtypes: _DTypes) -> Float[Array, "... T T"]:
    """q·qᵀ. Queries are keys, so the gradient is the one product (g + gᵀ)·q."""
    return _multiply("abT", q, q, dtype, dtypes[2])


_gram.defvjp(
    lambda q, dtype, dtypes: (_multiply("abT", q, q, dtype, dtypes[2]), q.astype(dtype)),
    lambda dtype, dtypes, q, g: (_multiply("ab", g + g.mT, q, dtype, dtypes[0]),),
)
