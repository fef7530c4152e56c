"""A block as a user writes one: it feeds the input back in, gates the round, and adds a loss."""

import flax.linen as nn

from bdh.layer.block import Block, Vectors
from bdh.layer.context import Context, State


class Highway(Block):
    scale: float = 1.0

    @nn.compact
    def __call__(self, v: Vectors, state: State, context: Context) -> tuple[Vectors, State]:
        new, state = super().__call__(v + self.scale * context.inputs, state, context)
        gate = nn.sigmoid(nn.Dense(v.shape[-1])(v))
        self.add_loss("open", 1e-3 * gate.mean())
        return gate * new + (1 - gate) * v, state
