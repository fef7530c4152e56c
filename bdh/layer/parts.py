"""The parts that a config names."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from bdh.config.code import value_of
from bdh.layer import activations
from bdh.layer.config import LayerConfig
from bdh.layer.memory.base import Memory
from bdh.layer.memory.bidirectional import Bidirectional
from bdh.layer.memory.decay.base import Decay
from bdh.layer.memory.decay.fixed import FixedDecay
from bdh.layer.memory.decay.gated import GatedDecay
from bdh.layer.memory.decay.learned import LearnedDecay
from bdh.layer.memory.delta import Delta
from bdh.layer.memory.hebbian import Hebbian
from bdh.layer.memory.softmax import Softmax
from bdh.layer.products import Products

_DECAYS: dict[str, type[Decay]] = {"fixed": FixedDecay, "learned": LearnedDecay, "gated": GatedDecay}


def products(config: LayerConfig) -> Products:
    """A CPU is fastest in float32, but rounds float16 as a GPU would, so that overflows show there too."""
    dtype, on_cpu, tuned = config.product_dtype, config.device.platform == "cpu", config.fused_kernels
    narrow = dtype == jnp.float16 or (dtype == jnp.bfloat16 and not on_cpu)
    return Products(dtype, tuned, narrow=tuned and narrow, by_head=tuned and on_cpu)


def make_activation(config: LayerConfig) -> activations.Activation:
    if config.activation == "top_k":
        return activations.TopK(config.most_active)
    chosen: Any = value_of(config.activation)
    return functools.partial(_in_float32, chosen) if callable(chosen) else activations.ELEMENTWISE[chosen]


def _in_float32(activation: activations.Activation, drive: Array) -> Array:
    return activation(drive.astype(jnp.float32)).astype(drive.dtype)


def make_memory(config: LayerConfig, heads: int | None = None, neurons: int | None = None) -> Memory:
    """For all of the config's heads and neurons, or for a share of them."""
    heads, multiply = heads or config.n_head, products(config)
    fields: dict[str, Any] = {
        "heads": heads,
        "neurons": neurons or config.neurons,
        "width": config.n_embd,
        "parent": None,
    }
    if config.own_memory:
        rule: Any = value_of(config.memory)
        return rule(**fields, **config.memory_options)
    if config.attention != "causal":
        linear = config.attention == "row_l1" and config.activation in ("relu", "top_k")
        return Bidirectional(
            **fields,
            softmax=config.attention == "softmax",
            linear=linear,
            all_neurons=config.neurons,
            multiply=multiply,
        )

    if not config.stock_memory and not multiply.has_range:  # only the stock memory scales its sums into float16's range
        multiply = multiply.exact()
    multiply = dataclasses.replace(multiply, narrow=multiply.narrow and config.memory == "hebbian")
    fields |= {"scheme": config.scheme, "slopes": config.slopes and config.slopes[:heads]}
    fields |= {"shifted": min(config.shifted_heads, heads), "multiply": multiply}
    if config.memory == "softmax":
        return Softmax(**fields, window=config.window or 512)
    fields |= {"decay_type": _DECAYS[config.decay], "all_neurons": config.neurons}
    if config.memory == "delta":
        return Delta(**fields)
    return Hebbian(**fields, detach=config.detach_attention)
