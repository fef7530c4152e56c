"""Taking out of a model's files what only concerns its author: their text, their paths and their accounts."""

import json
import os
import pickletools
import re
from pathlib import PureWindowsPath

from bdh.config import code
from bdh.config.layers import Layer, flatten, nest
from bdh.training import stored_code

WITHHELD = "(withheld)"

_REPLACED = ("dataset.text", "dataset.path", "dataset.repo_id", "mode.teacher.features_dir")  # which a type requires
_NAMES = ("dataset.tokenizer.name", "mode.teacher.name")
_CLEARED = ("cache_dir", "url", "revision", "train_files", "train_dir", "val_dir", "tokenizer.vocab_path")
_ON_THE_HUB = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)", re.IGNORECASE)


def _is_local(name: str) -> bool:
    return os.path.exists(name) or not _ON_THE_HUB.fullmatch(name)


def public_config(config: Layer) -> Layer:
    stored = flatten(config)
    values = {key: value for key, value in stored.items() if not key.startswith(("task.", "runtime."))}
    for key, value in values.items():
        if key.removeprefix("dataset.") in _CLEARED or key in ("training.init_from", "training.wandb_project"):
            values[key] = None
        elif value and (key in _REPLACED or (key in _NAMES and _is_local(value))):
            values[key] = WITHHELD
    kind, values["dataset.validation_files"] = values.get("dataset.type"), []
    if kind == "parallel":
        values["dataset.path"] += ".{language}"
    elif kind not in ("files", "image_folder"):  # a named set can be fetched
        values["dataset.path"] = None
    for key, text in stored_code.named(config).items():
        place, name = code.split(text)
        values[key] = f"{PureWindowsPath(place).name}:{name}"
    return nest({key: value for key, value in values.items() if key in stored})


def withholds_data(config: Layer) -> bool:
    return any(str(flatten(config).get(key)).startswith(WITHHELD) for key in _REPLACED[:3])


def public_pickle(content: bytes) -> bytes:
    """Without the folders of the files that its functions come from. Dots take their place, so no offset moves."""
    data = content.partition(b"\n")[2]
    for _, text, _ in pickletools.genops(data):
        if isinstance(text, str) and text.endswith(".py") and PureWindowsPath(text).root:
            name = PureWindowsPath(text).name.encode()
            content = content.replace(text.encode(), name.rjust(len(text.encode()), b"."))
    return content


def public_files(files: dict[str, bytes], config: Layer) -> dict[str, bytes]:
    public = {name: public_pickle(each) if name.endswith(code.PICKLE) else each for name, each in files.items()}
    return public | {"config.json": json.dumps(public_config(config), indent=2).encode()}
