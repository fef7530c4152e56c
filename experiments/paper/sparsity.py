"""Section 6.4: the shares of x and y that are non-zero, by layer and head, on held-out translations."""

from common import Lab, stream

import bdh

lab = Lab.from_flags(__doc__)
text = "".join(stream("en", lab.sentences("val", "en")[:40], "de", lab.sentences("val", "de")[:40]))
reading = bdh.analysis.read(lab.translator(), text)
results = {
    name: {"all": round(density.mean(), 3), "by layer and head": density.mean(1).round(3).tolist()}
    for name, density in {"x": reading.x_density, "y": reading.y_density}.items()
}
lab.publish("sparsity", results, bdh.analysis.plot_density(reading))
