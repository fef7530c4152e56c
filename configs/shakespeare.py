"""Tiny Shakespeare by character, on the 1.536M tokens of nanoGPT's CPU recipe.

python experiments/train_lm.py --config=configs/shakespeare.py
"""


def get_config():
    return {
        "dataset": {"type": "shakespeare"},
        "model": {"rotary_embedding": "rope_alibi"},
        "training": {"block_size": 64, "batch_size": 24, "max_iters": 1000},
        "optimizer": {"type": "muon", "learning_rate": 6e-3},
        "generation": {"prompt": "ROMEO:\n"},
    }
