"""A split's images as examples. A small split is surveyed first; a large folder is decoded as it is read."""

import logging
import math
from collections.abc import Iterator

import grain
import numpy as np
from PIL import Image

from bdh.errors import Error
from bdh.logs import log_once
from bdh.runtime.cache import digest
from bdh.training.batches import reading
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import Framing, OwnSize, Pixels, TooLarge, Unreadable, mipmap_texels, read_size
from bdh.vision.data.sources import Listing
from bdh.vision.data.survey import decoded, in_threads, survey

logger = logging.getLogger(__name__)

MOST_SURVEYED_FILES, MOST_SURVEYED_BYTES = 50_000, 2e8  # either takes about 20 seconds of one core
_MEMORY_SHARE = 0.25  # of max_cache_gb, for an unsurveyed split's pixels, since these cannot be paged out to a file
_PATIENCE = 64  # unreadable images in a row
_NAMED_SKIPS = 100
_ROWS, _BATCH_BYTES = 64, 1 << 27

Example = dict[str, np.ndarray]


class Images:
    """A sequence of {aspect, label, index} with the framing's `inputs`.

    Attributes:
        surveyed: whether all were decoded first, and the unreadable ones left out. Otherwise another image stands in
            for each of those, always the same one, so that a step's batch does not depend on what was read before.
        skipped: why each file was left out.
        fingerprint: of the labels, and the pixels or else the files' names and sizes.
        example_bytes: of one example's pixels. At their own size, all are padded to the largest.
    """

    def __init__(self, listing: Listing, framing: Framing | OwnSize, config: ImagesConfig) -> None:
        self._listing, self._framing, self._reduced = listing, framing, config.quick_start
        sizes = _file_sizes(listing) if config.quick_start and listing.files and not listing.exact else []
        self.surveyed = len(sizes) <= MOST_SURVEYED_FILES and sum(sizes) <= MOST_SURVEYED_BYTES
        self._kept, self._pixels, self.skipped, self._room = np.arange(len(listing.items)), None, list[str](), 0
        self._remembered: dict[int, tuple[Pixels, float]] = {}
        if self.surveyed:
            aspects, self._shapes, self._pixels, self.skipped, content = survey(listing, framing, config)
            self._kept, self._aspects = np.flatnonzero(aspects), aspects[aspects != 0]
            if not len(self):
                raise Error(f"none of the {len(listing.items)} images can be read, such as {self.skipped[0]}")
            self._offsets = np.cumsum([0, *self._shapes.prod(1)])
            self._room = max(mipmap_texels(*shape[:2]) for shape in np.unique(self._shapes, axis=0).tolist())
        else:
            content = digest([[path.name for path in listing.items], sizes, framing])
            self._room = _largest_mipmap(listing, framing, config) if isinstance(framing, OwnSize) else 0
        self.labels = listing.labels[self._kept].astype(np.int32)
        self.fingerprint = digest([content, self.labels.tolist()])
        self.example_bytes = framing.channels * (self._room if isinstance(framing, OwnSize) else framing.size**2)
        self._most_remembered = 0 if self.surveyed else _MEMORY_SHARE * config.max_cache_gb * 1e9 / self.example_bytes

    def warn_of_skips(self, split: str) -> None:
        if not self.surveyed:
            logger.info("The %s %s files are decoded as they are read", f"{len(self):,}", split)
        for problem in self.skipped[:_NAMED_SKIPS]:
            logger.warning("Skipping %s", problem)
        if lost := len(set(self._listing.labels) - set(self.labels)):
            logger.warning("%d classes have no readable %s image", lost, split)
        if self.skipped:
            logger.warning("Skipped %d unreadable %s images; %d remain", len(self.skipped), split, len(self))

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Example:
        if self._pixels is not None:
            pixels = self._pixels[self._offsets[index] : self._offsets[index + 1]]
            return self._example(index, pixels.reshape(self._shapes[index]), self._aspects[index])
        stride = round(0.618 * len(self)) or 1  # far, since bad files tend to lie together
        while math.gcd(stride, len(self)) > 1:
            stride += 1
        for other in ((index + step * stride) % len(self) for step in range(_PATIENCE)):
            try:
                return self._example(other, *self._decoded(other))
            except (Unreadable, TooLarge) as problem:
                log_once(f"Skipping {problem}; another image takes its place")
        raise Error(f"{_PATIENCE} images in a row cannot be read; is the folder still there?")

    def _decoded(self, index: int) -> tuple[Pixels, float]:
        found = self._remembered.get(index) or decoded(self._listing, self.item(index), self._framing, self._reduced)
        if len(self._remembered) < self._most_remembered:
            self._remembered[index] = found
        return found

    def batches(self) -> Iterator[Example]:
        """All of them once, in order."""
        rows = min(_ROWS, max(_BATCH_BYTES // self.example_bytes, 1))
        with reading(grain.MapDataset.source(self).batch(rows)) as source:
            yield from source

    def item(self, index: int) -> object:
        """The image's path, or its number in a set that has no files."""
        return self._listing.items[self._kept[index]]

    @property
    def keys(self) -> list[str]:
        """Of each file's content; none for a set that has no files."""
        return [self._listing.keys[index] for index in self._kept.tolist()] if self._listing.keys else []

    @property
    def order(self) -> str:
        """Identifies the images and their order, at any size."""
        return digest(self.keys or self.labels.tolist())

    def open(self, index: int) -> Image.Image:
        return self._listing.open(self.item(index))

    def redrawn(self, index: int, seed: tuple[int, ...]) -> Example:
        """A new picture of the same item, from a listing that can make them."""
        assert self._listing.redraw is not None
        picture, label = self._listing.redraw(self.item(index), seed)
        example = self._example(index, self._framing.apply(picture), self._aspects[index])
        return example | {"label": np.array(label, np.int32)}

    def _example(self, index: int, pixels: Pixels, aspect: float) -> Example:
        notes = {"aspect": np.float32(aspect), "label": self.labels[index], "index": np.int32(index)}
        return self._framing.inputs(pixels, self._room) | notes  # type: ignore[return-value]


def _file_sizes(listing: Listing) -> list[int]:
    return [path.stat().st_size if path.exists() else 0 for path in listing.items]


def _largest_mipmap(listing: Listing, framing: OwnSize, config: ImagesConfig) -> int:
    """From the files' headers."""
    sizes = {size for size in in_threads(read_size, listing.items, 256) if not isinstance(size, Unreadable)}
    return max(
        (mipmap_texels(*framing.shrunk(*size)) for size in sizes if math.prod(size) <= config.max_pixels), default=1
    )
