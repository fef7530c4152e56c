"""Shortest paths in mazes of 9 × 9 that it generates. With more rounds it solves larger ones.

bdh train --config=maze --workdir=runs/maze
"""


def get_config():
    return {
        "kind": "reasoning",
        "dataset": {"type": "maze"},
        "model": {"n_embd": 16, "n_head": 2, "mlp_internal_dim_multiplier": 4, "shake_every": None},
        "training": {"batch_size": 8, "max_iters": 3000, "most_rounds": 48, "stay": 0.6, "eval_frequency": 1000},
        "optimizer": {"learning_rate": 0.03},
    }
