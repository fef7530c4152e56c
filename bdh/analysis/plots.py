"""Matplotlib figures of what the analyses find."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bdh.analysis.graph import NeuronGraph
from bdh.analysis.reading import Reading
from bdh.analysis.synapses import Synapse
from bdh.training.loggers.plots import new_figure

_POINTS = 128  # along the text; longer ones are averaged in bins
_LABELLED_TOKENS = 160


def plot_density(reading: Reading) -> Figure:
    """Draws the shares of x and y that are non-zero.

    Args:
        reading: from `read`.

    Returns:
        A matplotlib figure of two panels: both shares by layer, with a dot a head, and y's along the text.

    Example:
        >>> import bdh
        >>> lm = bdh.load("run")
        >>> reading = bdh.analysis.read(lm, "3 dragons hatch")
        >>> bdh.analysis.plot_density(reading).savefig("density.png")
    """
    figure = new_figure(12, 3.2)
    by_layer, by_position = figure.subplots(1, 2, width_ratios=[1, 2])
    layers, length, _ = reading.y_density.shape
    for colour, (name, density) in enumerate({"x": reading.x_density, "y": reading.y_density}.items()):
        by_layer.plot(density.mean((1, 2)), color=f"C{colour}", label=name)
        by_layer.plot(density.mean(1), ".", color=f"C{colour}", alpha=0.5)
    by_layer.set(title="Non-zero neurons (dots are heads)", xlabel="layer", xticks=range(layers))
    bins = np.array_split(np.arange(length), min(length, _POINTS))
    for layer, density in enumerate(reading.y_density.mean(2)):
        means = [density[places].mean() for places in bins]
        by_position.plot([places.mean() for places in bins], means, linewidth=1, label=f"layer {layer}")
    by_position.set(title="Non-zero y along the text", xlabel="token")
    for axes in (by_layer, by_position):
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    by_layer.legend()
    by_position.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def plot_graph(graph: NeuronGraph) -> Figure:
    """Draws the neuron graph's degrees and modularity beside those of random graphs.

    Args:
        graph: from `neuron_graph`.

    Returns:
        A matplotlib figure of two panels: the tails of the in- and out-degrees, and a bar for each modularity.

    Example:
        >>> import bdh
        >>> lm = bdh.load("run")
        >>> graph = bdh.analysis.neuron_graph(lm, degree=2)
        >>> bdh.analysis.plot_graph(graph).savefig("graph.png")
    """
    from scipy.stats import poisson

    figure = new_figure(9, 3.2)
    degrees, bars = figure.subplots(1, 2, width_ratios=[3, 2])
    steps = np.arange(1, max(graph.in_degrees.max(), graph.out_degrees.max()) + 1)
    for name, counts in {"in": graph.in_degrees, "out": graph.out_degrees}.items():
        reached = np.bincount(counts)[::-1].cumsum()[::-1][1:] / len(counts)
        degrees.loglog(steps[: len(reached)], reached, drawstyle="steps-pre", label=name)
    degrees.loglog(steps, poisson.sf(steps - 1, graph.in_degrees.mean()), "--", color="grey", label="random graph")
    degrees.set(title=f"{len(graph.edges):,} edges of at least {graph.threshold:.3g}", xlabel="degree")
    degrees.set(ylabel="share with that or more", ylim=(0.5 / len(graph.in_degrees), 1.5))
    degrees.legend()
    names = [name.replace("_", " ") for name in graph.modularity]
    bars.bar_label(bars.bar(names, list(graph.modularity.values()), color=["C0", "grey", "grey"]), fmt="%.2f")
    bars.set(title="Louvain modularity", ylim=(0, 1))
    return figure


def plot_synapses(
    synapses: Sequence[Synapse], traces: Float[np.ndarray, "synapses T"], tokens: Sequence[str] = ()
) -> Figure:
    """Draws the strength of synapses along a text.

    Args:
        synapses: those that were traced.
        traces: from `synapse_traces`.
        tokens: labels for the bottom axis, such as `Reading.tokens`. More than 160 are left out.

    Returns:
        A matplotlib figure with a panel for each synapse.

    Example:
        >>> import bdh
        >>> lm = bdh.load("run")
        >>> synapses = [bdh.analysis.Synapse(layer=1, pre=3, post=7)]
        >>> traces = bdh.analysis.synapse_traces(lm, "3 dragons hatch", synapses)
        >>> [axes.get_title("left") for axes in bdh.analysis.plot_synapses(synapses, traces).axes]
        ['layer 1: neuron 3 to 7']
    """
    figure = new_figure(12, 0.6 + 1.1 * len(synapses))
    panels = figure.subplots(len(synapses), sharex=True, squeeze=False)[:, 0]
    for axes, (layer, pre, post), trace in zip(panels, synapses, traces, strict=True):
        axes.fill_between(np.arange(len(trace)), trace, step="mid", alpha=0.8, linewidth=0)
        axes.set_title(f"layer {layer}: neuron {pre} to {post}", loc="left", fontsize=9)
        axes.margins(x=0.005)
    if 0 < len(tokens) <= _LABELLED_TOKENS:
        labels = ["".join(map(_drawable, token)) for token in tokens]
        turned = 90 * (max(map(len, labels)) > 1)
        panels[-1].set_xticks(range(len(labels)), labels, family="monospace", size=8, rotation=turned, parse_math=False)
        panels[-1].tick_params(axis="x", length=0)
    else:
        panels[-1].set_xlabel("token")
    return figure


def _drawable(char: str) -> str:
    """Matplotlib's own font ends with Cyrillic."""
    return "¶" if char == "\n" else char if char.isprintable() and ord(char) < 0x500 else "·"
