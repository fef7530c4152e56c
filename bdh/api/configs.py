"""From files, presets, variables and dicts to one checked config."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from bdh import runtime
from bdh.api import burn_dragon, burn_dragon_vision, presets
from bdh.api.kinds import KINDS, Kind, kind_named
from bdh.api.presets import Source
from bdh.config import files, to_dict
from bdh.config.layers import Layer, flatten, nest, resolve
from bdh.config.options import as_mapping
from bdh.errors import Error
from bdh.logs import log_once
from bdh.training import stored_code
from bdh.training.config import RunConfig
from bdh.training.native import open_model
from bdh.training.run_folder import RunFolder

Layers = list[tuple[str, Layer]]
Stack = list[tuple[Source, RunFolder | None]]  # each layer, with the run folder that it comes from


class Composed(NamedTuple):
    config: RunConfig
    givers: dict[str, str | None]  # as in `Source`
    edition: int  # of the presets


def load_config(*sources: Any, trust_code: bool = False) -> ConfigDict:
    """Layers sources, in order, over the base config, and checks the result.

    BDH_* variables rank above the last file, and below any dicts after it.

    Args:
        *sources: paths of .py, .toml or .json files, preset names, and dicts, whose keys may be dotted.
        trust_code: lets a run's config.json, or `training.init_from`, run the code that is stored with that run.

    Returns:
        The whole config, locked against unknown keys.

    Example:
        >>> config = load_config("shakespeare", {"training.max_iters": 200})
        >>> config.dataset.type, config.training.max_iters
        ('shakespeare', 200)
    """
    config, givers, _ = composed(sources, trust_code=trust_code)
    locked = presets.Loaded(to_dict(config), type_safe=False).lock()  # types are checked again when it is used
    locked.remember(givers)
    locked.task.unlock()
    if "model" in locked:
        locked.model.memory_options.unlock()
    return locked


def compose(sources: Sequence[Any], kind_name: str | None = None, *, trust_code: bool = False) -> RunConfig:
    return composed(sources, kind_name, trust_code=trust_code).config


def composed(
    sources: Sequence[Any], kind_name: str | None = None, *, trust_code: bool = False, resumed: RunFolder | None = None
) -> Composed:
    """`kind_name` is the kind that a command is for; None leaves it to the sources.

    `resumed` is the run that this config is to continue. The presets are then as they were when it began, and its
    copy stands in for a file of code that is gone.
    """
    group = KINDS[kind_name].presets if kind_name else ""
    layers = [_read(source, group) for source in sources]
    stated = _stated_kind(layers)
    if kind_name and stated and stated != kind_name:
        raise Error(f"this is a {stated} config, but the command is for {kind_name}; use bdh train")
    name = stated or kind_name or "language"
    kind = kind_named(name)

    base = _read(files.presets_folder() / kind.presets / "base.py", "")
    bases = [base, *_mode_base(name, layers)]
    for each in bases:
        if layers and layers[0].layer == each.layer:
            del layers[0]
    layers = burn_dragon_vision.translated(layers) if name == "vision" else layers
    last_file = max((index + 1 for index, source in enumerate(layers) if source.origin), default=0)
    layers.insert(last_file, _environment())
    stack = [(source, _run_of(source.origin)) for source in (*bases, *layers, presets.from_user({"kind": name}))]
    stack[len(bases) : len(bases)] = _inherited(kind, layers)
    edition = _edition(resumed)
    layers = presets.adapted([source for source, _ in stack], edition)
    stack = [(source, folder) for source, (_, folder) in zip(layers, stack, strict=True)]
    config = _resolve(kind, _with_stored_code(kind, stack, trust_code, resumed))
    _report_ignored(config, [source for source, folder in stack if folder is None])
    return Composed(config, presets.givers_of(layers), edition)


def _mode_base(kind_name: str, layers: Sequence[Source]) -> list[Source]:
    """Classifying has defaults of its own, whether it is chosen by its preset or by mode.type."""
    stated = [flatten(source.layer).get("mode.type") for source in layers]
    classifies = kind_name == "vision" and str(next(filter(None, stated[::-1]), "")).lower() == "classify"
    return [_read(files.presets_folder() / "vision" / "classify.py", "")] if classifies else []


def _report_ignored(config: RunConfig, sources: Sequence[Source]) -> None:
    """Of the user's values only, and only of those that differ from what a preset or the default would give."""
    usual, givers = flatten(to_dict(type(config)())), presets.givers_of(sources)
    for source in sources:
        usual |= {key: value for key, value in flatten(source.layer).items() if source.givers.get(key)}
    changed = {key: value for key, value in flatten(to_dict(config)).items() if value != usual.get(key)}
    for start, reason in config.ignored():
        for key, value in changed.items():
            if key.startswith(start) and givers.get(key, "unset") is None:
                log_once(f"{key}={value} is ignored: {reason}")


def _environment() -> Source:
    return presets.from_user(runtime.environment_layer(os.environ))


def _edition(resumed: RunFolder | None) -> int:
    return resumed.identity().presets if resumed and resumed.has_checkpoint() else presets.EDITION


def runtime_of(sources: Sequence[Any]) -> runtime.RuntimeConfig:
    """The `runtime` table of BDH_* variables and these sources alone, as a command on a stored run has it."""
    layers = [_environment(), *(_read(source, "") for source in sources)]
    tables = [(origin, burn_dragon.translate(layer, "model").get("runtime") or {}) for origin, layer, _ in layers]
    return resolve(RunConfig, [(origin, {"runtime": table}) for origin, table in tables]).runtime


def stored(folder: RunFolder, sources: Sequence[Any] = (), trust_code: bool = False) -> RunConfig:
    """A run's config, under the present machine's runtime and with any further layers."""
    values = folder.stored_config()
    kind = kind_named(values.get("kind"))
    layers = [
        presets.from_user({**values, "runtime": {}}, str(folder.path / "config.json")),
        _environment(),
        *(_read(source, kind.presets) for source in sources),
    ]
    stack = [(layer, None if index else folder) for index, layer in enumerate(layers)]
    return _resolve(kind, _with_stored_code(kind, stack, trust_code))


def _run_of(origin: str) -> RunFolder | None:
    """The run whose config.json this is, if it is one."""
    path = Path(origin).resolve()
    return RunFolder(path.parent) if path.name == "config.json" and path.with_name("run.json").exists() else None


def _with_stored_code(kind: Kind, stack: Stack, trust_code: bool, resumed: RunFolder | None = None) -> Layers:
    """Code that a run folder names comes from that folder, if trusted, and not at all if a later layer replaces it."""
    layers: Layers = []
    replaced: set[str] = set()
    theirs = stored_code.named(resumed.stored_config(), kind.schema) if resumed and resumed.has_checkpoint() else {}
    for (origin, layer, _), folder in reversed(stack):
        values, named = flatten(nest(layer)), stored_code.named(layer, kind.schema)
        for key, text in named.items():
            if key in replaced:
                del values[key]
            elif folder:
                values[key] = stored_code.load(folder.path, key, text, trust_code)
            elif resumed and theirs.get(key) == text and stored_code.is_gone(text):
                values[key] = stored_code.load(resumed.path, key, text, trust_code)
        replaced |= values.keys()
        layers.append((origin, nest(values) if named else layer))
    return layers[::-1]


def _resolve(kind: Kind, layers: Layers) -> RunConfig:
    return resolve(kind.schema, [(origin, burn_dragon.translate(layer, kind.model_table)) for origin, layer in layers])


def _read(source: Any, group: str) -> Source:
    if isinstance(source, str | os.PathLike):
        return presets.from_file(files.locate(source, group))
    if isinstance(source, presets.Loaded):
        return source.as_source()
    mapping = as_mapping(source)
    if mapping is None:
        raise Error(f"a config is a path, a preset name or a dict, not a {type(source).__name__}")
    return presets.from_user(nest(mapping))


def _stated_kind(layers: Sequence[Source]) -> str | None:
    named = [layer["kind"] for _, layer, _ in layers if layer.get("kind")]
    if named:
        return str(named[-1]).lower()
    return "vision" if any("vision" in layer or "mode" in layer for _, layer, _ in layers) else None


def _inherited(kind: Kind, layers: Sequence[Source]) -> Stack:
    """The model and tokenizer of `training.init_from`, so that fine-tuning need not repeat them."""
    values = {key: value for _, layer, _ in layers for key, value in flatten(layer).items()}
    source = values.get("training.init_from")
    with contextlib.suppress(Error):  # a run that has checkpoints no longer needs its source; others say so later
        if isinstance(source, str | os.PathLike):
            folder = open_model(source)
            old = flatten(to_dict(kind.schema())) | flatten(folder.stored_config())  # it may predate an option
            taken = (f"{kind.model_table}.", "dataset.tokenizer.")
            layer = nest({key: value for key, value in old.items() if key.startswith(taken)})
            return [(presets.from_user(layer, f"training.init_from ({source})"), folder)]
    return []
