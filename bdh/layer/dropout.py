"""Dropout bits from a hash of (key, layer, row, position, neuron).

They cost a fraction of `jax.random.bernoulli`, and do not depend on how the work is cut into
chunks, micro-batches or shards.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt32


class DropoutSeeds(NamedTuple):
    """One seed a token and one a neuron; a bit is a hash of the two."""

    tokens: UInt32[Array, "B T"]
    neurons: UInt32[Array, "H N"]


def _scramble(x: Array) -> Array:
    """A bijection of uint32 with good avalanche in its high bits (constants: Wellons's lowbias32)."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * np.uint32(0x846CA68B)


def _absorb(seed: Array, value: Array | int) -> Array:
    mixed = _scramble(seed ^ _scramble(jnp.asarray(value).astype(jnp.uint32) + np.uint32(0x9E3779B9)))
    return mixed ^ (mixed >> 16)


def make_seeds(
    key: Array, rows: Int[Array, " B"], positions: Int[Array, "B T"], heads: int, neurons: int
) -> DropoutSeeds:
    """`rows` are numbers in the global batch."""
    token_seed, neuron_seed = jax.random.bits(key, (2,), jnp.uint32)
    index = jnp.arange(heads * neurons).reshape(heads, neurons)
    return DropoutSeeds(_absorb(_absorb(token_seed, rows[:, None]), positions), _absorb(neuron_seed, index))


def for_layer(seeds: DropoutSeeds, layer: Array | int) -> DropoutSeeds:
    return seeds._replace(tokens=_absorb(seeds.tokens, layer))


def keep_factor(
    token_seeds: UInt32[Array, "..."], neuron_seeds: UInt32[Array, "..."], rate: float
) -> Float[Array, "..."]:
    """0 with probability `rate`, else 1/(1 − rate). The seeds broadcast against each other."""
    keep = _scramble(token_seeds + neuron_seeds) >= np.uint32(rate * 2**32)
    return jnp.where(keep, np.float32(1 / (1 - rate)), np.float32(0))
