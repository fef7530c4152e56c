"""The saccade runs of docs/results.md. It resumes, prints the folder's errors, and draws pixels.png there.

python experiments/saccades.py runs/saccades                        # all of them
python experiments/saccades.py runs/saccades sums gdpo --seeds 0 --mnist=mnist.npz
"""

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import bdh

SHORT = {"training.max_iters": 1000, "mode.num_glimpses": 4, "vision.embed_dim": 64}
STOPPING = {**SHORT, "mode.may_stop": True}
REGRESSED = {"gaze": "learned", "warp": "warped", "fovea_radius_scale": 1.6, "gaze_noise": 0.02, "gaze_discount": 0.1}
LARGE = {"dataset": {"side": 100, "clutter": 8}, "mode": {"overview_size": 25, "gaze_sigmas": [0.06]}}
FIXED = {"gaze": "fixed", "fovea_radius_scale": 1.695}  # at this radius, a glimpse just covers its cell of the grid
UNTRAINED = {"mode": {"gdpo.policy_weight": 0, "entropy_weight": 0}}
RUNS: dict[str, list[Any]] = {
    "sums": ["digit_sums"],
    "sums-wiped": ["digit_sums", {"mode.wipe_memory": True}],
    "sums-untrained": ["digit_sums", UNTRAINED],
    "cluttered-60": ["cluttered_mnist"],
    "cluttered-100": ["cluttered_mnist", LARGE],
    "gdpo": ["cluttered_mnist", STOPPING],
    "grpo": ["cluttered_mnist", STOPPING, {"mode.gdpo.decoupled": False}],
    "backprop": ["cluttered_mnist", SHORT, {"mode": {**REGRESSED, "gdpo.enabled": False}, "vision.embed_dim": 128}],
    "scenes": ["photo_scenes"],
    "scenes-grid": ["photo_scenes", {"mode": {**FIXED, "num_glimpses": 4, "glimpse_size": 16}}],
    "scenes-downsample": ["photo_scenes", {"mode": {**FIXED, "num_glimpses": 1, "glimpse_size": 32}}],
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("names", nargs="*", default=list(RUNS), help=", ".join(RUNS))
parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
parser.add_argument("--mnist", help="mnist.npz; downloaded by default")
parser.add_argument("--imagenette", help="its folder; likewise")
flags = parser.parse_args()
if unknown := set(flags.names) - set(RUNS):
    parser.error(f"there is no run named {' or '.join(sorted(unknown))}")

for name in flags.names:
    preset, *changes = RUNS[name]
    data = {"path": flags.imagenette} if preset == "photo_scenes" else {"path": flags.mnist, "validate_on": "test"}
    for seed in flags.seeds:
        last = {"dataset": data, "seed": seed, "training.eval_frequency": 0}
        bdh.train(bdh.load_config(f"vision/{preset}", *changes, last), flags.folder / name / str(seed))

figure = Figure((6, 3.8), layout="constrained")
axes = figure.subplots()
for name in filter(lambda name: (flags.folder / name).exists(), RUNS):
    seeds = sorted((flags.folder / name).iterdir())
    rows = [bdh.compare(seed, metrics=["accuracy", "pixels_sampled:min"]).rows[0] for seed in seeds]
    print(
        name,
        *(f"{1 - r['accuracy']:.2%}, {r['pixels_sampled']:.0f} pixels, {r['seconds']:.0f} s" for r in rows),
        sep=" | ",
    )
    if name in ("gdpo", "grpo", "backprop"):
        after = {f"accuracy_after_{count}": 16**2 * count + 20**2 * (name != "backprop") for count in range(1, 5)}
        [means] = bdh.compare(seeds, metrics=list(after)).rows
        [line] = axes.plot(after.values(), [100 * means[each] for each in after], ".-", label=name)
        if name != "backprop":
            stops = [(row["pixels_sampled"], 100 * row["accuracy"]) for row in rows]
            axes.plot(
                *zip(*stops, strict=True),
                "*",
                color=line.get_color(),
                markersize=9,
                label=f"{name}, stopping by itself",
            )
if axes.lines:
    axes.set(xlabel="pixels sampled, of 3,600", ylabel="test accuracy, %", xlim=(0, None), ylim=(85, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(flags.folder / "pixels.png", dpi=100)
