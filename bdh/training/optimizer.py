"""The optax chain: clip, then AdamW or Muon, on a schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from bdh.config import FRACTION, NON_NEGATIVE, POSITIVE, Options, build, option, table
from bdh.core.types import Weights
from bdh.errors import Error
from bdh.training.schedules import ScheduleConfig, schedule
from bdh.training.zclip import zclip


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Options):
    prefix = "optimizer."

    type: Literal["adamw", "muon"] = option("adamw", "Muon takes the neuron matrices and leaves the rest to AdamW.")
    learning_rate: float = option(1e-3, "The rate that the schedule starts from.", POSITIVE)
    weight_decay: float = option(0.1, "Decoupled weight decay.", NON_NEGATIVE)
    b1: float = option(0.9, "AdamW's decay of the mean gradient.", FRACTION)
    b2: float = option(0.999, "AdamW's decay of the mean squared gradient.", FRACTION)
    eps: float = option(1e-8, "Added to AdamW's denominator.", POSITIVE)
    grad_clip_norm: float | None = option(None, "Clips the global norm.", POSITIVE, clears="grad_clip_value")
    grad_clip_value: float | None = option(None, "Clips each element.", POSITIVE, clears="grad_clip_norm")
    zclip: bool = option(False, "Clips spikes in the norm adaptively, before any fixed clip.")
    lr_schedule: ScheduleConfig = table(ScheduleConfig)

    def validate(self) -> None:
        if self.grad_clip_norm is not None and self.grad_clip_value is not None:
            raise Error("optimizer.grad_clip_norm and optimizer.grad_clip_value are mutually exclusive")


def make_schedule(config: Any, total_steps: int, model_size: int | None = None) -> optax.Schedule:
    """The learning rate as a function of the steps done, from a config's `optimizer` table.

    >>> rate = make_schedule({"learning_rate": 1.0, "lr_schedule": {"type": "cosine"}}, total_steps=100)
    >>> [round(float(rate(t)), 3) for t in (0, 50, 100)]
    [1.0, 0.5, 0.0]
    """
    options = build(OptimizerConfig, config)
    return schedule(options.lr_schedule, options.learning_rate, total_steps, model_size)


def make_optimizer(config: Any, total_steps: int, model_size: int | None = None) -> optax.GradientTransformation:
    """The optax transformation that a config's `optimizer` table describes."""
    options = build(OptimizerConfig, config)
    return chain(options, make_schedule(options, total_steps, model_size), default_labels)


def default_labels(params: Any) -> Any:
    def label(path: tuple[Any, ...], leaf: Any) -> str:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        return "matrix" if name in Weights._fields and leaf.ndim >= 2 else "default"

    return jax.tree.map_with_path(label, params)


def chain(config: OptimizerConfig, rate: optax.Schedule, labels: Callable[[Any], Any]) -> optax.GradientTransformation:
    def adamw(weight_decay: float) -> optax.GradientTransformation:
        return optax.adamw(rate, config.b1, config.b2, config.eps, weight_decay=weight_decay)

    matrix = adamw(config.weight_decay)
    if config.type == "muon":
        matrix = optax.contrib.muon(
            rate,
            weight_decay=config.weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda params: jax.tree.map(_matrix_axes, params),
        )
    groups: dict[Any, optax.GradientTransformation] = {
        "matrix": matrix,
        "default": adamw(config.weight_decay),
        "no_decay": adamw(0.0),
        "frozen": optax.set_to_zero(),
    }
    return optax.named_chain(
        ("zclip", zclip() if config.zclip else optax.identity()),
        ("norm", optax.clip_by_global_norm(config.grad_clip_norm) if config.grad_clip_norm else optax.identity()),
        ("value", optax.clip(config.grad_clip_value) if config.grad_clip_value else optax.identity()),
        ("descend", optax.partition(groups, labels)),
    )


def _matrix_axes(leaf: jax.Array) -> MuonDimensionNumbers:
    """Three axes are a matrix a head; otherwise all axes but the last are inputs, as in a convolution."""
    inputs = (1,) if leaf.ndim == 3 else tuple(range(leaf.ndim - 1))
    return MuonDimensionNumbers(inputs, leaf.ndim - 1)
