"""How sparse a Sudoku model is, and whether single neurons stand for facts about the board.

    python experiments/reasoning/neurons.py runs/sudoku neurons.png

For each fact, a neuron is chosen on some puzzles and measured on others: the balanced accuracy with which its being
non-zero tells the fact, over the digits of blank cells. Chance is 50%. An untrained model is the control.
"""

import sys

import jax
import numpy as np

import bdh
from bdh.reasoning.exact_cover import GROUPS
from bdh.reasoning.sudoku import Sudoku
from bdh.training.loggers.plots import new_figure

PUZZLES, ROUNDS = 40, 12
PLACES = ("row", "column", "box")


def facts(puzzle, beliefs):
    """Each (rounds, 729). A digit is there if it is a clue, or the round before gave it more than 90%."""
    clues = (puzzle[:, None] == np.arange(1, 10)).ravel()
    there = clues | np.pad(beliefs[:-1].reshape(-1, 729) > 0.9, ((1, 0), (0, 0)))
    rivals = [there @ ((group[:, None] == group) & ~np.eye(729, dtype=bool)) for group in GROUPS]
    found = {f"this digit is already in my {place}": own for place, own in zip(PLACES, rivals[1:], strict=True)}
    return found | {"my cell already has another digit": rivals[0], "this digit is my cell's": there}


def observed(model, seeds):
    """The y that fire (samples, n), the facts (samples,), and the densities."""
    firing, truths, densities = [], [], []
    for seed in seeds:
        puzzle, _ = Sudoku().generate(np.random.default_rng([2, seed]))
        seen, blank = model.inspect("".join(map(str, puzzle)), ROUNDS), np.repeat(puzzle == 0, 9)
        firing.append(seen["y"][:, blank].reshape(-1, seen["y"].shape[-1]) > 0)
        truths.append({name: own[:, blank].ravel() for name, own in facts(puzzle, seen["beliefs"]).items()})
        densities.append([(seen[name] > 0).mean() for name in "xy"])
    return np.concatenate(firing), jax.tree.map(lambda *each: np.concatenate(each), *truths), np.mean(densities, 0)


def report(model):
    (first, known, _), (second, truths, densities) = (observed(model, range(half, PUZZLES, 2)) for half in (0, 1))
    print("x is {:.1%} non-zero, and y {:.1%}".format(*densities))
    for name, truth in ((name, truth) for name, truth in truths.items() if truth.any()):
        neuron = (first[known[name]].mean(0) - first[~known[name]].mean(0)).argmax()
        hits, false_alarms = second[truth, neuron].mean(), second[~truth, neuron].mean()
        accuracy = (hits + 1 - false_alarms) / 2
        print(f"{name}: neuron {neuron} fires for {hits:.0%} of those and {false_alarms:.0%} of others; {accuracy:.0%}")
        yield name, neuron


def draw(model, neurons, path):
    """In the second round, for one digit of one puzzle."""
    puzzle, _ = Sudoku().generate(np.random.default_rng([2, PUZZLES]))
    digit, figure = np.argsort(np.bincount(puzzle, minlength=10)[1:])[4], new_figure(9, 3.4)
    y = model.inspect("".join(map(str, puzzle)), 2)["y"][-1].reshape(9, 9, 9, -1)[:, :, digit]
    for axes, place in zip(figure.subplots(1, 3), PLACES, strict=True):
        neuron = neurons[name := f"this digit is already in my {place}"]
        axes.imshow(np.where(puzzle.reshape(9, 9), np.nan, y[..., neuron]), "Blues", vmin=0)
        axes.set(title=f"Neuron {neuron}: “{name.removeprefix('this digit is ')}”", xticks=[], yticks=[])
        axes.title.set_fontsize(10)
        for cell in np.flatnonzero(puzzle):
            colour = "crimson" if puzzle[cell] == digit + 1 else "silver"
            axes.text(cell % 9, cell // 9, puzzle[cell], ha="center", va="center", color=colour)
        axes.hlines([2.5, 5.5], -0.5, 8.5, "black", linewidth=0.6)
        axes.vlines([2.5, 5.5], -0.5, 8.5, "black", linewidth=0.6)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    solver = bdh.load(sys.argv[1])
    draw(solver, dict(report(solver)), sys.argv[2])
    print("Untrained:")
    solver.variables = solver.model.init(jax.random.key(0), np.zeros((1, 81), np.uint8), method="initialized")
    list(report(solver))
