"""ImageNet at 224 pixels, under the imagenet_ presets. For an accelerator; sized by arithmetic, and not yet run on one.

bdh vision --config=imagenet --config=classify --config.dataset.path=FOLDER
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
        },
        "augment": {"resize_short": 256, "min_scale": 0.2},
        "training": {"batch_size": 256, "epochs": 100, "eval_frequency": 5000, "checkpoint_frequency": 5000},
        "optimizer": {"learning_rate": 1e-3, "lr_schedule": {"warmup_steps": 5000}},
    }
