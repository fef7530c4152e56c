"""What does the work in the Sudoku model: each part changed alone, with three seeds, in a sixth of the preset's steps.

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
    "The paper's norm": {"model.block": "bdh:Block"},
}
SHORT = {"training": {"max_iters": 2000, "eval_frequency": 0}, "optimizer.learning_rate": 0.015}

if __name__ == "__main__":
    bdh.sweep(["sudoku", SHORT], sys.argv[1], vary={"config": VARIANTS}, seeds=3)
    columns = ["solved_after_64", "solved", "solved_diff", "flops", "seconds"]
    print(bdh.compare(sys.argv[1], labels=list(VARIANTS), columns=columns).table("markdown"))
