"""What passes between the parts of the saccade model.

Axes: B images, G rollouts of each, R = B·G with an image's rollouts adjacent, K glimpses, E eyes, P samples a side of
a glimpse, T tokens of it, and S pixels a side of a reconstruction.
"""

from typing import NamedTuple

import flax.linen as nn
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.vision.config import VisionConfig

Actions = Float[Array, "R E 3"]  # x, y and width, each in [0, 1] once clamped


class Glimpses(NamedTuple):
    """One of each eye."""

    pixels: Float[Array, "R E P P C"]  # normalized
    coordinates: Float[Array, "R E 2 P"]  # the x and y of the samples, in fractions of the view
    spacing: Float[Array, "R E 2 P"]  # how far apart they are, likewise
    actions: Actions


class State(NamedTuple):
    """What one glimpse leaves for the next."""

    summary: Float[Array, "R E d"]  # from which the gaze and the class are read
    actions: Actions  # where the eyes are
    memory: PyTree


class Update(NamedTuple):
    """What a memory makes of one glimpse of each eye."""

    summary: Float[Array, "R E d"]
    memory: PyTree
    tokens: Float[Array, "R E T d"]
    written: PyTree  # a named tuple whose `values` were added to the memory; the decoder sums them over glimpses


class Look(NamedTuple):
    """Each of K glimpses at B images. With several eyes, the first three fields have an axis for them after K."""

    centers: Float[np.ndarray, "B K *E 2"]  # x and y, in fractions of the picture's width and height
    sigmas: Float[np.ndarray, "B K *E"]  # the fovea's width, as a fraction of the shorter side
    glimpses: Float[np.ndarray, "B K *E P P C"]  # in [0, 1]
    logits: Float[np.ndarray, "B K classes"] | None  # None if it was trained without classes
    reconstructions: Float[np.ndarray, "B K S S C"] | None  # in [0, 1]; None if mode.pixel_weight was 0
    taken: Bool[np.ndarray, "B K"]  # false once the model has stopped; the other fields then repeat its last glimpse


class GlimpseMemory(nn.Module):
    """One value of `mode.memory`: how a glimpse is embedded, what it reads, and what it writes."""

    config: VisionConfig

    @nn.nowrap
    def empty(self, rollouts: int, glimpses: int) -> PyTree:
        raise NotImplementedError

    def __call__(self, state: State, seen: Glimpses, *, rows: Int[Array, " R"], train: bool) -> Update:
        """`rows` numbers the rollouts in the global batch, for dropout."""
        raise NotImplementedError


class Decoder(nn.Module):
    """From a memory to pixels."""

    config: VisionConfig

    def __call__(self, written: PyTree, summary: Float[Array, "R d"]) -> Float[Array, "R C S S"]:
        """`written` leads with K. The result is normalized."""
        raise NotImplementedError
