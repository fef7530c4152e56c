"""The rows that a language run trains and validates on, whatever their source."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import grain

from bdh.language import synthetic
from bdh.language.config import LanguageConfig
from bdh.language.mixture import Mixture
from bdh.language.text.corpus import prepare
from bdh.language.text.packing import PackedDocuments
from bdh.language.text.windows import TextWindows
from bdh.language.tokenizers import Tokenizer
from bdh.training.lineage import Extent


class Rows(Protocol):
    """A row has `tokens` and `targets`, and may have three flags for each token.

    `mask` is false on padding, `reset` true where a document starts, and `answers` true at the targets that count.
    """

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def summary(self) -> str: ...

    @property
    def extents(self) -> Sequence[Extent]: ...

    @property
    def held_out(self) -> tuple[str, int, str]:
        """What validates, how much of it, and in what unit."""

    def epoch(self) -> grain.MapDataset: ...

    def stream(self, seed: int, rows: int) -> grain.MapDataset: ...

    def validation(self, rows: int) -> grain.MapDataset | Mapping[str, grain.MapDataset]: ...


def open_rows(config: LanguageConfig, tokenizer: Tokenizer | None = None, grow: bool = True) -> Rows:
    """`tokenizer` overrides the configured one. With `grow`, new characters join it."""
    dataset, training = config.dataset, config.training
    if dataset.is_synthetic:
        return synthetic.Synthetic(dataset, training.block_size, tokenizer)
    if dataset.type == "mixture":
        return Mixture(dataset, training.block_size, training.carry_state, tokenizer, grow)
    corpus = prepare(dataset, tokenizer, grow)
    if dataset.has_answers:
        return PackedDocuments(corpus, training.block_size, limited=dataset.lineage.rules > 1)
    return TextWindows(corpus, training.block_size, training.carry_state)
