"""Sudoku, from puzzles that it generates: one round of the layer, run again and again.

    bdh train --config=sudoku --workdir=runs/sudoku

It is also the layer under every other reasoning config.
"""


def get_config():
    return {
        "kind": "reasoning",
        "dataset": {"type": "sudoku"},
        "model": {"n_embd": 16, "n_head": 4, "mlp_internal_dim_multiplier": 4, "shake_every": 32},
        "training": {
            "batch_size": 4,
            "max_iters": 12_000,
            "most_rounds": 96,
            "stay": 0.4,
            "log_frequency": 100,
            "eval_frequency": 4000,
            "eval_batches": 16,
            "checkpoint_frequency": 1000,
        },
        "optimizer": {
            "type": "muon",
            "learning_rate": 0.012,
            "weight_decay": 0.02,
            "b2": 0.95,
            "grad_clip_norm": 1.0,
            "ema": 0.99,
            "lr_schedule": {"type": "wsd", "warmup_steps": 50, "decay_fraction": 0.7},
        },
    }
