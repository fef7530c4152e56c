"""What the compiled steps look like on other platforms and on meshes."""

import os
import subprocess
import sys

import jax
import pytest

from bdh.layer import chips
from bdh.runs.configs import compose
from bdh.runs.kinds import kind_named
from bdh.runtime.config import MeshConfig
from bdh.runtime.mesh import make_mesh
from bdh.training.trainer import Trainer
from experiments.benchmarks.sharding import compiled_step, traffic
from tests.helpers import ROOT, TINY
from tests.training.stored_runs import CONFIGS, write_inputs

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("variant", "float16", "answers")])
def test_every_task_lowers_for_accelerators_with_bfloat16_products(name):
    write_inputs()
    sources = [*CONFIGS[name], {"vision.n_head": 2} if name in ("synapses", "search") else {}]  # to batch by head
    kind = kind_named(compose(sources).kind)
    config = compose([*sources, {f"{kind.model_table}.dtype": "bfloat16", "runtime.mesh.data": 2}])
    config = config.for_chip(chips.CHIPS["v5e"])
    program = Trainer(kind.make_task(config, None), config, jax.devices())
    with jax.set_mesh(program.mesh):
        exported = jax.export.export(program.step, platforms=["cuda", "tpu"])(*program.abstract_arguments())
    products = [line for line in exported.mlir_module().splitlines() if "stablehlo.dot_general" in line]
    assert (exported.platforms, exported.nr_devices) == (("cuda", "tpu"), 2)
    assert any("xbf16>" in line and "batching_dims" in line for line in products)


def wide_step(multiplier, devices):
    model = {"mlp_internal_dim_multiplier": multiplier, "rotary_embedding": "rope_alibi"}
    changes = {"training.carry_state": True, "runtime.mesh.neuron": devices, "optimizer.type": "adamw"}
    return compiled_step(TINY, {"model": model, **changes})


def test_neuron_shards_divide_the_memory_and_exchange_nothing_as_wide_as_n():
    whole, cut, wider = wide_step(1024, 1), wide_step(1024, 4), wide_step(2048, 4)
    for part in ("argument_size_in_bytes", "temp_size_in_bytes"):
        assert getattr(cut.memory_analysis(), part) < 0.3 * getattr(whole.memory_analysis(), part)
    assert traffic(whole) == {}
    assert traffic(cut) == traffic(wider)
    assert list(traffic(cut)) == ["all-reduce"]
    sums = 2 * (2 + 1) * 4 * 16 * 16 * 4  # both passes, each head's a and the update, rows, tokens, d, bytes
    assert sums <= traffic(cut)["all-reduce"] < 1.5 * sums


@pytest.mark.slow
def test_the_papers_largest_model_compiles_for_eight_devices():
    script, environment = ROOT / "experiments/benchmarks/sharding.py", {**os.environ, "JAX_NUM_CPU_DEVICES": "8"}
    lines = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=True).stdout
    assert "carry_state False: 1.21 GB of state" in lines  # 805M weights and two moments, over 8
    assert "gather" not in lines


@pytest.mark.parametrize(("rows", "parameters", "layout"), [(8, 10**5, (4, 1)), (1, 10**5, (1, 1)), (8, 10**8, (1, 1))])
def test_cores_made_into_devices_split_only_the_batches_of_small_models(rows, parameters, layout, monkeypatch):
    monkeypatch.setattr("bdh.runtime.mesh._cores_as_devices", True)
    assert make_mesh(jax.devices(), MeshConfig(), rows, 8, parameters).devices.shape == layout
    assert make_mesh(jax.devices(), MeshConfig(neuron=2), 1, 8, parameters).devices.shape == (1, 2)
