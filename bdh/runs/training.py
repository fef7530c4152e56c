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
from bdh.config.code import name_of
from bdh.config.layers import binding_differences
from bdh.errors import Error
from bdh.isolation import root_logger_kept
from bdh.language.task import NextTokenTask
from bdh.reasoning.task import ReasoningTask
from bdh.runs import configs, origins, own_tasks, results, trust
from bdh.runs.kinds import kind_named, rows_for
from bdh.runs.warm_start import inherited_variables
from bdh.runtime import process
from bdh.runtime.cache import digest
from bdh.runtime.listing import some
from bdh.training import checkpoints, run, stored_code
from bdh.training.config import RunConfig
from bdh.training.events import Record, Sink
from bdh.training.lineage import FILE, RULES, Lineage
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
        task: your own, in place of the one that the config describes or that its `task.type` names.
        sinks: receivers of events, beside the standard ones.
        trust_code: lets the resumed run, or `training.init_from`, run its code, fetch its data and follow its links.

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
    place: Sequence[int] | None = None,
) -> run.Run:
    """`place` has the run's number along each axis of its sweep."""
    options = in_effect(stated := stored_code.with_references(own_tasks.settled(stated, task is not None)))
    named = own_tasks.named(options)
    if task is not None and not isinstance(task, Task):
        raise Error(f"task must be an instance of a bdh.Task subclass, not {task!r}")
    if strangers := [sink for sink in sinks if not isinstance(sink, Sink)]:
        raise Error(f"each of sinks must be an instance of a bdh.Sink subclass, not {strangers[0]!r}")
    custom = own_tasks.is_custom(options) if task is None else not isinstance(task, NextTokenTask)
    name = CUSTOM if custom else options.kind
    subclass = _checked_subclass(task, options) if isinstance(task, NextTokenTask) else ""
    subclass = subclass or (name_of(named) if named and not custom else "")
    if folder:
        folder.check(stated)
        folder.check_task(name, subclass)
    devices = process.start(options.runtime, together=True)
    with process.placed(options.runtime, devices):
        resumed = bool(folder and folder.has_checkpoint())
        if custom:
            task, lineage = task or own_tasks.make(options), None
        else:
            task, lineage = _with_data(task, stated, folder)
        if isinstance(task, NextTokenTask | ReasoningTask | VisionTask):
            logger.info("Data: %s", task.data_summary if isinstance(task, VisionTask) else task.data.summary)
        with root_logger_kept():
            stored_names = checkpoints.training_names(folder.checkpoints) if folder and custom else ()
        trainer = Trainer(task, options, devices, stored_names=stored_names)
        identity = Identity(name, task.fingerprint(), trainer.total_steps, subclass=subclass, named_task=bool(named))
        detail = "float32 weights" if custom else options.summary()
        trainer.sizing.check_state_fits()
        inherited = None
        if not resumed:
            task._check_before_training()
            inherited = inherited_variables(trainer)
        trust.remember(options)
        files = {**task.files(), **({FILE: lineage.to_json()} if lineage else {})}
        facts: Record = {"task_code": _code_of(task), "first_weights": inherited and _digest(inherited)}
        facts |= {"parent": inherited and results.as_parent(options.training.init_from), "place": place}
        return run.train(
            trainer, run.Description(stated, identity, detail, files, facts), folder, sinks, history, inherited
        )


def _with_data(task: Task | None, stated: RunConfig, folder: RunFolder | None) -> tuple[Task, Lineage]:
    """A task of ours or a subclass of one, and what the weights will have trained on."""
    config, origin = origins.for_training(in_effect(stated), folder)
    lineage, resumed = config.dataset.lineage, folder and folder.has_checkpoint()
    if not resumed:
        origins.check_tokenizer(stated, origin)
    if task is None and own_tasks.named(config):
        task = own_tasks.language_task(config, origin)
    elif task is None:
        task = kind_named(config.kind).make_task(config, origin)
    elif lineage.rules != RULES and task.fingerprint() != lineage.fingerprint:
        task.data = rows_for(config, origin)  # type: ignore[attr-defined]
    if not resumed and (leaks := lineage.leaks(task._extents())):
        raise Error(
            f"training.init_from has trained on text that would validate: {some(leaks)}; give new text in "
            "dataset.validation_files, or the split that it had"
        )
    return task, lineage.after(task._extents(), task.fingerprint())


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
