"""The BDH layer as its equations read. The tuned path is tested against this one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import relu

from bdh.core import dropout, positions
from bdh.core.numerics import ROW_EPSILON, einsum, layer_norm
from bdh.core.types import Round, Settings, Surroundings, Weights, density_samples


def layer(
    weights: Weights,
    v: Array,
    rho: Array | None,
    around: Surroundings,
    s: Settings,
    tap: Callable[[Any, Array], Array] = lambda name, activations: activations,
) -> Round:
    """One layer: v (B, T, d) and ρ (B, H, K, d) to their next values. `tap` may watch or change x and y."""
    x = tap("x", relu(einsum("btd,hdn->bhtn", v, weights.encoder, s.dtype) - s.threshold))
    if s.attention == "causal":
        a, rho = causal_attention(x, v, rho, around, s)
    else:
        a, rho = bidirectional_attention(x, v, s), None
    y = relu(einsum("bhtd,hdn->bhtn", layer_norm(a), weights.encoder_v, s.dtype) - s.threshold) * x
    if around.noise is not None:
        y *= dropout.keep_factor(around.noise.tokens[:, None, :, None], around.noise.neurons[:, None], s.dropout)
    y = tap("y", y)
    update = s.sum_over_shards(einsum("bhtn,hnd->btd", y, weights.decoder, s.dtype))
    firing = jnp.stack([(density_samples(each, 2) > 0).sum((1, 3), jnp.float32) for each in (x, y)], -1)
    return Round(layer_norm(v + layer_norm(update)), rho, firing)


def causal_attention(x: Array, v: Array, rho: Array | None, around: Surroundings, s: Settings) -> tuple[Array, Array]:
    """a_t = Σ_{s<t} γ^(t−s) ⟨R_t x_t, R_s x_s⟩ v_s, where ρ stands for all tokens before these."""
    timeline, rotation = jax.tree.map(lambda field: field[:, None], (around.timeline, around.rotation))
    gamma = positions.decay(timeline, None if around.slopes is None else around.slopes[:, None, None])
    q = positions.rotate(x, rotation, s.scheme)
    k, v = jax.lax.stop_gradient((q, v)) if s.detach else (q, v)
    a = einsum("bhts,bsd->bhtd", gamma.pairs * einsum("bhtk,bhsk->bhts", q, k, s.dtype), v, s.dtype)
    written = einsum("bhsk,bsd->bhkd", gamma.write * k, v, s.dtype)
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
