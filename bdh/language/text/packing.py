"""Rows of whole documents, for training on their answers alone."""

import functools
import logging
import math

import grain
import numpy as np
from jaxtyping import Int

from bdh.errors import Error
from bdh.language.text.corpus import Corpus
from bdh.language.text.windows import Window

logger = logging.getLogger(__name__)


class PackedDocuments:
    """A row takes documents in their order for as long as they fit, and each begins with a reset."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self._corpus, self._length = corpus, length
        self.tokenizer, self.fingerprint, self.summary = corpus.tokenizer, corpus.fingerprint, str(corpus)
        cut = len(corpus.train)
        self._train, self._valid = (
            self._spans(0, cut, "training"),
            self._spans(cut, cut + len(corpus.valid), "validation"),
        )

    def _spans(self, begin: int, end: int, split: str) -> Int[np.ndarray, "rows 2"]:
        """Where each row starts and stops in the corpus."""
        starts, answers, room = self._corpus.starts, self._corpus.answers, self._length + 1
        edges = np.append(starts[(begin <= starts) & (starts < end)], end)
        if long := int((np.diff(edges) > room).sum()):
            message = "%d of %d %s documents are cut to training.block_size; the longest has %d tokens"
            logger.warning(message, long, len(edges) - 1, split, np.diff(edges).max())
        reach, firsts = np.searchsorted(edges, edges + room, "right") - 1, [0]
        while firsts[-1] < len(edges) - 1:
            firsts.append(max(reach[firsts[-1]], firsts[-1] + 1))
        spans = np.stack([edges[firsts[:-1]], np.minimum(edges[firsts[1:]], edges[firsts[:-1]] + room)], 1)
        before = np.searchsorted(answers[:, 0], spans)
        if not (answered := before[:, 1] > before[:, 0]).any():
            raise Error(
                f"no {split} document has an answer within training.block_size ({self._length}) tokens; "
                "raise that, or give more documents"
            )
        return spans[answered]

    def _row(self, span: Int[np.ndarray, " 2"]) -> Window:
        corpus, (start, stop) = self._corpus, span
        cut, places = len(corpus.train), start + np.arange(self._length + 1)
        text = corpus.train[start:stop] if start < cut else corpus.valid[start - cut : stop - cut]
        text, real = np.pad(text.astype(np.int32), (0, len(places) - len(text))), places < stop
        first = corpus.starts[np.searchsorted(corpus.starts, places, "right") - 1] == places
        answers = (np.searchsorted(corpus.answers.ravel(), places, "right") % 2 == 1) & real & ~first
        return {
            "tokens": text[:-1],
            "targets": text[1:],
            "answers": answers[1:],
            "reset": first[:-1],
            "mask": real[:-1],
        }

    @functools.cached_property
    def _rows(self) -> grain.MapDataset:
        return grain.MapDataset.source(self._train).map(self._row)

    def epoch(self) -> grain.MapDataset:
        return self._rows

    def stream(self, seed: int, rows: int) -> grain.MapDataset:
        return self._rows.shuffle(seed).repeat()

    def validation(self, rows: int) -> grain.MapDataset:
        """Empty rows fill the last batch."""
        filling = math.ceil(len(self._valid) / rows) * rows - len(self._valid)
        return grain.MapDataset.source(np.pad(self._valid, ((0, filling), (0, 0)))).map(self._row)
