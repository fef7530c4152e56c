"""Section 5.5: degrees and modularity of the neuron graph, at several thresholds."""

from common import Lab

import bdh

lab = Lab.from_flags(__doc__)
lm = lab.translator()
graphs = {degree: bdh.analysis.neuron_graph(lm, degree=degree) for degree in (2, 4, 8)}
results = {
    f"{degree} edges a neuron": {
        "threshold": round(graph.threshold, 3),
        "largest degree in, out": [int(graph.in_degrees.max()), int(graph.out_degrees.max())],
        "modularity": {name: round(value, 3) for name, value in graph.modularity.items()},
    }
    for degree, graph in graphs.items()
}
lab.publish("graph", results, bdh.analysis.plot_graph(graphs[4]))
