"""The BDH layer as its equations read. The tuned path is tested against this one."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import relu

from bdh.core import dropout, positions
from bdh.core.numerics import ROW_EPSILON, einsum, layer_norm
from bdh.core.types import Settings, Surroundings, Weights


def layer(
    weights: Weights, v: Array, rho: Array | None, around: Surroundings, s: Settings
) -> tuple[Array, Array | None]:
    """One layer: v (B, T, d) and ρ (B, H, K, d) to their next values."""
    x = relu(einsum("btd,hdn->bhtn", v, weights.encoder, s.dtype) - s.threshold)
    if s.attention == "causal":
        a, rho = causal_attention(x, v, rho, around, s)
    else:
        a, rho = bidirectional_attention(x, v, s), None
    y = relu(einsum("bhtd,hdn->bhtn", layer_norm(a), weights.encoder_v, s.dtype) - s.threshold) * x
    if around.noise is not None:
        y *= dropout.keep_factor(around.noise.tokens[:, None, :, None], around.noise.neurons[:, None], s.dropout)
    update = s.sum_over_shards(einsum("bhtn,hnd->btd", y, weights.decoder, s.dtype))
    return layer_norm(v + layer_norm(update)), rho


def causal_attention(x: Array, v: Array, rho: Array | None, around: Surroundings, s: Settings) -> tuple[Array, Array]:
    """a_t = Σ_{s<t} γ^(t−s) ⟨R_t x_t, R_s x_s⟩ v_s, where ρ stands for all tokens before these."""
    timeline, rotation = jax.tree.map(lambda field: field[:, None], (around.timeline, around.rotation))
    gamma = positions.decay(timeline, None if around.slopes is None else around.slopes[:, None, None])
    q = positions.rotate(x, rotation, s.scheme)
    a = einsum("bhts,bsd->bhtd", gamma.pairs * einsum("bhtk,bhsk->bhts", q, q, s.dtype), v, s.dtype)
    written = einsum("bhsk,bsd->bhkd", gamma.write * q, v, s.dtype)
    if rho is not None:
        a += gamma.read * einsum("bhtk,bhkd->bhtd", q, rho, s.dtype)
        written += gamma.keep * rho
    return s.sum_over_shards(a), written


def bidirectional_attention(x: Array, v: Array, s: Settings) -> Array:
    """a_i = Σ_j normalized(⟨x_i, x_j⟩/√N) v_j over all tokens, i included."""
    scores = s.sum_over_shards(einsum("bhin,bhjn->bhij", x, x, s.dtype)) / s.neurons**0.5
    if s.attention == "softmax":
        scores = jax.nn.softmax(scores)
    else:
        scores /= jnp.abs(scores).sum(-1, keepdims=True) + ROW_EPSILON
    return einsum("bhij,bjd->bhid", scores, v, s.dtype)
