"""Learning-rate schedules."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import ArrayLike, Float, Int

from bdh.config import NON_NEGATIVE, POSITIVE, Check, Options, option
from bdh.errors import Error


@dataclasses.dataclass(frozen=True)
class ScheduleConfig(Options):
    prefix = "optimizer.lr_schedule."

    type: Literal["constant", "cosine", "linear", "exponential", "step", "noam"] = option(
        "constant", "The shape of the rate after the warm-up."
    )
    initial_lr: float | None = option(None, "burn_dragon's name for optimizer.learning_rate.", POSITIVE)
    warmup_steps: int | None = option(None, "Steps of linear warm-up; for noam, its peak.", NON_NEGATIVE)
    num_iters: int | None = option(
        None, "Steps to reach the last rate; the run's by default.", POSITIVE, only=("cosine", "linear")
    )
    min_lr: float = option(0.0, "The last rate.", NON_NEGATIVE, only=("cosine",))
    restart: bool = option(False, "Repeat with period num_iters + 1.", only=("cosine",))
    final_lr: float | None = option(None, "The last rate; required.", NON_NEGATIVE, only=("linear",))
    gamma: float | None = option(
        None,
        "The factor a step (exponential; required), or a stair (step; 0.1 by default).",
        Check(lambda x: 0 < x <= 1, "in (0, 1]"),
        only=("exponential", "step"),
    )
    step_size: int | None = option(None, "Steps a stair; the run's by default.", POSITIVE, only=("step",))
    model_size: int | None = option(None, "The model's width by default.", POSITIVE, only=("noam",))

    def validate(self) -> None:
        required = {"linear": "final_lr", "exponential": "gamma"}.get(self.type)
        if required and getattr(self, required) is None:
            raise Error(f"{self.prefix}{required} is required when {self.prefix}type is {self.type}")


def schedule(config: ScheduleConfig, learning_rate: float, total_steps: int, width: int | None) -> optax.Schedule:
    """The rate as a function of t, the steps already done. docs/training.md lists the formulas."""
    peak, span = config.initial_lr or learning_rate, config.num_iters or total_steps
    model_size = config.model_size or width or 0
    if total_steps < 1:
        raise Error(f"total_steps must be > 0, not {total_steps}")
    if config.type == "noam" and not model_size:
        raise Error(f"{config.prefix}model_size is required, since the model's width is not known")

    def rate(count: Int[ArrayLike, "*steps"]) -> Float[Array, "*steps"]:
        t = jnp.asarray(count)
        done = (t % (span + 1) if config.restart else jnp.minimum(t, span)) / span
        match config.type:
            case "noam":
                warmup = config.warmup_steps or total_steps
                return peak * model_size**-0.5 * jnp.minimum((t + 1.0) ** -0.5, (t + 1.0) * warmup**-1.5)
            case "cosine":
                value = config.min_lr + (peak - config.min_lr) * (1 + jnp.cos(jnp.pi * done)) / 2
            case "linear":
                value = peak * (1 - done) + (config.final_lr or 0.0) * done
            case "exponential":  # not gamma**t: float32 cannot hold a gamma such as 0.9999999
                value = peak * jnp.exp(t * math.log(config.gamma or 1.0))
            case "step":
                value = peak * jnp.exp(t // (config.step_size or total_steps) * math.log(config.gamma or 0.1))
            case "constant":
                value = jnp.full(t.shape, peak, jnp.float32)
        return value * jnp.minimum(1.0, (t + 1) / (config.warmup_steps or 1))

    return rate
