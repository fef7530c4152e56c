"""Finding the runs to compare, and scoring them on a test set."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bdh.analysis.comparison import Comparison
from bdh.analysis.results import Result
from bdh.errors import Error
from bdh.runs import evaluating, results
from bdh.runtime.buckets import entries
from bdh.runtime.listing import is_stray
from bdh.training.run_folder import PathLike, RunFolder

logger = logging.getLogger(__name__)

_DEPTH = 4  # of folders below a given one


def _runs_under(folder: RunFolder, depth: int = _DEPTH) -> Iterator[RunFolder]:
    if (folder.path / "run.json").exists():
        yield folder
    elif depth:
        for entry in sorted(entries(folder.path)):
            if not is_stray(entry.name) and entry.is_dir():
                yield from _runs_under(RunFolder(entry), depth - 1)


def _found(folders: Sequence[PathLike]) -> list[Result]:
    """In the order of the arguments. The runs of one sweep keep its order, even if a shell has listed them by name."""
    found: dict[object, Result | None] = {}
    numbers: dict[object, int] = {}
    for number, given in enumerate(folders):
        if not isinstance(given, str | os.PathLike):
            raise Error(f"compare takes folders, not a {type(given).__name__}")
        under = list(_runs_under(folder := RunFolder(given)))
        if not under and not folder.path.is_file():  # DIR/* may take in a table or a plot
            raise Error(f"{folder.path} {'holds no runs' if folder.path.exists() else 'does not exist'}")
        for run in (run for run in under if run.path not in found):
            if (result := results.read(run)) is None:
                logger.warning("%s has not trained, and is left out", run.path)
            else:
                first = (
                    numbers.setdefault(run.path.parent, len(found))
                    if result.place
                    else numbers.setdefault(number, len(found))
                )
                result = dataclasses.replace(result, place=[first, *result.place])
            found[run.path] = result
    return [result for result in found.values() if result]


def _tested(result: Result, test: PathLike, trust_code: bool) -> Result:
    try:
        return dataclasses.replace(result, test=evaluating.evaluate(result.name, data=test, trust_code=trust_code))
    except Error as error:
        raise Error(f"{result.name}: {error}") from error


def compare(
    *folders: PathLike | Sequence[PathLike],
    metrics: Sequence[str] = (),
    columns: Sequence[str] = (),
    labels: Sequence[str] | Mapping[str, str] = (),
    baseline: str | int | None = None,
    test: PathLike | None = None,
    trust_code: bool = False,
) -> Comparison:
    """Gathers runs into a table, with a row for each setting.

    Args:
        *folders: run folders, or folders that hold some, such as a sweep's; or a list of those.
        metrics: any that the runs log, such as "bits_per_byte", "code/loss", "train/grad_norm" or "test/loss".
            ":min" or ":max" after a name says which way is better. By default, the loss and any accuracy.
        columns: those to show, in their order: config keys, metrics and others. "name=Heading" renames one.
        labels: a name for each row, in place of its config keys; or a dict from "key=value" to a name.
        baseline: the row that the others are set against, by its label, "key=value" or its number from 1. By default,
            the first.
        test: a file or folder on which `bdh.evaluate` scores every run.
        trust_code: lets that scoring run the runs' code. Nothing else does.

    Returns:
        The `rows`, which `table(format)` prints and `plot(x)` draws.

    Example:
        >>> [row] = compare("run").rows
        >>> row["seeds"], row["tokens"], row["loss_std"]
        (1, 256, None)
    """
    listed = [each for given in folders for each in (given if isinstance(given, list | tuple) else [given])]
    if not (found := _found(listed)):  # type: ignore[arg-type]
        raise Error("there is no trained run to compare")
    if test is not None:
        Comparison(found, labels=labels, baseline=baseline)  # which refuses a mistake before the work
        found = [_tested(result, test, trust_code) for result in found]
    return Comparison(found, metrics, columns, labels, baseline)


def plot_format(file: PathLike) -> str:
    if (format := Path(file).suffix.lower()[1:]) not in ("png", "pdf", "svg"):
        raise Error(f"--plot must end in .png, .pdf or .svg, not {Path(file).name}")
    return format
