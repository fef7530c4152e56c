"""LeJEPA on CIFAR-10 with the encoder of `cifar10`, on a CPU.

bdh vision --config=cifar10_lejepa
"""


def get_config():
    return {
        "extends": "vision/cifar10",
        "vision": {"projection_hidden_dim": 512, "projection_dim": 32, "projection_batch_norm": True},
        "mode": {"type": "lejepa", "sigreg_weight": 0.05, "sigreg_directions": 64},
        "augment": {"min_scale": 0.3, "color_jitter_prob": 0.8, "grayscale_prob": 0.2},
        "training": {"batch_size": 64, "epochs": 1},
    }
