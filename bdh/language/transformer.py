"""The baseline: a GPT-2-style transformer that takes the same calls as `BDH`.

It has GPT-2's block (norm first, GELU, residual branches scaled at the start). In place of learned
positions it uses BDH's rotation and decay, so that neither model has the better prior.
"""

import functools
from typing import NamedTuple, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bdh.errors import Error
from bdh.language.model import BDHConfig, CallOptions, TokenModel
from bdh.layer import dropout, positions
from bdh.layer.block import normal_init
from bdh.layer.dropout import DropoutSeeds
from bdh.layer.kernels import layer_norm
from bdh.layer.positions import Rotation, Timeline
from bdh.layer.products import einsum, product
from bdh.layer.roles import Initializer, param


def check_transformer(config: BDHConfig) -> None:
    if config.scheme.keys_a_neuron > 1:
        raise Error(f"model.type=transformer cannot serve {config.stated('rotary_embedding')}")
    if config.n_embd % (2 * config.n_head):
        raise Error(f"a transformer's model.n_embd ({config.n_embd}) must be a multiple of twice model.n_head")


class Cache(NamedTuple):
    """The latest `window` tokens of each row, newest last. Those before the row's document do not count."""

    keys: Float[Array, "B L H window d/H"]  # rotated
    values: Float[Array, "B L H window d/H"]
    position: Int[Array, " B"]


class AttentionInputs(NamedTuple):
    """What all blocks share. S counts the cached tokens, then the T new ones."""

    bias: Float[Array, "B H T S"]  # decay, and −∞ where the mask forbids
    rotation: Rotation | None
    kept: Int[Array, "B window"]  # which of the S go into the next cache


class Block(nn.Module):
    config: BDHConfig

    @nn.compact
    def __call__(
        self,
        v: Float[Array, "B T d"],
        cached: Float[Array, "2 B H window d/H"] | None,
        shared: AttentionInputs,
        seeds: DropoutSeeds | None,
    ) -> tuple[Float[Array, "B T d"], Float[Array, "2 B H window d/H"]]:
        """v and the cached keys and values to their next values."""
        config, (rows, length, width) = self.config, v.shape
        dtype = config.product_dtype
        small = nn.initializers.normal(0.02 / (2 * config.n_layer) ** 0.5)

        def dense(name: str, x: Array, size: int, init: Initializer = normal_init) -> Array:
            return product(x, param(self, name, init, (x.shape[-1], size), role="matrix"), dtype)

        def norm(name: str, x: Array) -> Array:
            return layer_norm(x) * param(self, name, nn.initializers.ones, (width,), role="no_decay")

        def dropped(x: Array, branch: int) -> Array:
            if seeds is None:
                return x
            return x * dropout.keep_factor(seeds.tokens.reshape(-1, 1), seeds.neurons[branch], config.dropout)

        v = v.reshape(-1, width)
        mixed = dense("attention_in", norm("attention_gain", v), 3 * width)
        q, k, values = mixed.reshape(rows, length, 3, config.n_head, -1).transpose(2, 0, 3, 1, 4)
        q, k = (config.scheme.keys(each, shared.rotation) for each in (q, k))
        seen = jnp.stack([k, values]) if cached is None else jnp.concatenate([cached, jnp.stack([k, values])], 3)
        scores = einsum("bhtk,bhsk->bhts", q, seen[0], dtype) / q.shape[-1] ** 0.5 + shared.bias
        attended = einsum("bhts,bhsk->bthk", jax.nn.softmax(scores), seen[1], dtype)
        v += dropped(dense("attention_out", attended.reshape(v.shape), width, small), 0)
        hidden = nn.gelu(dense("mlp_in", norm("mlp_gain", v), config.mlp_internal_dim_multiplier * width))
        v += dropped(dense("mlp_out", hidden, width, small), 1)
        kept = jnp.take_along_axis(seen, shared.kept[None, :, None, :, None], 3, mode="clip")
        return v.reshape(rows, length, width), kept


class Transformer(TokenModel):
    window: int = 512

    def setup(self) -> None:
        super().setup()
        self.blocks = [Block(self.config) for _ in range(self.config.n_layer)]
        self.gain = param(self, "gain", nn.initializers.ones, (self.config.n_embd,), role="no_decay")

    @nn.nowrap
    def initial_state(self, rows: int) -> Cache:
        config = self.config
        shape = (rows, config.n_layer, config.n_head, self.window, config.n_embd // config.n_head)
        return Cache(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(rows, jnp.int32))

    def features(
        self,
        tokens: Int[Array, "B T"],
        state: Cache | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Float[Array, "B T d"], Cache]:
        mask, reset, train, rows = options.get("mask"), options.get("reset"), options.get("train"), options.get("rows")
        config, v = self.config, self.embedded(tokens, mask)
        timeline = positions.timeline_of(v.shape[:2], mask, reset)
        start = jnp.zeros(len(v), jnp.int32) if state is None else state.position
        position, end = positions.advance(timeline, start)
        shared, seeds = self._attention_inputs(timeline, position, None if state is None else start), None
        if train and config.dropout > 0:
            rows = jnp.arange(len(v)) if rows is None else rows
            seeds = dropout.make_seeds(self.make_rng("dropout"), rows, position, 2, config.n_embd)
        caches = []
        for index, block in enumerate(self.blocks):
            cached = None if state is None else jnp.stack([state.keys[:, index], state.values[:, index]])
            v, cached = block(v, cached, shared, seeds and dropout.for_layer(seeds, index))
            caches.append(cached)
        keys, values = jnp.stack(caches, 2)
        return layer_norm(v) * self.gain, Cache(keys, values, end)

    @nn.nowrap
    def _attention_inputs(self, timeline: Timeline, position: Array, start: Array | None) -> AttentionInputs:
        config, window, scheme = self.config, self.window, self.config.scheme
        real, _, clock, document = timeline
        length = real.shape[1]
        if start is not None:  # the cache stands before this call's first token and first reset
            before = jnp.broadcast_to(jnp.arange(-window, 0), (len(real), window))
            earlier = (before >= -start[:, None], before, jnp.zeros_like(before))
            real, clock, document = map(jnp.hstack, zip(earlier, (real, clock, document), strict=True))
        distance = clock[:, -length:, None] - clock[:, None]
        triangle = functools.partial(jnp.tri, length, real.shape[1], dtype=bool)
        shift = real.shape[1] - length
        related = real[:, None] & (document[:, -length:, None] == document[:, None]) & (distance <= window)
        allowed = triangle(shift) & (related | ~triangle(shift - 1))  # padding too sees itself, or it would be NaN
        slopes = config.slopes or (0.0,)
        bias = jnp.where(allowed[:, None], -jnp.asarray(slopes)[:, None, None] * distance[:, None], -jnp.inf)

        frequencies = positions.default_frequencies(scheme, config.n_embd // config.n_head)
        rotation = scheme.rotation(position[:, None], frequencies)
        order = jnp.argsort(real, axis=1, stable=True)
        return AttentionInputs(bias, rotation, jnp.pad(order, ((0, 0), (window, 0)))[:, -window:])
