"""What earlier releases stored, in today's terms. Nothing else in the package knows of releases."""

from collections.abc import Collection, Mapping

import jax
from jaxtyping import PyTree

from bdh.json_types import Json

# The keys that came after the first release, each with the value that a run without it had in effect.
_ADDED: dict[str, Json] = {
    "task": {},
    "runtime": {"steps_per_dispatch": None},
    "training": {"wandb_project": None, "profile_steps": []},
}
_LAYER: dict[str, Json] = {"activation": "relu", "top_k": None, "share_weights": True}
_ADDED_BY_KIND: dict[str, dict[str, Json]] = {
    "language": {
        "dataset": {
            **dict.fromkeys(("target_language", "answer_field", "chat_field", "symbols", "distance")),
            "answers_only": False,
            "end_token": False,
            "pairs": [8],
            "copied": 8,
            "tokenizer": {"vocab_size": 4000},
        },
        "model": {
            **_LAYER,
            "memory": "hebbian",
            "memory_options": {},
            "decay": "fixed",
            "shifted_heads": 0,
            "memory_span": None,
        },
        "generation": {"stop": []},
    },
    "vision": {
        "training": {"freeze_encoder": False, "shown_images": 8},
        "dataset": {
            "train_dir": None,
            "val_dir": None,
            "short_side": 320,
            "quick_start": False,
            "side": 60,
            "validate_on": "held_out",
        },
        "vision": {**_LAYER, "type": "bdh", "local_heads": 0},
        "augment": {"normalize_mean": [0.485, 0.456, 0.406], "normalize_std": [0.229, 0.224, 0.225]},
        "mode": {
            "label_smoothing": 0.1,
            "mixup": 0.0,
            "cutmix": 0.0,
            "teacher": {"patches": True},
            "loss_on_all_patches": False,
            "decoder_hidden_dim": None,
            "min_overlap": 0.25,
            "memory": "canvas",
            "wipe_memory": False,
            "memory_dim": None,
            "resolution": "auto",
            "cell_size": 8,
            "min_glimpses": None,
            "eye_sync": 0.0,
            "cross_eye_steps": 0,
            "summary_rate": 1.0,
            "gaze_code": "cartesian",
            "anchored_gaze": False,
            "learn_gaze_noise": True,
            "gaze_discount": 1.0,
            "pixel_weight": 1.0,
            "distill_weight": 0.0,
            "hard_reward": "auto",
            "batch_repeats": 1,
        },
    },
}


def migrate(config: Mapping[str, Json]) -> dict[str, Json]:
    """A config.json of any release, with all of today's keys."""
    return _filled(_filled(config, _ADDED), _ADDED_BY_KIND.get(str(config.get("kind")), {}))


def _filled(table: Mapping[str, Json], added: Mapping[str, Json]) -> dict[str, Json]:
    filled = dict(table)
    for name, value in added.items():
        own = table.get(name, value)
        filled[name] = _filled(own, value) if isinstance(own, dict) and isinstance(value, dict) else own
    return filled


def migrate_identity(values: Mapping[str, Json]) -> dict[str, Json]:
    """A run.json of any release."""
    return {name: value for name, value in values.items() if name != "presets"}


def migrate_labels(labels: PyTree, stored: Collection[str]) -> PyTree:
    """A task's optimizer labels, for resuming a checkpoint whose training state has the `stored` names.

    Releases took an array that declared no role for a matrix if it had the name of one of the layer's.
    """
    matrices = {name.partition("|mu|")[2] for name in stored if "|inner_states|matrix|" in name}

    def label(path: jax.tree_util.KeyPath, own: str) -> str:
        name = jax.tree_util.keystr(path, simple=True, separator="|")
        guessed = name in matrices and name.rpartition("|")[2] in ("encoder", "encoder_v", "decoder")
        return "matrix" if guessed and own == "default" else own

    return jax.tree.map_with_path(label, labels)
