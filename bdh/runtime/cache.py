"""The cache folder, and entries in it that are made once and checked before each use."""

import contextlib
import hashlib
import json
import math
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import platformdirs.unix

from bdh.logs import log, recorded_warnings
from bdh.runtime.files import remove, staged, this_host
from bdh.runtime.locks import locked

_BLOCK, _CHECKED_BYTES = 1 << 20, 1 << 28


def cache_folder(chosen: str | None = None) -> Path:
    """`chosen`, else $BDH_CACHE_DIR, else bdh/ in the user's cache folder by Linux's rule, on any system."""
    default = platformdirs.unix.Unix("bdh").user_cache_path
    return Path(chosen or os.environ.get("BDH_CACHE_DIR") or default).expanduser()


def digest(value: Any) -> str:
    """A short name for a JSON-like value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def stamp(paths: Sequence[Path]) -> str:
    """Changes whenever one of the files does, without reading them."""
    stats = [path.stat() for path in paths]
    return digest([list(paths), [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]])


def _seal(path: Path) -> list[int]:
    """Its size and checksum. Of a large file the checksum covers a sample, and its time of change counts too."""
    stat, checksum = path.stat(), 0
    stride = _BLOCK * max(1, math.ceil(stat.st_size / _CHECKED_BYTES))
    with path.open("rb") as file:
        for offset in range(0, stat.st_size, stride):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_BLOCK), checksum)
    return [stat.st_size, checksum, int(stat.st_mtime) * (stride > _BLOCK)]


def _warnings_if_whole(entry: Path, contents: Sequence[str]) -> list[str] | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        seals = json.loads((entry / "seals.json").read_bytes())
        if all(_seal(entry / name) == seals[name] for name in contents):
            return seals.get("warnings", [])
    return None


def _is_dead(draft: Path, alone: bool) -> bool:
    """The lock speaks only for this machine, so another's draft must have lain for a day."""
    if alone and draft.name.endswith(f".{this_host()}.partial"):
        return True
    with contextlib.suppress(OSError):
        return time.time() - max(path.stat().st_mtime for path in (draft, *draft.rglob("*"))) > 86400
    return False


@contextlib.contextmanager
def cache_entry(family: Path, version: str, contents: Sequence[str]) -> Iterator[Path | None]:
    """Yields an empty folder to fill, which becomes `family/version`, or None if that is already whole.

    Other versions in the family, and what killed processes left, are removed. The warnings that were logged while an
    entry was made, such as of skipped records, are logged again at each use.
    """
    target = family / version

    def found() -> bool:
        for message in (warnings := _warnings_if_whole(target, contents)) or ():
            log(message)
        return warnings is not None

    if found():
        yield None
        return
    with locked(family / ".lock") as alone:
        if found():
            yield None
            return
        for entry in family.iterdir():
            if _is_dead(entry, alone) if entry.suffix == ".partial" else entry.name not in (".lock", version):
                remove(entry)
        with staged(target) as draft:
            draft.mkdir()
            with recorded_warnings() as warnings:
                yield draft
            seals = {name: _seal(draft / name) for name in contents}
            (draft / "seals.json").write_text(json.dumps(seals | {"warnings": list(dict.fromkeys(warnings))}))
            if target.exists() and _warnings_if_whole(target, contents) is None:  # else another host has made it
                remove(target)
