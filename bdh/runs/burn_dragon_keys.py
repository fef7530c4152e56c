"""The keys of burn_dragon 0.4's vision files, by what becomes of them. A key that ends in a dot stands for a table."""

from bdh.json_types import Json

# Its defaults where they are not those of our vision base. Burn's AdamW adds 1e-5 to the denominator.
DEFAULTS: dict[str, Json] = {
    "seed": 1337,
    "dataset.imagenet_root": "data/imagenet1k",
    "dataset.train_dir": "train",
    "dataset.val_dir": "val",
    "training.batch_size": 64,
    "training.max_iters": 1000,
    "optimizer.type": "adamw",
    "optimizer.b2": 0.999,
    "optimizer.eps": 1e-5,
    "optimizer.grad_clip_norm": None,
    "optimizer.lr_schedule.type": "constant",
    "vision.image_size": 224,
    "vision.patch_size": 16,
    "vision.embed_dim": 256,
    "vision.steps": 6,
    "vision.dropout": 0.1,
    "vision.use_cls_token": True,
    "augment.min_scale": 0.08,
    "augment.color_jitter_prob": 1.0,
    "augment.saturation": 0.0,
    "mode.type": "distill",
}
MODE_DEFAULTS: dict[str, dict[str, Json]] = {
    "distill": {"mode.teacher.type": "features"},
    "lejepa": {"mode.views": 4, "mode.loss.recon.hidden_dim": 256},
    "mae": {"mode.loss.recon.hidden_dim": 256},
    "saccade": {
        "mode.memory": "features",
        "mode.resolution": "resized",
        "mode.learn_gaze_noise": False,
        "mode.inner_steps": 1,
        "mode.pyramid_mode": "laplacian",
        "mode.fovea_radius_scale": 1.0,
        "mode.loss.recon.hidden_dim": 256,
        "mode.policy.action_noise_std": 0.05,
        "mode.policy.gdpo.group_size": 1,
    },
}

RENAMED = {
    "vision.latent_activation": "vision.activation",
    "mode.local_image_size": "mode.local_size",
    "mode.loss.lejepa.lambda": "mode.sigreg_weight",
    "mode.loss.lejepa.sigreg_proj_dim": "mode.sigreg_directions",
    "mode.loss.recon.mask_ratio": "mode.mask_ratio",
    "mode.loss.recon.loss_on_all_patches": "mode.loss_on_all_patches",
    "mode.loss.recon.full_loss": "mode.loss_on_all_patches",
    "mode.loss.recon.hidden_dim": "mode.decoder_hidden_dim",
    "mode.cross_view.enabled": "mode.cross_view",
    "mode.cross_view.min_overlap": "mode.min_overlap",
    "mode.teacher.feature_dim": "vision.projection_dim",
    "mode.traj_update_alpha": "mode.summary_rate",
    "mode.mip_levels": "mode.pyramid_levels",
    "mode.pyramid_feature_dim": "mode.memory_dim",
    "mode.fovea_warp_mode": "mode.warp",
    "mode.fovea_subsamples": "mode.subsamples",
    "mode.tbptt.step_count": "mode.backprop_glimpses",
    "mode.policy.detach_policy_from_recon": "mode.detach_policy_from_recon",
    "mode.policy.action_noise_std": "mode.gaze_noise",
    "mode.policy.gdpo.": "mode.gdpo.",
}
# In saccade mode. Other modes take only the value that turns each off.
OF_SACCADES: dict[str, tuple[str, Json]] = {
    "vision.num_eyes": ("mode.num_eyes", 1),
    "vision.cls_sync_alpha": ("mode.eye_sync", 0),
    "vision.cross_eye_steps": ("mode.cross_eye_steps", 0),
    "training.batch_repeats": ("mode.batch_repeats", 1),
}

# The one value that is built, and the key whose being 0 makes any other harmless.
FIXED: dict[str, tuple[Json, str | None]] = {
    "vision.token_state_norm": (True, None),
    "vision.token_norm": (True, None),
    "augment.blur_sigma_min": (0.1, "augment.blur_prob"),
    "augment.blur_sigma_max": (2.0, "augment.blur_prob"),
    "augment.solarize_threshold": (128, "augment.solarize_prob"),
    "mode.loss.lejepa.sigreg_knots": (17, None),
    "mode.loss.lejepa.sigreg_t_max": (3.0, None),
    "mode.teacher.register_tokens": (0, None),
    "mode.cross_view.fuse_alpha": (0, None),
    "mode.cross_view.visible_weight": (0, None),
    "mode.traj_tokens": (1, None),
    "mode.input_projection.type": ("linear", None),
    "mode.policy.location_embedding.noise_std": (0, None),
    "mode.policy.info_reward.stride": (1, None),
    "mode.policy.info_reward.null_mode": ("zero", None),
}

# They steer its kernels, allocator, loader, files and tests, or follow from other keys here.
NO_MEANING = (
    *("bench.", "test.", "mode.cache.", "augment.image_size"),
    *(f"dataset.{name}" for name in ("prefetch_batches", "prefetch_workers", "prefetch_to_device")),
    *(f"dataset.{name}" for name in ("cache_capacity", "cache_preprocessed")),
    *(f"training.{name}" for name in ("train_repeat_chunk", "max_device_memory_mb", "device_memory_check_every")),
    *(f"training.{name}" for name in ("memory_cleanup_every", "memory_cleanup_iters", "disable_cuda_memory_cleanup")),
    *(f"training.{name}" for name in ("trace_train_loss", "trace_train_loss_every", "ffmpeg_path")),
    *(f"vision.{name}" for name in ("allow_softmax_attention", "pos_max_height", "pos_max_width", "use_alibi")),
    *(f"mode.artifact_{name}" for name in ("output", "fps", "max_views", "overwrite")),
    *(f"mode.fovea_{name}" for name in ("sampling_mode", "subpatch_size", "scatter_mode")),
    *(f"mode.{name}" for name in ("grid_sample_max_mb", "mip_concat_max_mb", "low_mem_pre_rollout")),
    *(f"mode.{name}" for name in ("recon_batch_chunk", "recon_max_elems", "teacher.patch_tokens")),
    *(f"mode.{name}" for name in ("cross_view.max_attempts", "cross_view.masked_eye", "teacher.patch_size")),
    *(f"mode.loss.recon.{name}" for name in ("recon_head_norm", "norm")),
    *(f"mode.policy.location_embedding.{name}" for name in ("embed_dim", "quantize_bins")),
    "mode.policy.info_reward.null_noise_std",
)

# The rest, which `burn_dragon_vision.py` converts.
CONVERTED = (
    *("dataset.imagenet_root", "dataset.download.", "dataset.cache_decoded", "training.enable_checkpoints"),
    *("augment.min_aspect_ratio", "augment.max_aspect_ratio", "vision.mhc."),
    *("mode.artifact_every", "mode.artifact_max_images", "mode.global_views", "mode.loss.recon.weight"),
    *("mode.loss.lejepa.enabled", "mode.policy.", "mode.teacher.checkpoint_path", "mode.teacher.variant"),
    *(f"mode.teacher.{split}_{part}_path" for split in ("train", "val") for part in ("cls", "patch")),
)


def matches(key: str, pattern: str) -> bool:
    return key == pattern or (pattern.endswith(".") and key.startswith(pattern))


def is_theirs(key: str) -> bool:
    """Whether only burn_dragon has it."""
    return any(matches(key, pattern) for pattern in (*RENAMED, *OF_SACCADES, *FIXED, *NO_MEANING, *CONVERTED))
