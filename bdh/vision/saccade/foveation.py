"""Foveated glimpses: sharp at the gaze, coarser away from it. docs/saccades.md has the formulas."""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from bdh.errors import Error
from bdh.vision.saccade.pyramid import Pyramid, neighbours

Warp = Literal["warped", "patched"]

SIGMA_RANGE = (0.03, 0.5)  # over which the blend of levels widens, and a model's gaze ranges
MAX_STRETCH = 1.25  # image pixels an output pixel, beyond which it is subsampled


class Gaze(NamedTuple):
    """Clamped, and in fractions: the centre of each side, the rest of the shorter one."""

    center: Array  # (x, y)
    sigma: Array
    radius: Array

    @classmethod
    def clamped(cls, center: ArrayLike, sigma: ArrayLike, radius: ArrayLike) -> "Gaze":
        center, sigma, radius = (jnp.asarray(value, jnp.float32) for value in (center, sigma, radius))
        if center.shape != (2,) or sigma.ndim or radius.ndim:
            raise Error("a gaze is a centre (x, y) and scalars sigma and radius; vmap the glimpse for a batch")
        radius = jnp.clip(radius, 0.001, 1)
        return cls(jnp.clip(center, 0.001, 0.999), jnp.clip(sigma, 0.001, radius), radius)


def sigma_of(width: Array) -> Array:
    """From the third number of an action."""
    low, high = SIGMA_RANGE
    return low + (high - low) * jnp.clip(width, 0, 1)


def width_of(sigma: float) -> float:
    low, high = SIGMA_RANGE
    return (sigma - low) / (high - low)


def gaze_of(action: Float[Array, "3"], radius_scale: float) -> Gaze:
    return Gaze.clamped(action[:2], sigma_of(action[2]), radius_scale * sigma_of(action[2]))


def unwarp(gaze: Gaze, places: np.ndarray, size: int, short_side: int) -> tuple[Array, Array]:
    """The offset from the centre and the stretch, both in image pixels, at output positions along an axis."""
    half, spread = max(size / 2, 1), gaze.sigma * short_side * math.sqrt(2)
    mass = jnp.minimum(jax.lax.erf(gaze.radius / (gaze.sigma * math.sqrt(2))), 0.999)
    e = jax.lax.erf_inv(mass * ((places - size / 2) / half))
    return spread * e, spread * mass * (math.sqrt(math.pi) / 2) * jnp.exp(e * e) / half


def level_weights(gaze: Gaze, squared_distance: Array, stretch: Array, levels: int) -> Array:
    """(levels, ...) summing to one, for samples at a squared distance from the centre in units of sigma."""
    # Squares throughout: a square root would have no gradient at the exact centre.
    coarseness = jnp.maximum(jnp.maximum(squared_distance, jnp.square(stretch / MAX_STRETCH)), 1)
    lod = jnp.minimum(0.5 * jnp.log2(coarseness), levels - 1)
    low, high = SIGMA_RANGE
    width = 2 ** (-2 + 3 * jnp.clip((gaze.sigma - low) / (high - low), 0, 1))
    level = np.arange(levels, dtype=np.float32).reshape(-1, *[1] * lod.ndim)
    weights = jnp.exp(-0.5 / width**2 * jnp.square(level - lod))
    if levels > 4:
        weights = jnp.where(jnp.abs(level - jnp.floor(lod)) <= 3, weights, 0)
    return weights / sum(weights)


def _blend(pyramid: Pyramid, xs: Array, ys: Array, weights: Array) -> Array:
    """Σ_l weights_l · V_l on the grid of fractions ys × xs: (Y, C, X) from weights (levels, Y, X).

    It gathers single numbers with x innermost, which XLA vectorizes on a CPU; whole pixels are ten
    times slower. The loop keeps XLA from fusing the warp into every gather and recomputing it there.
    """
    if pyramid.mode == "laplacian":  # V_l is the sum of the stored levels from l on
        weights = jnp.cumsum(weights, 0)
    numbers, channels = pyramid.texels.ravel(), pyramid.texels.shape[1]
    heights, widths = np.array(pyramid.shapes, np.int32).T[..., None]
    (top, bottom, down), (left, right, across) = neighbours(ys, heights), neighbours(xs, widths)
    rows = tuple((pyramid.starts.astype(np.int32)[:, None] + row * widths) * channels for row in (top, bottom))

    def add_level(total: Array, level: PyTree[Array]) -> tuple[Array, None]:
        weight, rows, left, right, down, across = level

        def read(row: Array, column: Array) -> Array:
            index = row[:, None, None] + jnp.arange(channels)[:, None] + column
            return numbers.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        upper, lower = (read(row, left) * (1 - across) + read(row, right) * across for row in rows)
        return total + weight[:, None] * (upper + down[:, None, None] * (lower - upper)), None

    by_level = (weights, rows, left * channels, right * channels, down, across)
    return jax.lax.scan(add_level, jnp.zeros((len(ys), channels, len(xs))), by_level)[0]


def _warped(pyramid: Pyramid, gaze: Gaze, size: int, subsamples: int) -> Array:
    height, width = pyramid.shapes[0]
    short_side = min(height, width)

    def colours(places: np.ndarray) -> tuple[Array, Array]:
        offset, stretch = unwarp(gaze, places, size, short_side)
        squares = jnp.square(offset / (gaze.sigma * short_side))
        stretch = jnp.maximum(stretch[:, None], stretch)
        weights = level_weights(gaze, squares[:, None] + squares, stretch, len(pyramid.shapes))
        return _blend(pyramid, gaze.center[0] + offset / width, gaze.center[1] + offset / height, weights), stretch

    centres, stretch = colours(np.arange(size, dtype=np.float32) + 0.5)
    if subsamples == 1:
        return centres
    fine, _ = colours((np.arange(size * subsamples, dtype=np.float32) + 0.5) / subsamples)
    by_row = fine.reshape(size, subsamples, -1, size * subsamples).mean(1)
    averaged = sum(by_row[..., first::subsamples] for first in range(subsamples)) / subsamples
    return jnp.where(stretch[:, None] > MAX_STRETCH, averaged, centres)


def _patched(pyramid: Pyramid, gaze: Gaze, size: int) -> Array:
    levels = len(pyramid.shapes)
    depth = gaze.radius * (levels - 1)
    first = jnp.floor(depth).astype(jnp.int32)

    def window(level: Array) -> Array:
        height, width = jnp.asarray(pyramid.shapes)[level]
        steps = np.arange(size, dtype=np.float32) + 0.5 - size / 2
        only = (jnp.arange(levels) == level).astype(jnp.float32)[:, None, None]
        return _blend(pyramid, gaze.center[0] + steps / width, gaze.center[1] + steps / height, only)

    finer, coarser = window(first), window(jnp.minimum(first + 1, levels - 1))
    return finer + (depth - first) * (coarser - finer)


def glimpse(
    pyramid: Pyramid,
    center: Float[ArrayLike, "2"],
    sigma: Float[ArrayLike, ""],
    radius: Float[ArrayLike, ""],
    size: int = 16,
    warp: Warp = "warped",
    subsamples: int = 4,
) -> Float[Array, "size size C"]:
    """Samples one foveated glimpse of an image: sharp at the centre, coarser away from it. `vmap` it for batches.

    Args:
        pyramid: from `build_pyramid`.
        center: (x, y), in fractions of the width and the height.
        sigma: the width of the fovea, as a fraction of the shorter side.
        radius: how far the glimpse reaches, likewise.
        size: pixels a side.
        warp: "warped" spaces the samples like a Gaussian; "patched" takes a plain window of a level.
        subsamples: a warped pixel that covers many is the mean of this many samples a side.

    Returns:
        The glimpse's pixels, differentiable in the image and the gaze.

    Example:
        >>> import bdh
        >>> pyramid = bdh.build_pyramid(jnp.ones((48, 64, 3)))
        >>> bdh.glimpse(pyramid, center=(0.5, 0.5), sigma=0.1, radius=0.3, size=8).shape
        (8, 8, 3)
    """
    if not isinstance(pyramid, Pyramid) or pyramid.texels.ndim != 2:
        raise Error("glimpse takes the pyramid of one image, from build_pyramid; vmap it for a batch")
    if size < 1 or subsamples < 1:
        raise Error(f"size and subsamples must be > 0, not {size} and {subsamples}")
    if warp not in ("warped", "patched"):
        raise Error(f"warp must be warped or patched, not {warp!r}")
    gaze, pyramid = Gaze.clamped(center, sigma, radius), jax.tree.map(jnp.asarray, pyramid)
    pixels = _warped(pyramid, gaze, size, subsamples) if warp == "warped" else _patched(pyramid, gaze, size)
    return pixels.swapaxes(1, 2)


def footprint(gaze: Gaze, *, size: int, warp: Warp, side: int, levels: int) -> tuple[Array, Array]:
    """Where a glimpse of a square image samples, (2, size) as x and y, and how far apart, (size,); in fractions."""
    places = np.arange(size, dtype=np.float32) + 0.5
    if warp == "warped":
        offset, spacing = unwarp(gaze, places, size, side)
    else:
        spacing = jnp.full(size, 2 ** (gaze.radius * (levels - 1)))
        offset = spacing * (places - size / 2)
    return gaze.center[:, None] + offset / side, spacing / side
