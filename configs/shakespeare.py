"""Tiny Shakespeare by character, on the 1.536M tokens of nanoGPT's CPU recipe.

    python experiments/train_lm.py --config=configs/shakespeare.py

One head has shifted keys, which the paper's layer lacks.
"""


def get_config():
    return {
        "dataset": {"type": "shakespeare"},
        "model": {
            "mlp_internal_dim_multiplier": 6,
            "rotary_embedding": "rope_alibi",
            "memory_span": 30,
            "shifted_heads": 1,
        },
        "training": {"block_size": 128, "batch_size": 12, "max_iters": 1000},
        "optimizer": {"type": "muon", "learning_rate": 1e-2},
        "generation": {"prompt": "ROMEO:\n"},
    }
