"""A trained vision encoder, ready to use."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.special
from jax import Array
from jaxtyping import Float, PyTree, UInt8
from PIL import Image

from bdh.errors import Error
from bdh.runtime.listing import files_under
from bdh.training.task import Variables, describe
from bdh.vision.augment import normalize
from bdh.vision.config import VisionConfig
from bdh.vision.data.decoding import HEIC, OwnSize, Pixels, extensions, mipmap_texels, read_image, to_rgb
from bdh.vision.data.sources import numbered
from bdh.vision.encoder import Encoder, Features, Mode, Rollout

logger = logging.getLogger(__name__)

_BATCH = 64
_BATCH_PIXELS = 1 << 25  # of a batch of pictures at their own size

Inputs = dict[str, np.ndarray]  # as a framing's `inputs`, stacked


def in_padded_rows(function: Callable[[Inputs], PyTree], batch: Inputs) -> PyTree:
    """Rows are added up to a power of two, so that few shapes are compiled."""
    rows = len(next(iter(batch.values())))
    outputs = function({name: array[np.arange(1 << (rows - 1).bit_length()) % rows] for name, array in batch.items()})
    return jax.tree.map(lambda array: np.asarray(array)[:rows], outputs)


class VisionModel:
    """What `bdh.load` returns for a vision run: the encoder as `model`, its `variables`, `step` and `classes`."""

    def __init__(self, config: VisionConfig, variables: Variables, step: int, classes: Sequence[str] = ()) -> None:
        self._readout = variables["params"].get("classifier", variables["params"].get("probe"))
        self.classes = list(classes) or numbered(len(self._readout["bias"]) if self._readout else 0)
        self._config, self.step, self.steps = config, step, config.most_steps
        self.model: Any = Encoder(config.vision)
        self.variables = jax.device_put({name: own["encoder"] for name, own in variables.items() if "encoder" in own})

    def __repr__(self) -> str:
        return describe(f"{self._config.mode.type} vision", self.variables, self.step)

    def embed(self, images: Any, *, steps: int | None = None, patches: bool = False) -> np.ndarray:
        """Turns images into feature vectors.

        Args:
            images: an array (B, H, W, C) or (B, H, W), of uint8 or of floats in [0, 1]; or a list of
                such arrays, paths or Pillow images, of any sizes; or a folder, in the order of `files`. Each is
                resized and cropped as in validation.
            steps: rounds of the layer; validation's by default.
            patches: whether to give a vector for each patch, in place of one for the image.

        Returns:
            The summary (B, d) of each image, or with `patches` its grid of features (B, h, w, d).

        Example:
            >>> import bdh
            >>> model = bdh.load("vision_run")  # of width 8, for 16 × 16 images in patches of 8
            >>> images = np.zeros((3, 40, 60, 3), np.uint8)
            >>> model.embed(images).shape, model.embed(images, patches=True).shape
            ((3, 8), (3, 2, 2, 8))
        """
        features = (self._features(batch, steps) for _, batch in self._batches(images))
        return np.concatenate([each.patches if patches else each.summary for each in features])

    def predict(self, images: Any) -> Float[np.ndarray, "B classes"]:
        """Classifies images. A model that was not trained to classify uses its online probe.

        Args:
            images: as for `embed`.

        Returns:
            Each image's probability of each of `classes`.

        Example:
            >>> import bdh
            >>> model = bdh.load("vision_run")  # of two classes
            >>> probabilities = model.predict([np.zeros((40, 60, 3), np.uint8)])
            >>> probabilities.shape, model.classes[probabilities[0].argmax()] in model.classes
            ((1, 2), True)
        """
        self._check_classifies()
        return self._probabilities(self.embed(images))

    @staticmethod
    def files(place: str | os.PathLike[str]) -> list[Path]:
        """Lists a folder's images, as `embed`, `predict` and the commands take them.

        Args:
            place: a folder, whose subfolders count too; or one file, whatever its extension.

        Returns:
            The paths, sorted.

        Example:
            >>> Path("photos").mkdir()
            >>> Image.new("RGB", (8, 8)).save("photos/black.png")
            >>> [path.name for path in VisionModel.files("photos")]
            ['black.png']
        """
        if not (place := Path(place).expanduser()).exists():
            raise Error(f"{place} does not exist")
        files, known = [], extensions() | HEIC
        for file in files_under(place) if place.is_dir() else [place]:
            if file == place or file.suffix.lower() in known:
                files.append(file)
            else:
                logger.warning("Skipping %s: not an image's extension", file)
        return files

    def _check_classifies(self) -> None:
        if not self._readout:
            raise Error("this model was trained without classes; fine-tune it with mode.type=classify, or use embed")

    def _probabilities(self, summaries: Float[Array | np.ndarray, "B d"]) -> Float[np.ndarray, "B classes"]:
        kernel, bias = (np.asarray(self._readout[name]) for name in ("kernel", "bias"))
        return scipy.special.softmax(np.asarray(summaries) @ kernel + bias, -1)

    def features(self, pixels: UInt8[np.ndarray, "B H W C"], steps: int | None = None) -> Features:
        """Encodes one batch of pixels as they are, without resizing or cropping.

        Args:
            pixels: images of any one size.
            steps: rounds of the layer; validation's by default.

        Returns:
            A named tuple of NumPy arrays: `summary` (B, d) and `patches` (B, h, w, d).

        Example:
            >>> import bdh
            >>> model = bdh.load("vision_run")  # of width 8, for 16 × 16 images in patches of 8
            >>> features = model.features(np.zeros((1, 32, 24, 3), np.uint8))
            >>> features.summary.shape, features.patches.shape
            ((1, 8), (1, 4, 3, 8))
        """
        return self._features(self._stacked(list(np.asarray(pixels))), steps)

    def _features(self, batch: Inputs, steps: int | None) -> Features:
        rounds = self.steps if steps is None else steps
        if rounds < 0:
            raise Error(f"steps must be >= 0, not {steps}")
        if rounds > self._most_steps:
            raise Error(f"each of this model's {self.steps} rounds has its own weights, so it cannot run {steps}")
        return in_padded_rows(lambda batch: self._encode(self.variables, batch, rounds), batch)

    @property
    def _most_steps(self) -> float:
        return math.inf if self._config.vision.recurrent or self._config.mode.type == "saccade" else self.steps

    def _stacked(self, pixels: Sequence[Pixels]) -> Inputs:
        framing, room = self._config.validation_framing, 0
        if isinstance(framing, OwnSize):  # a power of two, so that few shapes are compiled
            room = 1 << max(mipmap_texels(*each.shape[:2]) for each in pixels).bit_length()
        return jax.tree.map(lambda *each: np.stack(each), *(framing.inputs(each, room) for each in pixels))

    def _batches(self, images: Any) -> Iterator[tuple[list[tuple[int, int]], Inputs]]:
        """The pictures that `embed` takes, a few at a time: each one's width and height, and the model's inputs."""
        if isinstance(images, str | os.PathLike) and Path(images).expanduser().is_dir():
            images = self.files(images)
        elif isinstance(images, str | os.PathLike | Image.Image):
            images = [images]
        elif getattr(images, "ndim", 4) not in (3, 4):
            raise Error(f"images must have the shape (B, H, W, C), not {images.shape}")
        elif getattr(images, "ndim", 4) == 3 and images.shape[-1] <= 4:
            images = images[None]
        if not len(images):
            raise Error("there are no images")
        sizes: list[tuple[int, int]] = []

        def framed(image: Any) -> Pixels:
            picture = self._open(image)
            sizes.append(picture.size)
            return self._config.validation_framing.apply(picture)

        for batch in self._grouped(map(framed, images)):
            yield sizes[: len(batch)], self._stacked(batch)
            del sizes[: len(batch)]

    def _framed(self, image: Any) -> Pixels:
        return self._config.validation_framing.apply(self._open(image))

    @staticmethod
    def _grouped(pixels: Iterable[Pixels]) -> Iterator[list[Pixels]]:
        batch: list[Pixels] = []
        for each in pixels:
            largest = max(math.prod(own.shape[:2]) for own in [*batch, each])
            if batch and (len(batch) == _BATCH or (len(batch) + 1) * largest > _BATCH_PIXELS):
                yield batch
                batch = []
            batch.append(each)
        if batch:
            yield batch

    @functools.cached_property
    def _encode(self) -> Any:
        return jax.jit(self._apply, static_argnums=2)

    def _arguments(self, batch: Mapping[str, Array], steps: int) -> tuple[PyTree, ...]:
        """Of a call of `model`."""
        return normalize(batch["image"] / 255, self._config.augment), Mode(Rollout.of(steps))

    def _apply(self, variables: Variables, batch: Mapping[str, Array], steps: int) -> Features:
        return self.model.apply(variables, *self._arguments(batch, steps))

    def _open(self, image: Any) -> Image.Image:
        if isinstance(image, str | os.PathLike):
            return read_image(Path(image).expanduser(), self._config.dataset.max_pixels)
        if isinstance(image, Image.Image):
            return to_rgb(image)
        array = np.asarray(image)
        if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
            raise Error(f"an image must have the shape (H, W) or (H, W, C) with channels last, not {array.shape}")
        full_scale = 1 if array.dtype.kind not in "iu" else 65535 if array.dtype == np.uint16 else 255
        if not (array.min() >= -1e-3 and array.max() <= full_scale + 1e-3):
            raise Error(f"{array.dtype} pixels must lie in [0, {full_scale}], not [{array.min()}, {array.max()}]")
        array = np.round(array * (255 / full_scale)).astype(np.uint8)
        return to_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
