"""The keys of the `mode` table that the objectives on whole images have. A saccade model borrows some."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from bdh.config import FRACTION, NON_NEGATIVE, POSITIVE, PROBABILITY, Options, Unused, option, table
from bdh.errors import Error
from bdh.vision.augment import SCALE
from bdh.vision.objectives.losses import DistillLossConfig
from bdh.vision.teacher import TeacherConfig

_CLASSIFY = ("classify",)
_LEJEPA = ("lejepa",)
_SIGREG = ("lejepa", "saccade")
_MASKING = ("mae", "lejepa", "saccade")
_CROSS_VIEW = ("mae", "saccade")


@dataclasses.dataclass(frozen=True)
class ObjectiveOptions(Options):
    prefix = "mode."

    type: Literal["classify", "distill", "lejepa", "mae", "saccade"] = option("mae", "The objective.")


@dataclasses.dataclass(frozen=True)
class ClassifyOptions(ObjectiveOptions):
    label_smoothing: float = option(0.1, "The share of a label that all classes get.", FRACTION, only=_CLASSIFY)
    mixup: float = option(0.0, "Blends pairs of images, by a share from Beta(α, α).", NON_NEGATIVE, only=_CLASSIFY)
    cutmix: float = option(0.0, "Pastes a box of one into the other, likewise.", NON_NEGATIVE, only=_CLASSIFY)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


@dataclasses.dataclass(frozen=True)
class DistillOptions(ObjectiveOptions):
    teacher: TeacherConfig = table(TeacherConfig, only=("distill", "saccade"))
    loss: DistillLossConfig = table(DistillLossConfig, only=("distill",))

    def validate(self) -> None:
        super().validate()
        needs_patches = self.teacher.type != "features" or self.loss.patch_mse_weight or self.loss.rel_weight
        if self.type == "distill" and needs_patches and not self.teacher.patches:
            raise Error("mode.teacher.patches=false needs stored features, and mode.loss without terms on patches")


@dataclasses.dataclass(frozen=True)
class MaeOptions(ObjectiveOptions):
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

    @property
    def masks(self) -> bool:
        return self.type == "mae" or self.cross_view

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if not self.cross_view:
            yield "min_overlap", "mode.cross_view is off"

    def validate(self) -> None:
        super().validate()
        if self.masks and not (self.mask_ratio or self.loss_on_all_patches):
            raise Error("mode.mask_ratio=0 leaves no masked patch to score; set mode.loss_on_all_patches")


@dataclasses.dataclass(frozen=True)
class LejepaOptions(MaeOptions):
    views: int = option(2, "Global views of each image; in saccade, rollouts.", POSITIVE, only=_SIGREG)
    local_views: int = option(0, "Smaller views beside them.", NON_NEGATIVE, only=_LEJEPA)
    local_size: int = option(96, "The side of a local view.", POSITIVE, only=_LEJEPA)
    local_min_scale: float = option(0.05, "The smallest share of the area in a local view.", SCALE, only=_LEJEPA)
    local_max_scale: float = option(0.3, "The largest.", SCALE, only=_LEJEPA)
    sigreg_weight: float = option(0.02, "λ: the share of SIGReg in the loss.", PROBABILITY, only=_SIGREG)
    sigreg_directions: int = option(256, "Random directions a step.", POSITIVE, only=_SIGREG)
    recon_weight: float = option(0.0, "Adds this much of the mae loss.", NON_NEGATIVE, only=_LEJEPA)

    @property
    def masks(self) -> bool:
        return bool(self.recon_weight) or super().masks

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if self.type == "lejepa" and not self.recon_weight:
            yield "mask_ratio loss_on_all_patches decoder_hidden_dim", "mode.recon_weight is 0"
        if not self.local_views:
            yield "local_size local_min_scale local_max_scale", "mode.local_views is 0"

    def validate(self) -> None:
        super().validate()
        if self.views + self.local_views < 2:
            raise Error("mode.views and mode.local_views must add up to at least 2")
        if self.local_min_scale > self.local_max_scale:
            raise Error("mode.local_min_scale must not exceed mode.local_max_scale")
