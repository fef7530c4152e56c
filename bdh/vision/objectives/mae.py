"""Masked autoencoding, optionally with a second view as context (CroCo)."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bdh.training.task import Context
from bdh.vision import augment, stem
from bdh.vision.config import VisionConfig
from bdh.vision.encoder import Encoder, Mode
from bdh.vision.objectives.losses import masked_mse
from bdh.vision.stem import Dense
from bdh.vision.task import Batch, Result, VisionTask, draw_mode, one_view, row_keys


def draw_masks(config: VisionConfig, batch: Batch, context: Context) -> Array:
    """(B, h, w, 1), true where masked. In validation an image always gets the same mask."""
    fixed = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), batch["index"])
    draw = functools.partial(jax.random.bernoulli, p=config.mode.mask_ratio, shape=(config.vision.grid,) * 2 + (1,))
    return jax.vmap(draw)(row_keys(context, "mask") if context.train else fixed)


class Inpainter(nn.Module):
    """Hides patches from an encoder, and predicts their pixels from its output."""

    config: VisionConfig

    @nn.compact
    def __call__(self, encoder: Encoder, images: Array, masks: Array, mode: Mode, other: Array | None = None) -> Result:
        vision = self.config.vision
        size, patch, width = vision.image_size, vision.patch_size, vision.embed_dim
        hidden = masks.repeat(patch, 1).repeat(patch, 2)[:, :size, :size]
        target = augment.normalize(images, self.config.augment)
        # The pixels go before the stem, whose convolutions would leak them into neighbouring patches.
        patches = encoder.embed(jnp.where(hidden, 0, target)) + masks * self.param(
            "mask", nn.initializers.normal(0.5), (width,)
        )
        context = None
        if other is not None:
            marker = self.param("other_view", nn.initializers.normal(0.5), (width,))
            context = (
                encoder.embed(augment.normalize(other, self.config.augment)).reshape(len(images), -1, width) + marker
            )
        features = encoder.refine(patches, mode, context)
        head = Dense(patch * patch * vision.in_channels, vision.dtype, nn.initializers.zeros)
        decoded, options = features.patches, self.config.mode
        widths = [2 * width] if options.decoder_hidden_dim is None else [options.decoder_hidden_dim] * 2
        for each in filter(None, widths):
            decoded = jax.nn.gelu(Dense(each, vision.dtype)(decoded))
        guess = stem.unpatchify(head(decoded), patch)[:, :size, :size]
        scored = hidden | options.loss_on_all_patches

        pixels = jnp.clip(augment.denormalize(guess, self.config.augment), 0, 1)
        metrics = {"pixel_mse": masked_mse(pixels, images, scored)}
        if not mode.train:
            visible = jnp.maximum((~hidden).sum((1, 2), keepdims=True), 1)
            mean = jnp.where(hidden, 0, images).sum((1, 2), keepdims=True) / visible
            metrics["pixel_mse_of_mean_fill"] = masked_mse(mean, images, scored)
        rows = [
            images,
            *([] if other is None else [other]),
            jnp.where(hidden, 0.8, images),
            jnp.where(scored, pixels, images),
        ]
        return Result(masked_mse(guess, target, scored), metrics, features.summary, {"reconstructions": rows})


class MaskedAutoencoder(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Result:
        config, mode = self.config, draw_mode(self.config, context)
        encoder, other = Encoder(config.vision, name="encoder"), None
        if config.mode.cross_view:  # in validation too, since the whole image as context would give the answer
            view = functools.partial(self._pair, train=context.train)
            images, other = jax.vmap(view)(row_keys(context, "view"), batch["image"], batch["aspect"])
        else:
            images, _ = one_view(config, batch, context)
        result = Inpainter(config, name="inpainter")(encoder, images, draw_masks(config, batch, context), mode, other)
        if context.train:
            return result
        whole = encoder(augment.normalize(batch["image"], self.config.augment), mode)
        return result._replace(sheets={**result.sheets, "features": [batch["image"]]}, patches=whole.patches)

    @nn.nowrap
    def _pair(self, key: Array, image: Array, aspect: Array, train: bool) -> tuple[Array, Array]:
        options, keys = self.config.augment, jax.random.split(key, 3)
        crop = augment.random_crop(keys[0], aspect if train else jnp.ones(()), options)
        first, second = (
            augment.resample(image, box, self.config.vision.image_size)
            for box in (crop, augment.overlapping(keys[1], crop, self.config.mode.min_overlap))
        )
        if not train:
            return first, second
        return augment.recolour(keys[2], first, options), augment.recolour(keys[2], second, options)


class MaeTask(VisionTask):
    @property
    def objective(self) -> nn.Module:
        return MaskedAutoencoder(self.config)
