"""The built-in values of `model.activation`. Each maps (..., N), a head's neurons, to the same shape."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer.kernels import relu

Activation = Callable[[Float[Array, "... N"]], Float[Array, "... N"]]


def gelu(drive: Float[Array, "... N"]) -> Float[Array, "... N"]:
    """Smooth, and so never exactly zero. This is the tanh form."""
    return jax.nn.gelu(drive, approximate=True)


def identity(drive: Float[Array, "... N"]) -> Float[Array, "... N"]:
    """Leaves the product of y as the layer's only non-linearity beside LN."""
    return drive


@dataclasses.dataclass(frozen=True)
class TopK:
    """ReLU in a head's k most driven neurons, and zero in the rest. Neurons that tie with the k-th all fire."""

    k: int

    def __call__(self, drive: Float[Array, "... N"]) -> Float[Array, "... N"]:
        largest, _ = jax.lax.top_k(jax.lax.stop_gradient(drive), self.k)
        return jnp.where((drive >= largest.min(-1, keepdims=True)) & (drive > 0), drive, 0)


ELEMENTWISE: dict[str, Activation] = {"relu": relu, "gelu": gelu, "identity": identity}
