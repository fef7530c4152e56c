"""LeJEPA on CIFAR-10, on a CPU.

bdh vision --config=lejepa
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "cifar10", "validate_on": "test"},
        "vision": {
            "patch_size": 8,
            "embed_dim": 128,
            "steps": 2,
            "mlp_internal_dim_multiplier": 2,
            "projection_hidden_dim": 512,
            "projection_dim": 32,
            "projection_batch_norm": True,
        },
        "mode": {"type": "lejepa", "sigreg_weight": 0.05, "sigreg_directions": 64},
        "augment": {"min_scale": 0.3, "color_jitter_prob": 0.8, "grayscale_prob": 0.2},
        "training": {"batch_size": 128, "epochs": 4},
    }
