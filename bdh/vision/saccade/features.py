"""The `features` memory: a pyramid of feature grids, which all eyes read and write around their gaze."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bdh.layer import kernels
from bdh.layer.kernels import layer_norm
from bdh.vision import stem
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.embedding import CellDecoder, GazeEmbedding, PatchEmbedding, eye_rows, soft_norm
from bdh.vision.saccade.types import Decoder, GlimpseMemory, Glimpses, State, Update
from bdh.vision.stem import Dense

_LEVEL_WIDTH = 0.5  # the deviation of a token's preference for a level, in octaves


class Writes(NamedTuple):
    weights: Float[Array, "*K R tokens cells"]
    values: Float[Array, "*K R tokens d"]


def grid_sides(config: VisionConfig) -> list[int]:
    """Cells a side at each level, from the finest on. The memory holds all levels' cells along one axis."""
    return sorted({-(-config.cell_grid // 2**level) for level in range(config.mode.pyramid_levels)}, reverse=True)


def cell_weights(seen: Glimpses, patch: int, sides: list[int]) -> Float[Array, "R E*T cells"]:
    """A Gaussian around each token's place, times a preference for the level whose cells are its size. Sums to 1."""
    rollouts, eyes, _, size = seen.coordinates.shape
    by_token = (rollouts, eyes, 2, size // patch, patch)
    places, extents = seen.coordinates.reshape(by_token).mean(-1), seen.spacing.reshape(by_token).sum(-1)
    octaves = jnp.log2(extents[:, :, 1, :, None] * extents[:, :, 0, None, :]) / 2
    preference = jax.nn.softmax(-0.5 * jnp.square((octaves[..., None] + np.log2(sides)) / _LEVEL_WIDTH))
    levels = []
    for level, side in enumerate(sides):
        distance = ((np.arange(side) + 0.5) / side - places[..., None]) / jnp.maximum(extents, 1 / side)[..., None]
        across, down = jnp.unstack(jax.nn.softmax(-2 * jnp.square(distance)), axis=2)
        weights = jnp.einsum("reij,reiy,rejx->reijyx", preference[..., level], down, across)
        levels.append(weights.reshape(rollouts, -1, side**2))
    return jnp.concatenate(levels, -1)


class FeatureMemory(GlimpseMemory):
    @nn.nowrap
    def empty(self, rollouts: int, glimpses: int) -> Float[Array, "R cells d"]:
        width = self.config.mode.memory_dim or self.config.vision.embed_dim
        return jnp.zeros((rollouts, sum(side**2 for side in grid_sides(self.config)), width))

    @nn.compact
    def __call__(self, state: State, seen: Glimpses, *, rows: Int[Array, " R"], train: bool) -> Update:
        vision, options, grids = self.config.vision, self.config.mode, soft_norm(state.memory)
        width, dtype, (rollouts, eyes) = vision.embed_dim, vision.dtype, seen.pixels.shape[:2]
        weights = cell_weights(seen, options.glimpse_patch_size, grid_sides(self.config))
        gaze, grid = GazeEmbedding(self.config, name="gaze")(seen.actions), options.glimpse_grid

        patches = PatchEmbedding(self.config, width, name="patches")(seen.pixels)
        tokens = patches + stem.LearnedPositions(grid, width)(grid, grid).reshape(-1, width) + gaze[:, :, None]
        tokens += 0.5 * Dense(width, dtype, name="read")(weights @ grids).reshape(tokens.shape)

        # The summary reads every cell, with its place, and so also learns where no eye has been.
        places = self.param("cells", nn.initializers.normal(1.0), grids.shape[1:])
        whole = Dense(width, dtype, name="read_all")(layer_norm(kernels.relu(grids + places).mean(1)))
        glimpse = Dense(width, dtype, name="glimpse")(kernels.relu(patches).reshape(rollouts, eyes, -1))
        summary = state.summary + 0.5 * whole[:, None] + glimpse + gaze

        v = self._rounds(layer_norm(jnp.concatenate([summary[:, :, None], tokens], 2)), rows, train)
        values = Dense(grids.shape[-1], dtype, name="write")(v[:, :, 1:]).reshape(rollouts, -1, grids.shape[-1])
        after = state.memory + weights.swapaxes(1, 2) @ values
        return Update(v[:, :, 0], after, v[:, :, 1:], Writes(weights, values))

    @nn.nowrap
    def _rounds(self, v: Float[Array, "R E 1+T d"], rows: Int[Array, " R"], train: bool) -> Float[Array, "R E 1+T d"]:
        """Each eye's own rounds, and then those of all eyes together."""
        options, (_, eyes, _, width) = self.config.mode, v.shape
        singly = bool(options.eye_sync or options.cross_eye_steps)
        layer = self.config.vision.layer(1 if singly else options.inner_steps)

        def rounds(v: Array, first_round: int, rows: Array, first: Array = v) -> Array:
            own, inputs = (each.reshape(len(rows), -1, width) for each in (v, first))
            return layer(own, train=train, rows=rows, inputs=inputs, first_round=first_round)[0].reshape(v.shape)

        for round in range(options.inner_steps if singly else 1):
            v = rounds(v, round, eye_rows(rows, eyes))
            if options.eye_sync:
                v = v.at[:, :, 0].add(options.eye_sync * (v[:, :, 0].mean(1, keepdims=True) - v[:, :, 0]))
        for round in range(options.cross_eye_steps):
            v = rounds(v, options.inner_steps + round, rows)
        return v


class FeatureDecoder(Decoder):
    """Sums the levels at the finest one's cells."""

    @nn.compact
    def __call__(self, written: Writes, summary: Float[Array, "R d"]) -> Float[Array, "R C S S"]:
        sides, grids = grid_sides(self.config), soft_norm(jnp.einsum("krtc,krtd->rcd", *written))
        cells = jnp.zeros((len(grids), sides[0], sides[0], grids.shape[-1]))
        for side, level in zip(sides, jnp.split(grids, np.cumsum(np.square(sides))[:-1], 1), strict=True):
            level = Dense(grids.shape[-1], self.config.vision.dtype)(level).reshape(len(grids), side, side, -1)
            cells += jax.image.resize(level, cells.shape, "linear") / len(sides)
        return CellDecoder(self.config, name="cells")(cells, summary)
