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
from jaxtyping import Bool, Float, Int, PyTree

from bdh.layer.memory import shift
from bdh.layer.memory.synaptic import SynapticMemory
from bdh.layer.numerics import einsum
from bdh.layer.positions import timeline_of
from bdh.layer.roles import param

_EPSILON = 1e-6  # under the root of a key's squared length


def _times(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


@jax.custom_jvp
def _inverse(scores: Float[Array, "H T T"]) -> Float[Array, "H T T"]:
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

    def unit_queries(self, x: Float[Array, "H *T N"], positions: Int[Array, " *T"]) -> Float[Array, "H *T K"]:
        queries = self.queries(x, positions)
        return self.multiply.scale_rows(jax.lax.rsqrt(self.multiply.row_sums(queries * queries) + _EPSILON), queries)

    def step(
        self, state: PyTree, x: Float[Array, "H N"], v: Float[Array, " d"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "H d"], PyTree]:
        query = self.unit_queries(x, position)
        rho, key, following = self.step_key(state, query)
        before, after = self.decay.step(v)
        rho = before * rho
        a, predicted = (einsum("hk,hkd->hd", each, rho, self.multiply.dtype) for each in (query, key))
        correction = self.beta(v)[:, None] * (v - predicted)
        return a, shift.join(after * (rho + key[..., None] * correction[:, None]), following)

    def chunk(
        self,
        state: PyTree,
        x: Float[Array, "T H N"],
        v: Float[Array, "T d"],
        positions: Int[Array, " T"],
        mask: Bool[Array, " T"] | None = None,
        reset: Bool[Array, " T"] | None = None,
    ) -> tuple[Float[Array, "T H d"], PyTree]:
        """With r read from ρ and S the scores times β, the keys predict p = r + S (v − p) = (I + S)⁻¹ (r + S v)."""
        queries, beta = self.unit_queries(x.swapaxes(0, 1), positions), self.beta(v).T
        rho, keys, following = self.chunk_keys(state, queries, mask, reset)
        timeline = timeline_of(positions.shape, mask, reset)
        decayed = self.decay.chunk(keys, keys, v, timeline, self.multiply)
        scores = decayed.scores() * beta[:, None]  # strictly lower triangular
        hebbian = decayed.read(rho) + self.multiply(scores, v)
        a = predicted = self.multiply.exact()(_inverse(scores), hebbian)
        corrections = self.multiply.scale_rows(beta[..., None], v - predicted)
        if self.shifted:
            asked = self.decay.chunk(queries, keys, v, timeline, self.multiply)
            a = asked.read(rho) + self.multiply(asked.scores(), corrections)
        return a.swapaxes(0, 1), shift.join(decayed.write(rho, corrections), following)
