"""burn_dragon's vision files: layered by its rules, over its defaults, and then put in our keys."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from bdh.config import files as config_files
from bdh.config.layers import Layer, Source, flatten, nest
from bdh.config.values import Text, parse
from bdh.errors import Error
from bdh.logs import log_once
from bdh.runs import burn_dragon_keys as keys

_TEACHERS = {"vits": "small", "vitb": "base", "vitl": "large"}
_GAZE_CODES = {"pope": "polar", "sinusoidal": "cartesian", "learned": "cartesian"}
# A young layer's gradient grows by about a sixth in each round, and its norm overflows float32 after some 250.
_MOST_UNCUT_ROUNDS, _ROUNDS_BETWEEN_CUTS = 128, 24


def translated(sources: Sequence[Source]) -> list[Source]:
    """Its files become one layer. A TOML file right after one counts as one too. Later layers may use its keys."""
    own: list[int] = []
    for index, (origin, layer, _) in enumerate(sources):
        if origin.lower().endswith(".toml") and (index - 1 in own or any(map(keys.is_theirs, flatten(layer)))):
            own.append(index)
    if not own:
        return list(sources)

    files = [sources[index] for index in own]
    if "imagenet_root" not in files[0].layer.get("dataset", {}) or Path(files[0].origin).name != "base.toml":
        files = [*_base_beside(Path(files[0].origin)), *files]
    merged: Layer = {}
    for source in files:
        merged = _overlaid(merged, source.layer)
    values, later = flatten(merged), []
    for source in (source for index, source in enumerate(sources) if index > own[0] and index not in own):
        flat = flatten(source.layer)
        values |= {key: parse(v) if isinstance(v, Text) else v for key, v in flat.items() if keys.is_theirs(key)}
        later.append(source._replace(layer=nest({key: v for key, v in flat.items() if not keys.is_theirs(key)})))
    origin = files[-1].origin + " and the files under it" * (len(files) > 1)
    try:
        ours = _in_our_keys(values)
    except (TypeError, ZeroDivisionError) as error:
        raise Error(f"{origin}: one of burn_dragon's keys has a value of the wrong kind ({error})") from error
    except Error as error:
        raise Error(f"{origin}: {error}") from None
    # The first layer clears the base's warm-up.
    cleared = Source("", {"optimizer": {"lr_schedule": None}})
    return [*sources[: own[0]], cleared, Source(origin, nest(ours)), *later]


def _base_beside(path: Path) -> list[Source]:
    """burn_dragon always reads config/vision/base.toml first."""
    bases = [folder / "base.toml" for folder in path.resolve().parents[:2] if folder.name == "vision"]
    found = [base for base in bases if base.is_file() and base != path.resolve()]
    for base in found:
        log_once(f"Reading {base} first, as burn_dragon does", logging.INFO)
    return [source for base in found for source in config_files.read(base)]


def _overlaid(below: Layer, above: Layer) -> Layer:
    """A table whose type changes starts empty."""
    if "type" in below and above.get("type", below["type"]) != below["type"]:
        return above
    both = {name for name in below.keys() & above.keys() if all(isinstance(t[name], dict) for t in (below, above))}
    return below | above | {name: _overlaid(below[name], above[name]) for name in both}


def _in_our_keys(given: Layer) -> Layer:
    """Keys that burn_dragon does not have pass through, so that ours may be mixed in and a mistyped one is refused."""
    mode = str(given.get("mode.type", "distill")).lower()
    values = keys.DEFAULTS | keys.MODE_DEFAULTS.get(mode, {}) | given
    unused = {key: each for each in (*keys.NO_MEANING, "wgpu.backend") for key in values if keys.matches(key, each)}
    if names := dict.fromkeys(each.rstrip(".") for each in unused.values()):
        log_once(f"These keys of burn_dragon mean nothing here: {', '.join(names)}", logging.INFO)
    if values.get("vision.mhc.enabled"):
        log_once("burn_dragon's vision.mhc is not built; the eyes have plain residual connections")
    values = {key: value for key, value in values.items() if key not in unused and not key.startswith("vision.mhc.")}

    for key, (only, switch) in keys.FIXED.items():
        _require(values, key, only, unless=switch is not None and not values.get(switch))
    for key, (name, off) in keys.OF_SACCADES.items():
        if mode == "saccade":
            values[name] = values.pop(key, None) or values.get(name) or off
        else:
            _require(values, key, off, unless=key == "vision.num_eyes" and values.get("mode.cross_view.enabled"))
    _data(values)
    {"distill": _distill, "lejepa": _lejepa, "mae": _mae, "saccade": _saccade}.get(mode, dict)(values)
    if values.get("mode.cross_view.enabled"):
        values.setdefault("mode.cross_view.min_overlap", 0.3)
    for theirs, ours in keys.RENAMED.items():
        for key in [key for key in values if keys.matches(key, theirs)]:
            values[ours + key.removeprefix(theirs)] = values.pop(key)
    return values


def _require(values: Layer, key: str, only: object, unless: object = False) -> None:
    if (value := values.pop(key, only)) != only and not unless:
        raise Error(f"burn_dragon's {key} = {value!r} is not built here; only {only!r} is")


def _choice(values: Layer, key: str, names: dict[str, str], default: str) -> str:
    if (value := str(values.pop(key, default)).lower()) not in names:
        raise Error(f"burn_dragon's {key} = {value!r} is not built here; choose one of {', '.join(names)}")
    return names[value]


def _data(values: Layer) -> None:
    root, variant = values.pop("dataset.imagenet_root"), values.pop("dataset.download.variant", "imagenette2-160")
    if values.pop("dataset.download.type", None) and not Path(root).expanduser().is_dir():
        ours = {"dataset.type": "imagenette", "dataset.short_side": parse(str(variant).rpartition("-")[2])}
    else:
        ours = {"dataset.type": "image_folder", "dataset.path": root}
    if "dataset.type" not in values:
        values |= ours | values
    if not values.pop("dataset.cache_decoded", True):
        values["dataset.max_cache_gb"] = 0
    if not values.pop("training.enable_checkpoints", True):
        values["training.checkpoint_frequency"] = 0
    every, shown = values.pop("mode.artifact_every", 0), values.pop("mode.artifact_max_images", 4)
    values.setdefault("training.shown_images", shown if every else 0)

    values.setdefault("augment.resize_short", max(256, values["vision.image_size"]))
    narrowest, widest = values.pop("augment.min_aspect_ratio", 3 / 4), values.pop("augment.max_aspect_ratio", 4 / 3)
    if not math.isclose(narrowest * widest, 1, rel_tol=0.01):
        raise Error("augment.min_aspect_ratio must be 1 / augment.max_aspect_ratio here")
    values.setdefault("augment.max_aspect", widest)


def _distill(values: Layer) -> None:
    names = [f"{split}_{part}" for split in ("train", "val") for part in ("cls", "patch")]
    paths = {name: Path(values.pop(key)) for name in names if (key := f"mode.teacher.{name}_path") in values}
    folder = next(iter(paths.values())).parent if paths else Path("data/imagenet1k/features/dinov3_small")
    if any(path != folder / f"{name}.bin" for name, path in paths.items()):
        raise Error(f"the teacher's features must lie in one folder, as {', '.join(f'{name}.bin' for name in names)}")
    values.setdefault("mode.teacher.features_dir", str(folder))
    size = _choice(values, "mode.teacher.variant", _TEACHERS, "vits")
    name = values.setdefault("mode.teacher.name", f"facebook/dinov2-{size}")
    if values.pop("mode.teacher.checkpoint_path", None):
        log_once(f"mode.teacher.checkpoint_path is in Burn's format; the teacher here is {name}")
    if values["mode.teacher.type"] == "model":
        values.setdefault("mode.teacher.image_size", values["vision.image_size"])


def _lejepa(values: Layer) -> None:
    _require(values, "mode.loss.lejepa.enabled", True)
    if (whole := values.pop("mode.global_views", 0)) or values.get("mode.local_views"):
        values["mode.views"] = max(whole, 1)
    values["mode.recon_weight"] = values.pop("mode.loss.recon.weight", 0.0)


def _mae(values: Layer) -> None:
    _require(values, "mode.pyramid_levels", 1)
    _require(values, "mode.loss.recon.weight", 1.0)


def _saccade(values: Layer) -> None:
    """A glimpse is one patch, and the rollout's steps are glimpses."""
    steps = values.pop("vision.steps")
    least, most = (values.pop(f"training.rollout_{end}_steps", steps) for end in ("min", "max"))
    if 0 < values.pop("training.rollout_backprop_steps", 0) < most:
        raise Error(
            "training.rollout_backprop_steps must cover all glimpses here; mode.tbptt.step_count cuts gradients"
        )
    values |= {"mode.num_glimpses": most, "mode.min_glimpses": least if least != most else None}
    _cut_long_rollouts(values)
    values |= dict.fromkeys(
        ("mode.glimpse_size", "mode.glimpse_patch_size", "mode.cell_size"), values["vision.patch_size"]
    )
    values["mode.pixel_weight"] = values.pop("mode.loss.recon.weight", 0.0)
    values["mode.lejepa_weight"] = float(values.pop("mode.loss.lejepa.enabled", True))
    values["mode.gaze_code"] = _choice(values, "mode.policy.location_embedding.mode", _GAZE_CODES, "pope")
    if not values.pop(
        "mode.policy.info_reward.enabled", True
    ):  # the hard reward is then 0, which passes any percentile
        for key in [key for key in values if key.startswith("mode.policy.gdpo.hard_")]:
            del values[key]
        values |= {"mode.hard_reward": "total", "mode.gdpo.hard_weight": 0.0, "mode.gdpo.hard_gate.type": "off"}


def _cut_long_rollouts(values: Layer) -> None:
    each = values["mode.inner_steps"] + values["mode.cross_eye_steps"]
    rounds = each * values["mode.num_glimpses"]
    if rounds > _MOST_UNCUT_ROUNDS and not values.get("mode.tbptt.step_count"):
        values.pop("mode.tbptt.step_count", None)
        every = values.setdefault("mode.backprop_glimpses", max(1, _ROUNDS_BETWEEN_CUTS // each))
        log_once(
            f"A gradient through {rounds} rounds of the layer can overflow, "
            f"so mode.backprop_glimpses defaults to {every} for these files",
            logging.INFO,
        )
