"""Generating text from the recurrent state, in constant time and memory per token."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.config import NON_NEGATIVE, POSITIVE, Check, Options, option, table
from bdh.errors import Error
from bdh.language import reading
from bdh.language.model import TokenModel
from bdh.language.reading import TextState
from bdh.language.stepping import BURST, make_stepper
from bdh.language.stopping import Stopper
from bdh.language.tokenizers import Decoder, Tokenizer
from bdh.training.task import Variables

_READ = 64  # prompt tokens a call; every prompt is cut and padded to this, so one program reads all


@dataclasses.dataclass(frozen=True)
class ContextStrategy(Options):
    prefix = "generation.context_strategy."

    type: Literal["infinite", "sliding"] = option("infinite", "Carry the state, or rebuild it from the latest text.")
    window: int | None = option(None, "The most tokens that the state may hold.", POSITIVE, only=("sliding",))

    def validate(self) -> None:
        if self.type == "sliding" and self.window is None:
            raise Error(f"{self.prefix}window is required when {self.prefix}type is sliding")


@dataclasses.dataclass(frozen=True)
class GenerationConfig(Options):
    prefix = "generation."

    prompt: str = option("", "The text to continue. An empty one starts after a line break.")
    max_tokens: int = option(256, "Tokens to generate; a negative number streams without end.")
    temperature: float = option(1.0, "Divides the logits; 0 is greedy.", NON_NEGATIVE)
    top_k: int | None = option(None, "Sample among this many likeliest tokens.", POSITIVE)
    top_p: float | None = option(
        None, "Sample among the fewest tokens that hold this probability.", Check(lambda x: 0 < x <= 1, "in (0, 1]")
    )
    seed: int = option(0, "The same seed gives the same text.", Check(lambda x: 0 <= x < 2**31, "in [0, 2^31)"))
    context_strategy: ContextStrategy = table(ContextStrategy)
    stop: tuple[str, ...] = option((), "A continuation ends before the first of these.", Check(bool, "not empty"))


class Choice(NamedTuple):
    """How to pick a token. These are arrays, so changing them compiles nothing."""

    temperature: Array
    top_k: Array | None
    top_p: Array | None


def choose(
    uniform: Float[Array, ""], logits: Float[Array, " V"], choice: Choice, candidates: int | None = None
) -> Int[Array, ""]:
    """One token from logits and a number in [0, 1): temperature, then top-k, then top-p.

    Only the likeliest `candidates`, which must be at least top-k, are ranked.
    """
    odds = jnp.exp((logits - logits.max()) / jnp.maximum(choice.temperature, 1e-30))
    order = jnp.arange(len(odds))
    if candidates and candidates < len(odds):
        odds, order = jax.lax.top_k(odds, candidates)
    elif choice.top_k is not None or choice.top_p is not None:
        order = jnp.argsort(-odds)
        odds = odds[order]
    if choice.top_k is not None:
        odds = jnp.where(jnp.arange(len(odds)) < choice.top_k, odds, 0)
    if choice.top_p is not None:
        odds = jnp.where(jnp.cumsum(odds) - odds < choice.top_p * odds.sum(), odds, 0)
    running = jnp.cumsum(odds)
    reached = (running > uniform * running[-1]) & (odds > 0)
    return jnp.where(reached.any() & (choice.temperature > 0), order[reached.argmax()], logits.argmax())


class Cursor(NamedTuple):
    """Where each row stands: all but its newest token are in the state."""

    state: PyTree
    newest: Int[Array, " B"]


class Sampler:
    """Holds the compiled programs for one model.

    If it `ends`, a continuation stops at the tokenizer's end token. A model that `answers` has learned prompts that
    were tokenized by themselves; any other has learned running text, in which a subword begins with its space.
    """

    def __init__(self, model: TokenModel, tokenizer: Tokenizer, ends: bool = False, answers: bool = False) -> None:
        self._answers = answers
        self._model, self._tokenizer, self._stepper = model, tokenizer, make_stepper(model)
        ids = np.arange(model.config.vocab_size or 256)
        self._end = tokenizer.end_token() if ends else None
        self._allowed = (ids < tokenizer.vocab_size) & (~np.isin(ids, tokenizer.unused) | (ids == self._end))
        self._read = jax.jit(self._read_tokens, donate_argnums=1)
        self._burst = jax.jit(self._sample_tokens, donate_argnums=1, static_argnames="candidates")

    def _read_tokens(
        self,
        variables: Variables,
        state: PyTree,
        tokens: Int[Array, "B T"],
        mask: Bool[Array, "B T"],
        fresh: Bool[Array, " B"],
    ) -> PyTree:
        def restarted(first: Array, leaf: Array) -> Array:
            return jnp.where(fresh.reshape(-1, *[1] * (leaf.ndim - 1)), first, leaf)

        state = jax.tree.map(restarted, self._model.initial_state(len(tokens)), state)
        return self._model.bind(variables)(tokens, state, mask=mask)[1]

    def _sample_tokens(
        self,
        weights: PyTree,
        cursor: Cursor,
        seed: Array,
        first_row: Array,
        done: Array,
        count: Array,
        choice: Choice,
        first: Bool[Array, "B V"] | None,
        candidates: int | None,
    ) -> tuple[Cursor, Array]:
        """`count` more tokens (B, BURST). A token's draw depends on the seed, its row and its number alone."""

        def draw(row: Array, number: Array) -> Array:
            return jax.random.uniform(jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), row), number))

        numbers = done + jnp.arange(BURST, dtype=jnp.uint32)
        uniforms = jnp.vectorize(draw)(first_row + jnp.arange(len(cursor.newest)), numbers[:, None])

        def pick(index: Array, logits: Array) -> Array:
            chosen = functools.partial(choose, choice=choice, candidates=candidates)
            allowed = self._allowed if first is None else self._allowed & (first | (done + index > 0))
            return jax.vmap(chosen)(uniforms[index], jnp.where(allowed, logits, -jnp.inf))

        state, tokens = self._stepper.burst(weights, *cursor, count, pick)
        return Cursor(state, tokens[:, count - 1]), tokens

    def _restart(
        self, variables: Variables, state: PyTree, texts: Sequence[Sequence[int] | None], afresh: bool = True
    ) -> PyTree:
        """Each row that has a text reads all of it but the last token, `afresh` from an empty state."""
        fresh = np.array([afresh and text is not None for text in texts])
        heads = [list(text or [0])[:-1] for text in texts]
        lengths = np.array([len(head) for head in heads])
        for start in range(0, max(lengths.max(), 1), _READ):
            tokens = np.zeros((len(heads), _READ), np.int32)
            for row, head in enumerate(heads):
                span = head[start : start + _READ]
                tokens[row, : len(span)] = span
            state = self._read(
                variables, state, tokens, start + np.arange(_READ) < lengths[:, None], fresh & (start == 0)
            )
        return state

    def after(self, state: TextState | None, ids: list[int]) -> list[int]:
        """What to feed the model so that `ids` follow the state. It is never empty."""
        return [state.tail[-1], *ids] if state else ids or self._opening

    def read(self, variables: Variables, texts: Sequence[Sequence[int]], start: TextState | None) -> PyTree:
        """The states after all but the last token of each text."""
        state = reading.repeated(start.memory, len(texts)) if start else self._model.initial_state(len(texts))
        return self._restart(variables, state, texts, afresh=False)

    def tokens(
        self,
        variables: Variables,
        prompts: Sequence[Sequence[int]],
        config: GenerationConfig,
        start: TextState | None = None,
        first_row: int = 0,
        spaces: Sequence[int] = (),
    ) -> Iterator[np.ndarray]:
        """Continues non-empty prompts, yielding a few ids (B, count) at a time. Each first id begins with `spaces`."""
        variables, window = jax.device_put(variables), config.context_strategy.window
        if start and window:
            raise Error("a sliding context is rebuilt from the text, so it cannot go on from a state; give a prompt")
        padded = [*prompts, *[[0]] * (reading.padded_rows(len(prompts)) - len(prompts))]
        held = [list(prompt)[-window:] if window else list(prompt) for prompt in padded]
        cursor = Cursor(self.read(variables, held, start), jnp.array([text[-1] for text in held], jnp.int32))
        choice = Choice(*jax.tree.map(np.float32, (config.temperature, config.top_k, config.top_p)))
        candidates = config.top_k and max(64, 2 ** (config.top_k - 1).bit_length())  # few sizes, so few programs
        weights, done = self._stepper.arrange(variables, len(held)), 0
        first = None
        if any(spaces) and self.spaces is not None:
            leading = np.pad(self.spaces, (0, len(self._allowed) - len(self.spaces)))
            first = leading >= np.pad(spaces, (0, len(held) - len(spaces)))[:, None]
        while done != config.max_tokens:
            count = BURST if config.max_tokens < 0 else min(BURST, config.max_tokens - done)
            if window:
                kept = [text[-((window + 1) // 2) :] if len(text) > window else None for text in held]
                if any(kept):
                    cursor = cursor._replace(state=self._restart(variables, cursor.state, kept))
                    held = [new or old for new, old in zip(kept, held, strict=True)]
                count = min(count, window + 1 - max(map(len, held)))
            cursor, burst = self._burst(
                weights, cursor, config.seed, first_row, np.uint32(done), count, choice, first, candidates=candidates
            )
            ids = np.asarray(burst)[:, :count]
            if window:
                held = [text + new for text, new in zip(held, ids.tolist(), strict=True)]
            done += count
            yield ids[: len(prompts)]

    def stream(
        self,
        variables: Variables,
        prompts: Sequence[str],
        config: GenerationConfig,
        start: TextState | None = None,
        first_row: int = 0,
    ) -> Iterator[list[str]]:
        """Yields each prompt's next stretch of text, in whole characters."""
        encoded = [self._tokenizer.encode(prompt).tolist() for prompt in prompts]
        spaces = [self._last_spaces(ids) for ids in encoded]  # which the model is to write, as part of a word
        encoded = [ids[:-1] if count else ids for ids, count in zip(encoded, spaces, strict=True)]
        decoders = [self._tokenizer.decoder() for _ in prompts]
        for decoder, ids in zip(decoders, encoded, strict=True):
            before = [*start.tail, *ids] if start else ids  # a subword's spacing depends on it
            collections.deque(map(decoder, before), maxlen=0)
        stoppers, leads = (
            [Stopper(config.stop, skip=count) for count in spaces],
            [self.after(start, i) for i in encoded],
        )
        for burst in self._counted(variables, leads, config, start, first_row, spaces):
            rows = zip(stoppers, decoders, burst, strict=True)
            yield [self._text(*row) for row in rows]
            if all(stopper.stopped for stopper in stoppers):
                return
        if any(rests := [stopper.finish() for stopper in stoppers]):
            yield rests

    @functools.cached_property
    def spaces(self) -> Int[np.ndarray, " V"] | None:
        """Those that each token begins with, if a token may reach from a prompt into its continuation."""
        return None if self._answers else self._tokenizer.leading_spaces()

    def _counted(
        self,
        variables: Variables,
        prompts: Sequence[Sequence[int]],
        config: GenerationConfig,
        start: TextState | None,
        first_row: int,
        spaces: Sequence[int],
    ) -> Iterator[list[list[int]]]:
        """As `tokens`. A first one that only writes the prompt's `spaces` again does not count against the limit."""
        limit, done, free = config.max_tokens, 0, list[bool]()
        longer = dataclasses.replace(config, max_tokens=limit + (limit > 0 and any(spaces)))
        for burst in self.tokens(variables, prompts, longer, start, first_row, spaces):
            rows = burst.tolist()
            free = free or [0 < count == self._last_spaces(row[:1]) for row, count in zip(rows, spaces, strict=True)]
            yield [row[: limit + more - done] if limit > 0 else row for row, more in zip(rows, free, strict=True)]
            done += burst.shape[1]

    def _last_spaces(self, ids: list[int]) -> int:
        """How many the last token has, if it has nothing else."""
        if not ids or self.spaces is None or not self.spaces[ids[-1]]:
            return 0
        return 0 if self._tokenizer.decode(ids[-1:]).strip(" ") else int(self.spaces[ids[-1]])

    def _text(self, stopper: Stopper, decoder: Decoder, ids: list[int]) -> str:
        if self._end not in ids:
            return stopper.feed("".join(map(decoder, ids)))
        return stopper.feed("".join(map(decoder, ids[: ids.index(self._end)]))) + stopper.finish()

    def generate(
        self, variables: Variables, prompts: Sequence[str], config: GenerationConfig, start: TextState | None = None
    ) -> list[str]:
        """Whole continuations. A request without end gets the default length."""
        if config.max_tokens < 0:
            config = dataclasses.replace(config, max_tokens=GenerationConfig.max_tokens)
        size, texts = reading.rows_at_once(jax.eval_shape(lambda: self._model.initial_state(1))), []
        for first in range(0, len(prompts), size):
            batch = prompts[first : first + size]
            bursts = list(self.stream(variables, batch, config, start, first))
            texts += ["".join(burst[row] for burst in bursts) for row in range(len(batch))]
        return texts

    @functools.cached_property
    def _opening(self) -> list[int]:
        """Stands in for an empty prompt: a line break, since training never shows a bos token."""
        knows_break = "\n" in getattr(self._tokenizer, "chars", "\n")
        return (self._tokenizer.encode("\n").tolist() if knows_break else []) or [int(self._allowed.argmax())]
