"""Training the saccade model."""

import dataclasses
import functools
from collections.abc import Mapping

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from bdh.errors import Error
from bdh.runtime.cache import digest
from bdh.training.task import Artifact, Context, Outputs, Variables
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.objective import Replay, SaccadeObjective
from bdh.vision.saccade.trained import SaccadeModel
from bdh.vision.task import Batch, VisionTask
from bdh.vision.teacher import open_features

_BATCH_BYTES = 2e9


class SaccadeTask(VisionTask):
    def __init__(self, config: VisionConfig) -> None:
        self.spans_batch = bool(config.mode.uses_gdpo or config.mode.lejepa_weight)
        super().__init__(config)
        if config.mode.classify_weight and not self.source.classes:
            raise Error("mode.classify_weight needs images in class folders; set it to 0")
        splits = {"train": self.train_images, "val": self.valid_images} if config.mode.distill_weight else {}
        self._summaries = {
            name: open_features(config.mode.teacher, config.vision, name, images, patches=False)[0]
            for name, images in splits.items()
        }
        self._updates = config.mode.policy_updates if config.mode.uses_gdpo else 1
        size = config.training.batch_size * max(self.train_images.example_bytes, self.valid_images.example_bytes)
        if config.mode.own_resolution and size > _BATCH_BYTES:
            raise Error(
                f"a batch has room for the largest picture in every row, which takes {size / 1e9:.1f} GB, and the "
                f"limit is {_BATCH_BYTES / 1e9:.0f}; lower training.batch_size, or set dataset.load_size, so that "
                "pictures with more than its square of pixels are shrunk"
            )

    @property
    def objective(self) -> nn.Module:
        return SaccadeObjective(self.config, self.source.classes)

    def prepare(self, variables: Variables, batch: Batch, context: Context) -> Batch:
        return batch if self.config.mode.own_resolution else super().prepare(variables, batch, context)

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Outputs:
        """With `batch_repeats`, the mean of that many, of which only one is in memory at a time."""
        once, repeats = functools.partial(super().loss, variables, batch), self.config.mode.batch_repeats
        if repeats == 1 or not context.train:
            return once(context)

        @jax.checkpoint
        def repeat(key: jax.Array) -> PyTree:
            outputs = once(dataclasses.replace(context, key=key))
            return outputs.loss, outputs.metrics, outputs.updates

        by_repeat = jax.lax.map(repeat, jax.random.split(context.key, repeats))
        loss, metrics, updates = jax.tree.map(lambda values: values.mean(0), by_repeat)
        return Outputs(loss, metrics, updates=updates)

    def train_data(self) -> grain.MapDataset:
        return self._taught(super().train_data(), "train")

    def valid_data(self) -> grain.MapDataset:
        return self._taught(super().valid_data(), "val")

    def _taught(self, examples: grain.MapDataset, split: str) -> grain.MapDataset:
        stored = self._summaries.get(split)
        return examples if stored is None else examples.map(lambda each: {**each, "cls": stored[each["index"]]})

    def fingerprint(self) -> str:
        samples = [array[0].tobytes().hex() for array in self._summaries.values()]
        return digest([super().fingerprint(), samples]) if samples else super().fingerprint()

    def micro_batch_rows(self, device: jax.Device) -> int | None:
        return None

    def train_stream(self, seed: int, batch_size: int) -> grain.MapDataset:
        """Each batch comes `policy_updates` times in a row."""
        examples = super().train_stream(seed, batch_size)

        def example(index: int, _: int) -> Batch:
            step, row = divmod(index, batch_size)
            return examples[step // self._updates * batch_size + row]

        return grain.MapDataset.range(1).repeat().map_with_index(example)

    def initial_carry(self, rows: int) -> Replay | None:
        if self._updates == 1:
            return None
        options, scores = self.config.mode, jnp.zeros((rows, self.config.mode.rollouts))
        key = jax.random.key_data(jax.random.split(jax.random.key(0), rows))
        return Replay(
            stored=jnp.zeros(rows, bool),
            key=key,
            actions=jnp.zeros((*scores.shape, options.num_glimpses, options.num_eyes, 3)),
            log_prob=scores,
            advantages=scores,
        )

    @functools.cached_property
    def _model(self) -> SaccadeModel:
        """Without weights. It is kept for its compiled program."""
        return SaccadeModel(self.config, {"params": {"encoder": {}}}, 0, self.source.names)

    def artifacts(self, variables: Variables, final: bool) -> Mapping[str, Artifact]:
        shown = self.valid_data()[: self.config.training.shown_images]
        pictures = [self.valid_images.open(example["index"]) for example in shown]
        return {"gaze": self._model._animation(pictures, variables=variables)}
