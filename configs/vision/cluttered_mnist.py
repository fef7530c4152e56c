"""A digit among pieces of others on 60 × 60 pixels, read in six glimpses of 16 × 16 that BDH's synapses remember.

    bdh vision --config=cluttered_mnist

MNIST is downloaded, unless `dataset.path` names Keras's mnist.npz.
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "cluttered_mnist", "side": 60, "clutter": 4},
        "vision": {"image_size": 30, "in_channels": 1, "embed_dim": 128},
        "mode": {
            "type": "saccade",
            "memory": "synapses",
            "num_glimpses": 6,
            "glimpse_size": 16,
            "cell_size": 6,
            "fovea_radius_scale": 1.6,
            "gaze_noise": 0.02,
            "gaze_discount": 0.1,
            "classify_weight": 1.0,
            "pixel_weight": 0.3,
        },
        "augment": {"min_scale": 1.0, "max_aspect": 1.0, "flip_prob": 0.0},
        "training": {"batch_size": 64, "max_iters": 6000, "eval_frequency": 2000},
        "optimizer": {"learning_rate": 3e-3},
    }
