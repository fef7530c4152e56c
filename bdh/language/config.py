"""The whole config of a language run."""

import dataclasses
from typing import Self

import jax.numpy as jnp

from bdh.config import option, table
from bdh.config.options import up_to
from bdh.errors import Error
from bdh.language.architectures import ModelConfig
from bdh.language.sampling import GenerationConfig
from bdh.language.text.config import DatasetConfig
from bdh.layer import stock
from bdh.layer.chips import Chip
from bdh.training.config import RunConfig, TrainingConfig


@dataclasses.dataclass(frozen=True)
class LanguageTrainingConfig(TrainingConfig):
    block_size: int = option(512, "Tokens a row.", up_to(1 << 24))
    carry_state: bool = option(False, "Each row continues the text and the state of the step before, without gradient.")


@dataclasses.dataclass(frozen=True)
class LanguageConfig(RunConfig):
    training: LanguageTrainingConfig = table(LanguageTrainingConfig)
    dataset: DatasetConfig = table(DatasetConfig, free=True)  # a run knows its data by content
    model: ModelConfig = table(ModelConfig)
    generation: GenerationConfig = table(GenerationConfig, free=True)

    def validate(self) -> None:
        if self.training.carry_state and (self.dataset.is_synthetic or self.dataset.has_answers):
            raise Error("training.carry_state is for running text; this dataset's rows hold whole examples")

    def product_dtype(self) -> jnp.dtype:
        return self.model.product_dtype

    @property
    def chip(self) -> Chip | None:
        return self.model.chip

    def for_chip(self, chip: Chip) -> Self:
        return dataclasses.replace(self, model=dataclasses.replace(self.model, chip=chip))

    def summary(self) -> str:
        return ", ".join([*stock.departures(self.model), super().summary()])
