"""Stops, failing sinks and changed options lose no work, and no number means something else."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

import bdh
from bdh.training import loop
from bdh.training.loggers import plots
from tests.helpers import DATA, TEXT, assert_identical, tiny
from tests.language.test_text import prepared, text_of, write
from tests.training.regression import SLOPE, Regression, lines, saved, train

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("name", ["lr[1e-3]", "a\\b", "a\udcffb", "x.__lock"])
def test_a_name_that_checkpoints_cannot_have_is_refused_at_once(name):
    with pytest.raises(bdh.Error, match="rename that folder"):
        train(workdir=f"runs/{name}")
    assert os.listdir() == []


def test_other_odd_names_work():
    name = "a[ *?#%20{x}|:é'\"~$HOME"
    assert_identical(train({"training.max_iters": 2}, name).state.variables, bdh.load(name).variables)


@pytest.mark.parametrize(("step", "cap"), [(7, 20), (20, 20), (20, 1)])
@pytest.mark.parametrize("killed", [False, True])
def test_a_stop_during_a_validation_loses_no_step(step, cap, killed, monkeypatch):
    changes = {"training": {"eval_frequency": 7, "checkpoint_frequency": 7 * killed, "eval_batches": cap}}
    unbroken, real, batches = train(changes, "unbroken"), loop.validation_events, []

    def stopping(program, variables, split, at_step, most):
        for event in real(program, variables, split, at_step, most):
            batches.extend([event] * (at_step == step))
            if at_step == step and not killed:
                os.kill(os.getpid(), signal.SIGTERM)
            yield event
        if at_step == step:
            raise SystemExit  # after its line is written, as a kill may

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(loop, "validation_events", stopping)
        train(changes)
    assert bdh.load("run").step == step
    assert killed or len(batches) == 1
    resumed = train(changes)
    assert_identical(resumed.state, unbroken.state)
    assert resumed.history == unbroken.history
    assert (bdh.load("run", "best").step, saved()) == (bdh.load("unbroken", "best").step, saved("unbroken"))


def test_a_signal_ends_a_command_that_is_still_compiling_and_damage_is_reported_once():
    script = """
import os, signal, time
from bdh import cli
from bdh.training.trainer import Trainer
Trainer.dispatch = lambda *_: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(600))
assert [cli.main(["generate", "--workdir=damaged"]) for _ in range(8)] == [2] * 8
cli.main(["train", "-c", "run/config.json", "--workdir=run", "--config.training.max_iters=4"])
"""
    for name in ("run", "damaged"):
        shutil.copytree(DATA / "format_1" / "language", name)
    for path in Path("damaged/checkpoints/2").glob("*/ocdbt.process_0/d/*"):
        os.truncate(path, 100)
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (ended.returncode, bdh.load("run").step) == (143, 2)
    assert ended.stderr.count("error: no usable checkpoint") == 8
    assert "Traceback" not in ended.stderr and "asyncio" not in ended.stderr


def test_a_signal_ends_a_long_sample():
    class Endless(Regression):
        def artifacts(self, variables, final):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
            raise AssertionError

    with pytest.raises(KeyboardInterrupt):
        train({"training.checkpoint_frequency": 0}, task=Endless())
    assert saved() == ["5"]


@pytest.mark.parametrize("error", [ZeroDivisionError, BrokenPipeError, SystemExit])
def test_a_failing_sink_leaves_a_checkpoint_that_resumes_exactly(error):
    class Broken(bdh.Sink):
        def on_record(self, record):
            if record["step"] == 3:
                raise error

    changes = {"training": {"eval_frequency": 0, "checkpoint_frequency": 0}}
    with pytest.raises(error):
        train(changes, sinks=[Broken()])
    assert bdh.load("run").step >= 3
    assert train(changes).history == train(changes, "unbroken").history


def test_checkpoints_that_were_kept_stay_when_the_option_goes(monkeypatch):
    monkeypatch.setattr(Regression, "valid_data", lambda _: None)  # or the best checkpoint would stay too
    quiet = {"eval_frequency": 0, "checkpoint_frequency": 1, "keep_checkpoints": 1}
    train({"training": {**quiet, "max_iters": 7, "keep_every": 3, "keep_checkpoints": 2}})
    for steps in (10, 12):
        train({"training": {**quiet, "max_iters": steps}})
    assert saved() == ["3", "6", "7", "12"]


def test_results_without_checkpoints_are_moved_aside(capsys):
    train({"training.max_iters": 5})
    before = Path("run/metrics.jsonl").read_text()
    shutil.rmtree("run/checkpoints")
    assert len(lines(train({"training.max_iters": 2}), "train")) == 2
    assert Path("run/earlier-1/metrics.jsonl").read_text() == before
    assert json.loads(Path("run/earlier-1/config.json").read_text())["training"]["max_iters"] == 5
    assert "now in earlier-1" in capsys.readouterr().err


class Uneven(Regression):
    """Validation gets worse as it trains, and the examples that a cap leaves out are far easier."""

    def loss(self, variables, batch, context):
        if context.train:
            return super().loss(variables, batch, context)
        return (batch["y"] * (100 + context.step)).mean()

    def valid_data(self):
        return self.train_data()[:16].map_with_index(lambda index, row: {**row, "y": np.float32(index % 2 == 0)})


def test_the_best_is_chosen_among_validations_on_the_same_examples(capsys):
    run = train({"training": {"eval_batches": 1, "max_iters": 10, "keep_checkpoints": 1}}, task=Uneven())
    assert [record["loss"] for record in lines(run, "valid")] == [105, 55]
    assert bdh.load("run", "best").step == 5
    train({"training.keep_checkpoints": 1}, task=Uneven())
    assert "the best is chosen anew" in capsys.readouterr().err
    assert (bdh.load("run", "best").step, saved()) == (15, ["5", "15", "20"])


def test_a_tokenizer_that_init_from_cannot_have_is_refused():
    with pytest.raises(bdh.Error, match="keep their own vocabulary, made with 'char'"):
        bdh.train(tiny({"training.init_from": DATA / "format_1" / "language", "dataset.tokenizer.type": "byte"}))


def test_a_split_of_images_is_not_drawn_anew():
    shutil.copytree(DATA / "format_1" / "mae", "run")
    shutil.copytree(DATA / "format_1" / "images" / "train", "images")  # another set, and without a split
    with pytest.raises(bdh.Error, match="have changed since the run"):
        bdh.evaluate("run")


@pytest.mark.parametrize("stray", [-1, 11])
def test_token_ids_outside_the_vocabulary(stray):
    model = bdh.BDH(bdh.BDHConfig(vocab_size=11, n_layer=1, n_embd=8, n_head=1, mlp_internal_dim_multiplier=1))
    variables = {"params": {"embed": np.ones((11, 8)), "lm_head": np.ones((8, 11))}}

    def embed(tokens):
        return model.apply(variables, tokens, None, method="embedded")

    with pytest.raises(bdh.Error, match="from 0 to 10"):
        embed(np.array([[3, stray]]))
    assert np.isnan(jax.jit(embed)(np.array([[3, stray]]))[0, :, 0]).tolist() == [False, True]


def test_a_damaged_cache_is_rebuilt():
    prepared(write("a.txt", TEXT))
    [tokens] = Path("cache").rglob("tokens.bin")
    times = tokens.stat()
    tokens.write_bytes(tokens.read_bytes()[::-1])
    os.utime(tokens, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert text_of("a.txt") == TEXT


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_validation_file_never_trains_under_another_name(link):
    write("data/a.txt", "learn\n")
    link(os.path.abspath(write("held.txt", "check\n")), "data/b.txt")
    found = prepared("data", validation_files=["held.txt"])
    assert found.tokenizer.decode(found.train) == "learn\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.max_iters": 10**30}, "at most 2,000,000,000"),
        ({"training.epochs": 10**9}, "the limit is 2,000,000,000"),
        ({"model.n_embd": 10**9}, "at most 65,536"),
        ({"model.n_layer": 10**6}, "at most 1,024"),
        ({"model.mlp_internal_dim_multiplier": 10**9}, "the limit is 67,108,864"),
        ({"model": {"n_embd": 65536, "mlp_internal_dim_multiplier": 64}}, "and this machine has"),
    ],
)
def test_an_absurd_size_is_refused(changes, message):
    with pytest.raises(bdh.Error, match=message):
        bdh.train(tiny(changes), "run")
    assert not Path("run").exists()


def test_the_metrics_of_a_long_gaze_share_a_panel():
    by_glimpse = [{f"psnr_after_{k}": step * k for k in (10, 2, 1)} for step in (1, 2)]
    history = [{"step": 1 + i, "split": "valid", "loss": 1.0, **each} for i, each in enumerate(by_glimpse)]
    _, axes = plots.plot_curves(history).axes
    assert (axes.get_title(), axes.lines[0].get_xydata().tolist()) == ("psnr after k", [[1, 2], [2, 4], [10, 20]])


def test_curves_keep_text_as_text_and_few_points():
    history = ({"step": step, "split": "train", "loss": SLOPE[0], "cost in $\\frac$": 1} for step in range(30_000))
    sink = plots.CurvesSink(epath.Path("curves.png"), history)
    assert [record["step"] for record in sink._points["train"]] == list(range(0, 30_000, 8))
    sink._draw()  # TeX would fail on that name
    assert Path("curves.png").exists()
