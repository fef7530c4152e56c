"""Training, opening and evaluating runs."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

import jax

from bdh import runtime
from bdh.api import configs
from bdh.api.kinds import kind_named
from bdh.config import build, in_effect, to_dict
from bdh.config.layers import binding_differences, flatten, ignored
from bdh.config.options import unused_keys
from bdh.errors import Error
from bdh.isolation import root_logger_kept
from bdh.language.data import open_rows
from bdh.language.task import NextTokenTask
from bdh.language.tokenizers import TokenizerConfig
from bdh.language.trained import LanguageModel
from bdh.training import checkpoints, run, stored_code
from bdh.training.checkpoints import Which
from bdh.training.config import RunConfig
from bdh.training.events import Record, Sink
from bdh.training.native import open_model
from bdh.training.program import Program
from bdh.training.run_folder import CUSTOM, IMPORTED, Identity, PathLike, RunFolder
from bdh.training.task import Task, Variables
from bdh.vision.probes import probe_metrics
from bdh.vision.task import VisionTask

logger = logging.getLogger(__name__)

_DATA_KEYS = ("dataset.", "augment.", "vision.image_size")


@dataclasses.dataclass(frozen=True)
class Saved:
    """What `bdh.load` returns for a run of your own task."""

    variables: Variables = dataclasses.field(repr=False)
    step: int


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
    devices = runtime.start(options.runtime, together=True)
    with runtime.placed(options.runtime, devices):
        if task is None:
            origin = _origin(options, folder)
            if not (folder and folder.has_checkpoint()):
                _check_tokenizer(stated, origin)
            task = kind_named(options.kind).make_task(options, origin)
        if isinstance(task, NextTokenTask | VisionTask):
            logger.info("Data: %s", task.data.summary if isinstance(task, NextTokenTask) else task.data_summary)
        with root_logger_kept():
            stored_names = checkpoints.training_names(folder.checkpoints) if folder and custom else ()
        program = Program(task, options, devices, stored_names=stored_names)
        identity = Identity(name, task.fingerprint(), program.total_steps, subclass=subclass)
        detail = "float32 weights" if custom else options.summary()
        return run.train(program, stated, folder, identity, detail, sinks, history)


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


def _builds_chars(config: RunConfig) -> bool:
    return flatten(to_dict(config))["dataset.tokenizer.type"] == "char" and not config.training.init_from


def _check_data(folder: RunFolder, config: RunConfig, task: Task) -> None:
    """Says so when an evaluation is not on the run's own validation data."""
    if (trained_on := folder.identity().data) in (IMPORTED, task.fingerprint()):
        return
    before, now = flatten(folder.stored_config()), flatten(json.loads(json.dumps(to_dict(config))))
    used = before.keys() - unused_keys(config).keys()
    if any(now.get(key) != before[key] for key in used if key.startswith(_DATA_KEYS)):
        logger.info("These are other data than the run's")
    elif isinstance(task, NextTokenTask) and _builds_chars(config) and open_rows(task.config).fingerprint == trained_on:
        pass  # a vocabulary that grows as it reads has wider ids, and so another fingerprint
    elif isinstance(task, VisionTask) and task.source.drawn:
        raise Error(
            "the images have changed since the run, so a split drawn now would validate on images that it trained on; "
            "restore them, or give a folder with train/ and val/ in --config.dataset.path"
        )
    else:
        logger.warning("The data have changed since the run; without validation files, it may have trained on these")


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
    with root_logger_kept(), runtime.placed(config.runtime, runtime.find_devices(config.runtime)):
        variables, step = checkpoints.load_variables(folder.checkpoints, which)
        if folder.identity().task == CUSTOM:
            return Saved(variables, step)
        return kind_named(config.kind).open(config, folder, variables, step)


def evaluate(
    workdir: PathLike,
    step: Which = "latest",
    sources: Sequence[Any] = (),
    baselines: bool = False,
    *,
    trust_code: bool = False,
) -> Record:
    """Measures a run on its whole validation split, or on other data.

    Args:
        workdir: whatever `load` takes.
        step: "latest", "best", or the step of a checkpoint.
        sources: a list of further layers for the run's config, as `load_config` takes them.
        baselines: for a vision run, whether to also probe each rollout length, the pixels, and an untrained model.
        trust_code: lets it run the code that is stored with the run.

    Returns:
        The metrics, as in a `valid` line of metrics.jsonl.

    Example:
        >>> evaluate("run", sources=[{"training.block_size": 32}])["loss"] > 0
        True
    """
    folder, which = open_model(workdir), step
    if not isinstance(sources, list | tuple):
        raise Error(f"sources must be a list of configs, not a {type(sources).__name__}")
    if folder.identity().task == CUSTOM:
        raise Error(f"{folder.path} was trained with a task of your own, which only your code can evaluate")
    config = configs.stored(folder, sources, trust_code)
    devices = runtime.start(config.runtime, together=True)
    with runtime.placed(config.runtime, devices):
        variables, step = checkpoints.load_variables(folder.checkpoints, which)
        kind = kind_named(config.kind)
        task = kind.make_task(config, folder)
        _check_data(folder, config, task)
        program = Program(task, config, devices)
        fitted = checkpoints.fit_variables(variables, program.abstract_state.variables, folder.path)
        if len(jax.tree.leaves(fitted)) != len(jax.tree.leaves(program.abstract_state.variables)):
            raise Error(f"{folder.path} lacks weights that this config needs; evaluate it with its own model options")
        record = run.evaluate(program, fitted, step)
        if isinstance(task, VisionTask):
            record |= probe_metrics(task, kind.open(config, folder, variables, step), baselines)
        return record
