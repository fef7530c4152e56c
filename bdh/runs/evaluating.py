"""Measuring a trained model on data that it has not trained on."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax

from bdh.config import build, in_effect, to_dict
from bdh.config.options import walk
from bdh.errors import Error
from bdh.language.task import NextTokenTask
from bdh.layer.edits import Edit, with_edit
from bdh.reasoning.task import ReasoningTask
from bdh.runs import configs, loading, origins, own_tasks, privacy
from bdh.runs.exports import open_model
from bdh.runs.kinds import kind_named, rows_for, with_dataset
from bdh.runtime import process
from bdh.runtime.listing import some
from bdh.training import checkpoints, run
from bdh.training.checkpoints import Which
from bdh.training.events import Record
from bdh.training.lineage import RULES, Lineage
from bdh.training.run_folder import CUSTOM, PathLike, RunFolder
from bdh.training.task import Task
from bdh.training.trainer import Trainer
from bdh.vision.probes import probe_metrics
from bdh.vision.task import VisionTask

_GIVEN = {"dataset.path", "dataset.text", "dataset.validation_files", "dataset.val_dir"}  # scored whole
_NO_OTHER_DATA = ("dataset.cache_dir", "dataset.max_cache_gb")
_Ours = NextTokenTask | ReasoningTask | VisionTask
_CURE = "name a file or folder to score, as in bdh evaluate --workdir=DIR test.txt"


def _layer_for(stored: dict[str, Any], stated: dict[str, Any], data: PathLike | None) -> dict[str, Any]:
    """The keys that make data which the user names stand alone: none of the run's files or caps apply to them."""
    if data is not None and (clash := _GIVEN & stated.keys()):
        raise Error(f"give the data as an argument or in {min(clash)}, not both")
    path = stated.get("dataset.path") if data is None else os.fspath(data)
    layer: dict[str, Any] = {"max_records": None}
    if "dataset.text" in stated:
        layer["type"] = "text"
    elif path or "dataset.validation_files" in stated:
        layer |= _files_at(path, stored, as_argument=data is not None)
    return {f"dataset.{key}": value for key, value in layer.items() if f"dataset.{key}" not in stated}


def _files_at(path: str | None, stored: dict[str, Any], as_argument: bool) -> dict[str, Any]:
    """Without a `path`, the files are those of `dataset.validation_files`."""
    dataset, vision = stored["dataset"], stored["kind"] == "vision"
    if stored["kind"] == "reasoning":
        return {"path": path, "validation_files": []}
    takes_path = next(f.rules.only for key, f, _ in walk(kind_named(stored["kind"]).schema) if key == "dataset.path")
    # An argument is plain files, unless the run reads them in pairs. A key may also say where a named set lies.
    keeps_type = dataset["type"] in (
        ["parallel"] if as_argument else takes_path if path else [*takes_path, "hugging_face"]
    )
    path = path or dataset["path"] or (None if keeps_type else ".")
    layer = {"type": dataset["type"] if keeps_type else "image_folder" if vision else "files", "path": path}
    layer |= dict.fromkeys(["train_dir", "val_dir"]) if vision else dict[str, Any](validation_files=[])
    if dataset.get("format") and Path(path or "").suffix != Path(dataset["path"] or "").suffix:
        layer["format"] = None
    return layer


def _task(config: Any, folder: RunFolder, **view: Any) -> _Ours:
    if config.kind == "language":
        config = with_dataset(config, **view)
        if own_tasks.named(config):
            return own_tasks.language_task(config, folder, grow=False)
        return NextTokenTask(config, rows_for(config, folder, grow=False))
    if config.kind == "reasoning":
        return ReasoningTask(with_dataset(config, **view))
    classes = tuple(folder.class_names())
    task = kind_named(config.kind).make_task(with_dataset(config, classes=classes, **view), folder)
    assert isinstance(task, VisionTask)
    if classes and tuple(task.source.names) != classes:
        if config.mode.type in ("classify", "saccade"):
            strangers = [name for name in task.source.names if name not in classes]
            found = f"the classes {some(strangers)}, which the model lacks" if strangers else "other classes, or none"
            raise Error(f"these images have {found}; its own are {some(classes)}")
        task.probed = False
    return task


def _on_its_split(config: Any, folder: RunFolder, lineage: Lineage, stated: Collection[str]) -> _Ours:
    """The run's own validation split, or that of the data set that the config now names."""
    stored = folder.stored_config()
    if privacy.withholds_data(to_dict(config)):
        raise Error(f"an exported model does not keep its author's data; {_CURE}")
    before, now = to_dict(in_effect(build(type(config.dataset), stored["dataset"]))), to_dict(config.dataset)
    changed = any(before[key] != now[key] for key in now if f"dataset.{key}" not in _NO_OTHER_DATA)
    changed = changed or any(key.startswith(("augment.", "vision.image_size", "mode.resolution")) for key in stated)
    same_set = stored["dataset"]["type"] == config.dataset.type
    task = _task(config, folder, lineage=lineage if same_set else dataclasses.replace(lineage, rules=RULES))
    if origins.is_own(task.config, lineage, task.fingerprint()):
        return task
    extents = task._extents()
    # Another decoder gives other pixels, and so another fingerprint, for the same images.
    same_images = config.kind == "vision" and (not extents or lineage.after(extents, "").held_out == lineage.held_out)
    if lineage.fingerprint and not changed and not same_images:
        raise Error(f"the data have changed since the run, so they no longer have its validation split; {_CURE}")
    if same_set and lineage.held_out is None and lineage.rules == 1 and extents and now.get("path"):
        raise Error(f"{folder.path} has no record of which of these data it trained on; {_CURE}")
    return task


def _on_all(config: Any, folder: RunFolder, lineage: Lineage, include_trained: bool) -> _Ours:
    """Trained images and puzzles are left out. Of the very text that it trained with, its own split is taken."""
    whole = config
    if config.kind == "language":  # with no training text, there is nothing to carry a state through
        whole = dataclasses.replace(config, training=dataclasses.replace(config.training, carry_state=False))
    view = Lineage() if include_trained else dataclasses.replace(lineage, rules=RULES)
    task = _task(whole, folder, lineage=view, whole=True)
    if config.kind == "language" and view.leaks(task._extents()):
        cap = folder.stored_config()["dataset"]["max_records"]
        own = _task(config, folder, lineage=lineage, max_records=cap)
        return own if origins.is_own(own.config, lineage, own.fingerprint()) else task
    return task


def _own_task(config: Any, folder: RunFolder, changed: bool) -> Task:
    task = own_tasks.make(config)
    if not changed and task.fingerprint() != folder.identity().data:
        raise Error("the task's data have changed since the run, so they no longer have its validation split")
    return task


def evaluate(
    workdir: Any,
    step: Which = "latest",
    sources: Sequence[Any] = (),
    baselines: bool = False,
    *,
    data: PathLike | None = None,
    include_trained: bool = False,
    raw: bool = False,
    edit: Edit | None = None,
    trust_code: bool = False,
) -> Record:
    """Measures a run on its whole validation split, or on all of some other data.

    Args:
        workdir: whatever `load` takes; or a model from it, with the weights that it has now.
        step: "latest", "best", or the step of a checkpoint.
        sources: a list of further layers for the run's config, as `load_config` takes them.
        baselines: for a vision run, whether to also probe each rollout length, the pixels, and an untrained model.
        data: a file, a folder or a glob to score. If that has a validation split by name, only it is scored.
        include_trained: whether to score what the model has trained on too. Without it, such images are left out,
            and such text is refused.
        raw: for a run with `optimizer.ema`, measures the weights as they were trained, and not their average.
        edit: `edit(name, round, values)` returns what is to stand for "x" or "y" (B, T, n) in that round.
        trust_code: lets it run the code that is stored with the run, and fetch the data that this names.

    Returns:
        The metrics, as in a `valid` line of metrics.jsonl; the `data` that they are of, and how many were `scored` in
        what `unit`; and whether the model has `trained_on` any of them, which is None if there is no record.

    Example:
        >>> from pathlib import Path
        >>> Path("test.txt").write_text("4 dragons fly")
        13
        >>> record = evaluate("run", data="test.txt")
        >>> record["scored"], record["unit"], record["trained_on"]
        (12, 'tokens', False)
    """
    if isinstance(workdir, str | os.PathLike):
        folder, loaded = open_model(workdir), None
    else:
        (folder, trust_code, _, _), variables = loading.origin_of(workdir)
        loaded = variables, workdir.step
        if raw or step not in ("latest", workdir.step):
            raise Error(f"this model has its weights from step {workdir.step}; give the step or raw to bdh.load")
    if not isinstance(sources, list | tuple):
        raise Error(f"sources must be a list of configs, not a {type(sources).__name__}")
    stored = folder.stored_config()
    stated = {
        key: value for key, value in configs.values_of(sources, stored["kind"]).items() if value or key not in _GIVEN
    }
    given = data is not None or bool(_GIVEN & stated.keys())
    custom = folder.identity().task == CUSTOM
    if custom and data is not None:
        raise Error("a task of your own finds its data itself; choose other data with its options, as --config.task.…")
    layers = [*sources, _layer_for(stored, stated, data)] if given and not custom else sources
    config = configs.stored(folder, layers, trust_code, reads_data=True, with_task=True)
    config = own_tasks.settled(config, has_task="task.type" not in stated)
    if custom and not own_tasks.named(config):
        raise Error(f"{folder.path} has a task of your own, and not its code; name that in task.type, as file.py:Name")
    devices = process.start(config.runtime, together=True)
    with process.placed(config.runtime, devices):
        variables, step = loaded or checkpoints.load_variables(folder.checkpoints, step, raw)
        lineage = Lineage(complete=False) if custom else origins.lineage_of(folder, trust_code)
        if custom:
            task = _own_task(config, folder, changed=any(not key.startswith("runtime.") for key in stated))
        elif given:
            task = _on_all(config, folder, lineage, include_trained)
        else:
            task = _on_its_split(config, folder, lineage, stated)
        if (leaks := lineage.leaks(task._extents())) and not include_trained:
            raise Error(f"the model has trained on {some(leaks)}; give other data, or --include_trained to score them")
        trainer = Trainer(task, task.config if isinstance(task, _Ours) else config, devices)
        fitted = checkpoints.fit_variables(variables, trainer.abstract_state.variables, folder.path)
        if len(jax.tree.leaves(fitted)) != len(jax.tree.leaves(trainer.abstract_state.variables)):
            raise Error(f"{folder.path} lacks weights that this config needs; evaluate it with its own model options")
        record = run.evaluate(trainer, fitted, step, with_edit(fitted, edit).get("edits"))
        if isinstance(task, VisionTask):
            model = kind_named(config.kind).open(config, folder, with_edit(variables, edit), step)
            record |= probe_metrics(task, model, baselines)
        if given or any(key.startswith(("dataset.", "training.", "task.")) for key in stated):
            del record["epoch"]  # which would count passes over data that never trained
        trained_on = bool(leaks) if leaks or lineage.complete else None
        return record | dict(zip(("data", "scored", "unit"), task._held_out(), strict=True), trained_on=trained_on)
