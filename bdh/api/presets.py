"""What sets a preset's values apart from a user's: they give way, and they may change between releases."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from bdh.config import files
from bdh.config.layers import Layer, flatten, nest
from bdh.config.values import parse
from bdh.json_types import Json
from bdh.logs import log_once

EDITION = 2  # run.json records it. When a release changes a preset, raise it, and list the old values below.

# The values in which an edition differs from the next, by preset. A preset keeps setting a key that is listed here.
_EARLIER: dict[int, dict[str, dict[str, Json]]] = {
    1: {
        "base": {
            "model.shifted_heads": 0,
            "model.memory_span": None,
            "training.block_size": 64,
            "training.batch_size": 12,
            "training.max_iters": 1000,
            "optimizer.type": "adamw",
            "optimizer.learning_rate": 3e-3,
        },
        "shakespeare": {
            "model.mlp_internal_dim_multiplier": 4,
            "model.shifted_heads": 0,
            "model.memory_span": None,
            "training.block_size": 64,
            "training.batch_size": 24,
            "optimizer.learning_rate": 6e-3,
        },
        "shakespeare_best": {
            "model.mlp_internal_dim_multiplier": 8,
            "model.dropout": 0.1,
            "model.alibi_slopes": [1.0, 0.7, 0.4, 0.1],
            "model.memory_span": None,
            "model.shifted_heads": 0,
            "model.share_weights": True,
            "training.max_iters": 2000,
            "optimizer.learning_rate": 6e-3,
            "optimizer.weight_decay": 0.1,
        },
        "vision/base": {"dataset.quick_start": False},
    },
}


class Source(NamedTuple):
    """One layer of a config."""

    origin: str  # the file that it is from, or nothing
    layer: Layer
    givers: dict[str, str | None]  # for each key that it sets: the preset whose value that is, or None for the user's


def from_file(path: Path) -> Source:
    layer, folder = files.read(path), files.presets_folder().resolve()
    name = path.resolve().relative_to(folder).with_suffix("").as_posix() if folder in path.resolve().parents else None
    return Source(str(path), layer, dict.fromkeys(flatten(layer), name))


def from_user(layer: Layer, origin: str = "") -> Source:
    return Source(origin, layer, dict.fromkeys(flatten(layer)))


def givers_of(sources: Sequence[Source]) -> dict[str, str | None]:
    return {key: giver for source in sources for key, giver in source.givers.items()}


class Loaded(ConfigDict):
    """What `load_config` returns: it remembers who gave each value, for as long as nobody changes that."""

    def remember(self, givers: dict[str, str | None]) -> None:
        object.__setattr__(self, "_history", (flatten(self.to_dict()), givers))

    def as_source(self) -> Source:
        layer = nest(self.to_dict())
        before, givers = getattr(self, "_history", None) or (Layer(), Layer())
        changed = [key for key, value in flatten(layer).items() if key not in before or before[key] != value]
        return Source("", layer, givers | dict.fromkeys(changed))

    def __setstate__(self, state: dict[str, Json]) -> None:  # for copies
        super().__setstate__(state)
        object.__setattr__(self, "_history", state.get("_history"))


def adapted(sources: Sequence[Source], edition: int) -> list[Source]:
    """The sources, with the presets' values as that edition had them, and without those that must give way."""
    for earlier in range(EDITION - 1, edition - 1, -1):
        old = {key: _EARLIER[earlier].get(giver or "", {}) for key, giver in givers_of(sources).items()}
        sources = _with_values(sources, {key: values[key] for key, values in old.items() if key in values})
    return _with_values(sources, _giving_way(sources) | _divisible_batch(sources))


def _values(sources: Sequence[Source]) -> dict[str, Json]:
    return {key: value for source in sources for key, value in flatten(source.layer).items()}


def _divisible_batch(sources: Sequence[Source]) -> dict[str, Json]:
    """Programs rely on the first edition's batch of 12 to split three or six ways."""
    values = _values(sources)
    counts = [parse(str(values.get(key) or 1)) for key in ("training.grad_accum_steps", "runtime.mesh.data")]
    if givers_of(sources).get("training.batch_size") != "base" or not all(type(n) is int and n > 0 for n in counts):
        return {}
    parts = math.prod(counts)
    return {"training.batch_size": 12} if values["training.batch_size"] % parts and not 12 % parts else {}


def _giving_way(sources: Sequence[Source]) -> dict[str, Json]:
    """New values for a preset's departures from the paper's layer, where the model is to be another one."""
    givers, values = givers_of(sources), _values(sources)

    def word(key: str, default: str) -> str:
        return str(values.get(f"model.{key}", default)).lower()

    own_rule, heads = word("memory", "hebbian") not in ("hebbian", "delta"), parse(word("n_head", "4"))
    scheme_giver = givers.get("model.rotary_embedding")
    changes: dict[str, Json] = {}
    if (giver := givers.get("model.memory_span")) and (own_rule or scheme_giver not in (giver, "base")):
        changes["model.memory_span"] = None
    if (giver := givers.get("model.shifted_heads")) and (shifted := values["model.shifted_heads"]):
        if own_rule or word("type", "bdh") == "transformer" or scheme_giver not in (giver, "base"):
            changes["model.shifted_heads"] = 0
        elif isinstance(heads, int) and 0 < heads <= shifted and givers.get("model.n_head") != giver:
            changes["model.shifted_heads"] = heads // 2
    if (giver := givers.get("model.share_weights")) and scheme_giver not in (giver, "base"):
        changes["model.share_weights"] = True
    by_hand = any(not each.origin and each.givers.get("model.rotary_embedding", "") is None for each in sources)
    if by_hand and (dropped := [key for key in changes if values[key] != changes[key]]):
        log_once(f"With model.rotary_embedding set, the preset's {' and '.join(dropped)} give way", logging.INFO)
    return changes


def _with_values(sources: Sequence[Source], changes: dict[str, Json]) -> list[Source]:
    """In place of the values that they have, so that no new layer clears another key."""
    edited = []
    for source in sources:
        own = {key: value for key, value in changes.items() if key in flatten(source.layer)}
        edited.append(source._replace(layer=nest({**source.layer, **own})) if own else source)
    return edited
