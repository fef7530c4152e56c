"""A trained model with more neurons, or with fewer."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, Int

from bdh.analysis import walk
from bdh.errors import Error
from bdh.language.model import refuse_variant
from bdh.language.trained import LanguageModel
from bdh.layer.config import LayerConfig
from bdh.layer.roles import NEURON_AXES
from bdh.training.task import Variables


def check_resizable(lm: LanguageModel, what: str, *activations: str) -> None:
    """A neuron whose x is 0 must have no effect."""
    free = dict.fromkeys(("decay", "share_weights", "shifted_heads"))
    schemes = ("rope", "alibi", "rope_alibi")  # under PoPE a silent neuron has a key all the same
    model = walk.bdh_model(lm)
    refuse_variant(model, what, rotary_embedding=schemes, memory=("hebbian", "delta"), activation=activations, **free)


def _along_neurons(variables: Variables, change: Callable[[str, np.ndarray, int], np.ndarray]) -> Variables:
    def visit(path: tuple[jax.tree_util.DictKey, ...], leaf: np.ndarray) -> np.ndarray:
        axis = NEURON_AXES.get(name := str(path[-1].key))
        return leaf if axis is None else np.asarray(change(name, leaf, axis), leaf.dtype)

    return jax.tree.map_with_path(visit, jax.device_get(variables))


def grown(lm: LanguageModel, after: LayerConfig, seed: int) -> Variables:
    """Each new neuron takes a share of an old one's x, so that all scores stay the same, and writes nothing yet.

    It has a gate of its own, so the two part in training. One that began silent or faint would not learn.
    """
    check_resizable(lm, "growing", "relu", "identity")
    before, rng = lm.model.config, np.random.default_rng(seed)
    if before.relu_threshold:
        raise Error("growing cannot serve model.relu_threshold, under which a neuron's x cannot be shared out")
    size = before.scheme.neurons_a_frequency
    units, added = before.neurons // size, (after.neurons - before.neurons) // size
    parents = np.arange(added) * units // added  # from all over the range of frequencies
    shares = np.repeat((1 + np.bincount(parents, minlength=units)) ** -0.5, size)

    def extend(name: str, leaf: np.ndarray, axis: int) -> np.ndarray:
        if name in ("encoder", "decoder"):
            leaf = leaf * shares if name == "encoder" else leaf / shares[:, None]
        new = leaf.take(parents if name == "logits" else _neurons(parents, size), axis)
        if name in ("encoder_v", "decoder"):
            new = leaf.std() * rng.standard_normal(new.shape) if name == "encoder_v" else np.zeros_like(new)
        return np.concatenate([leaf, new], axis)

    return _along_neurons(lm.variables, extend)


def _neurons(units: Int[np.ndarray, "... units"], size: int) -> Int[np.ndarray, "... N"]:
    """A unit is a neuron, or under RoPE a pair."""
    return (size * units[..., None] + np.arange(size)).reshape(*units.shape[:-1], -1)


def activity(lm: LanguageModel, text: str) -> Float[np.ndarray, "H units"]:
    """Each neuron's summed x², or under RoPE each pair's. There all heads share a frequency, so they count as one."""
    config = lm.model.config
    total = sum(np.square(piece.x, dtype=float).sum((0, 1)) for piece in walk.pieces(lm, walk.token_ids(lm, text)))
    units = np.reshape(total, (config.n_head, -1, config.scheme.neurons_a_frequency)).sum(-1)
    return np.broadcast_to(units.sum(0), units.shape) if config.scheme.rotate else units


def pruned(lm: LanguageModel, kept: Int[np.ndarray, "H units"]) -> Variables:
    neurons = _neurons(kept, lm.model.config.scheme.neurons_a_frequency)

    def select(name: str, leaf: np.ndarray, axis: int) -> np.ndarray:
        if name == "frequencies":
            return leaf[neurons[0]]
        by_head = zip(leaf, kept if name == "logits" else neurons, strict=True)
        return np.stack([head.take(own, axis - 1) for head, own in by_head])

    return _along_neurons(lm.variables, select)
