"""Joining two models into one with the neurons of both."""

import dataclasses

import jax
import numpy as np

from bdh.analysis import walk
from bdh.core.positions import default_slopes
from bdh.errors import Error
from bdh.language.model import BDHConfig
from bdh.language.trained import LanguageModel
from bdh.training.task import Variables

_NEURON_AXES = {"encoder": 2, "encoder_v": 2, "decoder": 1, "frequencies": 0}
_SHARED = ("vocab_size", "n_layer", "n_embd", "n_head", "rotary_embedding", "alibi_slopes", "relu_threshold")


def _effective(lm: LanguageModel) -> BDHConfig:
    config = walk.bdh_model(lm).config
    slopes = config.alibi_slopes or default_slopes(config.n_head)
    return dataclasses.replace(config, alibi_slopes=slopes if "alibi" in config.rotary_embedding else None)


def merged_variables(first: LanguageModel, second: LanguageModel) -> Variables:
    """Within each head, the first's neurons and then the second's. Embedding and readout are averaged."""
    for key in _SHARED:
        one, other = (getattr(_effective(lm), key) for lm in (first, second))
        if one != other:
            raise Error(f"model.{key} is {one} in one and {other} in the other; only their neurons may differ")
    if first.tokenizer.to_json() != second.tokenizer.to_json():
        raise Error("their vocabularies differ; tune both from one base with training.init_from, or use bytes")

    def join(path: tuple[jax.tree_util.DictKey, ...], one: np.ndarray, other: np.ndarray) -> np.ndarray:
        axis = _NEURON_AXES.get(str(path[-1].key))
        return (one + other) / 2 if axis is None else np.concatenate([one, other], axis)

    return jax.tree.map_with_path(join, *jax.device_get((first.variables, second.variables)))
