"""Associative recall of up to 64 pairs in rows of 256 tokens.

    python experiments/train_lm.py --config=configs/recall_64.py

One head has shifted keys, which the paper's layer lacks. A head's capacity grows with its neurons, so there are two.
"""


def get_config():
    return {
        "dataset": {"type": "recall", "pairs": [8, 32, 64], "max_records": 128},
        "model": {
            "n_layer": 2,
            "n_embd": 96,
            "n_head": 2,
            "mlp_internal_dim_multiplier": 6,
            "alibi_slopes": [1.0, 0.0],
            "shifted_heads": 1,
        },
        "training": {"block_size": 256, "batch_size": 8, "max_iters": 1000},
        "optimizer": {"learning_rate": 1.5e-2},
    }
