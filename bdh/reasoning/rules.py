"""What the model, the data and the task need to know of a kind of puzzle."""

import abc
from collections.abc import Sequence

import jax
import numpy as np
import optax
from jax import Array
from jaxtyping import Bool, Float, Int, UInt8

Board = UInt8[np.ndarray, " cells"]  # a puzzle, or its answer: the number of each cell's right choice


class Malformed(ValueError):
    """Completes "this puzzle …"."""


class Rules(abc.ABC):
    """A board has cells, and each cell has one or more tokens. The model gives every token a score."""

    name: str
    symbols: int  # that a token may be
    signs: str  # that spell a puzzle's cells
    alphabet: str  # all that its files may use
    separators: str  # between the fields of a line, as a regular expression

    @abc.abstractmethod
    def parse(self, fields: Sequence[str]) -> tuple[Board, Board | None]:
        """The puzzle among a line's boards, and its answer if that is there too. Raises `Malformed`."""

    @abc.abstractmethod
    def spell(self, text: str, answer: Board) -> str:
        """The answer to the puzzle `text`, in its notation."""

    @abc.abstractmethod
    def solution(self, puzzle: Board) -> Board:
        """By search, for training targets and for judging. No answer of the model's passes through it."""

    @abc.abstractmethod
    def generate(self, random: np.random.Generator) -> tuple[Board, Board]:
        """A puzzle that has one answer, and that answer."""

    @abc.abstractmethod
    def tokens(self, puzzles: Int[Array, "B cells"]) -> Int[Array, "B T"]: ...

    @abc.abstractmethod
    def logits(self, scores: Float[Array, "B T"]) -> Float[Array, "B cells choices"]: ...

    @abc.abstractmethod
    def beliefs(self, scores: Float[Array, "B T"]) -> Float[Array, "B T"]:
        """Each token's probability."""

    @abc.abstractmethod
    def undecided(self, puzzles: Int[Array, "B cells"]) -> Bool[Array, "B cells"]:
        """The cells that the puzzle leaves to the solver."""

    @abc.abstractmethod
    def obeyed(
        self, puzzles: Int[Array, "B cells"], answers: Int[Array, "B cells"], solutions: Int[Array, "B cells"]
    ) -> Bool[Array, " B"]:
        """Whether each answer is right, though it may be another than the known solution."""

    def answers(self, puzzles: Int[Array, "B cells"], logits: Float[Array, "B cells choices"]) -> Int[Array, "B cells"]:
        """The likeliest choices, and what the puzzle itself gives."""
        return (logits.argmax(-1) * self.undecided(puzzles) + self.given(puzzles)).astype(np.uint8)

    def given(self, puzzles: Int[Array, "B cells"]) -> Int[Array, "B cells"]:
        """The answer at the decided cells, and 0 elsewhere."""
        return 0 * puzzles

    def active(self, puzzles: Int[Array, "B cells"]) -> Bool[Array, "B T"] | None:
        """The tokens that keep a state from round to round; None for all."""
        return None

    def resized(self, boards: Sequence[Board]) -> UInt8[np.ndarray, "B cells"]:
        """Boards of several sizes, as the same puzzles or answers in one size."""
        return np.stack(boards)

    def loss(self, logits: Float[Array, "B cells choices"], solutions: Int[Array, "B cells"]) -> Float[Array, ""]:
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(solutions, logits.shape[-1])).mean()
