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

_LONGER = 8  # times a training row: a validation row of that length takes about as much memory


class PackedDocuments:
    """A row takes documents in their order for as long as they fit, and each begins with a reset."""

    def __init__(self, corpus: Corpus, length: int, limited: bool = True) -> None:
        """Training cuts a document that is longer than `length`. Validation lengthens its rows instead."""
        self._corpus, cut = corpus, len(corpus.train)
        self.tokenizer, self.fingerprint, self.summary = corpus.tokenizer, corpus.fingerprint, str(corpus)
        edges, valid_edges = self._edges(0, cut), self._edges(cut, cut + len(corpus.valid))
        self._valid_length = max(length, int(np.diff(valid_edges).max(initial=0)) - 1)
        if limited and self._valid_length > _LONGER * length:
            raise Error(
                f"a validation document has {self._valid_length + 1:,} tokens, and all of it must be scored; "
                f"raise training.block_size to at least {math.ceil(self._valid_length / _LONGER):,}, or remove it"
            )
        if long := int((np.diff(edges) > length + 1).sum()):
            message = "%d of %d training documents are cut to training.block_size; the longest has %d tokens"
            logger.warning(message, long, len(edges) - 1, np.diff(edges).max())
        self._length = self._valid_length if corpus.whole else length
        self._train = self._spans(valid_edges if corpus.whole else edges, self._length, "training")
        self._valid = self._spans(valid_edges, self._valid_length, "validation")
        self.tokens_a_row = float(np.diff(self._train).mean())
        scored = int(np.diff(corpus.answers[corpus.answers[:, 0] >= cut]).sum())
        self.extents, self.held_out = corpus.extents, (corpus.held_out, scored, "answer tokens")

    def _edges(self, begin: int, end: int) -> Int[np.ndarray, " documents+1"]:
        starts = self._corpus.starts
        return np.append(starts[(begin <= starts) & (starts < end)], end)

    def _spans(self, edges: Int[np.ndarray, " documents+1"], length: int, split: str) -> Int[np.ndarray, "rows 2"]:
        """Where each row starts and stops in the corpus."""
        answers, room = self._corpus.answers, length + 1
        reach, firsts = np.searchsorted(edges, edges + room, "right") - 1, [0]
        while firsts[-1] < len(edges) - 1:
            firsts.append(max(reach[firsts[-1]], firsts[-1] + 1))
        spans = np.stack([edges[firsts[:-1]], np.minimum(edges[firsts[1:]], edges[firsts[:-1]] + room)], 1)
        before = np.searchsorted(answers[:, 0], spans)
        if not (answered := before[:, 1] > before[:, 0]).any():
            raise Error(
                f"no {split} document has an answer within training.block_size ({length}) tokens; "
                "raise that, or give more documents"
            )
        return spans[answered]

    def _row(self, length: int, span: Int[np.ndarray, " 2"]) -> Window:
        corpus, (start, stop) = self._corpus, span
        cut, places = len(corpus.train), start + np.arange(length + 1)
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
        return grain.MapDataset.source(self._train).map(functools.partial(self._row, self._length))

    def epoch(self) -> grain.MapDataset:
        return self._rows

    def stream(self, seed: int, rows: int) -> grain.MapDataset:
        return self._rows.shuffle(seed).repeat()

    def validation(self, rows: int) -> grain.MapDataset:
        """Empty rows fill the last batch."""
        filling = math.ceil(len(self._valid) / rows) * rows - len(self._valid)
        spans = grain.MapDataset.source(np.pad(self._valid, ((0, filling), (0, 0))))
        return spans.map(functools.partial(self._row, self._valid_length))
