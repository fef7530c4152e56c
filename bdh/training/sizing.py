"""How much memory a step needs, and into how many micro-batches that cuts it."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jaxtyping import PyTree

from bdh.errors import Error, first_line
from bdh.layer.chips import Chip
from bdh.training import costs
from bdh.training.config import TrainingConfig
from bdh.training.step import Split, TrainState
from bdh.training.task import Task

_MEMORY_SHARE = 0.8  # of an accelerator's, that the estimate may fill; the rest is for its error
_PACKING = 1.15  # XLA's work space over the estimated live arrays, as typical of the presets on GPUs


class Footprint(NamedTuple):
    """Of one step, estimated. The bytes are one device's, and the FLOPs those of one device's rows."""

    flops: int
    state_bytes: int
    work_bytes: int


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class Sizing:
    task: Task
    training: TrainingConfig
    axes: Mapping[str, int]  # of the mesh
    device: jax.Device
    chip: Chip
    state: TrainState  # as shapes
    trace: Callable[[int, int], ClosedJaxpr]  # the step on one device, for so many rows and micro-batches

    def footprint(self, micro_batches: int) -> Footprint:
        """The neuron axis is taken to divide all memory."""
        traced, shards = self.trace(self.training.batch_size // self.axes["data"], micro_batches), self.axes["neuron"]
        cost = costs.cost_of(traced.jaxpr)
        return Footprint(
            cost.flops, size_in_bytes(traced.in_avals) // shards, int(_PACKING * cost.work_bytes) // shards
        )

    @functools.cached_property
    def _most_rows(self) -> int:
        """On one device: what the config and the task allow, and for a task of ours, what fits in memory."""
        own = self.training.batch_size // self.axes["data"]
        most = min(own // self.training.grad_accum_steps, self.task.micro_batch_rows(self.device) or own)
        if not (self.chip.memory and self.task._fits_itself_to_memory):
            return most
        while True:
            most = max(rows for rows in range(1, most + 1) if own % rows == 0)
            needs = self.footprint(own // most)
            room = _MEMORY_SHARE * self.chip.memory - needs.state_bytes
            if most == 1 or needs.work_bytes <= room:
                return most
            most = max(1, int(most * room / needs.work_bytes))

    def split(self, rows: int) -> Split:
        """Validation's last batch may not divide; every device then takes all of it."""
        devices = self.axes["data"] if rows % self.axes["data"] == 0 else 1
        own, most = rows // devices, rows if self.task.spans_batch else self._most_rows
        return Split(devices, next(count for count in range(1, own + 1) if own % count == 0 and own // count <= most))

    def check_state_fits(self) -> None:
        """A CPU would swap, or be killed, where an accelerator reports that its memory is full."""
        if self.chip.platform == "cpu" and hasattr(os, "sysconf"):
            needed = size_in_bytes(self.state) / jax.process_count()
            if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
                count = sum(leaf.size for leaf in jax.tree.leaves(self.state.params))
                raise Error(
                    f"out of memory ({count:,} parameters and their training state need "
                    f"{needed / 1e9:,.0f} GB, and this machine has {memory / 1e9:,.0f})\n{self.advice()}"
                )

    def advice(self) -> str:
        """Names only the options that would lower this run's memory."""
        task, split = self.task, self.split(self.training.batch_size)
        divisible = not task.spans_batch and self.training.batch_size // split.devices > split.micro_batches
        smaller = ["training.batch_size"] * (divisible or task.spans_batch or self.state.carry is not None)
        cures = [f"raise training.grad_accum_steps above {split.micro_batches}"] * divisible
        cures += [f"lower {' or '.join([*smaller, *task._size_options] or ['the size of the model'])}"]
        cures += ["spread the neurons over more devices with runtime.mesh.neuron"] * (task.neuron_groups > 1)
        return f"To need less, {', or '.join(cures)}."

    @contextlib.contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turns running out of memory into an `Error` that says which keys to change."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
            text = str(error).lower()
            if not (isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text):
                raise
            raise Error(f"out of memory ({first_line(error)})\n{self.advice()}") from error
