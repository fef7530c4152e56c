"""Bidirectional attention, which stands in for the memory where tokens have no order, as in vision.

a_i = Σ_j normalized(⟨x_i, x_j⟩ / √N) v_j over all tokens, i included. A bias multiplies each weight by its exp before
the weights are normalized.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer.types import Settings

ROW_EPSILON = 1e-6  # beside the sum of a row of scores


def is_linear(settings: Settings) -> bool:
    """With x ≥ 0 the scores are their own absolute values, so both sums of row_l1 may be reordered."""
    return settings.attention == "row_l1" and settings.options.activation in ("relu", "top_k")


def normalized(
    products: Float[Array, "... T T"], settings: Settings, bias: Float[Array, "... T T"] | None
) -> Float[Array, "... T T"]:
    """Attention weights from this device's share of ⟨x_i, x_j⟩."""
    scores = settings.sum_over_shards(products) / settings.options.neurons**0.5
    if settings.attention == "softmax":
        return jax.nn.softmax(scores if bias is None else scores + bias)
    scores = scores if bias is None else scores * jnp.exp(bias)
    return scores / (jnp.abs(scores).sum(-1, keepdims=True) + ROW_EPSILON)
