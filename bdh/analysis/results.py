"""Runs as seeds of experiments: which of them pool, and what tells the experiments apart."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from bdh.json_types import Json
from bdh.training.events import Record

logger = logging.getLogger(__name__)

_PARENT = "training.init_from"
_GROUP = "loss compares within"
CAVEATS = ("validation data", "lengthened from", "unfinished at step", "diverged", _GROUP)  # no table goes without


@dataclasses.dataclass(frozen=True)
class Result:
    """One run."""

    name: str
    seeds: tuple[int, ...]  # its parents', and then its own
    setting: dict[str, Json]  # by dotted key
    notes: dict[str, Json]  # what sets it apart from an ordinary run; None for nothing
    code: str | None  # these tell apart the user's own code, `training.init_from`'s weights, the data, …
    first_weights: str | None
    data: str
    held_out: str
    objective: str
    vocabulary: str | None
    parameters: int | None
    place: list[int]  # by which rows are sorted
    training: list[Record]
    validations: list[Record]
    costs: list[Record]
    test: Record = dataclasses.field(default_factory=dict)

    @property
    def experiment(self) -> str:
        """The same for runs that differ only in their seeds."""
        setting = self.setting | ({_PARENT: None} if self.first_weights else {})
        return json.dumps([setting, self.notes, self.code, self.first_weights, self.data], sort_keys=True)

    @property
    def is_sound(self) -> bool:
        return not (self.notes["diverged"] or self.notes["unfinished at step"])

    def curve(self, metric: str) -> dict[int, float | None]:
        """By step. A metric is the validation's, unless only training has it, or it begins with train/ or test/."""
        split, _, rest = metric.partition("/")
        named = {"train": self.training, "valid": self.validations, "test": [self.test]}.get(split, [])
        for lines, name in ((self.validations, metric), (named, rest), (self.training, metric)):
            if lines and isinstance(lines[-1].get(name, ""), int | float | None):
                return {line["step"]: line.get(name) for line in lines}
        return {}

    def last(self, metric: str) -> float | None:
        return next(reversed(self.curve(metric).values()), None)

    def spent(self, name: str) -> dict[int, float | None]:
        return {line["step"]: line.get(name) for line in self.costs}

    def scale(self, metric: str = "loss") -> tuple[Json, ...]:
        """Equal for runs whose values compare. A longer window favours a model, and tokens differ in length."""
        name, tested = metric.rpartition("/")[2], metric.startswith("test/")
        by_token = self.vocabulary and name != "bits_per_byte"
        return (
            self.objective if name.endswith("loss") else None,
            self.vocabulary if by_token else None,
            self.test.get("data") if tested else self.held_out,
            self.setting.get("training.block_size"),
        )


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    if len(known) < len(values) or not known:
        return None
    return known[0] if len(set(known)) == 1 else float(np.mean(known))


def spread(values: Sequence[float | None]) -> float | None:
    return None if None in values or len(values) < 2 else float(np.std(np.array(values), ddof=1))


def grouped(results: Sequence[Result]) -> list[dict[str, Result]]:
    """Each experiment's runs by their seed. Fine-tunes that share theirs go by their parents'."""
    groups: dict[str, dict[tuple[int, ...], Result]] = {}
    for result in sorted(results, key=lambda each: each.seeds[::-1]):
        twin = groups.setdefault(result.experiment, {}).setdefault(result.seeds, result)
        if twin is not result:
            logger.warning("%s has the setting and the seed of %s, and is left out", result.name, twin.name)

    def by_seed(group: dict[tuple[int, ...], Result]) -> dict[str, Result]:
        for part in (slice(-1, None), slice(0, 1), slice(None)):
            if len(named := {"/".join(map(str, seeds[part])): each for seeds, each in group.items()}) == len(group):
                break
        return named

    return list(map(by_seed, groups.values()))


def shared_setting(group: Iterable[Result]) -> dict[str, Json]:
    first, *others = group
    parents = [str(each.setting[_PARENT]) for each in (first, *others)]
    shared = itertools.takewhile(lambda chars: len(set(chars)) == 1, zip(*parents, strict=False))
    pattern = "".join(chars[0] for chars in shared) + "*"
    return first.setting | ({_PARENT: pattern} if len(set(parents)) > 1 else {})


def differences(groups: Sequence[dict[str, Result]]) -> list[dict[str, Json]]:
    """What tells the experiments apart, what is amiss with one, and which losses compare."""

    def distinct(*columns: Iterable[Json]) -> int:
        return len({json.dumps(cells) for cells in zip(*columns, strict=True)})

    firsts, settings = (
        [next(iter(each.values())) for each in groups],
        [shared_setting(each.values()) for each in groups],
    )
    keys = dict.fromkeys(key for setting in settings for key in setting)
    columns = {key: [setting.get(key) for setting in settings] for key in keys}
    columns |= {"validation data": [result.held_out for result in firsts]}
    columns = {key: values for key, values in columns.items() if distinct(values) > 1}
    notes = {key: [result.notes[key] for result in firsts] for key in firsts[0].notes}
    columns |= {key: values for key, values in notes.items() if any(values)}
    for name in ("code", "first_weights", "data"):
        values = [getattr(result, name) for result in firsts]
        if distinct(values, *columns.values()) > max(distinct(*columns.values()), 1):
            columns[name] = values
    scales = [result.scale() for result in firsts]
    if len(kinds := list(dict.fromkeys(scales))) > 1:
        columns[_GROUP] = [f"group {kinds.index(scale) + 1}" for scale in scales]
    return [{key: values[row] for key, values in columns.items()} for row in range(len(firsts))]
