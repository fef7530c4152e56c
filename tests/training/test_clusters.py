"""What differs on a cluster, each with a mock: file systems, backends' names, and a TPU's metadata server."""

import errno
import fcntl
import os
import time
from pathlib import Path
from unittest import mock

import jax
import pytest
from etils import epath
from jax._src import clusters, compiler
from jax._src.clusters import cloud_tpu_cluster

import bdh
from bdh.runtime import buckets, cache, hosts, locks, process
from bdh.runtime.config import RuntimeConfig
from bdh.training.run_folder import RunFolder


@pytest.fixture(params=["local locks", "no locks"])
def on_host(request, monkeypatch):
    """Sets the machine's name. No lock reaches from one machine to another."""
    if request.param == "no locks":
        monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    else:
        monkeypatch.setattr(locks.filelock, "FileLock", lambda *_, **__: mock.Mock(is_locked=True))
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.05)
    return lambda name: monkeypatch.setattr("socket.gethostname", lambda: name)


def test_a_run_on_another_machine_keeps_its_folder_while_it_lives(on_host, monkeypatch):
    monkeypatch.setattr(locks, "_SILENT_BEATS", 1000)
    on_host("first")
    with RunFolder("run").claimed():
        on_host("second")
        with pytest.raises(bdh.Error, match="in use"), RunFolder("run").claimed():
            pass
    assert os.listdir("run") == [".lock"]
    monkeypatch.setattr(locks, "_SILENT_BEATS", 2)
    Path("run/.owner").write_text("first 1")  # as a kill leaves it
    with RunFolder("run").claimed():
        assert Path("run/.owner").read_text() != "first 1"


def test_a_killed_run_of_this_machine_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(locks.time, "sleep", lambda _: pytest.fail("it waited"))
    with RunFolder("run").claimed():
        left = Path("run/.owner").read_text()
    Path("run/.owner").write_text(left)
    with RunFolder("run").claimed():
        assert Path("run/.owner").read_text() != left


def test_two_machines_fill_one_cache_entry_at_once(on_host):
    abandoned = Path("family/.v.0.third.partial")
    abandoned.mkdir(parents=True)
    os.utime(abandoned, (time.time() - 90_000,) * 2)
    on_host("first")
    with cache.cache_entry(Path("family"), "v", ["tokens"]) as slow:
        (slow / "tokens").write_text("abc")
        on_host("second")
        with cache.cache_entry(Path("family"), "v", ["tokens"]) as fast:
            (fast / "tokens").write_text("abc")
        assert (slow / "tokens").exists()
        in_use = Path("family/v/tokens").stat().st_ino
    assert sorted(os.listdir("family")) == [".lock", "v"] and Path("family/v/tokens").stat().st_ino == in_use


@pytest.mark.parametrize("shared", [True, False])
def test_a_host_that_has_missed_a_folder_looks_again(shared, monkeypatch):
    """As an NFS client, it misses "run" until it has listed the folder above."""
    listed, scandir, path = [], os.scandir, epath.Path(Path("run/run.json").resolve())
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    monkeypatch.setattr(type(path), "exists", lambda _: shared and listed.count(path.parent.parent) > 1)
    monkeypatch.setattr(buckets.time, "sleep", lambda _: None)
    assert buckets.appears(path) == shared


@pytest.mark.parametrize(
    ("backend", "asked", "platforms"),
    [
        ("gpu", "cuda", "cuda,cpu"),
        ("gpu", "rocm,cpu", "rocm,cpu"),
        ("gpu", "cpu", None),
        ("gpu", None, None),
        ("cuda", "cpu", "cuda,cpu"),
        ("tpu", "tpu", "tpu,cpu"),
        ("auto", "tpu", "tpu,cpu"),
        ("auto", None, None),
        ("cpu", "tpu", "cpu"),
    ],
)
def test_jax_is_asked_for_no_other_makers_gpu_and_always_for_the_cpu(backend, asked, platforms):
    assert process._platforms(backend, asked) == platforms


def test_a_deterministic_run_reads_no_earlier_timings():
    def folder():
        options = compiler.get_compile_options(1, 1).executable_build_options
        return options.debug_options.xla_gpu_per_fusion_autotune_cache_dir

    before = jax.config.jax_persistent_cache_enable_xla_caches
    try:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "xla_gpu_per_fusion_autotune_cache_dir")
        assert folder()
        process._cache_programs("gpu", deterministic=True)
        assert not folder()
    finally:
        jax.config.update("jax_persistent_cache_enable_xla_caches", before)


@pytest.mark.parametrize(
    ("backend", "environ", "launcher", "asks"),
    [
        ("auto", {}, "gcetpu", True),
        ("cpu", {}, None, False),
        ("auto", {"JAX_PLATFORMS": "cpu"}, None, False),
        ("auto", {"TPU_SKIP_MDS_QUERY": "1"}, None, False),
        ("auto", {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "localhost"}, None, False),
        ("tpu", {"TPU_WORKER_HOSTNAMES": "a,b"}, "gketpu", False),
        ("tpu", {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, "gketpu", False),
        ("cpu", {"TPU_WORKER_HOSTNAMES": "a,b"}, None, False),
    ],
)
def test_the_metadata_server_is_asked_only_by_a_run_that_needs_it(backend, environ, launcher, asks, monkeypatch):
    server, found = mock.Mock(return_value=("a,b", 200)), []
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", server)
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(os, "environ", environ)
    monkeypatch.setattr(hosts, "join", lambda *given: found.append(hosts.detect_cluster(environ, given[-1])))
    monkeypatch.setattr(process, "find_devices", lambda _: jax.devices())
    monkeypatch.setattr(type(jax.config), "jax_platforms", environ.get("JAX_PLATFORMS"))
    assert clusters.GceTpuCluster is cloud_tpu_cluster.GceTpuCluster and jax.devices()
    process.start(RuntimeConfig(backend=backend), together=True)
    assert (found, server.called) == ([launcher], asks)
