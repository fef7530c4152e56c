"""Cutting the layer's work to suit the device."""

import jax

from bdh.layer import parts
from bdh.layer.config import LayerConfig
from bdh.layer.context import Plan
from bdh.layer.memory import sequence

_CPU_ROW_BUDGET = 1 << 30  # bytes of activations that a row may keep for the backward pass
_ROW_SHARE = 0.3  # and on an accelerator, the share of its memory


def _chunk(config: LayerConfig, length: int) -> int:
    width, on_cpu = config.n_embd, config.device.platform == "cpu"
    if config.block_size:
        return config.block_size
    if config.own_memory or config.memory == "delta" or config.decay == "learned":
        if on_cpu or config.own_memory:  # these rules do more for each pair of tokens
            return 64
        return 512 if config.neurons >= 4 * width else 256
    # Scores within a chunk cost chunk·(N + d) a token and the state costs 2·N·d, so chunks about
    # as long as d balance the two while keeping the products large.
    balanced = max(128, width) if on_cpu else max(512, width)
    if config.neurons >= 4 * width and length <= 2 * balanced:  # with N ≫ d, one square beats two and a state
        return length
    if on_cpu:
        return balanced
    # A shorter last chunk would have every wide array copied in two pieces.
    return next((size for size in range(balanced, balanced // 2, -1) if length % size == 0), balanced)


def activation_bytes(config: LayerConfig, length: int) -> int:
    """Roughly what the backward pass keeps of a row: four N-wide and two d-wide arrays a head, and some states."""
    wide = 2 if parts.products(config).narrow and config.stock_memory else 4
    a_round = length * config.n_head * (wide * 4 * config.neurons + 4 * 2 * config.n_embd)
    if not config.stock_memory:
        rule = parts.make_memory(config)
        state = jax.eval_shape(lambda: sequence.initial_state(rule))
        states = length // _chunk(config, length) if sequence.has_chunk(rule) else sequence.states_kept(length)
        a_round += states * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    return config.n_layer * a_round


def make_plan(config: LayerConfig, length: int) -> Plan:
    chip = config.device
    budget = _CPU_ROW_BUDGET if chip.memory is None else _ROW_SHARE * chip.memory
    return Plan(
        _chunk(config, length), parts.products(config).by_head, recompute=activation_bytes(config, length) > budget
    )
