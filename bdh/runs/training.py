"""Starting and resuming runs."""

import logging
import types
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bdh.config import in_effect
from bdh.config.capture import fingerprint
from bdh.config.layers import binding_differences
from bdh.errors import Error
from bdh.isolation import root_logger_kept
from bdh.language.task import NextTokenTask
from bdh.runs import configs, origins, trust
from bdh.runs.kinds import kind_named, rows_for
from bdh.runs.warm_start import inherited_variables
from bdh.runtime import process
from bdh.runtime.cache import digest
from bdh.runtime.listing import some
from bdh.training import checkpoints, run, stored_code
from bdh.training.config import RunConfig
from bdh.training.events import Sink
from bdh.training.lineage import FILE, RULES
from bdh.training.run_folder import CUSTOM, Identity, PathLike, RunFolder
from bdh.training.task import Task, Variables
from bdh.training.trainer import Trainer
from bdh.vision.task import VisionTask

logger = logging.getLogger(__name__)


def train(
    config: Any = None,
    workdir: PathLike | None = None,
    *,
    task: Task | None = None,
    sinks: Sequence[Sink] = (),
    trust_code: bool = False,
) -> run.Run:
    """Trains, or resumes the run in `workdir`.

    Args:
        config: from `load_config`, or any one source that it takes. To resume, leave it out, or give a dict of changes
            to the run's own, such as a larger `training.max_iters`.
        workdir: the run folder; a new one under runs/ by default.
        task: your own, in place of the one that the config describes.
        sinks: receivers of events, beside the standard ones.
        trust_code: lets it run code that is stored with the resumed run, or with `training.init_from`.

    Returns:
        The run's `workdir`, its final `state`, the `history` of its metrics, and the last `metrics` of each split.

    Example:
        >>> import bdh
        >>> config = bdh.load_config("run/config.json", {"training.max_iters": 2})
        >>> run = bdh.train(config, "short")  # doctest: +ELLIPSIS
        <BLANKLINE>
        ...
        >>> run.metrics["valid"]["step"]
        2
    """
    folder = None if workdir is None else RunFolder(workdir)
    stated = configs.stated([] if config is None else [config], trust_code=trust_code, resumed=folder)
    return train_as_stated(stated, folder, task=task, sinks=sinks, history=True)


def train_as_stated(
    stated: RunConfig,
    folder: RunFolder | None,
    *,
    task: Task | None = None,
    sinks: Sequence[Sink] = (),
    history: bool = False,
) -> run.Run:
    options = in_effect(stated := stored_code.with_references(stated))
    if task is not None and not isinstance(task, Task):
        raise Error(f"task must be an instance of a bdh.Task subclass, not {task!r}")
    if strangers := [sink for sink in sinks if not isinstance(sink, Sink)]:
        raise Error(f"each of sinks must be an instance of a bdh.Sink subclass, not {strangers[0]!r}")
    custom = task is not None and not isinstance(task, NextTokenTask)
    name = CUSTOM if custom else options.kind
    subclass = _checked_subclass(task, options) if isinstance(task, NextTokenTask) else ""
    if folder:
        folder.check(stated)
        folder.check_task(name, subclass)
    devices = process.start(options.runtime, together=True)
    with process.placed(options.runtime, devices):
        resumed, lineage = bool(folder and folder.has_checkpoint()), None
        if not custom:
            informed, origin = origins.for_training(options, folder)
            lineage = informed.dataset.lineage
            if not resumed:
                origins.check_tokenizer(stated, origin)
            task = task or kind_named(options.kind).make_task(informed, origin)
            if subclass and lineage.rules != RULES and task.fingerprint() != lineage.fingerprint:
                task.data = rows_for(informed, origin)  # type: ignore[attr-defined]
            if not resumed and (leaks := lineage.leaks(task._extents())):
                raise Error(
                    f"training.init_from has trained on text that would validate: {some(leaks)}; give new text in "
                    "dataset.validation_files, or the split that it had"
                )
            lineage = lineage.after(task._extents(), task.fingerprint())
        assert task is not None
        if isinstance(task, NextTokenTask | VisionTask):
            logger.info("Data: %s", task.data.summary if isinstance(task, NextTokenTask) else task.data_summary)
        with root_logger_kept():
            stored_names = checkpoints.training_names(folder.checkpoints) if folder and custom else ()
        trainer = Trainer(task, options, devices, stored_names=stored_names)
        identity = Identity(name, task.fingerprint(), trainer.total_steps, subclass=subclass)
        detail = "float32 weights" if custom else options.summary()
        trainer.sizing.check_state_fits()
        inherited = None
        if not resumed:
            task._check_before_training()
            inherited = inherited_variables(trainer)
        trust.remember(options)
        files = {**task.files(), **({FILE: lineage.to_json()} if lineage else {})}
        facts = {"task_code": _code_of(task), "first_weights": inherited and _digest(inherited)}
        return run.train(
            trainer, run.Description(stated, identity, detail, files, facts), folder, sinks, history, inherited
        )


def _checked_subclass(task: NextTokenTask, config: RunConfig) -> str:
    """Its name. The run's config is what loads its model later, so that must be the task's own."""
    if not isinstance(config, type(task.config)) or config.dataset != task.config.dataset:
        raise Error(f"{type(task).__name__} was made with another dataset than train is given; give both one config")
    for key in binding_differences(task.config, config):
        if key.startswith("model.") or key in ("training.block_size", "training.carry_state", "training.batch_size"):
            raise Error(f"{type(task).__name__} was made with another {key} than train is given; give both one config")
    return "" if type(task).__module__.startswith("bdh.") else type(task).__name__


def _code_of(task: Task) -> str | None:
    """Tells apart two tasks of the user's that have one name."""
    if type(task).__module__.startswith("bdh."):
        return None
    plain = (bool, int, float, str, types.FunctionType)
    own = {name: value for name, value in vars(task).items() if isinstance(value, plain)}
    settings = {name: own[name] for name in own if not hasattr(Task, name) and "seed" not in name}
    return digest(fingerprint((type(task), settings)))[:6]


def _digest(variables: Variables) -> str:
    return digest([zlib.crc32(np.asarray(leaf).tobytes()) for leaf in jax.tree.leaves(variables)])[:6]
