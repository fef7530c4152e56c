"""The keys of a vision config that its other values leave without effect."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bdh.vision.config import VisionConfig


def ignored_keys(config: "VisionConfig") -> Iterator[tuple[str, str]]:
    """Keys or beginnings of keys, each with the reason. A mode's own keys are errors under another mode."""
    mode = config.mode
    saccade, lejepa, own = mode.type == "saccade", mode.type == "lejepa", mode.own_resolution
    cases = {
        "a saccade model has glimpses; see mode.glimpse_patch_size, mode.num_glimpses and mode.inner_steps": (
            saccade,
            "vision.patch_size vision.pos_encoding vision.steps vision.use_cls_token vision.local_heads "
            "training.rollout_",
        ),
        "mode.memory=canvas has its own stem and decoder": (
            saccade and mode.memory == "canvas",
            "vision.patch_embed_mode mode.cell_size mode.gaze_code mode.decoder_hidden_dim",
        ),
        "only mode.memory=features has it": (
            saccade and mode.memory != "features",
            "mode.eye_sync mode.cross_eye_steps mode.memory_dim",
        ),
        "mode.num_eyes is 1": (saccade and mode.num_eyes == 1, "mode.eye_sync"),
        "mode.distill_weight is 0": (saccade and not mode.distill_weight, "mode.teacher."),
        "a saccade model learns from the summary alone": (saccade, "mode.teacher.patches"),
        "mode.cross_view is off": (
            not mode.cross_view,
            "mode.min_overlap" + " mode.mask_ratio mode.loss_on_all_patches" * saccade,
        ),
        "mode.memory=synapses has causal attention": (mode.memory == "synapses", "vision.attention_mode"),
        "glimpses at a picture's own resolution do not use it; see mode.resolution": (
            own,
            "mode.pyramid_mode mode.subsamples augment.resize_short augment.blur_prob"
            + " mode.pyramid_levels" * (mode.memory != "features"),
        ),
        "mode.pixel_weight is 0": (mode.memory == "synapses" and not mode.pixel_weight, "mode.cell_size"),
        "mode.lejepa_weight is 0": (
            saccade and not mode.lejepa_weight,
            "mode.views mode.sigreg_" + " vision.projection_" * (not mode.distill_weight),
        ),
        f"mode.gaze is {mode.gaze}": (
            mode.gaze != "learned",
            "mode.anchored_gaze mode.gaze_noise mode.detach_policy_from_recon mode.gdpo.enabled",
        ),
        "no gradient passes through the sampler": (
            mode.gaze != "learned" or mode.detach_policy_from_recon,
            "mode.gaze_discount",
        ),
        "the gaze does not learn by GDPO": (
            saccade and not mode.uses_gdpo,
            "mode.gdpo.group_size mode.gdpo.hard_ mode.gdpo.easy_ mode.gdpo.policy_ mode.gdpo.norm_ "
            "mode.learn_gaze_noise "
            "mode.gdpo.decoupled mode.hard_reward mode.reward_scale mode.policy_updates mode.classify_reward_weight",
        ),
        f"{mode.type} has no projection head": (mode.type in ("mae", "classify"), "vision.projection_"),
        "mode.recon_weight is 0": (
            lejepa and not mode.recon_weight,
            "mode.mask_ratio mode.loss_on_all_patches mode.decoder_hidden_dim",
        ),
        "mode.local_views is 0": (lejepa and not mode.local_views, "mode.local_size mode.local_min_ mode.local_max_"),
        "augment.color_jitter_prob is 0": (
            not config.augment.color_jitter_prob,
            "augment.brightness augment.contrast augment.saturation augment.hue",
        ),
    }
    for reason, (holds, keys) in cases.items():
        yield from ((key, reason) for key in keys.split() if holds)
