"""Training every combination of some settings, with several seeds."""

import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from bdh.config import to_dict
from bdh.config.options import walk
from bdh.config.values import Text, parse, quoted_list, takes_text
from bdh.errors import Error, first_line
from bdh.runs import configs, own_tasks, training
from bdh.runs.kinds import KINDS
from bdh.runtime.cache import digest
from bdh.training import stored_code
from bdh.training.config import RunConfig
from bdh.training.events import Record
from bdh.training.run_folder import PathLike, RunFolder

logger = logging.getLogger(__name__)

_MOST_RUNS = 10_000
_LONGEST_NAME = 120


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep.

    Attributes:
        workdir: its run folder.
        settings: the value of each varied key, and the seed.
        metrics: the last line of each split; empty if it failed.
        error: what stopped it, or None.
    """

    workdir: epath.Path
    settings: dict[str, Any]
    metrics: dict[str, Record] = dataclasses.field(default_factory=dict, repr=False)
    error: Exception | None = None


def parse_vary(flags: Sequence[str]) -> dict[str, list[Text]]:
    """`key=a,b` for each flag. Commas within brackets belong to a value, and text keeps its spaces."""
    vary: dict[str, list[Text]] = {}
    for flag in flags:
        key, _, listed = flag.partition("=")
        key = key.strip().removeprefix("config.")
        if key in vary:
            raise Error(f"--vary names {key} twice; list all of its values in one")
        if not key or not (values := _values(key, listed)):
            raise Error(
                f"--vary={flag} is not of the form key=a,b; put a list in brackets, as in key=[1,2],[3,4], and list "
                """texts that have commas or brackets as in key='["a, b", "c"]'"""
            )
        vary[key] = list(map(Text, values))
    return vary


def _values(key: str, listed: str) -> list[str] | None:
    kinds = {name: field.type for kind in KINDS.values() for name, field, _ in walk(kind.schema)}
    if kinds.get(key) in (str, str | None) and (strings := quoted_list(listed)):
        return strings
    values, start, depth = [], 0, 0
    for index, char in enumerate(listed + ","):
        depth += (char in "([{") - (char in ")]}")
        if char == "," and not depth:
            value, start = listed[start:index], index + 1
            is_text = (
                takes_text(kinds[key]) if key in kinds else key != "config" and isinstance(parse(value.strip()), str)
            )
            values.append(value if is_text and not quoted_list(value.strip()) else value.strip())
    return values if all(values) and not depth else None


def _labelled(key: str, values: object) -> list[tuple[Any, Any]]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise Error(f"vary needs a list of values for {key}, not {values!r}")
    return list(values.items()) if isinstance(values, Mapping) else [(value, value) for value in listed]


def _folder_name(settings: Mapping[str, Any]) -> str:
    """Readable, legal everywhere, and different for different settings."""
    name = ",".join(f"{key}={getattr(value, '__name__', value)}" for key, value in settings.items())
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return safe if safe == name else f"{safe}-{digest(name)[:6]}"


def _planned(
    sources: Sequence[Any], vary: Mapping[str, Any], seeds: int | None, root: RunFolder, trust_code: bool
) -> Iterator[tuple[Trial, RunConfig, tuple[int, ...]]]:
    """Each run with its config, once that is seen to be sound, and its number along each axis."""
    axes = {key: _labelled(key, values) for key, values in vary.items()}
    if seeds is not None and (not isinstance(seeds, int) or seeds < 1 or "seed" in axes):
        raise Error("seeds must be a count of 1 or more, and cannot be given when seed is varied")
    if (count := (seeds or 1) * math.prod(map(len, axes.values()))) > _MOST_RUNS:
        raise Error(f"this sweep has {count:,} runs, and the limit is {_MOST_RUNS:,}")
    seen: dict[str, str] = {}
    for place in itertools.product(*(range(len(axis)) for axis in axes.values())):
        combination = [axis[index] for axis, index in zip(axes.values(), place, strict=True)]
        labels, values = ({key: pair[side] for key, pair in zip(axes, combination, strict=True)} for side in (0, 1))
        own = [*sources, *([values.pop("config")] if "config" in values else []), values]
        try:
            config = stored_code.with_references(own_tasks.settled(configs.stated(own, trust_code=trust_code)))
            if own_tasks.named(config):
                own_tasks.bound(config)
            for seed in range(config.seed, config.seed + (seeds or 1)):
                folder = RunFolder(root.path / _folder_name({**labels, "seed": seed}))
                folder.check(seeded := dataclasses.replace(config, seed=seed))
                yield Trial(folder.path, {**labels, "seed": seed}), seeded, place
        except Error as error:
            raise Error(f"{_folder_name(labels) or 'the config'}: {error}") from error
        if (content := digest(to_dict(config))) in seen:
            raise Error(f"{seen[content]} and {_folder_name(labels)} are the same config")
        seen[content] = _folder_name(labels)


def sweep(
    config: Any,
    workdir: PathLike,
    *,
    vary: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    index: int | None = None,
    trust_code: bool = False,
) -> list[Trial]:
    """Trains each combination of values, one after another. Called again, it resumes.

    Every config is checked before the first run starts. A run that fails does not stop the others.

    Args:
        config: from `load_config`, any one source that it takes, or a list of those.
        workdir: the folder that gets a run folder for each setting and seed.
        vary: a list of values for each dotted key, or a dict of values by name. The key "config" takes further
            sources, for settings that differ in several keys.
        seeds: how many runs each setting gets, from the config's seed on; one by default.
        index: trains only the run of this number, from 0, as a task of a job array does.
        trust_code: as in `train`.

    Returns:
        For each run its `workdir`, `settings`, last `metrics`, and the `error` that stopped it or None.

    Example:
        >>> import bdh
        >>> config = bdh.load_config("run/config.json")
        >>> trials = bdh.sweep(config, "rates", vary={"optimizer.learning_rate": [0.01, 0.03]})  # doctest: +ELLIPSIS
        <BLANKLINE>
        ...
        >>> [trial.workdir.name for trial in trials]
        ['optimizer.learning_rate=0.01,seed=0', 'optimizer.learning_rate=0.03,seed=0']
    """
    root, sources = RunFolder(workdir), config if isinstance(config, list | tuple) else [config]
    if (root.path / "run.json").exists() or (root.path.exists() and not root.path.is_dir()):
        raise Error(f"{root.path} is a run folder or a file; a sweep needs a folder to put runs in")
    planned, trials = list(_planned(sources, vary or {}, seeds, root, trust_code)), []
    if index is not None and not 0 <= index < len(planned):
        raise Error(f"this sweep has the runs 0 to {len(planned) - 1}, not {index}")
    for number, (trial, own, place) in enumerate(planned):
        if index not in (None, number):
            continue
        logger.info("Run %d of %d (--index=%d): %s", number + 1, len(planned), number, trial.workdir.name)
        try:
            run = training.train_as_stated(own, RunFolder(trial.workdir), place=place)
            trial = dataclasses.replace(trial, metrics=run.metrics)
        except BrokenPipeError:
            raise
        except Exception as error:
            logger.warning("%s failed: %s: %s", trial.workdir.name, type(error).__name__, first_line(error))
            trial = dataclasses.replace(trial, error=error)
        trials.append(trial)
    return trials
