"""The paper's layer on tiny Shakespeare, with a penalty that leaves under 5% of y non-zero.

python experiments/train_lm.py --config=configs/sparse.py
"""


def get_config():
    return {
        "dataset": {"type": "shakespeare"},
        "model": {"n_embd": 64, "mlp_internal_dim_multiplier": 16, "memory_span": 30, "sparsity_penalty": 0.48},
        "training": {"block_size": 64, "batch_size": 16, "max_iters": 800, "eval_frequency": 0},
        "optimizer": {"type": "muon", "learning_rate": 1e-2},
        "generation": {"prompt": "ROMEO:\n"},
    }
