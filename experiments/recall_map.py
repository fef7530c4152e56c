"""Associative recall against the number of pairs and the distance, for BDH's variants and the transformer.

    python experiments/recall_map.py --workdir=runs/recall-map

All train alike, on rows with a mix of pair counts. Further configs, such as a smaller size, go before the flags.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

import bdh

MODELS = {
    "paper": {"model.shifted_heads": 0},
    "delta": {"model.shifted_heads": 0, "model.memory": "delta"},
    "gated": {"model.shifted_heads": 0, "model.decay": "gated"},
    "transformer": {"model.type": "transformer"},
    "shifted": {"model.shifted_heads": 1},
    "shifted+delta": {"model.shifted_heads": 1, "model.memory": "delta"},
    "shifted+gated": {"model.shifted_heads": 1, "model.decay": "gated"},
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("configs", nargs="*")
parser.add_argument("--workdir", type=Path, default="runs/recall-map")
parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
parser.add_argument("--pairs", type=int, nargs="+", default=[4, 16, 64, 128])
parser.add_argument("--distances", type=int, nargs="+", default=[0, 128, 512, 2048], help="blanks before the queries")
flags = parser.parse_args()


def accuracy(run: Path, pairs: int, distance: int) -> float:
    """Over about 1,000 answers, and at least 16 examples."""
    dataset = {"pairs": pairs, "distance": distance, "max_records": 16 * max(1, 64 // pairs)}
    layer = {"dataset": dataset, "training": {"block_size": 4 * pairs + distance, "batch_size": 16}}
    return round(bdh.evaluate(run, sources=[layer])["accuracy"], 3)


config, results = bdh.load_config("recall_64", *flags.configs), {}
for trial in bdh.sweep(config, flags.workdir, vary={"config": {name: MODELS[name] for name in flags.models}}):
    if trial.error:
        raise trial.error
    stored = Path(trial.workdir, "map.json")  # so that the script resumes here too
    known = json.loads(stored.read_text()) if stored.exists() else {}
    for pairs in flags.pairs:
        for distance in flags.distances:
            if (cell := f"{pairs} pairs, distance {distance}") not in known:
                known[cell] = accuracy(stored.parent, pairs, distance)
                stored.write_text(json.dumps(known))
    grid = [[known[f"{pairs} pairs, distance {distance}"] for distance in flags.distances] for pairs in flags.pairs]
    results[trial.settings["config"]] = grid

columns = min(len(results), 4)
rows = -(-len(results) // columns)
figure = Figure((2.7 * columns, 2.5 * rows + 0.3), layout="constrained")
for index, (name, grid) in enumerate(results.items()):
    axes = figure.add_subplot(rows, columns, index + 1, title=name, xlabel="distance", ylabel="pairs")
    axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    axes.set_xticks(range(len(flags.distances)), map(str, flags.distances))
    axes.set_yticks(range(len(flags.pairs)), map(str, flags.pairs))
    for row, pairs in enumerate(flags.pairs):
        for column, (distance, value) in enumerate(zip(flags.distances, grid[row], strict=True)):
            beyond = 4 * pairs + distance > config.training.block_size
            colour = "white" if value > 0.55 else "black"
            axes.text(column, row, f"{100 * value:.0f}{'*' * beyond}", ha="center", va="center", color=colour)
figure.supxlabel(f"Percent correct. * is beyond the training length of {config.training.block_size} tokens.", size=10)
figure.savefig(flags.workdir / "recall.png", dpi=100)
print(json.dumps({"pairs": flags.pairs, "distances": flags.distances, "accuracy": results}))
