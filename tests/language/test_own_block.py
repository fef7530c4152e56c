"""Whole runs with a block of one's own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.cli import main
from tests.helpers import TINY, TINY_SACCADE, TINY_VISION, assert_close, assert_identical
from tests.language.test_own_code import check_every_use_agrees
from tests.layer import blocks

pytestmark = pytest.mark.thorough

SHORT = {"training": {"max_iters": 3, "eval_frequency": 0, "block_size": 8}, "optimizer.lr_schedule": None}


@pytest.fixture(autouse=True)
def _mine():
    shutil.copy(blocks.__file__, "mine.py")


def test_a_block_trains_on_two_devices_resumes_and_serves_every_use(capsys):
    Path("tiny.json").write_text(json.dumps(bdh.load_config(TINY, SHORT, {"model.n_layer": 2}).to_dict()))
    flags = "--config.model.block=mine.py:Highway --config.model.block_options.scale=0.5 --config.runtime.mesh.data=2"
    for workdir, steps in (("run", 2), ("unbroken", 3)):
        command = f"train -c tiny.json {flags} --workdir={workdir} --config.training.max_iters={steps}"
        assert main([*command.split(), "--config.training.carry_state"]) == 0
    Path("mine.py").unlink()
    run = bdh.train({"training.max_iters": 3}, "run", trust_code=True)
    assert_identical(run.state.variables, bdh.load("unbroken", trust_code=True).variables)
    assert 2e-4 < run.metrics["train"]["open"] < 8e-4
    assert "open" not in run.metrics["valid"]
    assert "x_density" in run.metrics["valid"]

    assert main(["export", "--workdir=run", "--format=native", "--output=mine.safetensors"]) == 0
    check_every_use_agrees(bdh.load("mine.safetensors", trust_code=True))
    assert (
        "graph cannot serve model.block=mine.py:Highway" in bdh.analyze("run", "3 dragons", trust_code=True).read_text()
    )
    for command in (
        "merge run run --workdir=merged",
        "export --workdir=run --output=official.safetensors",
        "train --workdir=run --config.runtime.mesh.neuron=2",
    ):
        assert main([*command.split(), "--trust_code"]) == 2
        assert "cannot serve model.block=mine.py:Highway" in capsys.readouterr().err


@pytest.mark.parametrize("model", [{"block": "mine.py:TokenShift"}, {"memory": "softmax", "shifted_heads": 1}])
def test_another_state_is_carried_sampled_and_saved(model):
    bdh.train(bdh.load_config(TINY, SHORT, {"model": model, "training.carry_state": True}), "run")
    check_every_use_agrees(lm := bdh.load("run", trust_code=True))
    lm.read("3 dragons").save("state.safetensors")
    assert_close(
        lm.score(" hatch", state=lm.load_state("state.safetensors")).losses, lm.score(" hatch", "3 dragons").losses
    )


def test_an_added_loss_counts_in_training_alone():
    class Costly(bdh.Block):
        def __call__(self, v, state, context):
            self.add_loss("cost", 100.0 + context.round)
            return super().__call__(v, state, context)

    config = [TINY, SHORT, {"model.n_layer": 2, "training.grad_accum_steps": 2}]
    plain, costly = (bdh.train(bdh.load_config(*config, {"model.block": block})).metrics for block in (None, Costly))
    assert costly["train"]["cost"] == 100.5
    assert costly["train"]["loss"] == pytest.approx(plain["train"]["loss"] + 100.5)
    assert costly["valid"]["loss"] == pytest.approx(plain["valid"]["loss"], rel=1e-4)


def test_a_model_that_sees_the_future_is_refused_and_one_that_forgets_gets_a_warning(capsys):
    with pytest.raises(bdh.Error, match="sees the future in training"):
        bdh.train(bdh.load_config(TINY, {"model.block": "mine.py:Normalized"}), "run")
    assert not Path("run").exists()

    class Summed(bdh.BDH):
        def embedded(self, tokens, mask):
            return super().embedded(tokens, mask).cumsum(1)

    bdh.train(bdh.load_config(TINY, SHORT, {"model.type": Summed}), "run")
    assert "warning: This model gives other results for a sequence in pieces" in capsys.readouterr().err


def test_a_vision_block_keeps_statistics_and_counts_the_rounds_that_it_runs():
    changes = {"vision": {"block": "mine.py:Normalized", "steps": 3}, "training.rollout_min_steps": 1}
    run = bdh.train(bdh.load_config(TINY_VISION, changes, {"runtime.mesh.data": 2}), "run")
    means = {line["round"] for line in run.history if line["split"] == "train"}
    assert len(means) > 1 and means <= {0, 0.5, 1}
    model = bdh.load("run", trust_code=True)
    assert np.abs(model.variables["batch_stats"]["layer"]["BatchNorm_0"]["mean"]).max() > 0
    assert np.isfinite(model.embed(np.zeros((1, 16, 16, 3)))).all()
    assert bdh.analyze("run", trust_code=True).exists()


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["synapses", "features"])
def test_a_saccade_model_takes_a_block(memory):
    run = bdh.train(bdh.load_config(*TINY_SACCADE, {"vision.block": "mine.py:Highway", "mode.memory": memory}))
    assert 2e-4 < run.metrics["train"]["open"] < 8e-4
