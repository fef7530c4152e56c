"""LeJEPA on ImageNet at 224 pixels. For an accelerator; sized by arithmetic, and not yet run on one.

bdh vision --config=imagenet_lejepa --config.dataset.path=FOLDER
"""


def get_config():
    return {
        "extends": "vision/imagenet",
        "vision": {"projection_hidden_dim": 2048, "projection_dim": 128, "projection_batch_norm": True},
        "mode": {"type": "lejepa", "local_views": 4},
        "augment": {
            "min_scale": 0.3,
            "color_jitter_prob": 0.8,
            "grayscale_prob": 0.2,
            "blur_prob": 0.5,
            "solarize_prob": 0.2,
        },
    }
