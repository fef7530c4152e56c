"""BDH-GPU′, the paper's stronger model (appendix B.2). The paper gives no equations, so this is our reading of it."""

import flax.linen as nn
import jax.numpy as jnp

from bdh.layer.block import Block, Vectors
from bdh.layer.context import Context, State
from bdh.layer.roles import param


class Primed(Block):
    """A gate on the update, and a prediction from all rounds. Name it as `model.block=bdh:Primed`.

        v ← LN(v + 2 · sigmoid(v · gate + gate_bias) ⊙ LN(update))

    The last round gives Σ_r merge_r · v_r. The readout is linear, so that is a weighted sum of every round's logits.
    The gate starts at 1 and all weight on the last round, so an untrained block is the paper's.

    Example:
        >>> import bdh, jax
        >>> variables = bdh.BDHLayer(8, n_layer=3, block=bdh.Primed).init(jax.random.key(0), jnp.ones((1, 5, 8)))
        >>> variables["params"]["merge"].tolist()
        [0.0, 0.0, 1.0]
    """

    @nn.compact
    def __call__(self, v: Vectors, state: State, context: Context) -> tuple[Vectors, State]:
        gate = param(self, "gate", nn.initializers.zeros, (self.width, self.width), role="default")
        bias = param(self, "gate_bias", nn.initializers.zeros, (self.width,), role="no_decay")
        update, state = self.update(v, state, context)
        rounds = [*context.earlier, self.norm(v + 2 * nn.sigmoid(v @ gate + bias) * self.norm(update))]
        if len(rounds) < self.config.n_layer:
            return rounds[-1], state
        merge = param(self, "merge", lambda _, shape: jnp.eye(shape[0])[-1], (len(rounds),), role="no_decay")
        return (merge * jnp.stack(rounds, -1)).sum(-1), state
