"""The sum of two digits that lie anywhere on 100 × 100 pixels. A gaze finds them, and BDH's synapses keep the first.

    bdh vision --config=digit_sums

The gaze learns from rewards alone. MNIST is downloaded, unless `dataset.path` names Keras's mnist.npz.
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "digit_sums", "side": 100},
        "vision": {"in_channels": 1, "embed_dim": 64},
        "mode": {
            "type": "saccade",
            "memory": "synapses",
            "gaze": "search",
            "overview_size": 20,
            "gaze_sigmas": [0.07],
            "num_glimpses": 2,
            "glimpse_size": 16,
            "warp": "patched",
            "classify_weight": 1.0,
            "pixel_weight": 0.0,
            "entropy_weight": 0.02,
            "gdpo": {"enabled": True, "group_size": 2, "policy_weight": 0.1},
        },
        "augment": {"min_scale": 1.0, "max_aspect": 1.0, "flip_prob": 0.0},
        "training": {"batch_size": 64, "max_iters": 5000, "eval_frequency": 1000},
        "optimizer": {"learning_rate": 3e-3},
    }
