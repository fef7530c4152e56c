"""The paper's rule: a token strengthens the synapses from its key to its value.

    a_t = q_t ρ
    ρ  ← γ (ρ + k_tᵀ v_t)          with k_t = q_t = R_t x_t

Unrolled, a_t = Σ_{s<t} γ^(t−s) ⟨q_t, k_s⟩ v_s: linear attention whose keys are its queries, unless they are shifted.
"""

import jax
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.layer.memory import shift
from bdh.layer.memory.synaptic import SynapticMemory
from bdh.layer.numerics import einsum
from bdh.layer.positions import timeline_of


class Hebbian(SynapticMemory):
    detach: bool = False  # whether keys and values pass no gradient

    def step(
        self, state: PyTree, x: Float[Array, "H N"], v: Float[Array, " d"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "H d"], PyTree]:
        query = self.queries(x, position)
        rho, key, following = self.step_key(state, query)
        key, v = jax.lax.stop_gradient((key, v)) if self.detach else (key, v)
        before, after = self.decay.step(v)
        rho = before * rho
        a = einsum("hk,hkd->hd", query, rho, self.multiply.dtype)
        return a, shift.join(after * (rho + key[..., None] * v), following)

    def chunk(
        self,
        state: PyTree,
        x: Float[Array, "T H N"],
        v: Float[Array, "T d"],
        positions: Int[Array, " T"],
        mask: Bool[Array, " T"] | None = None,
        reset: Bool[Array, " T"] | None = None,
    ) -> tuple[Float[Array, "T H d"], PyTree]:
        """A token reads earlier chunks from ρ, and the earlier tokens of its own chunk through their scores."""
        queries = self.queries(x.swapaxes(0, 1), positions)
        rho, keys, following = self.chunk_keys(state, queries, mask, reset)
        keys, v = jax.lax.stop_gradient((keys, v)) if self.detach else (keys, v)
        decayed = self.decay.chunk(queries, keys, v, timeline_of(positions.shape, mask, reset), self.multiply)
        a = decayed.read(rho) + self.multiply(decayed.scores(), v)
        return a.swapaxes(0, 1), shift.join(decayed.write(rho, v), following)
