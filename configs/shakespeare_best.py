"""Tiny Shakespeare by character, as well as a CPU can learn it within an hour.

python experiments/train_lm.py --config=configs/shakespeare_best.py
"""


def get_config():
    return {
        "dataset": {"type": "shakespeare"},
        "model": {
            "mlp_internal_dim_multiplier": 8,
            "dropout": 0.1,
            "rotary_embedding": "rope_alibi",
            "alibi_slopes": [1.0, 0.7, 0.4, 0.1],
        },
        "training": {"block_size": 256, "batch_size": 16, "max_iters": 2000},
        "optimizer": {"type": "muon", "learning_rate": 6e-3},
        "generation": {"prompt": "ROMEO:\n"},
    }
