"""Choosing a path for the layer's parts, and cutting the work to suit the device."""

import logging

import jax
import jax.numpy as jnp

from bdh.layer import accelerated, tuned
from bdh.layer.chips import Chip
from bdh.layer.config import LayerOptions
from bdh.layer.general import GeneralPath
from bdh.layer.memory import sequence
from bdh.layer.memory.base import has_chunk
from bdh.layer.stack import Plan, SequencePath
from bdh.logs import log_once

_CPU_ROW_BUDGET = 1 << 30  # bytes of activations that a row may keep for the backward pass
_ROW_SHARE = 0.3  # and on an accelerator, the share of its memory


def _accelerated(options: LayerOptions, chip: Chip) -> bool:
    """Also for float16 on a CPU, since this path alone scales its scores."""
    wanted = chip.platform != "cpu" or options.dtype == "float16"
    return wanted and options.fused_kernels and not options.departures(**accelerated.IMPLEMENTS)


def choose_path(options: LayerOptions, chip: Chip) -> type[SequencePath]:
    """A fast path only if it names every one of the parts, so that an unknown part never gets the wrong function."""
    if not options.fused_kernels:
        return GeneralPath
    if _accelerated(options, chip):
        return accelerated.AcceleratedPath
    if others := options.departures(**tuned.IMPLEMENTS):
        stepwise = options.own_memory and not has_chunk(type(options.make_memory()))
        how = ", token by token since the rule has no chunk" * stepwise
        if not getattr(options.memory, "__module__", "").startswith("bdh.vision."):  # the user chose no such part
            log_once(f"No fast path implements {' and '.join(others)}; taking the general path{how}", logging.INFO)
        return GeneralPath
    return tuned.TunedPath


def _chunk(options: LayerOptions, chip: Chip, length: int) -> int:
    width, on_cpu = options.n_embd, chip.platform == "cpu"
    if options.block_size:
        return options.block_size
    if options.own_memory or options.memory == "delta" or options.decay == "learned":
        return 64 if on_cpu or options.own_memory else 256  # these do more for each pair of tokens
    # Scores within a chunk cost chunk·(N + d) a token and the state costs 2·N·d, so chunks about
    # as long as d balance the two while keeping the products large.
    balanced = max(128, width) if on_cpu else max(512, width)
    if options.neurons >= 4 * width and length <= 2 * balanced:  # with N ≫ d, one square beats two and a state
        return length
    if on_cpu:
        return balanced
    # A shorter last chunk would have every wide array copied in two pieces.
    return next((size for size in range(balanced, balanced // 2, -1) if length % size == 0), balanced)


def activation_bytes(options: LayerOptions, chip: Chip, length: int) -> int:
    """Roughly what the backward pass keeps of a row: four N-wide and two d-wide arrays a head, and some states."""
    itemsize = jnp.dtype(chip.dtype if options.dtype == "auto" else options.dtype).itemsize
    wide = itemsize if _accelerated(options, chip) else 4
    layer = length * options.n_head * (wide * 4 * options.neurons + 4 * 2 * options.n_embd)
    if not options.stock_memory:
        rule = options.make_memory()
        state = jax.eval_shape(lambda: sequence.initial_state(rule))
        states = length // _chunk(options, chip, length) if has_chunk(type(rule)) else sequence.states_kept(length)
        layer += states * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    return options.n_layer * layer


def make_plan(options: LayerOptions, chip: Chip, length: int) -> Plan:
    budget = _CPU_ROW_BUDGET if chip.memory is None else _ROW_SHARE * chip.memory
    return Plan(
        chunk=_chunk(options, chip, length),
        batched=chip.platform != "cpu" or length == 1,
        recompute=activation_bytes(options, chip, length) > budget,
    )
