"""Cutting a corpus into the rows of batches, as grain datasets."""

import functools
import math

import grain
import numpy as np
from jaxtyping import Integer, Shaped

from bdh.errors import Error
from bdh.language.text.corpus import Corpus

Window = dict[str, Shaped[np.ndarray, " T"]]  # see `Rows`


class TextWindows:
    """Running text, in windows that are shuffled, or with `carried` go on from step to step."""

    def __init__(self, corpus: Corpus, length: int, carried: bool = False) -> None:
        if len(corpus.train) <= length and not corpus.whole:
            raise Error(
                f"the corpus is shorter than a block: {len(corpus.train)} training tokens, and training.block_size "
                f"({length}) needs {length + 1}; give more text or lower training.block_size"
            )
        if len(corpus.valid) < 2:
            raise Error("the corpus is too short to validate on; give more text or lower dataset.train_split_ratio")
        self._corpus, self._length, self._carried = corpus, length, carried
        self.tokens_a_row = length
        self.tokenizer, self.fingerprint, self.summary = corpus.tokenizer, corpus.fingerprint, str(corpus)
        self.extents, self.held_out = corpus.extents, (corpus.held_out, len(corpus.valid) - 1, "tokens")

    def epoch(self) -> grain.MapDataset:
        return self.validation(1) if self._corpus.whole else epoch(self._corpus.train, self._length)

    def stream(self, seed: int, rows: int) -> grain.MapDataset:
        if self._corpus.whole:
            return self.epoch().repeat()
        if self._carried:
            return continuing(self._corpus, self._length, rows)
        return shuffled(self._corpus.train, self._length, seed)

    def validation(self, rows: int) -> grain.MapDataset:
        return covering(self._corpus.valid, self._length, rows)


def _pair(span: Integer[np.ndarray, " T+1"]) -> Window:
    span = span.astype(np.int32)
    return {"tokens": span[:-1], "targets": span[1:]}


def epoch(tokens: Integer[np.ndarray, " tokens"], length: int) -> grain.MapDataset:
    """ceil(tokens / length) full windows."""
    return grain.MapDataset.range(0, len(tokens), length).map(functools.partial(_full, tokens, length))


def _full(tokens: Integer[np.ndarray, " tokens"], length: int, start: int) -> Window:
    start = min(max(start, 0), len(tokens) - length - 1)
    return _pair(tokens[start : start + length + 1])


def shuffled(tokens: Integer[np.ndarray, " tokens"], length: int, seed: int) -> grain.MapDataset:
    """Each epoch covers the text once, in a new order and cut at new places."""
    starts = grain.MapDataset.range(0, len(tokens), length)

    @functools.lru_cache(maxsize=4)
    def shift(epoch: int) -> int:
        return int(np.random.default_rng([seed, epoch]).integers(length))

    def window(index: int, start: int) -> Window:
        return _full(tokens, length, start - shift(index // len(starts)))

    return starts.shuffle(seed).repeat().map_with_index(window)


def continuing(corpus: Corpus, length: int, rows: int) -> grain.MapDataset:
    """Row r starts r/rows of the way into the text and reads on from step to step, round and round."""
    tokens, starts = corpus.train, corpus.starts

    def window(index: int, _: int) -> Window:
        step, row = divmod(index, rows)
        places = (row * len(tokens) // rows + step * length + np.arange(length + 1)) % len(tokens)
        nearest = np.minimum(np.searchsorted(starts, places[:-1]), len(starts) - 1)
        return {**_pair(tokens[places]), "reset": starts[nearest] == places[:-1]}

    return grain.MapDataset.range(1).repeat().map_with_index(window)


def covering(tokens: Integer[np.ndarray, " tokens"], length: int, rows: int) -> grain.MapDataset:
    """Windows that predict every token but the first exactly once, padded to whole batches."""

    def window(index: int) -> Window:
        span = tokens[index * length : (index + 1) * length + 1]
        return {**_pair(np.pad(span, (0, length + 1 - len(span)))), "mask": np.arange(length) < len(span) - 1}

    return grain.MapDataset.range(math.ceil((len(tokens) - 1) / (length * rows)) * rows).map(window)
