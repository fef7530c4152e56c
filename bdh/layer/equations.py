"""The BDH layer. Training, sampling, scoring, analysis and vision all run this one function.

A `Path` decides how arrays are laid out and multiplied, and how many heads go at once. It never
decides what is computed, so an edit here changes every use of the model.
"""

import abc
from collections.abc import Callable
from typing import Literal, NamedTuple

from jax import Array
from jaxtyping import Float, PyTree

from bdh.layer import numerics
from bdh.layer.types import LayerOutput, Noise, Settings, Weights


def layer(
    path: "Path", weights: Weights, v: Float[Array, "*tokens d"], state: PyTree, noise: Noise | None
) -> LayerOutput:
    """One layer: v and the memory's state to their next values."""
    activation, layer_norm, threshold = path.activation, path.layer_norm, path.settings.options.relu_threshold

    def through(heads: Heads) -> HeadsOutput:
        x = path.watch("x", activation(heads.encoder(v) - threshold))
        a, state = heads.memory(x, v)  # the only step that looks across tokens
        y = path.watch("y", heads.dropout(activation(heads.encoder_v(layer_norm(a), x) - threshold) * x))
        return HeadsOutput(heads.decoder(y), state, x, y)

    update, state, firing = path.sum_over_heads(through, weights, state, noise)
    return LayerOutput(layer_norm(v + layer_norm(update)), state, firing)


class Heads(NamedTuple):
    """The operations of one head, or of several side by side. The last axis of x and y is a head's neurons."""

    encoder: Callable[[Array], Array]  # v · encoder
    memory: Callable[[Array, Array], tuple[Array, PyTree]]  # x and v, to a and the next state
    encoder_v: Callable[[Array, Array], Array]  # a · encoder_v. Given x, it may leave out the neurons where that is 0.
    dropout: Callable[[Array], Array]
    decoder: Callable[[Array], Array]  # y · decoder, summed over these heads


class HeadsOutput(NamedTuple):
    update: Array
    state: PyTree
    x: Array
    y: Array


class Path(abc.ABC):
    """One way to evaluate `layer`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def activation(self, drive: Array) -> Array:
        return self.settings.activation(drive)

    def layer_norm(self, x: Array) -> Array:
        return numerics.layer_norm(x)

    def watch(self, name: Literal["x", "y"], values: Array) -> Array:
        """Where activations can be recorded or changed."""
        return values

    @abc.abstractmethod
    def sum_over_heads(
        self, through: Callable[[Heads], HeadsOutput], weights: Weights, state: PyTree, noise: Noise | None
    ) -> LayerOutput:
        """Calls `through` on all heads, together or in turn. The `v` that it returns is the sum of their updates."""
