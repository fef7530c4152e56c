"""Tiny Shakespeare by character, as well as a CPU can learn it within an hour.

    python experiments/train_lm.py --config=configs/shakespeare_best.py

One head has shifted keys, and each layer has its own weights; the paper's layer has neither.
"""


def get_config():
    return {
        "dataset": {"type": "shakespeare"},
        "model": {
            "mlp_internal_dim_multiplier": 6,
            "dropout": 0.2,
            "rotary_embedding": "rope_alibi",
            "memory_span": 30,
            "shifted_heads": 1,
            "share_weights": False,
        },
        "training": {"block_size": 256, "batch_size": 16, "max_iters": 2400},
        "optimizer": {"type": "muon", "learning_rate": 8e-3, "weight_decay": 0.2},
        "generation": {"prompt": "ROMEO:\n"},
    }
