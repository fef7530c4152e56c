"""The paper's rule: a token strengthens the synapses from its key to its value.

    a_t = q_t ρ
    ρ  ← γ (ρ + k_tᵀ v_t)          with k_t = q_t = R_t x_t

Unrolled, a_t = Σ_{s<t} γ^(t−s) ⟨q_t, k_s⟩ v_s: linear attention whose keys are its queries, unless they are shifted.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.layer.memory import shift
from bdh.layer.memory.chunks import scan_chunks
from bdh.layer.memory.synaptic import Chunks, SynapticMemory
from bdh.layer.products import einsum


class Hebbian(SynapticMemory):
    joins_chunks = True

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

    def fold(self, rho: Float[Array, "H B K d"] | None, chunks: Chunks) -> tuple[Array, Float[Array, "H B K d"]]:
        """A token reads earlier chunks from ρ, and the earlier tokens of its own chunk through their scores."""
        queries, keys, v, timeline = chunks
        keys, v = jax.lax.stop_gradient((keys, v)) if self.detach else (keys, v)
        decayed = self.decay.chunk(queries, keys, v, timeline, self.multiply)
        a = self.multiply(decayed.scores(), v, narrow=self.multiply.has_range)
        written = decayed.written(v)  # compiled away after the last chunk, if nobody wants the state
        if rho is None and written.shape[2] == 1:
            return a, written[:, :, 0]

        def advance(rho: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
            keep, written = (each[:, :, 0] for each in chunk)
            return rho[:, :, None], keep * rho + written

        rho = jnp.zeros_like(written[:, :, 0]) if rho is None else rho
        incoming, rho = scan_chunks(advance, rho, (decayed.factors.keep, written), size=1, axis=2, unrolled=8)
        return a + decayed.read(incoming), rho
