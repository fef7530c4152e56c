"""Keeping two processes from the same work.

A file lock may hold on one machine only, as on NFS with `nolock` and some FUSE mounts, and nothing tells when that is
so. So a lock is taken as proof only about the processes of this machine.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
from etils import epath

from bdh.runtime.buckets import forget_listings
from bdh.runtime.files import is_remote, this_host, writing

logger = logging.getLogger(__name__)

FILES = {".lock", ".owner"}  # of a claimed folder
_BEAT_SECONDS, _SILENT_BEATS = 5.0, 6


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


@contextlib.contextmanager
def claimed(folder: epath.Path) -> Iterator[None]:
    """Raises TimeoutError if a living process, on any machine, has the folder.

    The owner keeps rewriting a file. Others watch it change, so that no two clocks are compared.
    """
    owner, ended = folder / ".owner", threading.Event()

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # the run's own writes say what is wrong with the disk or the bucket
                owner.write_text(_signature())

    with contextlib.nullcontext(False) if is_remote(folder) else locked(Path(folder, ".lock"), wait=False) as alone:
        if (found := _read(owner)) is not None and not (alone and found.startswith(f"{this_host()} ")):
            _outlast(owner, found)
        if is_remote(folder):
            time.sleep(1)  # a bucket takes one write of a name a second, and the last owner may just have made one
        with writing(folder):
            owner.write_text(_signature())
        (heart := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            heart.join()
            with contextlib.suppress(Exception):
                owner.unlink()


def _signature() -> str:
    return f"{this_host()} {time.time_ns()}"


def _read(owner: epath.Path) -> str | None:
    forget_listings(owner)
    try:
        return owner.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return None


def _outlast(owner: epath.Path, found: str) -> None:
    logger.info(
        "Waiting up to %d s to see whether the last run in %s lives", _BEAT_SECONDS * _SILENT_BEATS, owner.parent
    )
    for _ in range(5 * _SILENT_BEATS):
        time.sleep(_BEAT_SECONDS / 5)
        if (now := _read(owner)) is None:
            return
        if now != found:
            raise TimeoutError
