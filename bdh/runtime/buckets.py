"""Where a bucket or a network's disk differs from a local one: its listings, and files that grow."""

import contextlib
import os
import time
import weakref

from etils import epath
from etils.epath import backend

from bdh.runtime.files import is_remote, write_atomically, writing

_UPLOAD_SECONDS = 10
_NFS_SECONDS = 65  # by default a client trusts what it knows of a folder for up to 60


def forget_listings(path: epath.Path) -> None:
    """gcsfs answers from its earlier listings for ever, and so misses what anyone else writes or deletes."""
    if is_remote(path):
        backend.fsspec_backend.fs(path).invalidate_cache()


def entries(folder: epath.Path) -> list[epath.Path]:
    """What a folder holds now. A missing one holds nothing."""
    forget_listings(folder)
    try:
        found = list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    finally:
        forget_listings(folder)
    # A folder made in the console is an empty object, "name/", which gcsfs lists as if it were "name/name".
    return [entry for entry in found if not is_remote(folder) or entry.name != folder.name or entry.exists()]


def appears(path: epath.Path) -> bool:
    """Whether a file that another host has made can be seen here.

    NFS remembers that a name was missing until it looks at the folder again, which listing makes it do.
    """
    for _ in range(_NFS_SECONDS):
        for folder in () if is_remote(path) else reversed(path.parents):
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                next(listing, None)
        forget_listings(path)
        if path.exists():
            return True
        time.sleep(1)
    return False


class Log:
    """A file that grows. A bucket cannot append and limits rewrites, so there additions must be `batched`."""

    def __init__(self, path: epath.Path, batched: bool) -> None:
        self.path, self._batched = path, batched
        self._waiting = bytearray()
        self._uploaded = time.monotonic()
        _logs.add(self)

    def append(self, data: bytes) -> None:
        if self._batched:
            self._waiting += data
            self.flush_if_due()
        else:
            with writing(self.path), self.path.open("ab") as file:
                file.write(data)

    def flush_if_due(self) -> None:
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        # Taken first: after a failure, a later run in this process must not upload a dead run's lines.
        data, self._waiting = bytes(self._waiting), bytearray()
        with writing(self.path):
            write_atomically(self.path, (self.path.read_bytes() if self.path.exists() else b"") + data)
        self._uploaded = time.monotonic()


_logs: weakref.WeakSet[Log] = weakref.WeakSet()


def flush_logs(folder: epath.Path) -> None:
    """Uploads what the logs in `folder` hold back. No other thread may be adding to them."""
    for log in list(_logs):
        if log.path.parent == folder:
            log.flush()
