"""Shortest paths in mazes of 9 × 9 that it generates. With more rounds it solves larger ones.

bdh train --config=maze --workdir=runs/maze
"""


def get_config():
    return {
        "kind": "reasoning",
        "dataset": {"type": "maze"},
        "model": {"n_head": 2, "feedback": False, "shake_every": None},
        "training": {"batch_size": 8, "max_iters": 4000, "most_rounds": 48, "stay": 0.6, "eval_frequency": 1000},
    }
