"""A learned rate for each neuron, or under RoPE for each pair, so that decay and rotation commute.

    ρ_i ← γ_i ρ_i          with γ_i = exp(−4 · sigmoid(p_i)), after each token

A factor that differs among neurons cannot multiply the scores, so it goes into queries and keys:
γ^(t−s) = γ^(t−c) · γ^(c−s). One of the two grows with the distance from c, so each block of 32 queries takes its own
middle for c, and rates stay below 4: e⁶⁴ fits in float32 and bfloat16 with room to spare.
"""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Float

from bdh.layer.kernels import Products
from bdh.layer.memory.decay.base import Decay, DecayedChunk, Scale, factors
from bdh.layer.numerics import einsum
from bdh.layer.positions import Timeline
from bdh.layer.roles import Declaration, declare

MOST_RATE = 4.0
_BLOCK = 32
_LEAST_SLOPE = 1e-6  # the sigmoid never reaches 0
_RATES = Declaration("no_decay", neuron_axis=1)


def _outer(rates: Float[Array, "H K"], factors: Float[Array, " S"]) -> Float[Array, "H K S"]:
    """As a product, whose gradient is another. That of a broadcast is a sum, several times slower on a CPU."""
    return einsum("hk,s->hks", rates, factors, jnp.float32)


class LearnedDecay(Decay):
    placement: ClassVar[PartitionSpec] = _RATES.spec

    def setup(self) -> None:
        slopes = jnp.maximum(jnp.asarray(self.slopes, jnp.float32), _LEAST_SLOPE)[:, None]
        start = nn.initializers.constant(jnp.log(slopes / (MOST_RATE - slopes)), jnp.float32)
        shape = (len(slopes), self.neurons // self.scheme.neurons_a_frequency)
        self.logits = declare(self, "logits", start, shape, _RATES)

    def rates(self) -> Float[Array, "H K"]:
        keys_a_rate = self.scheme.neurons_a_frequency * self.scheme.keys_a_neuron
        return jnp.repeat(MOST_RATE * jax.nn.sigmoid(self.logits), keys_a_rate, -1)

    def step(self, v: Float[Array, " d"]) -> tuple[Scale, Scale]:
        return 1.0, jnp.exp(-self.rates())[..., None]

    def chunk(self, queries: Array, keys: Array, v: Array, timeline: Timeline, multiply: Products) -> DecayedChunk:
        rates, clock, count = self.rates(), timeline.clock, timeline.real.sum()
        length, rows = len(clock), []

        def decayed(array: Float[Array, "H S K"], tokens: Array) -> Float[Array, "H S K"]:
            return array * jnp.exp(-multiply.exact()(tokens[:, None].astype(jnp.float32), rates[:, None]))

        for start in range(0, length, _BLOCK):
            stop = min(start + _BLOCK, length)
            middle = (clock[start] + clock[stop - 1]) / 2
            own = decayed(queries[:, start:stop], clock[start:stop] - middle)
            earlier = decayed(keys[:, :stop], middle - clock[:stop])
            products = multiply(own, earlier, "abT")
            rows.append(jnp.pad(products, [(0, 0), (0, 0), (0, length - stop)]))
        connected = factors(timeline, None)
        return DecayedChunk(
            products=jnp.where(connected.pairs > 0, jnp.concatenate(rows, 1), 0),  # for s > t they may overflow
            queries=decayed(queries, clock),
            keys=decayed(keys, count - clock),
            factors=connected._replace(keep=connected.keep * _outer(jnp.exp(-rates * count), jnp.ones(self.width))),
            multiply=multiply,
        )
