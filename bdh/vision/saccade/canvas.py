"""The `canvas` memory: every sample of every glimpse, written where it was taken.

Only the decoder reads it. The gaze and the class come from a recurrent summary. Images here have channels first, so
that the long axes are the ones a CPU vectorizes.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bdh.layer import kernels
from bdh.layer.kernels import layer_norm
from bdh.vision import stem
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.embedding import eye_rows
from bdh.vision.saccade.types import Decoder, GlimpseMemory, Glimpses, State, Update
from bdh.vision.stem import Dense

_PRIOR = 1e-5  # the weight of the mean colour, which shows where no glimpse has been
_CELL = 4  # pixels a side that the decoder sees together
_SAMPLE_FEATURES = 13  # learned from each sample's colour alone, so that a shape is the same in any hue


class LastGlimpse(NamedTuple):
    """What the gaze points into."""

    tokens: Float[Array, "R E T d"]
    pixels: Float[Array, "R E P P C"]
    coordinates: Float[Array, "R E 2 P"]


class Samples(NamedTuple):
    values: Float[Array, "*K R E P P C+1"]  # colours times their confidence, then the confidence
    coordinates: Float[Array, "*K R E 2 P"]
    spacing: Float[Array, "*K R E 2 P"]


class Retina(nn.Module):
    """Embeds a glimpse with where and how wide it was, and runs the layer over the summary and its tokens."""

    config: VisionConfig

    @nn.compact
    def __call__(self, state: State, seen: Glimpses, *, rows: Array, train: bool) -> Float[Array, "R E 1+T d"]:
        vision, options = self.config.vision, self.config.mode
        width, patch = vision.embed_dim, options.glimpse_patch_size
        dense, flat = functools.partial(Dense, dtype=vision.dtype), seen.pixels.reshape(-1, *seen.pixels.shape[2:])
        gaze = dense(width)(4 * jnp.clip(seen.actions, 0, 1).reshape(-1, 3) - 2)

        flat = jnp.concatenate([flat, kernels.relu(dense(_SAMPLE_FEATURES)(flat))], -1)
        tokens = dense(width)(kernels.relu(dense(width)(stem.patchify(flat, patch))))
        tokens += stem.LearnedPositions(tokens.shape[1], width)(*tokens.shape[1:3]) + 0.2 * gaze[:, None, None]
        whole = dense(width)(kernels.relu(dense(2 * width)(flat.reshape(len(flat), -1))))
        summary = state.summary.reshape(-1, width) + whole + 0.2 * gaze
        v = layer_norm(jnp.concatenate([summary[:, None], tokens.reshape(len(flat), -1, width)], 1))
        v, _ = vision.layer(options.inner_steps)(v, train=train, rows=eye_rows(rows, options.num_eyes))
        return v.reshape(*seen.pixels.shape[:2], -1, width)


class CanvasMemory(GlimpseMemory):
    @nn.nowrap
    def empty(self, rollouts: int, glimpses: int) -> LastGlimpse:
        """As after a blank glimpse that covers the image evenly."""
        vision, options = self.config.vision, self.config.mode
        size, lead = options.glimpse_size, (rollouts, options.num_eyes)
        return LastGlimpse(
            tokens=jnp.zeros((*lead, options.glimpse_grid**2, vision.embed_dim)),
            pixels=jnp.zeros((*lead, size, size, vision.in_channels)),
            coordinates=jnp.broadcast_to((jnp.arange(size) + 0.5) / size, (*lead, 2, size)),
        )

    @nn.compact
    def __call__(self, state: State, seen: Glimpses, *, rows: Int[Array, " R"], train: bool) -> Update:
        vision, options = self.config.vision, self.config.mode
        v = Retina(self.config, name="retina")(state, seen, rows=rows, train=train)
        tokens, patch, grid = v[:, :, 1:], options.glimpse_patch_size, options.glimpse_grid
        outputs = Dense(patch**2 * (vision.in_channels + 1), vision.dtype, nn.initializers.zeros, name="write")(tokens)
        outputs = stem.unpatchify(outputs.reshape(-1, grid, grid, outputs.shape[-1]), patch)
        outputs = outputs.reshape(*seen.pixels.shape[:4], -1)
        confidence = jnp.exp(3 * jnp.tanh(outputs[..., -1] / 3))
        colours = jnp.unstack(seen.pixels + 0.25 * outputs[..., :-1], axis=-1)
        values = jnp.stack([*(colour * confidence for colour in colours), confidence], -1)
        last = LastGlimpse(tokens, seen.pixels, seen.coordinates)
        return Update(v[:, :, 0], last, tokens, Samples(values, seen.coordinates, seen.spacing))


def write(samples: Samples, side: int) -> Float[Array, "R C+1 S S"]:
    """The canvas: a Gaussian spot a sample, as wide as their spacing, the heavier the narrower.

    A glimpse's samples form a grid and writing is a sum, so all glimpses take two products and no scatter.
    """
    width = jnp.maximum(samples.spacing * side, 1)[..., None]
    distance = (jnp.arange(side) + 0.5 - samples.coordinates[..., None] * side) / (0.5 * width)
    spots = jnp.exp(-0.5 * distance**2) / width**2  # (K, R, E, 2, P, S)
    by_row = jnp.einsum("kreijc,kreiy->rkejcy", samples.values, spots[..., 1, :, :])
    return jnp.einsum("rkejcy,krejx->rcyx", by_row, spots[..., 0, :, :])


class CanvasDecoder(Decoder):
    """The canvas's weighted mean, corrected cell by cell in the light of how well each cell was seen."""

    @nn.compact
    def __call__(self, written: Samples, summary: Float[Array, "R d"]) -> Float[Array, "R C S S"]:
        side, dtype = self.config.vision.image_size, self.config.vision.dtype
        canvas = write(written, side)
        rows, weight = len(canvas), canvas[:, -1] + _PRIOR
        mean = jnp.stack([canvas[:, channel] / weight for channel in range(canvas.shape[1] - 1)], 1)
        count, spare = -(-side // _CELL), -side % _CELL
        padded = jnp.pad(mean, [(0, 0), (0, 0), (0, spare), (0, spare)])
        cells = padded.reshape(rows, -1, count, _CELL, count, _CELL).transpose(0, 2, 4, 1, 3, 5)
        seen = jnp.log(weight[:, ::_CELL, ::_CELL, None]) / 4 + 1
        hidden = Dense(16, dtype)(cells.reshape(rows, count, count, -1)) + seen * self.param(
            "seen", nn.initializers.normal(1.0), (16,)
        )
        correction = Dense(_CELL**2 * mean.shape[1], dtype, nn.initializers.zeros)(kernels.relu(hidden))
        correction = correction.reshape(cells.shape).transpose(0, 3, 1, 4, 2, 5).reshape(padded.shape)
        return mean + correction[..., :side, :side]
