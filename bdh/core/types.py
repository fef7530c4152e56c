"""The values that pass between the layer and its two paths."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

DATA_AXIS = "data"
NEURON_AXIS = "neuron"

Scheme = Literal["rope", "alibi", "rope_alibi", "pope"]
Attention = Literal["causal", "row_l1", "softmax"]
DType = Literal["auto", "float32", "bfloat16"]


class Weights(NamedTuple):
    """The three matrices that all layers share."""

    encoder: Array  # (H, d, N)
    encoder_v: Array  # (H, d, N)
    decoder: Array  # (H, N, d)


class State(NamedTuple):
    """All that a causal model remembers of the tokens so far. Its size is fixed."""

    rho: Array  # (B, L, H, K, d) the synapses, in the official neuron order
    position: Array  # (B,) tokens since the start of the row's document


class Round(NamedTuple):
    """What one layer gives."""

    v: Array  # (B, T, d)
    rho: Array | None  # (B, H, K, d)
    firing: Array  # (B, samples, 2) how many of this device's x and y are non-zero at `density_samples`


def density_samples(by_token: Array, axis: int) -> Array:
    """Every 16th token, counting back from the last. Counting neurons at all of them would slow the step."""
    return jax.lax.slice_in_dim(by_token, (by_token.shape[axis] - 1) % 16, None, 16, axis)


class Timeline(NamedTuple):
    """Each token's place within one call. All fields are (..., T)."""

    real: Array  # false on padding
    reset: Array  # true where a document starts
    clock: Array  # real tokens before this one
    document: Array  # documents started so far, this token included


class Rotation(NamedTuple):
    """Cosine and sine of every token's angle at every neuron, (..., T, N)."""

    cos: Array
    sin: Array


class Noise(NamedTuple):
    """Dropout: one seed a token and one a neuron; a bit is a hash of the two."""

    tokens: Array  # (B, T)
    neurons: Array  # (H, N)


class Surroundings(NamedTuple):
    """What a layer needs besides weights and state. A field is None where it plays no part."""

    timeline: Timeline | None
    rotation: Rotation | None
    slopes: Array | None  # (H,)
    noise: Noise | None


@dataclasses.dataclass(frozen=True)
class Settings:
    """What both paths must know at trace time."""

    attention: Attention
    scheme: Scheme
    threshold: float
    dropout: float
    dtype: jnp.dtype  # of the operands of products
    detach: bool  # whether attention's keys and values pass no gradient
    neurons: int  # N, over all shards
    sharded: bool  # whether this device holds only some of each head's neurons

    def sum_over_shards(self, partial: Array) -> Array:
        """Completes a sum over neurons. This is the layer's only communication."""
        return jax.lax.psum(partial, NEURON_AXIS) if self.sharded else partial
