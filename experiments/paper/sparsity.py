"""Section 6.4: the shares of x and y that are non-zero, by layer and head, on held-out translations."""

import dataclasses

import numpy as np
from common import Lab, prompts

import bdh

lab = Lab.from_flags(__doc__)
lm, pairs = (
    lab.translator(),
    zip(prompts("en", lab.sentences("val", "en"), "de"), lab.sentences("val", "de"), strict=True),
)
readings = [bdh.analysis.read(lm, prompt + translation) for prompt, translation in list(pairs)[:40]]
reading = dataclasses.replace(  # one after another
    readings[0],
    tokens=[token for each in readings for token in each.tokens],
    surprise=np.concatenate([each.surprise for each in readings]),
    x_density=np.concatenate([each.x_density for each in readings], 1),
    y_density=np.concatenate([each.y_density for each in readings], 1),
)
results = {
    name: {"all": round(float(density.mean()), 3), "by layer and head": density.mean(1).round(3).tolist()}
    for name, density in {"x": reading.x_density, "y": reading.y_density}.items()
}
lab.publish("sparsity", results, bdh.analysis.plot_density(reading))
