"""Cross-entropy that never holds the logits of many tokens over a large vocabulary."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.language.model import CallOptions, TokenModel

_LOGITS_AT_ONCE = 1 << 24  # 64 MB


class Predictions(NamedTuple):
    losses: Float[Array, "B T"]  # nats at each target
    correct: Bool[Array, "B T"]  # whether it was the likeliest token


def _judged(logits: Float[Array, "B T V"], targets: Int[Array, "B T"]) -> Predictions:
    return Predictions(optax.softmax_cross_entropy_with_integer_labels(logits, targets), logits.argmax(-1) == targets)


def predict(
    model: TokenModel,
    tokens: Int[Array, "B T"],
    targets: Int[Array, "B T"],
    state: PyTree,
    **options: Unpack[CallOptions],
) -> tuple[Predictions, PyTree]:
    """How well a bound model predicts each target, and its state after the tokens."""
    if type(model).__call__ is not TokenModel.__call__:  # a subclass's call need not be features, then readout
        logits, state = model(tokens, state, **options)
        return _judged(logits, targets), state
    v, state = model.features(tokens, state, **options)
    unbound, variables = model.unbind()  # a bound module's submodules may not run under the loop's trace

    def readout(v: Array) -> Array:
        return unbound.bind(variables).readout(v)

    return predictions(readout, v, targets, model.config.vocab_size or 256), state


def predictions(
    readout: Callable[[Array], Array], v: Float[Array, "B T d"], targets: Int[Array, "B T"], vocab_size: int
) -> Predictions:
    """Large logits are made a few positions at a time, twice over."""

    def judge(v: Array, targets: Array) -> Predictions:
        return _judged(readout(v), targets)

    rows, length = targets.shape
    positions = max(1, _LOGITS_AT_ONCE // (rows * vocab_size))
    if positions >= length:
        return judge(v, targets)

    def spans(array: Array) -> Array:  # cut along time, since rows may lie on different devices
        padded = jnp.pad(array, [(0, 0), (0, -length % positions)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(rows, -1, positions, *array.shape[2:]).swapaxes(0, 1)

    by_span = jax.lax.map(jax.checkpoint(lambda span: judge(*span)), (spans(v), spans(targets)))
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1).reshape(rows, -1)[:, :length], by_span)
