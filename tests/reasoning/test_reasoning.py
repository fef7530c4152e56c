"""The model against its equations, and whole runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import bdh
from bdh.cli import main
from bdh.reasoning.config import ReasonerConfig
from bdh.reasoning.maze import Maze
from bdh.reasoning.model import Reasoner, Thought
from bdh.reasoning.sudoku import Sudoku
from tests.helpers import assert_close, assert_identical
from tests.reasoning.test_puzzles import SUDOKUS, generated, spelled
from tests.training.regression import Signal

SHORT = {
    "training": {"max_iters": 6, "rounds": 2, "batch_size": 4, "eval_rounds": [2, 4], "eval_frequency": 3},
    "dataset.validation_size": 4,
    "runtime.mesh.data": 1,
}


def masks_of(rules, masks):
    """(H, T, T), written out."""
    if isinstance(rules, Maze):
        row, column = np.divmod(np.arange(121), 11)
        return [abs(row[:, None] - row) + abs(column[:, None] - column) == 1] * 4
    row, column, digit = (each[:, None] == each for each in np.indices((9, 9, 9)).reshape(3, -1))
    band, stack, _ = (each[:, None] == each for each in np.indices((9, 9, 9)).reshape(3, -1) // 3)
    groups = [row & column, row & digit, column & digit, band & stack & digit]
    return [(group | (not masks)) & ~np.eye(729, dtype=bool) for group in groups]


def by_the_equations(params, rules, config, v, inputs, beliefs):
    def norm(z):
        return (z - z.mean(-1, keepdims=True)) / jnp.sqrt(z.var(-1, keepdims=True) + 1e-5)

    u, layer, update = norm(v + inputs + beliefs), params["layer"], 0
    for head, mask in enumerate(masks_of(rules, config.masks)):
        x = jax.nn.relu(u @ layer["encoder"][head])
        weights = {
            "hebbian": x @ x.T * mask,
            "flat": 1.0 * mask,
            "softmax": jax.nn.softmax(x @ x.T / 8**0.5, where=mask),
        }
        y = jax.nn.relu(norm(weights[config.scores] @ u) @ layer["encoder_v"][head]) * x
        update += y @ layer["decoder"][head]
    return norm(u + update)


@pytest.mark.parametrize(
    ("rules", "options"),
    [
        (Sudoku(), {}),
        (Maze(), {}),
        pytest.param(Sudoku(), {"scores": "softmax"}, marks=pytest.mark.thorough),
        pytest.param(Sudoku(), {"masks": False}, marks=pytest.mark.thorough),
        pytest.param(Maze(), {"scores": "flat"}, marks=pytest.mark.thorough),
    ],
)
def test_a_round_and_its_gradient_follow_the_equations(rules, options):
    config, puzzles = ReasonerConfig(n_embd=8, **options), generated(rules, 1)[0][0][None]
    model = Reasoner(config, rules)
    params = model.init(jax.random.key(0), puzzles, method="initialized")["params"]
    inputs = model.apply({"params": params}, puzzles, method="embedded")
    v, probe = jax.random.normal(jax.random.key(1), (2, *inputs.shape))
    active = 1 if rules.active(puzzles) is None else rules.active(puzzles)[0, :, None]

    def ours(params):
        return model.apply({"params": params}, puzzles, inputs, Thought(v, jnp.ones(1, int)))[0].v[0] * active

    def theirs(params):
        scores = v[0] @ params["readout"]
        chances = jax.nn.sigmoid(scores) if isinstance(rules, Maze) else jax.nn.softmax(scores.reshape(81, 9))
        beliefs = chances.reshape(-1, 1) * params["feedback"]
        return by_the_equations(params, rules, config, v[0] * active, inputs[0], beliefs * active) * active

    def with_gradient(function):
        value, back = jax.vjp(function, params)
        return value, {name: back(probe[0])[0][name] for name in ("layer", "readout", "feedback")}

    assert_close(jax.jit(with_gradient, static_argnums=0)(ours), jax.jit(with_gradient, static_argnums=0)(theirs), 1e-3)


@pytest.mark.slow
def test_mazes_are_learned_and_more_rounds_solve_larger_ones():
    """The preset, in a process whose compiler optimizes."""
    command = [sys.executable, "-m", "bdh", "train", "-c", "maze", "--workdir=run"]
    subprocess.run(command, env={**os.environ, "XLA_FLAGS": ""}, check=True, capture_output=True)
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["solved_after_256"] >= last["solved_after_64"] >= max(last["solved_after_16"], 0.9)
    mazes, answers = zip(*spelled(Maze(15), 20), strict=True)
    few, many = (np.mean(np.equal(bdh.load("run").solve(mazes, rounds), answers)) for rounds in (8, 128))
    assert few < 0.3 and many > 0.7


@pytest.mark.thorough
def test_a_run_resumes_evaluates_exports_and_solves(capsys):
    Path("d.csv").write_text("".join(f"{q},{a}\n" for q, a in spelled(Maze(), 60)))
    config = bdh.load_config("maze", SHORT, {"dataset.path": "d.csv"})
    unbroken = bdh.train(config, "unbroken")
    with pytest.raises(KeyboardInterrupt):
        bdh.train(config, "run", sinks=[Signal(3)])
    assert_identical(bdh.train(workdir="run").state, unbroken.state)
    assert bdh.evaluate("run")["cells_after_2"] == pytest.approx(unbroken.metrics["valid"]["cells_after_2"])

    model, rows = bdh.load(bdh.save(bdh.load("run"), "m.safetensors")), [*spelled(Maze(7), 2), *spelled(Maze(11), 1)]
    Path("new.txt").write_text("".join(f"{q}\n" for q, _ in [*rows, *spelled(Maze(), 60)[:1]]))
    record, answers = bdh.evaluate(model, data="new.txt"), model.solve([q for q, _ in rows])
    assert (record["scored"], record["unit"], record["trained_on"]) == (3, "puzzles", False)
    right = [
        np.mean([a == b for a, b, c in zip(ours, true, q, strict=True) if c == " "])
        for ours, (q, true) in zip(answers, rows, strict=True)
    ]
    assert record["cells"] == pytest.approx(np.mean(right))  # though it has put more walls around the small ones


@pytest.mark.thorough
def test_the_solve_command_judges_the_networks_own_answers(capsys):
    Path("short.json").write_text(json.dumps(SHORT))
    assert main(["train", "-c", "sudoku", "-c", "short.json", "--config.model.shake_every=2", "--workdir=run"]) == 0
    assert Image.open("run/samples/beliefs-0000006.gif").width > 300
    (question, answer), model = SUDOKUS[0], bdh.load("run")
    Path("p.txt").write_text(f"{question}\n{answer}\n")
    capsys.readouterr()
    assert main(["solve", "p.txt", question.replace(".", "0"), "--workdir=run", "--rounds=3", "--output=a.gif"]) == 0
    printed, [guess] = capsys.readouterr(), model.solve([question], rounds=3)
    assert printed.out.splitlines() == [f"{guess}\twrong", f"{answer}\tsolved", f"{guess}\twrong"]
    assert "1 of 3 answers obey" in printed.err and Image.open("a.gif").n_frames == 3

    seen = model.inspect(question, 3)
    likeliest = seen["beliefs"][-1].argmax(1) + 1
    assert guess == "".join(
        str(digit) if clue == "." else clue for clue, digit in zip(question, likeliest, strict=True)
    )
    assert seen["y"].shape == (3, 729, model.model.config.layer.neurons * 4)
    for puzzles, rounds, message in (
        ([question, "11" + "." * 79], 1, "puzzle 2: .*twice"),
        (question, 1, "list"),
        ([], 0, "rounds"),
    ):
        with pytest.raises(bdh.Error, match=message):
            model.solve(puzzles, rounds)


def test_data_shows_puzzles_with_their_solutions(capsys):
    assert main(["data", "-c", "sudoku", "--config.dataset.validation_size=2", "--show=valid"]) == 0
    for line in (lines := capsys.readouterr().out.splitlines()):
        assert Sudoku().parse(line.split(","))[1].tolist() == Sudoku().solution(Sudoku().parse([line[:81]])[0]).tolist()
    assert len(lines) == 2
