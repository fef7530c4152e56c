"""Listing, and if need be fetching, the images behind each `dataset.type`."""

import dataclasses
import functools
import logging
import tarfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bdh.errors import Error, first_line
from bdh.runtime.cache import cache_folder, digest, stamp
from bdh.runtime.download import download
from bdh.runtime.files import staged
from bdh.runtime.listing import some
from bdh.vision.data import digits, folders, scenes, shapes, sides
from bdh.vision.data.config import DIGITS, ImagesConfig
from bdh.vision.data.decoding import Unreadable, read_image

logger = logging.getLogger(__name__)

_SHAPES = {"train": 24_000, "val": 2_400}
_CIFAR_TRAINS = 0.9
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
    redraw: Callable[[Any, tuple[int, ...]], tuple[Image.Image, int]] | None = None  # and its class, by a seed
    keys: Sequence[str] = ()  # of the files' contents, if the items are paths
    exact: bool = False  # whether no image may stand in for an unreadable one, however many there are

    @property
    def files(self) -> bool:
        """Whether its pictures are the files' own."""
        return bool(self.keys) and self.redraw is None

    def subset(self, chosen: np.ndarray, note: Any) -> "Listing":
        items, keys = ([each[index] for index in chosen] if each else () for each in (self.items, self.keys))
        name, version = digest([self.name, note]), digest([self.version, chosen.tolist()])
        return dataclasses.replace(self, items=items, keys=keys, labels=self.labels[chosen], name=name, version=version)

    def without(self, keys: Collection[str], note: Any) -> "Listing":
        chosen = np.flatnonzero([key not in keys for key in self.keys])
        return self if len(chosen) == len(self.keys) else self.subset(chosen, note)


class Source(NamedTuple):
    train: Listing
    val: Listing
    names: Sequence[str]  # of the classes; empty without labels
    held_out: str  # what validates, in words
    drawn: bool = False  # whether the split is a draw from one folder

    @property
    def classes(self) -> int:
        return len(self.names)


def numbered(classes: int) -> list[str]:
    return [str(label) for label in range(classes)]


def locate(config: ImagesConfig, size: int) -> Source:
    """`size` is the side at which shapes are drawn."""
    if config.type == "shapes":
        source = Source(_shapes(config, size, "train"), _shapes(config, size, "val"), shapes.CLASSES, "shapes")
    elif config.type in DIGITS:
        source = _digits(config)
    else:
        root = Path(config.path).expanduser().resolve() if config.path else _fetched(config)
        if not root.is_dir():
            raise Error(f"dataset.path: {config.path} is not a folder")
        source = _cifar(root, config) if config.type.startswith("cifar") else _folder(root, config)
    val = dataclasses.replace(_capped(source.val, config.max_records), exact=config.lineage.rules > 1)
    splits = _capped(source.train, config.max_records), val
    train, val = (_in_scenes(each, number, config) if config.scene else each for number, each in enumerate(splits))
    return source._replace(train=train, val=val)


def _in_scenes(photos: Listing, split: int, config: ImagesConfig) -> Listing:
    assert config.scene
    maker = scenes.Scenes(photos.items, photos.open, config.scene, config.clutter)
    places = {item: index for index, item in enumerate(photos.items)}
    return dataclasses.replace(
        photos,
        open=lambda item: maker.draw(places[item], (2 + split, places[item])),
        redraw=lambda item, seed: (maker.draw(places[item], seed), photos.labels[places[item]]),
        name=digest([photos.name, config.scene, config.clutter]),
        version=digest([photos.version, Path(scenes.__file__).read_bytes().hex()]),
    )


def _capped(listing: Listing, most: int | None) -> Listing:
    if most is None or most >= len(listing.items):
        return listing
    return listing.subset(np.sort(np.argsort(sides.ranks(listing.labels), kind="stable")[:most]), most)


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
        count, number = len(labels), len(split)

        def drawn(index: int, seed: tuple[int, ...], partner: int) -> tuple[Image.Image, int]:
            picture = digits.draw(images, index, seed, config.side, config.clutter, partner if pair else None)
            return picture, labels[index] + pair * labels[partner]

        def redraw(index: int, seed: tuple[int, ...]) -> tuple[Image.Image, int]:
            return drawn(index, seed, (index + 1 + int(digest(seed), 16) % max(count - 1, 1)) % count)

        order = np.random.default_rng(0).permutation(count)
        partners = np.roll(order, 1)[np.argsort(order)]  # each digit is the partner of one other
        return Listing(
            range(count),
            labels + pair * labels[partners],
            lambda index: drawn(index, (number, index), int(partners[index]))[0],
            digest([config.type, path, split, config.side, config.clutter]),
            digest([stamp([path]), Path(digits.__file__).read_bytes().hex()]),
            redraw,
        )

    (images, labels), pair = digits.read(path, "train"), config.type == "digit_sums"
    cut = len(labels) * 11 // 12
    held_out = digits.read(path, "test") if config.validate_on == "test" else (images[cut:], labels[cut:])
    splits = listing("train", images[:cut], labels[:cut]), listing(config.validate_on, *held_out)
    return Source(*splits, numbered(19 if pair else 10), f"{config.type}, {config.validate_on}")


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


def _cifar(root: Path, config: ImagesConfig) -> Source:
    """Records of one or two label bytes, the last one used, then 3,072 planar bytes."""
    kind = config.type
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
    train = listing(patterns[0])
    if config.validate_on == "test" or config.lineage.rules == 1:
        return Source(train, listing(patterns[1]), numbered(classes), f"{kind}, test")
    trains = sides.by_place(train.labels, _CIFAR_TRAINS)
    parts = (train.subset(np.flatnonzero(trains == side), side) for side in (True, False))
    return Source(next(parts), next(parts), numbered(classes), f"{kind}, held_out")


def _labels(found: Collection[str], trained: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """The classes, and each folder's number. Those of a trained model keep their numbers, in any letter case."""
    numbers = {name.casefold(): label for label, name in enumerate(trained)}
    if found and all(name.casefold() in numbers for name in found):
        numbers = {name: trained.index(name) if name in trained else numbers[name.casefold()] for name in found}
        return list(trained), numbers
    return sorted(found), {name: label for label, name in enumerate(sorted(found))}


def _folder(root: Path, config: ImagesConfig) -> Source:
    training, held_out = folders.splits(root, config)
    names, classes = _labels(set(training.classes) - {""}, config.classes)

    def listing(split: folders.Split) -> Listing:
        labels = np.array([classes.get(name, 0) for name in split.classes])
        present = [file for file in split.files if file.exists()]  # a dangling link is skipped when it is read
        read = functools.partial(read_image, max_pixels=config.max_pixels)
        name, version = digest([split.name, config.max_pixels]), digest([stamp(present), len(split.files)])
        keys = sides.keys_of(split.files, cache_folder(config.cache_dir) / "images" / name, version)
        return Listing(split.files, labels, read, name, version, keys=keys)

    everything = listing(training)
    if held_out is not None:
        source = Source(everything, listing(held_out), names, held_out.name)
    else:
        train, val = _drawn(everything, config)
        source = Source(
            train, everything if config.whole else val, names, "part of " * (not config.whole) + training.name, True
        )
    if not source.val.items:
        raise Error(
            f"{root} has too few images to hold any out for validation; copies count once, and none that was trained on"
        )
    return source if config.lineage.rules == 1 else _apart(source, config)


def _drawn(listing: Listing, config: ImagesConfig) -> tuple[Listing, Listing]:
    def is_readable(index: int) -> bool:
        try:
            return bool(listing.open(listing.items[index]))
        except Unreadable:
            return False

    ratio, lineage = config.train_split_ratio, config.lineage
    if lineage.rules == 1:
        trains = sides.by_place(listing.labels, ratio)
    else:
        trains = sides.by_content(listing.keys, listing.labels, ratio, lineage.trained)
    trains = sides.with_readable_sides(trains, listing.labels, is_readable)
    parts = (listing.subset(np.flatnonzero(trains == side), [ratio, side, lineage.rules]) for side in (True, False))
    return next(parts), next(parts)


def _apart(source: Source, config: ImagesConfig) -> Source:
    """No image that the weights have trained on validates, and no copy of a validation image trains."""
    val, held_out = source.val.without(config.lineage.trained, "new"), source.held_out
    if not val.items:
        cure = "give other images" + ", or --include_trained to score them" * config.whole
        raise Error(f"the model has trained on all images of {source.held_out}; {cure}")
    if seen := len(source.val.items) - len(val.items):
        held_out += f", without {seen:,} images that the model has trained on"
        logger.warning("Validating on %s", held_out)
    train = source.train if config.whole else source.train.without(copies := set(val.keys), "apart")
    if not train.items:
        raise Error(f"every training image is also in {source.held_out}; give other images to validate on")
    if train is not source.train:
        left = [item for item, key in zip(source.train.items, source.train.keys, strict=True) if key in copies]
        logger.warning("Leaving out %d training images that also validate: %s", len(left), some(left))
    return source._replace(train=train, val=val, held_out=held_out)
