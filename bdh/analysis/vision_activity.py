"""What the neurons of a vision model do on some images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float, PyTree, UInt8
from PIL import Image

from bdh.errors import Error
from bdh.layer import parts
from bdh.layer.memory.bidirectional import Bidirectional
from bdh.training.task import Variables
from bdh.vision.saccade.trained import SaccadeModel
from bdh.vision.task import Batch
from bdh.vision.trained import Inputs, VisionModel


class Activity(NamedTuple):
    """R counts rounds, or a saccade model's glimpses; T patches, or its glimpses of each eye."""

    x_density: Float[np.ndarray, "R H"]
    y_density: Float[np.ndarray, "R H"]
    peaks: Float[np.ndarray, "T n"]  # each neuron's highest y in any round; unshared rounds are numbered in turn
    patches: UInt8[np.ndarray, "T P P C"]
    pixels: UInt8[np.ndarray, "S S C"] | None  # the picture as the encoder saw it; None for a saccade model
    attention: Float[np.ndarray, "R H h w"] | None  # of the patch in the middle


def _recorded(model: VisionModel) -> Callable[[Inputs], list[list[np.ndarray]]]:
    """A function from one picture to x and y of each round (1 or eyes, T, H, N), glimpse by glimpse."""
    heads, glimpses = model._config.vision.n_head, isinstance(model, SaccadeModel)

    @jax.jit
    def run(variables: Variables, batch: Batch) -> PyTree:
        return model.model.apply(variables, *model._arguments(batch, model.steps), mutable="activity")[1]

    def record(batch: Inputs) -> list[list[np.ndarray]]:
        sown = jax.tree.leaves_with_path(jax.device_get(run(model.variables, batch)))
        sown.sort(key=lambda each: len(jax.tree_util.keystr(each[0][:-1])))  # so that layers_10 follows layers_9
        calls = [[leaf if glimpses else leaf[None] for path, leaf in sown if path[-2].key == name] for name in "xy"]
        if not all(calls):
            raise Error("this needs a model whose blocks watch x and y")
        return [
            [
                own.reshape(*own.shape[:2], heads, -1)
                for glimpse in zip(*each, strict=True)
                for call in glimpse
                for own in call.swapaxes(0, 1)
            ]
            for each in calls
        ]

    return record


def activities(model: VisionModel, pictures: Sequence[Image.Image]) -> list[Activity]:
    record, found = _recorded(model), []
    for picture in pictures:
        pixels = model._framed(picture)
        xs, ys = record(model._stacked([pixels]))
        if isinstance(model, SaccadeModel):
            found.append(_of_glimpses(model, picture, xs, ys))
        else:
            found.append(_of_patches(model, pixels, xs, ys))
    return found


def _of_patches(model: VisionModel, pixels: np.ndarray, xs: list[np.ndarray], ys: list[np.ndarray]) -> Activity:
    vision = model._config.vision
    (x, y), grid, size = (np.concatenate(each) for each in (xs, ys)), vision.grid, vision.patch_size  # (R, T, H, N)
    padded = np.pad(pixels, [(0, grid * size - len(pixels))] * 2 + [(0, 0)])
    patches = padded.reshape(grid, size, grid, size, -1).swapaxes(1, 2).reshape(grid**2, size, size, -1)

    middle, attention = grid // 2 * (grid + 1), cast(Bidirectional, parts.make_memory(vision.layer_options()))
    biases = model.model.apply(model.variables, grid, grid, x.shape[1] - grid**2, method="biases")
    maps = [
        attention.weights(np.einsum("hn,thn->ht", own[middle], own), None if bias is None else bias[:, middle])
        for own, bias in zip(x, biases * (len(x) if vision.recurrent else 1), strict=False)
    ]
    weights = np.stack(maps)[..., : grid**2].reshape(len(x), -1, grid, grid)
    own = y[:, : grid**2]
    peaks = (own.max(0) if vision.share_weights else own.swapaxes(0, 1)).reshape(grid**2, -1)
    return Activity((x != 0).mean((1, 3)), (y != 0).mean((1, 3)), peaks, patches, pixels, weights)


def _of_glimpses(model: SaccadeModel, picture: Image.Image, xs: list[np.ndarray], ys: list[np.ndarray]) -> Activity:
    options, calls = model._config.mode, len(xs) // model.steps

    def by_eye(arrays: list[np.ndarray]) -> Float[np.ndarray, "K rounds E tokens H N"]:
        """Each glimpse's own rounds come first; the eyes' joint ones and the blank glimpse's follow."""
        own = [arrays[first : first + options.inner_steps] for first in range(0, len(arrays), calls)]
        return np.array(own).reshape(model.steps, options.inner_steps, options.num_eyes, -1, *arrays[0].shape[2:])

    x, y, glimpses = by_eye(xs), by_eye(ys), model._look([picture], None).glimpses[0]
    patches = np.round(255 * glimpses.reshape(-1, *glimpses.shape[2:])).astype(np.uint8)
    densities = ((each != 0).mean((1, 2, 3, 5)) for each in (x, y))
    peaks = y.max((1, 3)) if model._config.vision.share_weights else y.max(3).swapaxes(1, 2)
    return Activity(next(densities), next(densities), peaks.reshape(len(patches), -1), patches, None, None)
