"""A Sudoku solver and generator in plain Python, for making data.

A candidate is a digit in a cell, with the number 9·cell + digit. Of each of 324 groups of nine candidates, exactly one
is true. A state is one integer with ten bits for each group: its open candidates, and a guard that is set until the
group has its true one. One subtraction thus looks at all groups.
"""

import functools
import operator
from collections.abc import Iterable

import numpy as np

_ROW, _COLUMN, _DIGIT = np.indices((9, 9, 9)).reshape(3, -1)
_BOX = _ROW // 3 * 3 + _COLUMN // 3
# (4, 729): each candidate's cell, and its digit's row, column and box
GROUPS = np.stack([9 * _ROW + _COLUMN, 81 + 9 * _ROW + _DIGIT, 162 + 9 * _COLUMN + _DIGIT, 243 + 9 * _BOX + _DIGIT])
_MEMBERS = np.argsort(GROUPS.ravel(), kind="stable").reshape(324, 9) % 729
_CANDIDATE_AT = np.pad(_MEMBERS, ((0, 0), (0, 1)), constant_values=-1).ravel()

_ONES = sum(1 << 10 * group for group in range(324))
_GUARDS = _ONES << 9
_EMPTY_BOARD = 2 * _GUARDS - _ONES


@functools.cache
def _tables() -> tuple[list[int], list[int], list[int]]:
    """Each bit's candidate; each candidate's bits; and the bits that remain when it is chosen."""
    bits = [sum(1 << int(bit) for bit in np.flatnonzero(each == _CANDIDATE_AT)) for each in range(729)]
    closed = [sum(bits[member] for member in _MEMBERS[group]) | 512 << 10 * group for group in range(324)]
    remaining = [_EMPTY_BOARD & ~functools.reduce(operator.or_, (closed[g] for g in own)) for own in GROUPS.T]
    return _CANDIDATE_AT.tolist(), bits, remaining


def _search(state: int, random: np.random.Generator | None = None) -> list[int] | None:
    """The candidates that complete it, if any do. It takes the group with the fewest open ones first."""
    candidate_at, _, remaining = _tables()
    chosen = []
    while unmet := state & _GUARDS:
        rest, count = state | _GUARDS, 0
        while not (fewest := unmet & ~(less := rest - _ONES)):  # a guard falls where a group has no bit left
            rest, count = rest & less | _GUARDS, count + 1
        if not count:
            return None
        start = fewest.bit_length() - 10
        field = state >> start & 511
        if count == 1:
            chosen.append(candidate_at[start + field.bit_length() - 1])
            state &= remaining[chosen[-1]]
            continue
        options = [candidate_at[start + bit] for bit in range(9) if field >> bit & 1]
        for option in random.permutation(options).tolist() if random else options:
            if (others := _search(state & remaining[option], random)) is not None:
                return [*chosen, option, *others]
        return None
    return chosen


def complete(clues: Iterable[int]) -> list[int] | None:
    """The candidates that complete some clues, which must not clash; None if there is no solution."""
    return _search(functools.reduce(operator.and_, map(_tables()[2].__getitem__, clues), _EMPTY_BOARD))


def minimal_puzzle(random: np.random.Generator) -> tuple[list[int], list[int]]:
    """Its clues and its solution. A clue is taken away unless a solution could then do without it."""
    _, bits, remaining = _tables()
    solution = random.permutation(_search(_EMPTY_BOARD, random) or ()).tolist()
    later = [_EMPTY_BOARD]  # the state that all the candidates after each one make
    for candidate in solution[:0:-1]:
        later.append(later[-1] & remaining[candidate])
    clues, earlier = [], _EMPTY_BOARD
    for candidate, others in zip(solution, reversed(later), strict=True):
        if _search(earlier & others & ~bits[candidate]) is not None:
            clues.append(candidate)
            earlier &= remaining[candidate]
    return clues, solution
