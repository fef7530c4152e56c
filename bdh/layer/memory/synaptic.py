"""The rules that keep synapses ρ from keys to values. Beside `step`, each has `fold`: all rows, a chunk at a time."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Bool, Float, Int, PyTree

from bdh.layer.context import Context, Plan, State
from bdh.layer.memory import shift
from bdh.layer.memory.builtin import BuiltinMemory
from bdh.layer.memory.chunks import UNROLLED, scan_chunks
from bdh.layer.memory.decay.base import Decay
from bdh.layer.memory.decay.fixed import FixedDecay
from bdh.layer.positions import Timeline, Tokens, timeline_of

_KEEP_SCORES = jax.checkpoint_policies.save_only_these_names("scores")


class Chunks(NamedTuple):
    """C chunks of T tokens."""

    queries: Float[Array, "H B C T K"]
    keys: Float[Array, "H B C T K"]  # without shifted heads `queries` itself, which halves some products
    v: Float[Array, "1 B C T d"]
    timeline: Timeline  # (1, B, C, T), or with one row for all


def _moved(array: Array, source: int, destination: int) -> Array:
    """The heads' axis. Not by a transpose, whose layout XLA would give to a run's whole carry, and copy that."""
    return jnp.stack(jnp.unstack(array, axis=source), destination)


class SynapticMemory(BuiltinMemory):
    decay_type: type[Decay] = FixedDecay
    all_neurons: int = 16  # of a head, on all devices

    joins_chunks: ClassVar[bool] = False  # whether `fold` takes several at once, as suits an accelerator

    def setup(self) -> None:
        self.decay = self.decay_type(scheme=self.scheme, slopes=self.slopes, neurons=self.neurons, width=self.width)

    def initial_state(self) -> Float[Array, "H K d"] | shift.Shifted:
        return self.with_first_key(jnp.zeros((self.heads, self.key_size, self.width), jnp.float32))

    def make_variables(self) -> None:
        self.decay.step(jnp.zeros(self.width))  # `setup` has made the rule's own

    def fold(self, rho: Float[Array, "H B K d"] | None, chunks: Chunks) -> tuple[Array, Float[Array, "H B K d"]]:
        """a (H, B, C, T, d), and ρ after the chunks. No ρ stands for an empty one."""
        raise NotImplementedError

    def __call__(self, x: Array, v: Array, state: State, context: Context) -> tuple[Float[Array, "H B T d"], State]:
        queries = self.scheme.keys(x, context.rotation, self.multiply.tuned)
        a, state = self._all_rows(queries, v, state, context.tokens, context.plan)
        return checkpoint_name(context.sum_over_shards(a), "a"), state

    def chunk(
        self,
        state: PyTree,
        x: Float[Array, "T H N"],
        v: Float[Array, "T d"],
        positions: Int[Array, " T"],
        mask: Bool[Array, " T"] | None = None,
        reset: Bool[Array, " T"] | None = None,
    ) -> tuple[Float[Array, "T H d"], PyTree]:
        (rho, key), tokens = jax.tree.map(lambda leaf: leaf[None], (shift.split(state), Tokens(positions, mask, reset)))
        queries = self.queries(x.swapaxes(0, 1), positions)[:, None]
        a, after = self._all_rows(queries, v[None], State(rho, key=key), tokens, Plan(len(v)))
        return a[:, 0].swapaxes(0, 1), jax.tree.map(lambda leaf: leaf[0], shift.join(after.rho, after.key))

    def _all_rows(
        self, queries: Float[Array, "H B T K"], v: Float[Array, "B T d"], state: State, tokens: Tokens, plan: Plan
    ) -> tuple[Float[Array, "H B T d"], State]:
        """In float16, keys are divided by about √N so that no score overflows."""
        (rows, length, _), flags = v.shape, (tokens.mask, tokens.reset)
        scale = 1.0 if self.multiply.has_range else 2.0 ** -round(math.log2(self.all_neurons) / 2)
        queries, keys, following = queries * scale, None, None
        rho, held = jax.tree.map(lambda leaf: _moved(leaf, 1, 0) * scale, (state.rho, state.key))
        if self.shifted:
            keys, following = shift.delayed(queries[-self.shifted :], held, *flags)
            keys = shift.in_last_heads(queries, keys)
        timeline = timeline_of((1 if tokens.mask is None and tokens.reset is None else rows, length), *flags)
        values, timeline = jax.tree.map(lambda leaf: leaf[None], (self.multiply.rounded(v), timeline))

        def span(rho: Array | None, piece: PyTree) -> tuple[Array, Array]:
            size = min(plan.chunk, piece[0].shape[2])
            own, keys, *rest = jax.tree.map(
                lambda leaf: leaf.reshape(*leaf.shape[:2], -1, size, *leaf.shape[3:]), piece
            )
            a, rho = self.fold(rho, Chunks(own, own if keys is None else keys, *rest))
            return a.reshape(*a.shape[:2], -1, self.width), rho

        size = plan.chunk * (max(length // plan.chunk, 1) if self.joins_chunks and not plan.for_cpu else 1)
        if length // size > UNROLLED:
            rho = jnp.zeros((self.heads, rows, self.key_size, self.width)) if rho is None else rho
            if self.joins_chunks and self.decay_type is FixedDecay:  # or the scan would keep a copy of each operand
                span = jax.checkpoint(span, policy=_KEEP_SCORES, prevent_cse=False)
        a, rho = scan_chunks(span, rho, (queries, keys, values, timeline), size=size, axis=2)
        if not self.multiply.has_range:
            # A first token reads nothing, nor does a shifted head's second. LN would blow up their gradient.
            blind = np.arange(self.heads)[:, None, None] >= self.heads - self.shifted
            a = jnp.where((tokens.positions <= blind)[..., None], jax.lax.stop_gradient(a), a) / scale**2
        rho, key = jax.tree.map(lambda leaf: _moved(leaf, 0, 1) / scale, (rho, following))
        return a, state._replace(rho=rho, key=key)
