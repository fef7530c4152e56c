"""Causal softmax attention in the memory's place: the control for what the Hebbian rule does.

    a_t = Σ_s softmax_s(⟨q_t, k_s⟩ / √K − slope · (t − s)) v_s          over the `window` tokens before t

Queries, keys and values are the Hebbian rule's. As there, a token does not read itself, and the first one reads zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.layer.memory import shift
from bdh.layer.memory.builtin import BuiltinMemory
from bdh.layer.positions import timeline_of


class Window(NamedTuple):
    """The latest W tokens, newest last."""

    keys: Float[Array, "*rows H W K"]
    values: Float[Array, "*rows W d"]
    filled: Bool[Array, "*rows W"]


def _window(keys: Array, values: Array, filled: Array) -> Window:
    return Window(keys * filled[:, None], values * filled[:, None], filled)


class Softmax(BuiltinMemory):
    window: int = 512

    def initial_state(self) -> PyTree:
        keys, values = jnp.zeros((self.heads, self.window, self.key_size)), jnp.zeros((self.window, self.width))
        return self.with_first_key(Window(keys, values, jnp.zeros(self.window, bool)))

    def _attend(
        self, queries: Float[Array, "H T K"], seen: Window, ages: Int[Array, "T S"], allowed: Bool[Array, "T S"]
    ) -> Float[Array, "H T d"]:
        logits = self.multiply(queries, seen.keys, "abT") / self.key_size**0.5
        logits -= jnp.asarray(self.slopes or (0.0,))[:, None, None] * ages
        return self.multiply(jax.nn.softmax(jnp.where(allowed, logits, -1e30)) * allowed, seen.values)

    def step(
        self, state: PyTree, x: Float[Array, "H N"], v: Float[Array, " d"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "H d"], PyTree]:
        query = self.queries(x, position)
        seen, key, following = self.step_key(state, query)
        a = self._attend(query[:, None], seen, jnp.arange(self.window, 0, -1)[None], seen.filled[None])[:, 0]
        keys, values = jnp.hstack([seen.keys[:, 1:], key[:, None]]), jnp.vstack([seen.values[1:], v])
        return a, shift.join(_window(keys, values, jnp.append(seen.filled[1:], True)), following)

    def chunk(
        self,
        state: PyTree,
        x: Float[Array, "T H N"],
        v: Float[Array, "T d"],
        positions: Int[Array, " T"],
        mask: Bool[Array, " T"] | None = None,
        reset: Bool[Array, " T"] | None = None,
    ) -> tuple[Float[Array, "T H d"], PyTree]:
        keys = queries = self.queries(x.swapaxes(0, 1), positions)
        before, following = shift.split(state)
        if self.shifted:
            keys, following = shift.delayed(queries[-self.shifted :], following, mask, reset)
            keys = shift.in_last_heads(queries, keys)
        real, _, clock, document = timeline_of(positions.shape, mask, reset)
        seen = Window(jnp.hstack([before.keys, keys]), jnp.vstack([before.values, v]), jnp.append(before.filled, real))
        ages = clock[:, None] - jnp.append(jnp.arange(-self.window, 0), clock)
        related = seen.filled & (document[:, None] == jnp.pad(document, (self.window, 0)))
        a = self._attend(queries, seen, ages, related & (ages > 0) & (ages <= self.window))

        kept = jnp.argsort(related[-1], stable=True)[-self.window :]
        after = _window(seen.keys[:, kept], seen.values[kept], related[-1, kept])
        return a.swapaxes(0, 1), shift.join(after, following)
