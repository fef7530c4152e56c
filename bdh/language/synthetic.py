"""Generated tasks that test a model's memory. A row is one example, and only its answers count."""

import itertools
import string
from collections.abc import Callable, Iterator
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Bool, Int

from bdh.errors import Error
from bdh.language.text.config import DatasetConfig
from bdh.language.text.windows import Window
from bdh.language.tokenizers import CharTokenizer, Tokenizer
from bdh.runtime.cache import digest

_BLANK, _MARK, _FIRST = 3, 4, 5  # ids, after the tokenizer's pad, bos and eos
_EPOCH, _VALIDATION = 100_000, 512  # examples
_INDUCTIONS = 4  # answers a row


def _next_token(text: Int[np.ndarray, " T+1"], places: Int[np.ndarray, " answers"]) -> Window:
    """The answers are the tokens at `places`. The model then reads the right one, as in any text."""
    answers: Bool[np.ndarray, " T"] = np.isin(np.arange(1, len(text)), places)
    return {"tokens": text[:-1], "targets": text[1:], "answers": answers}


def _recall(config: DatasetConfig, symbols: int, length: int, rng: np.random.Generator) -> Window:
    """Arora et al., arXiv 2312.04927: pairs of a key and a value, and then each key again, in a new order."""
    count, half = rng.choice(config.pairs), symbols // 2
    pairs = _FIRST + np.stack([rng.choice(half, count, replace=False), rng.integers(half, symbols, size=count)], 1)
    if config.distance is None:
        asked = 2 * count + 2 * rng.choice((length + 1) // 2 - count, count, replace=False)
    else:
        asked = 2 * count + config.distance + 2 * rng.permutation(count)
    text = np.full(length + 1, _BLANK)
    text[: 2 * count] = pairs.ravel()
    text[asked], text[asked + 1] = pairs.T
    return _next_token(text, asked + 1)


def _selective_copy(config: DatasetConfig, symbols: int, length: int, rng: np.random.Generator) -> Window:
    """Gu and Dao, arXiv 2312.00752: symbols scattered among blanks, then a mark, then the symbols in order."""
    count, text = config.copied, np.full(length + 1, _BLANK)
    copied = _FIRST + rng.integers(symbols, size=count)
    text[np.sort(rng.choice(length - count, count, replace=False))] = copied
    text[length - count], text[length - count + 1 :] = _MARK, copied
    return _next_token(text, np.arange(length - count + 1, length + 1))


def _induction(config: DatasetConfig, symbols: int, length: int, rng: np.random.Generator) -> Window:
    """Random symbols, among which a mark comes five times, always with the same symbol after it."""
    text = _FIRST + rng.integers(symbols, size=length + 1)
    marks = 2 * np.sort(rng.choice((length + 1) // 2, _INDUCTIONS + 1, replace=False))
    text[marks], text[marks + 1] = _MARK, _FIRST + rng.integers(symbols)
    return _next_token(text, marks[1:] + 1)


def _running_sum(config: DatasetConfig, symbols: int, length: int, rng: np.random.Generator) -> Window:
    """Each digit's answer is the sum so far, modulo `symbols`. Reading the answers would spare keeping the sum."""
    digits = rng.integers(symbols, size=length)
    return {"tokens": _FIRST + digits, "targets": _FIRST + digits.cumsum() % symbols, "answers": np.ones(length, bool)}


class _Kind(NamedTuple):
    example: Callable[[DatasetConfig, int, int, np.random.Generator], Window]
    symbols: int  # by default
    shortest: Callable[[DatasetConfig], int]  # row


KINDS = {
    "recall": _Kind(_recall, 256, lambda config: 4 * max(config.pairs) + (config.distance or 0) - 1),
    "selective_copy": _Kind(_selective_copy, 16, lambda config: 2 * config.copied),
    "induction": _Kind(_induction, 16, lambda _: 2 * _INDUCTIONS + 1),
    "running_sum": _Kind(_running_sum, 2, lambda _: 1),
}


def _letters() -> Iterator[str]:
    yield from string.digits + string.ascii_letters
    yield from filter(str.isalpha, map(chr, itertools.count(0xC0)))


class Synthetic:
    """Training examples are made afresh from the seed. Those that validate are the same in every run."""

    def __init__(self, config: DatasetConfig, length: int, tokenizer: Tokenizer | None = None) -> None:
        self._config, self._length, self._kind = config, length, KINDS[config.type]
        self._symbols = config.symbols or self._kind.symbols
        if length < (shortest := self._kind.shortest(config)):
            raise Error(f"these {config.type} examples need training.block_size of at least {shortest}, not {length}")
        if config.type == "recall" and self._symbols < (needed := 2 * max(config.pairs)):
            raise Error(f"{max(config.pairs)} different keys need dataset.symbols of at least {needed}")
        self.tokenizer = CharTokenizer(["\0", "\1", "\2", ".", "?", *itertools.islice(_letters(), self._symbols)])
        if tokenizer is not None and tokenizer.to_json() != self.tokenizer.to_json():
            raise Error(f"the run's vocabulary is not that of dataset.type={config.type} with {self._symbols} symbols")
        self.summary = f"{config.type} examples of {self._symbols} symbols, made afresh"
        self.fingerprint = digest([config.type, self._symbols, config.pairs, config.distance, config.copied])
        self.extents, self.held_out = (), (config.type, config.max_records or _VALIDATION, "examples")

    def _examples(self, *seeds: int) -> Callable[[int], Window]:
        def example(index: int) -> Window:
            row = self._kind.example(self._config, self._symbols, self._length, np.random.default_rng([*seeds, index]))
            return {**row, "tokens": row["tokens"].astype(np.int32), "targets": row["targets"].astype(np.int32)}

        return example

    def epoch(self) -> grain.MapDataset:
        return grain.MapDataset.range(_EPOCH).map(self._examples(1, 0))

    def stream(self, seed: int, rows: int) -> grain.MapDataset:
        example = self._examples(1, seed)
        return grain.MapDataset.range(1).repeat().map_with_index(lambda index, _: example(index))

    def validation(self, rows: int) -> grain.MapDataset:
        return grain.MapDataset.range(self._config.max_records or _VALIDATION).map(self._examples(2, 0))
