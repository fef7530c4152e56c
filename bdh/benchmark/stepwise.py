"""A memory rule as a user first writes one: a recurrence, and no chunk."""

import jax.numpy as jnp
from jax import Array

from bdh.layer.memory.base import Memory


class Decaying(Memory):
    rate: float = 0.1

    def initial_state(self) -> Array:
        return jnp.zeros((self.heads, self.neurons, self.width))

    def step(self, state: Array, x: Array, v: Array, position: Array) -> tuple[Array, Array]:
        return jnp.einsum("hn,hnd->hd", x, state), jnp.exp(-self.rate) * (state + x[..., None] * v)
