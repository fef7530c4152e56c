"""The block of the translation ablations in docs/results.md: `--config.model.block=experiments/sharp.py:Sharp`."""

from bdh.layer import parts
from bdh.layer.block import Block, Vectors
from bdh.layer.context import Context, State


class Sharp(Block):
    """Squared keys, and a transformer's residual connection.

        a = memory(x², LN(v))
        v ← v + update(LN(v))          and LN after the last round

    Nearly half of x is non-zero, so any two tokens' keys overlap. Squaring leaves the recall to the strongest neurons.

    Attributes:
        power: of x in the keys and queries. The paper's is 1.
        pre_norm: false gives the paper's v ← LN(v + LN(update)).
    """

    power: int = 2
    pre_norm: bool = True

    def __call__(self, v: Vectors, state: State, context: Context) -> tuple[Vectors, State]:
        if not self.pre_norm:
            return super().__call__(v, state, context)
        update, state = self.update(self.norm(v), state, context)
        return self.norm(v + update) if len(context.earlier) == self.config.n_layer - 1 else v + update, state

    def update(self, v: Vectors, state: State, context: Context) -> tuple[Vectors, State]:
        multiply = parts.products(self.config)
        x = self.watch("x", self.activation(multiply.to_neurons(v, self.encoder)), context)
        a, state = self.memory(x**self.power, v, state, context)
        y = self.watch("y", self.activation(multiply.to_neurons(self.norm(a), self.encoder_v)) * x, context)
        return context.sum_over_shards(multiply.from_neurons(self.dropout(y, context), self.decoder)), state
