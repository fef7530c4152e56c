"""What the built-in rules share: rotated keys, slopes, and heads whose keys are shifted."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.layer.memory import shift
from bdh.layer.memory.base import Memory
from bdh.layer.positions import SCHEMES, Scheme, default_frequencies
from bdh.layer.products import Products


class BuiltinMemory(Memory):
    """The model sets these fields from `rotary_embedding`, the slopes, `shifted_heads` and `dtype`."""

    scheme: Scheme = SCHEMES["rope"]
    slopes: tuple[float, ...] | None = None
    shifted: int = 0
    multiply: Products = Products(jnp.dtype("float32"))

    @property
    def key_size(self) -> int:
        return self.neurons * self.scheme.keys_a_neuron

    def with_first_key(self, rho: PyTree) -> PyTree:
        return shift.join(rho, jnp.zeros((self.shifted, self.key_size), jnp.float32) if self.shifted else None)

    def queries(self, x: Float[Array, "H *T N"], positions: Int[Array, " *T"]) -> Float[Array, "H *T K"]:
        """R_t x_t."""
        return self.scheme.keys(x, self.scheme.rotation(positions, default_frequencies(self.scheme, self.neurons)))

    def step_key(self, state: PyTree, query: Float[Array, "H K"]) -> tuple[PyTree, Float[Array, "H K"], Array | None]:
        """ρ, the token's key, and the shifted heads' next one."""
        rho, held = shift.split(state)
        return (rho, query, None) if held is None else (rho, shift.in_last_heads(query, held), query[-self.shifted :])
