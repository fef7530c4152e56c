"""The teacher in distillation: DINOv2 itself, or its outputs stored in files."""

import contextlib
import dataclasses
import logging
import time
from pathlib import Path
from typing import Any, Literal

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bdh.config import POSITIVE, Options, option
from bdh.errors import Error
from bdh.runtime.files import staged, write_atomically
from bdh.training.batches import reading
from bdh.vision.augment import AugmentConfig, normalize
from bdh.vision.data.images import Images
from bdh.vision.dinov2 import load_dinov2
from bdh.vision.encoder import EncoderConfig, Features

logger = logging.getLogger(__name__)

_STORED = np.dtype("<f4")
_TOKENS_AT_ONCE = {"cpu": 1024}  # a device; others take _MANY_TOKENS
_MANY_TOKENS = 32768


@dataclasses.dataclass(frozen=True)
class TeacherConfig(Options):
    prefix = "mode.teacher."

    type: Literal["model", "features"] = option("model", "Run DINOv2 on every view, or read what `bdh features` wrote.")
    name: str = option("facebook/dinov2-small", "A Hugging Face name or a folder.", free=True)
    image_size: int = option(224, "The teacher's own input size, a multiple of its patch size.", POSITIVE)
    features_dir: str | None = option(None, "The folder of the stored features.", free=True)
    patches: bool = option(True, "Stored features include the patches', or else only the summary's, in far less room.")

    def validate(self) -> None:
        if self.type == "features" and not self.features_dir:
            raise Error(f"{self.prefix}features_dir is required when {self.prefix}type is features")


class Teacher:
    """DINOv2, with its grid resized to the student's."""

    def __init__(self, config: TeacherConfig, student: EncoderConfig) -> None:
        self._model, self.params = load_dinov2(config.name, student.dtype)
        architecture, self._grid = self._model.architecture, student.grid
        if config.image_size % architecture.patch_size:
            raise Error(f"{config.prefix}image_size must be a multiple of its patch size, {architecture.patch_size}")
        if student.projection_dim != architecture.hidden_size:
            raise Error(f"vision.projection_dim must be the teacher's width, {architecture.hidden_size}")
        self.tokens = (config.image_size // architecture.patch_size) ** 2 + 1

    def __call__(self, params: Any, images: Array) -> Features:
        """Images (B, S, S, C) in [0, 1], at the teacher's size."""
        colour = jnp.broadcast_to(images, (*images.shape[:3], 3))
        cls, patches = self._model.bind({"params": params})(normalize(colour, AugmentConfig()))
        return Features(cls, jax.image.resize(patches, (len(images), self._grid, self._grid, cls.shape[-1]), "linear"))


def _feature_files(config: TeacherConfig, split: str) -> list[Path]:
    if not config.features_dir:
        raise Error(f"set {config.prefix}features_dir to the folder for the teacher's features")
    return [Path(config.features_dir).expanduser() / f"{split}_{part}.bin" for part in ("cls", "patch")]


def _note(config: TeacherConfig, split: str) -> Path:
    """Says which images the features are of."""
    return _feature_files(config, split)[0].with_name(f"{split}_images.txt")


def open_features(
    config: TeacherConfig, student: EncoderConfig, split: str, images: Images, patches: bool = True
) -> list[np.ndarray]:
    """A split's CLS (records, F) and perhaps patch (records, h, w, F) features, memory-mapped."""
    width, grid, records = student.projection_dim, student.grid, len(images)
    arrays = []
    shapes = [(records, width), (records, grid, grid, width)][: 1 + patches]
    for path, shape in zip(_feature_files(config, split), shapes, strict=False):
        if not path.is_file():
            raise Error(f"{path} does not exist; write it by running `bdh features` with the same config")
        if (size := path.stat().st_size) != (needed := int(np.prod(shape)) * _STORED.itemsize):
            raise Error(
                f"{path} has {size:,} bytes, but {' × '.join(map(str, shape))} float32 values need {needed:,}; "
                "it is for other images or sizes, so run `bdh features` with this config"
            )
        arrays.append(np.asarray(np.memmap(path, _STORED, "r", shape=shape)))
    note = _note(config, split)
    if not note.exists():  # features from another program are taken for those of the images that they first meet
        with contextlib.suppress(Error):
            write_atomically(note, images.order)
    elif note.read_text() != images.order:
        raise Error(
            f"the features in {note.parent} are of other {split} images, or in another order; run `bdh features`"
        )
    return arrays


def write_features(
    teacher: Teacher, config: TeacherConfig, split: str, images: Images, devices: list[Any], patches: bool = True
) -> list[Path]:
    """Writes headerless little-endian float32 files in the order of `images`. They appear only when whole."""
    mesh = jax.sharding.Mesh(np.array(devices), ("data",))
    whole, by_row = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    rows = max(1, _TOKENS_AT_ONCE.get(devices[0].platform, _MANY_TOKENS) // teacher.tokens) * len(devices)
    params, run = jax.device_put(teacher.params, whole), jax.jit(lambda params, pixels: teacher(params, pixels / 255))
    batches = grain.MapDataset.source(images).map(lambda example: example["image"]).batch(rows)  # type: ignore[arg-type]
    paths = _feature_files(config, split)[: 1 + patches]
    reported = time.monotonic()
    with contextlib.ExitStack() as stack, reading(batches) as source:
        files = [stack.enter_context(stack.enter_context(staged(path)).open("wb")) for path in paths]
        for index, pixels in enumerate(source):
            padded = np.pad(pixels, [(0, rows - len(pixels)), (0, 0), (0, 0), (0, 0)])
            for file, values in zip(files, run(params, jax.device_put(padded, by_row)), strict=False):
                file.write(np.asarray(values, _STORED)[: len(pixels)].tobytes())
            if time.monotonic() - reported > 30:
                logger.info("%s features: %d of %d images", split, index * rows, len(images))
                reported = time.monotonic()
    write_atomically(_note(config, split), images.order)
    return paths
