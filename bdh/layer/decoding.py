"""The fast path for one token at a time, where reading memory is the whole cost.

Tokens come in bursts of W. Within one, ρ is only read: the burst's own keys and values wait beside
it, and go into it together at the end. A large model on a CPU also skips its silent neurons.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bdh.layer import equations, positions, sparse
from bdh.layer.config import Allowed
from bdh.layer.equations import Heads, HeadsOutput
from bdh.layer.memory import shift
from bdh.layer.memory.decay.base import Factors
from bdh.layer.memory.decay.fixed import fixed_factors
from bdh.layer.numerics import einsum, wide_range
from bdh.layer.positions import Rotation
from bdh.layer.types import AnyState, LayerOutput, Noise, Settings, ShiftedState, Weights

IMPLEMENTS: Allowed = {
    "rotary_embedding": ("rope", "alibi", "rope_alibi", "pope"),
    "activation": ("relu", "gelu", "identity", "top_k"),
    "shifted_heads": None,
}

_SKIP_FROM = 1 << 22  # entries of a matrix; smaller ones stay in cache, where skipping costs more than it saves


class Burst(NamedTuple):
    """What stays fixed for the tokens of a burst."""

    state: AnyState
    by_layer: list[Float[Array, "B H K d"]]  # ρ, sliced once and not for every token
    rotation: Rotation | None  # (B, W, N)
    decay: Factors  # (H, W, ·)


class Cache(NamedTuple):
    """One layer's tokens of this burst; zero for those to come."""

    keys: Float[Array, "B H W K"]
    values: Float[Array, "B W d"]
    following: Float[Array, "B S K"] | None  # the next key of the shifted heads


def worth_skipping(platform: str, rows: int, weights: Weights, s: Settings) -> bool:
    sparse_x = s.options.activation in ("relu", "top_k")
    return platform == "cpu" and rows == 1 and sparse_x and weights.encoder.size >= _SKIP_FROM


def arrange(weights: Weights, s: Settings, skip: bool) -> Weights:
    """The matrices as `step` reads them: the encoder as (d, n), and to skip, encoder_v with a row a neuron."""
    encoder, encoder_v, decoder = (matrix.astype(s.dtype) for matrix in weights[:3])
    encoder_v = encoder_v.mT if _skips_drive(s, skip) else encoder_v
    return Weights(encoder.swapaxes(0, 1).reshape(encoder.shape[1], -1), encoder_v, decoder)


def _skips_drive(s: Settings, skip: bool) -> bool:
    return skip and s.options.activation != "top_k"  # which ranks every neuron's drive


def begin(
    state: AnyState, real: Bool[Array, " W"], frequencies: Float[Array, " N"], s: Settings
) -> tuple[Burst, list[Cache]]:
    """`real` is true for as many tokens as will come."""
    rows, layers, heads, keys, width = state.rho.shape
    timeline = positions.timeline_of((heads, len(real)), jnp.tile(real, (heads, 1)), None)
    slopes = None if s.options.slopes is None else jnp.asarray(s.options.slopes, jnp.float32)[:, None, None]
    rotation = s.options.scheme.rotation(state.position[:, None] + jnp.arange(len(real)), frequencies)
    empty = Cache(jnp.zeros((rows, heads, len(real), keys)), jnp.zeros((rows, len(real), width)), None)
    held = jnp.unstack(state.key, axis=1) if isinstance(state, ShiftedState) else [None] * layers
    by_layer = list(jnp.unstack(state.rho, axis=1))
    return Burst(state, by_layer, rotation, fixed_factors(timeline, slopes)), [
        empty._replace(following=key) for key in held
    ]


class DecodingPath(equations.Path):
    """For the burst's token number `index`. v is (B, d), x and y are (B, H, N), and the state is (layer, cache)."""

    def __init__(self, settings: Settings, burst: Burst, index: Int[Array, ""], *, skip: bool) -> None:
        super().__init__(settings)
        self._burst, self._index, self._skip = burst, index, skip
        self._rotation = jax.tree.map(lambda table: table[:, None, index], burst.rotation)
        self._pairs, self._read = burst.decay.pairs[:, index], burst.decay.read[:, index]

    def layers(self, weights: Weights, v: Float[Array, "B d"], caches: list[Cache]) -> tuple[Array, list[Cache]]:
        updated = []
        for state in enumerate(caches):
            v, cache, _ = equations.layer(self, weights, v, state, None)
            updated.append(cache)
        return v, updated

    def sum_over_heads(
        self, through: Callable[[Heads], HeadsOutput], weights: Weights, state: tuple[int, Cache], noise: Noise | None
    ) -> LayerOutput:
        dtype, heads = self.settings.dtype, len(weights.decoder)

        def encoder_v(a: Array, x: Array) -> Array:
            if _skips_drive(self.settings, self._skip):
                return sparse.row_products(a[0], weights.encoder_v, x[0], dtype)[None]
            return einsum("bhd,hdn->bhn", a, weights.encoder_v, dtype)

        def decoder(y: Array) -> Array:
            if self._skip:
                return sparse.weighted_rows(y[0], weights.decoder[None], 0, dtype).sum(0)[None]
            return einsum("bhn,hnd->bd", y, weights.decoder, dtype)

        output = through(
            Heads(
                encoder=lambda v: einsum("bd,dn->bn", v, weights.encoder, dtype).reshape(len(v), heads, -1),
                memory=lambda x, v: self._hebbian(x, v, *state),
                encoder_v=encoder_v,
                dropout=lambda y: y,
                decoder=decoder,
            )
        )
        return LayerOutput(output.update, output.state, jnp.zeros((len(output.update), 0, 2)))

    def _hebbian(
        self, x: Float[Array, "B H N"], v: Float[Array, "B d"], layer: int, cache: Cache
    ) -> tuple[Float[Array, "B H d"], Cache]:
        dtype, query = wide_range(self.settings.dtype), self.settings.options.scheme.keys(x, self._rotation)
        key, following = query, cache.following
        if following is not None:
            key, following = jax.vmap(shift.in_last_heads)(query, following), query[:, -following.shape[1] :]
        cache = Cache(cache.keys.at[:, :, self._index].set(key), cache.values.at[:, self._index].set(v), following)
        if self._skip:
            recalled = sparse.weighted_rows(query[0], self._burst.state.rho[0], layer, dtype)[None]
        else:
            recalled = einsum("bhk,bhkd->bhd", query, self._burst.by_layer[layer], dtype)
        scores = self._pairs * einsum("bhk,bhwk->bhw", query, cache.keys, dtype)
        return self._read * recalled + einsum("bhw,bwd->bhd", scores, cache.values, dtype), cache


def end(burst: Burst, caches: list[Cache], count: Int[Array, ""], s: Settings) -> AnyState:
    """The state after the burst's `count` tokens."""
    keys, values, following = jax.tree.map(lambda *each: jnp.stack(each, 1), *caches)
    written = einsum("blhwk,blhwd->blhkd", keys, burst.decay.write * values[:, :, None], wide_range(s.dtype))
    rho = burst.decay.keep * burst.state.rho + written
    return shift.model_state(shift.join(rho, following), burst.state.position + count)
