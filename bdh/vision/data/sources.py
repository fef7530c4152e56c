"""Listing, and if need be fetching, the images behind each `dataset.type`."""

import dataclasses
import functools
import logging
import tarfile
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bdh.errors import Error, first_line
from bdh.storage.download import download
from bdh.storage.files import cache_folder, digest, files_under, is_stray, staged, stamp
from bdh.vision.data import shapes
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import EXTENSIONS, read_image

logger = logging.getLogger(__name__)

_SHAPES = {"train": 24_000, "val": 2_400}
_VALIDATION_NAMES = ("val", "valid", "validation", "test")
_ARCHIVES = {
    "cifar10": ("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "md5:c32a1d4ab5d03f1284b67883e8d87530"),
    "cifar100": ("https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz", "md5:03b5dce01913d631647c71ecec9e9cb8"),
    "imagenette": (
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz",
        "md5:3df6f0d01a2c9592104656642f5e78a3",
    ),
}


@dataclasses.dataclass(frozen=True)
class Listing:
    """The images of one split, in sorted order, not yet read."""

    items: Sequence[Any]
    labels: np.ndarray  # zeros where there are no classes
    open: Callable[[Any], Image.Image]
    name: str  # says which images these are
    version: str  # changes when they do

    def subset(self, chosen: np.ndarray, note: Any) -> "Listing":
        items = [self.items[index] for index in chosen]
        return dataclasses.replace(self, items=items, labels=self.labels[chosen], name=digest([self.name, note]))


class Source(NamedTuple):
    train: Listing
    val: Listing
    classes: int  # 0 without labels
    drawn: bool = False  # whether the split is a draw from one folder, which any new file changes


def locate(config: ImagesConfig, size: int) -> Source:
    """`size` is the side at which shapes are drawn."""
    if config.type == "shapes":
        source = Source(_shapes(config, size, "train"), _shapes(config, size, "val"), len(shapes.CLASSES))
    else:
        root = Path(config.path).expanduser().resolve() if config.path else _fetched(config)
        if not root.is_dir():
            raise Error(f"dataset.path: {config.path} is not a folder")
        source = _cifar(root, config.type) if config.type.startswith("cifar") else _folder(root, config)
    return source._replace(train=_capped(source.train, config.max_records), val=_capped(source.val, config.max_records))


def _ranks(labels: np.ndarray) -> np.ndarray:
    """Each image's place in a fixed shuffle of its class."""
    ranks = np.zeros(len(labels), int)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        ranks[members] = np.random.RandomState(label).permutation(len(members))  # a stream that NumPy keeps fixed
    return ranks


def _capped(listing: Listing, most: int | None) -> Listing:
    if most is None or most >= len(listing.items):
        return listing
    return listing.subset(np.sort(np.argsort(_ranks(listing.labels), kind="stable")[:most]), most)


def _shapes(config: ImagesConfig, size: int, split: str) -> Listing:
    def draw(index: int) -> Image.Image:
        return shapes.draw((index, split == "val"), labels[index], size, config.object_size, config.clutter)

    labels = np.arange(_SHAPES[split]) % len(shapes.CLASSES)
    name = digest(["shapes", split, size, config.object_size, config.clutter])
    return Listing(range(len(labels)), labels, draw, name, digest(Path(shapes.__file__).read_bytes().hex()))


def _fetched(config: ImagesConfig) -> Path:
    url, checksum = _ARCHIVES[config.type]
    folder = cache_folder(config.cache_dir) / (config.type + (f"-{digest(config.url)}" if config.url else ""))
    if not folder.is_dir():
        archive = download(config.url or url, folder.with_suffix(".tar.gz"), None if config.url else checksum)
        with staged(folder) as draft:
            try:
                with tarfile.open(archive) as contents:
                    contents.extractall(draft, filter="data")
            except (tarfile.TarError, EOFError) as error:
                raise Error(
                    f"{archive} cannot be unpacked ({first_line(error)}); delete it to fetch it anew"
                ) from error
    inside = _subfolders(folder)
    return inside[0] if len(inside) == 1 else folder


def _cifar(root: Path, kind: str) -> Source:
    """Records of one or two label bytes, the last one used, then 3,072 planar bytes."""
    label_bytes, classes = (1, 10) if kind == "cifar10" else (2, 100)

    def listing(pattern: str) -> Listing:
        files = sorted(root.rglob(pattern))
        if not files:
            raise Error(
                f"{root} has no {pattern}; {kind} needs the binary version, and pictures need type image_folder"
            )
        for file in files:
            if not file.stat().st_size or file.stat().st_size % (label_bytes + 3072):
                raise Error(f"{file} is not a whole number of {label_bytes + 3072}-byte records; fetch it again")
        records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, label_bytes + 3072)
        labels = records[:, label_bytes - 1].astype(int)
        if labels.max() >= classes:
            raise Error(f"{root} has the label {labels.max()}, but {kind} has {classes} classes")
        pixels = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Listing(
            range(len(labels)), labels, lambda index: Image.fromarray(pixels[index]), digest(files), stamp(files)
        )

    patterns = ("data_batch_*.bin", "test_batch.bin") if kind == "cifar10" else ("train.bin", "test.bin")
    return Source(listing(patterns[0]), listing(patterns[1]), classes)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_stray(entry.name))


def _images_by_class(folder: Path) -> tuple[list[Path], list[str]]:
    """The files, and the name of each one's class folder, or "" for a file outside any."""
    found = files_under(folder)
    files = [file for file in found if file.suffix.lower() in EXTENSIONS]
    if not files:
        raise Error(f"{folder} holds no images; the known extensions are {' '.join(sorted(EXTENSIONS))}")
    if len(files) < len(found):
        example = next(file for file in found if file.suffix.lower() not in EXTENSIONS)
        logger.info("Ignoring %d files that are not images, such as %s", len(found) - len(files), example)
    depth = len(folder.parts)
    # macOS spells accents in another way than Linux does.
    names = [unicodedata.normalize("NFC", file.parts[depth]) if len(file.parts) > depth + 1 else "" for file in files]
    if "" in names and any(names):
        raise Error(f"{files[names.index('')]} lies beside class folders; move it into one, or out of {folder}")
    return files, names


def _folder(root: Path, config: ImagesConfig) -> Source:
    inside = {entry.name.lower(): entry for entry in _subfolders(root)}
    held_out = next((inside[name] for name in _VALIDATION_NAMES if name in inside), None) if "train" in inside else None
    files, names = _images_by_class(inside.get("train", root))
    classes = {name: label for label, name in enumerate(sorted(set(names) - {""}))}

    def listing(folder: Path, files: list[Path], names: list[str]) -> Listing:
        labels = np.array([classes.get(name, 0) for name in names])
        present = [file for file in files if file.exists()]  # a dangling link is skipped when it is read
        read = functools.partial(read_image, max_pixels=config.max_pixels)
        return Listing(
            files, labels, read, digest([folder, config.max_pixels]), digest([stamp(present), list(classes)])
        )

    train = listing(root, files, names)
    if held_out is not None:
        files, names = _images_by_class(held_out)
        if classes and (unknown := sorted(set(names) - set(classes))):
            what = f"classes that training lacks: {', '.join(unknown[:10])}" if any(unknown) else "no class folders"
            raise Error(f"{held_out} has {what}; its folders must be named as those under train")
        return Source(train, listing(held_out, files, names), len(classes))

    ratio, sizes = config.train_split_ratio, np.bincount(train.labels)[train.labels]
    trains = _ranks(train.labels) < np.maximum(np.floor(sizes * ratio + 1e-9), 1)
    if trains.all():
        raise Error(f"{root} has too few images to hold any out for validation")
    parts = (train.subset(np.flatnonzero(trains == side), [ratio, side]) for side in (True, False))
    return Source(next(parts), next(parts), len(classes), drawn=True)
