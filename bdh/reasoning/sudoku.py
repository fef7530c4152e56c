"""Sudoku. A token is one digit in one cell, so that no weight knows a digit, a row or a column by its number."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from bdh.reasoning import exact_cover
from bdh.reasoning.exact_cover import GROUPS
from bdh.reasoning.rules import Board, Malformed, Rules

_DIGITS = bytes.maketrans(b".0123456789", bytes([0, *range(10)]))
_GROUP_NAMES = ("cell", "row", "column", "box")


def _candidates(puzzle: Board) -> Int[np.ndarray, " clues"]:
    cells = puzzle.nonzero()[0]
    return 9 * cells + puzzle[cells] - 1


def _board(candidates: Sequence[int]) -> Board:
    board, (cells, digits) = np.zeros(81, np.uint8), np.divmod(np.array(candidates, int), 9)
    board[cells] = digits + 1
    return board


def _read(text: str) -> Board:
    if strangers := text.strip(".0123456789"):
        raise Malformed(f"has {strangers[0]!r}, where a cell is a digit, or . or 0 for a blank")
    if len(text) != 81:
        raise Malformed(f"has {len(text)} cells, not 81")
    board = np.frombuffer(text.encode().translate(_DIGITS), np.uint8)
    if (counts := np.bincount(GROUPS[:, _candidates(board)].ravel(), minlength=1)).max() > 1:
        kind, number, digit = np.unravel_index(counts.argmax(), (4, 9, 9))
        raise Malformed(f"has the digit {digit + 1} twice in {_GROUP_NAMES[kind]} {number + 1}")
    return board


class Sudoku(Rules):
    name, alphabet, separators = "Sudoku", ".0123456789", r"[\s,;:|\"']+"
    signs = ".123456789"
    symbols = 3  # its cell is blank, has another digit, or has this one

    def parse(self, fields: Sequence[str]) -> tuple[Board, Board | None]:
        puzzle, *others = sorted(map(_read, fields), key=np.count_nonzero)
        if len(others) > 1 or (others and not others[0].all()):
            raise Malformed("has a second board beside it that is not its whole solution")
        if others and ((puzzle != others[0]) & (puzzle > 0)).any():
            raise Malformed("has a clue that its solution lacks")
        return puzzle, others[0] - 1 if others else None

    def spell(self, text: str, answer: Board) -> str:
        return (answer + ord("1")).tobytes().decode()

    def solution(self, puzzle: Board) -> Board:
        if (others := exact_cover.complete(_candidates(puzzle).tolist())) is None:
            raise Malformed("contradicts itself: it has no solution")
        return puzzle + _board(others) - 1

    def generate(self, random: np.random.Generator) -> tuple[Board, Board]:
        clues, solution = exact_cover.minimal_puzzle(random)
        return _board(clues), _board(solution) - 1

    def tokens(self, puzzles: Int[Array, "B 81"]) -> Int[Array, "B 729"]:
        clues = puzzles[..., None]
        return ((clues > 0).astype(int) + (clues == jnp.arange(1, 10))).reshape(-1, 729)

    def logits(self, scores: Float[Array, "B 729"]) -> Float[Array, "B 81 9"]:
        return scores.reshape(-1, 81, 9)

    def beliefs(self, scores: Float[Array, "B 729"]) -> Float[Array, "B 729"]:
        return jax.nn.softmax(self.logits(scores)).reshape(scores.shape)

    def undecided(self, puzzles: Int[Array, "B 81"]) -> Bool[Array, "B 81"]:
        return puzzles == 0

    def given(self, puzzles: Int[Array, "B 81"]) -> Int[Array, "B 81"]:
        return jnp.maximum(puzzles, 1) - 1

    def obeyed(self, puzzles: Array, answers: Int[Array, "B 81"], solutions: Array) -> Bool[Array, " B"]:
        chosen = jax.nn.one_hot(answers, 9, dtype=int).reshape(-1, 3, 3, 3, 3, 9)
        return jnp.stack([chosen.sum(axes) == 1 for axes in ((3, 4), (1, 2), (2, 4))], 1).all((1, 2, 3, 4))
