"""Runs side by side: a row for each setting, as a mean over its seeds."""

import dataclasses
import json
import logging
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bdh.analysis import tables
from bdh.errors import Error
from bdh.json_types import Json
from bdh.training.events import Record
from bdh.training.loggers.plots import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

_COSTS = ("tokens", "examples", "flops", "seconds")
_AXES = {"step": "step", "tokens": "tokens", "examples": "examples", "flops": "FLOPs", "seconds": "seconds of training"}


@dataclasses.dataclass(frozen=True)
class Result:
    """One run."""

    name: str
    seed: int
    setting: dict[str, Json]  # by dotted key
    notes: dict[str, Json]  # what sets it apart from an ordinary run; None for nothing
    code: str | None  # these tell apart the user's own code, `training.init_from`'s weights, the data, …
    first_weights: str | None
    data: str
    held_out: str
    objective: str
    vocabulary: str | None
    parameters: int | None
    validations: list[Record]
    costs: list[Record]

    def spent(self, name: str) -> list[float | None]:
        """At each validation; None where the run has not recorded it."""
        by_step = {line["step"]: line.get(name) for line in self.costs}
        return [line["step"] if name == "step" else by_step.get(line["step"]) for line in self.validations]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    return known[0] if len(set(known)) == 1 else float(np.mean(known))


def _spread(values: Sequence[float | None]) -> float | None:
    return None if None in values or len(values) < 2 else float(np.std(np.array(values), ddof=1))


def _grouped(results: Sequence[Result]) -> list[list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        experiment = [result.setting, result.notes, result.code, result.first_weights, result.data]
        group = groups.setdefault(json.dumps(experiment, sort_keys=True), [])
        if twin := next((other for other in group if other.seed == result.seed), None):
            logger.warning("%s has the setting and the seed of %s, and is left out", result.name, twin.name)
        else:
            group.append(result)
    return list(groups.values())


def _labels(firsts: Sequence[Result]) -> list[dict[str, Json]]:
    """What tells the settings apart, what is amiss with a run, and which losses compare."""

    def distinct(*columns: Iterable[Json]) -> int:
        return len({json.dumps(cells) for cells in zip(*columns, strict=True)})

    keys = dict.fromkeys(key for result in firsts for key in result.setting)
    columns = {key: [result.setting.get(key) for result in firsts] for key in keys}
    columns |= {"validation data": [result.held_out for result in firsts]}
    columns = {key: values for key, values in columns.items() if distinct(values) > 1}
    notes = {key: [result.notes[key] for result in firsts] for key in firsts[0].notes}
    columns |= {key: values for key, values in notes.items() if any(values)}
    for name in ("code", "first_weights", "data"):
        values = [getattr(result, name) for result in firsts]
        if distinct(values, *columns.values()) > max(distinct(*columns.values()), 1):
            columns[name] = values
    # A longer window favours a model, and another tokenizer makes a token another thing.
    scales = [(r.objective, r.vocabulary, r.held_out, r.setting.get("training.block_size")) for r in firsts]
    if len(kinds := list(dict.fromkeys(scales))) > 1:
        columns["loss compares within"] = [f"group {kinds.index(scale) + 1}" for scale in scales]
    return [{key: values[row] for key, values in columns.items()} for row in range(len(firsts))]


def _order(label: dict[str, Json]) -> list[tuple[int, float, str]]:
    return [(0, value, "") if isinstance(value, int | float) else (1, 0, str(value)) for value in label.values()]


class Comparison:
    """What `bdh.compare` returns.

    Attributes:
        rows: for each setting, a dict of the keys that differ, the count of `seeds`, the last validation's `loss`
            with its sample standard deviation `loss_std`, likewise any `accuracy`, and the `parameters`, `tokens`,
            `flops` and `seconds`. What is unknown is None. Each objective has a loss of its own, such as `mae loss`.
    """

    def __init__(self, results: Sequence[Result]) -> None:
        groups = _grouped(results)
        labelled = zip(_labels([group[0] for group in groups]), groups, strict=True)
        self._settings = sorted(labelled, key=lambda pair: _order(pair[0]))
        self._objectives = sorted({result.objective for result in results})
        self._metrics = ["accuracy"] * any("accuracy" in result.validations[-1] for result in results)
        self._metrics += ["bits_per_byte"] * (len({result.vocabulary for result in results} - {None}) > 1)
        self._costs = [name for name in _COSTS if any(name in line for each in results for line in each.costs[-1:])]
        self.rows = [self._row(*setting) for setting in self._settings]

    def _row(self, label: dict[str, Json], group: list[Result]) -> dict[str, Json]:
        row = {**label, "seeds": len(group)}
        losses = {f"{each} loss" if len(self._objectives) > 1 else "loss": each for each in self._objectives}
        for name in (*losses, *self._metrics):
            applies = losses.get(name, group[0].objective) == group[0].objective
            values = [
                each.validations[-1].get("loss" if name in losses else name) if applies else None for each in group
            ]
            row |= {name: _mean(values), f"{name}_std": _spread(values)}
        row["parameters"] = group[0].parameters
        return row | {name: _mean([result.spent(name)[-1] for result in group]) for name in self._costs}

    def table(self, format: str = "terminal") -> str:
        """Writes the rows out.

        Args:
            format: "terminal", "csv", "markdown" or "latex". All but csv round, and join a mean and its spread.

        Returns:
            The text.

        Example:
            >>> import bdh
            >>> bdh.compare("run").table("csv").splitlines()[0]
            'seeds,loss,loss_std,parameters,tokens,flops,seconds'
        """
        return tables.render(self.rows, format.lower(), settings=len(self._settings[0][0]))

    def plot(self, x: str = "step", metric: str = "loss") -> "Figure":
        """Overlays the validation curves: each setting's mean, in a band of one standard deviation.

        Args:
            x: "step", "tokens", "flops" or "seconds"; for other runs than language, "examples" in place of tokens.
            metric: one of the validation's.

        Returns:
            A matplotlib figure.

        Example:
            >>> import bdh
            >>> bdh.compare("run").plot("tokens").axes[0].lines[0].get_xdata().tolist()
            [256.0]
        """
        x = {"time": "seconds"}.get(x.lower(), x.lower())
        if x not in ("step", *self._costs):
            raise Error(f"these runs can be plotted by {', '.join(['step', *self._costs])}, not by {x}")
        if not any(metric in result.validations[-1] for _, group in self._settings for result in group):
            raise Error(f"these runs' validations have no {metric}")
        if metric == "loss" and len(self._objectives) > 1:
            raise Error(f"the losses of {' and '.join(self._objectives)} measure other things; plot those runs apart")
        figure = new_figure(7, 4 + 0.2 * len(self._settings))
        axes = figure.add_subplot(xlabel=_AXES[x], ylabel=tables.plain_text(f"validation {metric}"))
        for index, (label, group) in enumerate(self._settings):
            name = ", ".join(f"{key.rpartition('.')[2]}={tables.cell(value)}" for key, value in label.items())
            places, mean, spread = _curve(group, x, metric)
            if np.isnan(places).all():
                logger.warning("%s did not record its %s, and is not drawn", group[0].name, x)
            style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3], "marker": "o"}
            axes.plot(places, mean, label=tables.plain_text(name), markersize=3, **style)  # type: ignore[arg-type]
            axes.fill_between(places, mean - spread, mean + spread, color=style["color"], alpha=0.2, linewidth=0)
        axes.grid(alpha=0.3)
        if len(self._settings) > 1:
            figure.legend(loc="outside lower left", frameon=False)
        return figure

    def __str__(self) -> str:
        return self.table()

    def _repr_markdown_(self) -> str:
        return self.table("markdown")


def _curve(group: Sequence[Result], x: str, metric: str) -> np.ndarray:
    """(3, points): x, the mean and the spread, at the steps where all seeds validated."""
    seeds = [
        {line["step"]: (place, line.get(metric)) for line, place in zip(each.validations, each.spent(x), strict=True)}
        for each in group
    ]
    points = []
    for step in sorted(set.intersection(*map(set, seeds))):
        places, values = zip(*(seed[step] for seed in seeds), strict=True)
        points.append([_mean(places), _mean(values), _spread(values) or 0])
    return (
        np.array([[math.nan if each is None else each for each in point] for point in points], float).reshape(-1, 3).T
    )
