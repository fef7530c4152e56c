"""Taking out of a model's files what only concerns its author: their text, their paths and their accounts."""

import json
import os
import pickletools
import re
from pathlib import PureWindowsPath

from bdh.config import code
from bdh.config.layers import Layer, flatten, nest
from bdh.json_types import Json
from bdh.training import stored_code

WITHHELD = "(withheld)"

_REPLACED = ("dataset.text", "dataset.path", "dataset.repo_id", "mode.teacher.features_dir")  # which a type requires
_NAMES = ("dataset.tokenizer.name", "mode.teacher.name")
_CLEARED = ("cache_dir", "url", "revision", "train_files", "train_dir", "val_dir", "tokenizer.vocab_path")
_ON_THE_HUB = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)", re.IGNORECASE)


def _is_local(name: str) -> bool:
    return os.path.exists(name) or not _ON_THE_HUB.fullmatch(name)


def _without_data(dataset: Layer) -> Layer:
    """A `dataset` table, or a part of a mixture."""
    values = flatten({name: value for name, value in dataset.items() if name != "parts"})
    public = {key: _public(f"dataset.{key}", value) for key, value in values.items()}
    if (kind := values.get("type", "files")) == "parallel":
        public["path"] += ".{language}"
    elif kind not in ("files", "image_folder", "sudoku", "maze"):  # a named set can be fetched
        public["path"] = None
    parts = {f"parts.{name}": _without_data(part) for name, part in dataset.get("parts", {}).items() if part}
    public["validation_files"] = []
    return nest({key: public[key] for key in values} | parts)


def _public(key: str, value: Json) -> Json:
    if key.removeprefix("dataset.") in _CLEARED or key in ("training.init_from", "training.wandb_project"):
        return None
    return WITHHELD if value and (key in _REPLACED or (key in _NAMES and _is_local(str(value)))) else value


def public_config(config: Layer) -> Layer:
    config = stored_code.without_training(config)
    tables = {name: table for name, table in config.items() if name not in ("task", "runtime", "dataset")}
    values = {key: _public(key, value) for key, value in flatten(tables).items()}
    for key, text in stored_code.named(config).items():
        place, name = code.split(text)
        values[key] = f"{PureWindowsPath(place).name}:{name}"
    return nest(values | {"dataset": _without_data(config["dataset"])})


def withholds_data(config: Layer) -> bool:
    values = flatten(config["dataset"]).items()
    return any(str(value).startswith(WITHHELD) for key, value in values if not key.startswith("tokenizer."))


def public_pickle(content: bytes) -> bytes:
    """Without the folders of the files that its functions come from. Dots take their place, so no offset moves."""
    data = content.partition(b"\n")[2]
    for _, text, _ in pickletools.genops(data):
        if isinstance(text, str) and text.endswith(".py") and PureWindowsPath(text).root:
            name = PureWindowsPath(text).name.encode()
            content = content.replace(text.encode(), name.rjust(len(text.encode()), b"."))
    return content


def public_files(files: dict[str, bytes], config: Layer) -> dict[str, bytes]:
    unneeded = tuple(f"code/{folder}/" for folder in stored_code.OF_TRAINING.values())
    files = {name: each for name, each in files.items() if not name.startswith(unneeded)}
    public = {name: public_pickle(each) if name.endswith(code.PICKLE) else each for name, each in files.items()}
    return public | {"config.json": json.dumps(public_config(config), indent=2).encode()}
