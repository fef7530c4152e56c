"""Joining two models into one with the neurons of both."""

import jax
import numpy as np

from bdh.analysis import walk
from bdh.errors import Error
from bdh.language.model import refuse_variant
from bdh.language.trained import LanguageModel
from bdh.layer.activations import ELEMENTWISE
from bdh.layer.roles import NEURON_AXES
from bdh.training.task import Variables

_SHARED = ("vocab_size", "n_layer", "n_embd", "n_head", "rotary_embedding", "slopes", "relu_threshold")
_SHARED_PARTS = {"activation": tuple(ELEMENTWISE), "share_weights": None, "shifted_heads": None}


def merged_variables(first: LanguageModel, second: LanguageModel) -> Variables:
    """Within each head, the first's neurons and then the second's. Embedding and readout are averaged."""
    for lm in (first, second):
        refuse_variant(walk.bdh_model(lm), "merging", **_SHARED_PARTS)
    for key in (*_SHARED, *_SHARED_PARTS):
        one, other = (getattr(lm.model.config, key) for lm in (first, second))
        if one != other:
            name = key.replace("slopes", "alibi_slopes")
            raise Error(f"model.{name} is {one} in one and {other} in the other; only their neurons may differ")
    if first.tokenizer.to_json() != second.tokenizer.to_json():
        raise Error("their vocabularies differ; tune both from one base with training.init_from, or use bytes")

    def join(path: tuple[jax.tree_util.DictKey, ...], one: np.ndarray, other: np.ndarray) -> np.ndarray:
        axis = NEURON_AXES.get(str(path[-1].key))
        return (one + other) / 2 if axis is None else np.concatenate([one, other], axis)

    return jax.tree.map_with_path(join, *jax.device_get((first.variables, second.variables)))
