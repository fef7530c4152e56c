"""Distillation: the student's projected tokens match a frozen teacher's."""

import functools
from typing import Any

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np

from bdh.runtime.cache import digest
from bdh.training.task import Context, Variables
from bdh.vision import augment
from bdh.vision.config import VisionConfig
from bdh.vision.data.images import Images
from bdh.vision.encoder import Encoder, Features, Projection
from bdh.vision.objectives.losses import distill_terms
from bdh.vision.task import Batch, Result, VisionTask, draw_mode, one_view, stream
from bdh.vision.teacher import Teacher, open_features


class Student(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Result:
        vision, options, mode = self.config.vision, self.config.mode.loss, draw_mode(self.config, context)
        summary, patches = Encoder(vision, name="encoder")(augment.normalize(batch["image"], self.config.augment), mode)
        tokens = [summary[:, None]]
        if options.patch_mse_weight or options.rel_weight:
            tokens.append(patches.reshape(len(patches), -1, vision.embed_dim))
        projected = Projection(vision, name="projection")(jnp.concatenate(tokens, 1), mode)
        student = Features(projected[:, 0], projected[:, 1:])
        theirs = [batch["patches"]] if "patches" in batch else []
        flat = theirs[0].reshape(len(patches), -1, vision.projection_dim) if theirs else jnp.zeros(())
        teacher = Features(batch["cls"], flat)
        terms = distill_terms(student, teacher, stream(context, "rel"), options)
        loss = sum((options.weights[name] * term for name, term in terms.items()), jnp.zeros(()))
        return Result(loss, terms, summary, {"features": [batch["image"], *theirs]}, patches)


class DistillTask(VisionTask):
    """The teacher looks at the same crop as the student, without the changes of colour."""

    def __init__(self, config: VisionConfig) -> None:
        options, stored = config.mode.teacher, config.mode.teacher.type == "features"
        self._teacher = None if stored else Teacher(options, config.vision)
        # Stored features describe the centre of each image, so crops are taken from that.
        super().__init__(config, config.centre if stored else None)
        splits = {"train": self.train_images, "val": self.valid_images} if stored else {}
        self._stored = {
            name: open_features(options, config.vision, name, images, options.patches)
            for name, images in splits.items()
        }

    @property
    def objective(self) -> nn.Module:
        return Student(self.config)

    def frozen(self) -> Variables:
        return {"teacher": self._teacher.params} if self._teacher else {}

    def prepare(self, variables: Variables, batch: Batch, context: Context) -> Batch:
        batch = super().prepare(variables, batch, context)
        view, crops = one_view(self.config, batch, context)

        def cropped(grids: jax.Array, size: int) -> jax.Array:
            return jax.vmap(functools.partial(augment.resample, size=size))(grids, crops)

        if self._teacher:
            cls, patches = self._teacher(
                variables["teacher"], cropped(batch["image"], self.config.mode.teacher.image_size)
            )
        elif "patches" not in batch:
            return {"image": view, "cls": batch["cls"]}
        else:
            cls, patches = batch["cls"], cropped(batch["patches"], self.config.vision.grid)
        return {"image": view, "cls": cls, "patches": patches}

    def _examples(self, images: Images, split: str) -> grain.MapDataset:
        def with_features(example: dict[str, Any]) -> dict[str, Any]:
            own = (array[example["index"]] for array in self._stored[split])
            return {**example, "aspect": np.float32(1), **dict(zip(("cls", "patches"), own, strict=False))}

        examples = grain.MapDataset.source(images)
        return examples.map(with_features) if self._stored else examples

    def train_data(self) -> grain.MapDataset:
        return self._examples(self.train_images, "train")

    def valid_data(self) -> grain.MapDataset:
        return self.mixed(self._examples(self.valid_images, "val"))

    def fingerprint(self) -> str:
        """Includes a sample of the teacher, whose name and folder are free to change."""
        arrays = jax.tree.leaves(self._teacher.params if self._teacher else self._stored)
        return digest([super().fingerprint(), [array[0].tobytes().hex()[:256] for array in arrays]])
