"""Masked autoencoding on ImageNet at 224 pixels. For an accelerator; sized by arithmetic, and not yet run on one.

bdh vision --config=imagenet_mae --config.dataset.path=FOLDER
"""


def get_config():
    return {"extends": "vision/imagenet", "mode": {"type": "mae"}}
