"""What the eyes look at: a picture resized to a square, or one at its own resolution and aspect."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Key, UInt8

from bdh.vision import augment
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.foveation import MAX_STRETCH, footprint, gaze_of, glimpse, unwarp
from bdh.vision.saccade.pyramid import Pyramid, build_pyramid, neighbours

_MOST_LEVELS = 31

Sampled = tuple[Float[Array, "P P C"], Float[Array, "2 P"], Float[Array, "2 P"]]  # as in `Glimpses`


class ResizedView(NamedTuple):
    """One image of `vision.image_size`, under burn_dragon's sampler."""

    image: Float[Array, "S S C"]  # in [0, 1]
    pyramid: Pyramid  # normalized

    @classmethod
    def of(cls, image: Float[Array, "S S C"], config: VisionConfig) -> "ResizedView":
        return cls(
            image,
            build_pyramid(
                augment.normalize(image, config.augment), config.mode.pyramid_levels, config.mode.pyramid_mode
            ),
        )

    def overview(self, config: VisionConfig, side: int | None = None) -> Float[Array, "S S C"]:
        return self.image if side is None else jax.image.resize(self.image, (side, side, self.image.shape[2]), "linear")

    def sides(self) -> Float[Array, "2"]:
        return jnp.ones(2)

    def glimpse(self, action: Float[Array, "3"], config: VisionConfig) -> Sampled:
        options, gaze = config.mode, gaze_of(action, config.mode.fovea_radius_scale)
        size, warp = options.glimpse_size, options.warp
        pixels = glimpse(self.pyramid, *gaze, size=size, warp=warp, subsamples=options.subsamples)
        places, spacing = footprint(gaze, size=size, warp=warp, side=len(self.image), levels=options.pyramid_levels)
        return pixels, places, jnp.broadcast_to(spacing, places.shape)


class WholeView(NamedTuple):
    """One picture of any size. A crop only moves the samples, so nothing is resampled before the eyes."""

    mipmap: UInt8[Array, "texels C"]  # from `OwnSize.inputs`
    size: Int[Array, "2"]  # height and width
    crop: augment.Crop
    colour_key: Key[Array, ""] | None = None  # for the changes of colour in training

    def sides(self) -> Float[Array, "2"]:
        """The view's width and height, over the shorter one."""
        pixels = (self.size * self.crop.size)[::-1]
        return pixels / pixels.min()

    def overview(self, config: VisionConfig, side: int | None = None) -> Float[Array, "S S C"]:
        """The view squeezed into a square, in [0, 1]. At `vision.image_size` it is the reconstruction's target."""
        side = side or config.vision.image_size
        places = jnp.broadcast_to((jnp.arange(side) + 0.5) / side, (2, side))
        return self._sample(places, jnp.full((2, side), 1 / side), config)

    def glimpse(self, action: Float[Array, "3"], config: VisionConfig) -> Sampled:
        size, gaze = config.mode.glimpse_size, gaze_of(action, config.mode.fovea_radius_scale)
        steps = np.arange(size, dtype=np.float32) + 0.5
        if config.mode.warp == "warped":
            offset, spacing = unwarp(gaze, steps, size, 1)
        else:
            offset, spacing = gaze.radius * (2 * steps / size - 1), jnp.full(size, 2 * gaze.radius / size)
        scale = 1 / self.sides()[:, None]  # from fractions of the shorter side to fractions of each
        places, spacing = gaze.center[:, None] + scale * offset, scale * spacing
        return augment.normalize(self._sample(places, spacing, config), config.augment), places, spacing

    def _sample(self, places: Float[Array, "2 P"], spacing: Float[Array, "2 P"], config: VisionConfig) -> Array:
        (top, left), (height, width) = self.crop.corner, self.crop.size
        xs, ys = left + width * jnp.where(self.crop.flip, 1 - places[0], places[0]), top + height * places[1]
        stretch = jnp.maximum(spacing[0] * width * self.size[1], spacing[1, :, None] * height * self.size[0])
        pixels = trilinear(self.mipmap, self.size, xs, ys, jnp.log2(stretch / MAX_STRETCH))
        return pixels if self.colour_key is None else augment.recolour(self.colour_key, pixels, config.sharp_augment)


def trilinear(
    mipmap: UInt8[Array, "texels C"],
    size: Int[Array, "2"],
    xs: Float[Array, " X"],
    ys: Float[Array, " Y"],
    level: Float[Array, "Y X"],
) -> Float[Array, "Y X C"]:
    """Samples a grid of fractions, each between the two levels nearest its own. Any picture takes 8 reads a sample."""
    heights, widths = jnp.maximum(size[:, None] >> np.arange(_MOST_LEVELS), 1)
    starts, last = jnp.cumsum(heights * widths) - heights * widths, 31 - jax.lax.clz(size.max())
    level = jnp.clip(level, 0, last)
    finer, numbers, channels = jnp.floor(level).astype(jnp.int32), mipmap.ravel(), mipmap.shape[1]

    def bilinear(index: Int[Array, "Y X"]) -> Float[Array, "C Y X"]:
        (top, bottom, down), (left, right, across) = (
            neighbours(ys[:, None], heights[index]),
            neighbours(xs, widths[index]),
        )

        def read(row: Array, column: Array) -> Array:
            where = (starts[index] + row * widths[index] + column) * channels + np.arange(channels)[:, None, None]
            return numbers.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False).astype(jnp.float32)

        upper, lower = (read(row, left) * (1 - across) + read(row, right) * across for row in (top, bottom))
        return upper + down * (lower - upper)

    # The loop keeps XLA from fusing the warp into every gather and recomputing it there.
    fine, coarse = jax.lax.map(bilinear, jnp.stack([finer, jnp.minimum(finer + 1, last)]))
    return jnp.moveaxis(fine + (level - finer) * (coarse - fine), 0, -1) / 255
