"""Sudoku-Extreme on an accelerator, from its usual 1,000 training puzzles. It is untried.

    hf download sapientinc/sudoku-extreme --repo-type=dataset --local-dir=sudoku-extreme
    bdh train --config=sudoku_extreme --workdir=runs/extreme
    bdh evaluate --workdir=runs/extreme sudoku-extreme/test.csv

`solved` is then the usual measure: the share of the test puzzles with all 81 cells right. Others add shuffled copies of
the training puzzles. These would teach this model little, since no weight of it belongs to one digit, row or column.
"""


def get_config():
    return {
        "kind": "reasoning",
        "dataset": {"type": "sudoku", "path": "sudoku-extreme/train.csv", "max_records": 1000, "validation_size": 2048},
        "model": {"n_embd": 64, "n_head": 4, "mlp_internal_dim_multiplier": 8},
        "training": {
            "batch_size": 64,
            "max_iters": 20_000,
            "rounds": 16,
            "most_rounds": 256,
            "eval_rounds": [16, 64, 256, 1024],
            "eval_frequency": 2000,
            "eval_batches": 8,
        },
        "optimizer": {"learning_rate": 0.004, "ema": 0.999},
    }
