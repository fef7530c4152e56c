"""From pixels to a grid of patch vectors, and where each patch is."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bdh.layer import kernels
from bdh.layer.chips import DType, product_dtype
from bdh.layer.products import product
from bdh.layer.roles import Initializer, Role, param


class Dense(nn.Module):
    """An affine map of the last axis, with the BDH layer's products and their precision."""

    features: int
    dtype: DType = "auto"
    kernel_init: Initializer = nn.initializers.lecun_normal()
    role: Role = "matrix"  # of the kernel; "default" keeps a readout from Muon
    neighbours: bool = False  # on a grid (B, H, W, C): a 3×3 convolution

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs, dtype = x.shape[-1] * (9 if self.neighbours else 1), product_dtype(self.dtype)
        kernel = param(self, "kernel", self.kernel_init, (inputs, self.features), role=self.role)
        flat = _convolve(x, kernel, dtype) if self.neighbours else product(x.reshape(-1, inputs), kernel, dtype)
        return (flat + self.param("bias", nn.initializers.zeros, (self.features,))).reshape(*x.shape[:-1], -1)


def pad_to_patches(images: Array, patch: int) -> Array:
    """Pads (B, H, W, C) with zeros on the right and at the bottom."""
    _, height, width, _ = images.shape
    return jnp.pad(images, [(0, 0), (0, -height % patch), (0, -width % patch), (0, 0)])


def patchify(images: Array, patch: int) -> Array:
    """(B, H, W, C) to (B, H/p, W/p, p·p·C), padded if need be."""
    images = pad_to_patches(images, patch)
    rows, height, width, _ = images.shape
    blocks = images.reshape(rows, height // patch, patch, width // patch, -1)
    return blocks.swapaxes(2, 3).reshape(rows, height // patch, width // patch, -1)


def unpatchify(patches: Array, patch: int) -> Array:
    rows, height, width, _ = patches.shape
    blocks = patches.reshape(rows, height, width, patch, -1)
    return blocks.swapaxes(2, 3).reshape(rows, height * patch, width * patch, -1)


def neighbourhoods(x: Array, side: int = 3) -> Array:
    """The square around each cell of (B, H, W, C), as (B·H·W, side²·C)."""
    _, height, width, depth = x.shape
    padded = jnp.pad(x, [(0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)])
    shifted = [padded[:, i : i + height, j : j + width] for i in range(side) for j in range(side)]
    return jnp.concatenate(shifted, -1).reshape(-1, side**2 * depth)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(x: Array, kernel: Array, dtype: jnp.dtype) -> Array:
    """(B, H, W, C) by (9C, F) to (B·H·W, F).

    Its gradients are matrix products too. On a CPU, those of XLA's own convolution are several times slower.
    """
    return product(neighbourhoods(x), kernel, dtype)


def _convolve_backward(dtype: jnp.dtype, kept: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    """Each cell of x met the nine outputs around it, through the kernel turned by half a circle."""
    x, kernel = kept
    around, depth = neighbourhoods(g.reshape(*x.shape[:3], -1)), x.shape[-1]
    turned = kernel.reshape(9, depth, -1)[::-1].swapaxes(1, 2).reshape(-1, depth)
    for_kernel = product(x.reshape(-1, depth), around, dtype, "aTb").reshape(depth, 9, -1)
    for_x = product(around, turned, dtype).reshape(x.shape)
    return for_x.astype(x.dtype), for_kernel.swapaxes(0, 1)[::-1].reshape(kernel.shape)


_convolve.defvjp(lambda x, kernel, dtype: (_convolve(x, kernel, dtype), (x, kernel)), _convolve_backward)


def stem_strides(patch: int) -> list[int]:
    """Two strides that multiply to the patch size and are as close as can be; one for a prime."""
    first = max(factor for factor in range(1, math.isqrt(patch) + 1) if patch % factor == 0)
    return [patch] if first == 1 else [first, patch // first]


class ConvStem(nn.Module):
    """Strided projections, each followed by a small residual block."""

    patch: int
    width: int
    dtype: DType

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x, strides = pad_to_patches(images, self.patch), stem_strides(self.patch)
        for stage, stride in enumerate(strides, 1):
            width = self.width if stage == len(strides) else max(self.width // 4, 4)
            x = Dense(width, self.dtype)(patchify(x, stride))
            x += Dense(width, self.dtype)(kernels.relu(Dense(width, self.dtype, neighbours=True)(x)))
            x = x if stage == len(strides) else kernels.relu(x)
        return x


def sine_cosine(places: Array, width: int, finest: float) -> Array:
    """Codes (..., width) for points (..., 2) of the unit square, with up to `finest` half-waves across it."""
    waves = np.pi * np.geomspace(1, max(finest, 1), math.ceil(width / 4))
    angles = (places[..., None, :] * waves[:, None]).reshape(*places.shape[:-1], -1)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)[..., :width]


def cell_centres(height: int, width: int) -> Array:
    """(height, width, 2): x and y as fractions of the image."""
    return jnp.stack(jnp.meshgrid((jnp.arange(width) + 0.5) / width, (jnp.arange(height) + 0.5) / height), -1)


class LearnedPositions(nn.Module):
    """A row vector plus a column vector, interpolated on a grid of another size."""

    grid: int
    width: int

    @nn.compact
    def __call__(self, height: int, width: int) -> Array:
        def table(name: str, length: int) -> Array:
            learned = self.param(name, nn.initializers.normal(0.2), (self.grid, self.width))
            return jax.image.resize(learned, (length, self.width), "linear")

        return table("rows", height)[:, None] + table("columns", width)
