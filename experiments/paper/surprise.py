"""Section 6.4: does y fall quiet on predictable input?

The text is a fixed warm-up of 13 letters, then a random word of 8 letters said 8 times, over and over.
"""

import string

import numpy as np
from common import Lab
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import bdh

WARM_UP, WORD, TIMES = "hatchlingwake", 8, 8
PERIOD = len(WARM_UP) + WORD * TIMES
PHASES = {"warm-up": slice(0, 13), "memorizing": slice(13, 21), "repeating": slice(29, PERIOD)}
ROUNDS = {"test": 20, "cpu": 20_000, "long": 20_000, "paper": 1_000_000}
CHANGES = {
    "test": {"training.block_size": 16},
    "cpu": {"training": {"block_size": 128, "max_iters": 400}},
    "long": {"model.n_layer": 4, "training": {"max_iters": 600, "eval_frequency": 0}},
    "paper": {"model.n_layer": 4, "training.max_iters": 2000},
}


def rounds(count: int, seed: int) -> str:
    words = np.random.default_rng(seed).choice(list(string.ascii_lowercase), (count, WORD))
    return "".join(WARM_UP + "".join(word) * TIMES for word in words)


lab = Lab.from_flags(__doc__)
lab.out.mkdir(parents=True, exist_ok=True)
(lab.out / "words.txt").write_text(rounds(ROUNDS[lab.size], seed=0))
dataset = {"type": "files", "path": str(lab.out / "words.txt"), "train_split_ratio": 0.99, "tokenizer.type": "byte"}
config = bdh.load_config(*lab.sources(), {"dataset": dataset, "training.carry_state": True}, CHANGES[lab.size])
reading = bdh.analysis.read(bdh.load(bdh.train(config, lab.out / "surprise").workdir), rounds(65, seed=1))

# The first round has no past, so it is left out.
density = reading.y_density.mean(2).reshape(len(reading.y_density), -1, PERIOD)[:, 1:].mean(1)
nats = reading.surprise.reshape(-1, PERIOD)[1:].mean(0)
results = {
    name: {"nats": round(float(nats[span].mean()), 3), "y by layer": density[:, span].mean(1).round(3).tolist()}
    for name, span in PHASES.items()
}

figure = Figure((9, 4), layout="constrained")
above, below = figure.subplots(2, sharex=True, height_ratios=[2, 1])
above.plot(density.T, label=[f"layer {layer}" for layer in range(len(density))])
above.set(ylabel="non-zero y", ylim=(0, None))
above.yaxis.set_major_formatter(PercentFormatter(1))
figure.legend(loc="outside right upper")
below.plot(nats, color="black")
below.set(ylabel="nats", xlabel="letter of the round; the new word is shaded")
for axes in (above, below):
    axes.axvspan(len(WARM_UP) - 0.5, len(WARM_UP) + WORD - 0.5, color="grey", alpha=0.2, linewidth=0)
lab.publish("surprise", results, figure)
