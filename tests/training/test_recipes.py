"""Optimizers and schedules by name, and averaged weights, each against a loop written out by hand."""

import json
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bdh
from bdh.cli import main
from bdh.training import named_optimizers
from tests.helpers import TINY_VISION, assert_close, assert_identical, tiny
from tests.training.regression import POINTS, SLOPE, Signal, lines, saved, train

OWN = """
from pathlib import Path
import optax
Path("ran").touch()

def signs(learning_rate, beta=0.5):
    return optax.chain(optax.trace(beta), optax.scale_by_sign(), optax.scale_by_learning_rate(learning_rate))

def ramp(step, total_steps, top=1.0):
    return top * (step + 1) / total_steps

def halving(learning_rate, every):
    return lambda step: learning_rate * 0.5 ** (step // every)

def branching(step):
    return 1.0 if step < 5 else 0.1
"""
FIRST = {"w": np.full(3, 0.1, np.float32), "b": np.float32(0.3)}


@pytest.fixture(autouse=True)
def _own_file():
    Path("own.py").write_text(OWN)


def error(params, x):
    return jnp.mean((x @ params["w"] + params["b"] - x @ SLOPE) ** 2)


class Line(bdh.Task):
    """Reads its points in order. The batch of step 3 is poisoned."""

    def init(self, key):
        return {"params": jax.tree.map(jnp.asarray, FIRST)}

    def loss(self, variables, batch, context):
        return error(variables["params"], batch) * jnp.where(context.train & (context.step == 3), jnp.nan, 1)

    def train_data(self):
        return grain.MapDataset.source(POINTS[:32])

    def train_stream(self, seed, batch_size):
        return self.train_data().repeat()

    def valid_data(self):
        return grain.MapDataset.source(POINTS[32:])


def by_hand(optimizer, decay=0.0, steps=10):
    """The weights and their average, with b frozen."""
    w = average = FIRST["w"]
    state = optimizer.init(w)
    for step in (step for step in range(steps) if step != 3):
        gradient = jax.grad(error)({**FIRST, "w": w}, POINTS[step % 4 * 8 :][:8])["w"]
        updates, state = optimizer.update(gradient / max(1, np.linalg.norm(gradient) / 2), state, w)
        w = w + updates
        average = decay * average + (1 - decay) * w
    return w, average


RECIPE = {
    "training": {"max_iters": 10, "freeze": ["b"], "grad_accum_steps": 2},
    "optimizer": {"grad_clip_norm": 2, "lr_schedule": {"type": "cosine"}},
}
RATE = optax.cosine_decay_schedule(0.3, 10)


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("Lion", {"weight_decay": 0.5}, optax.lion(RATE, weight_decay=0.5)),
        ("adafactor", {}, optax.adafactor(RATE)),
        ("noisy_sgd", {"eta": 0.0, "key": 1}, optax.sgd(RATE)),
        ("adamw", {"nesterov": True}, optax.nadamw(RATE, b2=0.99, weight_decay=0)),
        ("own.py:signs", {"beta": 0.9}, optax.chain(optax.trace(0.9), optax.sign_sgd(RATE))),
    ],
)
def test_an_optimizer_by_name_with_a_clip_a_frozen_weight_accumulation_and_a_skipped_step(name, options, reference):
    changes = {**RECIPE, "optimizer.type": name, "optimizer.options": options, "optimizer.ema": 0.8}
    run, (w, average) = train(changes, task=Line()), by_hand(reference, 0.8)
    assert_close((run.state.params["w"], run.state.average["w"]), (w, average))
    assert run.state.params["b"] == run.state.average["b"] == FIRST["b"]
    assert run.metrics["valid"]["loss"] == pytest.approx(float(error({**FIRST, "w": average}, POINTS[32:])), 1e-4)
    assert_identical(bdh.load("run").variables["params"], run.state.average)
    assert_identical(bdh.load("run", raw=True).variables["params"], run.state.params)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:Specifying a key", "ignore:`optimistic_adam`")
def test_every_optimizer_of_optax_takes_a_step_or_is_refused_by_name():
    params, refused = {"w": jnp.ones((4, 3))}, set()
    for name in named_optimizers.in_optax():
        try:
            optimizer = bdh.make_optimizer({"type": name}, 10)
            jax.eval_shape(lambda p, tx=optimizer: tx.update(p, tx.init(p), p, value=1.0), params)
        except bdh.Error as problem:
            assert name in str(problem)
            refused.add(name)
    assert refused & set(vars(optax)) == {"lbfgs"}  # whose line search needs the loss as a function
    assert "schedule_free_adamw" in refused


def test_an_optimizer_of_optax_spares_what_must_not_decay():
    params = {"a": jnp.ones(1), "b": jnp.ones(1)}
    table = {"type": "lion", "learning_rate": 0.5, "options": {"weight_decay": 1.0}}
    optimizer = bdh.make_optimizer(table, 10, labels={"a": "default", "b": "no_decay"})
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    assert (updates["a"], updates["b"]) == (-0.5, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "loin"}, "did you mean lion"),
        ({"type": "sgd", "options": {"beta": 1}}, "optimizer.options .*'beta'; its options are momentum"),
        ({"options": {"learning_rate": 1}}, "would hide the schedule"),
        ({"type": "own.py:halving", "options": {"every": 1}}, "must return an optax.GradientTransformation"),
        ({"lr_schedule": {"type": "own.py:halving"}}, "lr_schedule.options .*'every'"),
        ({"lr_schedule": {"type": "own.py:branching"}}, "from a traced step"),
    ],
)
def test_a_mistake_is_named_before_a_folder_is_made(changes, message):
    with pytest.raises(bdh.Error, match=message):
        train({"optimizer": changes})
    assert not Path("run").exists()


def test_keys_that_are_not_passed_on_are_reported(capsys):
    bdh.load_config({"optimizer": {"type": "sgd", "b1": 0.5, "learning_rate": 1, "lr_schedule.type": "own.py:ramp"}})
    said = capsys.readouterr().err
    assert all(f"{key} is ignored" in said for key in ("b1=0.5", "learning_rate=1.0", "warmup_steps=50"))


@pytest.mark.parametrize(
    ("table", "rates"),
    [
        ({"type": "wsd", "warmup_steps": 2, "decay_fraction": 0.5}, [1, 2, 2, 2, 2, 1.5, 1, 0.5]),
        ({"type": "wsd", "decay_fraction": 0.25, "min_lr": 1}, [2, 2, 2, 2, 2, 2, 2, 1.5]),
        ({"type": "own.py:ramp", "options": {"top": 8}}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"type": "own.py:halving", "options": {"every": 3}}, [2, 2, 2, 1, 1, 1, 0.5, 0.5]),
    ],
)
def test_schedules(table, rates):
    rate = bdh.make_schedule({"learning_rate": 2, "lr_schedule": table}, 8)
    assert [float(rate(step)) for step in range(8)] == pytest.approx(rates)


def test_a_lengthened_wsd_run_is_one_of_that_length_and_keeps_the_shorter_one():
    wsd = {"optimizer.lr_schedule.type": "wsd", "optimizer.lr_schedule.decay_fraction": 0.4, "optimizer.ema": 0.5}
    wsd |= {"training.keep_checkpoints": 1}
    short = train(wsd)
    longer, fresh = (train(wsd | {"training.max_iters": 40}, folder) for folder in ("run", "fresh"))
    assert_identical(longer.state, fresh.state)
    assert longer.history == fresh.history and lines(short, "train")[15] != lines(longer, "train")[15]
    assert_identical(bdh.load("run/length-20").variables["params"], short.state.average)
    assert train(wsd, "run/length-20").history == short.history
    assert "24" in saved() and "lengthened from" not in bdh.compare("run").rows[0]


def test_lengthening_keeps_a_shorter_run_that_differs_from_an_earlier_copy():
    wsd = {"optimizer.lr_schedule.type": "wsd", "optimizer.lr_schedule.decay_fraction": 0.4}
    short, other = train(wsd), train(wsd | {"seed": 1}, "run/length-20")
    train(wsd | {"training.max_iters": 22})
    assert_identical(bdh.load("run/length-20").variables, other.state.variables)
    assert_identical(bdh.load("run/length-20-2").variables, short.state.variables)


def test_an_own_optimizer_and_schedule_resume_with_trust_and_load_without():
    changes = {"optimizer.type": "own.py:signs", "optimizer.lr_schedule.type": "own.py:ramp", "optimizer.ema": 0.9}
    changes |= {"optimizer.lr_schedule.options.top": 0.01}
    unbroken = bdh.train(tiny(changes), "unbroken")
    with pytest.raises(KeyboardInterrupt):
        bdh.train(tiny(changes), "run", sinks=[Signal(4)])
    Path("own.py").unlink()
    with pytest.raises(bdh.Error, match="trust_code"):
        bdh.train(workdir="run")
    assert_identical(bdh.train(workdir="run", trust_code=True).state, unbroken.state)

    logged = pytest.approx(unbroken.metrics["valid"]["loss"], 1e-6)  # evaluating takes all four devices
    assert bdh.evaluate("run")["loss"] == logged != bdh.evaluate("run", raw=True)["loss"]
    for flags, params in (([], unbroken.state.average), (["--raw"], unbroken.state.params)):
        assert main(["export", "--workdir=run", "--format=native", "--output=m.safetensors", *flags]) == 0
        assert_identical(bdh.load("m.safetensors").variables["params"], params)
    assert b"own.py" not in Path("m.safetensors").read_bytes()
    with pytest.raises(bdh.Error, match="one set only"):
        bdh.load("m.safetensors", raw=True)


def test_the_average_of_a_fine_tune_starts_from_its_parents_weights():
    parent = train(workdir="parent")
    child = train({"training.init_from": "parent", "training.max_iters": 1, "optimizer.ema": 0.999})
    assert_close(child.state.average, parent.state.params, 1e-3)
    assert json.loads(Path("run/starts.jsonl").read_text())["parent"][1] == [0]


@pytest.mark.thorough
def test_a_vision_run_takes_an_optimizer_by_name_and_is_measured_by_its_average():
    changes = {"optimizer.type": "lion", "optimizer.ema": 0.5, "optimizer.lr_schedule.type": "wsd"}
    run = bdh.train(bdh.load_config(TINY_VISION, changes), "run")
    assert_identical(bdh.load("run").variables["params"], run.state.average["encoder"])
    assert_identical(bdh.load("run", raw=True).variables["params"], run.state.params["encoder"])
