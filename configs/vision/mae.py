"""Masked autoencoding on Imagenette at 64 pixels, on a CPU.

bdh vision --config=mae
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "imagenette", "load_size": 96},
        "vision": {"image_size": 64, "patch_size": 8},
        "mode": {"type": "mae"},
        "augment": {"min_scale": 0.4},
        "training": {"max_iters": 600},
    }
