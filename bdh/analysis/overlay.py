"""The curves of several experiments in one figure."""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bdh.analysis.results import Result, mean, spread
from bdh.analysis.tables import plain_text
from bdh.training.loggers.plots import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

_AXES = {"step": "step", "tokens": "tokens", "examples": "examples", "flops": "FLOPs", "seconds": "seconds of training"}


def _curve(runs: Sequence[Result], x: str, metric: str) -> np.ndarray:
    """(3, points): x, the mean and the spread, at the steps where all seeds have a value."""
    curves, costs, points = [run.curve(metric) for run in runs], [run.spent(x) for run in runs], []
    for step in sorted(set.intersection(*map(set, curves))):
        values = [curve[step] for curve in curves]
        place = step if x == "step" else mean([cost.get(step) for cost in costs])
        points.append([math.nan if each is None else each for each in (place, mean(values), spread(values) or 0)])
    return np.array(points, float).reshape(-1, 3).T


def overlay(experiments: Sequence[tuple[str, Sequence[Result]]], x: str, metric: str, heading: str) -> "Figure":
    """Each experiment has a name and its seeds' runs."""
    inside = len(experiments) <= 6 and all(len(name) <= 32 for name, _ in experiments)
    figure = new_figure(5.5, 3.3 + 0.2 * len(experiments) * (not inside))
    axes = figure.add_subplot(xlabel=_AXES[x], ylabel=plain_text(heading))
    for index, (name, runs) in enumerate(experiments):
        places, middle, margin = _curve(runs, x, metric)
        if np.isnan(places).all():
            logger.warning("%s did not record its %s, and is not drawn", runs[0].name, x if len(places) else metric)
        marker = "osD^vP*"[index % 7] if len(places) < 30 else ""
        style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3], "marker": marker}
        axes.plot(places, middle, label=plain_text(name), markersize=3.5, **style)  # type: ignore[arg-type]
        axes.fill_between(places, middle - margin, middle + margin, color=style["color"], alpha=0.2, linewidth=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useMathText=True)
    if len(experiments) > 1:
        axes.legend(frameon=False) if inside else figure.legend(loc="outside lower left", frameon=False, fontsize=8)
    return figure
