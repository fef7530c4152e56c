"""Cross-view completion on ImageNet at 224 pixels. For an accelerator; sized by arithmetic, and not yet run on one.

bdh vision --config=imagenet_croco --config.dataset.path=FOLDER
"""


def get_config():
    return {
        "extends": "vision/imagenet",
        "mode": {"type": "mae", "cross_view": True, "mask_ratio": 0.9},
        "augment": {"max_scale": 0.6},
    }
