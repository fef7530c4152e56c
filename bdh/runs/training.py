"""Training, opening and evaluating runs."""

import logging
from collections.abc import Sequence
from typing import Any

from bdh.config import build, in_effect, to_dict
from bdh.config.layers import binding_differences, flatten, ignored
from bdh.errors import Error
from bdh.isolation import root_logger_kept
from bdh.language.task import NextTokenTask
from bdh.language.tokenizers import TokenizerConfig
from bdh.runs import configs
from bdh.runs.exports import open_model
from bdh.runs.kinds import kind_named
from bdh.runs.warm_start import inherited_variables
from bdh.runtime import process
from bdh.training import checkpoints, run, stored_code
from bdh.training.config import RunConfig
from bdh.training.events import Sink
from bdh.training.run_folder import CUSTOM, Identity, PathLike, RunFolder
from bdh.training.task import Task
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
        if task is None:
            origin = _origin(options, folder)
            if not (folder and folder.has_checkpoint()):
                _check_tokenizer(stated, origin)
            task = kind_named(options.kind).make_task(options, origin)
        if isinstance(task, NextTokenTask | VisionTask):
            logger.info("Data: %s", task.data.summary if isinstance(task, NextTokenTask) else task.data_summary)
        with root_logger_kept():
            stored_names = checkpoints.training_names(folder.checkpoints) if folder and custom else ()
        trainer = Trainer(task, options, devices, stored_names=stored_names)
        identity = Identity(name, task.fingerprint(), trainer.total_steps, subclass=subclass)
        detail = "float32 weights" if custom else options.summary()
        trainer.sizing.check_state_fits()
        inherited = None
        if not (folder and folder.has_checkpoint()):
            task._check_before_training()
            inherited = inherited_variables(trainer)
        return run.train(trainer, stated, folder, identity, detail, sinks, history, inherited)


def _checked_subclass(task: NextTokenTask, config: RunConfig) -> str:
    """Its name. The run's config is what loads its model later, so that must be the task's own."""
    if not isinstance(config, type(task.config)) or config.dataset != task.config.dataset:
        raise Error(f"{type(task).__name__} was made with another dataset than train is given; give both one config")
    for key in binding_differences(task.config, config):
        if key.startswith("model.") or key in ("training.block_size", "training.carry_state", "training.batch_size"):
            raise Error(f"{type(task).__name__} was made with another {key} than train is given; give both one config")
    return "" if type(task).__module__.startswith("bdh.") else type(task).__name__


def _origin(config: RunConfig, folder: RunFolder | None) -> RunFolder | None:
    """The run whose vocabulary this one must keep: it is fine-tuned, or another SentencePiece might learn another."""
    if folder and folder.has_checkpoint():
        stored, tokenizer = folder.stored_config(), getattr(getattr(config, "dataset", None), "tokenizer", None)
        theirs = in_effect(build(TokenizerConfig, stored["dataset"].get("tokenizer", {})))
        learned = theirs.type == "subword" and tokenizer == theirs
        return folder if stored["training"]["init_from"] or config.training.init_from or learned else None
    if config.training.init_from is None:
        return None
    try:
        source = open_model(config.training.init_from)
        task = source.identity().task
    except Error as error:
        raise Error(f"training.init_from: {error}") from error
    if task != config.kind:
        raise Error(f"training.init_from ({config.training.init_from}) is a {task} run, not a {config.kind} run")
    return source


def _check_tokenizer(config: RunConfig, origin: RunFolder | None) -> None:
    """Weights go with their own vocabulary, so another one that the user names cannot be had."""
    theirs, ours = flatten(origin.stored_config()) if origin else {}, flatten(to_dict(config))
    for key, value in theirs.items():
        if key.startswith("dataset.tokenizer.") and ours[key] != value:
            reason = f"these weights keep their own vocabulary, made with {value!r}"
            if key.endswith((".type", ".name")):
                raise Error(f"{key} is {ours[key]!r}, but {reason}; leave that key out, or give it that value")
            logger.warning("%s", ignored(key, ours[key], reason))
