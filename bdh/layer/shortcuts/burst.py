"""Sampling from the stock block, a token at a time, where reading memory is the whole cost.

Tokens come in bursts of W. Within one, ρ is only read: the burst's own keys and values wait beside
it, and go into it together at the end. A large model on a CPU also skips its silent neurons.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bdh.layer import parts, positions, stock
from bdh.layer.block import Block
from bdh.layer.config import LayerConfig
from bdh.layer.context import State
from bdh.layer.memory import shift
from bdh.layer.memory.decay.base import Factors
from bdh.layer.memory.decay.fixed import fixed_factors
from bdh.layer.positions import Rotation
from bdh.layer.products import einsum
from bdh.layer.shortcuts import sparse

SERVES: stock.Allowed = {"activation": ("relu", "gelu", "identity", "top_k"), "shifted_heads": None}

_SKIP_FROM = 1 << 22  # entries of a matrix; smaller ones stay in cache, where skipping costs more than it saves


class Weights(NamedTuple):
    encoder: Float[Array, "d n"]
    encoder_v: Float[Array, "H d N"] | Float[Array, "H N d"]  # to skip, with a row a neuron
    decoder: Float[Array, "H N d"]


class Burst(NamedTuple):
    """What stays fixed for the tokens of a burst."""

    state: State
    by_round: list[Float[Array, "B H K d"]]  # ρ, sliced once and not for every token
    rotation: Rotation | None  # (B, W, N)
    decay: Factors  # (H, W, ·)


class Cache(NamedTuple):
    """One round's tokens of this burst; zero for those to come."""

    keys: Float[Array, "B H W K"]
    values: Float[Array, "B W d"]
    following: Float[Array, "B S K"] | None  # the next key of the shifted heads


def _skips(config: LayerConfig, rows: int) -> bool:
    large = config.n_head * config.n_embd * config.neurons >= _SKIP_FROM
    return config.device.platform == "cpu" and rows == 1 and config.activation in ("relu", "top_k") and large


def _skips_drive(config: LayerConfig, rows: int) -> bool:
    return _skips(config, rows) and config.activation != "top_k"  # which ranks every neuron's drive


def _memory_dtype(config: LayerConfig) -> jnp.dtype:
    multiply = parts.products(config)
    return (multiply if multiply.has_range else multiply.exact()).dtype


def arrange(params: Mapping[str, Array], config: LayerConfig, rows: int) -> Weights:
    encoder, encoder_v, decoder = (params[name].astype(config.product_dtype) for name in Weights._fields)
    encoder_v = encoder_v.mT if _skips_drive(config, rows) else encoder_v
    return Weights(encoder.swapaxes(0, 1).reshape(config.n_embd, -1), encoder_v, decoder)


def begin(
    config: LayerConfig, state: State, real: Bool[Array, " W"], frequencies: Float[Array, " N"]
) -> tuple[Burst, list[Cache]]:
    """`real` is true for as many tokens as will come."""
    rows, depth, heads, keys, width = state.rho.shape
    timeline = positions.timeline_of((heads, len(real)), jnp.tile(real, (heads, 1)), None)
    slopes = None if config.slopes is None else jnp.asarray(config.slopes, jnp.float32)[:, None, None]
    rotation = config.scheme.rotation(state.position[:, None] + jnp.arange(len(real)), frequencies)
    empty = jnp.zeros((rows, heads, len(real), keys)), jnp.zeros((rows, len(real), width))
    held = [None] * depth if state.key is None else jnp.unstack(state.key, axis=1)
    burst = Burst(state, list(jnp.unstack(state.rho, axis=1)), rotation, fixed_factors(timeline, slopes))
    return burst, [Cache(*empty, key) for key in held]


def token(
    block: Block, weights: Weights, burst: Burst, index: Int[Array, ""], v: Float[Array, "B d"], caches: list[Cache]
) -> tuple[Float[Array, "B d"], list[Cache]]:
    """All rounds of `Block.__call__`, for the burst's token number `index`. x and y are (B, H, N)."""
    config, rows, dtype, updated = block.config, len(v), block.config.product_dtype, []
    for number, cache in enumerate(caches):
        x = block.activation(einsum("bd,dn->bn", v, weights.encoder, dtype).reshape(rows, block.heads, -1))
        a, cache = _hebbian(config, burst, index, number, x, v, cache)
        if _skips_drive(config, rows):
            y = block.activation(sparse.row_products(block.norm(a)[0], weights.encoder_v, x[0], dtype)[None]) * x
        else:
            y = block.activation(einsum("bhd,hdn->bhn", block.norm(a), weights.encoder_v, dtype)) * x
        if _skips(config, rows):
            update = sparse.weighted_rows(y[0], weights.decoder[None], 0, dtype).sum(0)[None]
        else:
            update = einsum("bhn,hnd->bd", y, weights.decoder, dtype)
        v = block.norm(v + block.norm(update))
        updated.append(cache)
    return v, updated


def _hebbian(
    config: LayerConfig, burst: Burst, index: Array, number: int, x: Array, v: Array, cache: Cache
) -> tuple[Float[Array, "B H d"], Cache]:
    dtype, rotation = _memory_dtype(config), jax.tree.map(lambda table: table[:, None, index], burst.rotation)
    key = query = config.scheme.keys(x, rotation)
    if (following := cache.following) is not None:
        key, following = jax.vmap(shift.in_last_heads)(query, following), query[:, -following.shape[1] :]
    cache = Cache(cache.keys.at[:, :, index].set(key), cache.values.at[:, index].set(v), following)
    if _skips(config, len(v)):
        recalled = sparse.weighted_rows(query[0], burst.state.rho[0], number, dtype)[None]
    else:
        recalled = einsum("bhk,bhkd->bhd", query, burst.by_round[number], dtype)
    scores = burst.decay.pairs[:, index] * einsum("bhk,bhwk->bhw", query, cache.keys, dtype)
    return burst.decay.read[:, index] * recalled + einsum("bhw,bwd->bhd", scores, cache.values, dtype), cache


def end(config: LayerConfig, burst: Burst, caches: list[Cache], count: Int[Array, ""]) -> State:
    """The state after the burst's `count` tokens."""
    keys, values, following = jax.tree.map(lambda *each: jnp.stack(each, 1), *caches)
    written = einsum("blhwk,blhwd->blhkd", keys, burst.decay.write * values[:, :, None], _memory_dtype(config))
    return State(burst.decay.keep * burst.state.rho + written, burst.state.position + count, following)
