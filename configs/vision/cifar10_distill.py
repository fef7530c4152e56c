"""Distils DINOv2's summaries of CIFAR-10 into the encoder of `cifar10`, without labels, on a CPU.

bdh features --config=cifar10_distill
bdh vision --config=cifar10_distill

The teacher sees the images enlarged to 98 pixels. At 56 its own features would give a linear probe of only 66%.
It then costs more than the student, which is why only 20,000 of the training images are used.
"""


def get_config():
    return {
        "extends": "vision/cifar10",
        "dataset": {"max_records": 20_000},
        "vision": {"projection_hidden_dim": 256},
        "mode": {
            "type": "distill",
            "teacher": {"type": "features", "image_size": 98, "patches": False, "features_dir": "data/cifar10-cls"},
            "loss": {"patch_mse_weight": 0.0, "cls_mse_weight": 1.0},
        },
        "augment": {"min_scale": 0.8},
        "training": {"epochs": 10},
    }
