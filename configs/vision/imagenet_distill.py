"""Distillation from DINOv2 on ImageNet at 224 pixels. For an accelerator; sized by arithmetic, and not yet run on one.

bdh vision --config=imagenet_distill --config.dataset.path=FOLDER
"""


def get_config():
    return {
        "extends": "vision/imagenet",
        "vision": {"patch_size": 14},
        "mode": {"type": "distill"},
        "augment": {"min_scale": 0.08},
    }
