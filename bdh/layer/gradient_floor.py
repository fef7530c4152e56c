"""Keeping float16 gradients from underflowing in a loop of the user's own, which has no loss scaling."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import PyTree


def with_gradient_floor(function: Callable[..., PyTree], *arguments: PyTree, looped: bool = False) -> PyTree:
    """`function(*arguments)`, whose backward pass runs on a gradient scaled up until its largest entry is about 1.

    The factor travels from the results back to the arguments as the gradient of a dummy value. If the results come
    from a scan, say `looped`: jax 0.10 cannot transpose one with an absent gradient, so it is given zeros.
    """
    arguments, dummy = _unscaling(arguments)
    results = function(*arguments)
    return _scaling(_dense(results) if looped else results, dummy)


@jax.custom_vjp
def _dense(results: PyTree) -> PyTree:
    return results


_dense.defvjp(lambda results: (results, None), lambda _, g: (g,))


def _flows(gradient: Array) -> bool:
    return not isinstance(gradient, SymbolicZero) and gradient.dtype != jax.dtypes.float0


def _times(gradients: PyTree, factor: Array) -> PyTree:
    """An absent gradient stays absent, so that nothing is computed for an unused result such as the last ρ."""
    return jax.tree.map(lambda leaf: leaf * factor if _flows(leaf) else leaf, gradients)


@jax.custom_vjp
def _unscaling(arguments: PyTree) -> tuple[PyTree, Array]:
    return arguments, jnp.zeros((), jnp.float32)


_unscaling.defvjp(
    lambda arguments: (_unscaling(custom_vjp_primal_tree_values(arguments)), None),
    lambda _, g: (_times(g[0], 1 / g[1]),),
    symbolic_zeros=True,
)


@jax.custom_vjp
def _scaling(results: PyTree, dummy: Array) -> PyTree:
    return results


def _scale_up(_: None, g: PyTree) -> tuple[PyTree, Array]:
    largest = jnp.stack([abs(leaf).max() for leaf in jax.tree.leaves(g) if _flows(leaf)]).max()
    factor = jnp.ldexp(jnp.float32(1), jnp.clip(-jnp.frexp(largest)[1], 0, 60))
    return _times(g, factor), factor


_scaling.defvjp(lambda results, dummy: (custom_vjp_primal_tree_values(results), None), _scale_up, symbolic_zeros=True)
