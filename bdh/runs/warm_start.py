"""`training.init_from`: another run's weights, and a report of what they cover."""

import logging
from collections.abc import Mapping

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bdh.errors import Error
from bdh.language.task import NextTokenTask
from bdh.language.tokenizers import read_tokenizer
from bdh.runs.exports import open_model
from bdh.training import checkpoints
from bdh.training.optimizer import path_names
from bdh.training.task import Variables
from bdh.training.trainer import Trainer

logger = logging.getLogger(__name__)

_NEARLY_NOTHING = 0.1  # of the parameters


def inherited_variables(trainer: Trainer) -> Variables | None:
    """The model's tree, with None for what starts afresh."""
    source, wanted = trainer.config.training.init_from, trainer.abstract_state.variables
    if source is None:
        return None
    folder, name = open_model(source), f"training.init_from ({source})"
    folder.identity()
    stored, _ = checkpoints.load_variables(folder.checkpoints, "latest")
    if isinstance(task := trainer.task, NextTokenTask):
        before, now = read_tokenizer(folder.path / "vocab.json").vocab_size, task.data.tokenizer.vocab_size
        stored = _with_new_tokens(stored, wanted, before, now, trainer.config.seed) if now > before else stored
    suited = trainer.task._transferable(stored, wanted, folder.class_names())
    fitted = checkpoints.fit_variables(stored if suited is None else suited, wanted, name)
    found = {path_names(path): leaf.size for path, leaf in jax.tree.leaves_with_path(fitted["params"])}
    if not found and suited is None:
        raise Error(f"{name} has none of this model's parameters")

    taken = {path_names(path): path_names(path) in found for path, _ in jax.tree.leaves_with_path(wanted["params"])}
    share = sum(found.values()) / trainer.parameter_count
    report = f"training.init_from has {len(found)} of this model's {len(taken)} arrays, {share:.0%} of its parameters"
    for heading, side in (("Taken", True), ("Starting afresh", False)):
        if (parts := _parts(taken, side)) and len(found) < len(taken):
            report += f". {heading}: {', '.join(parts)}"
    if share < _NEARLY_NOTHING:
        logger.warning("%s. That is nearly nothing: the two models have other parts or sizes", report)
    else:  # a language model that lacks any part is hardly the same model; an encoder's heads are meant to change
        logger.log(logging.WARNING if suited is None and len(found) < len(taken) else logging.INFO, "%s", report)
    return fitted


def _with_new_tokens(stored: Variables, wanted: Variables, before: int, now: int, seed: int) -> Variables:
    """Each new token's entries start at the mean of the old ones', with the noise of a fresh model."""
    logger.info("%d new characters join the vocabulary", now - before)
    arrays, shapes, random = flatten_dict(stored), flatten_dict(wanted), np.random.default_rng(seed)
    for path in sorted(arrays.keys() & shapes.keys()):
        for axis, sizes in enumerate(zip(arrays[path].shape, shapes[path].shape, strict=False)):
            if sizes == (before, now):
                old = np.moveaxis(arrays[path], axis, 0)
                new = old.mean(0) + random.normal(0, 0.02, (now - before, *old.shape[1:]))
                arrays[path] = np.moveaxis(np.concatenate([old, new], dtype=old.dtype), 0, axis)
    return unflatten_dict(arrays)


def _parts(taken: Mapping[tuple[str, ...], bool], side: bool) -> list[str]:
    """The largest modules whose arrays are all on that side."""
    mixed = {path[:end] for path, own in taken.items() if own != side for end in range(len(path))}
    wholes = (
        next(path[:end] for end in range(1, len(path) + 1) if path[:end] not in mixed)
        for path, own in taken.items()
        if own == side and path
    )
    return ["/".join(path) for path in dict.fromkeys(wholes)]
