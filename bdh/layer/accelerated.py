"""The fast path for GPUs and TPUs, where the cost is memory traffic: the Hebbian rule, or bidirectional attention.

- Every array that is as wide as the neurons has the products' dtype, and all heads share each product.
- A head's neurons are reordered, the first of each pair before all the second ones, so that RoPE mixes two halves.
- Angles count from the call's first token, so all rows share one table. Only ρ turns by a row's own offset.
- All chunks go into one batched product, and a short recurrence over their sums gives each its ρ.

In float16, keys are divided by about √N and ρ by its largest entry, so that neither scores nor ρ overflow.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, PyTree

from bdh.layer import activations, attention, equations, kernels, positions
from bdh.layer.config import Allowed
from bdh.layer.equations import Heads, HeadsOutput
from bdh.layer.kernels import gram, product
from bdh.layer.memory import chunks, shift
from bdh.layer.memory.decay.base import Factors
from bdh.layer.memory.decay.fixed import fixed_factors
from bdh.layer.positions import Rotation
from bdh.layer.stack import Plan, SequencePath
from bdh.layer.types import LayerOutput, Noise, Settings, Tokens, Weights, density_samples

IMPLEMENTS: Allowed = {
    "rotary_embedding": ("rope", "alibi", "rope_alibi", "pope"),
    "activation": ("relu", "gelu", "identity", "top_k"),
    "share_weights": (True, False),
    "shifted_heads": None,
}


def _halves_first(array: Array, axis: int) -> Array:
    """Along `axis`, entries 0, 2, 4, … and then 1, 3, 5, …"""
    paired = array.reshape(*array.shape[:axis], -1, 2, *array.shape[axis + 1 :])
    return paired.swapaxes(axis, axis + 1).reshape(array.shape)


def _interleaved(array: Array, axis: int) -> Array:
    halves = array.reshape(*array.shape[:axis], 2, -1, *array.shape[axis + 1 :])
    return halves.swapaxes(axis, axis + 1).reshape(array.shape)


def _for_halves(rotation: Rotation) -> Rotation:
    """Tables for pairs, as `_turned` takes them: one for both halves, with the sine's sign."""
    cos, sin = rotation
    return Rotation(jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1))


def _turned(x: Array, rotation: Rotation, axis: int) -> Array:
    return x * rotation.cos + jnp.roll(x, x.shape[axis] // 2, axis) * rotation.sin


@jax.custom_vjp
def _rope(x: Float[Array, "... N"], rotation: Rotation) -> Float[Array, "... N"]:
    return _turned(x, rotation, -1)


_rope.defvjp(
    lambda x, rotation: (_rope(x, rotation), rotation),
    lambda rotation, g: (_rope(g, Rotation(rotation.cos, -rotation.sin)), None),
)


class AcceleratedPath(SequencePath):
    """v is (B, T, d), and x and y are (H, B·T, N)."""

    def __init__(self, settings: Settings, plan: Plan, tokens: Tokens, constants: Mapping[str, Array]) -> None:
        super().__init__(settings, plan, tokens, constants)
        self._shape, self._float16 = tokens.positions.shape, settings.dtype == jnp.float16
        self._key_scale = 2.0 ** -round(math.log2(settings.options.neurons) / 2) if self._float16 else 1.0
        self._rotate = None if settings.memory is None else settings.options.scheme.rotate
        alike = tokens.mask is None and tokens.reset is None  # then one row's timeline stands for all
        self._timeline = positions.timeline_of((1, self._shape[1]) if alike else self._shape, tokens.mask, tokens.reset)
        self._narrow = not (self._float16 or settings.sharded)  # whether a and each head's update may be 16-bit too
        if self._rotate:
            self._frequencies = constants["frequencies"][:: settings.options.scheme.neurons_a_frequency]
            clock = jnp.arange(self._shape[1])[None] if tokens.mask is None else self._timeline.clock
            tables = positions.make_rotation(clock, self._frequencies)
            tables = _for_halves(tables) if self._rotate is positions.rope else tables
            self._rotation = Rotation(*((self._key_scale * table).astype(settings.dtype) for table in tables))

    def activation(self, drive: Array) -> Array:
        return kernels.relu(drive) if self.settings.activation is activations.relu else super().activation(drive)

    def layer_norm(self, x: Array) -> Array:
        return kernels.layer_norm(x)

    def layers(
        self, weights: Sequence[Weights], v: Float[Array, "B T d"], state: PyTree, noise: Noise | None, jit: bool = True
    ) -> LayerOutput:
        if self._rotate is positions.rope:
            weights = [
                Weights(
                    _halves_first(each.encoder, 2), _halves_first(each.encoder_v, 2), _halves_first(each.decoder, 1)
                )
                for each in weights
            ]
            noise = noise and noise._replace(neurons=_halves_first(noise.neurons, 1))
        return super().layers(weights, v, state, noise, jit)

    def layer(self, weights: Weights, v: Float[Array, "B T d"], state: PyTree, noise: Noise | None) -> LayerOutput:
        run = functools.partial(equations.layer, self)
        keep_sums = jax.checkpoint_policies.save_only_these_names("scores", "a")  # narrow, and dear to make
        return (jax.checkpoint(run, policy=keep_sums) if self.plan.recompute else run)(weights, v, state, noise)

    def sum_over_heads(
        self, through: Callable[[Heads], HeadsOutput], weights: Weights, state: PyTree, noise: Noise | None
    ) -> LayerOutput:
        s, (heads, width, _) = self.settings, weights.encoder.shape

        def encoder(v: Float[Array, "B T d"]) -> Float[Array, "H BT N"]:
            for_each_head = jnp.broadcast_to(
                v.reshape(-1, width).astype(s.dtype), (heads, math.prod(self._shape), width)
            )
            return product(for_each_head, weights.encoder, s.dtype, narrow=True)

        def memory(x: Float[Array, "H BT N"], v: Float[Array, "B T d"]) -> tuple[Float[Array, "H BT d"], PyTree]:
            x = x.reshape(heads, *self._shape, -1)
            values = jnp.broadcast_to(v.astype(s.dtype), (heads, *v.shape))
            if s.memory is None:
                a, after = self._attend(x, values, None if weights.bias is None else weights.bias[:, None]), None
            else:
                a, after = self._hebbian(x, values, state)
            return checkpoint_name(a.reshape(heads, -1, width), "a"), after

        def drop(y: Array) -> Array:
            if noise is None:
                return y
            return kernels.dropout(y, noise.tokens.reshape(-1, 1), noise.neurons[:, None], s.options.dropout)

        update, after, x, y = through(
            Heads(
                encoder=encoder,
                memory=memory,
                encoder_v=lambda a, _: product(a.astype(s.dtype), weights.encoder_v, s.dtype, narrow=True),
                dropout=drop,
                decoder=lambda y: (
                    product(y, weights.decoder, s.dtype, narrow=self._narrow)
                    .sum(0, jnp.float32)
                    .reshape(*self._shape, width)
                ),
            )
        )
        sampled = [density_samples(each.reshape(heads, *self._shape, -1), 2) for each in (x, y)]
        firing = jnp.stack([(each != 0).sum((0, 3), jnp.float32) for each in sampled], -1)
        return LayerOutput(s.sum_over_shards(update), after, firing)

    def _keys(self, x: Float[Array, "H B T N"]) -> Float[Array, "H B T K"]:
        if self._rotate is positions.pope:
            size = jax.nn.softplus(x)
            return jnp.concatenate([size * self._rotation.cos, size * self._rotation.sin], -1)
        return _rope(x, self._rotation) if self._rotate else x * self._key_scale

    def _reframed(self, rho: Float[Array, "H B K d"], offset: Array) -> Float[Array, "H B K d"]:
        """ρ as if all of its tokens had stood `offset` (B,) later."""
        tables = _for_halves(positions.make_rotation(abs(offset), self._frequencies))
        return _turned(rho, Rotation(tables.cos[..., None], (jnp.sign(offset)[:, None] * tables.sin)[..., None]), 2)

    def _entering(self, rho: Float[Array, "B H K d"]) -> Float[Array, "H B K d"]:
        """In this call's order, scale and angles. A reset at the first token drops it, so then any offset will do."""
        rho, offset = self._key_scale * rho.swapaxes(0, 1), (self.tokens.positions - self._timeline.clock)[:, 0]
        return self._reframed(_halves_first(rho, 2), -offset) if self._rotate else rho

    def _leaving(self, rho: Float[Array, "H B K d"]) -> Float[Array, "B H K d"]:
        offset = (self.tokens.positions - self._timeline.clock)[:, -1]
        return (_interleaved(self._reframed(rho, offset), 2) if self._rotate else rho).swapaxes(0, 1) / self._key_scale

    def _hebbian(
        self, x: Float[Array, "H B T N"], v: Float[Array, "H B T d"], state: PyTree
    ) -> tuple[Float[Array, "H B T d"], PyTree]:
        s, (length, size), shifted = (
            self.settings,
            (self._shape[1], self.plan.chunk),
            self.settings.options.shifted_heads,
        )
        queries, (rho, held), keys, following = self._keys(x), shift.split(state), None, None
        rho = None if rho is None else self._entering(rho)
        if shifted:  # a key turns as a column of ρ does
            held = None if held is None else self._entering(held[..., None])[..., 0]
            keys, following = shift.delayed(queries[-shifted:], held, self.tokens.mask, self.tokens.reset)
            keys, following = shift.in_last_heads(queries, keys), self._leaving(following[..., None])[..., 0]

        pieces = []
        whole = length // size * size
        for start, stop in [(start, stop) for start, stop in ((0, whole), (whole, length)) if start < stop]:

            def cut(array: Array, axis: int, start: int = start, stop: int = stop) -> Array:
                part = jax.lax.slice_in_dim(array, start, stop, axis=axis)
                return part.reshape(*part.shape[:axis], -1, min(size, stop - start), *part.shape[axis + 1 :])

            slopes = s.options.slopes and jnp.asarray(s.options.slopes, jnp.float32).reshape(-1, 1, 1, 1, 1)
            timeline = jax.tree.map(lambda field, cut=cut: cut(field, 1)[None], self._timeline)
            decay = fixed_factors(timeline, slopes)  # type: ignore[arg-type]
            a, rho = self._chunks(cut(queries, 2), None if keys is None else cut(keys, 2), cut(v, 2), rho, decay)
            pieces.append(a.reshape(*v.shape[:2], stop - start, -1))
        assert rho is not None
        a = s.sum_over_shards(jnp.concatenate(pieces, 2)) / self._key_scale**2
        if (
            self._float16
        ):  # a first token reads nothing, nor does a shifted head's second; LN would blow up their gradient
            blind = np.arange(len(a))[:, None, None] >= len(a) - shifted if shifted else 0
            a = jnp.where((self.tokens.positions <= blind)[..., None], jax.lax.stop_gradient(a), a)
        return a, shift.join(self._leaving(rho), following)

    def _chunks(
        self,
        queries: Float[Array, "H B chunks C K"],
        shifted_keys: Float[Array, "H B chunks C K"] | None,
        v: Float[Array, "H B chunks C d"],
        rho: Float[Array, "H B K d"] | None,
        decay: Factors,
    ) -> tuple[Float[Array, "H B chunks C d"], Float[Array, "H B K d"]]:
        dtype, detach, count = self.settings.dtype, self.settings.options.detach_attention, queries.shape[2]
        keys = queries if shifted_keys is None else shifted_keys
        keys, v = jax.lax.stop_gradient((keys, v)) if detach else (keys, v)
        if shifted_keys is None:
            scores = gram(queries, dtype, detach, narrow=True)
        else:
            scores = product(queries, keys, dtype, "abT", narrow=True)
        scores = checkpoint_name(scores, "scores")
        a = product(decay.pairs.astype(dtype) * scores, v, dtype, narrow=self._narrow)
        written = product(keys, decay.write.astype(dtype) * v, dtype, "aTb")
        if rho is None and count == 1:
            return a, written[:, :, 0]

        def advance(rho: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
            keep, written = (each[:, :, 0] for each in chunk)
            return rho[:, :, None], keep * rho + written

        start = jnp.zeros_like(written[:, :, 0]) if rho is None else rho
        incoming, after = chunks.scan_chunks(advance, start, (decay.keep, written), size=1, axis=2, unrolled=8)
        largest = 1.0
        if self._float16:
            largest = jax.lax.stop_gradient(jnp.maximum(abs(incoming).max((3, 4), keepdims=True), 1))  # type: ignore[assignment]
        read = product(queries, (incoming / largest).astype(dtype), dtype, narrow=self._narrow)
        return a + (decay.read * largest).astype(a.dtype) * read, after

    def _attend(
        self, x: Float[Array, "H B T N"], v: Float[Array, "H B T d"], bias: Float[Array, "H 1 T T"] | None
    ) -> Float[Array, "H B T d"]:
        s, (length, width), neurons = self.settings, v.shape[2:], self.settings.options.neurons
        if bias is not None or not attention.is_linear(s) or length * (neurons + width) <= 2 * neurons * width:
            weights = attention.normalized(gram(x, s.dtype), s, bias)
            return product(weights.astype(s.dtype), v, s.dtype, narrow=self._narrow)
        # Means over the tokens, since sums could overflow float16.
        weighted = product(x, (product(x, v, s.dtype, "aTb") / length).astype(s.dtype), s.dtype)
        total = jnp.sum(x.astype(jnp.float32) * x.mean(2, jnp.float32, keepdims=True), -1, keepdims=True)
        return s.sum_over_shards(weighted) / (s.sum_over_shards(total) + attention.ROW_EPSILON * neurons**0.5 / length)
