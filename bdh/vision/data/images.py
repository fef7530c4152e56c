"""Reading a split once: unreadable files are found, and pixels go to a memory-mapped cache if they fit."""

import concurrent.futures
import hashlib
import json
import logging
import math
import os
from pathlib import Path

import numpy as np
from PIL import Image

from bdh.errors import Error
from bdh.storage.files import cache_entry, cache_folder, digest
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import Framing, OwnSize, Pixels, Unreadable, mipmap_texels
from bdh.vision.data.sources import Listing

logger = logging.getLogger(__name__)

_VERSION = 3  # of the cache; raise it when the same files would give other pixels
_CONTENTS = ("pixels.bin", "aspects.npy", "shapes.npy", "images.json")
_PATIENCE = 64  # images in a row that may have become unreadable
_NAMED_SKIPS = 100

Example = dict[str, np.ndarray]


class Images:
    """A split's readable images: a sequence of {aspect, label, index} with the framing's `inputs`.

    Attributes:
        skipped: why each other file was left out.
        fingerprint: of the pixels and the labels.
        example_bytes: of one example's pixels. At their own size, all are padded to the largest.
    """

    def __init__(self, listing: Listing, framing: Framing | OwnSize, config: ImagesConfig) -> None:
        self._listing, self._framing, budget = listing, framing, config.max_cache_gb * 1e9
        if isinstance(framing, Framing):
            budget = math.inf if len(listing.items) * framing.size**2 * framing.channels <= budget else 0
        family = cache_folder(config.cache_dir) / "images" / digest([_VERSION, listing.name, framing, budget])
        with cache_entry(family, listing.version, _CONTENTS) as draft:
            if draft is not None:
                logger.info("Reading %d images", len(listing.items))
                self._survey(draft, budget)
        folder = family / listing.version
        notes, aspects = json.loads((folder / "images.json").read_bytes()), np.load(folder / "aspects.npy")
        self._kept = np.flatnonzero(aspects)
        self._aspects, self.labels = aspects[self._kept], listing.labels[self._kept].astype(np.int32)
        self.skipped: list[str] = notes["skipped"]
        self.fingerprint = digest([notes["content"], self.labels.tolist()])
        if not len(self):
            raise Error(f"none of the {len(listing.items)} images can be read, such as {self.skipped[0]}")
        self._shapes = np.load(folder / "shapes.npy")
        self._offsets = np.cumsum([0, *self._shapes.prod(1)])
        cached = self._offsets[-1] <= budget
        self._pixels = np.asarray(np.memmap(folder / "pixels.bin", np.uint8, "r")) if cached else None
        self._room = max(mipmap_texels(height, width) for height, width, _ in np.unique(self._shapes, axis=0).tolist())
        self.example_bytes = framing.channels * (self._room if isinstance(framing, OwnSize) else framing.size**2)

    @property
    def _group(self) -> int:
        """Images that a thread decodes at a time."""
        return 64 if isinstance(self._framing, Framing) else 4

    def _read(self, first: int) -> list[tuple[np.ndarray, float] | Unreadable]:
        results: list[tuple[np.ndarray, float] | Unreadable] = []
        for item in self._listing.items[first : first + self._group]:
            try:
                image = self._listing.open(item)
                results.append((self._framing.apply(image), image.width / image.height))
            except Unreadable as problem:
                results.append(problem)
        return results

    def _survey(self, folder: Path, budget: float) -> None:
        aspects, shapes, skipped, content, total = [], [], [], hashlib.blake2b(digest_size=16), 0
        threads, firsts = min(os.cpu_count() or 1, 32), range(0, len(self._listing.items), self._group)
        with (folder / "pixels.bin").open("wb") as file, concurrent.futures.ThreadPoolExecutor(threads) as pool:
            for wave in range(0, len(firsts), 2 * threads):  # in waves, so that memory stays bounded
                for result in (
                    each for group in pool.map(self._read, firsts[wave : wave + 2 * threads]) for each in group
                ):
                    if isinstance(result, Unreadable):
                        skipped.append(str(result))
                        aspects.append(0.0)
                        continue
                    data = result[0].tobytes()
                    content.update(data)
                    total += len(data)
                    file.write(data if total <= budget else b"")
                    aspects.append(result[1])
                    shapes.append(result[0].shape)
            file.truncate(total if total <= budget else 0)
        np.save(folder / "shapes.npy", np.array(shapes, np.int64))
        np.save(folder / "aspects.npy", np.array(aspects, np.float32))
        (folder / "images.json").write_text(json.dumps({"skipped": skipped, "content": content.hexdigest()}))

    def warn_of_skips(self, split: str) -> None:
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
            return self._example(index, pixels.reshape(self._shapes[index]))
        for other in (index + step for step in range(_PATIENCE)):
            try:
                return self._example(other % len(self), self._framing.apply(self.open(other % len(self))))
            except Unreadable as problem:
                logger.warning("Taking the next image for one that has become unreadable: %s", problem)
        raise Error(f"{_PATIENCE} images in a row have become unreadable; is the folder still there?")

    def item(self, index: int) -> object:
        """The image's path, or its number in a set that has no files."""
        return self._listing.items[self._kept[index]]

    def open(self, index: int) -> Image.Image:
        return self._listing.open(self.item(index))

    def redrawn(self, index: int, seed: tuple[int, ...]) -> Example:
        """A new picture of the same item, from a listing that can make them."""
        assert self._listing.redraw is not None
        return self._example(index, self._framing.apply(self._listing.redraw(self.item(index), seed)))

    def _example(self, index: int, pixels: Pixels) -> Example:
        notes = {"aspect": self._aspects[index], "label": self.labels[index], "index": np.int32(index)}
        return self._framing.inputs(pixels, self._room) | notes  # type: ignore[return-value]
