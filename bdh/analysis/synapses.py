"""Single entries of σ_t = Σ_{s≤t} γ^(t−s) · y_s ⊗ R_(s−t) x_s, with y from one layer and x from the next.

In a head with shifted keys, R_(s−1−t) x_(s−1) stands for R_(s−t) x_s.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from bdh.analysis import walk
from bdh.errors import Error
from bdh.language.model import refuse_variant
from bdh.language.trained import LanguageModel
from bdh.layer import positions

_CANDIDATES = 48  # neurons on each side, in each layer, whose pairs a search tries


class Synapse(NamedTuple):
    """An entry of σ, from one layer's y to the next layer's x.

    Attributes:
        layer: the later of the two layers, which count from 0.
        pre: the neuron whose y it takes, in layer `layer` − 1.
        post: the neuron whose x it takes, in `layer`.

    Example:
        >>> Synapse(1, 5, 2)
        Synapse(layer=1, pre=5, post=2)
    """

    layer: int
    pre: int
    post: int


class Comparison(NamedTuple):
    """Mann–Whitney, one-sided: in `u` of `pairs` pairs, the concept sentence raises the synapse higher."""

    u: float
    pairs: int
    p: float


def check_traceable(lm: LanguageModel) -> None:
    """σ is the Hebbian rule's sum, at a fixed rate."""
    schemes = ("rope", "alibi", "rope_alibi", "pope")
    free = dict.fromkeys(("activation", "share_weights", "shifted_heads"))
    refuse_variant(walk.bdh_model(lm), "synapse traces", rotary_embedding=schemes, **free)


def _sigma(lm: LanguageModel, text: str, synapses: np.ndarray) -> Iterator[np.ndarray]:
    """σ (S,) after each token, for synapses (S, 3). A key is a complex number, so that R is a factor."""
    config, (layer, pre, post) = lm.model.config, synapses.T
    rotate, frequencies = config.scheme.rotate, np.asarray(lm.variables["constants"]["layer"]["frequencies"])
    head, index = np.divmod(post, len(frequencies))
    slopes = np.array(config.slopes)[head] if config.slopes else 0
    turn = np.exp(-2j * np.pi * frequencies[index] * (rotate is not None))
    ageing, shifted = np.exp(-np.asarray(slopes)) * turn, head >= config.n_head - config.shifted_heads
    sigma = previous = np.zeros(len(synapses), complex)
    for _, _, x, y in walk.pieces(lm, walk.token_ids(lm, text)):
        keys = np.logaddexp(0, x[layer, :, post]) if rotate is positions.pope else x[layer, :, post]
        if rotate is positions.rope:
            keys = keys + np.where(post % 2, -1j, 1j)[:, None] * x[layer, :, post ^ 1]
        for value, key in zip(y[layer - 1, :, pre].T, keys.T, strict=True):
            sigma, previous = ageing * sigma + value * np.where(shifted, turn * previous, key), key
            yield sigma.real


def _checked(lm: LanguageModel, synapses: Sequence[Synapse]) -> np.ndarray:
    check_traceable(lm)
    config = lm.model.config
    neurons = config.n_embd * config.mlp_internal_dim_multiplier
    for layer, pre, post in synapses:
        if not (1 <= layer < config.n_layer and 0 <= pre < neurons and 0 <= post < neurons):
            raise Error(f"a synapse needs a layer from 1 to {config.n_layer - 1} and neurons below {neurons}")
    return np.array(synapses, int).reshape(-1, 3)


def synapse_traces(lm: LanguageModel, text: str, synapses: Sequence[Synapse]) -> np.ndarray:
    """Follows synapses along a text.

    Args:
        lm: a language run from `bdh.load`.
        text: what it reads.
        synapses: those to follow.

    Returns:
        (synapses, tokens): each one's value after each token.

    Example:
        >>> import bdh
        >>> synapse_traces(bdh.load("run"), "3 dragons", [Synapse(1, 5, 2)]).shape
        (1, 9)
    """
    return np.stack(list(_sigma(lm, text, _checked(lm, synapses))), 1)


def _peaks(lm: LanguageModel, texts: Sequence[str], synapses: np.ndarray) -> np.ndarray:
    """(texts, S). The peak stands for a sentence, since a model with decay has forgotten most of it by its end."""
    peaks = np.full((len(texts), len(synapses)), -np.inf)
    for row, text in zip(peaks, texts, strict=True):
        for sigma in _sigma(lm, text, synapses):
            np.maximum(row, sigma, out=row)
    return peaks


def _mean_peaks(lm: LanguageModel, texts: Sequence[str]) -> np.ndarray:
    """(2, L, n): each neuron's largest x and y in a text, averaged over the texts."""
    check_traceable(lm)
    total: np.ndarray = np.zeros(())
    for text in texts:
        highest: np.ndarray = np.zeros(())
        for _, _, x, y in walk.pieces(lm, walk.token_ids(lm, text)):
            highest = np.maximum(highest, np.stack([x.max(1), y.max(1)]))
        total = total + highest
    return total / len(texts)


def _candidates(merit: np.ndarray) -> np.ndarray:
    """All synapses (S, 3) between the neurons of highest merit (2, L, n)."""
    posts, pres = np.argsort(-merit, -1)[..., :_CANDIDATES]
    found = [(layer, pre, post) for layer in range(1, len(posts)) for pre in pres[layer - 1] for post in posts[layer]]
    return np.array(found, int).reshape(-1, 3)


def _best(candidates: np.ndarray, order: np.ndarray, count: int) -> list[Synapse]:
    """The first in `order`, leaving out those that share a neuron with an earlier one."""
    chosen: list[Synapse] = []
    for synapse in map(Synapse._make, candidates[order].tolist()):
        if len(chosen) < count and all(synapse.pre != old.pre and synapse.post != old.post for old in chosen):
            chosen.append(synapse)
    return chosen


def _check_groups(*groups: Sequence[str]) -> None:
    if any(isinstance(group, str) or not len(group) for group in groups):
        raise Error("concept and contrast must each be a non-empty list of sentences")


def strongest_synapses(lm: LanguageModel, text: str, count: int = 4) -> list[Synapse]:
    """The synapses that rise highest on a text, among the pairs of its most active neurons.

    Args:
        lm: a language run from `bdh.load`.
        text: what it reads.
        count: how many to give, at most.

    Returns:
        The strongest first; no two share a neuron.

    Example:
        >>> import bdh
        >>> [synapse.layer for synapse in strongest_synapses(bdh.load("run"), "3 dragons", count=2)]
        [1, 1]
    """
    candidates = _candidates(_mean_peaks(lm, [text]))
    return _best(candidates, np.argsort(-_peaks(lm, [text], candidates)[0]), count)


def find_synapses(lm: LanguageModel, concept: Sequence[str], contrast: Sequence[str], count: int = 4) -> list[Synapse]:
    """The synapses that best tell two sets of sentences apart, among the neurons that differ most between them.

    Thousands are tried, so judge the finds with `compare_synapse` on other sentences.

    Args:
        lm: a language run from `bdh.load`.
        concept: sentences on which a synapse should peak.
        contrast: sentences on which it should not.
        count: how many to give, at most.

    Returns:
        The best first; no two share a neuron.

    Example:
        >>> import bdh
        >>> len(find_synapses(bdh.load("run"), ["3 dragons", "a dragon"], ["7 eggs", "an egg"], count=1))
        1
    """
    _check_groups(concept, contrast)
    raised, resting = _mean_peaks(lm, concept), _mean_peaks(lm, contrast)
    candidates = _candidates((raised - resting) / np.sqrt(raised + resting + 1e-9))
    if not len(candidates):
        raise Error("a synapse joins two layers, and this model has one")
    high, low = _peaks(lm, concept, candidates), _peaks(lm, contrast, candidates)
    rank_sums = stats.rankdata(np.vstack([high, low]), axis=0)[: len(high)].sum(0)
    return _best(candidates, np.lexsort([low.mean(0) - high.mean(0), -rank_sums]), count)


def compare_synapse(lm: LanguageModel, synapse: Synapse, concept: Sequence[str], contrast: Sequence[str]) -> Comparison:
    """Tests whether a synapse peaks higher on the concept sentences, by a one-sided Mann–Whitney test.

    Args:
        lm: a language run from `bdh.load`.
        synapse: the one to test.
        concept: sentences on which it should peak.
        contrast: sentences on which it should not.

    Returns:
        `u`, in how many of the `pairs` of sentences the concept's is higher, and the p-value `p`.

    Example:
        >>> import bdh
        >>> compare_synapse(bdh.load("run"), Synapse(1, 5, 2), ["3 dragons", "a dragon"], ["7 eggs"]).pairs
        2
    """
    _check_groups(concept, contrast)
    high, low = (_peaks(lm, texts, _checked(lm, [synapse]))[:, 0] for texts in (concept, contrast))
    u, p = stats.mannwhitneyu(high, low, alternative="greater")
    return Comparison(float(u), len(high) * len(low), float(p))
