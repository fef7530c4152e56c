"""What the built-in rules share: synapses ρ from keys to values, rotated keys, and a decay."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.layer.kernels import Products
from bdh.layer.memory import shift
from bdh.layer.memory.base import Memory
from bdh.layer.memory.decay.base import Decay
from bdh.layer.memory.decay.fixed import FixedDecay
from bdh.layer.positions import SCHEMES, Scheme, default_frequencies


class SynapticMemory(Memory):
    """The model sets these fields from `rotary_embedding`, `decay`, `alibi_slopes`, `shifted_heads` and `dtype`."""

    scheme: Scheme = SCHEMES["rope"]
    decay_type: type[Decay] = FixedDecay
    slopes: Float[Array, " H"] | tuple[float, ...] | None = None
    multiply: Products = Products(jnp.dtype("float32"))
    shifted: int = 0

    def setup(self) -> None:
        self.decay = self.decay_type(scheme=self.scheme, slopes=self.slopes, neurons=self.neurons, width=self.width)

    def initial_state(self) -> Float[Array, "H K d"] | shift.Shifted:
        size = self.neurons * self.scheme.keys_a_neuron
        key = jnp.zeros((self.shifted, size), jnp.float32) if self.shifted else None
        return shift.join(jnp.zeros((self.heads, size, self.width), jnp.float32), key)

    def queries(self, x: Float[Array, "H *T N"], positions: Int[Array, " *T"]) -> Float[Array, "H *T K"]:
        """R_t x_t, with the frequencies that the layer stores."""
        frequencies = self.get_variable("constants", "frequencies", default_frequencies(self.scheme, self.neurons))
        return self.scheme.keys(x, self.scheme.rotation(positions, frequencies))

    def step_key(self, state: PyTree, query: Float[Array, "H K"]) -> tuple[Array, Float[Array, "H K"], Array | None]:
        """ρ, the token's key, and the shifted heads' next one."""
        rho, held = shift.split(state)
        return (rho, query, None) if held is None else (rho, shift.in_last_heads(query, held), query[-self.shifted :])

    def chunk_keys(
        self, state: PyTree, queries: Float[Array, "H T K"], mask: Bool[Array, " T"] | None, reset: Array | None
    ) -> tuple[Array, Float[Array, "H T K"], Array | None]:
        """`step_key` for T tokens. Without shifted heads the keys are `queries` itself, which halves some products."""
        rho, held = shift.split(state)
        if held is None:
            return rho, queries, None
        keys, following = shift.delayed(queries[-self.shifted :], held, mask, reset)
        return rho, shift.in_last_heads(queries, keys), following
