"""The default vision run, and the layer under every other vision config.

    python experiments/train_vision.py --config=configs/vision/base.py

It learns to fill in masked patches of generated shapes, offline, on a laptop's CPU.
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "shapes", "quick_start": True},
        "vision": {
            "image_size": 32,
            "patch_size": 4,
            "patch_embed_mode": "conv",
            "embed_dim": 64,
            "steps": 2,
            "mlp_internal_dim_multiplier": 4,
            "dropout": 0.0,
            "use_cls_token": False,
        },
        "mode": {"type": "mae"},
        "augment": {"min_scale": 0.6},
        "training": {"batch_size": 32, "max_iters": 800, "eval_frequency": 400, "eval_batches": 10},
        "optimizer": {
            "type": "muon",
            "learning_rate": 6e-3,
            "weight_decay": 0.05,
            "b2": 0.99,
            "grad_clip_norm": 1.0,
            "lr_schedule": {"type": "cosine", "warmup_steps": 40},
        },
    }
