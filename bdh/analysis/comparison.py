"""Runs side by side: a row for each setting, as a mean over its seeds."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bdh.analysis import results, tables
from bdh.analysis.overlay import overlay
from bdh.analysis.results import CAVEATS, Result
from bdh.analysis.tables import Column
from bdh.errors import Error
from bdh.json_types import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COSTS = ("tokens", "examples", "flops", "seconds")
_BETTER = {
    "min": "loss|perplexity|bits_per|error|mse|nll",
    "max": "accuracy|psnr|solved|cells|reward|bleu|f1|auc|cosine",
}
_NAME = "model"  # the heading of the labels


class _Row(NamedTuple):
    keys: dict[str, Json]  # that tell it from the others
    runs: dict[str, Result]  # by seed

    @property
    def first(self) -> Result:
        return next(iter(self.runs.values()))

    def order(self) -> tuple[list[int], list[tuple[int, float, str]]]:
        values = [(0, v, "") if isinstance(v, int | float) else (1, 0, str(v)) for v in self.keys.values()]
        return min(run.place for run in self.runs.values()), values

    def answers_to(self, text: str) -> bool:
        """Its label, a run's folder, or some key=value with commas between. A key may be its last part."""
        spelled = [
            (key, tables.cell(value).lower()) for key, value in results.shared_setting(self.runs.values()).items()
        ]
        pairs = {f"{name}={value}" for key, value in spelled for name in (key, key.rpartition(".")[2])}
        folders = (run.name.endswith("/" + text.strip("/")) for run in self.runs.values())
        named = text in (self.keys.get(_NAME), *map(tables.cell, self.keys.values()))
        return named or any(folders) or set(re.split(r",\s*(?=[\w.]+=)", text.lower())) <= pairs


class _Metric(NamedTuple):
    name: str  # of its column
    logged: str
    better: str | None  # "min" or "max"
    objective: str | None = None  # of the runs that it applies to

    @classmethod
    def of(cls, text: str) -> "_Metric":
        name, _, way = text.rpartition(":") if text.endswith((":min", ":max")) else (text, "", "")
        usual = (way for way, words in _BETTER.items() if re.search(words, name.rpartition("/")[2]))
        return cls(name, name, way or next(usual, None))

    def values(self, row: _Row) -> dict[str, float | None]:
        applies = self.objective in (None, row.first.objective)
        return {seed: run.last(self.logged) if applies else None for seed, run in row.runs.items()}


def _paired(metric: _Metric, row: _Row, baseline: _Row) -> dict[str, Json]:
    """The mean difference over the seeds that both have, its 95% interval by Student's t, and how many were better."""
    import scipy.stats  # slow to import

    ours, theirs = metric.values(row), metric.values(baseline)
    pairs = [(own, other) for seed, own in ours.items() if own is not None and (other := theirs.get(seed)) is not None]
    alike = row.first.scale(metric.logged) == baseline.first.scale(metric.logged)
    found: dict[str, Json] = dict.fromkeys(("diff", "diff_low", "diff_high", "wins", "pairs"))
    if row is baseline or len(pairs) < 2 or not (alike and row.first.is_sound and baseline.first.is_sound):
        return found
    changes = np.subtract(*np.transpose(pairs))
    mean, margin = changes.mean(), scipy.stats.t.ppf(0.975, len(pairs) - 1) * scipy.stats.sem(changes)
    wins = metric.better and int((changes < 0 if metric.better == "min" else changes > 0).sum())
    return dict(zip(found, (float(mean), float(mean - margin), float(mean + margin), wins, len(pairs)), strict=True))


def _only(rows: Sequence[_Row], text: str, role: str) -> _Row:
    if len(found := [row for row in rows if row.answers_to(text)]) != 1:
        known = "; ".join(_legend(row.keys) for row in rows)
        raise Error(f"the {role} {text!r} fits {len(found)} rows, and must fit one of: {known}")
    return found[0]


def _labelled(rows: Sequence[_Row], labels: Sequence[str] | Mapping[str, str]) -> list[_Row]:
    if isinstance(labels, Mapping):
        names = {id(_only(rows, key, "label for")): name for key, name in labels.items()}
        labels = [names.get(id(row), _legend(row.keys)) for row in rows]
    if len(labels) != len(rows):
        raise Error(
            f"there are {len(labels)} labels for these {len(rows)} rows: {'; '.join(_legend(r.keys) for r in rows)}"
        )
    return [row._replace(keys={_NAME: name, **row.keys}) for row, name in zip(rows, labels, strict=True)]


def _legend(keys: Mapping[str, Json]) -> str:
    if _NAME in keys:
        amiss = [f"{key} {tables.cell(keys[key])}".removesuffix(" true") for key in CAVEATS[2:] if keys.get(key)]
        return ", ".join([tables.cell(keys[_NAME]), *amiss])
    short = [key.rpartition(".")[2] for key in keys]
    names = (key if short.count(name) > 1 or name == "type" else name for key, name in zip(keys, short, strict=True))
    return ", ".join(f"{name}={tables.cell(value)}" for name, value in zip(names, keys.values(), strict=True))


class Comparison:
    """What `bdh.compare` returns.

    Attributes:
        rows: for each setting, a dict of the keys that differ, the count of `seeds`, each metric, and the
            `parameters`, `tokens`, `flops` and `seconds`. What is unknown is None. A metric such as `loss` is the mean
            of the last values, beside their sample standard deviation `loss_std`. With several seeds there are also
            `loss_by_seed`, and against the baseline `loss_diff`, its interval from `loss_diff_low` to
            `loss_diff_high`, and `loss_wins` of `loss_pairs`. Each objective has its own loss, such as `mae loss`.
    """

    def __init__(
        self,
        runs: Sequence[Result],
        metrics: Sequence[str] = (),
        columns: Sequence[str] = (),
        labels: Sequence[str] | Mapping[str, str] = (),
        baseline: str | int | None = None,
    ) -> None:
        metrics, columns = ([each] if isinstance(each, str) else each for each in (metrics, columns))
        groups = results.grouped(runs)
        groups.sort(key=lambda group: min(run.place for run in group.values()))
        rows = sorted(map(_Row, results.differences(groups), groups), key=_Row.order)
        rows = _labelled(rows, labels) if labels else rows
        numbered = {str(number): row for number, row in enumerate(rows, 1)}
        first = rows[0] if baseline is None else numbered.get(str(baseline)) or _only(rows, str(baseline), "baseline")
        self._settings, self._runs = [first, *(row for row in rows if row is not first)], runs
        self._costs = [name for name in _COSTS if any(name in line for run in runs for line in run.costs[-1:])]
        self._chosen = {name: heading or None for name, _, heading in (each.partition("=") for each in columns)}
        self._metrics = self._wanted(metrics)
        self.rows = [self._row(row) for row in self._settings]
        self._columns("terminal")  # which refuses an unknown one

    def _is_logged(self, name: str) -> bool:
        return any(run.curve(name) for run in self._runs)

    def _wanted(self, names: Sequence[str]) -> list[_Metric]:
        metrics = list(map(_Metric.of, names))
        shown = (name.removesuffix("_diff").removesuffix("_by_seed").removesuffix("_wins") for name in self._chosen)
        more = [name for name in dict.fromkeys(shown) if name not in ("step", "epoch") and self._is_logged(name)]
        metrics += [_Metric.of(name) for name in more if name not in [metric.name for metric in metrics]]
        for metric in metrics:
            if not self._is_logged(metric.name):
                logged = dict.fromkeys(
                    name for run in self._runs for line in (run.validations[-1], *run.training[-1:]) for name in line
                )
                known = [name for name in logged if name not in ("step", "split", "epoch")]
                raise Error(f"these runs log no {metric.name}, but {', '.join(known)}")
        if not metrics:
            usual = [
                "loss",
                "accuracy",
                "solved",
                *["bits_per_byte"] * (len({run.vocabulary for run in self._runs} - {None}) > 1),
            ]
            found = (split + name for split in ("", "test/") for name in usual)
            metrics = [_Metric.of(name) for name in found if name == "loss" or self._is_logged(name)]
        objectives = sorted({run.objective for run in self._runs})
        return [
            metric._replace(name=f"{each} {metric.name}", objective=each) if each else metric
            for metric in metrics
            for each in (objectives if len(objectives) > 1 and metric.name.endswith("loss") else [""])
        ]

    def _row(self, row: _Row) -> dict[str, Json]:
        values: dict[str, Json] = {**row.keys, "seeds": len(row.runs)}
        values |= {key: row.first.setting.get(key) for key in self._chosen if key not in values and self._is_key(key)}
        for metric in self._metrics:
            own = metric.values(row)
            values |= {
                metric.name: results.mean([*own.values()]),
                f"{metric.name}_std": results.spread([*own.values()]),
            }
            if any(len(each.runs) > 1 for each in self._settings):
                values[f"{metric.name}_by_seed"] = dict(own)
                paired = _paired(metric, row, self._settings[0]) if len(self._settings) > 1 else {}
                values |= {f"{metric.name}_{name}": value for name, value in paired.items()}
        values["parameters"] = row.first.parameters
        for name in self._costs:
            values[name] = results.mean([run.spent(name).get(run.validations[-1]["step"]) for run in row.runs.values()])
        return values

    def _is_key(self, name: str) -> bool:
        return any(name in run.setting for run in self._runs)

    def _best(self, metric: _Metric) -> frozenset[int]:
        """The numbers of the rows that lead among those that compare with them."""
        rivals: dict[object, dict[int, float]] = {}
        for number, (row, values) in enumerate(zip(self._settings, self.rows, strict=True)):
            if metric.better and row.first.is_sound and values[metric.name] is not None:
                signed = values[metric.name] * (1 if metric.better == "min" else -1)
                rivals.setdefault(row.first.scale(metric.logged), {})[number] = signed
        contests = (each for each in rivals.values() if len(each) > 1)
        return frozenset(number for each in contests for number in each if each[number] == min(each.values()))

    def _columns(self, format: str) -> list[Column]:
        metrics, keys = {metric.name: metric for metric in self._metrics}, self._settings[0].keys
        every, hidden = {}, set()
        for name in self.rows[0]:
            stem, _, ending = name.replace("_by_seed", "_seeds").rpartition("_")
            if name in keys or self._is_key(name):
                every[name] = Column(name, "setting")
                hidden |= {name} if _NAME in keys and name not in (_NAME, *CAVEATS) else set()
            elif name in metrics:
                every[name] = Column(name, "metric", best=self._best(metrics[name]))
            elif stem in metrics and ending in ("seeds", "diff", "wins"):
                every[name] = Column(name, ending)
                empty = all(row[name] is None for row in self.rows)
                hidden |= {name} if empty or (ending == "seeds" and format == "latex") else set()
            elif name in ("seeds", "parameters", *self._costs):
                every[name] = Column(name, "count")
                constant = len({row[name] for row in self.rows}) == 1
                hidden |= {name} if format == "latex" and constant and name in ("tokens", "examples") else set()
        for name in self._chosen.keys() - every.keys():
            [nearest] = difflib.get_close_matches(name, every, 1, cutoff=0)
            raise Error(f"there is no column {name}; did you mean {nearest}? There are {', '.join(every)}")
        if not self._chosen:
            return [column for name, column in every.items() if name not in hidden]
        names = dict.fromkeys(
            [
                *[_NAME] * (_NAME in keys and _NAME not in self._chosen),
                *self._chosen,
                *(key for key in keys if key in CAVEATS),
            ]
        )
        return [every[name]._replace(heading=self._chosen.get(name)) for name in names]

    def table(self, format: str = "terminal") -> str:
        """Writes the rows out.

        Args:
            format: "terminal", "csv", "markdown" or "latex". All but csv round, and join a mean and its spread.
                The last two put the best in bold, and latex needs the package booktabs.

        Returns:
            The text.

        Example:
            >>> import bdh
            >>> bdh.compare("run").table("csv").splitlines()[0]
            'seeds,loss,loss_std,parameters,tokens,flops,seconds'
        """
        return tables.render(self.rows, self._columns(format.lower()), format.lower())

    def plot(self, x: str = "step", metric: str | None = None) -> "Figure":
        """Overlays the curves: each setting's mean, in a band of one standard deviation.

        Args:
            x: "step", "tokens", "flops" or "seconds"; for other runs than language, "examples" in place of tokens.
            metric: any that is logged; the table's first by default.

        Returns:
            A matplotlib figure, as wide as a paper's text.

        Example:
            >>> import bdh
            >>> bdh.compare("run").plot("tokens").axes[0].lines[0].get_xdata().tolist()
            [256.0]
        """
        x = {"time": "seconds"}.get(x.lower(), x.lower())
        metric = metric or self._metrics[0].logged.removeprefix("test/")
        if x not in ("step", *self._costs):
            raise Error(f"these runs can be plotted by {', '.join(['step', *self._costs])}, not by {x}")
        if not self._is_logged(metric):
            raise Error(f"these runs' validations have no {metric}")
        if metric.endswith("loss") and len(objectives := sorted({run.objective for run in self._runs})) > 1:
            raise Error(f"the losses of {' and '.join(objectives)} measure other things; plot those runs apart")
        validated = any(metric in run.validations[-1] for run in self._runs)
        heading = self._chosen.get(metric) or "validation " * validated + re.sub("[_/]", " ", metric)
        return overlay([(_legend(row.keys), [*row.runs.values()]) for row in self._settings], x, metric, heading)

    def __str__(self) -> str:
        return self.table()

    def _repr_markdown_(self) -> str:
        return self.table("markdown")
