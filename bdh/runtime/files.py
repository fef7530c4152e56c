"""Writing files so that a crash or a second process never leaves a bad one."""

import contextlib
import filecmp
import itertools
import logging
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from etils import epath

from bdh.errors import Error

logger = logging.getLogger(__name__)

_REWRITE_SECONDS = 1.0  # a bucket throttles faster writes to one object
_uploaded: dict[str, float] = {}  # when each object was last written, if that was recent


def is_remote(path: os.PathLike[str] | str) -> bool:
    return "://" in os.fspath(path)


def this_host() -> str:
    return re.sub(r"\W", "-", socket.gethostname(), flags=re.ASCII)[:40]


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
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.{this_host()}.partial")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            try:
                os.replace(draft, target)
            except OSError:
                if not (draft.is_dir() and target.is_dir()):  # else another process has finished the same work
                    raise
        finally:
            remove(draft)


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


def remove(path: Path) -> None:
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
