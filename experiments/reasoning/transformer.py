"""A looped transformer's round, as a baseline: softmax attention to the same peers, and then an MLP.

bdh train -c sudoku --config.model.block=experiments/reasoning/transformer.py:Looped --config.model.scores=softmax

It has as many weights as BDH's round, and so as many FLOPs in its products with them.
"""

import flax.linen as nn
import jax.numpy as jnp

import bdh
from bdh.layer.parts import make_memory


class Looped(bdh.Block):
    head_width: int = 8

    def setup(self):
        self.memory = make_memory(self.config, self.heads, self.head_width)

    @nn.compact
    def __call__(self, v, state, context):
        def dense(name, inputs, size):
            return inputs @ bdh.param(
                self, name, nn.initializers.lecun_normal(), (inputs.shape[-1], size), role="matrix"
            )

        inner = self.heads * self.head_width
        hidden = (3 * self.heads * self.neurons - 4 * inner) // 2
        query, key, value = (jnp.split(dense(name, v, inner), self.heads, -1) for name in ("query", "key", "value"))
        read = [self.memory.read(head, query[head], key[head], value[head]) for head in range(self.heads)]
        v = v + dense("out", jnp.concatenate(read, -1), self.width)
        return self.norm(v + dense("down", nn.relu(dense("up", self.norm(v), hidden)), self.width)), state
