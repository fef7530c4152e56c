"""The `runtime` table, and the BDH_* variables that set its keys."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any, Literal

from bdh.config import NON_NEGATIVE, POSITIVE, Options, option, table
from bdh.config.values import Text
from bdh.errors import Error

logger = logging.getLogger(__name__)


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
