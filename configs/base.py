"""The default language run, and the layer under every other language config.

    python experiments/train_lm.py --config=configs/base.py

It learns Python from the interpreter's own standard library, offline, on a laptop's CPU. The layer is the paper's,
with a decay that lets it read beyond its training length.
"""


def get_config():
    return {
        "dataset": {"type": "python_stdlib", "tokenizer": {"type": "char"}},
        "model": {
            "n_layer": 4,
            "n_embd": 128,
            "n_head": 4,
            "mlp_internal_dim_multiplier": 4,
            "dropout": 0.0,
            "rotary_embedding": "alibi",
            "memory_span": 100,
        },
        "training": {"block_size": 256, "batch_size": 4, "max_iters": 700, "eval_frequency": 250},
        "optimizer": {
            "type": "muon",
            "learning_rate": 6e-3,
            "b2": 0.99,
            "grad_clip_norm": 1.0,
            "lr_schedule": {"type": "cosine", "warmup_steps": 50},
        },
        "generation": {"max_tokens": 400, "temperature": 0.8, "top_k": 20},
    }
