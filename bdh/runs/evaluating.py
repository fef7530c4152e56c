"""Measuring a trained model on held-out data."""

import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax

from bdh.config import to_dict
from bdh.config.layers import flatten
from bdh.config.options import unused_keys
from bdh.errors import Error
from bdh.language.data import open_rows
from bdh.language.task import NextTokenTask
from bdh.layer.edits import Edit, with_edit
from bdh.runs import configs, loading
from bdh.runs.exports import open_model
from bdh.runs.kinds import kind_named
from bdh.runtime import process
from bdh.training import checkpoints, run
from bdh.training.checkpoints import Which
from bdh.training.config import RunConfig
from bdh.training.events import Record
from bdh.training.run_folder import CUSTOM, IMPORTED, RunFolder
from bdh.training.task import Task
from bdh.training.trainer import Trainer
from bdh.vision.probes import probe_metrics
from bdh.vision.task import VisionTask

logger = logging.getLogger(__name__)

_DATA_KEYS = ("dataset.", "augment.", "vision.image_size")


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


def evaluate(
    workdir: Any,
    step: Which = "latest",
    sources: Sequence[Any] = (),
    baselines: bool = False,
    *,
    edit: Edit | None = None,
    trust_code: bool = False,
) -> Record:
    """Measures a run on its whole validation split, or on other data.

    Args:
        workdir: whatever `load` takes; or a model from it, with the weights that it has now.
        step: "latest", "best", or the step of a checkpoint.
        sources: a list of further layers for the run's config, as `load_config` takes them.
        baselines: for a vision run, whether to also probe each rollout length, the pixels, and an untrained model.
        edit: `edit(name, round, values)` returns what is to stand for "x" or "y" (B, T, n) in that round.
        trust_code: lets it run the code that is stored with the run.

    Returns:
        The metrics, as in a `valid` line of metrics.jsonl.

    Example:
        >>> evaluate("run", sources=[{"training.block_size": 32}])["loss"] > 0
        True
    """
    if isinstance(workdir, str | os.PathLike):
        folder, loaded = open_model(workdir), None
    else:
        (folder, trust_code, _, _), variables = loading.origin_of(workdir)
        loaded = variables, workdir.step
        if step not in ("latest", workdir.step):
            raise Error(f"this model is from step {workdir.step}; give the step to bdh.load")
    if not isinstance(sources, list | tuple):
        raise Error(f"sources must be a list of configs, not a {type(sources).__name__}")
    if folder.identity().task == CUSTOM:
        raise Error(f"{folder.path} was trained with a task of your own, which only your code can evaluate")
    config = configs.stored(folder, sources, trust_code)
    devices = process.start(config.runtime, together=True)
    with process.placed(config.runtime, devices):
        variables, step = loaded or checkpoints.load_variables(folder.checkpoints, step)
        kind = kind_named(config.kind)
        task = kind.make_task(config, folder)
        _check_data(folder, config, task)
        trainer = Trainer(task, config, devices)
        fitted = checkpoints.fit_variables(variables, trainer.abstract_state.variables, folder.path)
        if len(jax.tree.leaves(fitted)) != len(jax.tree.leaves(trainer.abstract_state.variables)):
            raise Error(f"{folder.path} lacks weights that this config needs; evaluate it with its own model options")
        record = run.evaluate(trainer, fitted, step, with_edit(fitted, edit).get("edits"))
        if isinstance(task, VisionTask):
            record |= probe_metrics(task, kind.open(config, folder, with_edit(variables, edit), step), baselines)
        return record
