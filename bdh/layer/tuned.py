"""The fast path for CPUs: the built-in memory rules and bidirectional attention.

It works on one head at a time, with all tokens in one matrix, so that a CPU sees plain 2-D
products and no transposes. For a variant on an accelerator, `vmap` joins the heads into batched
products.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, PyTree

from bdh.layer import activations, attention, equations, kernels, positions
from bdh.layer.config import Allowed
from bdh.layer.equations import Heads, HeadsOutput
from bdh.layer.kernels import gram, product
from bdh.layer.memory import chunks, sequence, shift
from bdh.layer.memory.decay.fixed import fixed_factors
from bdh.layer.numerics import wide_range
from bdh.layer.positions import Rotation, Timeline
from bdh.layer.stack import Plan, SequencePath
from bdh.layer.types import LayerOutput, Noise, Settings, Tokens, Weights, density_samples

IMPLEMENTS: Allowed = {
    "rotary_embedding": ("rope", "alibi", "rope_alibi", "pope"),
    "memory": ("hebbian", "delta"),
    "decay": ("fixed", "learned", "gated"),
    "activation": ("relu", "gelu", "identity", "top_k"),
    "share_weights": (True, False),
    "shifted_heads": None,
}


class _Head(NamedTuple):
    """What one head has to itself, or several along a first axis."""

    weights: Weights
    state: PyTree
    slope: Array | None
    neuron_seeds: Array | None


class TunedPath(SequencePath):
    """v is (B·T, d), and x and y are one head's (B·T, N)."""

    def __init__(self, settings: Settings, plan: Plan, tokens: Tokens, constants: Mapping[str, Array]) -> None:
        super().__init__(settings, plan, tokens, constants)
        self._shape = tokens.positions.shape
        if settings.memory is not None:
            self._timeline = positions.timeline_of(self._shape, tokens.mask, tokens.reset)
            self._rotation = settings.options.scheme.rotation(tokens.positions, constants["frequencies"])

    def activation(self, drive: Array) -> Array:
        return kernels.relu(drive) if self.settings.activation is activations.relu else super().activation(drive)

    def layer_norm(self, x: Array) -> Array:
        return kernels.layer_norm(x)

    def layer(self, weights: Weights, v: Float[Array, "B T d"], state: PyTree, noise: Noise | None) -> LayerOutput:
        output = equations.layer(self, weights, v.reshape(-1, v.shape[-1]), state, noise)  # heads recompute singly
        return output._replace(v=output.v.reshape(v.shape))

    def sum_over_heads(
        self, through: Callable[[Heads], HeadsOutput], weights: Weights, state: PyTree, noise: Noise | None
    ) -> LayerOutput:
        s, plan = self.settings, self.plan

        def head(shifted: bool, own: _Head) -> LayerOutput:
            w, rho, slope, neuron_seeds = own

            def memory(x: Array, v: Array) -> tuple[Array, PyTree]:
                x, v = (each.reshape(*self._shape, -1) for each in (x, v))
                if s.memory is None:
                    a, after = self._attend(x, v, w.bias), None
                elif s.options.stock_memory:
                    a, after = self._hebbian(x, v, rho, slope, shifted)
                else:
                    a, after = self._by_rule(x, v, rho, slope, shifted, w.memory or {})
                return checkpoint_name(a.reshape(-1, v.shape[-1]), "a"), after

            def drop(y: Array) -> Array:
                if noise is None or neuron_seeds is None:
                    return y
                return kernels.dropout(y, noise.tokens.reshape(-1, 1), neuron_seeds, s.options.dropout)

            update, rho_after, x, y = through(
                Heads(
                    encoder=lambda v: product(v, w.encoder, s.dtype),
                    memory=memory,
                    encoder_v=lambda a, _: product(a, w.encoder_v, s.dtype),
                    dropout=drop,
                    decoder=lambda y: product(y, w.decoder, s.dtype),
                )
            )
            sampled = [density_samples(each.reshape(*self._shape, -1), 1) for each in (x, y)]
            return LayerOutput(update, rho_after, jnp.stack([(each != 0).sum(-1, jnp.float32) for each in sampled], -1))

        keep_sums = jax.checkpoint_policies.save_only_these_names("scores", "a")  # narrow, and dear to make

        def group(shifted: bool, heads: _Head) -> LayerOutput:
            run: Callable[[_Head], LayerOutput] = functools.partial(head, shifted)
            return self._each_head(jax.checkpoint(run, policy=keep_sums) if plan.recompute else run, heads)

        slopes = None if s.memory is None or s.options.slopes is None else jnp.asarray(s.options.slopes, jnp.float32)
        rho, key = shift.split(_swap_rows_and_heads(state))
        heads, plain = _Head(weights, rho, slopes, noise and noise.neurons), s.options.n_head - s.options.shifted_heads
        if not s.options.shifted_heads:
            update, after, firing = group(False, heads)
        else:
            last = _take(heads, slice(plain, None))
            update, after, firing = group(True, last._replace(state=shift.join(last.state, key)))
            if plain:
                first = group(False, _take(heads, slice(plain)))
                update, firing = first.v + update, first.firing + firing
                after = after._replace(rho=jnp.concatenate([first.state, after.rho], 1))
        return LayerOutput(s.sum_over_shards(update), after, firing)

    def _each_head(self, run: Callable[[_Head], LayerOutput], heads: _Head) -> LayerOutput:
        """The sums of their updates and counts, and their states (B, H, ...)."""
        if self.plan.batched or self.plan.recompute:  # a loop holds one head's recomputed arrays at a time
            updates, states, counts = jax.vmap(run)(heads) if self.plan.batched else jax.lax.map(run, heads)
            return LayerOutput(updates.sum(0), _swap_rows_and_heads(states), counts.sum(0))
        leaves, structure = jax.tree.flatten(heads)  # unstacked, since an index's gradient is a padded array
        outputs = [run(jax.tree.unflatten(structure, own)) for own in zip(*map(jnp.unstack, leaves), strict=True)]
        return LayerOutput(
            functools.reduce(jnp.add, [each.v for each in outputs]),
            jax.tree.map(lambda *each: jnp.stack(each, 1), *(each.state for each in outputs)),
            functools.reduce(jnp.add, [each.firing for each in outputs]),
        )

    def _keys(self, x: Float[Array, "... N"], rotation: Rotation | None) -> Float[Array, "... K"]:
        scheme = self.settings.options.scheme
        return kernels.rope(x, rotation) if scheme.rotate is positions.rope else scheme.keys(x, rotation)

    def _by_rule(
        self,
        x: Float[Array, "B T N"],
        v: Float[Array, "B T d"],
        state: PyTree,
        slope: Array | None,
        shifted: bool,
        variables: Mapping[str, PyTree],
    ) -> tuple[Float[Array, "B T d"], PyTree]:
        """The rule's own chunks, for a model of this one head, on keys that are rotated already."""
        s = self.settings
        assert s.memory is not None
        slopes, variables, state = jax.tree.map(lambda leaf: leaf[None], (slope, variables, state))
        unrotated, tuned = s.options.scheme._replace(rotate=None), kernels.Products(wide_range(s.dtype), tuned=True)
        rule = s.memory.clone(
            heads=1, neurons=x.shape[-1], scheme=unrotated, slopes=slopes, multiply=tuned, shifted=int(shifted)
        )
        a, after = sequence.run(
            rule,
            variables,
            sequence.initial_states(rule, len(x)) if state is None else _swap_rows_and_heads(state),
            (self._keys(x, self._rotation)[:, :, None], v, self.tokens),
            chunk_size=self.plan.chunk,
            for_cpu=not self.plan.batched,
        )
        return s.sum_over_shards(a[:, :, 0]), jax.tree.map(lambda leaf: leaf[:, 0], after)

    def _hebbian(
        self, x: Float[Array, "B T N"], v: Float[Array, "B T d"], state: PyTree, slope: Array | None, shifted: bool
    ) -> tuple[Float[Array, "B T d"], PyTree]:
        """`Hebbian.chunk` for one head, over all chunks. No ρ stands for an empty one, which need not be read."""
        s, rows, timeline, rotation = self.settings, len(x), self._timeline, self._rotation
        detach, flags = s.options.detach_attention, (self.tokens.mask, self.tokens.reset)
        if rows == 1:  # a batch axis of one makes XLA copy operands into other layouts
            x, v, state, timeline, rotation, flags = _take((x, v, state, timeline, rotation, flags), 0)
        queries, (rho, held) = self._keys(x, rotation), shift.split(state)
        keys, following = shift.delayed(queries, held, *flags) if shifted else (None, None)

        def chunk(rho: Array | None, piece: tuple[Array, Array | None, Array, Timeline]) -> tuple[Array, Array]:
            queries, keys, v, timeline = piece
            decay, keys = fixed_factors(timeline, slope), queries if keys is None else keys
            keys, v = jax.lax.stop_gradient((keys, v)) if detach else (keys, v)
            scores = product(queries, keys, s.dtype, "abT") if shifted else gram(queries, s.dtype, detach)
            a = product(decay.pairs * checkpoint_name(scores, "scores"), v, s.dtype)
            written = product(keys, decay.write * v, s.dtype, "aTb")  # pruned after the last chunk, if unused
            if rho is None:
                return a, written
            return a + decay.read * product(queries, rho, s.dtype), decay.keep * rho + written

        time = queries.ndim - 2
        if rho is None and queries.shape[time] // self.plan.chunk > chunks.UNROLLED:
            rho = jnp.zeros((*queries.shape[:time], queries.shape[-1], v.shape[-1]))
        a, after = chunks.scan_chunks(chunk, rho, (queries, keys, v, timeline), size=self.plan.chunk, axis=time)
        return s.sum_over_shards(a), _take(shift.join(after, following), None if rows == 1 else slice(None))

    def _attend(
        self, x: Float[Array, "B T N"], v: Float[Array, "B T d"], bias: Float[Array, "T T"] | None
    ) -> Float[Array, "B T d"]:
        s, (length, width), neurons = self.settings, v.shape[1:], self.settings.options.neurons
        if not attention.is_linear(s):
            return product(attention.normalized(gram(x, s.dtype), s, bias), v, s.dtype)
        if bias is None and length * (neurons + width) > 2 * neurons * width:
            weighted = product(x, product(x, v, s.dtype, "aTb"), s.dtype)
            total = jnp.sum(x * x.sum(1, keepdims=True), -1, keepdims=True)
        else:
            scores = gram(x, s.dtype) if bias is None else gram(x, s.dtype) * jnp.exp(bias)
            weighted, total = product(scores, v, s.dtype), scores.sum(-1, keepdims=True)
        return s.sum_over_shards(weighted) / (s.sum_over_shards(total) + attention.ROW_EPSILON * neurons**0.5)


def _take(tree: PyTree, index: int | slice | None) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _swap_rows_and_heads(state: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), state)
