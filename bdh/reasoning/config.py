"""The whole config of a reasoning run."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, Self

import jax.numpy as jnp

from bdh.config import NON_NEGATIVE, POSITIVE, PROBABILITY, Check, Code, Options, Unused, option, same_option, table
from bdh.config.options import up_to
from bdh.errors import Error
from bdh.layer.chips import Chip, DType
from bdh.layer.config import ActivationName, LayerConfig
from bdh.reasoning.maze import Maze
from bdh.reasoning.rules import Rules
from bdh.reasoning.sudoku import Sudoku
from bdh.training.config import RunConfig, TrainingConfig
from bdh.training.lineage import Lineage

MOST_ROUNDS = 1_000_000


@dataclasses.dataclass(frozen=True)
class PuzzlesConfig(Options):
    prefix = "dataset."

    type: Literal["sudoku", "maze"] = option("sudoku", "The kind of puzzle.")
    path: str | None = option(None, "A file of puzzles, or a folder with its splits. Without it they are generated.")
    validation_files: tuple[str, ...] = option((), "Files whose puzzles validate.")
    train_split_ratio: float = option(
        0.9, "Without validation files, this share of the puzzles may train.", Check(lambda x: 0 < x < 1, "in (0, 1)")
    )
    max_records: int | None = option(None, "Caps the training puzzles, to a sample that no seed changes.", POSITIVE)
    validation_size: int | None = option(256, "Caps the validation puzzles likewise; as many are generated.", POSITIVE)
    side: int = option(
        9,
        "Cells a side of a generated maze.",
        Check(lambda x: 5 <= x <= 255 and x % 2, "odd, from 5 to 255"),
        only=("maze",),
    )
    loops: float = option(0.0, "The share of generated mazes that have more than one way.", PROBABILITY, only=("maze",))
    cache_dir: str | None = option(None, "For parsed files; $BDH_CACHE_DIR or ~/.cache/bdh by default.")
    lineage: Lineage = dataclasses.field(default_factory=Lineage, compare=False)  # of the weights that it meets
    whole: bool = False  # whether it was given to be scored, so that all of it validates

    @property
    def rules(self) -> Rules:
        return Sudoku() if self.type == "sudoku" else Maze(self.side, self.loops)

    def unused(self) -> Iterator[Unused]:
        if self.path:
            yield "side loops", "dataset.path gives the puzzles"
        else:
            yield "max_records", "generated puzzles have no end"
        if self.validation_files or not self.path:
            yield "train_split_ratio", "no file is split"

    def validate(self) -> None:
        if not (self.path or self.validation_files or self.validation_size):
            raise Error("dataset.validation_size must say how many puzzles to generate")


@dataclasses.dataclass(frozen=True)
class ReasonerConfig(Options):
    prefix = "model."

    n_embd: int = same_option(LayerConfig, "n_embd", default=16)
    n_head: int = same_option(
        LayerConfig, "n_head", help="Heads. Sudoku needs one or more for each of its four groups."
    )
    mlp_internal_dim_multiplier: int = same_option(LayerConfig, "mlp_internal_dim_multiplier", default=4)
    dropout: float = same_option(LayerConfig, "dropout", default=0.0)
    relu_threshold: float = same_option(LayerConfig, "relu_threshold")
    activation: ActivationName | Code = same_option(LayerConfig, "activation")
    top_k: int | None = same_option(LayerConfig, "top_k")
    sparsity_penalty: float = same_option(LayerConfig, "sparsity_penalty")
    block: Code | None = same_option(LayerConfig, "block")
    block_options: dict[str, object] = option({}, "The fields of that block.")
    dtype: DType = same_option(LayerConfig, "dtype")
    scores: Literal["hebbian", "flat", "softmax"] = option(
        "hebbian", "A peer's weight: the product of the two tokens' x, the same for all, or that product's softmax."
    )
    masks: bool = option(True, "A head reads only a token's peers. Otherwise it reads all, and positions are learned.")
    feedback: bool = option(True, "Each round is given the prediction of the one before.")
    shake_every: int | None = option(
        None, "Every so many rounds, noise joins v on a board that the model is unsure of.", POSITIVE
    )
    shake: float = option(3.0, "The standard deviation of that noise.", NON_NEGATIVE)
    chip: Chip | None = None  # that the program is meant for, if it is not the default device

    def layer_options(self) -> dict[str, Any]:
        shared = {field.name for field in dataclasses.fields(LayerConfig)}
        return {name: value for name, value in vars(self).items() if name in shared}

    @property
    def layer(self) -> LayerConfig:
        return _Layer(**self.layer_options(), rotary_embedding="alibi")

    def unused(self) -> Iterator[Unused]:
        if self.block is None:
            yield "block_options", "there is no model.block"
        if self.activation != "top_k":
            yield "top_k", "model.activation is not top_k"
        if not self.shake_every:
            yield "shake", "model.shake_every is not set"

    def validate(self) -> None:
        self.layer.validate()


class _Layer(LayerConfig):
    prefix = "model."


@dataclasses.dataclass(frozen=True)
class ReasoningTrainingConfig(TrainingConfig):
    rounds: int = option(8, "A step runs so many, each with a loss, and passes gradients through them.", up_to(1024))
    most_rounds: int = option(64, "After so many, a row gives up its puzzle.", up_to(MOST_ROUNDS))
    stay: float = option(
        0.3, "The chance that a solved puzzle stays for another step, to learn to keep it.", PROBABILITY
    )
    eval_rounds: tuple[int, ...] = option(
        (16, 64, 256),
        "Validation measures after so many; the last is also the default for solving.",
        up_to(MOST_ROUNDS),
        free=True,
    )

    def validate(self) -> None:
        super().validate()
        if not self.eval_rounds or list(self.eval_rounds) != sorted(set(self.eval_rounds)):
            raise Error("training.eval_rounds needs rising numbers, such as 16,64,256")


@dataclasses.dataclass(frozen=True)
class ReasoningConfig(RunConfig):
    training: ReasoningTrainingConfig = table(ReasoningTrainingConfig)
    dataset: PuzzlesConfig = table(PuzzlesConfig, free=True)  # a run knows its data by content
    model: ReasonerConfig = table(ReasonerConfig)

    def validate(self) -> None:
        if self.dataset.type == "sudoku" and self.model.masks and self.model.n_head % 4:
            raise Error("model.n_head must be a multiple of 4, for a Sudoku's cells, rows, columns and boxes")
        if self.dataset.type == "maze" and not self.model.masks:
            raise Error("model.masks=false learns positions, which would not serve a maze of another size")

    def product_dtype(self) -> jnp.dtype:
        return self.model.layer.product_dtype

    @property
    def chip(self) -> Chip | None:
        return self.model.chip

    def for_chip(self, chip: Chip) -> Self:
        return dataclasses.replace(self, model=dataclasses.replace(self.model, chip=chip))
