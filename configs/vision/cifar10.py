"""Classifies CIFAR-10 from scratch, on a CPU: three rounds with local heads, each with its own layer.

bdh vision --config=cifar10
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "cifar10", "validate_on": "test"},
        "vision": {
            "embed_dim": 96,
            "steps": 3,
            "mlp_internal_dim_multiplier": 2,
            "local_heads": 4,
            "share_weights": False,
        },
        "mode": {"type": "classify"},
        "augment": {"min_scale": 0.7},
        "training": {"batch_size": 128, "epochs": 8, "eval_frequency": 0},
        "optimizer": {"learning_rate": 5e-3, "weight_decay": 0.1},
    }
