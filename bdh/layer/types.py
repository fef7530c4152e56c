"""The values that pass between the layer and its paths."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree, UInt32

if TYPE_CHECKING:
    from bdh.layer.config import LayerOptions
    from bdh.layer.memory.base import Memory

DATA_AXIS = "data"
NEURON_AXIS = "neuron"

Attention = Literal["causal", "row_l1", "softmax"]
DType = Literal["auto", "float32", "bfloat16", "float16"]


class Weights(NamedTuple):
    """One layer's variables."""

    encoder: Float[Array, "H d N"]
    encoder_v: Float[Array, "H d N"]
    decoder: Float[Array, "H N d"]
    memory: Mapping[str, PyTree] | None = None  # the memory rule's own, by Flax collection
    bias: Float[Array, "H T T"] | None = None  # of bidirectional attention; the same for all layers


class State(NamedTuple):
    """All that a causal model remembers of the tokens so far. Its size is fixed.

    Attributes:
        rho: the synapses (B, L, H, K, d), in the official neuron order. With a memory rule of your own, it is
            that rule's state, with (B, L) before each array's shape.
        position: tokens since the start of the row's document.
    """

    rho: PyTree
    position: Int[Array, " B"]


class ShiftedState(NamedTuple):
    """The `State` of a model whose last S heads have shifted keys."""

    rho: Float[Array, "B L H K d"]
    position: Int[Array, " B"]
    key: Float[Array, "B L S K"]  # under which those heads will store the next token


AnyState = State | ShiftedState


class LayerOutput(NamedTuple):
    v: Float[Array, "*tokens d"]
    state: PyTree
    firing: Float[Array, "B samples 2"]  # how many of this device's x and y are non-zero at `density_samples`


def density_samples(by_token: Array, axis: int) -> Array:
    """Every 16th token, counting back from the last. Counting neurons at all of them would slow the step."""
    return jax.lax.slice_in_dim(by_token, (by_token.shape[axis] - 1) % 16, None, 16, axis)


class Tokens(NamedTuple):
    """Where the tokens of a call stand. A flag is None if the caller gave none."""

    positions: Int[Array, "*rows T"]
    mask: Bool[Array, "*rows T"] | None  # false on padding
    reset: Bool[Array, "*rows T"] | None  # true where a document starts


class Noise(NamedTuple):
    """Dropout: one seed a token and one a neuron; a bit is a hash of the two."""

    tokens: UInt32[Array, "B T"]
    neurons: UInt32[Array, "H N"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What every path must know at trace time."""

    options: "LayerOptions"
    attention: Attention
    activation: Callable[[Array], Array] = dataclasses.field(compare=False)  # these two follow from the rest
    memory: "Memory | None" = dataclasses.field(compare=False)  # unbound; None under bidirectional attention
    dtype: jnp.dtype  # of the operands of products
    sharded: bool = False  # whether this device holds only some of each head's neurons

    def sum_over_shards(self, partial: Array) -> Array:
        """Completes a sum over neurons. This is the layer's only communication."""
        return jax.lax.psum(partial, NEURON_AXIS) if self.sharded else partial
