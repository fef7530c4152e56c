"""A trained reasoning model, as `bdh.load` gives it."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from bdh.errors import Error
from bdh.reasoning import drawing, files
from bdh.reasoning.config import MOST_ROUNDS, ReasoningConfig
from bdh.reasoning.model import Puzzles, Reasoner, Thought, think
from bdh.reasoning.rules import Board
from bdh.training.task import Variables, describe

_CPU_CELLS, _ACCELERATOR_CELLS = 4 * 81, 512 * 81  # that are solved at once


class ReasoningModel:
    """A solver of one kind of puzzle.

    Attributes:
        model: the Flax module.
        variables: its weights, which you may replace.
        step: of their checkpoint.
    """

    def __init__(self, config: ReasoningConfig, variables: Variables, step: int) -> None:
        self._config, self._rules = config, config.dataset.rules
        self.model, self.variables, self.step = Reasoner(config.model, self._rules), variables, step

    def __repr__(self) -> str:
        return describe(self._rules.name, self.variables, self.step)

    def solve(self, puzzles: Iterable[str], rounds: int | None = None) -> list[str]:
        """The network's answers, right or wrong. Nothing searches, checks or repairs them.

        Args:
            puzzles: for Sudoku, 81 digits each, with . or 0 for a blank. For a maze, a square of #, spaces, S and G.
            rounds: how long it thinks; the last of `training.eval_rounds` by default.

        Returns:
            For each puzzle, 81 digits; or the maze with an o on each cell of the way.
        """
        if isinstance(puzzles, str):
            raise Error("solve takes a list of puzzles; for one, write solve([puzzle])[0]")
        lines = [self._typed(text, f"puzzle {number}") for number, text in enumerate(puzzles, 1)]
        answers = self._answers([line.puzzle for line in lines], rounds)
        return [self._rules.spell(line.text, answer) for line, answer in zip(lines, answers, strict=True)]

    def inspect(self, puzzle: str, rounds: int | None = None) -> dict[str, np.ndarray]:
        """What happens in each round.

        Args:
            puzzle: as for `solve`.
            rounds: likewise.

        Returns:
            `beliefs` (rounds, cells, choices), and the neurons `x` and `y` (rounds, tokens, n). Sudoku's token
            9·cell + k is the digit k + 1 there. A maze's choices are off and on the way, and its tokens are the
            cells with a ring of walls around them.
        """
        puzzles = self._typed(puzzle, "the puzzle").puzzle[None]
        return jax.device_get(self._watched(self.variables, puzzles, self._rounds(rounds), True))

    def _animation(self, puzzle: Board, rounds: int | None) -> Float[np.ndarray, "frames H W 3"]:
        beliefs = self._watched(self.variables, puzzle[None], self._rounds(rounds), False)["beliefs"]
        return drawing.animation(self._rules, puzzle, np.asarray(beliefs))

    def _typed(self, text: str, place: str) -> files.Line:
        if not isinstance(text, str):
            raise Error(f"{place} must be a string, not a {type(text).__name__}")
        return files.typed(text, self._rules, place)

    def _rounds(self, rounds: int | None) -> int:
        if rounds is not None and not (isinstance(rounds, int | np.integer) and 0 < rounds <= MOST_ROUNDS):
            raise Error(f"rounds must be a whole number from 1 to {MOST_ROUNDS:,}, not {rounds!r}")
        return int(rounds or self._config.training.eval_rounds[-1])

    def _answers(self, puzzles: Sequence[Board], rounds: int | None) -> list[Board]:
        """In batches of one size, each on a core of its own."""
        count, on_cpu, batches = self._rounds(rounds), jax.default_backend() == "cpu", []
        by_size = sorted(range(len(puzzles)), key=lambda index: len(puzzles[index]))
        for cells, alike in itertools.groupby(by_size, lambda index: len(puzzles[index])):
            indices, rows = list(alike), max(1, (_CPU_CELLS if on_cpu else _ACCELERATOR_CELLS) // cells)
            batches += [np.resize(indices[first : first + rows], rows) for first in range(0, len(indices), rows)]

        def answered(batch: np.ndarray) -> list[tuple[int, Board]]:
            answers = self._solver(self.variables, np.stack([puzzles[index] for index in batch]), count)
            return list(zip(batch.tolist(), np.asarray(answers), strict=True))

        with ThreadPoolExecutor(os.cpu_count() if on_cpu else 1) as pool:
            found = dict(itertools.chain(*map(answered, batches[:1]), *pool.map(answered, batches[1:])))
        return [found[index] for index in range(len(puzzles))]

    @functools.cached_property
    def _solver(self) -> Callable[[Variables, np.ndarray, int], Array]:
        def solve(variables: Variables, puzzles: Puzzles, rounds: Array) -> Array:
            _, logits = think(self.model, variables, puzzles, self.model.start(puzzles), rounds)
            return self._rules.answers(puzzles, logits)

        return jax.jit(solve)

    @functools.cached_property
    def _watched(self) -> Callable[[Variables, np.ndarray, int, bool], dict[str, Float[Array, "rounds ..."]]]:
        def watch(variables: Variables, puzzles: Puzzles, rounds: int, neurons: bool) -> dict[str, Array]:
            inputs = self.model.apply(variables, puzzles, method="embedded")

            def one_round(thought: Thought, _: None) -> tuple[Thought, PyTree]:
                (thought, logits), sown = self.model.apply(
                    variables, puzzles, inputs, thought, mutable=["activity"] * neurons
                )
                activity = {name: own[0][0, 0] for name, own in sown.get("activity", {}).get("layer", {}).items()}
                return thought, {"beliefs": jax.nn.softmax(logits[0]), **activity}

            return jax.lax.scan(one_round, self.model.start(puzzles), length=rounds)[1]

        return jax.jit(watch, static_argnums=(2, 3))
