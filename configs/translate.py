"""German to English on Multi30k, in subwords, with the loss on the translations alone.

    python experiments/train_lm.py --config=configs/translate.py

It needs multi30k/, with train.de.gz, train.en.gz, val.de.gz and val.en.gz from https://github.com/multi30k/dataset.
Two heads have shifted keys, and each layer has its own weights; the paper's layer has neither.
"""


def get_config():
    return {
        "dataset": {
            "type": "parallel",
            "path": "multi30k/train.{language}.gz",
            "validation_files": ["multi30k/val.{language}.gz"],
            "languages": ["en", "de"],
            "target_language": "en",
            "answers_only": True,
            "tokenizer": {"type": "subword", "vocab_size": 4000},
        },
        "model": {"alibi_slopes": [1.0, 0.3, 0.02, 0.01], "shifted_heads": 2, "share_weights": False, "dropout": 0.1},
        "training": {"block_size": 256, "batch_size": 8, "max_iters": 1600, "eval_frequency": 500},
        "optimizer": {"type": "muon", "learning_rate": 1.2e-2},
        "generation": {
            "prompt": "<F:de>Ein Hund läuft am Strand.<T:en>",
            "max_tokens": 80,
            "temperature": 0.0,
            "stop": ["\n"],
        },
    }
