"""Train steps through the real CUDA compiler. `.ci/compilers` installs it, and runs these without a network."""

import functools

import pytest

from tests.training.stored_runs import CONFIGS, write_inputs

pytestmark = pytest.mark.compilers

BYTES = {"dataset.tokenizer.type": "byte"}
OFFICIAL_TRAFFIC_GB = {"h100": 31.95, "t4": 30.88}  # of four rows, with jax 0.11.2


@functools.cache
def _compiler():
    from experiments.benchmarks.compile_step import compile_step

    return compile_step


@pytest.mark.parametrize(
    "name", [*(name for name in CONFIGS if name not in ("variant", "float16", "answers")), "learned"]
)
def test_every_kind_of_step_compiles(name):
    write_inputs()
    sources = CONFIGS.get(name, [*CONFIGS["language"], {"model": {"memory": "delta", "decay": "learned"}}])
    compiled = _compiler()("h100", *sources)
    assert compiled.dtype == "bfloat16"
    assert compiled.traffic_gb > 0


@pytest.mark.parametrize(("device", "recorded"), OFFICIAL_TRAFFIC_GB.items())
def test_the_official_shape_costs_no_more_than_it_did(device, recorded):
    assert 0.5 * recorded < _compiler()(device, "official", {"training.batch_size": 4}).traffic_gb < 1.1 * recorded


@pytest.mark.parametrize(
    ("device", "sources"),
    [
        ("t4", ["paper"]),
        ("t4", ["small", BYTES]),
        ("t4", ["small", BYTES, {"model.type": "transformer"}]),
        ("a100-40", ["large"]),
        ("a100-40", ["vision/imagenet_lejepa"]),
    ],
    ids=["paper", "small", "transformer", "large", "lejepa"],
)
def test_a_preset_fits_and_the_plan_is_within_a_quarter(device, sources):
    compiled = _compiler()(device, *sources)
    assert compiled.memory_gb < compiled.available_gb
    assert compiled.planned_gb == pytest.approx(compiled.memory_gb, rel=0.25)
