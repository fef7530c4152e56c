"""Reading a split once: unreadable files are found, and pixels go to a memory-mapped cache if they fit."""

import concurrent.futures
import hashlib
import json
import logging
import os
from pathlib import Path

import numpy as np

from bdh.errors import Error
from bdh.storage.files import cache_entry, cache_folder, digest
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import Framing, Unreadable
from bdh.vision.data.sources import Listing

logger = logging.getLogger(__name__)

_VERSION = 1  # of the cache; raise it when the same files would give other pixels
_CONTENTS = ("pixels.bin", "aspects.npy", "images.json")
_GROUP = 64  # images that a thread decodes at a time
_NAMED_SKIPS = 100

Example = dict[str, np.ndarray]


class Images:
    """A split's readable images: a sequence of {image (S, S, C) uint8, aspect, label, index}.

    Attributes:
        skipped: why each other file was left out.
        fingerprint: of the pixels and the labels.
    """

    def __init__(self, listing: Listing, framing: Framing, config: ImagesConfig) -> None:
        self._listing, self._framing = listing, framing
        shape = (framing.size, framing.size, framing.channels)
        cached = len(listing.items) * int(np.prod(shape)) <= config.max_cache_gb * 1e9
        family = cache_folder(config.cache_dir) / "images" / digest([_VERSION, listing.name, framing, cached])
        with cache_entry(family, listing.version, _CONTENTS) as draft:
            if draft is not None:
                logger.info("Reading %d images", len(listing.items))
                self._survey(draft, cached)
        folder = family / listing.version
        notes, aspects = json.loads((folder / "images.json").read_bytes()), np.load(folder / "aspects.npy")
        self._kept = np.flatnonzero(aspects)
        self._aspects, self.labels = aspects[self._kept], listing.labels[self._kept].astype(np.int32)
        self.skipped: list[str] = notes["skipped"]
        self.fingerprint = digest([notes["content"], self.labels.tolist()])
        if not len(self):
            raise Error(f"none of the {len(listing.items)} images can be read, such as {self.skipped[0]}")
        self._pixels = (
            np.asarray(np.memmap(folder / "pixels.bin", np.uint8, "r")).reshape(-1, *shape) if cached else None
        )

    def _read(self, first: int) -> list[tuple[np.ndarray, float] | Unreadable]:
        results: list[tuple[np.ndarray, float] | Unreadable] = []
        for item in self._listing.items[first : first + _GROUP]:
            try:
                image = self._listing.open(item)
                results.append((self._framing.apply(image), image.width / image.height))
            except Unreadable as problem:
                results.append(problem)
        return results

    def _survey(self, folder: Path, keep_pixels: bool) -> None:
        aspects, skipped, content = [], [], hashlib.blake2b(digest_size=16)
        threads, firsts = min(os.cpu_count() or 1, 32), range(0, len(self._listing.items), _GROUP)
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
                    file.write(data if keep_pixels else b"")
                    aspects.append(result[1])
        np.save(folder / "aspects.npy", np.array(aspects, np.float32))
        (folder / "images.json").write_text(json.dumps({"skipped": skipped, "content": content.hexdigest()}))

    def warn_of_skips(self, split: str) -> None:
        for problem in self.skipped[:_NAMED_SKIPS]:
            logger.warning("Skipping %s", problem)
        if self.skipped:
            logger.warning("Skipped %d unreadable %s images; %d remain", len(self.skipped), split, len(self))

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Example:
        if self._pixels is not None:
            return self._example(index, self._pixels[index])
        for other in (index + step for step in range(_GROUP)):
            try:
                image = self._listing.open(self._listing.items[self._kept[other % len(self)]])
                return self._example(other % len(self), self._framing.apply(image))
            except Unreadable as problem:
                logger.warning("Taking the next image for one that has become unreadable: %s", problem)
        raise Error(f"{_GROUP} images in a row have become unreadable; is the folder still there?")

    def _example(self, index: int, pixels: np.ndarray) -> Example:
        return {"image": pixels, "aspect": self._aspects[index], "label": self.labels[index], "index": np.int32(index)}  # type: ignore[dict-item]
