"""Several text data sets in one run, each with its share of the tokens."""

import dataclasses
import itertools
from collections.abc import Mapping

import grain
import numpy as np

from bdh.errors import Error
from bdh.language.text.config import DatasetConfig, PartConfig
from bdh.language.text.corpus import Corpus, prepare_parts
from bdh.language.text.packing import PackedDocuments
from bdh.language.text.windows import TextWindows, Window
from bdh.language.tokenizers import Tokenizer
from bdh.runtime.cache import digest
from bdh.runtime.listing import some
from bdh.training.lineage import Lineage


class Mixture:
    """The rows of all parts. `shares` has each one's of the tokens that train."""

    def __init__(
        self, config: DatasetConfig, length: int, carried: bool, tokenizer: Tokenizer | None, grow: bool
    ) -> None:
        parts, self._carried = config.each_part(), carried
        self.corpora, total = prepare_parts(config, tokenizer, grow), sum(part.weight for part in parts.values())
        self.shares = {name: part.weight / total for name, part in parts.items()}
        self._parts = {name: _rows(name, parts[name], self.corpora[name], length, carried) for name in parts}
        self._trained = {name: rows for name, rows in self._parts.items() if self.shares[name]}
        self.tokenizer = next(iter(self.corpora.values())).tokenizer
        self.fingerprint = digest([self.shares, [rows.fingerprint for rows in self._parts.values()]])
        self.extents = [
            extent._replace(idle=not self.shares[name]) for name, rows in self._parts.items() for extent in rows.extents
        ]
        if leaks := Lineage().after(self.extents, "").leaks(self.extents):
            raise Error(f"one of dataset.parts trains on what another validates on: {some(leaks)}; split them alike")

    @property
    def summary(self) -> str:
        sizes = (f"{name} ({self.shares[name]:.1%}) {corpus.sizes}" for name, corpus in self.corpora.items())
        return f"{'; '.join(sizes)}; with a vocabulary of {self.tokenizer.vocab_size:,}"

    @property
    def held_out(self) -> tuple[str, int, str]:
        data, counts, units = zip(*(rows.held_out for rows in self._parts.values()), strict=True)
        names = "; ".join(f"{name}: {own}" for name, own in zip(self._parts, data, strict=True))
        return names, sum(counts), " and ".join(dict.fromkeys(units))

    def row_shares(self) -> dict[str, float]:
        """Rows of whole documents end in padding, so it takes more of them to make a share of the tokens."""
        rows = {name: self.shares[name] / part.tokens_a_row for name, part in self._trained.items()}
        return {name: count / sum(rows.values()) for name, count in rows.items()}

    def passes(self, rows: int) -> dict[str, float]:
        """How many times so many rows read each part."""
        return {name: rows * share / len(self._parts[name].epoch()) for name, share in self.row_shares().items()}

    def _alike(self, examples: grain.MapDataset) -> grain.MapDataset:
        has_answers = any(isinstance(rows, PackedDocuments) for rows in self._trained.values())
        return examples.map(_as_answers) if has_answers else examples

    def epoch(self) -> grain.MapDataset:
        return self._alike(grain.MapDataset.concatenate([rows.epoch() for rows in self._trained.values()]))

    def stream(self, seed: int, rows: int) -> grain.MapDataset:
        if self._carried:
            return self._side_by_side(seed, rows)
        streams = [part.stream(seed, rows) for part in self._trained.values()]
        return self._alike(grain.MapDataset.mix(streams, list(self.row_shares().values())))

    def _side_by_side(self, seed: int, rows: int) -> grain.MapDataset:
        """A row that carries its state stays with one part."""
        counts = {name: round(self.shares[name] * rows) for name in self._trained}
        for name, count in counts.items():
            if not np.isclose(count, self.shares[name] * rows, rtol=0.01) or sum(counts.values()) != rows:
                raise Error(
                    f"under training.carry_state each part has rows of its own, but {name}'s share of "
                    f"training.batch_size is {self.shares[name] * rows:.3g}; choose weights that give whole rows"
                )
        streams = {name: self._trained[name].stream(seed, count) for name, count in counts.items()}
        lanes = list(itertools.chain(*(itertools.product([name], range(count)) for name, count in counts.items())))

        def window(index: int, _: int) -> Window:
            name, lane = lanes[index % rows]
            return streams[name][index // rows * counts[name] + lane]

        return grain.MapDataset.range(1).repeat().map_with_index(window)

    def validation(self, rows: int) -> Mapping[str, grain.MapDataset]:
        return {name: part.validation(rows) for name, part in self._parts.items()}


def _rows(name: str, part: PartConfig, corpus: Corpus, length: int, carried: bool) -> TextWindows | PackedDocuments:
    corpus = dataclasses.replace(corpus, whole=not part.weight)  # so that its training text may be short
    try:
        return PackedDocuments(corpus, length) if part.has_answers else TextWindows(corpus, length, carried)
    except Error as error:
        raise Error(f"dataset.parts.{name}: {error}") from error


def _as_answers(window: Window) -> Window:
    """Beside rows of documents, all of a running text counts."""
    every = np.ones(len(window["tokens"]), bool)
    return {"answers": every, "mask": every, "reset": ~every} | window
