"""How well a model predicts texts of any length, in batches."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jaxtyping import Int, PyTree

from bdh.language import reading
from bdh.language.loss import Predictions, predict
from bdh.language.model import TokenModel
from bdh.language.tokenizers import TokenIds, Tokenizer
from bdh.training.task import Variables

_SPAN, _SHORT_SPAN = 256, 64  # tokens of a row in one call; the second for batches of short texts
_MOST_ROWS = 8  # a token's activations are far larger than its share of the state


@dataclasses.dataclass(frozen=True)
class Score:
    """How well a model predicts a text.

    Attributes:
        loss: mean nats a token.
        losses: nats for each token. Without a context or a state, nothing predicts the first, so it has none.
        greedy: whether each of them was the likeliest token.
    """

    loss: float
    bits_per_byte: float
    perplexity: float
    losses: np.ndarray = dataclasses.field(repr=False)
    greedy: bool = False

    def __float__(self) -> float:
        return self.loss


class Scorer:
    """Holds the compiled programs for one model."""

    def __init__(self, model: TokenModel, tokenizer: Tokenizer) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._predict = jax.jit(self._predict_span, donate_argnums=1)

    def _predict_span(
        self, variables: Variables, state: PyTree, span: Int[Array, "B T+1"]
    ) -> tuple[Predictions, PyTree]:
        return predict(self._model.bind(variables), span[:, :-1], span[:, 1:], state)

    def scores(
        self, variables: Variables, texts: Sequence[TokenIds], counted: Sequence[int], memory: PyTree
    ) -> list[Score]:
        """Of the last `counted` tokens of each text, which are read from one row's `memory` on."""
        order, size = np.argsort([len(text) for text in texts]), min(reading.rows_at_once(memory), _MOST_ROWS)
        byte_lengths, scores = self._tokenizer.byte_lengths(), {}
        for first in range(0, len(texts), size):
            batch = order[first : first + size]
            predictions = self._batch(variables, [texts[index] for index in batch], memory)
            for index, losses, correct in zip(batch, *predictions, strict=False):
                end = len(texts[index]) - 1
                own = slice(end - counted[index], end)
                nats, spelled = float(losses[own].sum(dtype=np.float64)), byte_lengths[texts[index][1:][own]].sum()
                loss, bits = nats / counted[index], nats / math.log(2) / (float(spelled) or math.nan)
                scores[index] = Score(loss, bits, float(np.exp(loss)), losses[own].copy(), bool(correct[own].all()))
        return [scores[index] for index in range(len(texts))]

    def _batch(self, variables: Variables, texts: Sequence[TokenIds], memory: PyTree) -> list[np.ndarray]:
        """Losses and hits (B, T). Padding comes last, so the model need not know of it."""
        rows, length = reading.padded_rows(len(texts)), max(map(len, texts)) - 1
        span, state, parts = _SHORT_SPAN if rows > 1 and length < _SPAN else _SPAN, reading.repeated(memory, rows), []
        for start in range(0, length, span):
            tokens = np.zeros((rows, span + 1), np.int32)
            for row, text in zip(tokens, texts, strict=False):
                piece = text[start : start + span + 1]
                row[: len(piece)] = piece
            part, state = self._predict(variables, state, tokens)
            parts.append(jax.device_get(part))
        return [np.hstack(each) for each in zip(*parts, strict=True)]
