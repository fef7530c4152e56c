"""The settings of the whole process. `start` makes them all, and the commands and `bdh.train` call it."""

import contextlib
import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import jax
from jax._src import xla_bridge
from jax.experimental.compilation_cache import compilation_cache

from bdh.errors import Error, first_line
from bdh.runtime import hosts, log_filters, mesh
from bdh.runtime.cache import cache_folder
from bdh.runtime.config import RuntimeConfig

logger = logging.getLogger(__name__)

_EXTRAS = {"cuda": "'.[cuda12]' or '.[cuda13]'", "gpu": "'.[cuda12]' or '.[cuda13]'", "tpu": "'.[tpu]'"}


def start(config: RuntimeConfig, together: bool = False) -> list[jax.Device]:
    """Starts JAX as `config` asks, as far as that is still possible, and returns the devices to use.

    `together` is for work that all of a cluster's processes do as one.
    """
    backend = config.backend.lower()
    asked = jax.config.jax_platforms  # type: ignore[attr-defined]
    log_filters.install()
    if xla_bridge.backends_are_initialized():
        _report_late_settings(config)
    else:
        _prepare(config)
        jax.config.update("jax_platforms", _platforms(backend, asked))
    if together:
        on_tpu = backend == "tpu" or (backend == "auto" and (asked or "tpu").startswith("tpu"))
        hosts.join(config.coordinator, config.num_processes, config.process_id, on_tpu)
    try:
        devices = find_devices(config)
    except Error:
        jax.config.update("jax_platforms", asked)
        raise
    if backend == "auto" and not asked and devices[0].platform == "cpu" and os.path.exists("/dev/nvidiactl"):
        logger.warning("Running on the CPU beside an NVIDIA GPU; to use it, pip install %s", _EXTRAS["cuda"])
    if devices[0].platform == "gpu":
        _check_one_cuda()
    _cache_programs(devices[0].platform, config.deterministic)
    if not config.jit and jax.process_count() > 1:
        raise Error("runtime.jit=false runs on one device, so it needs a single process")
    return devices if config.jit else devices[:1]


def _platforms(backend: str, asked: str | None) -> str | None:
    """For `jax_platforms`, where each name must start, and "gpu" stands for every maker's. The CPU is always there."""
    named = asked.split(",") if asked else []
    if backend == "cpu":
        return "cpu"
    if backend == "auto" or {*named} & {backend, *xla_bridge.expand_platform_alias(backend)}:
        return ",".join(dict.fromkeys([*named, "cpu"])) if named else None
    return f"{backend},cpu" if named and backend != "gpu" else None


def _check_one_cuda() -> None:
    """Both CUDAs' wheels put these libraries under the same file names, so the one installed last wins."""
    for library in ("cudnn", "nccl"):
        if all(any(metadata.distributions(name=f"nvidia-{library}-cu{major}")) for major in (12, 13)):
            logger.warning(
                "nvidia-%s-cu12 and -cu13 have overwritten each other. If a kernel fails to load, make a new "
                "environment in which JAX and PyTorch have the same CUDA, as '.[cuda13,torch]' does",
                library,
            )


def find_devices(config: RuntimeConfig) -> list[jax.Device]:
    """The devices of the chosen backend. Unlike `start`, it changes no setting of the process."""
    backend = config.backend.lower()
    try:
        return sorted(jax.devices(None if backend == "auto" else backend), key=lambda device: device.process_index)
    except (RuntimeError, AssertionError) as error:
        asked = jax.config.jax_platforms  # type: ignore[attr-defined]
        missing = backend if backend != "auto" else str(asked).split(",")[0]
        cure = f"pip install {_EXTRAS[missing]}" if missing in _EXTRAS else "install its JAX plugin"
        raise Error(
            f"backend {missing} is not available: {cure} on a machine that has it, or use --backend=cpu\n"
            f"JAX says: {first_line(error)}"
        ) from error


def _cache_programs(backend: str, deterministic: bool) -> None:
    if deterministic:  # XLA would take kernels from its autotuning cache, where earlier runs' timings chose them
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if backend != "tpu" and jax.process_count() > 1:
        # Only process 0 writes the cache, so it may load a program that the others compile. On GPUs they then wait
        # for its share of the autotuning, and on CPUs (jax 0.12) the two programs deadlock. Turning the sharing of
        # autotuning off is no cure: processes that time kernels alone can compile programs that differ, and hang.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))


def _prepare(config: RuntimeConfig) -> None:
    if config.memory == "exclusive":
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    else:
        _pool_host_memory()
    if config.deterministic:
        _add_xla_flag("xla_gpu_deterministic_ops", "true")
    mesh.make_cores_devices()
    # By default XLA kills the process when one CPU device waits 40 s for another, as on a busy machine.
    _add_xla_flag("xla_cpu_collective_call_terminate_timeout_seconds", "86400")
    _add_xla_flag("xla_cpu_collective_call_warn_stuck_timeout_seconds", "600")


def _add_xla_flag(name: str, value: str) -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    if name not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{name}={value}".strip()


def _pool_host_memory() -> None:
    """Has glibc keep freed memory. Otherwise each step maps and faults in its whole work space anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from <malloc.h>
        for name, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(name, value)


def _report_late_settings(config: RuntimeConfig) -> None:
    exclusive = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == "platform"
    late = {
        "runtime.memory": exclusive != (config.memory == "exclusive"),
        "runtime.deterministic": config.deterministic and "deterministic_ops" not in os.environ.get("XLA_FLAGS", ""),
    }
    for key in filter(late.get, late):
        logger.warning("JAX has already started, so %s cannot apply; restart Python and set it first", key)


@contextlib.contextmanager
def placed(config: RuntimeConfig, devices: list[jax.Device]) -> Iterator[None]:
    """Within this, work without a placement of its own runs on the chosen backend."""
    local = next(device for device in devices if device.process_index == jax.process_index())
    with jax.default_device(local), jax.disable_jit(not config.jit):
        yield
