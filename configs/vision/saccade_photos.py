"""Classifies Imagenette from six glimpses, a tenth of its 128 × 128 pixels, with DINOv2 as a teacher. On a CPU.

bdh features --config=saccade_photos
bdh vision --config=saccade_photos
"""


def get_config():
    return {
        "kind": "vision",
        "dataset": {"type": "imagenette", "short_side": 160, "load_size": 128},
        "vision": {"embed_dim": 128, "projection_hidden_dim": 256},
        "mode": {
            "type": "saccade",
            "memory": "synapses",
            "num_glimpses": 6,
            "glimpse_size": 16,
            "fovea_radius_scale": 1.6,
            "anchored_gaze": True,
            "gaze_noise": 0.02,
            "gaze_discount": 0.1,
            "pixel_weight": 0.0,
            "classify_weight": 1.0,
            "distill_weight": 4.0,
            "teacher": {"type": "features", "image_size": 98, "features_dir": "data/imagenette-features"},
        },
        "augment": {"min_scale": 0.4},
        "training": {"batch_size": 64, "max_iters": 1000, "eval_frequency": 0},
        "optimizer": {"learning_rate": 3e-3},
    }
