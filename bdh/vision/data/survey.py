"""Reading a split once: unreadable files are found, and pixels go to a memory-mapped cache if they fit."""

import concurrent.futures
import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bdh.runtime.cache import cache_entry, cache_folder, digest
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import Framing, OwnSize, Pixels, Unreadable
from bdh.vision.data.sources import Listing

logger = logging.getLogger(__name__)

_VERSION = 3  # of the cache; raise it when the same files would give other pixels
_CONTENTS = ("pixels.bin", "aspects.npy", "shapes.npy", "images.json")

T = TypeVar("T")


class Survey(NamedTuple):
    aspects: np.ndarray  # of every item; 0 for an unreadable one
    shapes: np.ndarray  # of the readable ones' pixels
    pixels: np.ndarray | None  # all of them in a row, if they fit the cache
    skipped: list[str]
    content: str  # a digest of the pixels


def in_threads(function: Callable[[Any], T], items: Sequence[Any], group: int) -> Iterator[T | Unreadable]:
    """In order, and in waves, so that memory stays bounded. A thread takes `group` items at a time."""

    def attempt(item: Any) -> T | Unreadable:
        try:
            return function(item)
        except Unreadable as problem:
            return problem

    def some(first: int) -> list[T | Unreadable]:
        return [attempt(item) for item in items[first : first + group]]

    threads, firsts = min(os.cpu_count() or 1, 32), range(0, len(items), group)
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for wave in range(0, len(firsts), 2 * threads):
            for results in pool.map(some, firsts[wave : wave + 2 * threads]):
                yield from results


def decoded(listing: Listing, item: Any, framing: Framing | OwnSize, reduced: bool) -> tuple[Pixels, float]:
    """The pixels, and the picture's width over its height."""
    small = reduced and listing.files and isinstance(framing, Framing)
    image = listing.open(item, least_side=framing.least_side) if small else listing.open(item)  # type: ignore[union-attr]
    return framing.apply(image), image.width / image.height


def survey(listing: Listing, framing: Framing | OwnSize, config: ImagesConfig) -> Survey:
    budget = config.max_cache_gb * 1e9
    if isinstance(framing, Framing):
        budget = math.inf if len(listing.items) * framing.size**2 * framing.channels <= budget else 0
    name = digest([_VERSION, listing.name, framing, budget, config.quick_start])
    family = cache_folder(config.cache_dir) / "images" / name
    with cache_entry(family, listing.version, _CONTENTS) as draft:
        if draft is not None:
            logger.info("Reading %d images", len(listing.items))
            group = 64 if isinstance(framing, Framing) else 4
            read = in_threads(lambda item: decoded(listing, item, framing, config.quick_start), listing.items, group)
            _write(draft, read, budget)
    folder = family / listing.version
    shapes, notes = np.load(folder / "shapes.npy"), json.loads((folder / "images.json").read_bytes())
    cached = len(shapes) and shapes.prod(1).sum() <= budget
    pixels = np.asarray(np.memmap(folder / "pixels.bin", np.uint8, "r")) if cached else None
    return Survey(np.load(folder / "aspects.npy"), shapes, pixels, notes["skipped"], notes["content"])


def _write(folder: Path, results: Iterator[tuple[Pixels, float] | Unreadable], budget: float) -> None:
    aspects, shapes, skipped, content, total = [], [], [], hashlib.blake2b(digest_size=16), 0
    with (folder / "pixels.bin").open("wb") as file:
        for result in results:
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
