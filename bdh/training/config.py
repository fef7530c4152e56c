"""The options that every kind of run has."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

import jax.numpy as jnp

from bdh.config import NON_NEGATIVE, POSITIVE, Check, Options, Unused, option, table
from bdh.config.options import up_to
from bdh.config.values import Name
from bdh.errors import Error
from bdh.layer.chips import Chip, product_dtype
from bdh.runtime.config import RuntimeConfig
from bdh.training.optimizer import OptimizerConfig

MOST_STEPS = 2_000_000_000  # a step is counted in 32 bits


@dataclasses.dataclass(frozen=True)
class TrainingConfig(Options):
    prefix = "training."

    batch_size: int = option(32, "Rows a step, over all devices.", up_to(1 << 24))
    max_iters: int = option(1000, "Steps to train for.", up_to(MOST_STEPS), overrules="epochs")
    epochs: int | None = option(None, "Passes over the data, in place of max_iters.", POSITIVE)
    grad_accum_steps: int = option(1, "Micro-batches that batch_size is split into, at least.", POSITIVE)
    init_from: str | None = option(
        None, "A run folder, an exported file or a hub repository whose weights start this run.", free=True
    )
    freeze: tuple[Name, ...] = option(
        (), "Parameters or modules that do not train, by their paths, such as embed or layer/encoder*."
    )
    log_frequency: int = option(50, "Steps between train lines in metrics.jsonl.", POSITIVE, free=True)
    eval_frequency: int = option(500, "Steps between validations; 0 leaves only the last.", NON_NEGATIVE, free=True)
    eval_batches: int | None = option(20, "Caps every validation but the last.", POSITIVE, free=True)
    early_stopping_patience: int | None = option(
        None, "Stop after this many validations in a row without a better loss.", POSITIVE, free=True
    )
    checkpoint_frequency: int = option(
        500, "Steps between checkpoints; 0 leaves the best, the last and the timed ones.", NON_NEGATIVE, free=True
    )
    checkpoint_minutes: float = option(10.0, "The longest time between checkpoints.", POSITIVE, free=True)
    keep_checkpoints: int = option(3, "How many of the latest are kept, beside the best.", POSITIVE, free=True)
    keep_every: int | None = option(None, "Also keep those whose step is a multiple of this.", POSITIVE, free=True)
    wandb_project: str | None = option(None, "Also logs to this project of Weights & Biases.", free=True)
    profile_steps: tuple[int, ...] = option(
        (), "The first and the last step to profile, into the run's profile/ folder.", POSITIVE, free=True
    )

    def total_steps(self, examples: int) -> int:
        return self.epochs * math.ceil(examples / self.batch_size) if self.epochs else self.max_iters

    def validate(self) -> None:
        if len(self.profile_steps) > 2 or sorted(self.profile_steps) != list(self.profile_steps):
            raise Error("training.profile_steps takes a first step and a last one, such as 10,15")
        if self.batch_size % self.grad_accum_steps:
            raise Error(
                f"training.grad_accum_steps ({self.grad_accum_steps}) must divide "
                f"training.batch_size ({self.batch_size})"
            )


@dataclasses.dataclass(frozen=True)
class RunConfig(Options):
    """Each kind of run adds its tables to these."""

    kind: str = option("", "language, vision or reasoning. Without it, the tables and the dataset tell.")
    seed: int = option(0, "Decides weights, batches and dropout.", Check(lambda x: 0 <= x < 2**31, "in [0, 2^31)"))
    runtime: RuntimeConfig = table(RuntimeConfig, free=True)
    training: TrainingConfig = table(TrainingConfig)
    optimizer: OptimizerConfig = table(OptimizerConfig)
    task: dict[str, object] = option(
        {}, "A task of your own: type is file.py:Name, and the other keys are its options."
    )

    def product_dtype(self) -> jnp.dtype:
        """Of the model's products, on the present device."""
        return product_dtype("auto")

    @property
    def chip(self) -> Chip | None:
        """The one that `for_chip` was given."""
        return None

    def for_chip(self, chip: Chip) -> Self:
        """The config with all that depends on the device settled for one that need not be here."""
        return self

    def unused(self) -> Iterator[Unused]:
        if self.training.epochs:
            yield "training.max_iters optimizer.lr_schedule.num_iters", "training.epochs gives the length"

    def summary(self) -> str:
        """For the first line of a run's log."""
        return str(self.product_dtype())
