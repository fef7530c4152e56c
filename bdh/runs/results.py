"""Reading from a run folder what a comparison needs."""

import math
from collections.abc import Sequence

import jax

from bdh.analysis.results import Result
from bdh.config.layers import flatten
from bdh.config.options import walk
from bdh.json_types import Json
from bdh.language.tokenizers import read_tokenizer
from bdh.runs.exports import open_model
from bdh.runs.kinds import kind_named
from bdh.runtime.cache import digest
from bdh.training import checkpoints, stored_code
from bdh.training.events import Record
from bdh.training.run_folder import IMPORTED, RunFolder

_SMALL_LOSS = 0.5  # below it, a batch may well have twice the loss of another
_FREE_BUT_TELLING = ("dataset.", "training.init_from", "training.early_stopping_patience")


def _setting(folder: RunFolder) -> dict[str, Json]:
    """The values of the keys that can change a result."""
    stored = folder.stored_config()
    free = tuple(f"{key}." for key, _, is_free in walk(kind_named(stored.get("kind")).schema) if is_free)
    return {
        key: value
        for key, value in flatten(stored).items()
        if not f"{key}.".startswith(free) or (key.startswith(_FREE_BUT_TELLING) and not key.endswith(".cache_dir"))
    }


def _parameters(folder: RunFolder) -> int | None:
    if start := folder.last_line(folder.starts):
        return start["parameters"]
    if not folder.has_checkpoint():
        return None
    return sum(
        leaf.size for leaf in jax.tree.leaves(checkpoints.load_variables(folder.checkpoints, "latest")[0]["params"])
    )


def _stopped_early(folder: RunFolder, losses: Sequence[float | None], patience: int | None) -> bool:
    if not (patience and losses):
        return False
    if folder.has_checkpoint():
        return checkpoints.latest_progress(folder.checkpoints).stale >= patience
    judged = [math.inf if loss is None else loss for loss in losses]
    return len(judged) - 1 - judged.index(min(judged)) >= patience


def _diverged(folder: RunFolder, training: Sequence[float | None], last: Record) -> bool:
    """Whether the loss is no number, or training has ended far above its start or, in language, above guessing."""
    vocabulary = folder.path / "vocab.json"
    if last.get("loss", 0) is None or None in training[-1:]:
        return True
    limits = [2 * loss for loss in training[:1] if loss and loss > _SMALL_LOSS]
    limits += [1.5 * math.log(read_tokenizer(vocabulary).vocab_size)] if "perplexity" in last else []
    return any((loss or 0) > limit for loss in training[-1:] for limit in limits)


def read(folder: RunFolder) -> Result | None:
    """None for a run that has not trained."""
    identity, setting, lineage, history = folder.identity(), _setting(folder), folder.lineage(), list(folder.history())
    if not history:
        return None
    training, validations = ([line for line in history if line["split"] == split] for split in ("train", "valid"))
    last, vocabulary = (validations or [{"step": history[-1]["step"]}])[-1], folder.path / "vocab.json"
    patience, losses = setting["training.early_stopping_patience"], [line["loss"] for line in validations]
    finished = last["step"] >= identity.total_steps or _stopped_early(folder, losses, patience)
    starts = list(folder.lines(folder.starts))
    starts = starts[max((index for index, start in enumerate(starts) if not start["step"]), default=0) :]
    code = (identity.subclass, *(start.get("task_code") for start in starts), stored_code.digest_of(folder.path))
    first = starts[0] if starts else {}
    parent, parent_seeds = first.get("parent") or (None, [])
    return Result(
        name=str(folder.path),
        seeds=(*parent_seeds, setting.pop("seed")),
        setting=setting,
        notes={
            "lengthened from": [start["lengthened_from"] for start in starts if start.get("lengthened_from")] or None,
            "unfinished at step": None if finished else last["step"],
            "diverged": _diverged(folder, [line["loss"] for line in training], last) or None,
        },
        code=" ".join(dict.fromkeys(filter(None, code))) or None,
        first_weights=parent or first.get("first_weights"),
        data=identity.data,
        held_out=(lineage.held_out or identity.data)[:6],
        objective=setting.get("mode.type") or identity.task,
        vocabulary=digest(vocabulary.read_bytes()) if vocabulary.exists() else None,
        parameters=_parameters(folder),
        place=first.get("place") or [],
        training=training,
        validations=validations or [last],
        costs=list(folder.lines(folder.costs)),
    )


def as_parent(source: str | None) -> tuple[str, Sequence[int]] | None:
    """What made the weights of `training.init_from`, and with which seeds; None if no run has trained just those."""
    folder = open_model(source) if source else None
    if folder is None or folder.identity().data == IMPORTED or (result := read(folder)) is None:
        return None
    return digest([result.experiment, checkpoints.latest_progress(folder.checkpoints).step])[:6], result.seeds
