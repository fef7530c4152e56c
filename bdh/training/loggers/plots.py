"""curves.png: the loss and the other metrics against the step."""

import collections
import functools
import io
import math
import re
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath

from bdh.runtime.files import write_atomically
from bdh.training.events import End, Record, Sink

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SPLITS = {"train": ("", 1.0), "valid": ("o", 1.5)}  # marker and line width
_NOT_DRAWN = ("step", "split", "epoch", "skipped", "perplexity", "bits_per_byte")  # labels, or the loss again
_SERIES = re.compile(r"(.+_after)_(\d+)")  # such as psnr_after_3, of which a long gaze has dozens
_REDRAW_SECONDS = 300
_COLUMNS = 3
_MOST_POINTS = 5000  # that a run in training keeps of a split


def new_figure(width: float, height: float) -> "Figure":
    """A matplotlib figure that leaves pyplot's global state alone, yet shows itself in a notebook."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(width, height), layout="constrained")
    figure.savefig = functools.partial(_save, figure)  # type: ignore[method-assign]
    figure._repr_png_ = lambda: _png(figure)  # type: ignore[attr-defined]
    return figure


def _save(figure: "Figure", *arguments: Any, **options: Any) -> None:
    """With TrueType fonts. Publishers refuse matplotlib's usual Type 3."""
    import matplotlib

    with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
        type(figure).savefig(figure, *arguments, **options)


def _png(figure: "Figure") -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=90)
    return data.getvalue()


def plot_curves(history: Sequence[Record]) -> "Figure":
    """Draws each metric of a run against the step, for training and validation.

    Args:
        history: a run's `history`, which is the lines of its metrics.jsonl.

    Returns:
        A matplotlib figure with a panel for each metric, the loss first. Metrics such as `psnr_after_1`,
        `psnr_after_2`, … share one, which has their latest values.

    Example:
        >>> history = [{"step": step, "split": "train", "loss": 1 / step, "grad_norm": 0.5} for step in (1, 2, 3)]
        >>> [axes.get_title() for axes in plot_curves(history).axes]
        ['loss', 'grad norm']
    """
    records = [record for record in history if record["split"] in _SPLITS]
    logged = dict.fromkeys(["loss", *(name for record in records for name in record if name not in _NOT_DRAWN)])
    if all(record.get("top5_accuracy", 1) == 1 for record in records):  # as with five classes or fewer
        logged.pop("top5_accuracy", None)
    parts = [name.removesuffix("/loss") for name in logged if name.endswith("/loss")]
    drawn = [name for name in logged if name.partition("/")[0] not in parts or name.endswith("/loss")]
    names = list(dict.fromkeys(f"{match[1]}_k" if (match := _SERIES.fullmatch(name)) else name for name in drawn))
    columns = min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = new_figure(4 * columns, 2.8 * rows)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel="step" if name in drawn else "k")
        axes.set_title(name.replace("_", " "), parse_math=False)
        for colour, (split, (marker, width)) in enumerate(_SPLITS.items()):
            own = [record for record in records if record["split"] == split]
            pairs = [(record["step"], record.get(name)) for record in own] if name in drawn else _series(own, name)
            if points := [(place, value) for place, value in pairs if value is not None]:
                (steps, values), marker = zip(*points, strict=True), marker or "." * (len(points) == 1)
                axes.plot(steps, values, color=f"C{colour}", label=split, marker=marker, markersize=3, linewidth=width)
        axes.grid(alpha=0.3)
        if index == 0 and axes.lines:
            axes.legend()
    return figure


def _series(records: Sequence[Record], name: str) -> list[tuple[int, float | None]]:
    """The latest record's values of `name`, which ends in k, for each k."""
    matches = [_SERIES.fullmatch(each) for record in records[-1:] for each in record]
    return sorted((int(match[2]), records[-1][match[0]]) for match in matches if match and f"{match[1]}_k" == name)


class CurvesSink(Sink):
    """Redraws the picture every few minutes and at the end."""

    def __init__(self, path: epath.Path, history: Iterable[Record]) -> None:
        self._path, self._points = path, collections.defaultdict[str, list[Record]](list)
        self._seen, self._stride = collections.Counter[str](), collections.defaultdict[str, int](lambda: 1)
        for record in history:
            self._keep(record)
        self._drawn = time.monotonic()

    def _keep(self, record: Record) -> None:
        """Evenly spaced records, and ever fewer of them."""
        split = record["split"]
        if self._seen[split] % self._stride[split] == 0:
            self._points[split].append(record)
        self._seen[split] += 1
        if len(self._points[split]) > _MOST_POINTS:
            self._points[split], self._stride[split] = self._points[split][::2], 2 * self._stride[split]

    def on_record(self, record: Record) -> None:
        self._keep(record)
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._draw()

    def on_end(self, event: End) -> None:
        if event.reason != "failed":
            self._draw()

    def _draw(self) -> None:
        write_atomically(self._path, _png(plot_curves([each for points in self._points.values() for each in points])))
        self._drawn = time.monotonic()
