"""Knowing a text by its content, so that copies of it stay on one side of a split."""

import codecs
import collections
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from bdh.errors import Error
from bdh.language.text.sources import Source
from bdh.runtime.encodings import COMPRESSED, open_bytes
from bdh.runtime.listing import some
from bdh.training.lineage import Extent

logger = logging.getLogger(__name__)

HEAD = 1 << 17  # bytes that are read
_KNOWN_BY = 1 << 15  # of those, beside white space


def key_of(head: bytes) -> str:
    """The same for a copy with other line ends, and for a long text that has grown at its end."""
    bare = head.removeprefix(codecs.BOM_UTF8).translate(None, b" \t\r\n\0").removeprefix(codecs.BOM_UTF16_LE)
    return hashlib.blake2b(bare[:_KNOWN_BY], digest_size=8).hexdigest()


def file_key(path: Path) -> str:
    with open_bytes(path) if path.name.lower().endswith(COMPRESSED) else open(path, "rb") as file:
        return key_of(file.read(HEAD))


def apart(source: Source, extents: Sequence[Extent]) -> Source | None:
    """The source without the copies that put one text on both sides; None if it has none."""
    alike = collections.defaultdict[str, list[int]](list)
    for index, extent in enumerate(extents):
        alike[extent.key] += [index] * (extent.size > 0)
    groups = [group for group in alike.values() if len(group) > 1]
    torn = [
        group
        for group in groups
        if any(extents[i].trained for i in group) and any(extents[i].trained < extents[i].size for i in group)
    ]
    if not torn or (source.config.type == "parallel" and not source.validation):
        return None
    if source.validation:
        dropped = {index for group in torn for index in group if index < len(source.train)}
    else:
        dropped = {index for group in groups for index in sorted(group, key=lambda i: -extents[i].size)[1:]}
    if len(dropped) == len(source.train) or source.config.type == "parallel":
        first, last = (extents[torn[0][end]].name for end in (0, -1))
        raise Error(f"{last} would validate, but it has the text of {first}, which trains; give other validation files")
    logger.warning("Leaving out copies of other files: %s", some([source.train[index] for index in sorted(dropped)]))
    return source._replace(train=[path for index, path in enumerate(source.train) if index not in dropped])
