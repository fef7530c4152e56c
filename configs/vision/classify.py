"""Classifies a folder of photos on a CPU. It is also the layer under any other config with mode.type=classify.

bdh vision --config=classify --config.dataset.type=image_folder --config.dataset.path=photos
"""


def get_config():
    return {
        "kind": "vision",
        "vision": {"local_heads": 4},
        "mode": {"type": "classify"},
    }
