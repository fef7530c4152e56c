"""The user's own parts in a run folder: `code/<option>/` keeps the file of each, which runs only when trusted."""

import dataclasses
import functools
import json
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from etils import epath

from bdh.config import Options, code
from bdh.config.capture import capture
from bdh.config.code import Reference
from bdh.config.layers import Layer, flatten, nest
from bdh.config.options import code_keys
from bdh.errors import Error
from bdh.runtime.buckets import entries
from bdh.runtime.cache import digest

T = TypeVar("T", bound=Options)

# The options that may name code
KEYS = ("model.type", "model.block", "model.memory", "model.activation", "vision.block", "vision.activation")


def _own_parts(config: Options) -> dict[str, code.Code]:
    values = {key: functools.reduce(getattr, key.split("."), config) for key in code_keys(type(config))}
    return {key: value for key, value in values.items() if callable(code.value_of(value))}  # type: ignore[arg-type, misc]


def _place(key: str, text: str) -> str:
    """Where the copy lies within the run folder."""
    place, _ = code.split(text)
    name = PureWindowsPath(place).name  # which takes either slash
    return f"code/{key.rpartition('.')[2]}/{name if code.names_file(text) else f'{name}.py'}"


def with_references(config: T) -> T:
    """The config with each part of the user's as a name that JSON can hold, and a file that defines it."""
    for key, given in _own_parts(config).items():
        table, name = key.split(".")
        options = dataclasses.replace(getattr(config, table), **{name: capture(given, key)})
        try:
            json.dumps(getattr(options, f"{name}_options", None))
        except TypeError as error:
            raise Error(f"{key}_options must hold what config.json can: {error}") from error
        config = dataclasses.replace(config, **{table: options})  # type: ignore[type-var]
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
    return {key: flat[key] for key in KEYS if isinstance(flat.get(key), str) and ":" in flat[key]}


def is_gone(text: str) -> bool:
    return (
        not isinstance(text, Reference)
        and code.names_file(text)
        and not Path(code.split(text)[0]).expanduser().exists()
    )


def _copy(folder: epath.Path, key: str, text: str) -> bytes | None:
    path = folder / _place(key, text)
    return path.read_bytes() if path.exists() else None


def load(folder: epath.Path, key: str, text: str, trust_code: bool) -> Reference:
    """Runs the stored copy of a part, or imports it if it is an installed library's."""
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
            found.append(f"{key} was {text!r}, is {functools.reduce(getattr, key.split('.'), config)!r}")
        elif content is None or part.content is None:
            if part != text or part.content is not None:
                found.append(
                    f"{key} was {text!r}, is {part!r}, and {folder / _place(key, text)} has no copy to compare"
                )
        elif not code.same_content(content, part.content, text):
            found.append(f"the code of {key}={part} has changed; the run's own copy is {folder / _place(key, text)}")
    return found
