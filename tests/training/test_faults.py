"""Faults, against real processes and real files."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import bdh
from bdh.runtime import files
from bdh.training import checkpoints, run_folder
from bdh.training.loggers import files as file_sinks
from experiments.benchmarks import faults
from tests.helpers import assert_identical
from tests.training.regression import Regression, Signal, saved, train

pytestmark = pytest.mark.thorough


@pytest.mark.slow
def test_killed_runs_resume_to_the_unbroken_result(tmp_path):
    report = faults.kills(tmp_path, count=3, seed=0)
    assert report["step at the last kill"] > 0
    assert (report["same weights"], report["same metrics.jsonl"], report["damaged checkpoints"]) == (True, True, 0)


class FillingDisk(bdh.Sink):
    """From a step on, no file may grow beyond `size`."""

    def __init__(self, step, size):
        self.step, self.size = step, size

    def on_record(self, record):
        if (record["split"], record["step"]) == ("valid", self.step):
            deadline = time.monotonic() + 60
            while self.step == 20 and not Path("run/checkpoints/20").exists() and time.monotonic() < deadline:
                time.sleep(0.01)  # it is on its way
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    ("step", "cause"), [(20, "cannot write a checkpoint to .*run"), (7, "cannot write to .*metrics")]
)
def test_a_full_disk_is_named_and_earlier_checkpoints_stay_whole(step, cause, capsys):
    changes = {"training.eval_frequency": step}
    unbroken = train(changes, "unbroken")
    with pytest.raises(KeyboardInterrupt):
        train({"training.eval_frequency": 4}, sinks=[Signal(4)])
    try:
        with pytest.raises(bdh.Error, match=cause):
            train(changes | {"training.checkpoint_frequency": 0}, sinks=[FillingDisk(step, 0)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert bdh.load("run").step == (20 if step == 20 else 5)  # the last one is saved before its validation
    assert_identical(train(changes).state, unbroken.state)


def test_a_checkpoint_that_does_not_fit_is_named():
    run = train({"training.max_iters": 5})
    checkpointer = checkpoints.Checkpointer(run.workdir / "checkpoints", 1, None)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    try:
        with pytest.raises(bdh.Error, match=r"cannot write a checkpoint[\s\S]*Earlier checkpoints are whole"):
            checkpointer.save(run.state, checkpoints.Progress(step=6))
            checkpointer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert bdh.load("run").step == 5


def test_a_read_only_folder_is_named_and_still_opens(monkeypatch):
    train({"training.max_iters": 5})
    real = Path.open

    def reading_only(path, mode="r", *rest, **options):  # permissions would not bind root
        if "r" not in mode and "run" in path.parts:
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, mode, *rest, **options)

    monkeypatch.setattr(Path, "open", reading_only)
    with pytest.raises(bdh.Error, match=r"cannot write to .*run: Read-only file system"):
        train()
    assert bdh.load("run").step == 5


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_is_no_obstacle(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert train().state.step == 20


def test_a_moved_or_copied_folder_opens_and_resumes():
    unbroken = train(workdir="unbroken")
    train({"training.max_iters": 10})
    shutil.copytree("run", "a copy é")
    shutil.move("run", "moved")
    for name in ("a copy é", "moved"):
        assert bdh.load(name).step == 10
        assert_identical(train(workdir=name).state, unbroken.state)


def test_a_run_opens_while_it_trains_and_prunes(monkeypatch):
    monkeypatch.setattr(Regression, "valid_data", lambda _: None)  # or the best checkpoint would stay
    train({"training.max_iters": 10, "training.keep_checkpoints": 1})
    real = checkpoints._load_alone

    def overtaken(path, wanted):
        monkeypatch.setattr(checkpoints, "_load_alone", real)
        train({"training.keep_checkpoints": 1})
        return real(path, wanted)

    monkeypatch.setattr(checkpoints, "_load_alone", overtaken)
    assert bdh.load("run").step == 20


def test_running_out_of_memory_names_the_keys_to_change():
    class Greedy(Regression):
        def initial_carry(self, rows):
            return super().initial_carry(rows)[:, None].repeat(2**44, 1)

        def loss(self, variables, batch, context):
            return bdh.Outputs(variables["params"]["w"].sum(), carry=context.carry)

    with pytest.raises(bdh.Error, match=r"out of memory[\s\S]*training.grad_accum_steps"):
        train(task=Greedy())


def test_training_again_and_again_leaves_no_thread_handler_or_file_open():
    def census():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return {thread.name for thread in threading.enumerate()}, handlers

    before = census()
    for index in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(workdir=f"run{index}", sinks=[Signal(5)])
        train(workdir=f"run{index}")
        with pytest.raises(bdh.Error, match="diverged"):
            train(workdir=f"bad{index}", task=Regression(poisoned=range(20)))
        assert census() == before
    assert not [link for link in Path("/proc/self/fd").glob("*") if os.getcwd() in os.path.realpath(link)]


def test_a_store_without_renames_or_appends_resumes_and_ignores_uncommitted_checkpoints(monkeypatch):
    """A local folder, handled as a bucket is."""
    unbroken = train(workdir="unbroken")
    for module in (checkpoints, file_sinks):
        monkeypatch.setattr(module, "is_remote", lambda _: True)
    train({"training.max_iters": 15})
    Path("run/checkpoints/15/commit_success.txt").unlink()
    assert bdh.load("run").step == 10
    resumed = train()
    assert_identical(resumed.state, unbroken.state)
    assert resumed.history == unbroken.history
    assert saved() == saved("unbroken")


def test_an_unknown_kind_of_url_is_refused():
    assert files.is_remote("ftp://bucket/run")
    with pytest.raises(bdh.Error, match="neither a folder nor a gs:// URL"):
        run_folder.RunFolder("ftp://bucket/run")
