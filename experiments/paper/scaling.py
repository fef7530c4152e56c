"""Section 4.2: BDH with more and more neurons, beside transformers with as many parameters, on the same tokens.

All have the size's optimizer and learning rate, which were chosen for BDH.
"""

from typing import Any

from common import Lab
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import bdh

MULTIPLIERS = {"test": [2, 24], "cpu": [1, 4, 16], "long": [4, 16, 64], "paper": [128, 512, 4096]}  # n / d


def transformer(config: Any, parameters: int, vocabulary: int) -> dict[str, Any]:
    """The one nearest in size. A block has 12·d² parameters, and the embedding and the readout have d a token each."""
    depth, step = config.model.n_layer, 2 * config.model.n_head
    width = min(range(step, 10_000, step), key=lambda d: abs(12 * depth * d**2 + 2 * vocabulary * d - parameters))
    not_its_own = {"sparsity_penalty": 0.0, "shifted_heads": 0, "share_weights": True}
    return {"type": "transformer", "n_embd": width, "mlp_internal_dim_multiplier": 4, **not_its_own}


def measured(name: str, model: dict[str, Any], metrics: list[str]) -> dict[str, Any]:
    lab.translator(name, changes={"model": model})
    return bdh.compare(lab.out / name, metrics=metrics).rows[0]


lab = Lab.from_flags(__doc__)
config = lab.config("de")
vocabulary = lab.translator().model.config.vocab_size
results: dict[str, list[dict[str, Any]]] = {"bdh": [], "transformer": []}
for multiplier in MULTIPLIERS[lab.size]:
    neurons = multiplier * config.model.n_embd
    name = "base" if multiplier == config.model.mlp_internal_dim_multiplier else f"neurons-{neurons}"
    row = measured(name, {"mlp_internal_dim_multiplier": multiplier}, ["loss", "x_density:min", "y_density:min"])
    results["bdh"].append({"neurons": neurons, **row})
    rival = transformer(config, row["parameters"], vocabulary)
    results["transformer"].append({"width": rival["n_embd"], **measured(f"transformer-{neurons}", rival, ["loss"])})

figure = Figure((10, 3), layout="constrained")
by_parameters, by_flops, density = figure.subplots(1, 3)
for axes, cost in ((by_parameters, "parameters"), (by_flops, "flops")):
    for name, rows in results.items():
        axes.plot([row[cost] for row in rows], [row["loss"] for row in rows], "o-", label=name)
    axes.set(xlabel=cost.replace("flops", "FLOPs"), xlim=(0, None), ylabel="validation loss, nats a token")
    axes.locator_params("x", nbins=4)
sizes = [row["neurons"] for row in results["bdh"]]
for name, color in (("x", "grey"), ("y", "C0")):
    density.semilogx(sizes, [row[f"{name}_density"] for row in results["bdh"]], "o-", color=color, label=name)
density.set(xlabel="neurons", ylabel="non-zero", ylim=(0, None))
density.set_xticks(sizes, [f"{size:,}" for size in sizes])
density.minorticks_off()
density.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
for axes in figure.axes:
    axes.grid(alpha=0.3)
    axes.legend()
lab.publish("scaling", results, figure)
