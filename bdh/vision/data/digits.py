"""MNIST digits at random places, among pieces of others.

`cluttered_mnist` has one (Mnih et al., arXiv 1406.6247). `digit_sums` has two, and their sum is the class (Ba et al.,
arXiv 1412.7755).
"""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from bdh.errors import Error, first_line

URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
CHECKSUM = "sha256:731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
SIDE, _PIECE = 28, 8
_INK = 20  # the side of the box in which MNIST's strokes lie


class Digits(NamedTuple):
    images: UInt8[np.ndarray, "count 28 28"]
    labels: Int[np.ndarray, " count"]


def read(path: Path, split: str) -> Digits:
    """From a file laid out as Keras's. `split` is train or test."""
    try:
        with np.load(path) as file:
            images, labels = file[f"x_{split}"], file[f"y_{split}"].ravel()
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"{path} is not an mnist.npz with x_{split} and y_{split}: {first_line(error)}") from error
    if images.dtype != np.uint8 or images.shape != (len(labels), SIDE, SIDE) or not np.isin(labels, range(10)).all():
        raise Error(
            f"{path}: x_{split} must be uint8 (count, 28, 28) and y_{split} as many digits, "
            f"not {images.dtype} {images.shape} and {len(labels)} labels"
        )
    return Digits(images, labels.astype(int))


def draw(
    digits: UInt8[np.ndarray, "count 28 28"],
    index: int,
    seed: tuple[int, ...],
    side: int,
    clutter: int,
    partner: int | None = None,
) -> Image.Image:
    """A partner's box of ink does not overlap the digit's. Other strokes add up, as far as white."""
    rng, canvas = np.random.default_rng(seed), np.zeros((side, side), np.int32)
    shown = [(index, first := rng.integers(side - SIDE + 1, size=2))]
    while partner is not None and len(shown) == 1:
        if np.abs((second := rng.integers(side - SIDE + 1, size=2)) - first).max() >= _INK:
            shown.append((partner, second))
    for each, (top, left) in shown:
        canvas[top : top + SIDE, left : left + SIDE] += digits[each]
    bounds = [max(len(digits) - 1, 1), *[SIDE - _PIECE + 1] * 2, *[side - _PIECE + 1] * 2]
    for other, y, x, top, left in rng.integers(bounds, size=(clutter, 5)).tolist():
        piece = digits[(index + 1 + other) % len(digits), y : y + _PIECE, x : x + _PIECE]
        canvas[top : top + _PIECE, left : left + _PIECE] += piece
    return Image.fromarray(np.minimum(canvas, 255).astype(np.uint8))
