"""A trained language model, ready to use."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax import Array

from bdh.config import to_dict
from bdh.config.layers import nest, resolve
from bdh.core.types import State
from bdh.errors import Error
from bdh.language.config import LanguageConfig
from bdh.language.loss import token_losses
from bdh.language.sampling import GenerationConfig, Sampler
from bdh.language.tokenizers import Tokenizer
from bdh.language.transformer import make_model
from bdh.training.task import Variables

_SCORE_TOKENS = 256  # a call


@dataclasses.dataclass(frozen=True)
class Score:
    """How well a model predicts a text.

    Attributes:
        loss: mean nats a token.
        losses: nats for each token but the first, which nothing predicts.
    """

    loss: float
    bits_per_byte: float
    perplexity: float
    losses: np.ndarray = dataclasses.field(repr=False)

    def __float__(self) -> float:
        return self.loss


class LanguageModel:
    """What `bdh.load` returns for a language run: `model`, `variables`, `tokenizer` and `step`."""

    def __init__(self, config: LanguageConfig, variables: Variables, tokenizer: Tokenizer, step: int) -> None:
        self._vocab_size = len(variables["params"]["embed"])
        if tokenizer.vocab_size > self._vocab_size:
            raise Error(f"vocab.json has {tokenizer.vocab_size} tokens, but the weights have {self._vocab_size}")
        self.model = make_model(config.model, self._vocab_size, config.training.block_size)
        self.variables, self.tokenizer, self.step = jax.device_put(variables), tokenizer, step
        self._defaults = config.generation
        self._sampler = Sampler(self.model, tokenizer)

    def _options(self, max_tokens: int | None, changes: dict[str, Any]) -> GenerationConfig:
        changes = changes if max_tokens is None else {**changes, "max_tokens": max_tokens}
        return resolve(GenerationConfig, [("", to_dict(self._defaults)), ("", nest(changes))])

    @overload
    def generate(self, prompt: str | None = None, max_tokens: int | None = None, **options: Any) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str], max_tokens: int | None = None, **options: Any) -> list[str]: ...
    def generate(self, prompt: Any = None, max_tokens: int | None = None, **options: Any) -> str | list[str]:
        """The prompt followed by its continuation, or a list of those for a list of prompts.

        `options` are keys of the `generation` table; the run's own values are the defaults.
        """
        config = self._options(max_tokens, options)
        prompt = config.prompt if prompt is None else prompt
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        continuations = self._sampler.generate(self.variables, prompts, config)
        texts = [before + after for before, after in zip(prompts, continuations, strict=True)]
        return texts[0] if isinstance(prompt, str) else texts

    def stream(self, prompt: str | None = None, max_tokens: int | None = None, **options: Any) -> Iterator[str]:
        """The same text as `generate`, piece by piece, the prompt first."""
        config = self._options(max_tokens, options)
        prompt = config.prompt if prompt is None else prompt
        yield prompt
        for [piece] in self._sampler.stream(self.variables, [prompt], config):
            yield piece

    def score(self, text: str) -> Score:
        """Reads a text of any length in one pass, carrying the state throughout."""
        ids = self.tokenizer.encode(text)
        if len(ids) < 2:
            raise Error(f"scoring needs a text of at least two tokens, not {len(ids)}")
        padded = np.pad(ids, (0, _SCORE_TOKENS))
        state, parts = self.model.initial_state(1), []
        for start in range(0, len(ids) - 1, _SCORE_TOKENS):
            part, state = self._score_span(self.variables, state, padded[None, start : start + _SCORE_TOKENS + 1])
            parts.append(np.asarray(part)[0])
        losses = np.concatenate(parts)[: len(ids) - 1]
        nats = float(losses.sum(dtype=np.float64))
        size = float(self.tokenizer.byte_lengths()[ids[1:]].sum())
        return Score(nats / len(losses), nats / math.log(2) / size, float(np.exp(nats / len(losses))), losses)

    @functools.cached_property
    def _score_span(self) -> Any:
        def span_losses(variables: Variables, state: State, span: Array) -> tuple[Array, State]:
            model = self.model.bind(variables)
            v, state = model.features(span[:, :-1], state)
            return token_losses(model.readout, v, span[:, 1:], self._vocab_size), state

        return jax.jit(span_losses)
