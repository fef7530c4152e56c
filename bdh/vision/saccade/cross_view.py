"""`mode.cross_view`: the first eye sees a masked crop, and the others overlapping ones that may show what it lacks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Key

from bdh.vision import augment
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.views import ResizedView, Sampled


class CrossView(NamedTuple):
    image: Float[Array, "S S C"]  # the first eye's crop, unmasked: the target
    hidden: Bool[Array, "S S 1"]
    eyes: tuple[ResizedView, ...]
    shifts: Float[Array, "E 2"]  # of each crop from the first, as x and y in fractions of it

    @classmethod
    def of(
        cls, key: Key[Array, ""], image: Float[Array, "H W C"], aspect: Array, config: VisionConfig, train: bool
    ) -> "CrossView":
        options, side, grid = config.mode, config.vision.image_size, config.cell_grid
        crop_key, mask_key, colour_key, *keys = jax.random.split(key, 2 + options.num_eyes)
        first = augment.random_crop(crop_key, aspect if train else jnp.ones(()), config.augment)
        crops = [first, *(augment.overlapping(key, first, options.min_overlap) for key in keys)]
        images = [augment.resample(image, crop, side) for crop in crops]
        images = [augment.recolour(colour_key, each, config.augment) for each in images] if train else images

        cells = jax.random.bernoulli(mask_key, options.mask_ratio, (grid, grid, 1))
        hidden = cells.repeat(options.cell_size, 0).repeat(options.cell_size, 1)[:side, :side]
        masked = jnp.where(hidden, augment.denormalize(jnp.zeros(image.shape[-1]), config.augment), images[0])
        shifts = jnp.stack([(crop.corner - first.corner) / first.size for crop in crops])[:, ::-1]
        shifts = shifts.at[:, 0].multiply(jnp.where(first.flip, -1, 1))
        return cls(images[0], hidden, tuple(ResizedView.of(each, config) for each in [masked, *images[1:]]), shifts)

    def overview(self, config: VisionConfig) -> Float[Array, "S S C"]:
        return self.image

    def glimpse(self, eye: int, action: Float[Array, "3"], config: VisionConfig) -> Sampled:
        """The samples' places are in the target's frame, so that all eyes write one memory."""
        pixels, places, spacing = self.eyes[eye].glimpse(action, config)
        return pixels, places + self.shifts[eye, :, None], spacing
