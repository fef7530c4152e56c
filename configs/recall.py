"""Multi-query associative recall: store pairs of a key and a value, then give each key's value.

    python experiments/train_lm.py --config=configs/recall.py

Two heads have shifted keys, which the paper's layer lacks.
"""


def get_config():
    return {
        "dataset": {"type": "recall", "pairs": [8]},
        "model": {
            "n_layer": 2,
            "n_embd": 64,
            "mlp_internal_dim_multiplier": 8,
            "alibi_slopes": [1.0, 0.3, 0.0, 0.0],
            "shifted_heads": 2,
        },
        "training": {"block_size": 64, "batch_size": 32, "max_iters": 500, "eval_frequency": 100},
        "optimizer": {"type": "muon", "learning_rate": 6e-3},
    }
