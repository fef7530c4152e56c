"""Bidirectional attention, which stands in for the memory where tokens have no order, as in vision.

a_i = Σ_j normalized(⟨x_i, x_j⟩ / √N) v_j over all tokens, i included. A bias multiplies each weight by its exp before
the weights are normalized.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from bdh.layer.context import Context, State
from bdh.layer.memory.base import Memory
from bdh.layer.products import Products

_EPSILON = 1e-6  # beside the sum of a row of scores


class Bidirectional(Memory):
    softmax: bool = False  # or else each row is divided by its L1 norm
    linear: bool = False  # whether the stock block's x is never negative, so that both sums of row_l1 may be reordered
    all_neurons: int = 16  # of a head, on all devices
    multiply: Products = Products(jnp.dtype("float32"))

    def initial_state(self) -> None:
        return None

    def make_variables(self) -> None:
        """It has none."""

    def weights(self, products: Float[Array, "... T"], bias: Float[Array, "... T"] | None) -> Float[Array, "... T"]:
        """From ⟨x_i, x_j⟩."""
        scores = products / self.all_neurons**0.5
        if self.softmax:
            return jax.nn.softmax(scores if bias is None else scores + bias)
        scores = scores if bias is None else scores * jnp.exp(bias)
        return scores / (jnp.abs(scores).sum(-1, keepdims=True) + _EPSILON)

    def __call__(self, x: Array, v: Array, state: State, context: Context) -> tuple[Float[Array, "H B T d"], State]:
        multiply, length, neurons = self.multiply, x.shape[2], self.all_neurons
        v, bias = multiply.rounded(v)[None], None if context.bias is None else context.bias[:, None]
        if (
            self.linear
            and context.stock
            and bias is None
            and length * (neurons + self.width) > 2 * neurons * self.width
        ):
            weighted = multiply(x, multiply.rounded(multiply(x, v, "aTb") / length))  # sums could overflow float16
            total = jnp.sum(x.astype(jnp.float32) * x.mean(2, jnp.float32, keepdims=True), -1, keepdims=True)
            a = context.sum_over_shards(weighted) / (context.sum_over_shards(total) + _EPSILON * neurons**0.5 / length)
        else:
            weights = self.weights(context.sum_over_shards(multiply(x, x, "abT")), bias)
            a = multiply(multiply.rounded(weights), v, narrow=multiply.has_range)
        return checkpoint_name(a, "a"), state
