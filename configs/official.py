"""The defaults of pathwaycom/bdh: 25M parameters on the bytes of tiny Shakespeare. For an accelerator.

python experiments/train_lm.py --config=configs/official.py
"""


def get_config():
    return {
        "dataset": {"type": "shakespeare", "tokenizer": {"type": "byte"}},
        "model": {
            "n_layer": 6,
            "n_embd": 256,
            "n_head": 4,
            "mlp_internal_dim_multiplier": 128,
            "dropout": 0.1,
            "rotary_embedding": "rope",
            "memory_span": None,
        },
        "training": {"block_size": 512, "batch_size": 32, "max_iters": 3000, "log_frequency": 100},
        "optimizer": {
            "type": "adamw",
            "learning_rate": 1e-3,
            "weight_decay": 0.1,
            "b2": 0.999,
            "grad_clip_norm": None,
            "lr_schedule": {"type": "constant", "warmup_steps": None},
        },
        "generation": {"prompt": "To be or ", "max_tokens": 100, "temperature": 1.0, "top_k": 3},
    }
