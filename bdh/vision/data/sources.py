"""Listing, and if need be fetching, the images behind each `dataset.type`."""

import dataclasses
import functools
import itertools
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bdh.errors import Error, first_line
from bdh.runtime.cache import cache_folder, digest, stamp
from bdh.runtime.download import download
from bdh.runtime.files import staged
from bdh.vision.data import digits, folders, shapes
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import Unreadable, read_image

_SHAPES = {"train": 24_000, "val": 2_400}
_FEW = 8  # images
_ARCHIVES = {
    "cifar10": ("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "md5:c32a1d4ab5d03f1284b67883e8d87530"),
    "cifar100": ("https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz", "md5:03b5dce01913d631647c71ecec9e9cb8"),
    "imagenette": (
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz",
        "md5:3df6f0d01a2c9592104656642f5e78a3",
    ),
    "imagenette-160": (
        "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-160.tgz",
        "md5:e793b78cc4c9e9a4ccc0c1155377a412",
    ),
}


@dataclasses.dataclass(frozen=True)
class Listing:
    """The images of one split, in sorted order, not yet read."""

    items: Sequence[Any]
    labels: np.ndarray  # zeros where there are no classes
    open: Callable[..., Image.Image]  # from an item; for files, also as `read_image` takes `least_side`
    name: str  # says which images these are
    version: str  # changes when they do
    redraw: Callable[[Any, tuple[int, ...]], Image.Image] | None = None  # from an item and a seed, for training
    files: bool = False  # whether the items are paths

    def subset(self, chosen: np.ndarray, note: Any) -> "Listing":
        items = [self.items[index] for index in chosen]
        return dataclasses.replace(self, items=items, labels=self.labels[chosen], name=digest([self.name, note]))


class Source(NamedTuple):
    train: Listing
    val: Listing
    names: Sequence[str]  # of the classes; empty without labels
    drawn: bool = False  # whether the split is a draw from one folder, which any new file changes

    @property
    def classes(self) -> int:
        return len(self.names)


def numbered(classes: int) -> list[str]:
    return [str(label) for label in range(classes)]


def locate(config: ImagesConfig, size: int) -> Source:
    """`size` is the side at which shapes are drawn."""
    if config.type == "shapes":
        source = Source(_shapes(config, size, "train"), _shapes(config, size, "val"), shapes.CLASSES)
    elif config.type == "cluttered_mnist":
        source = _digits(config)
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


def _digits(config: ImagesConfig) -> Source:
    if config.path:
        path = Path(config.path).expanduser().resolve()
        path = path / "mnist.npz" if path.is_dir() else path
    else:
        target = cache_folder(config.cache_dir) / ("mnist" + (f"-{digest(config.url)}" if config.url else "") + ".npz")
        path = download(config.url or digits.URL, target, None if config.url else digits.CHECKSUM)

    def listing(split: str, images: np.ndarray, labels: np.ndarray) -> Listing:
        if not len(labels):
            raise Error(f"{path} has too few digits to train and validate")
        draw = functools.partial(digits.draw, images, side=config.side, clutter=config.clutter)
        name, number = digest(["digits", path, split, config.side, config.clutter]), len(split)
        version = digest([stamp([path]), Path(digits.__file__).read_bytes().hex()])
        return Listing(range(len(labels)), labels, lambda index: draw(index, (number, index)), name, version, draw)

    images, labels = digits.read(path, "train")
    cut = len(labels) * 11 // 12
    held_out = digits.read(path, "test") if config.validate_on == "test" else (images[cut:], labels[cut:])
    return Source(listing("train", images[:cut], labels[:cut]), listing(config.validate_on, *held_out), numbered(10))


def _fetched(config: ImagesConfig) -> Path:
    name = config.type + "-160" * (config.short_side == 160)
    url, checksum = _ARCHIVES[name]
    folder = cache_folder(config.cache_dir) / (name + (f"-{digest(config.url)}" if config.url else ""))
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
    inside = folders.subfolders(folder)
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
    return Source(listing(patterns[0]), listing(patterns[1]), numbered(classes))


def _folder(root: Path, config: ImagesConfig) -> Source:
    training, held_out = folders.splits(root, config.train_dir, config.val_dir)
    classes = {name: label for label, name in enumerate(sorted(set(training.classes) - {""}))}

    def listing(split: folders.Split) -> Listing:
        labels = np.array([classes.get(name, 0) for name in split.classes])
        present = [file for file in split.files if file.exists()]  # a dangling link is skipped when it is read
        read = functools.partial(read_image, max_pixels=config.max_pixels)
        name = digest([split.name, config.max_pixels])
        return Listing(split.files, labels, read, name, digest([stamp(present), list(classes)]), files=True)

    train = listing(training)
    if held_out is not None:
        return Source(train, listing(held_out), list(classes))

    ratio, sizes = config.train_split_ratio, np.bincount(train.labels)[train.labels]
    trains = _ranks(train.labels) < np.maximum(np.floor(sizes * ratio + 1e-9), 1)
    trains = _with_readable_sides(train, trains)
    if trains.all():
        raise Error(f"{root} has too few images to hold any out for validation")
    parts = (train.subset(np.flatnonzero(trains == side), [ratio, side]) for side in (True, False))
    return Source(next(parts), next(parts), list(classes), drawn=True)


def _with_readable_sides(listing: Listing, trains: np.ndarray) -> np.ndarray:
    """Where a class's few validation or training images are all unreadable, it takes one from the other side."""

    @functools.cache
    def readable(index: int) -> bool:
        try:
            return bool(listing.open(listing.items[index]))
        except Unreadable:
            return False

    trains = trains.copy()
    for members in (np.flatnonzero(listing.labels == label) for label in np.unique(listing.labels)):
        for side, spare in ((True, 1), (False, 2)):
            own, other = members[trains[members] == side], members[trains[members] != side]
            if 0 < len(own) <= _FEW and not any(map(readable, own)):
                donors = list(itertools.islice(filter(readable, other[::-1]), spare))
                trains[donors[: len(donors) == spare]] = side
    return trains
