"""What does the work in the Sudoku model: each part changed alone, with three seeds, in a short run.

python experiments/reasoning/ablations.py runs/ablations
"""

import sys
from pathlib import Path

import bdh

VARIANTS = {
    "The preset": {},
    "Flat scores": {"model.scores": "flat"},
    "Softmax memory": {"model.scores": "softmax"},
    "Looped transformer": {
        "model.scores": "softmax",
        "model.block": f"{Path(__file__).with_name('transformer.py')}:Looped",
    },
    "No masks": {"model.masks": False},
    "No feedback": {"model.feedback": False},
    "No shaking": {"model.shake_every": None},
}
SHORT = {
    "training": {"max_iters": 500, "eval_frequency": 0, "eval_rounds": [16, 128]},
    "dataset.validation_size": 128,
    "optimizer": {"learning_rate": 0.02, "ema": 0.95},
}

if __name__ == "__main__":
    bdh.sweep(["sudoku", SHORT], sys.argv[1], vary={"config": VARIANTS}, seeds=3)
    columns = ["solved_after_16", "solved", "solved_diff", "cells", "flops"]
    print(bdh.compare(sys.argv[1], labels=list(VARIANTS), columns=columns).table("markdown"))
