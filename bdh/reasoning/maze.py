"""Square mazes, in which the answer marks a shortest way from S to G. A token is a cell, and walls go all around."""

import collections
import math
import re
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt8

from bdh.reasoning.rules import Board, Malformed, Rules

WALL, OPEN, START, GOAL = range(4)
_MARGIN, _DROPPING = 3.0, 20.0
_CELLS = bytes.maketrans(b"# oOSsGg", bytes([WALL, OPEN, OPEN, OPEN, START, START, GOAL, GOAL]))


def square(flat: Array) -> Array:
    side = math.isqrt(flat.shape[1])
    return flat.reshape(len(flat), side, side)


def _neighbours(cell: int, side: int, step: int = 1) -> Iterator[int]:
    row, column = divmod(cell, side)
    for r, c in ((row - step, column), (row + step, column), (row, column - step), (row, column + step)):
        if 0 <= r < side and 0 <= c < side:
            yield r * side + c


def _shortest(puzzle: Board) -> tuple[Board, int]:
    """One shortest path, and how many there are."""
    cells, side = puzzle.tolist(), math.isqrt(len(puzzle))
    start, goal, path = cells.index(START), cells.index(GOAL), np.zeros_like(puzzle)
    queue, distance, ways, parent = collections.deque([start]), {start: 0}, collections.Counter([start]), {}
    while queue:
        for near in _neighbours(cell := queue.popleft(), side):
            if cells[near] != WALL and near not in distance:
                distance[near], parent[near] = distance[cell] + 1, cell
                queue.append(near)
            ways[near] += ways[cell] * (distance.get(near) == distance[cell] + 1)
    cell = goal
    while (cell := parent.get(cell, start)) != start:
        path[cell] = 1
    return path, ways[goal]


def _read(text: str) -> tuple[Board, Board]:
    """The maze, and the cells that it has marked."""
    if stranger := re.search("[^# oOSsGg]", text):
        raise Malformed(f"has {stranger[0]!r}, where a cell is #, a space, S, G or o")
    if math.isqrt(len(text)) ** 2 != len(text):
        raise Malformed(f"has {len(text)} cells, which make no square; spaces count, at its ends too")
    board = np.frombuffer(text.encode().translate(_CELLS), np.uint8)
    if (ends := np.bincount(board, minlength=4)[START:].tolist()) != [1, 1]:
        raise Malformed(f"has {ends[0]} S and {ends[1]} G, and needs one of each")
    return board, (np.frombuffer(text.lower().encode(), np.uint8) == ord("o")).astype(np.uint8)


class Maze(Rules):
    name, alphabet, separators, symbols = "maze", "# oOSsGg", r"[,;\t|\"']+", 4
    signs = "# SG"

    def __init__(self, side: int = 9, loops: float = 0.0) -> None:
        self._side, self._loops = side, loops

    def parse(self, fields: Sequence[str]) -> tuple[Board, Board | None]:
        unspaced = (text[1:] if text[0] == " " and math.sqrt(len(text) - 1).is_integer() else text for text in fields)
        (puzzle, _), *others = boards = sorted(map(_read, unspaced), key=lambda board: board[1].any())
        if len(others) > 1 or not np.array_equal(puzzle, boards[-1][0]):
            raise Malformed("has a second board beside it with other walls or ends")
        if not others:
            return puzzle, None
        marked, shortest = others[0][1], self.solution(puzzle)
        if marked.sum() != shortest.sum() or not _shortest(np.where(puzzle == OPEN, marked, puzzle))[1]:
            raise Malformed("has a solution that is no shortest path")
        return puzzle, marked

    def spell(self, text: str, answer: Board) -> str:
        return "".join(" o"[marked] if char in " oO" else char for char, marked in zip(text, answer, strict=True))

    def solution(self, puzzle: Board) -> Board:
        path, ways = _shortest(puzzle)
        if not ways:
            raise Malformed("contradicts itself: no way leads from S to G")
        return path

    def generate(self, random: np.random.Generator) -> tuple[Board, Board]:
        """A tree of corridors, from winding to bushy, with or without a wall around it. Some get loops."""
        side, border, winding = self._side, int(random.integers(2)), random.random() ** 0.25
        board = np.zeros(side * side, np.uint8)
        growing = [int((border + 2 * random.integers(side // 2, size=2)) @ [side, 1])]
        board[growing[0]] = OPEN
        while growing:
            cell = growing[-1 if random.random() < winding else random.integers(len(growing))]
            if fresh := [near for near in _neighbours(cell, side, 2) if board[near] == WALL]:
                growing.append(fresh[random.integers(len(fresh))])
                board[[growing[-1], (cell + growing[-1]) // 2]] = OPEN
            else:
                growing.remove(cell)
        share = 0.3 * random.random() * (random.random() < self._loops)
        while True:
            puzzle = np.where(random.random(len(board)) < share, np.uint8(OPEN), board)
            puzzle[random.choice(np.flatnonzero(board), 2, replace=False)] = START, GOAL
            path, ways = _shortest(puzzle)
            if ways == 1:
                return puzzle, path

    def tokens(self, puzzles: Int[Array, "B cells"]) -> Int[Array, "B T"]:
        return jnp.pad(square(puzzles), ((0, 0), (1, 1), (1, 1))).reshape(len(puzzles), -1)

    def logits(self, scores: Float[Array, "B T"]) -> Float[Array, "B cells 2"]:
        inner = square(scores)[:, 1:-1, 1:-1].reshape(len(scores), -1)
        return jnp.stack([jnp.zeros_like(inner), inner], -1)

    def beliefs(self, scores: Float[Array, "B T"]) -> Float[Array, "B T"]:
        return jax.nn.sigmoid(scores)

    def loss(self, logits: Float[Array, "B cells 2"], solutions: Int[Array, "B cells"]) -> Float[Array, ""]:
        """A hinge that makes it dear to drop a cell of the way.

        Cross-entropy would pay for guesses, such as that a far cell is off the way, and those fail in larger mazes.
        """
        scores = logits[..., 1] / _MARGIN
        return jnp.where(solutions > 0, _DROPPING * jax.nn.relu(1 - scores), jax.nn.relu(1 + scores)).mean() / 2

    def undecided(self, puzzles: Int[Array, "B cells"]) -> Bool[Array, "B cells"]:
        return puzzles == OPEN

    def active(self, puzzles: Int[Array, "B cells"]) -> Bool[Array, "B T"]:
        return self.tokens(puzzles) != WALL

    def obeyed(self, puzzles: Array, answers: Int[Array, "B cells"], solutions: Array) -> Bool[Array, " B"]:
        """A way has two ends and no fork. If it is as long as the solution, it has no separate loop either."""
        on_way = square(self.tokens((answers > 0) | (puzzles >= START))).astype(int)
        beside = on_way[:, :-2, 1:-1] + on_way[:, 2:, 1:-1] + on_way[:, 1:-1, :-2] + on_way[:, 1:-1, 2:]
        beside = beside.reshape(puzzles.shape)
        linked = jnp.where(puzzles >= START, beside == 1, (answers == 0) | (beside == 2))
        return linked.all(1) & (answers.sum(1) == solutions.sum(1))

    def resized(self, boards: Sequence[Board]) -> UInt8[np.ndarray, "B cells"]:
        """With more walls, which changes no result."""
        sides = [math.isqrt(len(board)) for board in boards]
        most = max(sides)
        return np.stack(
            [np.pad(each.reshape(n, n), (0, most - n)).ravel() for each, n in zip(boards, sides, strict=True)]
        )
