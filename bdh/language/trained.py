"""A trained language model, ready to use."""

import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import jax
import numpy as np

from bdh.config import in_effect, to_dict
from bdh.config.layers import Source, nest, report_unused, resolve
from bdh.errors import Error
from bdh.language import reading
from bdh.language.architectures import make_model
from bdh.language.config import LanguageConfig
from bdh.language.reading import TextState
from bdh.language.sampling import GenerationConfig, Sampler
from bdh.language.scoring import Score, Scorer
from bdh.language.tokenizers import TokenIds, Tokenizer
from bdh.layer.edits import Edit, with_edit
from bdh.training.run_folder import PathLike
from bdh.training.task import Variables, describe


def _texts(given: object, name: str) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if strangers := [text for text in texts if not isinstance(text, str)]:
        raise Error(f"{name} must be a string or a list of strings, not {type(strangers[0]).__name__}")
    return list(map(str, texts))


class LanguageModel:
    """What `bdh.load` returns for a language run: `model`, `variables`, `tokenizer` and `step`."""

    def __init__(self, config: LanguageConfig, variables: Variables, tokenizer: Tokenizer, step: int) -> None:
        embed = variables["params"].get("embed")  # a subclass may have another embedding
        vocab_size = len(embed) if hasattr(embed, "shape") else config.model.vocab_size or tokenizer.vocab_size
        if tokenizer.vocab_size > vocab_size:
            raise Error(f"vocab.json has {tokenizer.vocab_size} tokens, but the weights have {vocab_size}")
        self.model = make_model(config.model, vocab_size, config.training.block_size)
        self.variables, self.tokenizer, self.step = jax.device_put(variables), tokenizer, step
        self._config, self._digested = config, (list[object](), "")
        self._sampler = Sampler(self.model, tokenizer, config.dataset.marks_ends, config.dataset.has_answers)
        self._scorer = Scorer(self.model, tokenizer)

    def __repr__(self) -> str:
        return describe(f"{type(self.model).__name__} language", self.variables, self.step)

    @property
    def _digest(self) -> str:
        """Of the present weights, which the user may have replaced."""
        leaves = jax.tree.leaves(self.variables)
        if len(leaves) != len(self._digested[0]) or not all(map(operator.is_, leaves, self._digested[0])):
            content = hashlib.blake2b(digest_size=16)
            for leaf in leaves:
                content.update(np.asarray(leaf).tobytes())
            self._digested = leaves, content.hexdigest()
        return self._digested[1]

    def _checked(self, state: TextState | None) -> TextState | None:
        if state is not None and not (isinstance(state, TextState) and state.model == self._digest):
            raise Error("state must come from this model's read or load_state")
        return state

    def _options(self, max_tokens: int | None, changes: dict[str, object], state: TextState | None) -> GenerationConfig:
        changes = changes if max_tokens is None else {**changes, "max_tokens": max_tokens}
        defaults = to_dict(self._config.generation) | ({} if self._checked(state) is None else {"prompt": ""})
        defaults["max_tokens"] = defaults["max_tokens"] or GenerationConfig.max_tokens  # 0 only spared the run a sample
        report_unused(options := resolve(GenerationConfig, [Source("", defaults), Source("", nest(changes))]))
        return in_effect(options)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: str | None = None,
        max_tokens: int | None = None,
        *,
        state: TextState | None = None,
        edit: Edit | None = None,
        **options: object,
    ) -> str: ...
    @overload
    def generate(
        self,
        prompt: Sequence[str],
        max_tokens: int | None = None,
        *,
        state: TextState | None = None,
        edit: Edit | None = None,
        **options: object,
    ) -> list[str]: ...
    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        max_tokens: int | None = None,
        *,
        state: TextState | None = None,
        edit: Edit | None = None,
        **options: object,
    ) -> str | list[str]:
        """Samples text.

        Args:
            prompt: the text to continue, or a list of those, of any length.
            max_tokens: how many tokens to add, at most.
            state: from `read`; each prompt follows the text that was read.
            edit: `edit(name, round, values)` returns what is to stand for "x" or "y" (B, T, n) in that round.
            **options: keys of the `generation` table, such as `stop`, a list of strings before the first of which
                the continuation ends. For all arguments, the run's own values are the defaults.

        Returns:
            The prompt followed by its continuation, or a list of those.

        Example:
            >>> import bdh
            >>> len(bdh.load("run").generate("3 dragons", max_tokens=5, temperature=0))
            14
        """
        config = self._options(max_tokens, options, state)
        prompt = config.prompt if prompt is None else prompt
        prompts = _texts(prompt, "prompt")
        continuations = self._sampler.generate(with_edit(self.variables, edit), prompts, config, state)
        texts = [before + after for before, after in zip(prompts, continuations, strict=True)]
        return texts[0] if isinstance(prompt, str) else texts

    def stream(
        self,
        prompt: str | None = None,
        max_tokens: int | None = None,
        *,
        state: TextState | None = None,
        edit: Edit | None = None,
        **options: object,
    ) -> Iterator[str]:
        """Samples text, and gives it as it comes.

        Args:
            prompt: the text to continue.
            max_tokens: how many tokens to add; a negative number for no end.
            state: from `read`; the prompt follows the text that was read.
            edit: `edit(name, round, values)` returns what is to stand for "x" or "y" (B, T, n) in that round.
            **options: keys of the `generation` table.

        Yields:
            The same text as `generate`, piece by piece, the prompt first.

        Example:
            >>> import bdh
            >>> next(bdh.load("run").stream("3 dragons", max_tokens=-1))
            '3 dragons'
        """
        config = self._options(max_tokens, options, state)
        prompt = config.prompt if prompt is None else prompt
        pieces = self._sampler.stream(with_edit(self.variables, edit), [prompt], config, state)
        first = list(itertools.islice(pieces, 1))  # so that any warning comes before the text
        yield prompt
        for [piece] in itertools.chain(first, pieces):
            yield piece

    def read(self, text: str, *, state: TextState | None = None, edit: Edit | None = None) -> TextState:
        """Reads a text once, so that `generate`, `stream` and `score` can go on from it any number of times.

        Args:
            text: of any length. It is tokenized by itself, so with subwords, end it where a word ends.
            state: from an earlier `read`, to go on from.
            edit: `edit(name, round, values)` returns what is to stand for "x" or "y" (B, T, n) in that round.

        Returns:
            A state of a fixed size, with its `rho`, and the methods `replace` and `save`.

        Example:
            >>> import bdh
            >>> lm = bdh.load("run")
            >>> state = lm.read("3 dragons")
            >>> lm.score(" hatch", state=state).losses.shape
            (6,)
        """
        if not isinstance(text, str):
            raise Error(f"read takes one string, not {type(text).__name__}")
        ids = self._sampler.after(self._checked(state), self.tokenizer.encode(text).tolist())
        tail = (*(state.tail[:-1] if state else ()), *ids)[-reading.TAIL :]
        return TextState.of(self._sampler.read(with_edit(self.variables, edit), [ids], state), tail, self._digest)

    def load_state(self, path: PathLike) -> TextState:
        """Opens a saved state.

        Args:
            path: a file that a state of these same weights was saved to.

        Returns:
            The state.

        Example:
            >>> import bdh
            >>> lm = bdh.load("run")
            >>> lm.read("3 dragons").save("read.safetensors")
            >>> len(lm.generate(max_tokens=5, state=lm.load_state("read.safetensors")))
            5
        """
        return reading.load_state(path, jax.eval_shape(lambda: self.model.initial_state(1)), self._digest)

    @overload
    def score(  # type: ignore[overload-overlap]
        self, text: str, context: str | None = None, *, state: TextState | None = None, edit: Edit | None = None
    ) -> Score: ...
    @overload
    def score(
        self,
        text: Sequence[str],
        context: str | Sequence[str] | None = None,
        *,
        state: TextState | None = None,
        edit: Edit | None = None,
    ) -> list[Score]: ...
    def score(
        self,
        text: str | Sequence[str],
        context: str | Sequence[str] | None = None,
        *,
        state: TextState | None = None,
        edit: Edit | None = None,
    ) -> Score | list[Score]:
        """Reads texts in one pass, carrying the state throughout. Lists are batched.

        Args:
            text: what is scored, of any length; or a list of those.
            context: what comes before it and is not scored; or a list of those. An empty one stands for a line
                break. The two are tokenized together, and a subword that reaches into the text is scored.
            state: from `read`; the context and the text follow what was read.
            edit: `edit(name, round, values)` returns what is to stand for "x" or "y" (B, T, n) in that round.

        Returns:
            The text's `loss`, `bits_per_byte`, `perplexity` and its tokens' `losses`; a list, if either argument
            is one. Without a context or a state, the first token is left out, since nothing predicts it.

        Example:
            >>> import bdh
            >>> lm = bdh.load("run")
            >>> lm.score("3 dragons").losses.shape
            (8,)
            >>> [len(each.losses) for each in lm.score([" dragons", " eggs"], context="3")]
            [8, 5]
        """
        texts, contexts = _texts(text, "text"), _texts("" if context is None else context, "context")
        one_text, one_context = isinstance(text, str), context is None or isinstance(context, str)
        count = len(contexts if one_text else texts)
        texts, contexts = texts * (count if one_text else 1), contexts * (count if one_context else 1)
        if len(texts) != len(contexts):
            raise Error(f"there are {len(texts)} texts but {len(contexts)} contexts; give one context, or one for each")
        bare, rows, counted = context is None and self._checked(state) is None, [], []
        for before, scored in zip(contexts, texts, strict=True):
            head, ids = self._encoded(before, scored)
            if len(ids) < 1 + bare:
                raise Error(f"scoring needs a text of at least {'two tokens' if bare else 'one token'}, not {len(ids)}")
            lead = [] if bare else self._sampler.after(self._checked(state), head.tolist())
            rows.append(np.append(np.array(lead, np.int32), ids))
            counted.append(len(ids) - bare)
        memory = state.memory if state else self.model.initial_state(1)
        scores = self._scorer.scores(with_edit(self.variables, edit), rows, counted, memory)
        return scores[0] if one_text and one_context else scores

    def _encoded(self, context: str, text: str) -> tuple[TokenIds, TokenIds]:
        head = self.tokenizer.encode(context)
        if self._sampler.spaces is None or not text:
            return head, self.tokenizer.encode_pieces([text])[0].astype(np.int32)
        ids = self.tokenizer.encode_pieces([context + text])[0]
        common = min(len(head), len(ids))
        shared = int(np.append(head[:common] != ids[:common], True).argmax())
        return ids[:shared], ids[shared:]
