"""What a round is given beside v: its state, and the circumstances of the call."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.layer.dropout import DropoutSeeds
from bdh.layer.positions import Rotation, Tokens

DATA_AXIS, NEURON_AXIS = "data", "neuron"  # of the mesh


class State(NamedTuple):
    """All that a causal model remembers of the tokens so far. Its size is fixed.

    In a model's state each array begins with (B, L). A block gets its own round's, which begin with B and have no
    `position`. In a call that starts afresh, its `rho` and `key` are None, so that nothing reads an empty memory.

    Attributes:
        rho: the synapses (…, H, K, d), in the official neuron order; or the state of another memory rule.
        position: (B,) tokens since the start of the row's document.
        key: (…, S, K) under which the last S heads, if they are shifted, will store the next token.
        own: what a block of your own keeps.
    """

    rho: PyTree = None
    position: PyTree = None
    key: PyTree = None
    own: PyTree = None


class Plan(NamedTuple):
    """How the work is cut. No field changes the result."""

    chunk: int  # tokens that read each other through their scores, and not through ρ
    for_cpu: bool = False  # whether loops are unrolled and products small, with hand-written gradients
    recompute: bool = False  # whether the backward pass makes the N-wide arrays anew


@struct.dataclass
class Context:
    """The circumstances of one round.

    Attributes:
        inputs: (B, T, d) v before the first round.
        round: its number, from 0. It is an array only where each batch draws how many rounds it gets.
        earlier: the v that each earlier round of this call gave. Vision and reasoning take one round a call.
        positions: (B, T) each token's number within its document.
        mask: (B, T) false on padding.
        reset: (B, T) true where a document starts.
        train: whether this is training.
        rows: (B,) each row's number in the global batch.
        bias: (H, T, T) of bidirectional attention, or None.
    """

    inputs: Float[Array, "B T d"]
    rows: Int[Array, " B"]
    tokens: Tokens
    seeds: DropoutSeeds | None
    bias: Float[Array, "H T T"] | None
    rotation: Rotation | None  # (B, T, N), or (1, T, N) for rows that stand alike
    train: bool = struct.field(pytree_node=False)
    plan: Plan = struct.field(pytree_node=False)
    stock: bool = struct.field(pytree_node=False, default=False)  # whether x is as the package's own block makes it
    sharded: bool = struct.field(pytree_node=False, default=False)  # whether other devices hold some of the neurons
    round: int | Int[Array, ""] = struct.field(pytree_node=False, default=0)
    earlier: tuple[Float[Array, "B T d"], ...] = ()
    edit: Callable[[str, Array], Array] | None = struct.field(pytree_node=False, default=None)

    @property
    def positions(self) -> Int[Array, "B T"]:
        return self.tokens.positions

    @property
    def mask(self) -> Bool[Array, "B T"]:
        return jnp.ones(self.positions.shape, bool) if self.tokens.mask is None else self.tokens.mask

    @property
    def reset(self) -> Bool[Array, "B T"]:
        return jnp.zeros(self.positions.shape, bool) if self.tokens.reset is None else self.tokens.reset

    def sum_over_shards(self, partial: Array) -> Array:
        """Completes a sum over neurons. This is the layer's only communication."""
        return jax.lax.psum(partial.astype(jnp.float32), NEURON_AXIS) if self.sharded else partial


def density_samples(by_token: Array, axis: int) -> Array:
    """Every 16th token, counting back from the last. Counting neurons at all of them would slow the step."""
    return jax.lax.slice_in_dim(by_token, (by_token.shape[axis] - 1) % 16, None, 16, axis)
