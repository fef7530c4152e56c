"""What one vision run's weights can give another, across objectives, classes and image sizes."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bdh.training.task import Variables

_READOUTS = {"probe", "classifier"}


def transferable(stored: Variables, wanted: Variables, same_classes: bool) -> Variables:
    """The arrays that fit. Learned positions are stretched to the new grid, and other classes get new readouts."""
    shapes, kept = {path: leaf.shape for path, leaf in flatten_dict(wanted).items()}, {}
    for path, array in flatten_dict(stored).items():
        if path not in shapes or (path[1] in _READOUTS and not same_classes):
            continue
        if array.shape == shapes[path]:
            kept[path] = array
        elif path[-1] in ("rows", "columns") and array.shape[1:] == shapes[path][1:]:
            kept[path] = np.asarray(jax.image.resize(array, shapes[path], "linear"))
    return unflatten_dict(kept)
