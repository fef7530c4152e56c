"""LeJEPA on ImageNet at 224 pixels. For an accelerator; sized by arithmetic, and not yet run on one.

bdh vision --config=imagenet_lejepa --config.dataset.path=FOLDER
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "image_folder", "path": "data/imagenet", "load_size": 320},
        "vision": {
            "image_size": 224,
            "patch_size": 16,
            "embed_dim": 384,
            "steps": 6,
            "mlp_internal_dim_multiplier": 16,
            "use_cls_token": True,
            "projection_hidden_dim": 2048,
            "projection_dim": 128,
            "projection_batch_norm": True,
        },
        "mode": {"type": "lejepa", "local_views": 4},
        "augment": {
            "resize_short": 256,
            "min_scale": 0.3,
            "color_jitter_prob": 0.8,
            "grayscale_prob": 0.2,
            "blur_prob": 0.5,
            "solarize_prob": 0.2,
        },
        "training": {"batch_size": 256, "epochs": 100, "eval_frequency": 5000, "checkpoint_frequency": 5000},
        "optimizer": {"learning_rate": 1e-3, "lr_schedule": {"warmup_steps": 5000}},
    }
