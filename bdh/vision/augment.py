"""Augmentation, on the device. Each function takes one image (H, W, C) in [0, 1]; `vmap` makes batches."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bdh.config import NON_NEGATIVE, POSITIVE, PROBABILITY, Check, Options, Unused, option
from bdh.errors import Error

SCALE = Check(lambda x: 0 < x <= 1, "in (0, 1]")

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]], np.float32)
_HIGHEST = jax.lax.Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class AugmentConfig(Options):
    prefix = "augment."

    resize_short: int | None = option(
        None, "Validation resizes the short side to this and crops the centre; image_size by default.", POSITIVE
    )
    min_scale: float = option(0.08, "The smallest share of the image's area in a crop.", SCALE)
    max_scale: float = option(1.0, "The largest.", SCALE)
    max_aspect: float = option(4 / 3, "Crops range from 1/this to this.", Check(lambda x: x >= 1, ">= 1"))
    flip_prob: float = option(0.5, "Mirror left to right.", PROBABILITY)
    color_jitter_prob: float = option(0.0, "Change brightness, contrast, saturation and hue.", PROBABILITY)
    brightness: float = option(0.4, "The factor lies within 1 ± this.", NON_NEGATIVE)
    contrast: float = option(0.4, "The factor lies within 1 ± this.", NON_NEGATIVE)
    saturation: float = option(0.2, "The factor lies within 1 ± this.", NON_NEGATIVE)
    hue: float = option(0.1, "The most turns of the colour wheel.", NON_NEGATIVE)
    grayscale_prob: float = option(0.0, "Drop the colour.", PROBABILITY)
    blur_prob: float = option(0.0, "Gaussian blur, with σ of 0.1 to 2 pixels in 224.", PROBABILITY)
    solarize_prob: float = option(0.0, "Invert values above one half.", PROBABILITY)
    normalize_mean: tuple[float, ...] = option(_MEAN, "Subtracted from red, green and blue; ImageNet's by default.")
    normalize_std: tuple[float, ...] = option(_DEVIATION, "What they are then divided by.", POSITIVE)

    def unused(self) -> Iterator[Unused]:
        if not self.color_jitter_prob:
            yield "brightness contrast saturation hue", "augment.color_jitter_prob is 0"

    def validate(self) -> None:
        if {len(self.normalize_mean), len(self.normalize_std)} - {1, 3}:
            raise Error("augment.normalize_mean and augment.normalize_std take one number or three")
        if self.min_scale > self.max_scale:
            raise Error(f"augment.min_scale ({self.min_scale}) must not exceed augment.max_scale ({self.max_scale})")


class Crop(NamedTuple):
    """A box in fractions of the image, each field ordered (y, x)."""

    corner: Array
    size: Array
    flip: Array

    @classmethod
    def whole(cls) -> "Crop":
        return cls(jnp.zeros(2), jnp.ones(2), jnp.array(False))


def random_crop(key: Array, aspect: Array, config: AugmentConfig) -> Crop:
    """A random resized crop and a flip, for an image whose width is `aspect` times its height."""
    area, shape, y, x, coin = jax.random.uniform(key, (5,))
    area = config.min_scale + area * (config.max_scale - config.min_scale)
    ratio = jnp.exp((2 * shape - 1) * math.log(config.max_aspect)) / aspect  # in fractions of each side
    size = jnp.sqrt(area * jnp.stack([1 / ratio, ratio]))
    size /= jnp.maximum(size.max(), 1)  # a box that does not fit shrinks and keeps its shape
    return Crop(jnp.stack([y, x]) * (1 - size), size, coin < config.flip_prob)


def overlapping(key: Array, crop: Crop, share: float = 0.25) -> Crop:
    """The crop, moved so that at least that share of its area is in both."""
    reach = 1 - math.sqrt(share)
    shift = jax.random.uniform(key, (2,), minval=-reach, maxval=reach) * crop.size
    return crop._replace(corner=jnp.clip(crop.corner + shift, 0, 1 - crop.size))


def _mix(image: Array, rows: Array, columns: Array) -> Array:
    rows, columns = (weights / weights.sum(1, keepdims=True) for weights in (rows, columns))
    return jnp.einsum(
        "jx,ixc->ijc", columns, jnp.einsum("iy,yxc->ixc", rows, image, precision=_HIGHEST), precision=_HIGHEST
    )


def resample(image: Array, crop: Crop, size: int) -> Array:
    """The crop at size × size: bilinear, and antialiased when it shrinks. It serves grids of features too."""

    def weights(axis: int) -> Array:
        length, centres = image.shape[axis], (jnp.arange(size) + 0.5) / size
        centres = jnp.where(crop.flip & (axis == 1), 1 - centres, centres)
        source = (crop.corner[axis] + centres * crop.size[axis]) * length - 0.5
        reach = jnp.maximum(crop.size[axis] * length / size, 1)
        return jnp.maximum(1 - jnp.abs(source[:, None] - jnp.arange(length)) / reach, 0)

    return _mix(image, weights(0), weights(1))


def _grey(image: Array) -> Array:
    if image.shape[-1] == 1:
        return image
    return sum(weight * image[..., channel, None] for channel, weight in enumerate(_YIQ[0]))  # type: ignore[return-value]


def _jitter(image: Array, amounts: Array) -> Array:
    """`amounts`: brightness, contrast and saturation as departures from 1, and hue in turns."""
    brightness, contrast, saturation = jnp.maximum(1 + amounts[:3], 0)
    image = jnp.minimum(image * brightness, 1)
    image = jnp.clip(contrast * image + (1 - contrast) * _grey(image).mean(), 0, 1)
    if image.shape[-1] == 1:
        return image
    cos, sin = (saturation * wave(2 * np.pi * amounts[3]) for wave in (jnp.cos, jnp.sin))
    chroma = jnp.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])  # scales and turns the I-Q plane
    matrix = jnp.einsum("ij,jk,kl->il", np.linalg.inv(_YIQ), chroma, _YIQ, precision=_HIGHEST)
    return jnp.clip(sum(image[..., channel, None] * matrix[:, channel] for channel in range(3)), 0, 1)


def _blur(image: Array, sigma: Array) -> Array:
    offsets = jnp.arange(len(image))
    weights = jnp.exp(-0.5 * jnp.square((offsets[:, None] - offsets) / sigma))
    return _mix(image, weights, weights)


def recolour(key: Array, image: Array, config: AugmentConfig) -> Array:
    """Colour jitter, greyscale, blur and solarization, in that order, each with its probability."""
    draws = jax.random.uniform(key, (9,))
    if config.color_jitter_prob:
        ranges = np.array([config.brightness, config.contrast, config.saturation, config.hue], np.float32)
        image = _jitter(image, (2 * draws[4:8] - 1) * ranges * (draws[0] < config.color_jitter_prob))
    if config.grayscale_prob:
        image = jnp.where(draws[1] < config.grayscale_prob, _grey(image), image)
    if config.blur_prob:
        image = jnp.where(draws[2] < config.blur_prob, _blur(image, (0.1 + 1.9 * draws[8]) * len(image) / 224), image)
    if config.solarize_prob:
        image = jnp.where((draws[3] < config.solarize_prob) & (image > 0.5), 1 - image, image)
    return image


def random_view(key: Array, image: Array, aspect: Array, size: int, config: AugmentConfig) -> tuple[Array, Crop]:
    crop_key, colour_key = jax.random.split(key)
    crop = random_crop(crop_key, aspect, config)
    return recolour(colour_key, resample(image, crop, size), config), crop


def _statistics(channels: int, config: AugmentConfig) -> tuple[np.ndarray, np.ndarray]:
    mean, deviation = (np.array(each, np.float32) for each in (config.normalize_mean, config.normalize_std))
    return (mean, deviation) if channels == 3 else (mean.mean(), deviation.mean())


def normalize(images: Array, config: AugmentConfig) -> Array:
    mean, deviation = _statistics(images.shape[-1], config)
    return (images - mean) / deviation


def denormalize(images: Array, config: AugmentConfig) -> Array:
    mean, deviation = _statistics(images.shape[-1], config)
    return images * deviation + mean
