"""What both the tests and the docstrings' examples need."""

import os
import re
import shutil
import tempfile

import jax
import pytest

# Before anything starts JAX: meshes need several devices, and no test may touch the user's cache.
jax.config.update("jax_num_cpu_devices", 4)
os.environ["BDH_CACHE_DIR"] = os.environ.setdefault("BDH_TEST_CACHE", tempfile.mkdtemp(prefix="bdh-tests-"))
for name in [name for name in os.environ if name.startswith("BDH_") and "CACHE" not in name]:
    del os.environ[name]
# The models here are tiny, so compiling costs more than running.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer knows
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"  # halves the time to compile
jax.config.update("jax_compilation_cache_dir", os.path.join(os.environ["BDH_CACHE_DIR"], "compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

import bdh.runs  # noqa: E402  (its log handler puts warnings where capsys sees them)
from tests.helpers import DATA, TINY_SACCADE, tiny  # noqa: E402


@pytest.fixture(scope="session")
def _language_run(tmp_path_factory):
    """Two layers of width 16, with 2 heads and 32 neurons, trained on bytes for a few steps."""
    folder = tmp_path_factory.mktemp("examples") / "run"
    changes = {"dataset.tokenizer.type": "byte", "model.n_layer": 2, "training.max_iters": 4}
    bdh.train(tiny(changes), folder)
    return folder


@pytest.fixture(scope="session")
def _saccade_run(tmp_path_factory):
    """Two glimpses into synapses, at six classes of shapes."""
    folder = tmp_path_factory.mktemp("examples") / "saccade_run"
    bdh.train(bdh.load_config(*TINY_SACCADE), folder)
    return folder


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(request, tmp_path, monkeypatch):
    """An example that names "run", "vision_run" or "saccade_run" in quotes finds a trained run there."""
    monkeypatch.chdir(tmp_path)
    if isinstance(request.node, pytest.DoctestItem):
        source = "".join(example.source for example in request.node.dtest.examples)
        if re.search("[\"']run[\"'/]", source):
            shutil.copytree(request.getfixturevalue("_language_run"), "run")
        if re.search("[\"']saccade_run[\"']", source):
            shutil.copytree(request.getfixturevalue("_saccade_run"), "saccade_run")
        if re.search("[\"']vision_run[\"']", source):
            shutil.copytree(DATA / "format_1" / "mae", "vision_run")
