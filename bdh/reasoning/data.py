"""The puzzles that a run trains and validates on: generated, or from files. No puzzle is on both sides."""

import copy
import functools
import hashlib
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import grain
import numpy as np
from jaxtyping import UInt64

from bdh.errors import Error
from bdh.reasoning import files
from bdh.reasoning.config import PuzzlesConfig
from bdh.reasoning.files import Boards
from bdh.reasoning.rules import Board
from bdh.runtime.cache import digest
from bdh.runtime.listing import DEV, TEST, TRAIN, VALID, files_under, some, split_named
from bdh.training.lineage import Extent

logger = logging.getLogger(__name__)

Example = dict[str, Board]

_EPOCH = 1_000_000  # generated puzzles
_OFFERED_FOR = 4  # steps, since a row seldom wants a new puzzle sooner


def _key(puzzle: Board) -> int:
    """The same for a maze with more walls around it."""
    cells, side = puzzle.tobytes(), math.isqrt(len(puzzle))
    rows = b"\n".join([cells[first : first + side].rstrip(b"\0") for first in range(0, len(cells), side)])
    return int.from_bytes(hashlib.blake2b(rows.rstrip(b"\n"), digest_size=8).digest())


class _Set:
    """Distinct puzzles, in the order of their keys, which is a random one."""

    def __init__(self, boards: Boards) -> None:
        keys = np.fromiter(map(_key, boards.puzzles), np.uint64, len(boards.puzzles))
        self._boards, (self.keys, self._rows) = boards, np.unique(keys, return_index=True)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Example:
        row = self._rows[index]
        return {"puzzle": np.array(self._boards.puzzles[row]), "solution": np.array(self._boards.solutions[row])}

    def only(self, wanted: np.ndarray, most: int | None = None) -> "_Set":
        subset = copy.copy(self)
        subset.keys, subset._rows = self.keys[wanted][:most], self._rows[wanted][:most]
        return subset


def _files(config: PuzzlesConfig) -> tuple[list[Path], list[Path]]:
    """Those that train, and those that validate. A folder's test split is read only if it has nothing else."""
    named = [Path(name).expanduser() for name in config.validation_files]
    if not config.path or not (path := Path(config.path).expanduser()).is_dir():
        return [Path(config.path).expanduser()] if config.path else [], named
    found = [file for file in files_under(path) if file.suffix.lower() not in (".md", ".json", ".py")]
    splits = {file: split_named(str(file.relative_to(path)), loosely=True) for file in found}
    train, valid, test = ([f for f in found if splits[f] in kinds] for kinds in ((None, TRAIN), (VALID, DEV), (TEST,)))
    if not found:
        raise Error(f"{path} holds no files of puzzles")
    if train and test:
        logger.info("Leaving out the test split, which bdh evaluate scores when you name it: %s", some(test))
    return train or test * (not valid), named or valid


class PuzzleData:
    def __init__(self, config: PuzzlesConfig) -> None:
        self._config, self._rules, (train_files, valid_files) = config, config.rules, _files(config)
        if config.whole:
            train_files, valid_files = [], valid_files or train_files
        train = self._read(train_files) if train_files else None
        if valid_files:
            valid = self._read(valid_files)
        elif train is not None:  # by the keys' low bits, so that a puzzle keeps its side when others join it
            valid = train.only(train.keys % 10_000 >= 10_000 * config.train_split_ratio)
        else:
            examples = [
                self._rules.generate(np.random.default_rng([0, 0, n])) for n in range(config.validation_size or 0)
            ]
            valid = _Set(Boards(*map(np.stack, zip(*examples, strict=True))))
        self._train = None if train is None else train.only(~np.isin(train.keys, valid.keys), config.max_records)
        self._held_out = frozenset(valid.keys.tolist())
        seen = np.array([f"{key:016x}" in config.lineage.trained for key in valid.keys.tolist()], bool)
        self._valid = valid.only(~seen, None if config.whole else config.validation_size)
        self._source = some(valid_files) or ("part of " + some(train_files) if train_files else "generated puzzles")
        self._source += f", without {seen.sum():,} puzzles that the model has trained on" * bool(seen.any())
        if not len(self._valid) or (self._train is not None and not len(self._train)):
            cure = "--include_trained scores those" if config.whole else "give more puzzles, or other ones to validate"
            raise Error(
                f"no puzzle is left to {'train' if len(self._valid) else 'validate'} on, of {self._source}; {cure}"
            )
        self._generated = functools.lru_cache(4096)(self._generate)

    def _read(self, paths: Sequence[Path]) -> _Set:
        each = [files.read(path, self._rules, self._config.cache_dir) for path in paths]
        joined = (
            self._rules.resized([board for boards in side for board in boards]) for side in zip(*each, strict=True)
        )
        return _Set(each[0] if len(each) == 1 else Boards(*joined))

    def _generate(self, seed: int, number: int) -> Example:
        random = np.random.default_rng([1, seed, number])
        for _ in range(1000):
            puzzle, solution = self._rules.generate(random)
            if _key(puzzle) not in self._held_out:
                return {"puzzle": puzzle, "solution": solution}
        raise Error("nearly every maze of this size validates; raise dataset.side, or lower dataset.validation_size")

    @property
    def fingerprint(self) -> str:
        made = [self._config.side, self._config.loops] if self._train is None else _digest(self._train.keys)
        return digest([self._rules.name, made, _digest(self._valid.keys)])

    @property
    def summary(self) -> str:
        train = "generated" if self._train is None else f"{len(self._train):,}"
        return f"{train} training and {len(self._valid):,} validation puzzles"

    @property
    def extents(self) -> list[Extent]:
        sides = [(self._valid, 0), *([] if self._train is None else [(self._train, 1)])]
        return [Extent("a puzzle", f"{key:016x}", 1, side) for each, side in sides for key in each.keys.tolist()]

    @property
    def held_out(self) -> tuple[str, int, str]:
        return self._source, len(self._valid), "puzzles"

    def epoch(self, seed: int = 0) -> grain.MapDataset:
        if self._config.whole:
            return self.validation()
        if self._train is None:
            return grain.MapDataset.range(_EPOCH).map(functools.partial(self._generated, seed))
        return grain.MapDataset.source(self._train)

    def stream(self, seed: int, rows: int) -> grain.MapDataset:
        """What each row is offered at each step. It takes that only when it is done with its puzzle."""
        if self._config.whole or self._train is not None:
            return self.epoch().shuffle(seed).repeat()

        def offer(index: int, _: int) -> Example:
            step, row = divmod(index, rows)
            return self._generated(seed, (step + row % _OFFERED_FOR) // _OFFERED_FOR * rows + row)

        return grain.MapDataset.range(1).repeat().map_with_index(offer)

    def validation(self) -> grain.MapDataset:
        return grain.MapDataset.source(self._valid)


def _digest(keys: UInt64[np.ndarray, " puzzles"]) -> str:
    return hashlib.blake2b(keys.tobytes(), digest_size=8).hexdigest()
