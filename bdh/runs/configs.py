"""From files, presets, variables and dicts to one checked config."""

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from bdh.config import files, in_effect, to_dict
from bdh.config.layers import Layer, Source, flatten, nest, report_unused, resolve
from bdh.config.options import as_mapping, walk
from bdh.errors import Error
from bdh.runs import burn_dragon, burn_dragon_vision, trust
from bdh.runs.exports import open_model
from bdh.runs.kinds import KINDS, Kind, kind_named
from bdh.runtime.config import RuntimeConfig, environment_layer
from bdh.training import stored_code
from bdh.training.config import RunConfig
from bdh.training.run_folder import LENGTH_KEYS, WRITTEN, RunFolder

_OF_ONE_PROCESS = dict.fromkeys(("runtime.coordinator", "runtime.num_processes", "runtime.process_id"))
_STATED_OTHERWISE = ("training.max_iters", "optimizer.learning_rate")  # by epochs and initial_lr, which is no mistake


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
    return as_config_dict(stated(sources, trust_code=trust_code))


def as_config_dict(config: RunConfig) -> ConfigDict:
    locked = ConfigDict(to_dict(config), type_safe=False).lock()  # types are checked again when it is used
    for key, field, _ in walk(type(config)):
        if field.default == {}:
            locked[key].unlock()
    return locked


def compose(sources: Sequence[Any], kind_name: str | None = None, *, trust_code: bool = False) -> RunConfig:
    """The config to act on."""
    return in_effect(stated(sources, kind_name, trust_code=trust_code))


def stated(
    sources: Sequence[Any], kind_name: str | None = None, *, trust_code: bool = False, resumed: RunFolder | None = None
) -> RunConfig:
    """The config as it was set. `kind_name` is the kind that a command is for; None leaves it to the sources.

    With `resumed`, flags and dicts change that run's own config. A file or a preset describes a whole run.
    """
    given = [each for source in sources for each in _read(source, KINDS[kind_name].presets if kind_name else "")]
    own = [_own_config(resumed, _OF_ONE_PROCESS)] if resumed and _continues(resumed, given) else []
    name = _stated_kind([*own, *given]) or kind_name or "language"
    if kind_name and name != kind_name:
        raise Error(f"this is a {name} config, but the command is for {kind_name}; use bdh train")
    kind = kind_named(name)

    base, *_ = general = [each for preset in kind.general for each in files.read(files.presets_folder() / preset)]
    below = list(itertools.takewhile(lambda source: source.layer in [each.layer for each in general], given))
    del given[: len(below)]
    if name == "vision":
        given = burn_dragon_vision.translated(given)
    given.insert(max((index + 1 for index, source in enumerate(given) if source.origin), default=0), _environment())
    layers = [*below, *(own or _inherited(kind, given)), *given, Source("", {"kind": name})]
    config = _resolve(kind, [base, *layers], trust_code, resumed)
    _report_unused(config, base, [each for each in layers if each.layer != base.layer])
    if resumed and (resumed.path / "run.json").exists():
        trust.check_links(resumed, WRITTEN, "write through", trust_code)
    return _trusted(config, layers, trust.FETCHES | trust.WRITES, trust_code)


def stored(
    folder: RunFolder,
    sources: Sequence[Any] = (),
    trust_code: bool = False,
    reads_data: bool = False,
    with_task: bool = False,
) -> RunConfig:
    """A run's config to act on, under the present machine's runtime and with any further layers.

    It is without the code that only trained the run, so that needs no trust.
    """
    own = _own_config(folder, {"runtime": None})
    own = own._replace(layer=stored_code.without_training(own.layer, keep_task=with_task))
    kind = kind_named(own.layer.get("kind"))
    layers = [own, _environment(), *(each for source in sources for each in _read(source, kind.presets))]
    config = _resolve(kind, layers, trust_code)
    _report_unused(config, own, layers)
    return in_effect(_trusted(config, layers, trust.FETCHES, trust_code) if reads_data else config)


def values_of(sources: Sequence[Any], kind_name: str) -> dict[str, Any]:
    """What the sources themselves set, by dotted key."""
    layers = (each for source in sources for each in _read(source, kind_named(kind_name).presets))
    return {key: value for each in layers for key, value in flatten(each.layer).items()}


def _trusted(config: RunConfig, layers: Sequence[Source], asks: dict[str, str], trust_code: bool) -> RunConfig:
    last = {key: each.run for each in layers for key in flatten(each.layer)}
    run = next((each.run for each in reversed(layers) if each.run), None)
    return trust.checked(config, run, [key for key in last if not last[key]], asks, trust_code) if run else config


def runtime_of(sources: Sequence[Any]) -> RuntimeConfig:
    """The `runtime` table of BDH_* variables and these sources alone, as a command on a stored run has it."""
    layers = [_environment(), *(each for source in sources for each in _read(source, ""))]
    tables = [(origin, burn_dragon.translate(origin, layer, "model").get("runtime")) for origin, layer, _ in layers]
    return resolve(RunConfig, [Source(origin, {"runtime": table or {}}) for origin, table in tables]).runtime


def _read(source: Any, group: str) -> list[Source]:
    if isinstance(source, str | os.PathLike):
        path = files.locate(source, group)
        for place in (each for each in (path, path.resolve()) if each.name.lower() == "config.json"):
            if place.with_name("run.json").exists():
                return [_own_config(RunFolder(place.parent), {})]
        # A run's config may also come without its run.json, or under another name.
        beside = any(path.with_name(name).exists() for name in ("run.json", "checkpoints", "metrics.jsonl"))
        if path.suffix.lower() == ".json" and (beside or path.name.lower() == "config.json"):
            return [each._replace(run=path.absolute().parent) for each in files.read(path)]
        return files.read(path)
    mapping = as_mapping(source)
    if mapping is None:
        raise Error(f"a config is a path, a preset name or a dict, not a {type(source).__name__}")
    return [Source("", nest(mapping))]


def _own_config(folder: RunFolder, changes: Layer) -> Source:
    return Source(str(folder.path / "config.json"), nest(folder.stored_config() | changes), folder.path)


def _environment() -> Source:
    return Source("", environment_layer(os.environ))


def _continues(folder: RunFolder, given: Sequence[Source]) -> bool:
    """A run that stopped before its first checkpoint binds nobody, so a command that says what to train replaces it."""
    if any(source.origin for source in given) or not (folder.path / "config.json").exists():
        return False
    keys = (key for source in given for key in flatten(source.layer))
    bare = all(key.startswith("runtime.") or key in LENGTH_KEYS for key in keys)
    return (folder.path / "run.json").exists() and (bare or folder.has_checkpoint())


def _stated_kind(layers: Sequence[Source]) -> str | None:
    named = [layer["kind"] for _, layer, _ in layers if layer.get("kind")]
    if named:
        return str(named[-1]).lower()
    if any(str(flatten(layer).get("dataset.type")).lower() in ("sudoku", "maze") for _, layer, _ in layers):
        return "reasoning"
    return "vision" if any("vision" in layer or "mode" in layer for _, layer, _ in layers) else None


def _inherited(kind: Kind, layers: Sequence[Source]) -> list[Source]:
    """The model and tokenizer of `training.init_from`, so that fine-tuning need not repeat them."""
    values = {key: value for _, layer, _ in layers for key, value in flatten(layer).items()}
    source = values.get("training.init_from")
    with contextlib.suppress(Error):  # a run that has checkpoints no longer needs its source; others say so later
        if isinstance(source, str | os.PathLike):
            folder, taken = open_model(source), (f"{kind.model_table}.", "dataset.tokenizer.")
            layer = nest(
                {key: value for key, value in flatten(folder.stored_config()).items() if key.startswith(taken)}
            )
            return [Source(f"training.init_from ({source})", layer, folder.path)]
    return []


def _resolve(kind: Kind, sources: Sequence[Source], trust_code: bool, resumed: RunFolder | None = None) -> RunConfig:
    """Code that a run folder names comes from that folder, if trusted, and not at all if a later layer replaces it.

    The copy in `resumed` stands in for a file that is gone.
    """
    layers, replaced = [], set[str]()
    theirs = stored_code.named(resumed.stored_config()) if resumed and resumed.has_checkpoint() else {}
    for origin, layer, run in reversed(sources):
        layer = burn_dragon.translate(origin, layer, kind.model_table)
        for key, text in stored_code.named(layer).items():
            *path, name = key.split(".")
            table = functools.reduce(operator.getitem, path, layer)
            if key in replaced:
                del table[name]
            elif run:
                table[name] = stored_code.load(epath.Path(run), key, text, trust_code)
            elif resumed and theirs.get(key) == text and stored_code.is_gone(text):
                table[name] = stored_code.load(resumed.path, key, text, trust_code)
        replaced |= flatten(layer).keys()
        layers.append(Source(origin, layer))
    return resolve(kind.schema, layers[::-1])


def _report_unused(config: RunConfig, base: Source, sources: Sequence[Source]) -> None:
    """What a run has stored was reported when that began. A whole config names every key, and so means none."""
    keys = {key for key, field, _ in walk(type(config)) if field.default != {}}
    usual = {key: value for key, value in flatten(base.layer).items() if key in _STATED_OTHERWISE}
    named: set[str] = set()
    for _, layer, run in sources:
        values = {key: tuple(value) if isinstance(value, list) else value for key, value in flatten(layer).items()}
        if run:
            usual |= values
        elif not keys <= values.keys():
            named |= values.keys()
    report_unused(config, named - {"kind"}, usual)
