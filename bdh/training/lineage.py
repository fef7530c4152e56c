"""What a model has trained on, by content, so that none of it validates that model or one made from it."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from bdh.runtime.cache import digest

FILE = "data.json"
RULES = 2

_SLACK = 0.01  # of the validation split. Other reading options move a cut within a file by about this much.


class Extent(NamedTuple):
    """One file of a data set. Its beginning trains, and its rest validates."""

    name: str
    key: str  # of its content
    size: int  # as read: its characters, or 1 for an image
    trained: int
    capped: bool = False  # whether the file may go on beyond what was read
    idle: bool = False  # whether nothing reads its beginning, as in a mixture's part of weight 0


@dataclasses.dataclass(frozen=True)
class Lineage:
    """What a run's data.json holds.

    Attributes:
        trained: for each file's key, the share and the size of the beginning that this run or a parent trained on.
        complete: false if the weights have also trained on data of which there is no record.
        fingerprint: of the data that they last trained with.
        held_out: tells validation splits apart, whatever the tokenizer or the image size.
        rules: by which those data were read and split. A run keeps its own; see docs/training.md.
    """

    trained: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict, repr=False)
    complete: bool = True
    fingerprint: str | None = None
    held_out: str | None = None
    rules: int = RULES

    def to_json(self) -> str:
        return json.dumps(vars(self)) + "\n"

    def joined(self, trained: Iterable[tuple[str, Sequence[float]]]) -> "Lineage":
        union = dict(self.trained)
        for key, (share, size) in trained:
            union[key] = [max(share, union[key][0]), max(size, union[key][1])] if key in union else [share, size]
        return dataclasses.replace(self, trained=union)

    def after(self, extents: Sequence[Extent], fingerprint: str) -> "Lineage":
        """Once the weights have trained with these files."""
        held_out = digest([each[1:4] for each in extents if each.trained < each.size]) if extents else fingerprint
        read = (each for each in extents if each.trained and not each.idle)
        own = ((each.key, (each.trained / each.size, each.trained)) for each in read)
        return dataclasses.replace(self.joined(own), fingerprint=fingerprint, held_out=held_out)

    def leaks(self, extents: Sequence[Extent]) -> list[str]:
        """The names of the files whose validating part the weights have trained on."""
        slack, names = _SLACK * sum(each.size - each.trained for each in extents), []
        for each in (each for each in extents if each.key in self.trained and each.trained < each.size):
            share, size = self.trained[each.key]
            reach = max(share * each.size, size * each.capped)
            if not each.trained or reach - each.trained > slack + 1:
                names.append(each.name)
        return names
