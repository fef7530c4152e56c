"""Opening a run or an exported model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bdh.config.layers import flatten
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


class Origin(NamedTuple):
    folder: RunFolder
    trust_code: bool
    heads: Variables | None  # of a vision model, whose `variables` are the encoder's alone
    shapes: Variables


def load(workdir: PathLike, step: Which = "latest", *, raw: bool = False, trust_code: bool = False) -> Any:
    """Opens a run, which may still be training. It changes none of the process's settings.

    Args:
        workdir: the run folder; or a file from `bdh export --format=native`, or a Hugging Face repository that
            holds one, as "owner/name" or "hf://owner/name/file.safetensors".
        step: "latest", "best", or the step of a checkpoint.
        raw: for a run with `optimizer.ema`, gives the weights as they were trained, and not their average.
        trust_code: lets it run the code of a block, memory rule, activation or model that is stored with the run.
            Without it, such a run raises `bdh.Error`.

    Returns:
        For a language run, a model with `generate`, `stream`, `read` and `score`; for a vision run, one with
        `embed`; for a reasoning run, one with `solve`. All have the Flax `model`, its `variables` and the `step`.
        A task of your own gives the last two.

    Example:
        >>> lm = load("run", step="best")
        >>> lm.generate("3 dragons", max_tokens=4).startswith("3 dragons")
        True
    """
    return _open(open_model(workdir), step, (), trust_code, raw)


def open_language_run(
    workdir: PathLike, which: Which, sources: Sequence[Any] = (), *, raw: bool = False, trust_code: bool = False
) -> LanguageModel:
    folder = open_model(workdir)
    if (task := folder.identity().task) != "language":
        raise Error(f"{workdir} is a {task} run, and this command needs a language run")
    return _open(folder, which, sources, trust_code, raw)


def _open(folder: RunFolder, which: Which, sources: Sequence[Any], trust_code: bool, raw: bool) -> Any:
    config = configs.stored(folder, sources, trust_code)
    with root_logger_kept(), process.placed(config.runtime, process.find_devices(config.runtime)):
        variables, step = checkpoints.load_variables(folder.checkpoints, which, raw)
        if folder.identity().task == CUSTOM:
            return Saved(variables, step)
        model = kind_named(config.kind).open(config, folder, variables, step)
    inside = config.kind == "vision"
    others = {name: {part: own[part] for part in own if part != "encoder"} for name, own in variables.items()}
    model._origin = Origin(folder, trust_code, others if inside else None, jax.tree.map(np.shape, variables))
    return model


def origin_of(model: Any) -> tuple[Origin, Variables]:
    """Where a loaded model is from, and all of its run's variables as the model now has them."""
    if not isinstance(origin := getattr(model, "_origin", None), Origin):
        raise Error(f"this needs a language, vision or reasoning model from bdh.load, not a {type(model).__name__}")
    variables = model.variables
    if origin.heads is not None:
        variables = {
            name: own | ({"encoder": variables[name]} if name in variables else {})
            for name, own in origin.heads.items()
        }
    given, needed = flatten(jax.tree.map(np.shape, variables)), flatten(origin.shapes)
    for name in sorted(given.keys() | needed.keys()):
        if given.get(name) != needed.get(name):
            raise Error(f"the model's {name} has the shape {given.get(name)}, but its config needs {needed.get(name)}")
    return origin, variables
