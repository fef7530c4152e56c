"""Classifies a folder of photos on a CPU, with local heads, which the paper's layer lacks.

bdh vision --config=classify --config.dataset.type=image_folder --config.dataset.path=photos
"""


def get_config():
    return {
        "kind": "vision",
        "vision": {"local_heads": 4},
        "mode": {"type": "classify"},
    }
