"""What the loop asks of anything that it trains."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import grain
import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from bdh.core.sharding import weight_spec
from bdh.training.optimizer import default_labels

Variables = Mapping[str, Any]
Artifact = str | np.ndarray


@dataclasses.dataclass(frozen=True)
class Context:
    """The circumstances of one call of a loss.

    Attributes:
        step: batches consumed so far.
        key: a function of (seed, step) in training, and of the batch's number in validation. The
            micro-batches of a step share it; `row_keys` tells their rows apart.
        train: a Python bool.
        rows: (B,) each row's number in the global batch.
        carry: what the last step left for these rows; None in validation.
    """

    step: Array
    key: Array
    train: bool
    rows: Array
    carry: Any = None

    def row_keys(self) -> Array:
        """A key for each row, the same however the batch is split."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.rows)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What a loss returns when a scalar is not enough.

    Attributes:
        loss: the mean over `count` items.
        metrics: more scalar means over the same items.
        count: the items in this batch, such as unpadded tokens; the rows by default.
        carry: for the same rows at the next step. No gradient passes through it.
        updates: new values for collections other than "params", such as "batch_stats".
    """

    loss: Array
    metrics: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    count: Array | int | None = None
    carry: Any = None
    updates: Variables = dataclasses.field(default_factory=dict)


class Task(abc.ABC):
    """Something to train. Define `init`, `loss` and `train_data`; the rest has defaults.

    Attributes:
        spans_batch: true if the loss is not a mean over rows (batch norm, SIGReg, GDPO). The batch
            is then never split into micro-batches.
        width: the model's width, for the noam schedule.
        neuron_groups: into how many pieces the mesh's neuron axis may cut a head.
        unit: what `Outputs.count` counts, for the progress display.
    """

    spans_batch: bool = False
    width: int | None = None
    neuron_groups: int = 1
    unit: str = "items"

    @abc.abstractmethod
    def init(self, key: Array) -> Variables:
        """The initial variables. Those under "params" are trained; all are saved."""

    @abc.abstractmethod
    def loss(self, variables: Variables, batch: Any, context: Context) -> Array | Outputs:
        """A pure function of its arguments; the loop compiles and differentiates it."""

    @abc.abstractmethod
    def train_data(self) -> grain.MapDataset:
        """One epoch of single examples. The loop shuffles and batches them."""

    def valid_data(self) -> grain.MapDataset | None:
        """Held-out examples. A full validation sees each once."""
        return None

    def train_stream(self, seed: int, batch_size: int) -> grain.MapDataset:
        """Endless examples; step s takes those from s·batch_size on."""
        return self.train_data().seed(seed).shuffle().repeat()

    def initial_carry(self, rows: int) -> Any:
        """State passed from step to step: arrays whose first axis is the batch's rows."""
        return None

    def frozen(self) -> Variables:
        """Collections that join the variables in every loss but are never saved, such as a teacher."""
        return {}

    def partition(self, path: tuple[str, ...], shape: tuple[int, ...]) -> PartitionSpec:
        """Where an array of the training state lies on the ("data", "neuron") mesh."""
        if path[0] == "carry":
            return PartitionSpec("data")
        return weight_spec(path[-1]) if len(shape) == 3 else PartitionSpec()

    def optimizer_labels(self, params: Any) -> Any:
        """A label for each parameter: "matrix" (Muon, if chosen), "default", "no_decay" or "frozen"."""
        return default_labels(params)

    def micro_batch_rows(self, device: jax.Device) -> int | None:
        """The most rows that this device should take at once; None for all."""
        return None

    def summarize(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Turns averaged metrics into reported ones, such as a perplexity from a loss."""
        return means

    def artifacts(self, variables: Variables, final: bool) -> Mapping[str, Artifact]:
        """Text, pictures (H, W, 3) or animations (frames, H, W, 3) in [0, 1] to write at a validation."""
        return {}

    def files(self) -> Mapping[str, str]:
        """Text files that belong in the run folder, by name."""
        return {}

    def fingerprint(self) -> str:
        """Identifies the data by content. A run refuses to resume when it changes."""
        return ""
