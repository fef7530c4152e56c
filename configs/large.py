"""A 50M-parameter model for a large accelerator, on the bytes of TinyChat, with carried state.

    python experiments/train_lm.py --config=configs/large.py

Sized by arithmetic; not yet run on an accelerator.
"""


def get_config():
    return {
        "dataset": {"type": "tiny_chat", "train_split_ratio": 0.995, "tokenizer": {"type": "byte"}},
        "model": {
            "n_layer": 8,
            "n_embd": 256,
            "mlp_internal_dim_multiplier": 256,
            "dropout": 0.1,
            "rotary_embedding": "rope_alibi",
            "alibi_slopes": [0.25, 0.0625, 0.016, 0.004],
        },
        "training": {
            "block_size": 1024,
            "batch_size": 32,
            "max_iters": 20000,
            "carry_state": True,
            "eval_frequency": 1000,
        },
        "optimizer": {"type": "adamw", "learning_rate": 1e-3, "lr_schedule": {"warmup_steps": 1000, "min_lr": 1e-4}},
        "generation": {"prompt": "[INST] Hello"},
    }
