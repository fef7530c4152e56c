"""The whole config of a vision run."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax.numpy as jnp

from bdh.config import FRACTION, NON_NEGATIVE, POSITIVE, PROBABILITY, Options, Unused, option, table
from bdh.config.options import fields
from bdh.errors import Error
from bdh.layer.numerics import product_dtype
from bdh.training.config import RunConfig, TrainingConfig
from bdh.training.gdpo import GDPOConfig
from bdh.vision.augment import SCALE, AugmentConfig
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import Framing, OwnSize
from bdh.vision.encoder import EncoderConfig
from bdh.vision.objectives.losses import DistillLossConfig
from bdh.vision.saccade.foveation import Warp
from bdh.vision.saccade.pyramid import PyramidMode
from bdh.vision.teacher import TeacherConfig

_LEJEPA = ("lejepa",)
_SACCADE = ("saccade",)
_SIGREG = ("lejepa", "saccade")
_MASKING = ("mae", "lejepa", "saccade")
_CROSS_VIEW = ("mae", "saccade")
_CLASSIFY = ("classify",)
_PROJECTION = "vision.projection_hidden_dim vision.projection_dim vision.projection_batch_norm"
_OWN_RESOLUTION = "glimpses at a picture's own resolution do not use it; see mode.resolution"


@dataclasses.dataclass(frozen=True)
class ModeConfig(Options):
    prefix = "mode."

    type: Literal["classify", "distill", "lejepa", "mae", "saccade"] = option("mae", "The objective.")
    label_smoothing: float = option(0.1, "The share of a label that all classes get.", FRACTION, only=_CLASSIFY)
    mixup: float = option(0.0, "Blends pairs of images, by a share from Beta(α, α).", NON_NEGATIVE, only=_CLASSIFY)
    cutmix: float = option(0.0, "Pastes a box of one into the other, likewise.", NON_NEGATIVE, only=_CLASSIFY)
    teacher: TeacherConfig = table(TeacherConfig, only=("distill", "saccade"))
    loss: DistillLossConfig = table(DistillLossConfig, only=("distill",))
    views: int = option(2, "Global views of each image; in saccade, rollouts.", POSITIVE, only=_SIGREG)
    local_views: int = option(0, "Smaller views beside them.", NON_NEGATIVE, only=_LEJEPA)
    local_size: int = option(96, "The side of a local view.", POSITIVE, only=_LEJEPA)
    local_min_scale: float = option(0.05, "The smallest share of the area in a local view.", SCALE, only=_LEJEPA)
    local_max_scale: float = option(0.3, "The largest.", SCALE, only=_LEJEPA)
    sigreg_weight: float = option(0.02, "λ: the share of SIGReg in the loss.", PROBABILITY, only=_SIGREG)
    sigreg_directions: int = option(256, "Random directions a step.", POSITIVE, only=_SIGREG)
    recon_weight: float = option(0.0, "Adds this much of the mae loss.", NON_NEGATIVE, only=_LEJEPA)
    mask_ratio: float = option(0.75, "The probability that a patch is masked.", FRACTION, only=_MASKING)
    loss_on_all_patches: bool = option(False, "Visible patches count in the loss too.", only=_MASKING)
    decoder_hidden_dim: int | None = option(
        None,
        "If set, the pixel head has two hidden layers of this width; 0 makes it linear.",
        NON_NEGATIVE,
        only=_MASKING,
    )
    cross_view: bool = option(
        False, "An overlapping crop is visible as context (CroCo); in saccade, to each further eye.", only=_CROSS_VIEW
    )
    min_overlap: float = option(0.25, "The least share of its area that it has in common.", SCALE, only=_CROSS_VIEW)
    memory: Literal["canvas", "synapses", "features"] = option(
        "canvas", "Where glimpses are kept: as pixels, in a causal BDH's ρ, or in grids of features.", only=_SACCADE
    )
    wipe_memory: bool = option(False, "A baseline: every glimpse meets an empty memory.", only=_SACCADE)
    resolution: Literal["auto", "own", "resized"] = option(
        "auto", "Glimpse the picture as it is, or at vision.image_size; auto is own, but for canvas.", only=_SACCADE
    )
    num_glimpses: int = option(4, "Glimpses of each eye.", POSITIVE, only=_SACCADE)
    min_glimpses: int | None = option(
        None, "If set, each batch draws its glimpses from this many to num_glimpses.", POSITIVE, only=_SACCADE
    )
    num_eyes: int = option(1, "Eyes, which share weights and the memory.", POSITIVE, only=_SACCADE)
    inner_steps: int = option(2, "Rounds of the layer a glimpse.", POSITIVE, only=_SACCADE)
    eye_sync: float = option(
        0.0, "After each, an eye's summary moves this share towards the eyes' mean.", PROBABILITY, only=_SACCADE
    )
    cross_eye_steps: int = option(0, "Further rounds, over all eyes' tokens together.", NON_NEGATIVE, only=_SACCADE)
    summary_rate: float = option(1.0, "The share of a summary that a glimpse replaces.", SCALE, only=_SACCADE)
    memory_dim: int | None = option(None, "Of a feature grid's cell; embed_dim by default.", POSITIVE, only=_SACCADE)
    gaze_code: Literal["cartesian", "polar"] = option(
        "cartesian", "A glimpse's place is told as waves of x and y, or of angle, distance and σ.", only=_SACCADE
    )
    glimpse_size: int = option(16, "Samples a side.", POSITIVE, only=_SACCADE)
    glimpse_patch_size: int = option(4, "Samples a side of one token.", POSITIVE, only=_SACCADE)
    cell_size: int = option(8, "Pixels a side of the reconstruction that one vector decodes.", POSITIVE, only=_SACCADE)
    pyramid_levels: int = option(4, "Levels of a resized image, and of the feature grids.", POSITIVE, only=_SACCADE)
    pyramid_mode: PyramidMode = option("stacked", "The kind of pyramid.", only=_SACCADE)
    warp: Warp = option("warped", "How samples are spaced.", only=_SACCADE)
    subsamples: int = option(1, "Samples a side within a stretched pixel.", POSITIVE, only=_SACCADE)
    fovea_radius_scale: float = option(2.0, "A glimpse's radius over its sigma.", POSITIVE, only=_SACCADE)
    gaze: Literal["learned", "random", "fixed"] = option("learned", "The other two are baselines.", only=_SACCADE)
    anchored_gaze: bool = option(False, "A learned gaze shifts the fixed one, rather than pointing.", only=_SACCADE)
    gaze_noise: float = option(0.1, "The initial deviation of the noise on an action.", POSITIVE, only=_SACCADE)
    learn_gaze_noise: bool = option(True, "Whether GDPO may change that deviation.", only=_SACCADE)
    detach_policy_from_recon: bool = option(False, "No gradient passes through the sampler.", only=_SACCADE)
    gaze_discount: float = option(
        1.0, "Scales a gradient each time it passes back from a glimpse to the gaze.", SCALE, only=_SACCADE
    )
    backprop_glimpses: int = option(0, "Cut gradients every this many glimpses; 0 never.", NON_NEGATIVE, only=_SACCADE)
    pixel_weight: float = option(1.0, "Of the reconstruction's squared error.", NON_NEGATIVE, only=_SACCADE)
    classify_weight: float = option(0.0, "Adds this much cross-entropy to the loss.", NON_NEGATIVE, only=_SACCADE)
    classify_reward_weight: float = option(
        0.0, "And this much of it to the error that rewards measure.", NON_NEGATIVE, only=_SACCADE
    )
    lejepa_weight: float = option(0.0, "Adds this much LeJEPA among an image's rollouts.", NON_NEGATIVE, only=_SACCADE)
    distill_weight: float = option(
        0.0, "Adds this much 1 − cosine to the teacher's stored summary.", NON_NEGATIVE, only=_SACCADE
    )
    hard_reward: Literal["auto", "over_blank", "total"] = option(
        "auto",
        "Each glimpse's gain over a blank one, or the fall of the error; auto is total for canvas.",
        only=_SACCADE,
    )
    reward_scale: float = option(100.0, "Lifts rewards well above √norm_epsilon.", POSITIVE, only=_SACCADE)
    policy_updates: int = option(1, "Steps on each batch's rollouts; the clip acts from 2.", POSITIVE, only=_SACCADE)
    batch_repeats: int = option(1, "Fresh rollouts of a batch, in turn, for one update.", POSITIVE, only=_SACCADE)
    gdpo: GDPOConfig = table(GDPOConfig, only=_SACCADE)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def masks(self) -> bool:
        return self.type == "mae" or bool(self.recon_weight) or self.cross_view

    @property
    def uses_gdpo(self) -> bool:
        return self.gdpo.enabled and self.gaze == "learned"

    @property
    def own_resolution(self) -> bool:
        if self.resolution == "auto":
            return self.memory != "canvas" and not self.cross_view
        return self.resolution == "own"

    @property
    def rewards_over_blank(self) -> bool:
        return self.memory != "canvas" if self.hard_reward == "auto" else self.hard_reward == "over_blank"

    @property
    def rollouts(self) -> int:
        """G, of each image in training."""
        return max(self.gdpo.group_size if self.uses_gdpo else 1, self.views if self.lejepa_weight else 1)

    @property
    def glimpse_grid(self) -> int:
        return self.glimpse_size // self.glimpse_patch_size

    @property
    def samples(self) -> int:
        """Of all glimpses and eyes."""
        return self.glimpse_size**2 * self.num_glimpses * self.num_eyes

    def unused(self) -> Iterator[Unused]:
        if not self.cross_view:
            yield "min_overlap", "mode.cross_view is off"
        if self.type == "lejepa" and not self.recon_weight:
            yield "mask_ratio loss_on_all_patches decoder_hidden_dim", "mode.recon_weight is 0"
        if not self.local_views:
            yield "local_size local_min_scale local_max_scale", "mode.local_views is 0"
        if self.type == "saccade":
            yield from self._unused_by_saccades()

    def _unused_by_saccades(self) -> Iterator[Unused]:
        yield "teacher.patches", "a saccade model learns from the summary alone"
        if self.memory == "canvas":
            yield "cell_size gaze_code decoder_hidden_dim", "mode.memory=canvas has its own stem and decoder"
        if self.memory != "features":
            yield "eye_sync cross_eye_steps memory_dim", "only mode.memory=features has it"
        if self.num_eyes == 1:
            yield "eye_sync", "mode.num_eyes is 1"
        if not self.distill_weight:
            yield "teacher", "mode.distill_weight is 0"
        if not self.cross_view:
            yield "mask_ratio loss_on_all_patches", "mode.cross_view is off"
        if self.own_resolution:
            yield "pyramid_mode subsamples" + " pyramid_levels" * (self.memory != "features"), _OWN_RESOLUTION
        if self.memory == "synapses" and not self.pixel_weight:
            yield "cell_size", "mode.pixel_weight is 0"
        if not self.lejepa_weight:
            yield "views sigreg_weight sigreg_directions", "mode.lejepa_weight is 0"
        if self.gaze != "learned":
            yield "gaze_noise gaze_discount detach_policy_from_recon gdpo", f"mode.gaze is {self.gaze}"
        if self.detach_policy_from_recon:
            yield "gaze_discount", "no gradient passes through the sampler"
        if not self.gdpo.enabled:
            yield (
                " ".join(f"gdpo.{name}" for name in fields(GDPOConfig) if name != "enabled")
                + " learn_gaze_noise hard_reward reward_scale policy_updates classify_reward_weight",
                "the gaze does not learn by GDPO",
            )

    def validate(self) -> None:
        if (self.min_glimpses or 0) > self.num_glimpses:
            raise Error(f"mode.min_glimpses must not exceed mode.num_glimpses ({self.num_glimpses})")
        if not (self.pixel_weight or self.classify_weight or self.lejepa_weight or self.distill_weight):
            raise Error("there is no loss; set mode.pixel_weight, mode.classify_weight or mode.lejepa_weight")
        if self.uses_gdpo and not (self.pixel_weight or self.classify_reward_weight):
            raise Error("GDPO has no reward; set mode.pixel_weight or mode.classify_reward_weight")
        if self.glimpse_size % self.glimpse_patch_size:
            raise Error("mode.glimpse_patch_size must divide mode.glimpse_size")
        if self.classify_reward_weight and not self.classify_weight:
            raise Error("mode.classify_reward_weight needs a classifier; set mode.classify_weight too")
        if self.detach_policy_from_recon and self.gaze == "learned" and not self.gdpo.enabled:
            raise Error("mode.detach_policy_from_recon leaves the gaze to GDPO, so it needs mode.gdpo.enabled")
        if self.masks and not (self.mask_ratio or self.loss_on_all_patches):
            raise Error("mode.mask_ratio=0 leaves no masked patch to score; set mode.loss_on_all_patches")
        if self.type == "saccade" and self.cross_view and (self.num_eyes < 2 or self.own_resolution):
            raise Error("mode.cross_view needs mode.num_eyes of at least 2, and mode.resolution auto or resized")
        if self.distill_weight and self.teacher.type != "features":
            raise Error("mode.distill_weight needs mode.teacher.type=features, which `bdh features` writes")
        needs_patches = self.teacher.type != "features" or self.loss.patch_mse_weight or self.loss.rel_weight
        if self.type == "distill" and needs_patches and not self.teacher.patches:
            raise Error("mode.teacher.patches=false needs stored features, and mode.loss without terms on patches")
        if self.batch_repeats > 1 and self.policy_updates > 1:
            raise Error("mode.batch_repeats and mode.policy_updates cannot both be above 1")
        if self.views + self.local_views < 2:
            raise Error("mode.views and mode.local_views must add up to at least 2")
        if self.local_min_scale > self.local_max_scale:
            raise Error("mode.local_min_scale must not exceed mode.local_max_scale")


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
            yield "augment.resize_short augment.blur_prob", _OWN_RESOLUTION
