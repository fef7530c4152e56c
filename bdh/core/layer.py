"""The BDH layer as a Flax module: it owns the weights and picks the path."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bdh.core import dropout, plain, positions, sharding, tuned
from bdh.core.inspection import Recorder
from bdh.core.numerics import current_device, product_dtype
from bdh.core.types import Attention, DType, Round, Scheme, Settings, State, Surroundings, Weights
from bdh.errors import Error

normal_init = nn.initializers.normal(0.02)


class BDHLayer(nn.Module):
    """`n_layer` rounds of the BDH layer, all with the same three matrices.

    Attributes are named as the config's `model` keys. `attention` is "causal", or one of the
    bidirectional "row_l1" and "softmax", which have neither positions nor state.

    >>> layer = BDHLayer(n_embd=32, n_head=2, mlp_internal_dim_multiplier=4)
    >>> v = jax.random.normal(jax.random.key(0), (1, 10, 32))
    >>> v, state = layer.apply(layer.init(jax.random.key(1), v), v)
    >>> v.shape, state.rho.shape
    ((1, 10, 32), (1, 1, 2, 64, 32))
    """

    n_embd: int
    n_head: int = 4
    mlp_internal_dim_multiplier: int = 4
    n_layer: int = 1
    attention: Attention = "causal"
    rotary_embedding: Scheme = "rope"
    alibi_slopes: tuple[float, ...] | None = None
    relu_threshold: float = 0.0
    dropout: float = 0.0
    detach_attention: bool = False
    fused_kernels: bool = True
    block_size: int | None = None
    dtype: DType = "auto"

    @property
    def _neurons(self) -> int:
        return self.mlp_internal_dim_multiplier * self.n_embd // self.n_head

    def setup(self) -> None:
        heads, width, neurons = self.n_head, self.n_embd, self._neurons
        if problem := shape_problem(
            self.mlp_internal_dim_multiplier * width, heads, self.attention == "causal" and self.rotary_embedding
        ):
            raise Error(problem)
        self.encoder = self.param("encoder", normal_init, (heads, width, neurons))
        self.encoder_v = self.param("encoder_v", normal_init, (heads, width, neurons))
        self.decoder = self.param("decoder", normal_init, (heads, neurons, width))
        if self.attention == "causal":  # stored, since a merged model's do not follow from N
            self.frequencies = self.variable(
                "constants", "frequencies", positions.default_frequencies, self.rotary_embedding, neurons
            )

    @nn.nowrap
    def initial_state(self, rows: int) -> State:
        """The state before any token."""
        keys = positions.key_width(self.rotary_embedding, self._neurons)
        rho = jnp.zeros((rows, self.n_layer, self.n_head, keys, self.n_embd), jnp.float32)
        return State(rho, jnp.zeros(rows, jnp.int32))

    def __call__(
        self,
        v: Array,
        state: State | None = None,
        *,
        mask: Array | None = None,
        reset: Array | None = None,
        train: bool = False,
        rows: Array | None = None,
        _recorder: Recorder | None = None,
    ) -> tuple[Array, State | None]:
        """Maps v (B, T, d) to v (B, T, d), and returns the state after it.

        Args:
            state: from an earlier call; None starts afresh.
            mask: (B, T), false on padding, which leaves the state alone.
            reset: (B, T), true on the first token of a document, which hears nothing before it.
            train: turns dropout on. It then needs a "dropout" key in `rngs`.
            rows: (B,) each row's number in the global batch, for dropout; 0 to B − 1 by default.

        With "intermediates" mutable, it sows "density" (B, samples, 2): the shares of x and of y that are
        non-zero, over all layers, at every 16th token.
        """
        self._check(v, state, mask, reset)
        batch, length, _ = v.shape
        timeline = positions.timeline_of((batch, length), mask, reset)
        start = jnp.zeros(batch, jnp.int32) if state is None else state.position
        position, end = positions.advance(timeline, start)

        causal, scheme = self.attention == "causal", self.rotary_embedding
        around = Surroundings(timeline if causal else None, None, None, None)
        if causal and scheme != "alibi":
            around = around._replace(rotation=positions.make_rotation(position, self.frequencies.value))
        if causal and "alibi" in scheme:
            slopes = self.alibi_slopes or positions.default_slopes(self.n_head)
            around = around._replace(slopes=jnp.asarray(slopes, jnp.float32))
        if train and self.dropout > 0:
            rows = jnp.arange(batch) if rows is None else rows
            noise = dropout.make_noise(self.make_rng("dropout"), rows, position, self.n_head, self._neurons)
            around = around._replace(noise=noise)

        axes = sharding.Axes(None, None) if _recorder else sharding.ambient_axes(batch, self._neurons)
        rate = self.dropout if train else 0.0
        dtype = product_dtype(self.dtype)
        settings = Settings(
            self.attention,
            scheme,
            self.relu_threshold,
            rate,
            dtype,
            self.detach_attention,
            self._neurons,
            bool(axes.neuron),
        )
        weights = Weights(self.encoder, self.encoder_v, self.decoder)
        given = (weights, v.astype(jnp.float32), None if state is None else state.rho, around)
        if _recorder:
            watched = functools.partial(plain.layer, s=settings, tap=_recorder)
            v, rho, firing = _rounds(watched, self.n_layer, False, settings, *given)
        else:
            plan = self._plan(length) if self.fused_kernels else None
            v, rho, firing = _run(*given, settings, plan, self.n_layer, axes)
        shares = firing / (self.n_layer * self.n_head * self._neurons)
        self.sow("intermediates", "density", shares / jnp.array([1, 1 - rate]))  # as if without dropout
        return v, None if rho is None else State(rho, end)

    @nn.nowrap
    def _plan(self, length: int) -> tuned.Plan:
        row_bytes = tuned.activation_bytes(length, self.n_embd, self.n_head, self._neurons, self.n_layer)
        return tuned.make_plan(
            current_device().platform, self.block_size, length, self.n_embd, self._neurons, row_bytes
        )

    @nn.nowrap
    def _check(self, v: Array, state: State | None, mask: Array | None, reset: Array | None) -> None:
        if v.ndim != 3 or v.shape[-1] != self.n_embd or 0 in v.shape:
            raise Error(f"the layer takes a non-empty (rows, tokens, {self.n_embd}) array, not {v.shape}")
        extras = (state, mask, reset, self.detach_attention or None)
        if self.attention != "causal" and any(given is not None for given in extras):
            raise Error(f"{self.attention} attention takes no state, mask or reset, and cannot be detached")
        for name, flags in (("mask", mask), ("reset", reset)):
            if flags is not None and jnp.shape(flags) != v.shape[:2]:
                raise Error(f"{name} has shape {jnp.shape(flags)}, but the tokens have {v.shape[:2]}")
        if state is not None:
            expected = jax.eval_shape(lambda: self.initial_state(len(v))).rho.shape
            if state.rho.shape != expected:
                raise Error(f"state.rho has shape {state.rho.shape}, but this model and batch need {expected}")


def shape_problem(neurons: int, heads: int, scheme: Any = None) -> str | None:
    """Why n neurons cannot be split among these heads, if they cannot."""
    if neurons % heads:
        return f"n_head ({heads}) must divide the {neurons} neurons (width · mlp_internal_dim_multiplier)"
    if scheme in ("rope", "rope_alibi") and neurons // heads % 2:
        return f"n_head ({heads}) leaves each head {neurons // heads} neurons, but {scheme} turns them in pairs"
    return None


def _rounds(
    layer: Callable[..., Round],
    depth: int,
    looped: bool,
    s: Settings,
    weights: Weights,
    v: Array,
    rho: Array | None,
    around: Surroundings,
) -> tuple[Array, Array | None, Array]:
    """`layer`, `depth` times over: the last v, every ρ (B, L, H, K, d), and the sum of `firing`."""

    def one(v: Array, index: Array | int, rho: Array | None) -> tuple[Array, Any]:
        noise = around.noise and dropout.for_layer(around.noise, index)
        v, rho, firing = layer(weights, v, rho, around._replace(noise=noise))
        return v, (rho, firing)

    if looped:  # so that XLA cannot hold several layers' recomputed arrays and gradients at once
        by_layer = (jnp.arange(depth), None if rho is None else rho.swapaxes(0, 1))
        v, stacked = jax.lax.scan(lambda v, own: one(v, *own), v, by_layer)
        rho, firing = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), stacked)
    else:
        outputs = []
        for index in range(depth):
            v, output = one(v, index, None if rho is None else rho[:, index])
            outputs.append(output)
        rho, firing = jax.tree.map(lambda *each: jnp.stack(each, 1), *outputs)
    return v, rho, s.sum_over_shards(firing.sum(1))


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7), inline=True)
def _run(
    weights: Weights,
    v: Array,
    rho: Array | None,
    around: Surroundings,
    settings: Settings,
    plan: tuned.Plan | None,
    depth: int,
    axes: sharding.Axes,
) -> tuple[Array, Array | None, Array]:
    path: Callable[..., Any] = plain.layer if plan is None else functools.partial(tuned.layer, plan=plan)
    layer = jax.jit(functools.partial(path, s=settings))  # traced and differentiated once for all rounds
    rounds = functools.partial(_rounds, layer, depth, plan is not None and plan.recompute, settings)
    return sharding.per_shard(rounds, axes, around)(weights, v, rho, around)
