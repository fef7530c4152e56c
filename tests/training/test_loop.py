"""The loop, driven by a task of a user's own."""

import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.training.run_folder import RunFolder
from tests.helpers import assert_close, assert_identical
from tests.training.regression import POINTS, SLOPE, Regression, Signal, lines, saved, train


def test_a_task_of_ones_own_learns_and_leaves_a_whole_run(capsys):
    threads, handler = set(threading.enumerate()), signal.getsignal(signal.SIGTERM)
    run = train({"training.max_iters": 62, "training.log_frequency": 10, "training.eval_frequency": 25}, None)
    np.testing.assert_allclose(run.state.params["w"], SLOPE, atol=0.2)
    assert run.workdir.parent == Path("runs").resolve()
    assert [record["step"] for record in lines(run, "train")] == [1, 10, 20, 30, 40, 50, 60, 62]
    assert [record["step"] for record in lines(run, "valid")] == [25, 50, 62]
    assert run.metrics["valid"] == json.loads((run.workdir / "metrics.jsonl").read_text().splitlines()[-1])
    assert run.metrics["valid"]["x"] == pytest.approx(POINTS[:19].mean(), abs=1e-6)  # weighted by batch size
    assert {"config.json", "curves.png", "checkpoints"} <= set(os.listdir(run.workdir))
    assert list(run.workdir.glob("events.out.tfevents.*"))
    assert_identical(bdh.load(run.workdir).variables, run.state.variables)
    output = capsys.readouterr()
    assert "ETA" in output.err
    assert "3 parameters" in output.err.splitlines()[0]
    assert "Finished at step 62" in output.out
    assert signal.getsignal(signal.SIGTERM) == handler
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith(("bdh", "grain"))]


def test_epochs_decide_the_steps_and_the_schedule():
    run = train({"training.epochs": 2, "optimizer.lr_schedule": {"type": "linear", "final_lr": 0, "num_iters": 999}})
    steps = lines(run, "train")
    np.testing.assert_allclose([record["learning_rate"] for record in steps], np.linspace(0.3, 0.03, 10), rtol=1e-5)
    assert [record["epoch"] for record in steps] == [1] * 5 + [2] * 5
    means = np.reshape([record["loss"] for record in steps], (2, 5)).mean(1)
    np.testing.assert_allclose([record["loss"] for record in lines(run, "train_epoch")], means)


@pytest.mark.thorough
def test_accumulation_and_devices_change_nothing():
    whole = train({"runtime.mesh.data": 1}, "whole")
    split = train({"runtime.mesh.data": 2, "training.grad_accum_steps": 4}, "split")
    assert_close(split.state.params, whole.state.params, 1e-5)
    np.testing.assert_array_equal(split.state.carry, 20 * np.arange(8))
    assert (whole.state.variables["seen"]["calls"], split.state.variables["seen"]["calls"]) == (20, 80)


def test_a_loss_that_spans_the_batch_is_never_split():
    task = Regression()
    task.spans_batch = True
    with pytest.raises(bdh.Error, match="grad_accum_steps must be 1"):
        train({"training.grad_accum_steps": 2}, task=task)
    task.micro_batch_rows = lambda device: 1
    assert train(task=task).state.variables["seen"]["calls"] == 20


@pytest.mark.thorough
def test_running_op_by_op_gives_the_same_weights():
    short = {"training.max_iters": 2}
    assert_close(train({**short, "runtime.jit": False}, "eager").state.params, train(short).state.params, 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_the_run_resumes_exactly(number, raised):
    changes = {"training.eval_frequency": 7, "training.checkpoint_frequency": 0, "optimizer.zclip": True}
    unbroken = train(changes, "unbroken")
    with pytest.raises(raised):
        train(changes, sinks=[Signal(7, number)])
    assert saved()[-1] == "8"
    resumed = train(changes)
    assert_identical(resumed.state, unbroken.state)
    assert resumed.history == unbroken.history


def test_a_non_finite_step_is_skipped_counted_and_logged_as_null():
    run = train(task=Regression(poisoned=[11]))
    assert [record["step"] for record in lines(run, "train") if record["loss"] is None] == [12]
    assert run.metrics["train"]["skipped"] == 1
    assert all(record["loss"] is not None for record in lines(run, "train_epoch"))
    np.testing.assert_array_equal(run.state.carry, 8 * np.arange(8))
    assert run.state.variables["seen"]["calls"] == 19


@pytest.mark.thorough
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint():
    with pytest.raises(bdh.Error, match="diverged"):
        train(task=Regression(poisoned=range(10, 20)))
    assert_identical(bdh.load("run").variables, train({"training.max_iters": 10}, "good").state.variables)


def test_early_stopping_keeps_the_best_and_ends_on_the_whole_split():
    changes = {
        "training": {"early_stopping_patience": 2, "eval_frequency": 2, "eval_batches": 1, "keep_checkpoints": 1}
    }
    run = train(changes, task=Regression(valid_slope=-SLOPE))
    assert [record["step"] for record in lines(run, "valid")] == [2, 4, 6]
    assert run.metrics["valid"]["x"] == pytest.approx(POINTS[:19].mean(), abs=1e-6)
    assert saved() == ["2", "6"]
    assert (bdh.load("run", "best").step, bdh.load("run").step, bdh.load("run", 2).step) == (2, 6, 2)
    with pytest.raises(bdh.Error, match=r"no step 5.*\[2, 6\]"):
        bdh.load("run", 5)


def test_the_latest_and_every_kth_checkpoint_are_kept():
    train({"training": {"eval_frequency": 0, "keep_checkpoints": 2, "keep_every": 8}})
    assert saved() == ["8", "16", "20"]


def test_checkpoints_are_also_made_by_the_clock():
    train({"training": {"max_iters": 3, "checkpoint_minutes": 1e-9}})
    assert saved() == ["1", "2", "3"]


def test_a_sinks_exception_reaches_the_caller():
    class Broken(bdh.Sink):
        def on_item(self, event):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(sinks=[Broken()])


def test_a_slow_sink_gets_every_event_in_order():
    class Slow(bdh.Sink):
        def __init__(self):
            self.records, self.threads = [], set()

        def on_record(self, record):
            threading.Event().wait(0.01)
            self.records.append(record)
            self.threads.add(threading.current_thread())

    sink = Slow()
    assert train(sinks=[sink]).history == sink.records
    assert threading.main_thread() not in sink.threads


@pytest.mark.thorough
def test_a_run_may_grow_and_change_free_keys_but_nothing_else(capsys):
    train({"training.max_iters": 10})
    with pytest.raises(bdh.Error, match=r"(?s)optimizer.b1 was 0.9, is 0.5; seed was 0, is 1.*training.init_from"):
        train({"seed": 1, "optimizer.b1": 0.5})
    with pytest.raises(bdh.Error, match="may only grow"):
        train({"training.max_iters": 5})
    grown = train({"training.log_frequency": 2, "runtime.tasks_max": 1})
    assert_identical(grown.state, train(workdir="unbroken").state)
    assert "stretches" not in capsys.readouterr().err
    for steps in (2, 3):
        train({"training.max_iters": steps, "optimizer.lr_schedule.type": "cosine"}, "cosine")
    assert "stretches the schedule" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_damaged_checkpoint_and_a_torn_line_are_survived(damage, capsys):
    unbroken = train()
    for file in Path("run/checkpoints/20/variables").rglob("d/*"):
        file.write_bytes(damage(file.read_bytes()))
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "spl')
    assert bdh.load("run").step == 15
    resumed = train()
    assert "20 is damaged" in capsys.readouterr().err
    assert_identical(resumed.state, unbroken.state)
    assert list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())) == unbroken.history
    assert saved()[-1].startswith("20.damaged")


def test_folders_that_are_not_ours_or_in_use_or_too_new_are_refused():
    Path("notes").mkdir()
    Path("notes/config.json").write_text("mine")
    with pytest.raises(bdh.Error, match="not a run folder"):
        train(workdir="notes")
    assert os.listdir("notes") == ["config.json"]
    with RunFolder("busy").claimed(), pytest.raises(bdh.Error, match="in use"):
        train(workdir="busy")
    train({"training.max_iters": 1}, "busy")
    Path("busy/run.json").write_text('{"format_version": 99}')
    with pytest.raises(bdh.Error, match="format version 99"):
        bdh.load("busy")
