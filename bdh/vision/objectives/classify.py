"""Supervised classification, with label smoothing, mixup and cutmix."""

import functools
from collections.abc import Mapping

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Key

from bdh.errors import Error
from bdh.training.task import Artifact, Context, Variables
from bdh.vision import augment, confusion
from bdh.vision.config import VisionConfig
from bdh.vision.encoder import Encoder
from bdh.vision.stem import Dense
from bdh.vision.task import Batch, Result, VisionTask, draw_mode, one_view, row_keys
from bdh.vision.trained import VisionModel


def mixing_weights(key: Key[Array, ""], size: int, mixup: float, cutmix: float) -> Float[Array, "S S 1"]:
    """The other image's share of each pixel: the same everywhere (mixup), or 1 within a box (cutmix).

    The share or the box's area is drawn from Beta(α, α). With both, a coin chooses.
    """
    coin, share_key, place_key = jax.random.split(key, 3)
    cuts = jax.random.bernoulli(coin, 0.5 if mixup and cutmix else float(bool(cutmix)))
    alpha = jnp.where(cuts, cutmix, mixup)
    share = jax.random.beta(share_key, alpha, alpha)
    near = jnp.abs((jnp.arange(size) + 0.5) / size - jax.random.uniform(place_key, (2, 1))) < jnp.sqrt(share) / 2
    return jnp.where(cuts, near[0, :, None] & near[1], share)[..., None]


class Classifier(nn.Module):
    config: VisionConfig
    classes: int

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Result:
        config, options = self.config, self.config.mode
        images, targets = one_view(config, batch, context)[0], jax.nn.one_hot(batch["label"], self.classes)
        if context.train and options.mixes:
            other = {name: batch[f"other_{name}"] for name in ("image", "aspect")}
            others = one_view(config, {**other, "image": other["image"] / 255}, context, "other view")[0]
            draw = functools.partial(mixing_weights, size=images.shape[1], mixup=options.mixup, cutmix=options.cutmix)
            weights = jax.vmap(draw)(row_keys(context, "mix"))
            images += weights * (others - images)
            targets += weights.mean((1, 2)) * (jax.nn.one_hot(batch["other_label"], self.classes) - targets)
        encoder = Encoder(config.vision, name="encoder")
        summary, patches = encoder(augment.normalize(images, config.augment), draw_mode(config, context))
        logits = Dense(self.classes, "float32", nn.initializers.zeros, role="default", name="classifier")(summary)

        smoothed = optax.smooth_labels(targets, options.label_smoothing * context.train)
        right = targets.argmax(-1, keepdims=True)
        hits = jax.lax.top_k(logits, min(5, self.classes))[1] == right
        metrics = {"accuracy": hits[:, 0].mean(), "top5_accuracy": hits.any(-1).mean()}
        loss = optax.softmax_cross_entropy(logits, smoothed).mean()
        return Result(loss, metrics, summary, {"features": [images]}, patches)


class ClassifyTask(VisionTask):
    probed = False

    def __init__(self, config: VisionConfig) -> None:
        super().__init__(config)
        if self.source.classes < 2:
            raise Error("mode.type=classify needs at least two classes; put the images in a folder for each")

    @property
    def objective(self) -> nn.Module:
        return Classifier(self.config, self.source.classes)

    def train_stream(self, seed: int, batch_size: int) -> grain.MapDataset:
        """Each example brings the one to mix it with, so that it does not matter how a batch is split."""
        examples = super().train_stream(seed, batch_size)

        def with_other(place: int, example: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
            other = examples[place ^ 1]
            assert other is not None
            return {**example, **{f"other_{name}": other[name] for name in ("image", "aspect", "label")}}

        return examples.map_with_index(with_other) if self.config.mode.mixes else examples

    def artifacts(self, variables: Variables, final: bool) -> Mapping[str, Artifact]:
        pictures = dict(super().artifacts(variables, final))
        if final:
            counts = confusion.count(VisionModel(self.config, variables, 0, self.source.names), self.valid_images)
            pictures["confusion"] = confusion.picture(counts)
        return pictures
