"""A small model for an accelerator: burn_dragon's base shape, 0.8M parameters, on tiny Shakespeare.

    python experiments/train_lm.py --config=configs/small.py

Sized by arithmetic; not yet run on an accelerator.
"""


def get_config():
    return {
        "dataset": {"type": "shakespeare"},
        "model": {
            "n_embd": 256,
            "mlp_internal_dim_multiplier": 4,
            "dropout": 0.1,
            "rotary_embedding": "rope_alibi",
            "memory_span": None,
        },
        "training": {"block_size": 512, "batch_size": 32, "max_iters": 3000},
        "optimizer": {"type": "muon", "learning_rate": 4e-3, "lr_schedule": {"warmup_steps": 100}},
        "generation": {"prompt": "ROMEO:\n"},
    }
