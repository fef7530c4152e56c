"""Reconstructing Imagenette photographs at 64 pixels from four glimpses, on a CPU.

bdh vision --config=saccade_imagenette
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "imagenette"},
        "vision": {"image_size": 64, "embed_dim": 48, "n_head": 2, "mlp_internal_dim_multiplier": 2},
        "mode": {
            "type": "saccade",
            "glimpse_size": 12,
            "glimpse_patch_size": 3,
            "pyramid_levels": 3,
            "inner_steps": 1,
            "anchored_gaze": True,
            "gaze_noise": 0.02,
        },
        "augment": {"min_scale": 0.7},
        "training": {"batch_size": 32, "max_iters": 400, "eval_frequency": 0},
    }
