"""One self-contained page about a vision run."""

import collections
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from bdh.analysis import page
from bdh.analysis.vision_activity import Activity, activities
from bdh.training.events import Record
from bdh.training.loggers.plots import new_figure, plot_curves
from bdh.vision import confusion
from bdh.vision import pictures as drawing
from bdh.vision.saccade.trained import SaccadeModel
from bdh.vision.trained import VisionModel

_NEURONS, _PATCHES, _MAPPED, _ROUNDS = 16, 10, 3, 6
_NAMED, _MISTAKES = 40, 12


def _density(found: Sequence[Activity], unit: str) -> Figure:
    figure = new_figure(7, 3)
    axes = figure.subplots()
    for colour, name in enumerate("xy"):
        density = np.mean([getattr(each, f"{name}_density") for each in found], 0)
        steps = np.arange(1, len(density) + 1)
        axes.plot(steps, density.mean(1), color=f"C{colour}", label=name)
        axes.plot(steps, density, ".", color=f"C{colour}", alpha=0.5)
    axes.set(title="Non-zero neurons (dots are heads)", xlabel=unit, ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def strongest_patches(found: Sequence[Activity]) -> dict[int, list[tuple[int, int]]]:
    """For the neurons with the highest y: (image, patch) where each peaked, one an image."""
    by_image, places = (np.stack([getattr(each.peaks, how)(0) for each in found]) for how in ("max", "argmax"))
    neurons = np.argsort(-by_image.max(0), kind="stable")[:_NEURONS].tolist()
    return {
        neuron: [(image, places[image, neuron]) for image in np.argsort(-by_image[:, neuron], kind="stable")[:_PATCHES]]
        for neuron in neurons
    }


def _in_context(activity: Activity, patch: int) -> np.ndarray:
    """With its neighbours around it, dimmed; a glimpse stands alone."""
    if activity.attention is None:
        return activity.patches[patch] / 255
    grid, size = activity.attention.shape[-1], activity.patches.shape[1]
    cells = np.pad(activity.patches.reshape(grid, grid, size, size, -1), [(1, 1), (1, 1), *[(0, 0)] * 3])
    row, column = divmod(patch, grid)
    block = cells[row : row + 3, column : column + 3] * np.pad([[1.0]], 1, constant_values=0.6)[..., None, None, None]
    return block.swapaxes(1, 2).reshape(3 * size, 3 * size, -1) / 255


def _neurons(found: Sequence[Activity]) -> Figure:
    strongest = strongest_patches(found)
    figure = new_figure(12, 0.55 * len(strongest) / 2 + 0.3)
    for axes, half in zip(figure.subplots(1, 2), np.array_split(list(strongest), 2), strict=True):
        rows = [np.stack([_in_context(found[image], patch) for image, patch in strongest[neuron]]) for neuron in half]
        axes.set(xticks=[], yticks=[], frame_on=False)
        if rows:
            sheet = drawing.sheet(rows)
            axes.imshow(sheet, extent=(0, sheet.shape[1] / len(sheet) * len(rows), len(rows), 0))
            axes.set_yticks(np.arange(len(rows)) + 0.5, [f"neuron {neuron}" for neuron in half])
    return figure


def _attention(activity: Activity) -> Figure:
    assert activity.attention is not None and activity.pixels is not None
    rounds, heads, grid, _ = activity.attention.shape
    shown = np.unique(np.linspace(0, rounds - 1, _ROUNDS).round().astype(int))
    figure = new_figure(1.4 * (heads + 1), 1.45 * len(shown))
    for row, step in zip(figure.subplots(len(shown), heads + 1, squeeze=False), shown, strict=True):
        side = len(activity.pixels) / activity.patches.shape[1]
        row[0].imshow(drawing.enlarge(activity.pixels, len(activity.pixels)), extent=(0, side, side, 0))
        row[0].set_ylabel(f"round {step + 1}")
        for head, weights in enumerate(activity.attention[step]):
            row[head + 1].imshow(weights, vmin=0, cmap="magma", extent=(0, grid, grid, 0))
            row[head + 1].set_title(f"head {head}" * int(step == 0), size=9)
        for axes in row:
            axes.plot(grid // 2 + 0.5, grid // 2 + 0.5, "+", color="cyan")
            axes.set(xticks=[], yticks=[])
    return figure


def _inside(model: VisionModel, pictures: Sequence[Image.Image]) -> Iterator[page.Html]:
    found, glimpses = activities(model, pictures), isinstance(model, SaccadeModel)
    x, y = (np.mean([each[field] for each in found]) for field in (0, 1))  # type: ignore[arg-type]
    unit, piece = ("glimpse", "glimpses") if glimpses else ("round", "patches (bright, amid their neighbours)")
    density = page.picture(_density(found, unit), f"Density by {unit}")
    yield page.section("Sparsity", f"On these images {x:.1%} of x and {y:.1%} of y are non-zero.", density)
    explanation = f"The neurons with the highest y, and the {piece} that drive each most, one an image."
    yield page.section("Strong neurons", explanation, page.picture(_neurons(found), "Patches by neuron"))
    if isinstance(model, SaccadeModel):
        figure = new_figure(10, 5)
        figure.subplots(subplot_kw={"xticks": [], "yticks": [], "frame_on": False}).imshow(
            model._animation(pictures[:6])[-1]
        )
        yield page.section("Attention", "Where the eyes went.", page.picture(figure, "The gaze"))
    else:
        maps = [page.picture(_attention(each), "Attention maps") for each in found[:_MAPPED]]
        yield page.section("Attention", "What the marked patch reads; each map is scaled to its own peak.", *maps)


def _classes(model: VisionModel, pictures: Sequence[Image.Image], truths: Sequence[str]) -> Iterator[page.Html]:
    chances, counts = model.predict(pictures), collections.defaultdict[str, collections.Counter](collections.Counter)
    guesses = [model.classes[index] for index in chances.argmax(1)]
    for true, guess in zip(truths, guesses, strict=True):
        counts[true][guess] += 1
    wrong = [index for index in np.argsort(-chances.max(1)) if guesses[index] != truths[index]]
    names = ", ".join(model.classes[:_NAMED]) + ", …" * (len(model.classes) > _NAMED)
    explanation = f"Its {len(model.classes):,} classes are {names}. It gets {len(wrong)} of these images wrong."
    yield page.section("Classes", explanation, page.picture(confusion.figure(dict(counts)), "The confusion matrix"))
    if shown := wrong[:_MISTAKES]:
        figure = new_figure(12, 2.5 * -(-len(shown) // 6))
        for place, index in enumerate(shown):
            axes = figure.add_subplot(-(-len(shown) // 6), 6, place + 1, xticks=[], yticks=[])
            axes.imshow(pictures[index].convert("RGB"))  # or grey would get a colour map
            title = f"{truths[index][:20]}, taken for\n{guesses[index][:16]} ({chances[index].max():.0%})"
            axes.set_title(title, size=9, parse_math=False)
        yield page.section(
            "Worst mistakes", "The wrong answers that it is surest of.", page.picture(figure, "Mistakes")
        )


def render(
    model: VisionModel,
    name: str,
    history: Sequence[Record],
    pictures: Sequence[Image.Image],
    truths: Sequence[str],
    origin: str,
) -> str:
    """`truths` has the pictures' classes, if those are the model's. `origin` says where the pictures are from."""
    vision, sections = model._config.vision, []
    if history:
        curves = page.picture(plot_curves(history), "Training curves")
        sections.append(page.section("Training", "From metrics.jsonl.", curves))
    if truths and model._readout:
        sections += _classes(model, pictures, truths)
    body = "A vision transformer, which has no neurons to show"
    if vision.type == "bdh":
        sections += _inside(model, pictures)
        body = f"BDH with {vision.embed_dim * vision.mlp_internal_dim_multiplier:,} neurons a round"
    size = sum(leaf.size for leaf in jax.tree.leaves(model.variables["params"]))
    summary = (
        f"{body}, trained in {model._config.mode.type} mode: {vision.n_head} heads, width {vision.embed_dim}, "
        f"{size:,} parameters in the encoder, at step {model.step:,}. The {len(pictures)} images are {origin}."
    )
    return page.document(name, summary, sections)
