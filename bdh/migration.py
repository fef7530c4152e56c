"""What earlier releases stored, in today's terms. Nothing else in the package knows of releases."""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Collection, Mapping
from types import ModuleType

from bdh.json_types import Json

# The keys that came after the first release, each with the value that a run without it had in effect.
_ADDED: dict[str, Json] = {
    "task": {},
    "optimizer": {"options": {}, "ema": None, "lr_schedule": {"decay_fraction": 0.2, "options": {}}},
    "runtime": {"steps_per_dispatch": None},
    "training": {"wandb_project": None, "profile_steps": [], "freeze": []},
}
_LAYER: dict[str, Json] = {
    "activation": "relu",
    "top_k": None,
    "share_weights": True,
    "block": None,
    "block_options": {},
}
_ADDED_BY_KIND: dict[str, dict[str, Json]] = {
    "language": {
        "dataset": {
            **dict.fromkeys(("target_language", "answer_field", "chat_field", "symbols", "distance")),
            "answers_only": False,
            "end_token": False,
            "pairs": [8],
            "copied": 8,
            "parts": {},
            "tokenizer": {"vocab_size": 4000},
        },
        "model": {
            **_LAYER,
            "memory": "hebbian",
            "memory_options": {},
            "decay": "fixed",
            "shifted_heads": 0,
            "memory_span": None,
            "sparsity_penalty": 0.0,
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
            "scene": None,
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
            "overview_size": 16,
            "gaze_sigmas": [0.07, 0.14],
            "may_stop": False,
            "entropy_weight": 0.0,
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


def first_lineage(fingerprint: str | None) -> dict[str, Json]:
    """The data.json of a run that has none. Its data were read and split by the first rules, which it keeps."""
    return {"complete": False, "fingerprint": fingerprint, "rules": 1}


def migrate_role(role: str, path: tuple[str, ...], stored: Collection[str]) -> str:
    """A parameter's role, for resuming a checkpoint whose training state has the `stored` names.

    Releases took an array that declared no role for a matrix if it had the name of one of the layer's.
    """
    if role != "default" or not path or path[-1] not in ("encoder", "encoder_v", "decoder"):
        return role
    ending = "|".join(("", "mu", *path))
    return "matrix" if any("|inner_states|matrix|" in name and name.endswith(ending) for name in stored) else role


class Unpickler(pickle.Unpickler):
    """A pickled class names the private modules in which it found our public names, and those move."""

    def find_class(self, module: str, name: str) -> object:
        if module.startswith("bdh.") and name in sys.modules["bdh"].__all__:
            return getattr(sys.modules["bdh"], name)
        return (
            _subimport if module.startswith("cloudpickle") and name == "subimport" else super().find_class(module, name)
        )


def _subimport(name: str) -> ModuleType:
    """cloudpickle also imports any module of ours whose name occurs in the code, as `config` does in `self.config`."""
    with contextlib.suppress(*[ModuleNotFoundError] * name.startswith("bdh.")):
        return importlib.import_module(name)
    return sys.modules["bdh"]
