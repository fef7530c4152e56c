"""Finding runs, and reading from them what a comparison needs."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from bdh.analysis.comparison import Comparison, Result
from bdh.config.layers import flatten
from bdh.config.options import walk
from bdh.errors import Error
from bdh.json_types import Json
from bdh.language.tokenizers import read_tokenizer
from bdh.runs.kinds import kind_named
from bdh.runtime.buckets import entries
from bdh.runtime.cache import digest
from bdh.runtime.files import replacing
from bdh.runtime.listing import is_stray
from bdh.training import checkpoints, stored_code
from bdh.training.events import Record
from bdh.training.run_folder import PathLike, RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

_DEPTH = 4  # of folders below a given one
_SMALL_LOSS = 0.5  # below it, a batch may well have twice the loss of another
_FREE_BUT_TELLING = ("dataset.", "training.init_from", "training.early_stopping_patience")


def _runs_under(folder: RunFolder, depth: int = _DEPTH) -> Iterator[RunFolder]:
    if (folder.path / "run.json").exists():
        yield folder
    elif depth:
        for entry in sorted(entries(folder.path)):
            if not is_stray(entry.name) and entry.is_dir():
                yield from _runs_under(RunFolder(entry), depth - 1)


def _setting(folder: RunFolder) -> dict[str, Json]:
    """The values of the keys that can change a result."""
    stored = folder.stored_config()
    free = {key for key, _, is_free in walk(kind_named(stored.get("kind")).schema) if is_free}
    return {
        key: value
        for key, value in flatten(stored).items()
        if key not in free or (key.startswith(_FREE_BUT_TELLING) and key != "dataset.cache_dir")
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


def _result(folder: RunFolder) -> Result | None:
    identity, setting, lineage = folder.identity(), _setting(folder), folder.lineage()
    training, validations, step = list[float | None](), list[Record](), 0
    for record in folder.history():
        step = record["step"]
        training = [*training[:1], record["loss"]] if record["split"] == "train" else training
        validations += [record] * (record["split"] == "valid")
    if not step:
        logger.warning("%s has not trained, and is left out", folder.path)
        return None
    losses = [record["loss"] for record in validations]
    validations = validations or [{"step": step}]
    step, vocabulary = validations[-1]["step"], folder.path / "vocab.json"
    patience = setting["training.early_stopping_patience"]
    finished = step >= identity.total_steps or _stopped_early(folder, losses, patience)
    starts = list(folder.lines(folder.starts))
    starts = starts[max((index for index, start in enumerate(starts) if not start["step"]), default=0) :]
    code = (identity.subclass, *(start.get("task_code") for start in starts), stored_code.digest_of(folder.path))
    steps = {record["step"] for record in validations}
    return Result(
        name=str(folder.path),
        seed=setting.pop("seed"),
        setting=setting,
        notes={
            "lengthened from": [start["lengthened_from"] for start in starts if start.get("lengthened_from")] or None,
            "unfinished at step": None if finished else step,
            "diverged": _diverged(folder, training, validations[-1]) or None,
        },
        code=" ".join(dict.fromkeys(filter(None, code))) or None,
        first_weights=starts[0].get("first_weights") if starts else None,
        data=identity.data,
        held_out=(lineage.held_out or identity.data)[:6],
        objective=setting.get("mode.type") or identity.task,
        vocabulary=digest(vocabulary.read_bytes()) if vocabulary.exists() else None,
        parameters=_parameters(folder),
        validations=validations,
        costs=[line for line in folder.lines(folder.costs) if line["step"] in steps],
    )


def compare(*folders: PathLike) -> Comparison:
    """Gathers runs into a table, with a row for each setting. It runs none of their code.

    Args:
        *folders: run folders, or folders that hold some, such as a sweep's.

    Returns:
        The `rows`, which `table(format)` prints and `plot(x)` draws.

    Example:
        >>> [row] = compare("run").rows
        >>> row["seeds"], row["tokens"], row["loss_std"]
        (1, 256, None)
    """
    found: dict[object, RunFolder] = {}
    for given in folders:
        if not isinstance(given, str | os.PathLike):
            raise Error(f"compare takes folders, one an argument, not a {type(given).__name__}")
        under = list(_runs_under(folder := RunFolder(given)))
        if not under and not folder.path.is_file():  # DIR/* may take in a table or a plot
            raise Error(f"{folder.path} {'holds no runs' if folder.path.exists() else 'does not exist'}")
        found |= {run.path: run for run in under}
    if not (results := [result for result in map(_result, found.values()) if result]):
        raise Error("there is no trained run to compare")
    return Comparison(results)


def save_plot(figure: "Figure", file: PathLike) -> None:
    path = Path(file).expanduser()
    if (format := path.suffix.lower()[1:]) not in ("png", "pdf", "svg"):
        raise Error(f"--plot must end in .png, .pdf or .svg, not {path.name}")
    with replacing(path) as draft:
        figure.savefig(draft, format=format, dpi=150)
