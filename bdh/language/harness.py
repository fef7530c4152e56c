"""The adapter for EleutherAI's lm-evaluation-harness."""

import collections
import json
from collections.abc import Sequence
from typing import Any, TypeVar

from bdh.errors import Error, import_extra
from bdh.language.trained import LanguageModel
from bdh.logs import log_once

_MAX_TOKENS = 256  # the harness's own default

T = TypeVar("T")


def _split(context: str, continuation: str) -> tuple[str, str]:
    """A subword begins with its space, so one at the end of the context moves over, as for the harness's models."""
    kept = context.rstrip()
    return (kept, context[len(kept) :] + continuation) if kept else (context, continuation)


def _generation(given: dict[str, Any]) -> dict[str, Any]:
    """The harness's keywords in ours. It is greedy unless it asks to sample."""
    given, until = dict(given), given.get("until") or []
    lengths = [given.pop(name) for name in ("max_gen_toks", "max_new_tokens", "max_tokens") if name in given]
    sampling = given.get("do_sample", bool(given.get("temperature")))
    for name in given.keys() - {"until", "do_sample", "temperature", "top_k", "top_p"}:
        log_once(f"The harness's generation option {name} is ignored")
    return {
        "max_tokens": int(lengths[0]) if lengths else _MAX_TOKENS,
        "stop": [stop for stop in ([until] if isinstance(until, str) else until) if stop],
        "temperature": given.get("temperature", 1.0) if sampling else 0,
        "top_k": given.get("top_k") or None,
        "top_p": given.get("top_p"),
    }


class _Adapter:
    cache_hook: Any  # from the harness's base class

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        self._lm = lm

    def _cached(self, kind: str, requests: Sequence[Any], results: list[T]) -> list[T]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results

    def _scores(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """An empty continuation is certain."""
        asked = [(context, text) for context, text in pairs if text]
        scores = iter(self._lm.score([text for _, text in asked], [context for context, _ in asked]))
        found = (next(scores) if text else None for _, text in pairs)
        return [(0.0, True) if each is None else (-float(each.losses.sum(dtype=float)), each.greedy) for each in found]

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return self._cached("loglikelihood", requests, self._scores([_split(*each.args[:2]) for each in requests]))

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """The state carries through a text of any length, so it needs no windows."""
        totals = [total for total, _ in self._scores([("", request.args[0]) for request in requests])]
        return self._cached("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike, answers = collections.defaultdict(list), dict[int, str]()
        for index, request in enumerate(requests):
            alike[json.dumps(_generation(request.args[1]))].append(index)
        for options, indices in alike.items():
            prompts = [requests[index].args[0] for index in indices]
            texts = self._lm.generate(prompts, **json.loads(options))
            answers |= {index: text[len(prompt) :] for index, prompt, text in zip(indices, prompts, texts, strict=True)}
        return self._cached("generate_until", requests, [answers[index] for index in range(len(requests))])


def harness_model(lm: LanguageModel) -> Any:
    """Wraps a language model for EleutherAI's lm-evaluation-harness. It needs the `lm-eval` extra.

    Args:
        lm: a language run from `bdh.load`.

    Returns:
        An `lm_eval.api.model.LM`, to pass as `lm_eval.simple_evaluate(model=...)`.

    Example:
        >>> import bdh, types
        >>> request = types.SimpleNamespace(args=("3 dragons", " hatch"))
        >>> [(log_probability, greedy)] = harness_model(bdh.load("run")).loglikelihood([request])
        >>> log_probability < 0
        True
    """
    if not isinstance(lm, LanguageModel):
        raise Error(f"harness_model takes a language run from bdh.load, not a {type(lm).__name__}")
    base = import_extra("lm_eval.api.model", "lm-eval", "harness_model").LM
    return type("BDH", (_Adapter, base), {})(lm)
