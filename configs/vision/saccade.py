"""A gaze that learns, by GDPO alone, to find one small shape in clutter. Offline, on a CPU.

python experiments/train_vision.py --config=configs/vision/saccade.py
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "shapes", "object_size": 0.2, "clutter": 4},
        "vision": {"image_size": 64, "embed_dim": 48, "n_head": 2, "mlp_internal_dim_multiplier": 2},
        "mode": {
            "type": "saccade",
            "num_glimpses": 4,
            "glimpse_size": 12,
            "glimpse_patch_size": 4,
            "pyramid_levels": 3,
            "inner_steps": 1,
            "classify_weight": 0.1,
            "gaze_noise": 0.07,
            "detach_policy_from_recon": True,
            "gdpo": {"enabled": True, "group_size": 4, "policy_weight": 0.02},
        },
        "augment": {"min_scale": 1.0, "max_aspect": 1.0},
        "training": {"batch_size": 16, "max_iters": 800, "eval_frequency": 0},
    }
