"""Records that occur more than once, and so might lie on both sides of a split."""

import array
import logging
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Int

from bdh.errors import Error

logger = logging.getLogger(__name__)

_SHORTEST = 32  # characters. Shorter records, such as "yes" or a small sum, recur by chance.
_FEWEST = 10  # distinct records, and one in so many. A corpus with fewer is a drill, whose point is to repeat them.


class Tally:
    """Of one reading of one split. `sizes` has each file's characters so far."""

    def __init__(self, skipped: Collection[int] = ()) -> None:
        self.sizes: list[int] = []
        self.records = array.array("q")  # of each: a hash, its file, and where it ends in that
        self._skipped, self._number = skipped, -1

    def keeps(self, record: str) -> bool:
        if len(record) < _SHORTEST:
            return True
        self._number += 1
        if self._number in self._skipped:
            return False
        self.records.extend((hash(record), len(self.sizes) - 1, self.sizes[-1]))
        return True


def recurring(splits: Sequence[Tally]) -> Int[np.ndarray, "records 3"]:
    """For each record that has a twin: its number, that of the first of its kind, and its end in all of the text."""
    hashes, ends, before = list[np.ndarray](), list[np.ndarray](), 0
    for tally in splits:
        own, file, end = np.asarray(tally.records).reshape(-1, 3).T
        starts = before + np.cumsum([0, *tally.sizes])
        hashes, ends, before = [*hashes, own], [*ends, starts[file] + end], starts[-1]
    _, firsts, kinds, counts = np.unique(np.concatenate(hashes), True, True, True)
    numbers = np.flatnonzero(counts[kinds] > 1)
    return np.stack([numbers, firsts[kinds[numbers]], np.concatenate(ends)[numbers]], 1)


def to_skip(twins: Int[np.ndarray, "records 3"], cut: int, count: int, named: bool) -> frozenset[int]:
    """Which of the `count` records of the training files to leave out, so that none is on both sides of `cut`.

    Validation files that are `named` stay whole. Otherwise the first of each kind stays, and the text is cut anew.
    """
    numbers, firsts, ends = twins.T
    torn = (ends <= cut) & np.isin(firsts, firsts[ends > cut])
    skipped = numbers[torn if named else numbers != firsts]
    if not torn.any():
        return frozenset()
    if named and count - len(skipped) < count / _FEWEST:
        raise Error(f"{len(skipped):,} of {count:,} training records are in the validation files; give other ones")
    if not named and count - len(skipped) < max(count / _FEWEST, _FEWEST):
        logger.warning("These data repeat a few records many times, so validation shows only how well those fit")
        return frozenset()
    logger.warning("Leaving out %d training records that are copies of others", len(skipped))
    return frozenset(skipped.tolist())
