"""Keeping two processes from the same work."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from bdh.runtime.files import writing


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
