"""Arranging devices in a mesh with a data axis and a neuron axis."""

import math
import os

import jax
import numpy as np
from jax.sharding import Mesh

from bdh.errors import Error
from bdh.runtime.config import MeshConfig

_MAX_CPU_DEVICES = 8
_MAX_COPIED_PARAMETERS = 8_000_000  # beyond this, products fill all cores anyway, and copies only cost memory
_cores_as_devices = False  # whether we, not the user, cut the CPU into devices


def make_cores_devices() -> None:
    """Before JAX starts. XLA spreads only large products over cores, and one device a core also spreads the rest."""
    global _cores_as_devices
    chosen = jax.config.jax_num_cpu_devices > 0  # type: ignore[attr-defined]
    if not chosen and "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        jax.config.update("jax_num_cpu_devices", min(cores, _MAX_CPU_DEVICES))
        _cores_as_devices = True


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


def describe_mesh(mesh: Mesh) -> str:
    device = mesh.devices.flat[0]
    layout = ", ".join(f"{name} {size}" for name, size in mesh.shape.items())
    processes = f" in {jax.process_count()} processes" if mesh.is_multi_process else ""
    return f"{mesh.size} × {device.device_kind}{processes} (mesh: {layout})"
