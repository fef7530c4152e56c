"""What the loop emits, and the sinks' side of it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bdh.training.task import Artifact

Record = dict[str, Any]  # a line of metrics.jsonl


@dataclasses.dataclass(frozen=True)
class Start:
    """A run or a stand-alone evaluation begins, at `step` of `total_steps`."""

    description: str
    step: int
    total_steps: int
    unit: str


@dataclasses.dataclass(frozen=True)
class Item:
    """A batch is done.

    Attributes:
        split: "train", "valid", or "eval" in a stand-alone evaluation.
        step: training batches consumed.
        epoch: the training epoch, from 1.
        index: this batch's number in its pass over the data, from 1 to `batches`.
        metrics: still on the device when emitted, numbers by the time a sink sees them.
    """

    split: str
    step: int
    epoch: int
    index: int
    batches: int
    metrics: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class EpochEnd:
    """A pass over a split is complete."""

    split: str
    step: int
    epoch: int


@dataclasses.dataclass(frozen=True)
class Artifacts:
    step: int
    contents: Mapping[str, Artifact]


@dataclasses.dataclass(frozen=True)
class End:
    """The loop has stopped, for `reason`, having spent `data_share` of its time waiting for batches."""

    step: int
    reason: str
    data_share: float = 0.0


Event = Start | Item | EpochEnd | Artifacts | End


class Sink:
    """Receives a run's progress, in order, on a background thread. Override what you need.

    An exception raised here stops the run and reaches the caller of `bdh.train`.
    """

    def on_start(self, event: Start) -> None:
        """Called once, first."""

    def on_item(self, event: Item) -> None:
        """Called for every training and validation batch."""

    def on_record(self, record: Record) -> None:
        """Called for every line of metrics.jsonl."""

    def on_artifact(self, step: int, name: str, value: Artifact) -> None:
        """Called for every sample text, picture and animation."""

    def on_end(self, event: End) -> None:
        """Called once, last, also when the run is interrupted or fails."""
