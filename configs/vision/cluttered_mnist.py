"""A digit among pieces of others on 60 × 60 pixels, found on an overview and read in three glimpses.

    bdh vision --config=cluttered_mnist

MNIST is downloaded, unless `dataset.path` names Keras's mnist.npz.
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "cluttered_mnist", "side": 60, "clutter": 4},
        "vision": {"in_channels": 1, "embed_dim": 96},
        "mode": {
            "type": "saccade",
            "memory": "synapses",
            "gaze": "search",
            "overview_size": 20,
            "gaze_sigmas": [0.1],
            "num_glimpses": 3,
            "glimpse_size": 16,
            "warp": "patched",
            "classify_weight": 1.0,
            "pixel_weight": 0.0,
            "entropy_weight": 0.04,
            "gdpo": {
                "enabled": True,
                "group_size": 2,
                "policy_weight": 0.1,
                "easy_weight": 0.3,
                "hard_gate": {"type": "fixed", "threshold": 0.5},
            },
        },
        "augment": {"min_scale": 1.0, "max_aspect": 1.0, "flip_prob": 0.0},
        "training": {"batch_size": 64, "max_iters": 5000, "eval_frequency": 1000},
        "optimizer": {"learning_rate": 3e-3},
    }
