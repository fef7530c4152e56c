"""Faster gradients for `x[..., None] * v`, which is how nearly every rule writes to its state.

Autodiff makes two broadcast sums of it, and XLA's CPU backend takes three times as long over those as over
the same two matrix-vector products.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jaxtyping import Float, PyTree


@jax.custom_vjp
def _outer(column: Float[Array, "*rest 1"], row: Float[Array, "*ones d"]) -> Float[Array, "*rest d"]:
    return column * row


def _outer_backward(kept: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (column, row), matrix = kept, g.reshape(-1, g.shape[-1])
    return (matrix @ row.ravel()).reshape(column.shape), (column.ravel() @ matrix).reshape(row.shape)


_outer.defvjp(lambda column, row: (column * row, (column, row)), _outer_backward)


def _rewritten(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive.name != "mul":
        return equation
    column, row = sorted(equation.invars, key=lambda atom: atom.aval.shape[-1:])  # type: ignore[attr-defined]
    a, b = (jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in (column, row))  # type: ignore[attr-defined]
    if not (a.ndim == b.ndim > 1 and a.shape[-1] == 1 < b.shape[-1] == b.size and a.dtype == b.dtype == jnp.float32):
        return equation
    [call] = jax.make_jaxpr(jax.jit(_outer))(a, b).eqns
    return call.replace(invars=[column, row], outvars=equation.outvars)


def with_fast_outer_products(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, with the same values and gradients."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr = traced.jaxpr.replace(eqns=[_rewritten(equation) for equation in traced.eqns])
    leaves = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, traced.consts))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(results), leaves)
