"""The keys of burn_dragon's TOML files that have another name here, or no meaning."""

import logging

from bdh.config.layers import Layer, flatten, ignored, nest
from bdh.logs import log

logger = logging.getLogger(__name__)

# A TOML file with a key that only burn_dragon has is its base file, and brings these.
_DEFAULTS = {"optimizer.type": "adamw", "model.memory_span": None}
_NO_MEANING = {
    "fast_train": "all training takes the same code",
    "context_strategy": "training reads whole blocks; see training.carry_state",
}


def translate(origin: str, layer: Layer, model_table: str) -> Layer:
    """A copy of the layer in our keys. `model_table` is the table that has `fused_kernels`."""
    layer = nest(layer)
    training = layer["training"] if isinstance(layer.get("training"), dict) else {}
    theirs = {key: training.pop(key) for key in _NO_MEANING if key in training}
    for key, value in theirs.items():
        log(ignored(f"training.{key}", value, f"it is burn_dragon's, and here {_NO_MEANING[key]}"))
    if theirs and origin.lower().endswith(".toml") and model_table == "model":
        cosine = flatten(layer).get("optimizer.lr_schedule.type", "cosine") == "cosine"  # as the base's warm-up is
        layer = nest(_DEFAULTS | ({} if cosine else {"optimizer.lr_schedule.warmup_steps": None}) | layer)

    if isinstance(layer.get("wgpu"), dict):
        wgpu = layer.pop("wgpu")
        if (driver := wgpu.pop("backend", None)) is not None:
            log(ignored("wgpu.backend", driver, "it is burn_dragon's; see runtime.backend"))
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
