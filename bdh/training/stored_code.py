"""The user's own parts in a run folder: `code/<option>/` keeps the file of each, which runs only when trusted."""

import json
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from etils import epath

from bdh.config import Options, code, to_dict
from bdh.config.capture import capture
from bdh.config.code import Reference
from bdh.config.layers import Layer, flatten, nest
from bdh.errors import Error
from bdh.runtime.buckets import entries
from bdh.runtime.cache import digest

T = TypeVar("T", bound=Options)

# The options that may name code, each with its folder under code/. A model has no need of those that train it.
OF_TRAINING = {"optimizer.type": "optimizer", "optimizer.lr_schedule.type": "lr_schedule", "task.type": "task"}
_OF_MODELS = ("model.type", "model.block", "model.memory", "model.activation", "vision.block", "vision.activation")
_FOLDERS = {key: key.partition(".")[2] for key in _OF_MODELS} | OF_TRAINING
_OUR_BLOCKS = ("bdh:Block", "bdh:Primed")  # which need no trust, and never come from the folder


def _own_parts(config: Options) -> dict[str, code.Code]:
    values = {key: config.at(key) for key in _FOLDERS}
    return {key: value for key, value in values.items() if callable(code.value_of(value))}


def _place(key: str, text: str) -> str:
    """Where the copy lies within the run folder."""
    place, _ = code.split(text)
    name = PureWindowsPath(place).name  # which takes either slash
    return f"code/{_FOLDERS[key]}/{name if code.names_file(text) else f'{name}.py'}"


def with_references(config: T) -> T:
    """The config with each part of the user's as a name that JSON can hold, and a file that defines it."""
    for key, given in _own_parts(config).items():
        config = config.replaced(key, capture(given, key))
    for key, value in flatten(to_dict(config)).items():
        try:
            json.dumps(value)
        except TypeError as error:
            raise Error(f"{key} must hold what config.json can: {error}") from error
    return config


def files(config: Options) -> dict[str, bytes]:
    """The copies to keep, by their place in the run folder."""
    parts = {key: part for key, part in _own_parts(config).items() if isinstance(part, Reference)}
    return {_place(key, part): part.content for key, part in parts.items() if part.content is not None}


def copies(folder: epath.Path) -> list[epath.Path]:
    return sorted(file for part in entries(folder / "code") for file in entries(part))


def digest_of(folder: epath.Path) -> str | None:
    """Of all the code that a run keeps."""
    lines = {".py": None, code.PICKLE: 1}  # a pickle's first has its fingerprint
    sources = [copy.read_bytes().splitlines()[: lines[copy.suffix]] for copy in copies(folder) if copy.suffix in lines]
    return digest(sources)[:6] if sources else None


def named(values: Layer) -> dict[str, str]:
    """The options of a stored config that name code."""
    flat = flatten(nest(values))
    texts = {key: flat[key] for key in _FOLDERS if isinstance(flat.get(key), str)}
    return {key: text for key, text in texts.items() if ":" in text and not isinstance(text, code.Inert)}


def without_training(config: Layer, keep_task: bool = False) -> Layer:
    """A stored config without the tables that name code for training."""
    tables = {key.partition(".")[0] for key in named(config) if key in OF_TRAINING} - ({"task"} if keep_task else set())
    return {name: table for name, table in config.items() if name not in tables}


def is_gone(text: str) -> bool:
    return (
        not isinstance(text, Reference)
        and code.names_file(text)
        and not Path(code.split(text)[0]).expanduser().exists()
    )


def _copy(folder: epath.Path, key: str, text: str) -> bytes | None:
    path = folder / _place(key, text)
    return path.read_bytes() if path.exists() else None


def needs_trust(key: str, text: str) -> bool:
    return not (key.endswith(".block") and text in _OUR_BLOCKS)


def load(folder: epath.Path, key: str, text: str, trust_code: bool) -> Reference:
    """Runs the stored copy of a part, or imports it if it is an installed library's."""
    if not needs_trust(key, text):
        return code.load(text, key)
    content = _copy(folder, key, text)
    if not trust_code:
        stored = "" if content is None else f" Read {folder / _place(key, text)} first."
        raise Error(
            f"{folder} has {key}={text}, and loading it runs that code\n"
            f"If you trust it, pass trust_code=True, or --trust_code to a command.{stored}"
        )
    if content is None and code.names_file(text) and (folder / "run.json").exists():
        raise Error(f"{folder / _place(key, text)} is missing; put the file that defined {key}={text} there")
    return code.load(text, key, content)


def changes(folder: epath.Path, stored: Layer, config: Options) -> list[str]:
    """How the user's parts differ from a stored run's. A file is known by its content, so it may move."""
    found, now = [], _own_parts(config)
    for key, text in named(stored).items():
        part, content = now.get(key), _copy(folder, key, text)
        if not isinstance(part, Reference) or code.split(part)[1] != code.split(text)[1]:
            found.append(f"{key} was {text!r}, is {config.at(key)!r}")
        elif content is None or part.content is None:
            if part != text or part.content is not None:
                found.append(
                    f"{key} was {text!r}, is {part!r}, and {folder / _place(key, text)} has no copy to compare"
                )
        elif not code.same_content(content, part.content, text):
            found.append(f"the code of {key}={part} has changed; the run's own copy is {folder / _place(key, text)}")
    return found
