"""Two real processes on loopback, beside meshes of simulated devices."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import bdh
from bdh.runtime import hosts, process
from bdh.runtime.config import MeshConfig, RuntimeConfig
from bdh.runtime.mesh import make_mesh
from experiments.benchmarks.faults import logged_step, wait_for
from tests.helpers import ROOT, TINY, TINY_VISION, assert_close

LANGUAGE = [TINY, {"model.rotary_embedding": "rope_alibi", "training.carry_state": True, "training.eval_frequency": 0}]
_VISION = [TINY_VISION, {"vision.dropout": 0.1, "training.max_iters": 3, "training.eval_frequency": 0}]
SIGREG = [*_VISION, {"mode.type": "lejepa", "vision.projection_batch_norm": True}]
GDPO = [
    *_VISION,
    {"mode": {"type": "saccade", "num_glimpses": 2, "glimpse_size": 4, "glimpse_patch_size": 2, "pyramid_levels": 1}},
    {"mode.gdpo": {"enabled": True, "group_size": 2}, "mode.inner_steps": 1, "mode.subsamples": 1},
]
SIX_STEPS = {"training.max_iters": 6, "optimizer.lr_schedule": None}


def mesh(data, neuron):
    return {"runtime.mesh": {"data": data, "neuron": neuron}}


def losses(workdir):
    lines = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if line["split"] == "train"]


@contextlib.contextmanager
def two_processes(sources, workdir, devices=1, program=("-m", "bdh", "train")):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = {"coordinator": f"127.0.0.1:{free.getsockname()[1]}", "num_processes": 2}
    processes, environment = [], {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    try:
        for index in range(2):
            config = bdh.load_config(*sources, {"runtime": cluster | {"process_id": index}})
            Path(f"{index}.json").write_text(config.to_json())
            with Path(f"log{index or ''}.txt").open("w") as log:
                command = [sys.executable, *program, f"--config={index}.json", f"--workdir={workdir}"]
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
        yield processes
    finally:
        for each in processes:
            each.kill()
            each.wait()


def train_in_two(sources, workdir, code=0, **options):
    with two_processes(sources, workdir, **options) as processes:
        assert [process.wait(300) for process in processes] == [code, code], Path("log.txt").read_text()


@pytest.mark.slow
def test_every_layout_gives_the_same_losses_and_resumes_from_any_other():
    """One run passes from layout to layout, so that each both writes and reads a checkpoint."""
    unbroken = bdh.train(bdh.load_config(*LANGUAGE, SIX_STEPS, {"training.max_iters": 12}), "unbroken")
    for index, layout in enumerate([(1, 1), (4, 1), "two processes", (1, 4), (2, 2), (1, 1)]):
        sources = [*LANGUAGE, SIX_STEPS, {"training.max_iters": 2 * index + 2}]
        if layout == "two processes":
            train_in_two([*sources, mesh(1, 4)], "run", devices=2)  # so that no process holds a whole matrix
            assert "4 × cpu in 2 processes (mesh: data 1, neuron 4)" in Path("log.txt").read_text()
            assert "step" not in Path("log1.txt").read_text()
        else:
            run = bdh.train(bdh.load_config(*sources, mesh(*layout)), "run")
    np.testing.assert_allclose(losses("run"), losses("unbroken"), atol=1e-4, rtol=0)
    assert_close(run.state.carry, unbroken.state.carry)


@pytest.mark.parametrize("sources", [SIGREG, GDPO], ids=["sigreg", "gdpo"])
@pytest.mark.slow
def test_statistics_over_the_batch_span_devices_and_processes(sources):
    with two_processes([*sources, mesh(2, 2)], "two", devices=2) as processes:
        bdh.train(bdh.load_config(*sources), "one")
        assert [process.wait(300) for process in processes] == [0, 0], Path("log.txt").read_text()
    np.testing.assert_allclose(losses("two"), losses("one"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_signal_to_one_process_stops_both_and_damage_sends_both_back():
    endless = [*LANGUAGE, SIX_STEPS, mesh(2, 1), {"training.max_iters": 10**6, "training.checkpoint_frequency": 4}]
    with two_processes(endless, "run") as processes:
        wait_for(lambda: logged_step(Path("run")) > 5, processes[0], Path())
        processes[1].send_signal(signal.SIGTERM)
        assert [process.wait(120) for process in processes] == [143, 143]
    last = bdh.load("run").step
    assert last == len(losses("run"))

    shutil.rmtree(f"run/checkpoints/{last}/training/ocdbt.process_1")
    with two_processes(endless, "run") as processes:
        wait_for(lambda: logged_step(Path("run")) > last, processes[0], Path())
        processes[0].send_signal(signal.SIGINT)
        assert [process.wait(120) for process in processes] == [130, 130]
    assert f"{last} is damaged" in Path("log.txt").read_text()
    bdh.train(bdh.load_config(*LANGUAGE, SIX_STEPS, {"training.max_iters": last + 1}), "one")
    np.testing.assert_allclose(losses("run")[: last + 1], losses("one"), atol=1e-4, rtol=0)


_AS_ON_A_POD = """
import sys, jax
from bdh.cli import main
from bdh.runtime import process

def find_devices(config, find=process.find_devices):
    devices = find(config)
    jax._src.distributed.global_state.process_id = 1 - jax.process_index()
    return devices

process.find_devices = find_devices
sys.exit(main(["train", *sys.argv[1:]]))
"""


@pytest.mark.slow
def test_a_run_saves_and_resumes_where_process_ids_are_not_the_indices():
    for steps in (3, 6):
        sources = [*LANGUAGE, SIX_STEPS, mesh(1, 2), {"training": {"max_iters": steps, "checkpoint_frequency": 1}}]
        train_in_two(sources, "run", program=("-c", _AS_ON_A_POD))
    assert "Resuming at step 3" in Path("log.txt").read_text() and bdh.load("run").step == 6


_COUNTING = """
import sys, grain, jax, numpy as np, bdh

class Counting(bdh.Task):
    read = set()
    def init(self, key): return {"params": {"w": np.zeros(())}}
    def loss(self, variables, batch, context): return ((variables["params"]["w"] - batch) ** 2).mean()
    def train_data(self): return grain.MapDataset.range(12)
    def train_stream(self, *_): return self.train_data().map(lambda row: self.read.add(row) or row)
    def valid_data(self): return grain.MapDataset.range(7)

config, workdir = (flag.split("=")[1] for flag in sys.argv[1:])
run = bdh.train(config, workdir, task=Counting())
print("read", sorted(Counting.read), "loss", round(run.metrics["valid"]["loss"]))
with bdh.training.run_folder.RunFolder("busy").claimed() if jax.process_index() == 0 else open(config):
    try: bdh.train(config, "busy", task=Counting())
    except bdh.Error as error: print(error)
"""


@pytest.mark.slow
def test_each_process_reads_its_share_and_receives_the_leaders_refusal():
    options = {"training": {"batch_size": 4, "max_iters": 3}, "optimizer.learning_rate": 1e-6}
    train_in_two([options], "run", program=("-c", _COUNTING))
    for log, rows in (("log.txt", [0, 1, 4, 5, 8, 9]), ("log1.txt", [2, 3, 6, 7, 10, 11])):
        assert f"read {rows} loss 13" in Path(log).read_text()
        assert "in use by another run" in Path(log).read_text()


def srun(nodes, tasks, visible=None, on_node=None):
    """The variables of each task on a step's first node. `visible` has CUDA_VISIBLE_DEVICES for each."""
    here = range(-(-tasks // nodes))
    step = {"JOB_ID": 7, "NTASKS": tasks, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes}
    step |= {"STEP_NODELIST": "localhost", "GTIDS": ",".join(map(str, here))}
    step |= {"GPUS_ON_NODE": on_node} if on_node else {}
    return [
        {f"SLURM_{name}": str(value) for name, value in (step | {"PROCID": task, "LOCALID": task}).items()}
        | ({"CUDA_VISIBLE_DEVICES": visible[task]} if visible else {})
        for task in here
    ]


@pytest.fixture
def joined(monkeypatch):
    """What JAX makes of `hosts.join` under some variables: (processes, GPUs), or None. Nothing is connected."""

    def join(environ):
        settings, service = {}, mock.Mock()
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environ)
            patch.setattr(jax._src.distributed, "global_state", jax._src.distributed.State())
            patch.setattr(jax._src.distributed, "_jax", service)
            patch.setattr(jax.config, "update", settings.__setitem__)
            patch.setattr(jax._src.distributed.config, "update", settings.__setitem__)
            patch.setattr(hosts.xla_bridge, "backends_are_initialized", lambda: False)
            hosts.join(None, None, None, on_tpu=False)
            count = jax._src.distributed.global_state.num_processes
        return (count, settings.get("jax_cuda_visible_devices", "all")) if service.mock_calls else None

    return join


@pytest.mark.parametrize(
    ("tasks", "gpus"),
    [
        pytest.param(srun(2, 4, ["0", "0"], 2), ["0", "0"], id="gpus-per-task=1, in cgroups"),
        pytest.param(srun(2, 4, ["2", "3"], 2), ["0", "0"], id="gpus-per-task=1"),
        pytest.param(srun(2, 4, ["0,1", "0,1"], 4), ["0,1", "0,1"], id="gpus-per-task=2, in cgroups"),
        pytest.param(srun(1, 2, ["GPU-a,GPU-b", "GPU-c,GPU-d"], 4), ["0,1", "0,1"], id="gpus-per-task=2, by UUID"),
        pytest.param(srun(2, 4, ["0,1", "0,1"], 2), ["0", "1"], id="gpus-per-node=2"),
        pytest.param(srun(2, 4, ["0,1,2,3"] * 2, 4), ["0,1", "2,3"], id="gpus-per-node=4"),
        pytest.param(srun(1, 4, ["0,1", "0,1", "2,3", "2,3"], 4), ["0", "1", "0", "1"], id="gpu-bind=closest"),
        pytest.param(srun(2, 2, ["0,1,2,3"], 4), ["all"], id="a task a node"),
        pytest.param(srun(2, 2), ["all"], id="a task a node, GPUs unknown to Slurm"),
        pytest.param(srun(1, 2), ["0", "1"], id="GPUs unknown to Slurm"),
    ],
)
def test_each_slurm_task_takes_its_share_of_the_gpus(tasks, gpus, joined):
    assert [joined(task) for task in tasks] == [(int(tasks[0]["SLURM_STEP_NUM_TASKS"]), own) for own in gpus]


def test_slurm_tasks_follow_amds_variable_and_the_users_choice(joined):
    task = srun(1, 2, on_node=4)[1] | {"ROCR_VISIBLE_DEVICES": "0,1,2,3"}
    assert joined(task) == (2, "2,3")
    assert joined(task | {"JAX_LOCAL_DEVICE_IDS": "3"}) == (2, "3")


def test_slurm_processes_are_counted_by_the_step_not_the_job(joined):
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8"}
    assert joined(job) is None  # a batch script, before srun
    assert joined(srun(1, 1)[0] | job) is None  # the shell that salloc opens on a node
    assert joined(srun(2, 2)[0] | job) == (2, "all")  # srun --preserve-env


@pytest.mark.parametrize(
    ("platform", "processes", "cached"), [("gpu", 2, False), ("cpu", 2, False), ("tpu", 2, True), ("gpu", 1, True)]
)
def test_no_process_loads_a_program_that_the_others_must_compile_with_it(platform, processes, cached, monkeypatch):
    jax.devices()
    monkeypatch.setattr(process, "find_devices", lambda _: [mock.Mock(platform=platform)])
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    try:
        process.start(RuntimeConfig())
        assert jax._src.compilation_cache.is_persistent_cache_enabled() == cached
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        process.compilation_cache.reset_cache()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"coordinator": "127.0.0.1:1"}, "go together"),
        ({"coordinator": "127.0.0.1", "num_processes": 2, "process_id": 0}, "host:port"),
        ({"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 2}, "must be below"),
        ({"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 0}, "already started"),
        ({"mesh": {"data": 3}}, "must divide the 4 rows"),
        ({"mesh": {"neuron": 3}}, "must divide the 8 pairs"),
        ({"mesh": {"data": 4, "neuron": 2}}, "needs 8 devices"),
    ],
)
def test_a_wrong_layout_is_named(options, cause):
    jax.devices()
    with pytest.raises(bdh.Error, match=cause):
        bdh.train(bdh.load_config(TINY, {"runtime": options}), "run")
    assert not Path("run").exists()


@pytest.mark.parametrize(("rows", "layout"), [(4, (4, 1)), (6, (2, 2)), (5, (1, 4))])
def test_left_alone_the_mesh_divides_rows_and_neurons(rows, layout):
    chosen = make_mesh(jax.devices(), MeshConfig(), rows, 8)
    assert chosen.devices.shape == layout
