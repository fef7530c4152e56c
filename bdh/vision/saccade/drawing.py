"""Pictures of a gaze: labelled rows for the fixations, the glimpses, the reconstruction and the class."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from bdh.vision.data.decoding import Box
from bdh.vision.saccade.types import Look

_SIDE = 150  # of a cell, in pixels
_GAP, _MARGIN, _LINE = 4, 112, 18
_SMOOTHING = 3  # fixations are drawn so many times larger, and then shrunk
_EYE_COLOURS = ("#ffd21f", "#2ee0ff", "#ff7ac8", "#8cff66")


class Moment(NamedTuple):
    """One column: a picture after one of its glimpses."""

    title: str
    cells: dict[str, Image.Image]  # by the label of their row
    verdict: tuple[str, str] | None  # the class and its probability


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def _fitted(size: Sequence[float], side: int) -> tuple[int, int]:
    width, height = (max(round(length * side / max(size)), 1) for length in size)
    return width, height


def _enlarged(pixels: Float[np.ndarray, "h w C"], size: tuple[int, int]) -> Image.Image:
    colours = np.broadcast_to(np.round(255 * np.nan_to_num(pixels)).astype(np.uint8), (*pixels.shape[:2], 3))
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def _with_fixations(
    picture: Image.Image, centers: Float[np.ndarray, "K E 2"], sigmas: Float[np.ndarray, "K E"]
) -> Iterator[Image.Image]:
    """After each glimpse: each eye's numbered path so far, and a ring at its sigma."""
    lines, dots, dot = picture.copy(), Image.new("RGBA", picture.size), 6 * _SMOOTHING
    points, radii = np.nan_to_num(centers) * picture.size, np.nan_to_num(sigmas) * min(picture.size)
    for index in range(len(points)):
        eyes = list(zip(itertools.cycle(_EYE_COLOURS), points[max(index - 1, 0)], points[index], radii[index]))
        for colour, before, point, _ in eyes:
            ImageDraw.Draw(lines).line([*before, *point], colour, _SMOOTHING)
            pen = ImageDraw.Draw(dots)
            pen.ellipse([*(point - dot), *(point + dot)], colour, "black", _SMOOTHING // 2)
            pen.text(tuple(point), str(index + 1), "black", _font(9 * _SMOOTHING), "mm")
        frame = lines.copy()
        for colour, _, point, radius in eyes:
            ImageDraw.Draw(frame).ellipse([*(point - radius), *(point + radius)], None, colour, 2 * _SMOOTHING)
        frame.paste(dots, mask=dots)
        yield frame.reduce(_SMOOTHING)


def moments(picture: Image.Image, box: Box, look: Look, classes: Sequence[str]) -> list[Moment]:
    """`look` is of this picture alone, with an axis for the eyes. `box` is the part that is reconstructed."""
    centers, sigmas, glimpses, logits, reconstructions, taken = look
    size = _fitted(picture.size, _SIDE * _SMOOTHING)
    large = picture.resize(size, Image.Resampling.NEAREST if size > picture.size else Image.Resampling.BICUBIC)
    large = large.convert("RGB")
    columns: list[Moment] = []
    for index, (seen, gaze) in enumerate(zip(glimpses, _with_fixations(large, centers, sigmas), strict=True)):
        cells, verdict = {"gaze": gaze}, None
        for eye, pixels in enumerate(seen, 1):
            cells["glimpse" if len(seen) == 1 else f"eye {eye}"] = _enlarged(pixels, (_SIDE, _SIDE))
        if reconstructions is not None:
            cells["reconstruction"] = _enlarged(
                reconstructions[index], _fitted((box[2] - box[0], box[3] - box[1]), _SIDE)
            )
        if logits is not None:
            best = int(logits[index].argmax())
            verdict = classes[best], f"{1 / np.exp(logits[index] - logits[index, best]).sum():.0%}"
        moment = Moment(f"glimpse {index + 1}", cells, verdict)
        columns.append(moment if taken[index] else columns[-1]._replace(title="stopped"))
    return columns


def sheet(columns: Sequence[Moment]) -> Float[np.ndarray, "height width 3"]:
    heights = {label: max(column.cells[label].height for column in columns) for label in columns[0].cells}
    tops = dict(
        zip([*heights, "class"], np.cumsum([_LINE, *np.add(list(heights.values()), _GAP)]).tolist(), strict=True)
    )
    height = tops["class"] + _LINE * bool(columns[0].verdict)
    page, font = Image.new("RGB", (_MARGIN + len(columns) * (_SIDE + _GAP), height), "white"), _font(13)
    pen = ImageDraw.Draw(page)
    for label, tall in (heights | ({"class": _LINE} if columns[0].verdict else {})).items():
        pen.text((_MARGIN - 2 * _GAP, tops[label] + tall // 2), label, "black", font, "rm")
    for place, column in enumerate(columns):
        middle = _MARGIN + place * (_SIDE + _GAP) + _SIDE // 2
        pen.text((middle, _LINE // 2), column.title, "black", font, "mm")
        for label, cell in column.cells.items():
            page.paste(cell, (middle - cell.width // 2, tops[label] + (heights[label] - cell.height) // 2))
        if column.verdict:
            name, probability = " ".join(column.verdict[0].split()), column.verdict[1]
            while len(name) > 2 and font.getlength(f"{name}: {probability}") > _SIDE:
                name = name[:-2] + "…"
            pen.text((middle, tops["class"] + _LINE // 2), f"{name}: {probability}", "black", font, "mm")
    return np.asarray(page, np.float32) / 255
