"""What the real CUDA and TPU compilers make of a train step, for a device that is not here. All figures are estimates.

    unshare -rn python experiments/benchmarks/compile_step.py h100 official training.batch_size=4

It needs jax[cuda13] or jax[tpu]. Run it without a network: libtpu otherwise asks a cloud's metadata server what
machine it is on. Arguments after the device are presets, config files and key=value. It prints one line of JSON.
"""

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-1", TPU_LOG_DIR="disabled")

import jax
from jax.experimental import topologies

from bdh.config.values import Text
from bdh.layer import chips
from bdh.runs import configs, planning
from bdh.runtime.config import MeshConfig
from bdh.training.trainer import Trainer

# Compute capability, multiprocessors, their shared memory in KiB, and GB/s
_GPUS = {"t4": ((7, 5), 40, 64, 320), "a100-40": ((8, 0), 108, 163, 1555), "h100": ((9, 0), 132, 227, 3352)}
# Autotuning needs the GPU, and so does choosing among Triton's kernels. All products then go to cuBLAS.
_WITHOUT_AUTOTUNING = {"xla_gpu_autotune_level": "0", "xla_gpu_enable_triton_gemm": False}

_OPERATION = re.compile(r"^\s*(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<code>[a-z][\w-]*)\((?P<rest>.*)$", re.M)
_MOVES_NOTHING = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "iota", "opt-barrier")


def absent_device(name: str) -> jax.Device:
    if name == "v5e":
        single = {"chip_config_name": "default", "chips_per_host_bounds": (1, 1, 1), "num_slices": 1}
        return topologies.get_topology_desc("v5e:1x1", "tpu", **single).devices[0]
    (major, minor), cores, shared, bandwidth = _GPUS[name]
    hopper = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    description = f"""
        platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {hopper} }}
          core_count: {cores} fpus_per_core: 64 clock_rate_ghz: 1.5 l2_cache_size: {4 << 20}
          device_memory_size: {1 << 40} memory_bandwidth: {bandwidth * 10**9}
          shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {shared << 10}
          shared_memory_per_core: {shared << 10} registers_per_block_limit: 65536 registers_per_core_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1024
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""  # with ample memory, so that the compiler recomputes nothing to fit
    return topologies.get_topology_desc(name, "cuda", topology="1x1x1", target_config=description).devices[0]


def _bytes(hlo_type: str) -> int:
    arrays = re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", hlo_type)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def traffic(program: str) -> int:
    """The bytes of every operand and result, in every round of every loop. A slice counts as its whole array."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{$(.*?)^\}", program, re.M | re.S))

    def moved(body: str) -> Iterator[int]:
        operations = list(_OPERATION.finditer(bodies[body]))
        sizes = {operation["name"]: _bytes(operation["type"]) for operation in operations}
        for operation in operations:
            inner = re.search(r"(?:body|to_apply)=(%[\w.-]+)", operation["rest"])
            if inner and operation["code"] in ("while", "call"):
                rounds = re.search(r'known_trip_count":\{"n":"(\d+)', operation["rest"])
                yield int(rounds[1] if rounds else 1) * sum(moved(inner[1]))
            elif operation["code"] not in _MOVES_NOTHING:
                operands = re.findall(r"%([\w.-]+)", operation["rest"].partition(")")[0])
                yield sizes[operation["name"]] + sum(sizes[name] for name in operands)

    return sum(moved("ENTRY"))


class Compiled(NamedTuple):
    dtype: str
    micro_batches: int
    traffic_gb: float
    memory_gb: float
    planned_gb: float  # by `bdh plan`
    available_gb: float


def compile_step(name: str, *sources: Any) -> Compiled:
    chip = chips.CHIPS[name]
    config = configs.compose(sources).for_chip(chip)
    there = jax.sharding.SingleDeviceSharding(absent_device(name))
    trainer = Trainer(planning.stand_in_task(config), config, jax.devices()[:1], MeshConfig(data=1, neuron=1))
    planned = trainer.sizing.footprint(trainer.split.micro_batches)
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=there), trainer.abstract_arguments()
    )
    lowered, dtype = jax.jit(trainer.step.__wrapped__, donate_argnums=0).lower(*arguments), config.product_dtype()
    compiled = lowered.compile(_WITHOUT_AUTOTUNING if name in _GPUS else None)
    used = compiled.memory_analysis()
    memory = (
        used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes + used.temp_size_in_bytes
    )
    sizes = (traffic(compiled.as_text()), memory, planned.state_bytes + planned.work_bytes, chip.memory)
    return Compiled(str(dtype), trainer.split.micro_batches, *(round(size / 1e9, 3) for size in sizes))


if __name__ == "__main__":
    given = [{word.split("=")[0]: Text(word.split("=", 1)[1])} if "=" in word else word for word in sys.argv[2:]]
    print(json.dumps(compile_step(sys.argv[1], *given)._asdict()))
