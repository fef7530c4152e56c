"""Learning to solve puzzles, as a task on the loop.

A row keeps its puzzle and its v from step to step, without gradient. So a step of a few rounds meets states of every
age, and most steps go to the puzzles that are still unsolved.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import grain
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Int, PyTree

from bdh.layer.chips import chip_of
from bdh.reasoning.config import ReasoningConfig
from bdh.reasoning.data import PuzzleData
from bdh.reasoning.model import Puzzles, Reasoner, Thought, think
from bdh.reasoning.trained import ReasoningModel
from bdh.training.lineage import Extent
from bdh.training.task import Artifact, Context, Outputs, Task, Variables, with_added_losses

_CPU_TOKENS = 2048  # a core's share at once, which stays near its cache
_LEAVE = 0.03  # the chance at each step that a row drops its puzzle, so that the rows do not keep time


class Desk(NamedTuple):
    """What each row is working on."""

    puzzle: Puzzles
    solution: Int[Array, "B cells"]
    thought: Thought
    solved: Bool[Array, " B"]


class ReasoningTask(Task):
    unit = "puzzles"
    _fits_itself_to_memory = True
    _size_options = ("training.rounds", "model.mlp_internal_dim_multiplier")

    def __init__(self, config: ReasoningConfig) -> None:
        self.config, self.rules, self.data = config, config.dataset.rules, PuzzleData(config.dataset)
        self.model, self.width = Reasoner(config.model, self.rules), config.model.n_embd
        self._cells = len(self.data.epoch()[0]["puzzle"])

    def init(self, key: Array) -> Variables:
        return self.model.init(key, jnp.zeros((1, self._cells), jnp.uint8), method="initialized")

    def initial_carry(self, rows: int) -> Desk:
        empty = jnp.zeros((rows, self._cells), jnp.uint8)
        return Desk(empty, empty, self.model.start(empty), jnp.zeros(rows, bool))

    def loss(self, variables: Variables, batch: Mapping[str, Array], context: Context) -> Outputs:
        if not context.train:
            return self._measured(variables, batch["puzzle"], batch["solution"])
        puzzle, solution, thought, _ = self._refreshed(context.carry, batch, context)
        inputs = self.model.apply(variables, puzzle, method="embedded")

        def one_round(thought: Thought, key: Array) -> tuple[Thought, PyTree]:
            (thought, logits), sown = self.model.apply(
                variables, puzzle, inputs, thought, True, context.rows, rngs={"dropout": key}, mutable="losses"
            )
            return thought, (self.rules.loss(logits, solution), logits, sown)

        keys = jax.random.split(context.key, self.config.training.rounds)
        thought, (losses, logits, sown) = jax.lax.scan(one_round, thought, keys, unroll=True)
        solved = self.rules.obeyed(puzzle, self.rules.answers(puzzle, logits[-1]), solution)
        metrics = {"age": thought.age.mean(dtype=float), "finished": solved.mean(dtype=float)}
        return with_added_losses(Outputs(losses.mean(), metrics, carry=Desk(puzzle, solution, thought, solved)), sown)

    def _refreshed(self, desk: Desk, batch: Mapping[str, Array], context: Context) -> Desk:
        """Rows that are done take the batch's puzzles."""
        options, age = self.config.training, desk.thought.age
        stay, leave = jax.vmap(lambda key: jax.random.uniform(key, (2,)))(context.row_keys()).T
        done = (age == 0) | (age >= options.most_rounds) | (desk.solved & (stay >= options.stay)) | (leave < _LEAVE)
        fresh = Desk(batch["puzzle"], batch["solution"], self.model.start(desk.puzzle), desk.solved)
        return jax.vmap(optax.tree.where)(done, fresh, desk)

    def _measured(self, variables: Variables, puzzles: Puzzles, solutions: Array) -> Outputs:
        marks = self.config.training.eval_rounds

        def stretch(thought: Thought, rounds: Array) -> tuple[Thought, Array]:
            return think(self.model, variables, puzzles, thought, rounds)

        _, by_mark = jax.lax.scan(stretch, self.model.start(puzzles), jnp.diff(jnp.array([0, *marks])))
        metrics = {}
        for rounds, logits in zip(marks, by_mark, strict=True):
            answers = self.rules.answers(puzzles, logits)
            metrics[f"solved_after_{rounds}"] = self.rules.obeyed(puzzles, answers, solutions).mean(dtype=float)
            wrong = (answers != solutions).sum(1) / jnp.maximum(self.rules.undecided(puzzles).sum(1), 1)
            metrics[f"cells_after_{rounds}"] = 1 - wrong.mean()
        metrics |= {name: metrics[f"{name}_after_{marks[-1]}"] for name in ("solved", "cells")}
        return Outputs(self.rules.loss(by_mark[-1], solutions), metrics)

    def summarize(self, means: Mapping[str, float]) -> Mapping[str, float]:
        def order(name: str) -> tuple[bool, str, int]:
            stem, _, rounds = name.partition("_after_")
            return bool(rounds), stem, int(rounds or 0)

        return {name: means[name] for name in sorted(means, key=order)}

    def train_data(self) -> grain.MapDataset:
        return self.data.epoch()

    def train_stream(self, seed: int, batch_size: int) -> grain.MapDataset:
        return self.data.stream(seed, batch_size)

    def valid_data(self) -> grain.MapDataset:
        return self.data.validation()

    def micro_batch_rows(self, device: jax.Device) -> int | None:
        on_cpu = (self.config.chip or chip_of(device)).platform == "cpu"
        tokens = jax.eval_shape(lambda: self.initial_carry(1)).thought.v.shape[1]
        return max(1, _CPU_TOKENS // tokens) if on_cpu else None

    def _has_artifacts(self, final: bool) -> bool:
        return final

    def artifacts(self, variables: Variables, final: bool) -> Mapping[str, Artifact]:
        model = ReasoningModel(self.config, variables, 0)
        return {"beliefs": model._animation(self.valid_data()[0]["puzzle"], None)} if final else {}

    def _extents(self) -> Sequence[Extent]:
        return self.data.extents

    def _held_out(self) -> tuple[str, int, str]:
        return self.data.held_out

    def fingerprint(self) -> str:
        return self.data.fingerprint
