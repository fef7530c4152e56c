"""The keys of the `mode` table that a saccade model has."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

from bdh.config import NON_NEGATIVE, POSITIVE, PROBABILITY, Check, Unused, option, table
from bdh.config.options import fields, up_to
from bdh.errors import Error
from bdh.training.gdpo import GDPOConfig
from bdh.vision.augment import SCALE
from bdh.vision.objectives.config import DistillOptions, LejepaOptions
from bdh.vision.saccade.foveation import SIGMA_RANGE, Warp
from bdh.vision.saccade.pyramid import PyramidMode

OWN_RESOLUTION = "glimpses at a picture's own resolution do not use it; see mode.resolution"

_SIGMA = Check(lambda x: SIGMA_RANGE[0] <= x <= SIGMA_RANGE[1], "from {} to {}".format(*SIGMA_RANGE))
_option, _table = (functools.partial(declare, only=("saccade",)) for declare in (option, table))


@dataclasses.dataclass(frozen=True)
class SaccadeOptions(LejepaOptions, DistillOptions):
    memory: Literal["canvas", "synapses", "features"] = _option(
        "canvas", "Where glimpses are kept: as pixels, in a causal BDH's ρ, or in grids of features."
    )
    wipe_memory: bool = _option(False, "A baseline: every glimpse meets an empty memory.")
    resolution: Literal["auto", "own", "resized"] = _option(
        "auto", "Glimpse the picture as it is, or at vision.image_size; auto is own, but for canvas."
    )
    num_glimpses: int = _option(4, "Glimpses of each eye.", POSITIVE)
    min_glimpses: int | None = _option(
        None, "If set, each batch draws its glimpses from this many to num_glimpses.", POSITIVE
    )
    num_eyes: int = _option(1, "Eyes, which share weights and the memory.", POSITIVE)
    inner_steps: int = _option(2, "Rounds of the layer a glimpse.", POSITIVE)
    eye_sync: float = _option(0.0, "After each, an eye's summary moves this share towards the eyes' mean.", PROBABILITY)
    cross_eye_steps: int = _option(0, "Further rounds, over all eyes' tokens together.", NON_NEGATIVE)
    summary_rate: float = _option(1.0, "The share of a summary that a glimpse replaces.", SCALE)
    memory_dim: int | None = _option(None, "Of a feature grid's cell; embed_dim by default.", POSITIVE)
    gaze_code: Literal["cartesian", "polar"] = _option(
        "cartesian", "A glimpse's place is told as waves of x and y, or of angle, distance and σ."
    )
    glimpse_size: int = _option(16, "Samples a side.", POSITIVE)
    glimpse_patch_size: int = _option(4, "Samples a side of one token.", POSITIVE)
    cell_size: int = _option(8, "Pixels a side of the reconstruction that one vector decodes.", POSITIVE)
    pyramid_levels: int = _option(4, "Levels of a resized image, and of the feature grids.", POSITIVE)
    pyramid_mode: PyramidMode = _option("stacked", "The kind of pyramid.")
    warp: Warp = _option("warped", "How samples are spaced.")
    subsamples: int = _option(1, "Samples a side within a stretched pixel.", POSITIVE)
    fovea_radius_scale: float = _option(2.0, "A glimpse's radius over its sigma.", POSITIVE)
    gaze: Literal["search", "learned", "random", "fixed"] = _option(
        "learned", "Drawn from scores on an overview, or regressed from the summary. The last two are baselines."
    )
    overview_size: int = _option(16, "Samples a side of the overview on which the gaze searches.", up_to(256))
    gaze_sigmas: tuple[float, ...] = _option(
        (0.07, 0.14), "The widths among which it chooses, as fractions of the shorter side.", _SIGMA
    )
    may_stop: bool = _option(False, "The model stops looking once it is sure; GDPO rewards the pixels that it saves.")
    anchored_gaze: bool = _option(False, "A learned gaze shifts the fixed one, rather than pointing.")
    gaze_noise: float = _option(0.1, "The initial deviation of the noise on an action.", POSITIVE)
    learn_gaze_noise: bool = _option(True, "Whether GDPO may change that deviation.")
    detach_policy_from_recon: bool = _option(False, "No gradient passes through the sampler.")
    gaze_discount: float = _option(1.0, "Scales a gradient each time it passes back from a glimpse to the gaze.", SCALE)
    backprop_glimpses: int = _option(0, "Cut gradients every this many glimpses; 0 never.", NON_NEGATIVE)
    pixel_weight: float = _option(1.0, "Of the reconstruction's squared error.", NON_NEGATIVE)
    classify_weight: float = _option(0.0, "Adds this much cross-entropy to the loss.", NON_NEGATIVE)
    classify_reward_weight: float = _option(0.0, "And this much of it to the error that rewards measure.", NON_NEGATIVE)
    lejepa_weight: float = _option(0.0, "Adds this much LeJEPA among an image's rollouts.", NON_NEGATIVE)
    distill_weight: float = _option(0.0, "Adds this much 1 − cosine to the teacher's stored summary.", NON_NEGATIVE)
    hard_reward: Literal["auto", "answer", "over_blank", "total"] = _option(
        "auto",
        "The right class's probability, each glimpse's gain over a blank one, or the fall of the error. "
        "auto is answer for a classifier that searches or stops, and otherwise total for canvas and over_blank.",
    )
    entropy_weight: float = _option(0.0, "Subtracts this much of the gaze's entropy from the loss.", NON_NEGATIVE)
    reward_scale: float = _option(100.0, "Lifts rewards well above √norm_epsilon.", POSITIVE)
    policy_updates: int = _option(1, "Steps on each batch's rollouts; the clip acts from 2.", POSITIVE)
    batch_repeats: int = _option(1, "Fresh rollouts of a batch, in turn, for one update.", POSITIVE)
    gdpo: GDPOConfig = _table(GDPOConfig)

    @property
    def learns_gaze(self) -> bool:
        return self.gaze in ("search", "learned")

    @property
    def uses_gdpo(self) -> bool:
        return self.gdpo.enabled and self.learns_gaze

    @property
    def own_resolution(self) -> bool:
        if self.resolution == "auto":
            return self.memory != "canvas" and not self.cross_view
        return self.resolution == "own"

    @property
    def reward(self) -> str:
        if self.hard_reward != "auto":
            return self.hard_reward
        if self.classify_weight and (self.gaze == "search" or self.may_stop):
            return "answer"
        return "total" if self.memory == "canvas" else "over_blank"

    @property
    def rollouts(self) -> int:
        """G, of each image in training."""
        return max(self.gdpo.group_size if self.uses_gdpo else 1, self.views if self.lejepa_weight else 1)

    @property
    def glimpse_grid(self) -> int:
        return self.glimpse_size // self.glimpse_patch_size

    def samples(self, glimpses: Any) -> Any:
        """The pixels that all eyes take in so many glimpses, with the overview's."""
        return self.glimpse_size**2 * glimpses * self.num_eyes + self.overview_size**2 * (self.gaze == "search")

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if self.type != "saccade":
            return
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
            yield "pyramid_mode subsamples" + " pyramid_levels" * (self.memory != "features"), OWN_RESOLUTION
        if self.memory == "synapses" and not self.pixel_weight:
            yield "cell_size", "mode.pixel_weight is 0"
        if not self.lejepa_weight:
            yield "views sigreg_weight sigreg_directions", "mode.lejepa_weight is 0"
        if self.gaze != "learned":
            others = " anchored_gaze learn_gaze_noise" if self.gaze == "search" else " gdpo entropy_weight"
            yield "gaze_noise gaze_discount detach_policy_from_recon" + others, f"mode.gaze is {self.gaze}"
        if self.gaze != "search":
            yield "overview_size gaze_sigmas", f"mode.gaze is {self.gaze}"
        if self.reward == "answer":
            yield "reward_scale classify_reward_weight", "the reward is the answer"
        if self.detach_policy_from_recon:
            yield "gaze_discount", "no gradient passes through the sampler"
        if not self.gdpo.enabled:
            yield (
                " ".join(f"gdpo.{name}" for name in fields(GDPOConfig) if name != "enabled")
                + " learn_gaze_noise hard_reward entropy_weight reward_scale policy_updates classify_reward_weight",
                "the gaze does not learn by GDPO",
            )

    def validate(self) -> None:
        super().validate()
        if (self.min_glimpses or 0) > self.num_glimpses:
            raise Error(f"mode.min_glimpses must not exceed mode.num_glimpses ({self.num_glimpses})")
        if not (self.pixel_weight or self.classify_weight or self.lejepa_weight or self.distill_weight):
            raise Error("there is no loss; set mode.pixel_weight, mode.classify_weight or mode.lejepa_weight")
        self._check_rewards()
        if self.glimpse_size % self.glimpse_patch_size:
            raise Error("mode.glimpse_patch_size must divide mode.glimpse_size")
        if self.classify_reward_weight and not self.classify_weight:
            raise Error("mode.classify_reward_weight needs a classifier; set mode.classify_weight too")
        if self.detach_policy_from_recon and self.gaze == "learned" and not self.gdpo.enabled:
            raise Error("mode.detach_policy_from_recon leaves the gaze to GDPO, so it needs mode.gdpo.enabled")
        if self.type == "saccade" and self.cross_view and (self.num_eyes < 2 or self.own_resolution):
            raise Error("mode.cross_view needs mode.num_eyes of at least 2, and mode.resolution auto or resized")
        if self.distill_weight and self.teacher.type != "features":
            raise Error("mode.distill_weight needs mode.teacher.type=features, which `bdh features` writes")
        if self.batch_repeats > 1 and self.policy_updates > 1:
            raise Error("mode.batch_repeats and mode.policy_updates cannot both be above 1")
        if self.gaze == "search" and (self.cross_view or not self.gaze_sigmas):
            raise Error("mode.gaze=search needs at least one of mode.gaze_sigmas, and cannot serve mode.cross_view")

    def _check_rewards(self) -> None:
        if self.gaze == "search" and not self.gdpo.enabled:
            raise Error("mode.gaze=search learns from rewards alone, so it needs mode.gdpo.enabled")
        if self.may_stop and not (self.uses_gdpo and self.reward == "answer"):
            raise Error("mode.may_stop needs a classifier, a gaze that GDPO trains, and mode.hard_reward=answer")
        if self.may_stop and (self.min_glimpses or self.policy_updates > 1):
            raise Error("mode.may_stop cannot serve mode.min_glimpses or mode.policy_updates")
        if self.uses_gdpo and self.reward == "answer" and not self.classify_weight:
            raise Error("mode.hard_reward=answer needs a classifier; set mode.classify_weight")
        if self.uses_gdpo and self.reward != "answer" and not (self.pixel_weight or self.classify_reward_weight):
            raise Error("GDPO has no reward; set mode.pixel_weight or mode.classify_reward_weight")
