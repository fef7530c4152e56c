"""The delta rule (Yang et al., arXiv 2406.06484): a token writes only what its key does not already recall.

    a_t = q_t ρ
    ρ  ← γ (ρ + β_t k_tᵀ (v_t − k_t ρ))          with k_t = q_t = R_t x_t / ‖R_t x_t‖ and β_t = sigmoid(v_t · w + b)

So a key that comes again replaces its old value, where the Hebbian rule would add to it. BDH reads before it
writes, so unless its keys are shifted, what a token reads is also the prediction that it corrects.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.layer.memory import shift
from bdh.layer.memory.decay.base import DecayedChunk
from bdh.layer.memory.synaptic import Chunks, SynapticMemory
from bdh.layer.products import einsum
from bdh.layer.roles import param

_EPSILON = 1e-6  # under the root of a key's squared length


def _times(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


@jax.custom_jvp
def _inverse(scores: Float[Array, "... T T"]) -> Float[Array, "... T T"]:
    """(I + S)⁻¹ for a strictly lower triangular S, by joining inverted diagonal blocks two at a time.

    It takes only products. `solve_triangular` starts threads of its own on a CPU, which makes a step twice as slow.
    """
    index = jnp.arange(scores.shape[-1])
    differing = index[:, None] ^ index  # its highest bit is the size of the two blocks that an entry joins
    inverse = jnp.eye(len(index)) - jnp.where(differing == 1, scores, 0)
    for level in range(1, (len(index) - 1).bit_length()):
        inverse -= _times(_times(inverse, jnp.where(differing >> level == 1, scores, 0)), inverse)
    return inverse


_inverse.defjvps(lambda change, inverse, _: -_times(_times(inverse, change), inverse))


class Delta(SynapticMemory):
    def setup(self) -> None:
        super().setup()
        self.beta_kernel = param(self, "beta_kernel", nn.initializers.zeros, (self.heads, self.width), role="default")
        self.beta_bias = param(self, "beta_bias", nn.initializers.zeros, (self.heads,), role="no_decay")

    def beta(self, v: Float[Array, "*T d"]) -> Float[Array, "*T H"]:
        """How much of the old value a write replaces. It starts at a half."""
        return jax.nn.sigmoid(einsum("...d,hd->...h", v, self.beta_kernel, jnp.float32) + self.beta_bias)

    def normalized(self, queries: Float[Array, "H ... K"]) -> Float[Array, "H ... K"]:
        queries = queries.astype(jnp.float32)
        return self.multiply.scale_rows(jax.lax.rsqrt(self.multiply.row_sums(queries * queries) + _EPSILON), queries)

    def step(
        self, state: PyTree, x: Float[Array, "H N"], v: Float[Array, " d"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "H d"], PyTree]:
        query = self.normalized(self.queries(x, position))
        rho, key, following = self.step_key(state, query)
        before, after = self.decay.step(v)
        rho = before * rho
        a, predicted = (einsum("hk,hkd->hd", each, rho, self.multiply.dtype) for each in (query, key))
        correction = self.beta(v)[:, None] * (v - predicted)
        return a, shift.join(after * (rho + key[..., None] * correction[:, None]), following)

    def fold(self, rho: Float[Array, "H B K d"] | None, chunks: Chunks) -> tuple[Array, Float[Array, "H B K d"]]:
        """With r read from ρ and S the scores times β, the keys predict p = r + S (v − p) = (I + S)⁻¹ (r + S v)."""
        queries, keys, v, timeline = chunks
        beta, multiply = jnp.moveaxis(self.beta(v[0]), -1, 0), self.multiply

        def recalled(decayed: DecayedChunk, scores: Array, values: Array) -> Array:
            return multiply(scores, values) + (0 if rho is None else decayed.read(rho[:, :, None]))

        decayed = self.decay.chunk(keys, keys, v, timeline, multiply)
        scores = decayed.scores() * beta[..., None, :]  # strictly lower triangular
        a = predicted = multiply.exact()(_inverse(scores), recalled(decayed, scores, v))
        corrections = multiply.scale_rows(beta[..., None], v - predicted)
        if self.shifted:
            asked = self.decay.chunk(queries, keys, v, timeline, multiply)
            a = recalled(asked, asked.scores(), corrections)
        written = decayed.written(corrections)[:, :, 0]
        return a, written if rho is None else decayed.factors.keep[:, :, 0] * rho + written
