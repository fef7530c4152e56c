"""A gate from the input (Yang et al., arXiv 2412.06464): a token decides how much of the past each head keeps.

    ρ ← α_t ρ          with α_t = exp(−softplus(v_t · w + b)), before the token reads or writes

It starts with w = 0 and softplus(b) at the head's slope, where it reads as the fixed decay does.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer.memory.decay.base import Decay, DecayedChunk, Scale, factors, spans
from bdh.layer.positions import Timeline
from bdh.layer.products import Products, einsum
from bdh.layer.roles import param

_LEAST_SLOPE = 1e-6  # softplus never reaches 0


class GatedDecay(Decay):
    def setup(self) -> None:
        slopes = jnp.maximum(jnp.asarray(self.slopes, jnp.float32), _LEAST_SLOPE)
        start = nn.initializers.constant(slopes + jnp.log(-jnp.expm1(-slopes)), jnp.float32)  # the inverse of softplus
        self.kernel = param(self, "kernel", nn.initializers.zeros, (len(slopes), self.width), role="default")
        self.bias = param(self, "bias", start, slopes.shape, role="no_decay")

    def rates(self, v: Float[Array, "*T d"]) -> Float[Array, "*T H"]:
        """−log α."""
        return jax.nn.softplus(einsum("...d,hd->...h", v, self.kernel, jnp.float32) + self.bias)

    def step(self, v: Float[Array, " d"]) -> tuple[Scale, Scale]:
        return jnp.exp(-self.rates(v))[:, None, None], 1.0

    def chunk(self, queries: Array, keys: Array, v: Array, timeline: Timeline, multiply: Products) -> DecayedChunk:
        """The product of the gates between two tokens is a difference of the running sum of rates."""
        total = jnp.cumsum(jnp.moveaxis(self.rates(v[0]), -1, 0) * timeline.real, -1)[..., None]
        decay = factors(timeline, spans(jnp.zeros_like(total[..., :1, :]), total, total[..., -1:, :]))
        return DecayedChunk(multiply(queries, keys, "abT", narrow=True), queries, keys, decay, multiply, learned=True)
