"""The layers for one token at a time, where reading memory is the whole cost.

Tokens come in bursts of W. Within one, ρ is only read: the burst's own keys and values wait beside
it, and go into it together at the end. A large model on a CPU also skips its silent neurons.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bdh.core import positions, sparse
from bdh.core.numerics import einsum, layer_norm
from bdh.core.types import Rotation, Settings, State, Weights

_SKIP_FROM = 1 << 22  # entries of a matrix; smaller ones stay in cache, where skipping costs more than it saves


class Burst(NamedTuple):
    """What stays fixed for the tokens of a burst."""

    state: State
    by_layer: list[Array]  # ρ, sliced once and not for every token
    rotation: Rotation | None  # (B, W, N)
    gamma: positions.Decay  # (H, W, ·)


class Recent(NamedTuple):
    """One layer's tokens of this burst; zero for those to come."""

    keys: Array  # (B, H, W, K)
    values: Array  # (B, W, d)


def worth_skipping(platform: str, rows: int, weights: Weights) -> bool:
    return platform == "cpu" and rows == 1 and weights.encoder.size >= _SKIP_FROM


def arrange(weights: Weights, s: Settings, skip: bool) -> Weights:
    """The matrices as `step` reads them: the encoder as (d, n), and to skip, encoder_v with a row a neuron."""
    encoder, encoder_v, decoder = (matrix.astype(s.dtype) for matrix in weights)
    return Weights(encoder.swapaxes(0, 1).reshape(encoder.shape[1], -1), encoder_v.mT if skip else encoder_v, decoder)


def begin(state: State, real: Array, frequencies: Array, slopes: Array, s: Settings) -> tuple[Burst, list[Recent]]:
    """`real` (W,) is true for as many tokens as will come."""
    rows, layers, heads, keys, width = state.rho.shape
    timeline = positions.timeline_of((heads, len(real)), jnp.tile(real, (heads, 1)), None)
    gamma = positions.decay(timeline, slopes[:, None, None] if "alibi" in s.scheme else None)
    times = state.position[:, None] + jnp.arange(len(real))
    rotation = None if s.scheme == "alibi" else positions.make_rotation(times, frequencies)
    empty = Recent(jnp.zeros((rows, heads, len(real), keys)), jnp.zeros((rows, len(real), width)))
    return Burst(state, list(jnp.unstack(state.rho, axis=1)), rotation, gamma), [empty] * layers


def step(
    weights: Weights, v: Array, index: Array, burst: Burst, recent: list[Recent], s: Settings, skip: bool
) -> tuple[Array, list[Recent]]:
    """Takes v (B, d), the burst's token number `index`, through all layers."""
    rho, heads = burst.state.rho, len(weights.decoder)
    rotation = jax.tree.map(lambda table: table[:, None, index], burst.rotation)
    pairs, read = burst.gamma.pairs[:, index], burst.gamma.read[:, index]
    updated = []
    for layer, (keys, values) in enumerate(recent):
        x = jax.nn.relu(einsum("bd,dn->bn", v, weights.encoder, s.dtype) - s.threshold).reshape(len(v), heads, -1)
        q = positions.rotate(x, rotation, s.scheme)
        keys, values = keys.at[:, :, index].set(q), values.at[:, index].set(v)
        updated.append(Recent(keys, values))

        if skip:
            heard = sparse.weighted_rows(q[0], rho[0], layer, s.dtype)[None]
        else:
            heard = einsum("bhk,bhkd->bhd", q, burst.by_layer[layer], s.dtype)
        scores = pairs * einsum("bhk,bhwk->bhw", q, keys, s.dtype)
        a = layer_norm(read * heard + einsum("bhw,bwd->bhd", scores, values, s.dtype))

        if skip:
            y = jax.nn.relu(sparse.row_products(a[0], weights.encoder_v, x[0], s.dtype) - s.threshold) * x[0]
            update = sparse.weighted_rows(y, weights.decoder[None], 0, s.dtype).sum(0)
        else:
            y = jax.nn.relu(einsum("bhd,hdn->bhn", a, weights.encoder_v, s.dtype) - s.threshold) * x
            update = einsum("bhn,hnd->bd", y, weights.decoder, s.dtype)
        v = layer_norm(v + layer_norm(update))
    return v, updated


def end(burst: Burst, recent: list[Recent], count: Array, s: Settings) -> State:
    """The state after the burst's `count` tokens."""
    keys, values = jax.tree.map(lambda *each: jnp.stack(each, 1), *recent)
    written = einsum("blhwk,blhwd->blhkd", keys, burst.gamma.write * values[:, :, None], s.dtype)
    return State(burst.gamma.keep * burst.state.rho + written, burst.state.position + count)
