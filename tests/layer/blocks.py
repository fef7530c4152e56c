"""Blocks as users write them."""

import flax.linen as nn
import jax.numpy as jnp

import bdh


class Highway(bdh.Block):
    scale: float = 1.0

    @nn.compact
    def __call__(self, v, state, context):
        new, state = super().__call__(v + self.scale * context.inputs, state, context)
        gate = nn.sigmoid(nn.Dense(v.shape[-1])(v))
        self.add_loss("open", 1e-3 * gate.mean())
        return gate * new + (1 - gate) * v, state


class TokenShift(bdh.Block):
    """A state of its own, Flax's dropout, and a round that it compares in Python."""

    def initial_state(self):
        return {"last": jnp.ones(self.width)}

    @nn.compact
    def __call__(self, v, state, context):
        before, own = self.recur(lambda own, v: (own["last"], {"last": v}), state.own, v, context)
        before = nn.Dropout(0.5)(before, deterministic=not context.train)
        v, state = super().__call__(v + before if context.round else v - before, state, context)
        return v, state._replace(own=own)


class Normalized(bdh.Block):
    """Fine in vision. In a causal model its batch statistics see the future, in training alone."""

    @nn.compact
    def __call__(self, v, state, context):
        self.add_loss("round", jnp.float32(context.round))
        return super().__call__(nn.BatchNorm(not context.train, momentum=0.5)(v), state, context)
