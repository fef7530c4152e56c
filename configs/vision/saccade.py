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
            "memory": "synapses",
            "gaze": "search",
            "gaze_sigmas": [0.07],
            "num_glimpses": 2,
            "glimpse_size": 12,
            "warp": "patched",
            "classify_weight": 1.0,
            "pixel_weight": 0.0,
            "entropy_weight": 0.01,
            "gdpo": {"enabled": True, "group_size": 2, "policy_weight": 0.1},
        },
        "augment": {"min_scale": 1.0, "max_aspect": 1.0},
        "training": {"batch_size": 32, "max_iters": 1500, "eval_frequency": 0},
        "optimizer": {"learning_rate": 3e-3},
    }
