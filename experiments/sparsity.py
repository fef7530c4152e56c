"""Loss against the density of y, for four ways to make the `sparse` preset sparse. It resumes if it is stopped.

python experiments/sparsity.py runs/sparsity
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

import bdh

PLAIN = {"model.sparsity_penalty": 0}
WAYS = {  # the key that varies, its values, and what else changes
    "penalty": ("model.sparsity_penalty", [0, 0.48, 1.3], {}),
    "top_k": ("model.top_k", [64], {**PLAIN, "model.activation": "top_k"}),
    "threshold": ("model.relu_threshold", [0.1, 0.25], PLAIN),
    "AdamW, weight decay": ("optimizer.weight_decay", [0.1, 1.0], {**PLAIN, "optimizer.type": "adamw"}),
}

folder, figure = Path(sys.argv[1]), Figure((6, 3.8), layout="constrained")
axes = figure.subplots()
for way, (key, values, changes) in WAYS.items():
    points = []
    for value in values:
        valid = bdh.train(bdh.load_config("sparse", changes, {key: value}), folder / f"{key}={value}").metrics["valid"]
        print(f"{way} {value}: {valid['loss']:.3f} nats, x {valid['x_density']:.1%}, y {valid['y_density']:.1%}")
        points.append((100 * valid["y_density"], valid["loss"]))
        axes.annotate(value, points[-1], (5, 4), textcoords="offset points", fontsize=8)
    axes.plot(*zip(*points, strict=True), "o-", label=way)
axes.axvline(5, color="grey", linestyle=":", label="the paper's 5%")
axes.set(xlabel="non-zero y, %", ylabel="validation loss, nats a character", xlim=(0, None))
axes.legend()
figure.savefig(folder / "sparsity.png", dpi=100)
