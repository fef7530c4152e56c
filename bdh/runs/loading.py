"""Opening a run or an exported model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bdh.errors import Error
from bdh.isolation import root_logger_kept
from bdh.language.trained import LanguageModel
from bdh.runs import configs
from bdh.runs.exports import open_model
from bdh.runs.kinds import kind_named
from bdh.runtime import process
from bdh.training import checkpoints
from bdh.training.checkpoints import Which
from bdh.training.run_folder import CUSTOM, PathLike, RunFolder
from bdh.training.task import Variables


@dataclasses.dataclass(frozen=True)
class Saved:
    """What `bdh.load` returns for a run of your own task."""

    variables: Variables = dataclasses.field(repr=False)
    step: int


def load(workdir: PathLike, step: Which = "latest", *, trust_code: bool = False) -> Any:
    """Opens a run, which may still be training. It changes none of the process's settings.

    Args:
        workdir: the run folder; or a file from `bdh export --format=native`, or a Hugging Face repository that
            holds one, as "owner/name" or "hf://owner/name/file.safetensors".
        step: "latest", "best", or the step of a checkpoint.
        trust_code: lets it run the code of a memory rule, activation or model that is stored with the run.
            Without it, such a run raises `bdh.Error`.

    Returns:
        For a language run, a model with `generate`, `stream`, `read` and `score`; for a vision run, one with
        `embed`. Both have the Flax `model`, its `variables` and the `step`. A task of your own gives the last two.

    Example:
        >>> lm = load("run", step="best")
        >>> lm.generate("3 dragons", max_tokens=4).startswith("3 dragons")
        True
    """
    return _open(open_model(workdir), step, (), trust_code)


def open_language_run(
    workdir: PathLike, which: Which, sources: Sequence[Any] = (), *, trust_code: bool = False
) -> LanguageModel:
    folder = open_model(workdir)
    if (task := folder.identity().task) != "language":
        raise Error(f"{workdir} is a {task} run, and this command needs a language run")
    return _open(folder, which, sources, trust_code)


def _open(folder: RunFolder, which: Which, sources: Sequence[Any], trust_code: bool) -> Any:
    config = configs.stored(folder, sources, trust_code)
    with root_logger_kept(), process.placed(config.runtime, process.find_devices(config.runtime)):
        variables, step = checkpoints.load_variables(folder.checkpoints, which)
        if folder.identity().task == CUSTOM:
            return Saved(variables, step)
        return kind_named(config.kind).open(config, folder, variables, step)
