"""Where a run computes: the platform, its memory, the compile cache and the device mesh."""

import contextlib
import ctypes
import dataclasses
import logging
import math
import os
import platform
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax._src import xla_bridge
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from bdh import hosts
from bdh.config import NON_NEGATIVE, POSITIVE, Options, option, table
from bdh.config.values import Text
from bdh.errors import Error, first_line
from bdh.storage.files import cache_folder

logger = logging.getLogger(__name__)

_EXTRAS = {"cuda": "'.[cuda12]' or '.[cuda13]'", "gpu": "'.[cuda12]' or '.[cuda13]'", "tpu": "'.[tpu]'"}
_MAX_CPU_DEVICES = 8
_MAX_COPIED_PARAMETERS = 8_000_000  # beyond this, products fill all cores anyway, and copies only cost memory
_cores_as_devices = False  # whether we, not the user, cut the CPU into devices


@dataclasses.dataclass(frozen=True)
class MeshConfig(Options):
    prefix = "runtime.mesh."

    data: int | None = option(None, "Devices that split the batch.", POSITIVE)
    neuron: int | None = option(None, "Devices that split each head's neurons.", POSITIVE)


@dataclasses.dataclass(frozen=True)
class RuntimeConfig(Options):
    prefix = "runtime."

    backend: str = option("auto", "auto, cpu, cuda, rocm, tpu or an installed plugin. Variable: BDH_BACKEND.")
    tasks_max: int = option(2, "Dispatches queued on the device ahead of the host. Variable: BDH_TASKS_MAX.", POSITIVE)
    memory: Literal["subslices", "exclusive"] = option(
        "subslices", "Pool freed memory, or allocate and free each buffer. Variable: BDH_MEMORY."
    )
    steps_per_dispatch: int | None = option(
        None, "Steps that the device takes without the host; 10 for a small model on an accelerator, else 1.", POSITIVE
    )
    jit: bool = option(True, "False runs op by op, on one device, for debugging.")
    deterministic: bool = option(False, "Ask XLA for deterministic GPU operations.")
    coordinator: str | None = option(None, "host:port of process 0. Slurm and TPU pods need none of these three.")
    num_processes: int | None = option(None, "Processes in the run; 1 turns detection off.", POSITIVE)
    process_id: int | None = option(None, "This process's number, from 0.", NON_NEGATIVE)
    mesh: MeshConfig = table(MeshConfig)

    def validate(self) -> None:
        given = (self.coordinator, self.num_processes, self.process_id)
        if None in given and given not in ((None, None, None), (None, 1, None)):
            raise Error("runtime.coordinator, runtime.num_processes and runtime.process_id go together; set all three")
        if self.coordinator is not None and not re.fullmatch(r".+:\d{1,5}", self.coordinator):
            raise Error(f"runtime.coordinator must be host:port, not {self.coordinator!r}")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise Error(f"runtime.process_id ({self.process_id}) must be below runtime.num_processes")


def environment_layer(environ: Mapping[str, str]) -> dict[str, Any]:
    """The `runtime` keys that BDH_* variables set. burn_dragon's BDH_WGPU_* names yield to ours."""
    layer: dict[str, Any] = {}
    if environ.get("BDH_WGPU_BACKEND"):
        logger.warning("BDH_WGPU_BACKEND selects a wgpu driver, which has no meaning here; the backend is auto")
    for key in ("backend", "tasks_max", "memory"):
        names = [f"BDH_{key.upper()}", *([] if key == "backend" else [f"BDH_WGPU_{key.upper()}"])]
        name = next((name for name in names if environ.get(name, "").strip()), None)
        if name is None:
            continue
        value = environ[name].strip().lower()
        if key == "memory" and value not in ("subslices", "exclusive"):
            logger.warning("%s=%s is neither subslices nor exclusive; using subslices", name, environ[name])
            value = "subslices"
        if key == "tasks_max" and not (value.isdecimal() and int(value) > 0):
            raise Error(f"{name} sets runtime.tasks_max and must be a positive integer, not {environ[name]!r}")
        layer[key] = Text(value)
    return {"runtime": layer}


def start(config: RuntimeConfig, together: bool = False) -> list[jax.Device]:
    """Starts JAX as `config` asks, as far as that is still possible, and returns the devices to use.

    `together` is for work that all of a cluster's processes do as one.
    """
    backend = config.backend.lower()
    asked = jax.config.jax_platforms  # type: ignore[attr-defined]
    if xla_bridge.backends_are_initialized():
        _report_late_settings(config)
    else:
        _prepare(config)
        if backend == "cpu" or (backend != "auto" and asked and backend not in asked.split(",")):
            jax.config.update("jax_platforms", "cpu" if backend == "cpu" else f"{backend},cpu")
    if together:
        hosts.join(config.coordinator, config.num_processes, config.process_id)
    try:
        devices = find_devices(config)
    except Error:
        jax.config.update("jax_platforms", asked)
        raise
    if backend == "auto" and not asked and devices[0].platform == "cpu" and os.path.exists("/dev/nvidiactl"):
        logger.warning("Running on the CPU beside an NVIDIA GPU; to use it, pip install %s", _EXTRAS["cuda"])
    _cache_programs(devices[0].platform)
    if not config.jit and jax.process_count() > 1:
        raise Error("runtime.jit=false runs on one device, so it needs a single process")
    return devices if config.jit else devices[:1]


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


def _cache_programs(backend: str) -> None:
    if backend != "tpu" and jax.process_count() > 1:
        # Only process 0 writes the cache, so it may load a program that the others compile. On GPUs they then wait
        # for its share of the autotuning, and on CPUs (jax 0.12) the two programs deadlock. Turning the sharing of
        # autotuning off is no cure: processes that time kernels alone can compile programs that differ, and hang.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))


def _prepare(config: RuntimeConfig) -> None:
    global _cores_as_devices
    if config.memory == "exclusive":
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    else:
        _pool_host_memory()
    if config.deterministic:
        _add_xla_flag("xla_gpu_deterministic_ops", "true")
    # XLA spreads only large products over cores. One device a core also spreads the small ones and
    # everything between them.
    chosen = jax.config.jax_num_cpu_devices > 0  # type: ignore[attr-defined]
    if not chosen and "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        jax.config.update("jax_num_cpu_devices", min(cores, _MAX_CPU_DEVICES))
        _cores_as_devices = True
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


def check_mesh(config: MeshConfig, rows: int, neuron_groups: int) -> None:
    if config.data and rows % config.data:
        raise Error(f"runtime.mesh.data ({config.data}) must divide the {rows} rows that a step takes at once")
    if config.neuron and neuron_groups % config.neuron:
        raise Error(f"runtime.mesh.neuron ({config.neuron}) must divide the {neuron_groups} pairs of neurons in a head")


def make_mesh(
    devices: list[jax.Device], config: MeshConfig, rows: int, neuron_groups: int, parameters: int = 0
) -> Mesh:
    """A (data, neuron) mesh. Left alone, it takes as many devices as divide, and prefers the data axis.

    `neuron_groups` is the number of pieces that a head's neurons can be cut into.
    """
    check_mesh(config, rows, neuron_groups)

    def choices(given: int | None, count: int) -> list[int]:
        return [given] if given else [size for size in range(1, len(devices) + 1) if count % size == 0]

    several = devices[-1].process_index != devices[0].process_index  # then none may be left without work
    if _cores_as_devices and devices[0].platform == "cpu" and not several and config == MeshConfig():
        config = MeshConfig(data=1 if parameters > _MAX_COPIED_PARAMETERS else None, neuron=1)
    shapes = [
        (data, neuron)
        for data in choices(config.data, rows)
        for neuron in choices(config.neuron, neuron_groups)
        if (len(devices) if several else 1) <= data * neuron <= len(devices)
    ]
    if not shapes and several:
        raise Error(
            f"runtime.mesh must use all {len(devices)} devices of a run with several processes, with data dividing "
            f"the {rows} rows and neuron the {neuron_groups} pairs of neurons; change it or training.batch_size"
        )
    if not shapes:
        wanted = (config.data or 1) * (config.neuron or 1)
        raise Error(f"runtime.mesh needs {wanted} devices, but JAX sees {len(devices)}")
    shape = max(shapes, key=lambda shape: (math.prod(shape), shape[0]))
    # Not `create_device_mesh`: on a TPU it refuses devices that do not fill a box, such as three of four.
    return Mesh(np.array(devices[: math.prod(shape)]).reshape(shape), ("data", "neuron"))


def describe(mesh: Mesh) -> str:
    device = mesh.devices.flat[0]
    layout = ", ".join(f"{name} {size}" for name, size in mesh.shape.items())
    processes = f" in {jax.process_count()} processes" if mesh.is_multi_process else ""
    return f"{mesh.size} × {device.device_kind}{processes} (mesh: {layout})"


@contextlib.contextmanager
def placed(config: RuntimeConfig, devices: list[jax.Device]) -> Iterator[None]:
    """Within this, work without a placement of its own runs on the chosen backend."""
    local = next(device for device in devices if device.process_index == jax.process_index())
    with jax.default_device(local), jax.disable_jit(not config.jit):
        yield
