"""A learned rate for each neuron, or under RoPE for each pair, so that decay and rotation commute.

    ρ_i ← γ_i ρ_i          with γ_i = exp(−4 · sigmoid(p_i)), after each token

A factor that differs among neurons cannot multiply the scores, so it goes into queries and keys:
γ^(t−s) = γ^(t−c) · γ^(c−s). One of the two grows with the distance from c, so each block of 32 queries takes its own
middle for c, and rates stay below 4: e⁶⁴ fits in float32 and bfloat16 with room to spare.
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
        rates, clock = by_head(self.rates()[:, None], queries.ndim), timeline.clock[..., None].astype(jnp.float32)
        clock -= clock[..., :1, :]
        count, length, rows = timeline.real.sum(-1)[..., None, None], clock.shape[-2], []

        def left(tokens: Float[Array, "1 ... S 1"]) -> Float[Array, "H ... S K"]:
            """Through a product, whose gradient is another. That of a broadcast is a sum, which is slow on a CPU."""
            return jnp.exp(-multiply.exact()(tokens.astype(jnp.float32), rates))

        for start in range(0, length, _BLOCK):
            stop = min(start + _BLOCK, length)
            middle = (clock[..., start, None, :] + clock[..., stop - 1, None, :]) / 2
            own = queries[..., start:stop, :] * left(clock[..., start:stop, :] - middle)
            earlier = keys[..., :stop, :] * left(middle - clock[..., :stop, :])
            products = multiply(own, earlier, "abT")
            rows.append(jnp.pad(products, [(0, 0)] * (products.ndim - 1) + [(0, length - stop)]))
        connected = factors(timeline, None)
        return DecayedChunk(
            products=jnp.where(connected.pairs > 0, jnp.concatenate(rows, -2), 0),  # for s > t they may overflow
            queries=queries * left(clock),
            keys=keys * left(count - clock),
            factors=connected._replace(keep=multiply.scale_rows(left(count).mT, connected.keep * jnp.ones(self.width))),
            multiply=multiply,
        )
