"""A digit among pieces of others on 60 × 60 pixels, read in six glimpses of 16 × 16 that BDH's synapses remember.

    bdh vision --config=cluttered_mnist

MNIST is downloaded, unless `dataset.path` names Keras's mnist.npz.
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "cluttered_mnist", "side": 60, "clutter": 4},
        "vision": {"in_channels": 1, "embed_dim": 64},
        "mode": {
            "type": "saccade",
            "memory": "synapses",
            "gaze": "search",
            "overview_size": 15,
            "gaze_sigmas": [0.1, 0.13],
            "num_glimpses": 3,
            "glimpse_size": 16,
            "warp": "patched",
            "classify_weight": 1.0,
            "pixel_weight": 0.0,
            "entropy_weight": 0.02,
            "gdpo": {
                "enabled": True,
                "group_size": 2,
                "policy_weight": 0.1,
                "easy_weight": 0.3,
                "hard_gate": {"type": "fixed", "threshold": 0.5},
            },
        },
        "augment": {"min_scale": 1.0, "max_aspect": 1.0, "flip_prob": 0.0},
        "training": {"batch_size": 64, "max_iters": 6000, "eval_frequency": 2000},
        "optimizer": {"learning_rate": 3e-3},
    }
