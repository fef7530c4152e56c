"""Cross-view completion (CroCo) on Imagenette at 64 pixels, on a CPU.

bdh vision --config=croco
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "imagenette", "load_size": 96},
        "vision": {"image_size": 64, "patch_size": 8, "steps": 3},
        "mode": {"type": "mae", "cross_view": True},
        "augment": {"min_scale": 0.3, "max_scale": 0.6},
        "training": {"max_iters": 1000},
    }
