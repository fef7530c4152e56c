"""The delta rule (Yang et al., arXiv 2406.06484): a token writes only what its key does not already recall.

    a_t = q_t ρ
    ρ  ← γ (ρ + β_t k_tᵀ (v_t − k_t ρ))          with k_t = q_t = R_t x_t / ‖R_t x_t‖ and β_t = sigmoid(v_t · w + b)

So a key that comes again replaces its old value, where the Hebbian rule would add to it. BDH reads before it
writes, so unless its keys are shifted, what a token reads is also the prediction that it corrects.
"""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.layer.memory import shift
from bdh.layer.memory.decay.base import DecayedChunk, Factors
from bdh.layer.memory.synaptic import Chunks, SynapticMemory
from bdh.layer.products import Products, einsum
from bdh.layer.roles import param

_EPSILON = 1e-6  # under the root of a key's squared length
_BLOCK = 64  # smaller blocks are inverted in place, which wastes products on zeros but takes few operations


def _times(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _inverse(scores: Float[Array, "... T T"]) -> Float[Array, "... T T"]:
    """(I + S)⁻¹ for a strictly lower triangular S, by joining inverted diagonal blocks two at a time.

    It takes only products. `solve_triangular` starts threads of its own on a CPU, which makes a step twice as slow.
    """
    half, odd = divmod(scores.shape[-1], 2)
    if half >= _BLOCK and not odd:
        upper, lower = _inverse(jnp.stack([scores[..., :half, :half], scores[..., half:, half:]]))
        corner = -_times(_times(lower, scores[..., half:, :half]), upper)
        return jnp.block([[upper, jnp.zeros_like(corner)], [corner, lower]])
    index = jnp.arange(scores.shape[-1])
    differing = index[:, None] ^ index  # its highest bit is the size of the two blocks that an entry joins
    inverse = jnp.eye(len(index)) - jnp.where(differing == 1, scores, 0)
    for level in range(1, (len(index) - 1).bit_length()):
        inverse -= _times(_times(inverse, jnp.where(differing >> level == 1, scores, 0)), inverse)
    return inverse


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _solve(scores: Float[Array, "... T T"], right: Float[Array, "... T d"], multiply: Products) -> Array:
    return multiply(_inverse(scores), right)


@_solve.defjvp
def _(multiply: Products, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    inverse, plainly = _inverse(primals[0]), dataclasses.replace(multiply, tuned=False)
    solved = multiply(inverse, primals[1])
    return solved, plainly(inverse, tangents[1] - plainly(tangents[0], solved))


class Delta(SynapticMemory):
    def setup(self) -> None:
        super().setup()
        self.beta_kernel = param(self, "beta_kernel", nn.initializers.zeros, (self.heads, self.width), role="default")
        self.beta_bias = param(self, "beta_bias", nn.initializers.zeros, (self.heads,), role="no_decay")

    def beta(self, v: Float[Array, "*T d"]) -> Float[Array, "*T H"]:
        """How much of the old value a write replaces. It starts at a half."""
        return jax.nn.sigmoid(einsum("...d,hd->...h", v, self.beta_kernel, jnp.float32) + self.beta_bias)

    def over_length(self, keys: Float[Array, "H ... K"]) -> Float[Array, "H ... 1"]:
        return jax.lax.rsqrt(self.multiply.row_sums(jnp.square(keys.astype(jnp.float32))) + _EPSILON)

    def _decayed(self, queries: Array, keys: Array, chunks: Chunks) -> DecayedChunk:
        """The lengths divide the chunk's factors, so that no array as wide as the neurons is made anew."""
        decayed = self.decay.chunk(queries, keys, chunks.v, chunks.timeline, self.multiply)
        pairs, read, write, keep = decayed.factors
        storing = self.over_length(keys)
        asking = storing if queries is keys else self.over_length(queries)
        factors = Factors(pairs * asking * storing.mT, read * asking, write * storing, keep)
        return decayed._replace(factors=factors, learned=True)

    def step(
        self, state: PyTree, x: Float[Array, "H N"], v: Float[Array, " d"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "H d"], PyTree]:
        rho, key, following = self.step_key(state, query := self.queries(x, position))
        query, key = (each * self.over_length(each) for each in (query, key))
        before, after = self.decay.step(v)
        rho = before * rho
        a, predicted = (einsum("hk,hkd->hd", each, rho, self.multiply.dtype) for each in (query, key))
        correction = self.beta(v)[:, None] * (v - predicted)
        return a, shift.join(after * (rho + key[..., None] * correction[:, None]), following)

    def fold(self, rho: Float[Array, "H B K d"] | None, chunks: Chunks) -> tuple[Array, Float[Array, "H B K d"]]:
        """With r read from ρ and S the scores times β, the keys predict p = r + S (v − p) = (I + S)⁻¹ (r + S v)."""
        queries, keys, v, _ = chunks
        beta, multiply = jnp.moveaxis(self.beta(v[0]), -1, 0), self.multiply

        def recalled(decayed: DecayedChunk, scores: Array, values: Array) -> Array:
            return multiply(scores, values) + (0 if rho is None else decayed.read(rho[:, :, None]))

        decayed = self._decayed(keys, keys, chunks)
        scores = decayed.scores() * beta[..., None, :]  # strictly lower triangular
        a = predicted = _solve(scores, recalled(decayed, scores, v), multiply.exact())
        corrections = multiply.scale_rows(beta[..., None], v - predicted)
        if self.shifted:
            asked = self._decayed(queries, keys, chunks)
            a = recalled(asked, asked.scores(), corrections)
        written = decayed.written(corrections)[:, :, 0]
        return a, written if rho is None else decayed.factors.keep[:, :, 0] * rho + written
