"""What the loop asks of anything that it trains."""

import abc
import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import grain
import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Float, Int, Key, PyTree

from bdh.errors import Error
from bdh.layer import roles
from bdh.layer.losses import added_losses
from bdh.training.lineage import Extent
from bdh.training.optimizer import path_names

Variables = Mapping[str, PyTree]
Artifact = str | np.ndarray

_FIXED = ("params", "constants", "teacher", "edits")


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

    Example:
        >>> context = Context(step=0, key=jax.random.key(0), train=True, rows=np.arange(4))
        >>> context.row_keys().shape
        (4,)
    """

    step: Int[Array, ""]
    key: Key[Array, ""]
    train: bool
    rows: Int[Array, " B"]
    carry: PyTree = None

    def row_keys(self) -> Key[Array, " B"]:
        """Randomness that is the same however the batch is split.

        Returns:
            A key for each row.
        """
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

    Example:
        >>> errors = np.array([1.0, 3.0])
        >>> Outputs(np.square(errors).mean(), {"worst": errors.max()}).metrics["worst"].item()
        3.0
    """

    loss: Float[Array, ""]
    metrics: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    count: Array | int | None = None
    carry: PyTree = None
    updates: Variables = dataclasses.field(default_factory=dict)


def with_added_losses(outputs: Outputs, changed: Variables) -> Outputs:
    """With the losses that blocks have added in the loss and among the metrics, and the other `changed` collections."""
    added = added_losses(changed)
    if taken := added.keys() & {*outputs.metrics, "epoch", "grad_norm", "learning_rate", "skipped", "streak", "bytes"}:
        raise Error(f"add_loss needs another name than {min(taken)}, which the log has already")
    updates = {name: each for name, each in changed.items() if name not in ("losses", "intermediates")}
    loss = functools.reduce(operator.add, added.values(), outputs.loss)
    return dataclasses.replace(outputs, loss=loss, metrics={**outputs.metrics, **added}, updates=updates)


def describe(kind: str, variables: Variables, step: int) -> str:
    """How a loaded model prints."""
    size = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    return f"<{kind} model of {size:,} parameters, at step {step:,}>"


def changing(variables: Variables, context: Context) -> list[str]:
    """The collections that a step may change in a model of ours."""
    return ["losses", *(name for name in variables if name not in _FIXED)] if context.train else []


class Part(NamedTuple):
    """Of the validation data."""

    examples: grain.MapDataset
    weight: float = 1.0


class Task(abc.ABC):
    """Something to train. Define `init`, `loss` and `train_data`; the rest has defaults.

    Attributes:
        spans_batch: true if the loss is not a mean over rows (batch norm, SIGReg, GDPO). The batch
            is then never split into micro-batches.
        width: the model's width, for the noam schedule.
        neuron_groups: into how many pieces the mesh's neuron axis may cut a head.
        unit: what `Outputs.count` counts, for the progress display.

    Example:
        >>> import bdh
        >>> class Mean(bdh.Task):
        ...     def init(self, key):
        ...         return {"params": {"guess": jax.numpy.zeros(())}}
        ...     def loss(self, variables, batch, context):
        ...         return jax.numpy.square(variables["params"]["guess"] - batch).mean()
        ...     def train_data(self):
        ...         return grain.MapDataset.source(np.ones(24, np.float32))
        >>> config = bdh.load_config({"training.max_iters": 100, "optimizer.learning_rate": 0.1})
        >>> round(float(bdh.train(config, task=Mean()).state.params["guess"]))  # doctest: +ELLIPSIS
        <BLANKLINE>
        ...1
    """

    spans_batch: bool = False
    width: int | None = None
    neuron_groups: int = 1
    unit: str = "items"
    _undeclared_role: roles.Role = "default"
    _fits_itself_to_memory = False  # whether an accelerator's micro-batches are sized by an estimate
    _draws_on_device = False  # whether `artifacts` takes device arrays
    _tokens_a_row: int | None = None  # of a language task
    _size_options: tuple[str, ...] = ()  # the config keys that decide how much memory a row needs

    @abc.abstractmethod
    def init(self, key: Key[Array, ""]) -> Variables:
        """Makes the model's variables.

        Args:
            key: a function of the run's seed.

        Returns:
            Collections by name. Those under "params" are trained; all are saved.
        """

    @abc.abstractmethod
    def loss(self, variables: Variables, batch: PyTree, context: Context) -> Float[Array, ""] | Outputs:
        """A pure function of its arguments; the loop compiles and differentiates it.

        Args:
            variables: the present ones, with those of `frozen`.
            batch: examples, stacked along a first axis.
            context: the step, a key, and whether this is training.

        Returns:
            The mean loss, alone or in `Outputs`.
        """

    @abc.abstractmethod
    def train_data(self) -> grain.MapDataset:
        """What to train on.

        Returns:
            One epoch of single examples. The loop shuffles and batches them.
        """

    def valid_data(self) -> grain.MapDataset | Mapping[str, grain.MapDataset] | None:
        """What to validate on.

        Returns:
            Held-out examples, each of which a full validation sees once; or None. Several sets by name are each
            logged as `NAME/loss`, and `loss` is the mean of those.
        """
        return None

    def train_stream(self, seed: int, batch_size: int) -> grain.MapDataset:
        """The order of the training examples.

        Args:
            seed: the run's.
            batch_size: rows a step.

        Returns:
            Endless examples; step s takes those from s·batch_size on.
        """
        return self.train_data().seed(seed).shuffle().repeat()

    def initial_carry(self, rows: int) -> PyTree:
        """State that is passed from step to step.

        Args:
            rows: the batch size.

        Returns:
            Arrays whose first axis is the batch's rows, or None.
        """
        return None

    def frozen(self) -> Variables:
        """Variables that are neither trained nor saved, such as a teacher.

        Returns:
            Collections that join the others in every loss.
        """
        return {}

    def partition(self, path: tuple[str, ...], shape: tuple[int, ...]) -> PartitionSpec:
        """Where an array of the training state lies on the ("data", "neuron") mesh.

        Args:
            path: the keys that lead to it, from "variables", "optimizer" or "carry" on.
            shape: its shape.

        Returns:
            Its axes. By default the carry is split by row, and the layer's parameters by neuron.
        """
        return PartitionSpec("data") if path[0] == "carry" else self._declaration(path, shape).spec

    def optimizer_labels(self, params: PyTree) -> PyTree:
        """How each parameter is optimized. By default, as it was declared with `bdh.param`.

        Args:
            params: the trained arrays.

        Returns:
            The same tree, of "matrix" (Muon, if chosen), "default", "no_decay" or "frozen".
        """
        return jax.tree.map_with_path(lambda path, leaf: self._declaration(path_names(path), leaf.shape).role, params)

    @functools.cached_property
    def _declarations(self) -> roles.Declarations:
        return roles.declared_by(self.init)

    def _declaration(self, path: tuple[str, ...], shape: tuple[int, ...]) -> roles.Declaration:
        return self._declarations.lookup(path, shape) or roles.Declaration(self._undeclared_role)

    def micro_batch_rows(self, device: jax.Device) -> int | None:
        """Limits a step's memory, by accumulating gradients.

        Args:
            device: one of the run's.

        Returns:
            The most rows that it should take at once; None for all.
        """
        return None

    def summarize(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Turns averaged metrics into reported ones, such as a perplexity from a loss.

        Args:
            means: the loss and the metrics, over a step, an epoch or a validation.

        Returns:
            What its line of metrics.jsonl is to hold.
        """
        return means

    def artifacts(self, variables: Variables, final: bool) -> Mapping[str, Artifact]:
        """What to write into samples/ at a validation.

        Args:
            variables: the present ones.
            final: whether this is the run's last validation.

        Returns:
            Text, pictures (H, W, 3) or animations (frames, H, W, 3) in [0, 1], by name.
        """
        return {}

    def _transferable(self, stored: Variables, wanted: Variables, classes: Sequence[str]) -> Variables | None:
        """What suits this model of `training.init_from`, which has those classes. None means all, or an error."""
        return None

    def _extents(self) -> Sequence[Extent]:
        """The files that it reads."""
        return ()

    def _validation_parts(self) -> dict[str, Part]:
        """The sets that have examples. A single one has no name."""
        data = self.valid_data()
        return {name: Part(each) for name, each in (data if isinstance(data, Mapping) else {"": data}).items() if each}

    def _held_out(self) -> tuple[str, int, str]:
        """What validates, how much of it, and in what unit."""
        return "valid_data", sum(len(part.examples) for part in self._validation_parts().values()), "examples"

    def _check_before_training(self) -> None:  # noqa: B027
        """Refuses a new run whose results could not be right."""

    def _has_artifacts(self, final: bool) -> bool:
        return getattr(self.artifacts, "__func__", None) is not Task.artifacts

    def files(self) -> Mapping[str, str]:
        """What else belongs in the run folder.

        Returns:
            Texts by file name.
        """
        return {}

    def fingerprint(self) -> str:
        """Identifies the data by content.

        Returns:
            Any text. A run refuses to resume when it changes.
        """
        return ""
