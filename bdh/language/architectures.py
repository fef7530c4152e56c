"""The `model` table, and the model that it describes."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from bdh.config import Code, Unused, option
from bdh.config.code import value_of
from bdh.errors import Error
from bdh.language.model import BDH, BDHConfig, TokenModel
from bdh.language.transformer import Transformer, check_transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(BDHConfig):
    """A transformer's MLP is `mlp_internal_dim_multiplier`·d wide."""

    type: Literal["bdh", "transformer"] | Code = option("bdh", "The architecture. Your own is a subclass of bdh.BDH.")

    @property
    def has_window(self) -> bool:
        return self.type == "transformer" or super().has_window

    def validate(self) -> None:
        super().validate()
        chosen = value_of(self.type)
        if self.type == "transformer":
            check_transformer(self)
        elif self.type != "bdh" and BDH not in getattr(chosen, "__mro__", ()):
            raise Error(f"model.type must be a subclass of bdh.BDH, not {chosen!r}")

    def unused(self) -> Iterator[Unused]:
        if self.type == "transformer":
            parts = "block memory decay activation relu_threshold detach_attention shifted_heads share_weights"
            yield f"{parts} sparsity_penalty block_size fused_kernels", "model.type is transformer"
        yield from super().unused()


def make_model(config: ModelConfig, vocab_size: int, block_size: int) -> TokenModel:
    """The model of a run with this vocabulary and training length."""
    config = dataclasses.replace(
        config, vocab_size=vocab_size, window=config.window or block_size if config.has_window else None
    )
    if config.type == "transformer":
        return Transformer(config, window=config.window or block_size)
    chosen = value_of(config.type)
    return chosen(config) if callable(chosen) else BDH(config)  # type: ignore[return-value]
