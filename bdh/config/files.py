"""Finding and reading config files: Python, TOML and JSON."""

import ast
import codecs
import json
import os
import runpy
import tomllib
from pathlib import Path
from typing import Any

from bdh.config.layers import Source, nest
from bdh.config.options import as_mapping
from bdh.errors import Error, first_line


def presets_folder() -> Path:
    """`configs/` in a checkout; the wheel carries it as `bdh/presets/`."""
    package = Path(__file__).parents[1]
    return package / "presets" if (package / "presets").is_dir() else package.parent / "configs"


def preset_names() -> list[str]:
    folder = presets_folder()
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.py"))


def preset_summaries() -> dict[str, str]:
    """The first line of each preset's docstring."""
    sources = {name: (presets_folder() / f"{name}.py").read_bytes() for name in preset_names()}
    return {name: (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0] for name, source in sources.items()}


def locate(source: str | os.PathLike[str], group: str = "") -> Path:
    """A file as given, else the preset of that name, looked for under `group` first."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    name, names = path.as_posix(), preset_names()
    if name.startswith("configs/"):  # the checkout's spelling works from an installed package too
        name, group = name.removeprefix("configs/").removesuffix(".py"), ""
    for candidate in (f"{group}/{name}", name):
        if candidate in names:
            return presets_folder() / f"{candidate}.py"
    raise Error(f"config {source} is neither a file nor a preset; the presets are {', '.join(names)}")


def read(path: Path) -> list[Source]:
    """The partial config in a file, after those of the presets that it "extends". Python defines `get_config()`."""
    suffix = path.suffix.lower()
    if suffix not in (".py", ".toml", ".json"):
        raise Error(f"{path}: a config file must end in .py, .toml or .json")
    try:
        if suffix == ".py":
            values = _run(path)
        else:
            data = path.read_bytes()
            wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = data.decode("utf-16" if wide else "utf-8-sig")
            values = tomllib.loads(text) if suffix == ".toml" else json.loads(text)
    except Error:
        raise
    except Exception as error:
        raise Error(f"{path} cannot be read: {type(error).__name__}: {first_line(error)}") from error
    mapping = as_mapping(values)
    if mapping is None:
        raise Error(f"{path} must give a table of options, not a {type(values).__name__}")
    try:
        layer = nest(mapping)
    except Error as error:
        raise Error(f"{path}: {error}") from None
    if (parent := layer.pop("extends", None)) is None:
        return [Source(str(path), layer)]
    if parent not in preset_names():
        raise Error(f"{path} extends {parent!r}, which is none of the presets: {', '.join(preset_names())}")
    return [*read(presets_folder() / f"{parent}.py"), Source(str(path), layer)]


def _run(path: Path) -> Any:
    names = runpy.run_path(str(path))
    if "get_config" not in names:
        raise Error(f"{path} must define get_config(), which returns a dict or a ConfigDict")
    return names["get_config"]()
