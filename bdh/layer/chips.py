"""What a program needs to know of the device that it is traced for, which may be one that is not here."""

import contextlib
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

DType = Literal["auto", "float32", "bfloat16", "float16"]


class Chip(NamedTuple):
    name: str
    platform: str  # "cpu", "gpu" or "tpu"
    dtype: str  # what `auto` stands for
    memory: int | None = None  # bytes that JAX may use; None on a CPU


def _gpu(name: str, dtype: str, mebibytes: int) -> Chip:
    return Chip(name, "gpu", dtype, (mebibytes << 20) * 3 // 4)  # JAX takes three quarters by default


CHIPS = {
    chip.name: chip
    for chip in (
        _gpu("t4", "float16", 15360),
        _gpu("l4", "bfloat16", 23034),
        _gpu("a100-40", "bfloat16", 40960),
        _gpu("a100-80", "bfloat16", 81920),
        _gpu("h100", "bfloat16", 81559),
        Chip("v5e", "tpu", "bfloat16", 16 * 10**9),
        Chip("v6e", "tpu", "bfloat16", 32 * 10**9),
    )
}


def product_dtype(name: DType) -> jnp.dtype:
    """Resolves `auto` for the default device."""
    return jnp.dtype(current_chip().dtype if name == "auto" else name)


def current_chip() -> Chip:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chip_of(chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0])


def chip_of(device: jax.Device) -> Chip:
    if device.platform == "cpu":
        return Chip(device.device_kind, "cpu", "float32")
    capability, dtype = str(getattr(device, "compute_capability", "")), "float32"
    if device.platform == "tpu" or capability.startswith(("gfx90a", "gfx94", "gfx95")):  # the last are AMD's CDNA chips
        dtype = "bfloat16"
    elif device.platform == "gpu":
        dtype = "float16" if capability.startswith("gfx") or float(capability or 0) < 8 else "bfloat16"
    return Chip(device.device_kind, device.platform, dtype, _memory(device))


def _memory(device: jax.Device) -> int:
    """A device that is only described, to compile for, has no allocator to ask."""
    with contextlib.suppress(jax.errors.JaxRuntimeError, KeyError):
        return (device.memory_stats() or {})["bytes_limit"]
    return getattr(device, "device_memory_bytes_limit", None) or 16 * 10**9
