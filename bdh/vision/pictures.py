"""Pictures for validation: sheets of images, and patch features as colours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_CELL = 96  # pixels a side, at least
_GAP = 3


def enlarge(images: Any, side: int) -> np.ndarray:
    """(..., h, w, C) to RGB (..., side, side, 3), keeping pixels square and sharp."""
    images = np.asarray(images)
    rows, columns = (np.arange(side) * length // side for length in images.shape[-3:-1])
    return np.broadcast_to(images[..., rows[:, None], columns, :], (*images.shape[:-3], side, side, 3))


def sheet(rows: Sequence[Any], side: int | None = None) -> np.ndarray:
    """Batches of images (B, h, w, C), one batch a row, on white."""
    size = rows[0].shape[1]
    side = side or size * -(-_CELL // size)
    cells = np.stack([enlarge(row, side) for row in rows])
    cells = np.pad(cells, [(0, 0), (0, 0), (0, _GAP), (0, _GAP), (0, 0)], constant_values=1)
    return cells.swapaxes(1, 2).reshape(len(rows) * (side + _GAP), -1, 3)[:-_GAP, :-_GAP]


def pca_colours(patches: Any) -> np.ndarray:
    """Features (B, h, w, d) as the colours of their three main components.

    What all images share at a place is taken out first, or else the picture would show position codes.
    """
    patches = np.nan_to_num(np.asarray(patches, np.float64))
    centred = (patches - patches.mean(0)).reshape(-1, patches.shape[-1])
    components = centred @ np.linalg.eigh(centred.T @ centred)[1][:, :-4:-1]
    components = np.pad(components, [(0, 0), (0, 3 - components.shape[1])])
    low, high = np.percentile(components, [2, 98], axis=0)
    return ((components - low) / (high - low + 1e-9)).reshape(*patches.shape[:3], 3)
