"""The whole config of a vision run."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp

from bdh.config import NON_NEGATIVE, POSITIVE, Unused, option, table
from bdh.errors import Error
from bdh.layer.chips import Chip, product_dtype
from bdh.training.config import RunConfig, TrainingConfig
from bdh.vision.augment import AugmentConfig
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import Framing, OwnSize
from bdh.vision.encoder import EncoderConfig
from bdh.vision.objectives.config import ClassifyOptions
from bdh.vision.saccade.config import OWN_RESOLUTION, SaccadeOptions

_PROJECTION = "vision.projection_hidden_dim vision.projection_dim vision.projection_batch_norm"


@dataclasses.dataclass(frozen=True)
class ModeConfig(SaccadeOptions, ClassifyOptions):
    """The keys of all objectives, in one table."""


@dataclasses.dataclass(frozen=True)
class VisionTrainingConfig(TrainingConfig):
    rollout_min_steps: int | None = option(
        None, "The fewest steps a batch may draw; vision.steps by default.", POSITIVE
    )
    rollout_max_steps: int | None = option(None, "The most, and validation's; vision.steps by default.", POSITIVE)
    rollout_backprop_steps: int = option(0, "Only this many last steps carry gradient; 0 means all.", NON_NEGATIVE)
    freeze_encoder: bool = option(False, "Only the heads train, as on the weights of init_from.")
    shown_images: int = option(8, "Images in each validation's pictures; 0 draws none.", NON_NEGATIVE, free=True)


@dataclasses.dataclass(frozen=True)
class VisionConfig(RunConfig):
    training: VisionTrainingConfig = table(VisionTrainingConfig)
    dataset: ImagesConfig = table(ImagesConfig, free=True)  # a run knows its data by content
    vision: EncoderConfig = table(EncoderConfig)
    augment: AugmentConfig = table(AugmentConfig)
    mode: ModeConfig = table(ModeConfig)

    def validate(self) -> None:
        if self.least_steps > self.most_steps:
            raise Error(
                f"training.rollout_min_steps ({self.least_steps}) must not exceed training.rollout_max_steps "
                f"({self.most_steps}); both default to vision.steps"
            )
        if self.mode.type == "saccade":
            if self.vision.type == "vit" or self.vision.patch_embed_mode == "identity":
                raise Error("a saccade model needs vision.type=bdh, and vision.patch_embed_mode linear or conv")
            if not self.vision.share_weights and (self.mode.eye_sync or self.mode.cross_eye_steps):
                raise Error("mode.eye_sync and mode.cross_eye_steps need vision.share_weights")
        elif not self.vision.recurrent and not self.least_steps == self.most_steps == self.vision.steps:
            raise Error("each round has its own weights, so training.rollout_min_steps and _max_steps must be unset")
        if (self.augment.resize_short or self.vision.image_size) < self.vision.image_size:
            raise Error(f"augment.resize_short must be at least vision.image_size ({self.vision.image_size})")

    def product_dtype(self) -> jnp.dtype:
        return product_dtype(self.vision.dtype)

    @property
    def chip(self) -> Chip | None:
        return self.vision.chip

    def for_chip(self, chip: Chip) -> Self:
        dtype: Any = chip.dtype if self.vision.dtype == "auto" else self.vision.dtype
        return dataclasses.replace(self, vision=dataclasses.replace(self.vision, chip=chip, dtype=dtype))

    @property
    def least_steps(self) -> int:
        return self.training.rollout_min_steps or self.vision.steps

    @property
    def most_steps(self) -> int:
        return self.training.rollout_max_steps or self.vision.steps

    @property
    def centre(self) -> Framing:
        """How validation, probes and `embed` see an image."""
        return Framing(
            self.vision.image_size, self.vision.in_channels, self.augment.resize_short or self.vision.image_size
        )

    @property
    def canvas(self) -> Framing:
        """How a training image waits to be cropped."""
        resized = None if self.mode.own_resolution else self.augment.resize_short
        size = self.dataset.load_size or resized or self.vision.image_size
        return Framing(size, self.vision.in_channels)

    @property
    def validation_framing(self) -> Framing | OwnSize:
        return OwnSize(self.vision.in_channels, self.dataset.load_size) if self.mode.own_resolution else self.centre

    @property
    def training_framing(self) -> Framing | OwnSize:
        return self.validation_framing if self.mode.own_resolution else self.canvas

    @property
    def cell_grid(self) -> int:
        """Cells a side of a saccade model's reconstruction."""
        return -(-self.vision.image_size // self.mode.cell_size)

    @property
    def sharp_augment(self) -> AugmentConfig:
        """For glimpses, whose samples are not evenly spaced."""
        return dataclasses.replace(self.augment, blur_prob=0.0)

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        mode = self.mode
        if mode.type in ("mae", "classify"):
            yield _PROJECTION, f"{mode.type} has no projection head"
        if mode.type != "saccade":
            return
        yield (
            "vision.patch_size vision.pos_encoding vision.steps vision.use_cls_token vision.local_heads "
            "training.rollout_min_steps training.rollout_max_steps training.rollout_backprop_steps",
            "a saccade model has glimpses; see mode.glimpse_patch_size, mode.num_glimpses and mode.inner_steps",
        )
        if not (mode.lejepa_weight or mode.distill_weight):
            yield _PROJECTION, "mode.lejepa_weight and mode.distill_weight are 0"
        if mode.memory == "canvas":
            yield "vision.patch_embed_mode", "mode.memory=canvas has its own stem"
        if mode.memory == "synapses":
            yield "vision.attention_mode", "mode.memory=synapses has causal attention"
        if mode.own_resolution:
            yield "augment.resize_short augment.blur_prob", OWN_RESOLUTION
