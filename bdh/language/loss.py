"""Cross-entropy that never holds the logits of many tokens over a large vocabulary."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

_LOGITS_AT_ONCE = 1 << 24  # 64 MB


def token_losses(readout: Callable[[Array], Array], v: Array, targets: Array, vocab_size: int) -> Array:
    """Nats (B, T) for features v (B, T, d). Large logits are made a few positions at a time, twice over."""

    def losses(v: Array, targets: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(readout(v), targets)

    rows, length = targets.shape
    positions = max(1, _LOGITS_AT_ONCE // (rows * vocab_size))
    if positions >= length:
        return losses(v, targets)

    def spans(array: Array) -> Array:  # cut along time, since rows may lie on different devices
        padded = jnp.pad(array, [(0, 0), (0, -length % positions)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(rows, -1, positions, *array.shape[2:]).swapaxes(0, 1)

    by_span = jax.lax.map(jax.checkpoint(lambda span: losses(*span)), (spans(v), spans(targets)))
    return by_span.swapaxes(0, 1).reshape(rows, -1)[:, :length]
