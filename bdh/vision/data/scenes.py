"""`dataset.scene`: a photo at a random place on nine times its area, among pieces of other photos."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bdh.vision.data.decoding import Unreadable

_KEPT_BYTES = 1 << 30  # of shrunk photos


class Scenes:
    """Of one split, so that no piece of a held-out photo trains."""

    def __init__(self, items: Sequence[Any], read: Callable[[Any], Image.Image], side: int, clutter: int) -> None:
        self._items, self._side, self._clutter, self._size = items, side, clutter, side // 3
        remembered = functools.lru_cache(_KEPT_BYTES // (3 * self._size**2))
        self._photo = remembered(lambda item: np.asarray(ImageOps.fit(read(item), (self._size, self._size))))

    def draw(self, index: int, seed: tuple[int, ...]) -> Image.Image:
        """The pieces are half as wide as the photo, and lie under it."""
        rng, scene = np.random.default_rng(seed), np.full((self._side, self._side, 3), 128, np.uint8)
        size, piece, count = self._size, self._size // 2, len(self._items)
        bounds = [max(count - 1, 1), *[size - piece + 1] * 2, *[self._side - piece + 1] * 2]
        for other, y, x, top, left in rng.integers(bounds, size=(self._clutter, 5)).tolist():
            with contextlib.suppress(Unreadable):  # it is reported where it is the photo
                photo = self._photo(self._items[(index + 1 + other) % count])
                scene[top : top + piece, left : left + piece] = photo[y : y + piece, x : x + piece]
        top, left = rng.integers(self._side - size + 1, size=2).tolist()
        scene[top : top + size, left : left + size] = self._photo(self._items[index])
        return Image.fromarray(scene)
