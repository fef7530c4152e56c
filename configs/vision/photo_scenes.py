"""An Imagenette photo lies anywhere on nine times its area, among pieces of others. A gaze finds it. On a CPU.

bdh vision --config=photo_scenes
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "imagenette", "short_side": 160, "scene": 144, "clutter": 8},
        "vision": {"embed_dim": 64},
        "mode": {
            "type": "saccade",
            "memory": "synapses",
            "gaze": "search",
            "overview_size": 15,
            "gaze_sigmas": [0.08],
            "num_glimpses": 2,
            "glimpse_size": 20,
            "warp": "patched",
            "classify_weight": 1.0,
            "pixel_weight": 0.0,
            "entropy_weight": 0.01,
            "gdpo": {"enabled": True, "group_size": 2, "policy_weight": 0.1},
        },
        "augment": {"min_scale": 1.0, "max_aspect": 1.0},
        "training": {"batch_size": 32, "max_iters": 3000, "eval_frequency": 0},
        "optimizer": {"learning_rate": 3e-3},
    }
