"""One shared round over a board's tokens, and the loop that repeats it.

u = LN(v + embed(puzzle) + belief(v) · feedback)
v ← Block(u), whose memory reads each token's peers
score = v · readout
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.layer.block import Block, Vectors
from bdh.layer.context import Context, State
from bdh.layer.kernels import layer_norm
from bdh.layer.parts import make_memory
from bdh.layer.roles import matrix, param
from bdh.layer.stack import BDHLayer
from bdh.reasoning import peers
from bdh.reasoning.config import ReasonerConfig
from bdh.reasoning.rules import Rules
from bdh.reasoning.sudoku import Sudoku

Puzzles = Int[Array, "B cells"]

_SURE = 0.55  # a cell with no choice as likely as this is in doubt


class Thought(NamedTuple):
    """All that passes from round to round."""

    v: Vectors
    age: Int[Array, " B"]  # rounds so far


class Round(Block):
    """The paper's round without the norm on the update, so that a token that has learned nothing new stays as it is."""

    def setup(self) -> None:
        """Without that norm the weights' size matters, so they start at one that keeps the variance."""
        heads, width, neurons, normal = self.heads, self.width, self.neurons, nn.initializers.normal
        self.encoder = matrix(self, "encoder", normal(width**-0.5), (heads, width, neurons))
        self.encoder_v = matrix(self, "encoder_v", normal(width**-0.5), (heads, width, neurons))
        self.decoder = matrix(self, "decoder", normal((heads * neurons) ** -0.5), (heads, neurons, width))
        self.memory = make_memory(self.config, heads, neurons)

    def __call__(self, v: Vectors, state: State, context: Context) -> tuple[Vectors, State]:
        update, state = self.update(v, state, context)
        return self.norm(v + update), state


class Reasoner(nn.Module):
    config: ReasonerConfig
    rules: Rules

    def setup(self) -> None:
        config, width, normal = self.config, self.config.n_embd, nn.initializers.normal
        memory = (
            peers.Everyone if not config.masks else peers.Groups if isinstance(self.rules, Sudoku) else peers.Neighbours
        )
        self.embed = param(self, "embed", normal(1.0), (self.rules.symbols, width), role="no_decay")
        options: dict[str, Any] = config.layer_options() | {"block": config.block or Round, "memory": memory}
        self.layer = BDHLayer(**options, memory_options={"scores": config.scores}, loss_scaled=True)
        self.readout = param(self, "readout", normal(0.1), (width,), role="no_decay")
        if config.feedback:
            self.feedback = param(self, "feedback", normal(2.0), (width,), role="no_decay")
        if not config.masks:  # of a row, a column, a box and a digit
            self.positions = param(self, "positions", normal(0.5), (4, 9, width), role="no_decay")

    @nn.nowrap
    def start(self, puzzles: Puzzles) -> Thought:
        tokens = jax.eval_shape(self.rules.tokens, puzzles).shape
        return Thought(jnp.zeros((*tokens, self.config.n_embd)), jnp.zeros(len(puzzles), jnp.int32))

    def embedded(self, puzzles: Puzzles) -> Vectors:
        inputs = jax.nn.one_hot(self.rules.tokens(puzzles), self.rules.symbols) @ self.embed
        if self.config.masks:
            return inputs
        row, column, digit = np.indices((9, 9, 9)).reshape(3, -1)
        return inputs + self.positions[np.arange(4)[:, None], [row, column, row // 3 * 3 + column // 3, digit]].sum(0)

    def __call__(
        self, puzzles: Puzzles, inputs: Vectors, thought: Thought, train: bool = False, rows: Array | None = None
    ) -> tuple[Thought, Float[Array, "B cells choices"]]:
        """One round, and the logits after it."""
        v, age = thought
        scores, active = v @ self.readout, self.rules.active(puzzles)
        if self.config.feedback:
            v = v + self.rules.beliefs(scores)[..., None] * self.feedback
        if self.config.shake_every:
            v = v + self._shake(scores, age, self.config.shake_every)
        v = v if active is None else v * active[..., None]
        v, _ = self.layer(layer_norm(v + inputs), train=train, rows=rows, inputs=inputs)
        return Thought(v, age + 1), self.rules.logits(v @ self.readout)

    def _shake(self, scores: Float[Array, "B T"], age: Int[Array, " B"], every: int) -> Vectors:
        """Noise for a board that is due and in doubt. It depends on the round alone, so a puzzle has one answer."""
        unsure = (jax.nn.softmax(self.rules.logits(scores)).max(-1) < _SURE).any(-1)
        size = self.config.shake * (unsure & (age > 0) & (age % every == 0))
        table = np.random.RandomState(0).normal(size=(scores.shape[1], self.config.n_embd)).astype(np.float32)
        return size[:, None, None] * jax.vmap(lambda turn: jnp.roll(table, 10 * turn, 0))(age // every)

    def initialized(self, puzzles: Puzzles) -> None:
        self(puzzles, self.embedded(puzzles), self.start(puzzles))


def think(
    model: Reasoner,
    variables: Mapping[str, PyTree],
    puzzles: Puzzles,
    thought: Thought,
    rounds: int | Int[Array, ""],
) -> tuple[Thought, Float[Array, "B cells choices"]]:
    """Runs one or more rounds, without gradients."""
    inputs = model.apply(variables, puzzles, method="embedded")

    def one_round(_: Array, last: PyTree) -> PyTree:
        return model.apply(variables, puzzles, inputs, last[0])

    logits = model.rules.logits(jnp.zeros(thought.v.shape[:2]))
    return jax.lax.fori_loop(0, rounds, one_round, (thought, logits))
