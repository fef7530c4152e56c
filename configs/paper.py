"""The training protocol of the BDH paper (arXiv 2509.26507), at its 25M size. For an accelerator.

    python experiments/train_lm.py --config=configs/paper.py --config.dataset.type=files --config.dataset.path=FILE

The paper reads over a billion bytes of Europarl translations, so bring a corpus of that size. The
batch size and the decay slopes are our choice.
"""


def get_config():
    return {
        "dataset": {"tokenizer": {"type": "byte"}},
        "model": {
            "n_layer": 8,
            "n_embd": 256,
            "n_head": 4,
            "mlp_internal_dim_multiplier": 128,
            "dropout": 0.1,
            "rotary_embedding": "rope_alibi",
            "alibi_slopes": [0.25, 0.0625, 0.016, 0.004],
        },
        "training": {
            "block_size": 2048,
            "batch_size": 16,
            "max_iters": 40000,
            "carry_state": True,
            "eval_frequency": 2000,
        },
        "optimizer": {
            "type": "adamw",
            "learning_rate": 1e-3,
            "weight_decay": 0.1,
            "b2": 0.999,
            "grad_clip_norm": None,
            "zclip": True,
            "lr_schedule": {"type": "linear", "warmup_steps": 1000, "final_lr": 1e-4},
        },
        "generation": {"prompt": ""},
    }
