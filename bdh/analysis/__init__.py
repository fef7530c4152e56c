"""Looking inside a language model from `bdh.load`. The names in `__all__` are public."""

from bdh.analysis.graph import NeuronGraph, neuron_graph
from bdh.analysis.page import coloured_text
from bdh.analysis.plots import plot_density, plot_graph, plot_synapses
from bdh.analysis.reading import Reading, read
from bdh.analysis.selectivity import selective_neurons
from bdh.analysis.synapses import Synapse, compare_synapse, find_synapses, strongest_synapses, synapse_traces
from bdh.training.loggers.plots import plot_curves

__all__ = [
    "NeuronGraph",
    "Reading",
    "Synapse",
    "coloured_text",
    "compare_synapse",
    "find_synapses",
    "neuron_graph",
    "plot_curves",
    "plot_density",
    "plot_graph",
    "plot_synapses",
    "read",
    "selective_neurons",
    "strongest_synapses",
    "synapse_traces",
]
