"""Which classes a model takes for which."""

import collections
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from bdh.training.loggers.plots import new_figure
from bdh.vision.data.images import Images
from bdh.vision.trained import VisionModel

Confusion = dict[str, dict[str, int]]  # by true class and predicted class, without the zeros

_MOST_DRAWN, _MOST_NUMBERED, _NAME_LENGTH = 40, 20, 24


def count(model: VisionModel, images: Images) -> Confusion:
    pairs: collections.Counter[tuple[int, int]] = collections.Counter()
    for batch in images.batches():
        guesses = model._probabilities(model._features(batch, None).summary).argmax(-1)
        pairs.update(zip(batch["label"].tolist(), guesses.tolist(), strict=True))
    counts: Confusion = {}
    for (true, guess), number in sorted(pairs.items()):
        counts.setdefault(model.classes[true], {})[model.classes[guess]] = number
    return counts


def figure(counts: Mapping[str, Mapping[str, int]]) -> Figure:
    """Of many classes, those that take part in the most errors."""
    errors = collections.Counter(dict.fromkeys(counts, 0))
    for true, row in counts.items():
        for guess, number in row.items():
            errors.update(dict.fromkeys((true, guess), number * (true != guess)))
    names = sorted(name for name, _ in errors.most_common(_MOST_DRAWN))
    matrix = np.array([[counts.get(true, {}).get(guess, 0) for guess in names] for true in names])
    shares = matrix / np.array([[sum(counts.get(true, {"": 1}).values())] for true in names])

    side = 3 + 0.36 * min(len(names), _MOST_NUMBERED)
    drawn = new_figure(side, side)
    axes, labels = drawn.subplots(), [name[:_NAME_LENGTH] for name in names]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), labels, rotation=90, parse_math=False)
    axes.set_yticks(range(len(names)), labels, parse_math=False)
    title = "Validation images" + f", of the {len(names)} most confused classes" * (len(errors) > len(names))
    axes.set(xlabel="predicted", ylabel="true", title=title)
    for row, column in np.argwhere(matrix * (len(names) <= _MOST_NUMBERED)):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=colour, size=8)
    return drawn


def picture(counts: Confusion) -> Float[np.ndarray, "height width 3"]:
    canvas = FigureCanvasAgg(figure(counts))
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3] / 255
