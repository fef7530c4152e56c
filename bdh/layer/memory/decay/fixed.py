"""ALiBi's decay: after each token, a head's ρ shrinks by γ = exp(−slope). Without slopes it stays."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer.memory.decay.base import Decay, DecayedChunk, Factors, Scale, by_head, factors, spans
from bdh.layer.positions import Timeline
from bdh.layer.products import Products


def fixed_factors(timeline: Timeline, slopes: Float[Array, "... 1 1"] | None) -> Factors:
    if slopes is None:
        return factors(timeline, None)
    clock = timeline.clock[..., None]
    distances = spans(clock[..., :1, :], clock, (clock + timeline.real[..., None])[..., -1:, :])
    return factors(timeline, Factors(*(slopes * distance for distance in distances)))


class FixedDecay(Decay):
    def _slopes(self, axes: int) -> Float[Array, "H ..."] | None:
        """A loop over the heads gives each its own as a constant."""
        slopes = self.get_variable("constants", "slopes", self.slopes)
        return None if slopes is None else by_head(jnp.asarray(slopes, jnp.float32), axes)

    def step(self, v: Float[Array, " d"]) -> tuple[Scale, Scale]:
        slopes = self._slopes(3)
        return 1.0, 1.0 if slopes is None else jnp.exp(-slopes)

    def chunk(self, queries: Array, keys: Array, v: Array, timeline: Timeline, multiply: Products) -> DecayedChunk:
        decay = fixed_factors(timeline, self._slopes(queries.ndim))
        return DecayedChunk(multiply(queries, keys, "abT", narrow=True), queries, keys, decay, multiply)
