"""Between pixels and vectors, for the memories that hold vectors."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bdh.layer import kernels
from bdh.vision import stem
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.foveation import sigma_of
from bdh.vision.saccade.types import Actions
from bdh.vision.stem import Dense


def eye_rows(rows: Int[Array, " R"], eyes: int) -> Int[Array, " R*E"]:
    return (rows[:, None] * eyes + jnp.arange(eyes)).ravel()


def soft_norm(x: Array) -> Array:
    """Scales the last axis to a mean square of 1, but leaves near zero what is hardly written."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 0.01)


class PatchEmbedding(nn.Module):
    """A glimpse's patches, by the stem that `vision.patch_embed_mode` names."""

    config: VisionConfig
    width: int

    @nn.compact
    def __call__(self, pixels: Float[Array, "R E P P C"]) -> Float[Array, "R E T width"]:
        vision, patch = self.config.vision, self.config.mode.glimpse_patch_size
        flat = pixels.reshape(-1, *pixels.shape[2:])
        if vision.patch_embed_mode == "conv":
            patches = stem.ConvStem(patch, self.width, vision.dtype)(flat)
        else:
            patches = Dense(self.width, vision.dtype)(stem.patchify(flat, patch))
        return patches.reshape(*pixels.shape[:2], -1, self.width)


def polar_code(actions: Actions) -> Float[Array, "R E 24"]:
    """Sines and cosines of the angle around the picture's middle, the distance from it, and the width."""
    x, y = jnp.unstack(2 * actions[..., :2] - 1, axis=-1)
    distance = jnp.sqrt(x * x + y * y + 1e-4)
    angle = jnp.arctan2(y, jnp.where(distance < 0.02, 0.02, x))  # whose gradient has no limit at the middle
    phases = jnp.stack([angle, jnp.pi * distance, jnp.pi * actions[..., 2]], -1)[..., None] * 2.0 ** jnp.arange(4)
    return jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], -1).reshape(*actions.shape[:2], -1)


class GazeEmbedding(nn.Module):
    """Where an eye looks, how widely, and which eye it is."""

    config: VisionConfig

    @nn.compact
    def __call__(self, actions: Actions) -> Float[Array, "R E d"]:
        width, actions = self.config.vision.embed_dim, jnp.clip(actions, 0, 1)
        code = [4 * actions - 2, jnp.log(8 * sigma_of(actions[..., 2:])), stem.sine_cosine(actions[..., :2], 12, 4)]
        if self.config.mode.gaze_code == "polar":
            code = [polar_code(actions)]
        tags = self.param("eyes", nn.initializers.normal(0.2), (actions.shape[1], width))
        return 0.3 * Dense(width, self.config.vision.dtype)(jnp.concatenate(code, -1)) + tags


class CellDecoder(nn.Module):
    """An MLP from what the memory holds for each cell of the image to that cell's pixels."""

    config: VisionConfig

    @nn.compact
    def __call__(self, cells: Float[Array, "R h w d"], summary: Float[Array, "R d"]) -> Float[Array, "R C S S"]:
        vision, size = self.config.vision, self.config.mode.cell_size
        width, dtype = cells.shape[-1], vision.dtype
        places = stem.LearnedPositions(cells.shape[1], width)(*cells.shape[1:3])
        hidden = cells + places + 0.3 * Dense(width, dtype)(summary)[:, None, None]
        if (hidden_dim := self.config.mode.decoder_hidden_dim) is None:
            hidden = kernels.relu(Dense(width, dtype)(kernels.relu(hidden)))
        for each in filter(None, [hidden_dim] * 2):
            hidden = jax.nn.gelu(Dense(each, dtype)(hidden))
        pixels = Dense(size**2 * vision.in_channels, dtype, nn.initializers.zeros, role="default")(hidden)
        return jnp.moveaxis(stem.unpatchify(pixels, size)[:, : vision.image_size, : vision.image_size], -1, 1)
