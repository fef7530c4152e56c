import os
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
jax.config.update("jax_compilation_cache_dir", os.path.join(os.environ["BDH_CACHE_DIR"], "compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

import bdh.api  # noqa: E402  (its log handler puts warnings where capsys sees them)
from bdh.storage.download import model_file  # noqa: E402


@pytest.fixture
def hub_model():
    """Gives back a model's name once its config is at hand, and skips where the hub is out of reach."""

    def fetch(name):
        try:
            model_file(name, "config.json")
        except bdh.Error as error:
            pytest.skip(str(error))
        return name

    return fetch


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
