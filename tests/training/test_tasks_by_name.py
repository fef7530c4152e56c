"""`task.type`, from the command line."""

import json
import shutil
from pathlib import Path

import pytest

import bdh
from bdh.cli import main
from tests.helpers import TINY, assert_identical
from tests.training.regression import Regression, train

pytestmark = pytest.mark.thorough

TASKS = """
import dataclasses
import grain, jax.numpy as jnp, numpy as np
import bdh

class Mean(bdh.Task):
    def __init__(self, config):
        self.target = config.task.target
    def init(self, key):
        return {"params": {"guess": jnp.zeros(())}}
    def loss(self, variables, batch, context):
        return jnp.square(variables["params"]["guess"] - batch).mean()
    def train_data(self):
        return grain.MapDataset.source(np.full(8, self.target, np.float32))
    def valid_data(self):
        return {"same": self.train_data(), "zero": grain.MapDataset.source(np.zeros(3, np.float32))}

class ByKeyword(Mean):
    def __init__(self, target=2.0):
        self.target = target

class Doubled(bdh.LanguageTask):
    def loss(self, variables, batch, context):
        outputs = super().loss(variables, batch, context)
        return dataclasses.replace(outputs, loss=outputs.loss * self.config.task["factor"])
"""
SGD = ["--config.optimizer.type=sgd", "--config.optimizer.learning_rate=0.25", "--config.optimizer.lr_schedule=None"]
SGD += ["--config.optimizer.grad_clip_norm=None", "--config.training.max_iters=2"]


@pytest.fixture(autouse=True)
def _files():
    Path("tasks.py").write_text(TASKS)
    Path("tiny.json").write_text(json.dumps(TINY))


def evaluated(capsys, *flags):
    capsys.readouterr()
    assert main(["evaluate", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["Mean", "ByKeyword"])
def test_a_sweep_evaluates_and_resumes_after_the_file_is_gone(name, capsys):
    assert main(["sweep", *SGD, f"--config.task.type=tasks.py:{name}", "--vary=task.target=8,4", "--workdir=s"]) == 0
    Path("tasks.py").unlink()
    # Each step halves the distance: 0, 4, 6 toward 8.
    rows = bdh.compare("s", metrics=["loss", "same/loss", "zero/loss"]).rows
    assert [[row[key] for key in ("task.target", "same/loss", "zero/loss", "loss")] for row in rows] == [
        [8, 4, 36, 20],
        [4, 1, 9, 5],
    ]
    run = "--workdir=s/task.target=8,seed=0"
    for command in (["evaluate", run], ["train", run, "--config.training.max_iters=3"]):
        assert main(command) == 2 and "--trust_code" in capsys.readouterr().err
        assert main([*command, "--trust_code"]) == 0
    assert bdh.load("s/task.target=8,seed=0").variables["params"]["guess"] == 7
    assert evaluated(capsys, run, "--trust_code", "--config.task.target=10")["same/loss"] == 9


def test_a_language_task_by_name_stays_a_language_run(capsys):
    flags = ["-c", "tiny.json", "--config.task.type=tasks.py:Doubled", "--config.task.factor=2", "--workdir=run"]
    assert main(["train", *flags]) == 0
    Path("test.txt").write_text("4 dragons hatch")
    loss = evaluated(capsys, "--workdir=run", "--trust_code", "test.txt")["loss"]
    assert loss == pytest.approx(2 * bdh.load("run").score("4 dragons hatch").loss, 1e-4)
    Path("tasks.py").write_text(TASKS + "\n# edited")
    assert main(["train", *flags]) == 2 and "code of task.type" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.task.type=tasks.py"], "must be file.py:Name"),
        (["--config.task.type=tasks.py:ByKeyword", "--config.task.traget=1"], "'traget'; its options are target"),
        (["--config.task.type=json:JSONDecoder"], "subclass of bdh.Task"),
    ],
)
def test_a_mistake_is_named(flags, message, capsys):
    assert main(["train", *flags, "--workdir=run"]) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


def test_data_and_plan_show_the_task(capsys):
    for command, text in (("data", "train       8 examples"), ("plan", "parameters     1\n")):
        assert main([command, "--config.task.type=tasks.py:ByKeyword"]) == 0
        assert text in capsys.readouterr().out


def test_beside_a_task_object_the_type_is_an_option_and_never_runs():
    Path("trap.py").write_text("raise SystemExit")
    changes = {"task.type": "trap.py:Task", "training.max_iters": 5}
    train(changes)
    shutil.copytree("run", "copy")
    resumed = bdh.train({"training.max_iters": 10}, "copy", task=Regression())
    assert_identical(resumed.state, train(changes | {"training.max_iters": 10}).state)
    assert bdh.load_config("run/config.json").task.type == "trap.py:Task"
    with pytest.raises(bdh.Error, match="not its code"):
        bdh.evaluate("run")
