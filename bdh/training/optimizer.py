"""The optax chain: clip, then the optimizer, on a schedule."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import optax
from jaxtyping import PyTree
from optax.contrib import MuonDimensionNumbers

from bdh.config import FRACTION, NON_NEGATIVE, POSITIVE, Code, Options, Unused, build, code, in_effect, option, table
from bdh.config.layers import report_unused
from bdh.config.options import Table
from bdh.errors import Error
from bdh.training import named_optimizers
from bdh.training.schedules import ScheduleConfig, schedule
from bdh.training.zclip import zclip

_BY_ROLE = ("adamw", "muon")
_ADAMW = ("weight_decay", "b1", "b2", "eps")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Options):
    prefix = "optimizer."

    type: Code = option(
        "adamw", "adamw; muon, which leaves all but the matrices to AdamW; or any other optimizer of optax."
    )
    options: dict[str, object] = option({}, "Keywords for that optimizer, beside learning_rate.")
    learning_rate: float = option(
        1e-3, "The rate that the schedule starts from.", POSITIVE, overrules="lr_schedule.initial_lr"
    )
    weight_decay: float = option(0.1, "Decoupled weight decay.", NON_NEGATIVE)
    b1: float = option(0.9, "AdamW's decay of the mean gradient.", FRACTION)
    b2: float = option(0.999, "AdamW's decay of the mean squared gradient.", FRACTION)
    eps: float = option(1e-8, "Added to AdamW's denominator.", POSITIVE)
    grad_clip_norm: float | None = option(None, "Clips the global norm.", POSITIVE, overrules="grad_clip_value")
    grad_clip_value: float | None = option(None, "Clips each element.", POSITIVE, overrules="grad_clip_norm")
    zclip: bool = option(False, "Clips spikes in the norm adaptively, before any fixed clip.")
    ema: float | None = option(
        None, "Keeps a moving average of the weights with this decay, which is then the model.", FRACTION
    )
    lr_schedule: ScheduleConfig = table(ScheduleConfig)

    def __post_init__(self) -> None:
        if isinstance(self.type, str) and ":" not in self.type:
            object.__setattr__(self, "type", self.type.lower())
        super().__post_init__()

    def unused(self) -> Iterator[Unused]:
        if self.type not in _BY_ROLE:
            yield " ".join(_ADAMW), f"optimizer.type={code.name_of(self.type)} takes only optimizer.options"
        for name in _ADAMW if self.type == "adamw" else _ADAMW[:1]:
            if name in self.options:
                yield name, f"optimizer.options.{name} is set"
        if self.lr_schedule.ignores("learning_rate"):
            yield "learning_rate lr_schedule.initial_lr", f"{code.name_of(self.lr_schedule.type)} does not take it"
        if self.lr_schedule.initial_lr:
            yield "learning_rate", "optimizer.lr_schedule.initial_lr gives the rate"

    def validate(self) -> None:
        if "learning_rate" in self.options:
            raise Error("optimizer.options.learning_rate would hide the schedule; set optimizer.learning_rate")
        function, name = named_optimizers.factory(self.type), f"optimizer.type={code.name_of(self.type)}"
        code.with_options(
            function, {"learning_rate": 0}, {"learning_rate": 0, **self.options}, name, "optimizer.options"
        )
        if self.grad_clip_norm is not None and self.grad_clip_value is not None:
            raise Error("optimizer.grad_clip_norm and optimizer.grad_clip_value are mutually exclusive")


def _used(config: Table) -> OptimizerConfig:
    report_unused(options := build(OptimizerConfig, config))
    return in_effect(options)


def make_schedule(config: Table, total_steps: int, model_size: int | None = None) -> optax.Schedule:
    """The learning rate as a function of the steps done, as a run would have it.

    Args:
        config: a config's `optimizer` table, or a dict of its keys.
        total_steps: the length of the run, over which a schedule without `num_iters` stretches.
        model_size: the model's width, for the noam schedule.

    Returns:
        An optax schedule.

    Example:
        >>> rate = make_schedule({"learning_rate": 1.0, "lr_schedule": {"type": "cosine"}}, total_steps=100)
        >>> [round(float(rate(t)), 3) for t in (0, 50, 100)]
        [1.0, 0.5, 0.0]
    """
    options = _used(config)
    return schedule(options.lr_schedule, options.learning_rate, total_steps, model_size)


def make_optimizer(
    config: Table, total_steps: int, model_size: int | None = None, *, labels: PyTree = None
) -> optax.GradientTransformation:
    """A run's optimizer, for a loop of your own: clipping, then `optimizer.type`, on the schedule.

    Args:
        config: a config's `optimizer` table, or a dict of its keys.
        total_steps: the length of the run, over which a schedule without `num_iters` stretches.
        model_size: the model's width, for the noam schedule.
        labels: each parameter's role, as in `bdh.param`: a tree like theirs, or a function that gives one. By default
            Muon takes the arrays with three axes, which hold a matrix for each head, and all decay.

    Returns:
        An optax transformation.

    Example:
        >>> tx, params = make_optimizer({"learning_rate": 0.5, "weight_decay": 0}, 100), {"w": jax.numpy.ones(1)}
        >>> updates, _ = tx.update({"w": jax.numpy.array([3.0])}, tx.init(params), params)
        >>> round(float(updates["w"][0]), 3)
        -0.5
    """
    options = _used(config)
    return chain(options, make_schedule(options, total_steps, model_size), labels or _labels_by_shape)


def path_names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _labels_by_shape(params: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: "matrix" if leaf.ndim == 3 else "default", params)


def chain(
    config: OptimizerConfig, rate: optax.Schedule, labels: Callable[[PyTree], PyTree]
) -> optax.GradientTransformationExtraArgs:
    if config.type in _BY_ROLE:
        descend = optax.partition(_by_role(config, rate), labels)
    else:
        descend = named_optimizers.named(config.type, rate, config.options, labels)
    return optax.named_chain(
        ("zclip", zclip() if config.zclip else optax.identity()),
        ("norm", optax.clip_by_global_norm(config.grad_clip_norm) if config.grad_clip_norm else optax.identity()),
        ("value", optax.clip(config.grad_clip_value) if config.grad_clip_value else optax.identity()),
        ("descend", descend),
    )


def _by_role(config: OptimizerConfig, rate: optax.Schedule) -> dict[Hashable, optax.GradientTransformation]:
    options: dict[str, Any] = {"weight_decay": config.weight_decay, **config.options}
    own = options if config.type == "adamw" else {"weight_decay": options["weight_decay"]}
    adamw = functools.partial(optax.adamw, rate, **{"b1": config.b1, "b2": config.b2, "eps": config.eps, **own})
    axes = functools.partial(jax.tree.map, _matrix_axes)
    muon = functools.partial(optax.contrib.muon, rate, consistent_rms=0.2, muon_weight_dimension_numbers=axes)
    return {
        "matrix": muon(**options) if config.type == "muon" else adamw(),
        "default": adamw(),
        "no_decay": adamw(weight_decay=0.0),
        "frozen": optax.set_to_zero(),
    }


def _matrix_axes(leaf: jax.Array) -> MuonDimensionNumbers:
    """Three axes are a matrix a head; otherwise all axes but the last are inputs, as in a convolution."""
    inputs = (1,) if leaf.ndim == 3 else tuple(range(leaf.ndim - 1))
    return MuonDimensionNumbers(inputs, leaf.ndim - 1)
