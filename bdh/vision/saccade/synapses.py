"""The `synapses` memory: glimpses are the tokens of a causal BDH, and ρ is all that it keeps of them."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bdh.layer import kernels
from bdh.layer.context import State as LayerState
from bdh.layer.kernels import layer_norm
from bdh.layer.memory.base import Memory
from bdh.layer.stack import BDHLayer
from bdh.vision.saccade.embedding import CellDecoder, GazeEmbedding, PatchEmbedding, soft_norm
from bdh.vision.saccade.types import Decoder, GlimpseMemory, Glimpses, State, Update
from bdh.vision.stem import Dense


class Factors(NamedTuple):
    """ρ = Σ_t keys_tᵀ values_t."""

    keys: Float[Array, "*rows tokens H N"]
    values: Float[Array, "*rows tokens d"]


class FactoredHebbian(Memory):
    """The paper's rule without positions or decay, for at most `length` tokens.

    A rollout has far fewer tokens than ρ has columns, so ρ's factors are much less to read and write than ρ is.
    """

    length: int = 1

    def initial_state(self) -> Factors:
        return Factors(jnp.zeros((self.length, self.heads, self.neurons)), jnp.zeros((self.length, self.width)))

    def step(self, state: Factors, x: Array, v: Array, position: Array) -> tuple[Array, Factors]:
        a = jnp.sum(jnp.sum(state.keys * x, -1)[..., None] * state.values[:, None], 0)
        slot = (jnp.arange(self.length) == position)[:, None]
        return a, Factors(jnp.where(slot[..., None], x, state.keys), jnp.where(slot, v, state.values))

    def chunk(self, state: Factors, x: Array, v: Array, positions: Array) -> tuple[Array, Factors]:
        after = Factors(state.keys.at[positions].set(x), state.values.at[positions].set(v))
        earlier = jnp.arange(self.length) < positions[:, None, None]
        return (earlier * jnp.einsum("thn,shn->ths", x, after.keys)) @ after.values, after


class GlimpseSynapses(GlimpseMemory):
    @nn.nowrap
    def _layer(self, tokens: int) -> BDHLayer:
        options = {**self.config.vision.layer_arguments(), "n_layer": self.config.mode.inner_steps}
        return BDHLayer(**options, memory=FactoredHebbian, memory_options={"length": tokens}, parent=None)

    @nn.nowrap
    def empty(self, rollouts: int, glimpses: int) -> LayerState:
        return self._layer(glimpses * self.config.mode.num_eyes).initial_state(rollouts)

    @nn.compact
    def __call__(self, state: State, seen: Glimpses, *, rows: Int[Array, " R"], train: bool) -> Update:
        width, dtype, eyes = self.config.vision.embed_dim, self.config.vision.dtype, seen.pixels.shape[1]
        patches = PatchEmbedding(self.config, max(width // 2, 4), name="patches")(seen.pixels)
        hidden = kernels.relu(Dense(2 * width, dtype)(kernels.relu(patches).reshape(len(patches), eyes, -1)))
        v = layer_norm(Dense(width, dtype)(hidden) + GazeEmbedding(self.config, name="gaze")(seen.actions))

        before = state.memory
        layer = dataclasses.replace(self._layer(before.rho.values.shape[2]), parent=self, name="layer")
        v, after = layer(v, before, train=train, rows=rows)
        assert after is not None
        slots = before.position[0] + jnp.arange(eyes)
        written = jax.tree.map(lambda factor: factor[:, -1, slots], after.rho)  # of the last layer
        return Update(v, after, v[:, :, None], written)


class SynapticDecoder(Decoder):
    """Each cell of the image reads the last layer's ρ with a learned query."""

    @nn.compact
    def __call__(self, written: Factors, summary: Float[Array, "R d"]) -> Float[Array, "R C S S"]:
        grid, (heads, neurons) = self.config.cell_grid, written.keys.shape[-2:]
        queries = self.param("queries", nn.initializers.normal(1.0), (grid**2, heads * neurons))
        keys = soft_norm(written.keys.reshape(*written.keys.shape[:3], -1))
        scores = jnp.einsum("kren,qn->kreq", keys, kernels.relu(queries)) / (heads * neurons)
        read = soft_norm(jnp.einsum("kreq,kred->rqd", scores, written.values))
        cells = Dense(read.shape[-1], self.config.vision.dtype)(read).reshape(len(read), grid, grid, -1)
        return CellDecoder(self.config, name="cells")(cells, summary)
