"""LeJEPA: the views of an image agree, and the embeddings of a batch are spread like a Gaussian."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bdh.training.task import Context
from bdh.vision import augment
from bdh.vision.config import VisionConfig
from bdh.vision.encoder import Encoder, Projection
from bdh.vision.objectives.losses import lejepa_loss
from bdh.vision.objectives.mae import Inpainter, draw_masks
from bdh.vision.task import Batch, Result, VisionTask, draw_mode, row_keys, stream


def _draw_views(config: VisionConfig, batch: Batch, context: Context) -> list[Array]:
    """The global views (B, V, S, S, C), and then the local ones if there are any."""
    options = config.mode
    local = dataclasses.replace(config.augment, min_scale=options.local_min_scale, max_scale=options.local_max_scale)
    aspects = batch["aspect"] if context.train else jnp.ones(len(context.rows))
    kinds = {
        "global": (options.views, config.vision.image_size, config.augment),
        "local": (options.local_views, options.local_size, local),
    }
    groups = []
    for name, (count, size, augmentation) in kinds.items():
        if count:
            view = functools.partial(augment.random_view, size=size, config=augmentation)
            keys = jax.vmap(functools.partial(jax.random.split, num=count))(row_keys(context, name))
            groups.append(jax.vmap(jax.vmap(view, (0, None, None)))(keys, batch["image"], aspects)[0])
    return groups


class JointEmbedding(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Result:
        config, options, mode = self.config, self.config.mode, draw_mode(self.config, context)
        encoder, groups = Encoder(config.vision, name="encoder"), _draw_views(config, batch, context)

        def summaries(views: Array) -> Array:
            rows, count = views.shape[:2]
            numbered = mode._replace(rows=(context.rows[:, None] * count + jnp.arange(count)).ravel())
            features = encoder(
                augment.normalize(views.reshape(rows * count, *views.shape[2:]), self.config.augment), numbered
            )
            return features.summary.reshape(rows, count, -1)

        by_view = jnp.concatenate([summaries(views) for views in groups], 1)
        z = Projection(config.vision, name="projection")(by_view, mode)
        loss, metrics = lejepa_loss(z, stream(context, "sigreg"), options.sigreg_weight, options.sigreg_directions)
        sheets = {"views": [batch["image"], *(view for views in groups for view in views.swapaxes(0, 1))]}
        if options.recon_weight:
            masks = draw_masks(config, batch, context)
            inpainted = Inpainter(config, name="inpainter")(encoder, groups[0][:, 0], masks, mode)
            loss += options.recon_weight * inpainted.loss
            metrics, sheets = metrics | inpainted.metrics, sheets | inpainted.sheets
        if context.train:
            return Result(loss, metrics, by_view[:, 0], sheets)
        whole = encoder(augment.normalize(batch["image"], self.config.augment), mode)
        return Result(loss, metrics, whole.summary, {**sheets, "features": [batch["image"]]}, whole.patches)


class LejepaTask(VisionTask):
    spans_batch = True

    @property
    def objective(self) -> nn.Module:
        return JointEmbedding(self.config)
