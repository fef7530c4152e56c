"""On which side of a split each image is. Its content decides, so copies stay together and no other file moves it."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from bdh.runtime.cache import cache_entry

_PART = 1 << 16  # bytes of a large file's beginning, middle and end that it is known by
_FEW = 8  # images


def _key(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            starts = (0, size // 2, size - _PART) if size > 3 * _PART else range(0, size, _PART)
            content = b"".join(os.pread(file.fileno(), _PART, start) for start in starts) + b"%d" % size
    except OSError:  # it is skipped when it is read
        content = os.fsencode(path.name)
    return hashlib.sha256(content).hexdigest()[:16]


def keys_of(files: Sequence[Path], family: Path, version: str) -> list[str]:
    with cache_entry(family, version, ["keys.json"]) as draft:
        if draft is not None:
            (draft / "keys.json").write_text(json.dumps(list(map(_key, files))))
    return json.loads((family / version / "keys.json").read_bytes())


def _members(labels: Int[np.ndarray, " n"]) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def by_content(
    keys: Sequence[str], labels: Int[np.ndarray, " n"], ratio: float, trained: Collection[str]
) -> Bool[np.ndarray, " n"]:
    """Which train. Each key is a draw from [0, 1). A class has an image on each side, if two of its images differ."""
    distinct, inverse = np.unique(np.array(keys), return_inverse=True)
    draws = np.array([-1 if key in trained else int(key, 16) / 16 ** len(key) for key in distinct.tolist()])
    trains = draws < ratio
    for members in (np.unique(inverse[each]) for each in _members(labels)):
        lowest, highest = members[draws[members].argmin()], members[draws[members].argmax()]
        trains[highest] &= len(members) == 1 or draws[highest] < 0
        trains[lowest] = True
    return trains[inverse]


def ranks(labels: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Each image's place in a fixed shuffle of its class."""
    places = np.zeros(len(labels), int)
    for members in _members(labels):  # a stream that NumPy keeps fixed
        places[members] = np.random.RandomState(labels[members[0]]).permutation(len(members))
    return places


def by_place(labels: Int[np.ndarray, " n"], ratio: float) -> Bool[np.ndarray, " n"]:
    """Which train, in a run that keeps the first rules."""
    return ranks(labels) < np.maximum(np.floor(np.bincount(labels)[labels] * ratio + 1e-9), 1)


def with_readable_sides(
    trains: Bool[np.ndarray, " n"], labels: Int[np.ndarray, " n"], is_readable: Callable[[int], bool]
) -> Bool[np.ndarray, " n"]:
    """Where a class's few validation or training images are all unreadable, it takes one from the other side."""
    trains, readable = trains.copy(), functools.cache(is_readable)
    for members in _members(labels):
        for side, spare in ((True, 1), (False, 2)):
            own, other = members[trains[members] == side], members[trains[members] != side]
            if 0 < len(own) <= _FEW and not any(map(readable, own)):
                donors = list(itertools.islice(filter(readable, other[::-1]), spare))
                trains[donors[: len(donors) == spare]] = side
    return trains
