"""Distils stored DINOv2 features of CIFAR-10 into a small encoder, on a CPU.

bdh features --config=distill
bdh vision --config=distill
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "cifar10", "validate_on": "test"},
        "vision": {"patch_size": 8, "embed_dim": 128, "steps": 3, "projection_hidden_dim": 256},
        "mode": {
            "type": "distill",
            "teacher": {"type": "features", "image_size": 56, "features_dir": "data/cifar10-features"},
            "loss": {"patch_mse_weight": 0.0, "cls_mse_weight": 1.0},
        },
        "augment": {"min_scale": 0.7},
        "training": {"batch_size": 128, "epochs": 4, "rollout_min_steps": 1},
    }
