"""Finding a user's files."""

import os
from pathlib import Path

_STRAYS = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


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
