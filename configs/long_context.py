"""Python's standard library in rows of 1,024 characters, for a model that uses all of them. Half an hour of a CPU.

    python experiments/train_lm.py --config=configs/long_context.py

Two heads have shifted keys, and each layer has its own weights; the paper's layer has neither.
"""


def get_config():
    return {
        "dataset": {"train_split_ratio": 0.98},
        "model": {"mlp_internal_dim_multiplier": 6, "memory_span": 500, "shifted_heads": 2, "share_weights": False},
        "training": {"block_size": 1024, "batch_size": 2, "max_iters": 2400, "eval_frequency": 800},
        "optimizer": {"learning_rate": 8e-3},
    }
