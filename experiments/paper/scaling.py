"""Section 4.2: BDH beside a transformer with as many parameters, on the same translations, loop and tokens.

Each model and size takes the best of the same learning rates. This script trains both of BDH's layers.
"""

from typing import Any

from common import LAYERS, Lab
from matplotlib.figure import Figure

import bdh

WIDTHS = {"test": [8], "cpu": [48, 96], "paper": [512, 1024, 2896]}
RATES = {"test": [0.02, 0.04], "cpu": [0.012], "paper": [5e-4, 1e-3, 2e-3]}
STEPS = {"test": 40, "cpu": 250, "paper": 40_000}


def models(width: int, depth: int) -> dict[str, dict[str, Any]]:
    """A transformer's block has 12·d² parameters, and so do 4·d neurons."""
    narrow = min(width, 256)  # the paper grows only the neurons
    shape = {"n_embd": narrow, "mlp_internal_dim_multiplier": round(4 * (width / narrow) ** 2)}
    shared = {**shape, "mlp_internal_dim_multiplier": depth * shape["mlp_internal_dim_multiplier"]}
    paper = {**LAYERS["paper"]["model"], "share_weights": True}
    return {
        "bdh": {**paper, **shared},
        "variant": {**LAYERS["variant"]["model"], **shape},
        "transformer": {**paper, "type": "transformer", "n_embd": width, "mlp_internal_dim_multiplier": 4},
    }


lab = Lab.from_flags(__doc__)
if lab.size not in WIDTHS:
    raise SystemExit(f"--size must be one of {', '.join(WIDTHS)} for this script")
config = lab.config("de", {"training": {"carry_state": False, "max_iters": STEPS[lab.size], "eval_frequency": 0}})
results: dict[str, list[dict[str, Any]]] = {}
for width in WIDTHS[lab.size]:
    for name, model in models(width, config.model.n_layer).items():
        folder = lab.out / "scaling" / f"{name}-{width}"
        bdh.sweep([config, {"model": model}], folder, vary={"optimizer.learning_rate": RATES[lab.size]})
        results.setdefault(name, []).append(min(bdh.compare(folder).rows, key=lambda row: row["loss"]))

figure = Figure((10, 3), layout="constrained")
panels = figure.subplots(1, 3, sharey=True)
for axes, cost in zip(panels, ("parameters", "flops", "seconds"), strict=True):
    for name, rows in results.items():
        axes.plot([row[cost] for row in rows], [row["loss"] for row in rows], "o-", label=name)
    axes.set(xlabel=cost.replace("flops", "FLOPs"), xlim=(0, None))
    axes.locator_params("x", nbins=4)
    axes.grid(alpha=0.3)
panels[0].set_ylabel("validation loss, nats a token")
panels[0].legend()
lab.publish("scaling", results, figure)
