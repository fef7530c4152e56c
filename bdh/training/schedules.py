"""Learning-rate schedules."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import ArrayLike, Float, Int

from bdh.config import NON_NEGATIVE, POSITIVE, Check, Code, Options, Unused, code, option
from bdh.errors import Error, first_line


@dataclasses.dataclass(frozen=True)
class ScheduleConfig(Options):
    prefix = "optimizer.lr_schedule."

    type: Literal["constant", "cosine", "linear", "exponential", "step", "noam", "wsd"] | Code = option(
        "constant", "The shape of the rate after the warm-up."
    )
    initial_lr: float | None = option(None, "burn_dragon's name for optimizer.learning_rate.", POSITIVE)
    warmup_steps: int | None = option(None, "Steps of linear warm-up; for noam, its peak.", NON_NEGATIVE)
    num_iters: int | None = option(
        None, "Steps to reach the last rate; the run's by default.", POSITIVE, only=("cosine", "linear")
    )
    min_lr: float = option(0.0, "The last rate.", NON_NEGATIVE, only=("cosine", "wsd"))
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
    decay_fraction: float = option(
        0.2,
        "The share of the run, at its end, in which the rate falls.",
        Check(lambda x: 0 < x <= 1, "in (0, 1]"),
        only=("wsd",),
    )
    options: dict[str, object] = option({}, "Keywords for a schedule of your own.")

    def ignores(self, name: str) -> bool:
        """Whether it is a function of the user's that has no such parameter."""
        own = code.value_of(self.type)
        return callable(own) and (name in self.options or name not in code.parameters(own))

    def decay_start(self, total_steps: int) -> int | None:
        """The steps that a WSD run shares with any longer one."""
        return total_steps - max(round(self.decay_fraction * total_steps), 1) if self.type == "wsd" else None

    def unused(self) -> Iterator[Unused]:
        if not callable(code.value_of(self.type)):
            yield "options", f"{self.prefix}type is no function of your own"
        if self.ignores("warmup_steps"):
            yield "warmup_steps", f"{code.name_of(self.type)} does not take it"

    def validate(self) -> None:
        required = {"linear": "final_lr", "exponential": "gamma"}.get(str(self.type))
        if required and getattr(self, required) is None:
            raise Error(f"{self.prefix}{required} is required when {self.prefix}type is {self.type}")


def _own_schedule(config: ScheduleConfig, learning_rate: float, total_steps: int) -> optax.Schedule:
    """The user's function is a schedule if its first parameter is left for the step, and else it makes one."""
    own: Any = code.value_of(config.type)
    offered = {"learning_rate": learning_rate, "total_steps": total_steps, "warmup_steps": config.warmup_steps or 0}
    name, first = f"{config.prefix}type={code.name_of(config.type)}", code.parameters(own)[:1]
    takes_step = any(each not in offered | config.options and code.needs(own, each) for each in first)

    def called(*step: ArrayLike) -> Any:
        function = functools.partial(own, *step)
        return code.with_options(function, offered, config.options, name, f"{config.prefix}options")()

    try:
        rate = called if takes_step else called()
        jax.eval_shape(lambda t: jnp.asarray(rate(t), jnp.float32).reshape(()), jax.ShapeDtypeStruct((), jnp.int32))
    except (TypeError, ValueError) as error:
        raise Error(
            f"{name} must be, or return, a function from a traced step to a rate: {first_line(error)}"
        ) from error
    return lambda count: jnp.asarray(rate(jnp.asarray(count)), jnp.float32)


def schedule(config: ScheduleConfig, learning_rate: float, total_steps: int, width: int | None) -> optax.Schedule:
    """The rate as a function of t, the steps already done. docs/training.md lists the formulas."""
    peak, span = config.initial_lr or learning_rate, config.num_iters or total_steps
    model_size = config.model_size or width or 0
    if total_steps < 1:
        raise Error(f"total_steps must be > 0, not {total_steps}")
    if config.type == "noam" and not model_size:
        raise Error(f"{config.prefix}model_size is required, since the model's width is not known")
    if callable(code.value_of(config.type)):
        return _own_schedule(config, peak, total_steps)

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
            case "wsd":
                start = config.decay_start(total_steps) or 0
                value = jnp.asarray(optax.linear_schedule(peak, config.min_lr, total_steps - start, start)(t))
            case _:
                value = jnp.full(t.shape, peak, jnp.float32)
        return value * jnp.minimum(1.0, (t + 1) / (config.warmup_steps or 1))

    return rate
