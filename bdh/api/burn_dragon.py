"""The keys of burn_dragon's TOML files that have another name here, or no meaning."""

import logging

from bdh.config.layers import Layer, nest

logger = logging.getLogger(__name__)

_NO_MEANING = {
    "fast_train": "the tuned path serves all training",
    "context_strategy": "training reads whole blocks; see training.carry_state",
}


def translate(layer: Layer, model_table: str) -> Layer:
    """The layer in our keys. `model_table` is the table that has `fused_kernels`."""
    layer = nest(layer)  # a copy
    if any(key in layer["training"] for key in _NO_MEANING if isinstance(layer.get("training"), dict)):
        layer = nest({"optimizer.type": "adamw", **layer})  # the file is burn_dragon's, which has no other
    training = layer.get("training")
    for key, reason in _NO_MEANING.items():
        if isinstance(training, dict) and training.pop(key, None) is not None:
            logger.info("Ignoring burn_dragon's training.%s: %s", key, reason)

    if isinstance(layer.get("wgpu"), dict):
        wgpu = layer.pop("wgpu")
        if wgpu.pop("backend", None) is not None:
            logger.info("Ignoring burn_dragon's wgpu.backend: see runtime.backend")
        layer = nest({**{f"runtime.{key}": value for key, value in wgpu.items()}, **layer})

    runtime = layer.get("runtime")
    backend = str(runtime.get("backend")).lower() if isinstance(runtime, dict) else None
    if backend in ("wgpu", "wgpu-no-fusion"):
        plain = backend == "wgpu-no-fusion"
        logger.info("burn_dragon's backend %s means auto here%s", backend, ", with fused_kernels off" * plain)
        layer["runtime"]["backend"] = "auto"
        if plain:
            layer = nest({**layer, f"{model_table}.fused_kernels": False})
    return layer
