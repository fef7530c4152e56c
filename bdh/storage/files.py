"""Writing files so that a crash or a second process never leaves a bad one."""

import contextlib
import filecmp
import hashlib
import itertools
import json
import logging
import math
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import platformdirs.unix
from etils import epath

from bdh.errors import Error

logger = logging.getLogger(__name__)

_STRAYS = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}
_BLOCK, _CHECKED_BYTES = 1 << 20, 1 << 28
_REWRITE_SECONDS = 1.0  # a bucket throttles faster writes to one object
_uploaded: dict[str, float] = {}  # when each object was last written, if that was recent


def cache_folder(chosen: str | None = None) -> Path:
    """`chosen`, else $BDH_CACHE_DIR, else bdh/ in the user's cache folder by Linux's rule, on any system."""
    default = platformdirs.unix.Unix("bdh").user_cache_path
    return Path(chosen or os.environ.get("BDH_CACHE_DIR") or default).expanduser()


def is_remote(path: os.PathLike[str] | str) -> bool:
    return "://" in os.fspath(path)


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


def digest(value: Any) -> str:
    """A short name for a JSON-like value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def stamp(paths: Sequence[Path]) -> str:
    """Changes whenever one of the files does, without reading them."""
    stats = [path.stat() for path in paths]
    return digest([list(paths), [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]])


@contextlib.contextmanager
def writing(path: os.PathLike[str] | str) -> Iterator[None]:
    """Turns a full disk, a read-only folder and the like into an `Error` that names the place."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot write to {path}: {error.strerror or error}; free some space or choose another folder"
        ) from error


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Gives a hidden path to build a file or a folder at, and moves it to `target` on success."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            if not (draft.is_dir() and target.is_dir()):  # else another process has finished the same work
                os.replace(draft, target)
        finally:
            _remove(draft)


def move_aside(path: Path) -> None:
    """To the first free name of name.old-1.suffix, name.old-2.suffix, …"""
    names = (path.with_stem(f"{path.stem}.old-{number}") for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    with writing(aside):
        path.rename(aside)
    logger.warning("%s existed, and is now %s", path, aside.name)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """As `staged`, for a file that the user has named. Another one of that name is moved aside."""
    if target.is_dir():
        raise Error(f"{target} is a folder; name a file")
    with staged(target) as draft:
        yield draft
        if target.exists() and not filecmp.cmp(draft, target, shallow=False):
            move_aside(target)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _upload(url: str, data: bytes) -> None:
    for name, moment in list(_uploaded.items()):
        if (left := moment + _REWRITE_SECONDS - time.monotonic()) <= 0:
            _uploaded.pop(name, None)
        elif name == url:
            time.sleep(left)
    with writing(url):
        epath.Path(url).write_bytes(data)
    _uploaded[url] = time.monotonic()


def write_atomically(path: os.PathLike[str] | str, data: bytes | str | Iterable[bytes]) -> None:
    pieces = [data.encode()] if isinstance(data, str) else [data] if isinstance(data, bytes) else data
    if is_remote(path):  # an object in a bucket appears whole or not at all
        _upload(os.fspath(path), b"".join(pieces))
        return
    with staged(Path(path)) as draft, draft.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Holds a lock that dies with its process. Yields False on a file system without locks.

    Raises TimeoutError if the lock is taken and `wait` is false.
    """
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    # A soft lock would outlive a job that is killed, and keep it from resuming on another host.
    lock = filelock.FileLock(path, blocking=wait, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise
    except OSError:
        pass
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _seal(path: Path) -> list[int]:
    """Its size and checksum. Of a large file the checksum covers a sample, and its time of change counts too."""
    stat, checksum = path.stat(), 0
    stride = _BLOCK * max(1, math.ceil(stat.st_size / _CHECKED_BYTES))
    with path.open("rb") as file:
        for offset in range(0, stat.st_size, stride):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_BLOCK), checksum)
    return [stat.st_size, checksum, int(stat.st_mtime) * (stride > _BLOCK)]


@contextlib.contextmanager
def cache_entry(family: Path, version: str, contents: Sequence[str]) -> Iterator[Path | None]:
    """Yields an empty folder to fill, which becomes `family/version`, or None if that is already whole.

    Other versions in the family, and what killed processes left, are removed.
    """
    target = family / version

    def whole() -> bool:
        try:
            seals = json.loads((target / "seals.json").read_bytes())
            return all(_seal(target / name) == seals[name] for name in contents)
        except (OSError, ValueError, KeyError):
            return False

    if whole():
        yield None
        return
    with locked(family / ".lock") as alone:
        if whole():
            yield None
            return
        for stale in family.iterdir() if alone else [target]:
            if stale.name != ".lock":
                _remove(stale)
        with staged(target) as draft:
            draft.mkdir()
            yield draft
            (draft / "seals.json").write_text(json.dumps({name: _seal(draft / name) for name in contents}))
