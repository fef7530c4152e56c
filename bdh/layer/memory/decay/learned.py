"""A learned rate for each neuron, or under RoPE for each pair, so that decay and rotation commute.

    ρ_i ← γ_i ρ_i          with γ_i = exp(−4 · sigmoid(p_i)), after each token

A factor that differs among neurons cannot multiply the scores, so it goes into queries and keys:
γ^(t−s) = γ^(t−c) · γ^(c−s). Between the halves of a chunk, c is their border and neither factor exceeds 1. Each half is
split in turn, down to 32 tokens with c in their middle. There a factor grows, so rates stay below 4: e⁶⁴ fits in
float32 and bfloat16 with room to spare.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer.memory.decay.base import Decay, DecayedChunk, Scale, by_head, factors
from bdh.layer.positions import Timeline
from bdh.layer.products import Products
from bdh.layer.roles import NEURON_AXES, Declaration, declare

MOST_RATE = 4.0
_BLOCK = 32
_LEAST_SLOPE = 1e-6  # the sigmoid never reaches 0


class LearnedDecay(Decay):
    def setup(self) -> None:
        slopes = jnp.maximum(jnp.asarray(self.slopes, jnp.float32), _LEAST_SLOPE)[:, None]
        start = nn.initializers.constant(jnp.log(slopes / (MOST_RATE - slopes)), jnp.float32)
        shape = (len(slopes), self.neurons // self.scheme.neurons_a_frequency)
        self.logits = declare(self, "logits", start, shape, Declaration("no_decay", NEURON_AXES["logits"]))

    def rates(self) -> Float[Array, "H K"]:
        keys_a_rate = self.scheme.neurons_a_frequency * self.scheme.keys_a_neuron
        return jnp.repeat(MOST_RATE * jax.nn.sigmoid(self.logits), keys_a_rate, -1)

    def step(self, v: Float[Array, " d"]) -> tuple[Scale, Scale]:
        return 1.0, jnp.exp(-self.rates())[..., None]

    def chunk(self, queries: Array, keys: Array, v: Array, timeline: Timeline, multiply: Products) -> DecayedChunk:
        rates, clock = self.rates()[:, None], timeline.clock[..., None].astype(jnp.float32)
        clock -= clock[..., :1, :]
        count = timeline.real.sum(-1)[..., None, None]

        def left(tokens: Float[Array, "1 ... S 1"]) -> Float[Array, "H ... S K"]:
            """On a CPU through a product, whose gradient is another. That of a broadcast is a sum, and slow."""
            tokens, own = tokens.astype(jnp.float32), by_head(rates, tokens.ndim)
            return jnp.exp(-(multiply.exact()(tokens, own) if multiply.by_head else tokens * own))

        def aged(rows: Array, tokens: Array) -> Array:
            return rows * multiply.rounded(left(tokens))

        def products(queries: Array, keys: Array, clock: Array) -> Float[Array, "H ... T T"]:
            if (length := clock.shape[-2]) <= _BLOCK:
                middle = (clock[..., :1, :] + clock[..., -1:, :]) / 2
                return multiply(aged(queries, clock - middle), aged(keys, middle - clock), "abT")
            queries, keys, clock = map(_halves, (queries, keys, clock))
            first, second = jnp.unstack(products(queries, keys, clock), axis=-3)
            middle = clock[..., 1, :1, :]
            later = aged(queries[..., 1, :, :], clock[..., 1, :, :] - middle)
            across = multiply(later, aged(keys[..., 0, :, :], middle - clock[..., 0, :, :]), "abT")
            return jnp.block([[first, jnp.zeros_like(first)], [across, second]])[..., :length, :length]

        connected = factors(timeline, None)
        return DecayedChunk(
            products=jnp.where(connected.pairs > 0, products(queries, keys, clock), 0),  # for s > t they may overflow
            queries=aged(queries, clock),
            keys=aged(keys, count - clock),
            factors=connected._replace(keep=multiply.scale_rows(left(count).mT, connected.keep * jnp.ones(self.width))),
            multiply=multiply,
        )


def _halves(rows: Float[Array, "... T K"]) -> Float[Array, "... 2 half K"]:
    """An odd last row is repeated."""
    rows = jnp.concatenate([rows, rows[..., -1:, :]], -2) if rows.shape[-2] % 2 else rows
    return rows.reshape(*rows.shape[:-2], 2, -1, rows.shape[-1])
