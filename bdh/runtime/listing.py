"""Finding a user's files, and what their names say."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

_STRAYS = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}

_SPLITS = ("train(ing)?", "val(id|idation)?", "dev|eval(uation)?|h[eo]ldout", "test(ing)?")
TRAIN, VALID, DEV, TEST = range(len(_SPLITS))  # in the order of preference for validation
MAY_NAME_SPLIT = re.compile("train|val|dev|ld.?out|test", re.IGNORECASE)


def is_stray(name: str) -> bool:
    """Whether a file or folder is one that an operating system or an editor left behind."""
    return name.startswith(".") or name.lower() in _STRAYS


def files_under(folder: Path) -> list[Path]:
    """All files below a folder, strays left out, in an order that no locale or file system changes."""
    found: list[Path] = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name for name in folders if not is_stray(name) and os.path.realpath(os.path.join(parent, name)) not in seen
        ]
        found += [Path(parent, name) for name in names if not is_stray(name)]
    return sorted(found, key=lambda path: path.parts)


def some(items: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(str, items[:most])) + f", and {len(items) - most:,} more" * (len(items) > most)


def words_of(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


@functools.lru_cache(maxsize=4096)
def split_named(name: str, loosely: bool = False) -> int | None:
    """Which split a name stands for. Loosely, it may have other words, as seg_train has."""
    words = words_of(name) if loosely else ["".join(words_of(name))]
    patterns = enumerate(f"({pattern})(set|data|images)?" for pattern in _SPLITS)
    return next((split for split, pattern in patterns if any(re.fullmatch(pattern, word) for word in words)), None)
