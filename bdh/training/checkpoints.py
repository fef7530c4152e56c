"""Checkpoints, in `checkpoints/<step>/`. This is the only module that knows Orbax.

A checkpoint has flat trees: `variables`, which is all that using a model needs; `training` (optimizer, carry,
counters); and under `optimizer.ema` the `average`, which stands for the params. Its notes hold the format version, a
checksum of every array, and the loop's `Progress`. One that was saved before its step's validation gains
validated.json, the progress after that.
"""

import contextlib
import dataclasses
import json
import logging
import math
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import traverse_util
from jaxtyping import PyTree
from orbax.checkpoint import v1 as ocp

from bdh.errors import Error, first_line
from bdh.runtime import hosts
from bdh.runtime.buckets import entries, flush_logs, forget_listings
from bdh.runtime.files import is_remote, write_atomically
from bdh.training.loss_scaling import LossScale
from bdh.training.processors import Sums
from bdh.training.step import TrainState
from bdh.training.task import Variables

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

_COMMITTED = "commit_success.txt"  # in a bucket, where folders cannot be renamed, Orbax writes this last

_VALIDATED = "validated.json"
# Orbax takes brackets for a pattern, and TensorStore refuses the rest.
_UNUSABLE = re.compile(r"\[[^/]+\]|\.__lock(?=/)|[\ud800-\udfff]" + r"|\\" * (os.sep == "/"))

Which = int | Literal["latest", "best"]
T = TypeVar("T")
_Leaf = jax.Array | np.ndarray | jax.ShapeDtypeStruct
_Items = dict[str, dict[str, _Leaf]]  # by item, then by flat name
_Checksums = dict[str, dict[str, int]]


@dataclasses.dataclass
class Progress:
    """The host's part of a run's state."""

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    stale: int = 0  # validations since the best
    sums: Sums = dataclasses.field(default_factory=dict)
    validating: bool = False  # whether this step's validation is still to come
    judged_on: int | None = None  # the examples that the best was chosen by
    kept: list[int] = dataclasses.field(default_factory=list)  # steps that an earlier command's options kept


class _Notes(TypedDict):
    format_version: int
    checksums: _Checksums
    progress: dict  # the fields of `Progress`


def check_version(version: object, place: epath.Path | Path) -> None:
    if version != FORMAT_VERSION:
        raise Error(f"{place} has format version {version}, but this bdh reads version {FORMAT_VERSION}; upgrade bdh")


def check_path(folder: epath.Path) -> None:
    if found := _UNUSABLE.search(os.fspath(folder)):
        raise Error(f"checkpoints cannot be read under a path with {found[0]!a} in it; rename that folder")


def _flatten(tree: PyTree) -> dict[str, _Leaf]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="|"): leaf for path, leaf in leaves}


def _items(state: TrainState) -> _Items:
    trees = {"variables": state.variables, "training": state._replace(variables={}, average=None)}
    trees |= {} if state.average is None else {"average": {"params": state.average}}
    return {name: _flatten(tree) for name, tree in trees.items()}


@jax.jit
def _checksums(items: _Items) -> dict[str, dict[str, jax.Array]]:
    """The wrapping sum of each array's bits, which no sharding or order of addition changes."""

    def checksum(leaf: jax.Array) -> jax.Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            leaf = jax.lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.uint32)
        return leaf.astype(jnp.uint32).sum(dtype=jnp.uint32)

    return jax.tree.map(checksum, items)


def _checksum_values(items: _Items) -> _Checksums:
    return jax.tree.map(int, jax.device_get(_checksums(items)))


def saved_steps(folder: epath.Path) -> list[int]:
    steps = [entry for entry in entries(folder) if entry.name.isdecimal()]
    return sorted(int(entry.name) for entry in steps if not is_remote(folder) or (entry / _COMMITTED).exists())


def _notes(path: epath.Path) -> _Notes:
    notes = ocp.checkpointables_metadata(path).custom_metadata
    check_version(notes["format_version"], path)
    if (path / _VALIDATED).exists():
        notes["progress"] = json.loads((path / _VALIDATED).read_bytes())
    return notes


def training_names(folder: epath.Path) -> list[str]:
    """Of the arrays in the training state, as the newest readable checkpoint has them."""
    for step in reversed(saved_steps(folder)):
        with contextlib.suppress(Exception):  # restoring says what is damaged
            return list(_notes(folder / str(step))["checksums"]["training"])
    return []


def _load_alone(path: epath.Path, wanted: _Items) -> _Items:
    """This process's shards. Orbax would wait at a barrier for a process that has met damage and left."""
    context = ocp.Context()
    context.multiprocessing.primary_host = hosts.process_id()
    context.multiprocessing.active_processes = {hosts.process_id()}
    with context:
        return ocp.load_checkpointables(path, wanted)


def _verified(items: _Items, notes: _Notes) -> Progress:
    if _checksum_values(items) != {name: notes["checksums"][name] for name in items}:
        raise ValueError("an array does not match its checksum")
    return Progress(**notes["progress"])


def _newest_whole(folder: epath.Path, steps: list[int], read: Callable[[epath.Path], T]) -> T:
    """What `read` makes of the newest of `steps` that is not damaged."""
    problem = "there is none yet"
    for step in reversed(steps):
        try:
            return read(folder / str(step))
        except (Error, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            problem = f"{folder / str(step)} is damaged ({first_line(error.__cause__ or error)})"
            if step != steps[0] and (folder / str(step)).exists():
                logger.warning("%s; using the one before it", problem)
    raise Error(f"no usable checkpoint in {folder}: {problem}")


def are_copies(first: epath.Path, second: epath.Path) -> bool:
    """Whether two checkpoints hold the same arrays."""
    with contextlib.suppress(Exception):  # one is missing or damaged
        return _notes(first)["checksums"] == _notes(second)["checksums"]
    return False


def latest_progress(folder: epath.Path) -> Progress:
    return Progress(**_newest_whole(folder, saved_steps(folder), _notes)["progress"])


def load_variables(folder: epath.Path, which: Which, raw: bool = False) -> tuple[Variables, int]:
    """The variables of one checkpoint, as NumPy arrays, and its step. The params are averaged ones, unless `raw`."""
    check_path(folder)
    while True:
        steps = saved_steps(folder)
        try:
            return _load_variables(folder, steps, which, raw)
        except Error:
            if saved_steps(folder) == steps:  # else a run that is still training has pruned what was being read
                raise


def _load_variables(folder: epath.Path, steps: list[int], which: Which, raw: bool) -> tuple[Variables, int]:
    if which == "best":
        best = _newest_whole(folder, steps, _notes)["progress"]["best_step"]
        if best is None:
            raise Error(f'{folder.parent} has had no validation, so no checkpoint is the best; use "latest"')
        which = best
    if which != "latest":
        if not str(which).isdecimal() or int(which) not in steps:
            raise Error(f"{folder} has no step {which}; choose latest, best, or one of {steps}")
        steps = [int(which)]

    def read(path: epath.Path) -> tuple[Variables, int]:
        notes, stored = _notes(path), ocp.metadata(path, "variables").metadata
        if raw and "training" not in notes["checksums"]:
            raise Error(
                "raw weights are those of a run's own checkpoints; an exported or derived model has one set only"
            )
        wanted: _Items = {
            item: {name: np.empty(stored[name].shape, stored[name].dtype) for name in names}
            for item, names in notes["checksums"].items()
            if item == "variables" or (item == "average" and not raw)
        }
        items = _load_alone(path, wanted)
        flat = items["variables"] | items.get("average", {})
        return traverse_util.unflatten_dict(flat, sep="|"), _verified(items, notes).step

    return _newest_whole(folder, steps, read)


def _start_saving(folder: epath.Path, items: _Items, progress: Progress) -> ocp.AsyncResponse[None]:
    notes: _Notes = {
        "format_version": FORMAT_VERSION,
        "checksums": _checksum_values(items),
        "progress": dataclasses.asdict(progress),
    }
    with _reporting_failure(folder):
        forget_listings(folder)
        return ocp.save_checkpointables_async(folder / str(progress.step), items, custom_metadata=notes)


@contextlib.contextmanager
def _reporting_failure(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Error(
            f"cannot write a checkpoint to {folder}: {first_line(error)}\n"
            "Earlier checkpoints are whole. Free some space or fix the permissions, then run the same command."
        ) from error


def save_variables(folder: epath.Path, variables: Variables, step: int = 0) -> None:
    """A checkpoint without training state, for weights that come from elsewhere."""
    response = _start_saving(folder, {"variables": _flatten(variables)}, Progress(step))
    with _reporting_failure(folder):
        response.result()


def remove(folder: epath.Path, steps: list[int]) -> None:
    """Disowns them, so that a kill never leaves half of one looking whole. A `Checkpointer` sweeps them away."""
    for step in steps:
        if is_remote(folder):
            (folder / str(step) / _COMMITTED).unlink()
        else:
            (folder / str(step)).rename(folder / f"{step}.deleting")


def fit_variables(stored: Variables, abstract: Variables, origin: str) -> Variables:
    """`abstract`'s tree filled from `stored` wherever that has the same name, and None elsewhere."""
    have = _flatten(stored)
    leaves = []
    for name, leaf in _flatten(abstract).items():
        if name in have and have[name].shape != leaf.shape:
            raise Error(
                f"{origin} has {name.replace('|', '/')} of shape {have[name].shape}, but this model needs "
                f"{leaf.shape}; use the same model options as that run"
            )
        leaves.append(have.get(name))
    return jax.tree.unflatten(jax.tree.structure(abstract), leaves)


def _abstract_loss_scale(abstract: TrainState) -> LossScale:
    return jax.tree.map(lambda leaf: abstract.step.update(dtype=leaf.dtype), jax.eval_shape(LossScale.initial))  # type: ignore[attr-defined]


class Checkpointer:
    """Saves in the background, one at a time, and prunes once a save has landed."""

    def __init__(self, folder: epath.Path, keep_latest: int, keep_every: int | None) -> None:
        self._folder, self._keep_latest, self._keep_every = folder, keep_latest, keep_every
        self._pending: tuple[ocp.AsyncResponse[None], Progress] | None = None

    def restore(self, abstract: TrainState) -> tuple[TrainState, Progress] | None:
        """The newest whole checkpoint, placed as `abstract` says. Damaged newer ones are renamed, not deleted."""
        steps = hosts.on_leader(self._sweep)
        if not steps:
            return None

        def read(path: epath.Path) -> tuple[TrainState, Progress]:
            notes = _notes(path)
            stored = notes["checksums"]
            # Under dtype=auto, only some devices scale the loss, and a run may move between them.
            scaled = [name for name in stored.get("training", ()) if name.startswith("loss_scale|")]
            template = abstract._replace(loss_scale=_abstract_loss_scale(abstract) if scaled else None)
            wanted = _items(template)
            if strangers := [name for item in wanted for name in stored[item].keys() ^ wanted[item].keys()]:
                raise Error(f"{path} does not fit this task: only one of them has {min(strangers).replace('|', '/')}")
            try:
                items = _load_alone(path, wanted)
            except Exception:
                hosts.anyone(True)
                raise
            if hosts.anyone(False):
                raise ValueError("another process cannot read its part")

            def rebuild(tree: T, item: str) -> T:
                return jax.tree.unflatten(jax.tree.structure(tree), [items[item][name] for name in wanted[item]])

            state = rebuild(template._replace(variables={}, average=None), "training")
            state = state._replace(average=rebuild(template.average, "average")) if "average" in items else state
            return state._replace(variables=rebuild(template.variables, "variables")), _verified(items, notes)

        state, progress = _newest_whole(self._folder, steps, read)
        for step in steps:
            if step > progress.step and hosts.is_leader():
                with _reporting_failure(self._folder):
                    (self._folder / str(step)).rename(self._folder / f"{step}.damaged-{uuid.uuid4().hex[:6]}")
        return state._replace(loss_scale=abstract.loss_scale and state.loss_scale), progress

    def save(self, state: TrainState, progress: Progress) -> None:
        """Returns once the arrays have left the devices, so that the next step may take their buffers."""
        self.wait()
        flush_logs(self._folder.parent)  # a resumed run does not write the lines before its checkpoint again
        self._pending = _start_saving(self._folder, _items(state), progress), dataclasses.replace(progress)

    def amend(self, progress: Progress) -> None:
        """Gives the latest checkpoint, which is of this step, the progress after its validation."""
        self.wait()
        flush_logs(self._folder.parent)
        if hosts.is_leader():
            with _reporting_failure(self._folder):
                write_atomically(
                    self._folder / str(progress.step) / _VALIDATED, json.dumps(dataclasses.asdict(progress))
                )
                self._prune(progress)

    def wait(self) -> None:
        if self._pending is None:
            return
        (response, progress), self._pending = self._pending, None
        with _reporting_failure(self._folder):
            response.result()
            if hosts.is_leader():
                self._prune(progress)

    def _prune(self, progress: Progress) -> None:
        older, kept = saved_steps(self._folder)[: -self._keep_latest], (progress.best_step, *progress.kept)
        remove(self._folder, [step for step in older if step not in kept and step % (self._keep_every or math.inf)])
        self._sweep()

    def _sweep(self) -> list[int]:
        """Removes what was being written or deleted when a process died, and lists the steps that remain."""
        steps = saved_steps(self._folder)
        with _reporting_failure(self._folder):
            for entry in entries(self._folder):
                uncommitted = entry.name.isdecimal() and int(entry.name) not in steps
                if uncommitted or entry.name.endswith((".deleting", ".orbax-checkpoint-tmp")):
                    entry.rmtree()
        return steps
