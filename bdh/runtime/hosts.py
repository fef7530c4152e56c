"""Several processes in one run: joining them, and keeping their decisions alike.

Process 0, the leader, alone changes the run folder. Every function here but `is_leader` must be
called by all processes in the same order, and costs nothing when there is only one.
"""

import contextlib
import ipaddress
import json
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import clusters, distributed, xla_bridge
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bdh.errors import Error, first_line

_GRACE_SECONDS = 10  # for the others to fail alike and say why


def detect_cluster(environ: Mapping[str, str], on_tpu: bool) -> str | None:
    """JAX's name for the launcher that started this process as one of several."""
    if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # in salloc's shell, SLURM_NTASKS counts the whole job
        return "slurm"
    if not on_tpu:
        return None
    # JAX's count asks the cloud's metadata server for whatever no variable gives, even under TPU_SKIP_MDS_QUERY.
    if workers := environ.get("TPU_PROCESS_ADDRESSES") or environ.get("TPU_WORKER_HOSTNAMES"):
        several = "," in workers or int(environ.get("MEGASCALE_NUM_SLICES") or 1) > 1
        return clusters.GkeTpuCluster.name if several and clusters.GkeTpuCluster.is_env_present() else None
    pod = clusters.GceTpuCluster  # absent at once without a TPU, and under that variable
    with contextlib.suppress(OSError, ImportError, RuntimeError, ValueError):  # a notebook's TPU has no cluster to ask
        return pod.name if pod.is_env_present() and pod.get_process_count() > 1 else None
    return None


def _slurm_gpus(environ: Mapping[str, str]) -> list[int] | None:
    """This task's share of its node's GPUs, numbered among those that it sees.

    Empty means all of them. None leaves it to JAX, which follows JAX_LOCAL_DEVICE_IDS or else takes the
    one GPU whose number is SLURM_LOCALID.
    """
    if environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    spread = math.ceil(int(environ["SLURM_STEP_NUM_TASKS"]) / int(environ["SLURM_STEP_NUM_NODES"]))
    tasks = len(environ["SLURM_GTIDS"].split(",")) if "SLURM_GTIDS" in environ else spread  # on this node
    if tasks == 1:
        return []
    listed = environ.get("CUDA_VISIBLE_DEVICES") or environ.get("ROCR_VISIBLE_DEVICES")
    if not listed:
        return None
    # Slurm counts the GPUs of the whole node, also where it binds each task to a few of them.
    visible = len(listed.split(","))
    share = min(max(int(environ.get("SLURM_GPUS_ON_NODE", visible)) // tasks, 1), visible)
    first = int(environ["SLURM_LOCALID"]) % (visible // share) * share
    return list(range(first, first + share))


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join(coordinator: str | None, count: int | None, index: int | None, on_tpu: bool) -> None:
    """Connects to the other processes, if the arguments or the launcher say that there are any.

    `on_tpu` is whether the run would use a TPU, if there is one.
    """
    if count == 1 or jax.distributed.is_initialized():
        return
    launcher = None if coordinator else detect_cluster(os.environ, on_tpu)
    if not (coordinator or launcher):
        return
    if xla_bridge.backends_are_initialized():
        raise Error(
            "JAX has already started, so this process cannot join the others; train first, call "
            "jax.distributed.initialize yourself at the start, or set runtime.num_processes=1"
        )
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the loop
    gpus = None
    if launcher == "slurm":
        count, gpus = int(os.environ["SLURM_STEP_NUM_TASKS"]), _slurm_gpus(os.environ)
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            local_device_ids=gpus,
            cluster_detection_method=launcher or "deactivate",
            coordinator_bind_address=coordinator if coordinator and _is_loopback(coordinator) else None,
        )
    except (RuntimeError, ValueError) as error:
        raise Error(f"cannot join the other processes at {coordinator or launcher}: {first_line(error)}") from error


def process_id() -> int:
    """The number by which barriers know this process. On a TPU pod it is not `jax.process_index()`."""
    return distributed.global_state.process_id


def is_leader() -> bool:
    return jax.process_index() == 0


def on_leader(work: Callable[[], Any]) -> Any:
    """Runs `work` once, and gives every process its JSON-like result, or its `Error`."""
    if jax.process_count() == 1:
        return work()
    outcome: dict[str, Any] = {}
    if is_leader():
        try:
            outcome["result"] = work()
        except Error as error:
            outcome["error"] = str(error)
    message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    padded = np.resize(message, 1 << size.bit_length())  # few sizes, so few programs
    outcome = json.loads(multihost_utils.broadcast_one_to_all(padded).astype(np.uint8)[:size].tobytes())
    if "error" in outcome:
        raise Error(outcome["error"])
    return outcome["result"]


class Vote:
    """The largest of each of a few integers over all processes, without stalling the devices.

    With several processes the answer is one call late, which is the same call on all of them.
    """

    def __init__(self) -> None:
        self._pending: Any = None

    def __call__(self, own: Sequence[int]) -> list[int]:
        if jax.process_count() == 1:
            return list(own)
        earlier, self._pending = self._pending, _largest(own)
        return [0] * len(own) if earlier is None else np.asarray(earlier).tolist()


def anyone(flag: bool) -> bool:
    return flag if jax.process_count() == 1 else bool(np.asarray(_largest([flag]))[0])


def _largest(own: Sequence[int]) -> jax.Array:
    mesh = Mesh(jax.devices(), "devices")
    rows = np.tile(np.array(own, np.int32), (jax.local_device_count(), 1))
    spread = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("devices")), rows)
    return jax.jit(_column_maxima, out_shardings=NamedSharding(mesh, PartitionSpec()))(spread)


def _column_maxima(rows: jax.Array) -> jax.Array:
    return rows.max(0)


def fetch(tree: Any) -> Any:
    """Arrays as NumPy arrays, wherever their shards lie."""

    def whole(leaf: Any) -> Any:
        elsewhere = isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated)
        return multihost_utils.process_allgather(leaf, tiled=True) if elsewhere else leaf

    return jax.device_get(jax.tree.map(whole, tree))


def abandon(code: int) -> None:
    """Makes sure that a failed process ends. At exit JAX waits for the others, which may be waiting for it."""
    if jax.distributed.is_initialized():
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [code])
        timer.daemon = True
        timer.start()
