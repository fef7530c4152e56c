"""What the loop emits, and the sinks' side of it."""

import dataclasses
from collections.abc import Mapping

from jax import Array
from jaxtyping import Shaped

from bdh.json_types import Json
from bdh.training.task import Artifact

Record = dict[str, Json]  # a line of metrics.jsonl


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
        part: its name, where the validation data have several.
    """

    split: str
    step: int
    epoch: int
    index: int
    batches: int
    metrics: Mapping[str, Shaped[Array, ""] | float]
    part: str = ""


@dataclasses.dataclass(frozen=True)
class EpochEnd:
    """A pass over a split is complete."""

    split: str
    step: int
    epoch: int
    parts: Mapping[str, float] = dataclasses.field(default_factory=dict)  # each one's weight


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

    An exception raised here stops the run, which saves first, and then reaches the caller of `bdh.train`.

    Example:
        >>> import bdh
        >>> class Losses(bdh.Sink):
        ...     def __init__(self):
        ...         self.by_step = {}
        ...     def on_record(self, record):
        ...         if record["split"] == "valid":
        ...             self.by_step[record["step"]] = record["loss"]
        >>> losses = Losses()  # bdh.train(config, sinks=[losses]) then makes calls such as this one
        >>> losses.on_record({"step": 100, "split": "valid", "epoch": 1, "loss": 2.5})
        >>> losses.by_step
        {100: 2.5}
    """

    def on_start(self, event: Start) -> None:
        """Called once, first.

        Args:
            event: has the run's `description`, the `step` that it starts from, `total_steps`, and the `unit` counted.
        """

    def on_item(self, event: Item) -> None:
        """Called for every training and validation batch.

        Args:
            event: has the batch's `split`, `step`, `epoch`, `index` among `batches`, and `metrics` as numbers.
        """

    def on_record(self, record: Record) -> None:
        """Called for every line of metrics.jsonl.

        Args:
            record: "step", "split", "epoch", "loss" and the task's metrics. One that is not finite is None.
        """

    def on_artifact(self, step: int, name: str, value: Artifact) -> None:
        """Called for every sample text, picture and animation.

        Args:
            step: training batches consumed.
            name: the task's name for it.
            value: a string, a picture (H, W, 3) or an animation (frames, H, W, 3), in [0, 1].
        """

    def on_end(self, event: End) -> None:
        """Called once, last, also when the run is interrupted or fails.

        Args:
            event: has the last `step`, the `reason` for stopping, and the `data_share` of time spent waiting.
        """
