"""What the loop does for accelerators: loss scaling, several steps a dispatch, and plans of memory."""

import signal
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.cli import main
from bdh.layer import chips
from bdh.runs import planning
from bdh.runs.configs import compose
from bdh.runs.training import train_as_stated
from bdh.runtime import hosts
from bdh.training import costs, loss_scaling
from tests.helpers import TINY, TINY_VISION, assert_close, assert_identical, tiny
from tests.training.stored_runs import CONFIGS, write_inputs
from tests.training.test_loop import Signal

pytestmark = pytest.mark.thorough


def lines(run, name):
    return [line[name] for line in run.history if line["split"] == "train"]


def test_the_loss_scale_backs_off_grows_and_resumes_to_the_bit(monkeypatch):
    monkeypatch.setattr(loss_scaling, "_FIRST", 2.0**24)
    monkeypatch.setattr(loss_scaling, "_GROWTH_INTERVAL", 3)
    config = tiny({"model.dtype": "float16", "training": {"max_iters": 30, "carry_state": True, "grad_accum_steps": 2}})
    unbroken = bdh.train(config, "unbroken")
    scales = np.log2(lines(unbroken, "loss_scale"))
    assert scales[:7].tolist() == [24, 23, 22, 21, 20, 19, 18]  # more overflows in a row than count as divergence
    assert 1 in np.diff(scales)
    assert unbroken.state.skipped >= (np.diff(scales) == -1).sum()
    assert None not in lines(unbroken, "loss")
    assert unbroken.metrics["valid"]["loss"] < lines(unbroken, "loss")[0] - 0.3
    with pytest.raises(KeyboardInterrupt):
        bdh.train(config, "broken", sinks=[Signal(16, signal.SIGINT)])
    assert_identical(bdh.train(config, "broken").state, unbroken.state)


def train_for(chip, config):
    return train_as_stated(compose([config]).for_chip(chip), None, history=True)


def test_a_run_moves_between_devices_with_and_without_loss_scaling():
    def train(steps):
        return bdh.train(tiny({"training": {"max_iters": steps, "eval_frequency": 0}}), "run").state

    assert train(1).loss_scale is None
    with mock.patch.object(chips, "chip_of", lambda _: chips.CHIPS["t4"]):
        assert train(3).loss_scale.factor in (2**15, 2**14, 2**13)
    assert (train(4).step, train(4).loss_scale) == (4, None)


def test_several_steps_a_dispatch_give_the_same_run():
    shared = {"training": {"max_iters": 14, "eval_frequency": 6, "carry_state": True}, "runtime.mesh.data": 2}
    single, config = bdh.train(tiny(shared)), tiny(shared | {"runtime.steps_per_dispatch": 4})
    grouped = bdh.train(config, "grouped")
    assert [(line["step"], line["split"]) for line in grouped.history] == [
        (e["step"], e["split"]) for e in single.history
    ]
    assert_close(np.array(lines(grouped, "loss")), np.array(lines(single, "loss")))
    with pytest.raises(KeyboardInterrupt):
        bdh.train(config, "broken", sinks=[Signal(6, signal.SIGINT)])
    assert_identical(bdh.train(config, "broken").state, grouped.state)
    assert Path("broken/metrics.jsonl").read_bytes() == Path("grouped/metrics.jsonl").read_bytes()


def test_validation_leaves_the_weights_on_the_device(monkeypatch):
    monkeypatch.setattr(hosts, "fetch", lambda tree: pytest.fail("the weights went to the host"))
    run = bdh.train(tiny({"generation.max_tokens": 4, "runtime.mesh.neuron": 2}))
    assert list((run.workdir / "samples").iterdir())


def test_flops_count_every_round_of_a_loop_and_no_dead_product():
    def program(a, b):
        unused = a.T @ a
        return jax.lax.scan(lambda a, _: (jax.jit(jnp.tanh)(a @ b), None), a, length=7)[0], unused.shape

    cost = costs.cost_of(jax.make_jaxpr(program)(np.ones((3, 5), np.float32), np.ones((5, 5), np.float32)).jaxpr)
    assert cost.flops == 7 * 2 * 3 * 5 * 5


def test_plan_prints_the_run_without_making_one(capsys):
    assert main(["plan", "-c", "official", "--device=T4"]) == 0
    printed = dict(line.split("  ", 1) for line in capsys.readouterr().out.splitlines())
    assert printed["parameters"].strip() == f"{3 * 256 * 32768 + 2 * 256 * 256:,}"
    a_token = 6 * (6 * 3 * 256 * 32768 + 512 * (4 * 32768 + 6 * 4 * 256))  # products, and whole squares of scores
    assert float(printed["FLOPs"].split()[0]) == pytest.approx(32 * 512 * a_token, rel=0.02)
    assert "float16" in printed["device"]
    assert not list(Path().iterdir())
    assert main(["plan", "--device=t5"]) == 2


@pytest.mark.parametrize(
    ("preset", "device"), [("paper", "t4"), ("large", "a100-40"), ("vision/imagenet_lejepa", "a100-40")]
)
def test_the_largest_presets_fit_their_devices(preset, device):
    plan = planning.plan(compose([preset]), device)
    assert plan.fits
    assert preset != "paper" or plan.state_bytes > 16 * 8 * 32768 * 256 * 4  # its carried ρ


def test_a_plan_that_does_not_fit_names_only_options_that_help():
    lejepa = planning.plan(compose([TINY_VISION, {"mode.type": "lejepa", "training.batch_size": 1 << 23}]), "t4")
    assert not lejepa.fits
    assert "training.batch_size" in str(lejepa)
    assert "grad_accum_steps" not in str(lejepa)
    assert "block_size" not in str(lejepa)


def test_a_transformer_is_split_by_its_own_size():
    def split(kind):
        changes = {"model": {"type": kind, "n_layer": 4}, "training": {"batch_size": 64, "block_size": 4096}}
        return planning.plan(compose([TINY, changes, {"dataset.tokenizer.type": "byte"}]), "t4")

    assert split("transformer").micro_batches > 2 * split("bdh").micro_batches  # it keeps whole squares of scores
    assert split("transformer").fits


def test_without_a_device_the_plan_is_the_compilers():
    plan = planning.plan(compose([TINY, {"training.grad_accum_steps": 2, "optimizer.type": "adamw"}]))
    assert (plan.compiled, plan.micro_batches, plan.available_bytes) == (True, 2, None)
    assert 3 * 4 * plan.parameters < plan.state_bytes < 4 * 4 * plan.parameters  # weights and two moments


@pytest.mark.slow
def test_a_whole_batch_loss_recomputes_its_rounds_to_the_same_result():
    changes = {"mode": {"type": "lejepa", "sigreg_directions": 8}, "vision": {"steps": 2, "dropout": 0.2}}
    config = bdh.load_config(TINY_VISION, changes, {"training.max_iters": 3, "vision.projection_hidden_dim": 8})
    expected = lines(bdh.train(config), "loss")
    cramped = chips.Chip("imagined", "gpu", "float32", 50_000)
    assert_close(np.array(lines(train_for(cramped, config), "loss")), np.array(expected), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "distill", "saccade"])
def test_other_kinds_of_run_track_float32_on_a_t4(name):
    write_inputs()
    config = bdh.load_config(*CONFIGS[name], {"training.max_iters": 8})
    expected = bdh.train(config)
    run = train_for(chips.CHIPS["t4"], config)
    assert lines(run, "loss")[0] == pytest.approx(lines(expected, "loss")[0], rel=0.01)
    assert run.state.skipped < 8
    assert None not in lines(run, "loss")
