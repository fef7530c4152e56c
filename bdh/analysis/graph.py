"""The neuron graph G = decoder · encoder: how strongly one neuron's y drives another's x in the next layer."""

import dataclasses
from collections.abc import Iterator

import networkx as nx
import numpy as np

from bdh.analysis import walk
from bdh.errors import Error
from bdh.language.model import refuse_variant
from bdh.language.trained import LanguageModel

_BLOCK = 1 << 23  # entries of G at once
_MOST_EDGES = 2_000_000


@dataclasses.dataclass(frozen=True)
class NeuronGraph:
    """The entries of G that reach `threshold`.

    Attributes:
        edges: (E, 2) from and to.
        in_degrees: (n,)
        out_degrees: (n,)
        modularity: Louvain's, without directions or weights, for "model", and for a "random" graph and a
            thresholded "low_rank" Gaussian product with as many neurons and edges.

    Example:
        >>> import bdh
        >>> sorted(neuron_graph(bdh.load("run")).modularity)
        ['low_rank', 'model', 'random']
    """

    threshold: float
    modularity: dict[str, float]
    edges: np.ndarray = dataclasses.field(repr=False)
    in_degrees: np.ndarray = dataclasses.field(repr=False)
    out_degrees: np.ndarray = dataclasses.field(repr=False)


def _blocks(left: np.ndarray, right: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """left · right, flat, a few rows at a time, each with the index of its first entry."""
    rows = max(1, _BLOCK // len(left))
    for first in range(0, len(left), rows):
        yield first * len(left), (left[first : first + rows] @ right).ravel()


def _largest(left: np.ndarray, right: np.ndarray, count: int, floor: float = -np.inf) -> tuple[np.ndarray, float]:
    """The (row, column) of at most `count` largest entries that reach `floor`, and the least of them."""
    places, values = np.zeros(0, int), np.zeros(0, np.float32)
    for offset, block in _blocks(left, right):
        found = np.flatnonzero(block >= floor)
        places, values = np.append(places, offset + found), np.append(values, block[found])
        if len(values) > count:
            kept = np.argpartition(values, -count)[-count:]
            places, values = places[kept], values[kept]
            floor = float(values.min())
    return np.stack(np.divmod(np.sort(places), len(left)), 1), float(values.min(initial=np.inf))


def _modularity(edges: np.ndarray, seed: int) -> float:
    graph = nx.Graph(edge for edge in edges.tolist() if edge[0] != edge[1])
    if not graph.number_of_edges():
        return float("nan")
    return nx.community.modularity(graph, nx.community.louvain_communities(graph, seed=seed))


def check_has_graph(lm: LanguageModel) -> None:
    """G is a product of two matrices only if a layer's y goes straight into the next encoder."""
    model = walk.bdh_model(lm)
    free = ("memory", "decay", "activation", "shifted_heads", *["share_weights"] * (model.config.n_layer > 1))
    refuse_variant(model, "the neuron graph", **dict.fromkeys(free))


def neuron_graph(
    lm: LanguageModel, threshold: float | None = None, degree: float = 4, seed: int = 0, *, layer: int = 0
) -> NeuronGraph:
    """The largest entries of G = decoder · encoder, which is never held whole.

    Args:
        lm: a language run from `bdh.load`.
        threshold: the least entry to keep.
        degree: without a threshold, how many entries to keep for each neuron, on average.
        seed: for the random baselines and the search for communities.
        layer: in a model whose layers have their own weights, G leads from this one's y to the next one's x.

    Returns:
        The edges, degrees and modularities.

    Example:
        >>> import bdh
        >>> graph = neuron_graph(bdh.load("run"), degree=2)
        >>> float(graph.in_degrees.mean())
        2.0
    """
    check_has_graph(lm)
    config, weights = lm.model.config, lm.variables["params"]["layer"]
    if layer not in range(max(config.n_layer - 1, config.share_weights)):
        raise Error(f"the neuron graph leads from a layer to the next, and this model has {config.n_layer}")
    own, following = (weights if config.share_weights else weights[f"layer_{index}"] for index in (layer, layer + 1))
    left, right = (
        np.asarray(own["decoder"]).reshape(-1, config.n_embd),
        np.hstack(list(np.asarray(following["encoder"]))),
    )
    neurons = len(left)
    if threshold is None:
        if not 1 <= degree * neurons <= _MOST_EDGES:
            raise Error(f"degree must give between 1 and {_MOST_EDGES:,} edges among {neurons} neurons, not {degree}")
        edges, threshold = _largest(left, right, round(degree * neurons))
    else:
        edges, _ = _largest(left, right, _MOST_EDGES + 1, threshold)
        if not 1 <= len(edges) <= _MOST_EDGES:
            raise Error(f"the threshold {threshold} keeps {'too many' if len(edges) else 'no'} edges; try degree")

    rng = np.random.default_rng(seed)
    uniform = np.stack(np.divmod(rng.choice(neurons**2, len(edges), replace=False), neurons), 1)
    gaussian = (rng.standard_normal(each.shape, np.float32) for each in (left, right))
    graphs = {"model": edges, "random": uniform, "low_rank": _largest(next(gaussian), next(gaussian), len(edges))[0]}
    out_degrees, in_degrees = (np.bincount(ends, minlength=neurons) for ends in edges.T)
    modularity = {name: _modularity(each, seed) for name, each in graphs.items()}
    return NeuronGraph(threshold, modularity, edges, in_degrees, out_degrees)
