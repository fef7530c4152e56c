"""The vision encoder: patches, then the language model's layer again and again, looking both ways."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree

from bdh.config import NON_NEGATIVE, POSITIVE, Check, Code, Options, Unused, option, same_option
from bdh.config.options import fields
from bdh.errors import Error
from bdh.layer import dropout, stock
from bdh.layer.chips import Chip, DType, current_chip
from bdh.layer.config import ActivationName, BidirectionalConfig, LayerConfig
from bdh.layer.context import DATA_AXIS
from bdh.layer.kernels import layer_norm
from bdh.layer.own_parts import check_own_parts
from bdh.layer.planning import activation_bytes
from bdh.layer.stack import BDHLayer
from bdh.vision import stem
from bdh.vision.locality import LocalBias
from bdh.vision.stem import Dense
from bdh.vision.vit import TransformerBlock

_BDH = ("bdh",)
_BATCH_SHARE = 0.2  # of an accelerator's memory, that one call may keep for the backward pass


@dataclasses.dataclass(frozen=True)
class EncoderConfig(Options):
    prefix = "vision."

    type: Literal["bdh", "vit"] = option("bdh", "vit is the baseline, with a transformer block for each round.")
    image_size: int = option(224, "The side of a view, in pixels.", POSITIVE)
    patch_size: int = option(4, "The side of a patch.", POSITIVE)
    in_channels: int = option(3, "3 for colour, 1 for grey.", Check(lambda x: x in (1, 3), "1 or 3"))
    patch_embed_mode: Literal["linear", "conv", "identity"] = option(
        "conv", "One projection, a convolutional stem, or a patch's own pixels as its vector."
    )
    pos_encoding: Literal["learned2d", "sine_cosine2d", "none"] = option("learned2d", "How a patch knows its place.")
    embed_dim: int = option(256, "The width d.", POSITIVE)
    steps: int = option(2, "Rounds of the layer.", POSITIVE)
    n_head: int = same_option(LayerConfig, "n_head")
    mlp_internal_dim_multiplier: int = same_option(LayerConfig, "mlp_internal_dim_multiplier", default=4)
    share_weights: bool = option(True, "All rounds use one layer, or else each has its own.", only=_BDH)
    attention_mode: Literal["row_l1", "softmax"] = option(
        "row_l1", "row_l1 is linear in the number of patches, if no head is local.", only=_BDH
    )
    block: Code | None = same_option(LayerConfig, "block", only=_BDH)
    block_options: dict[str, object] = same_option(LayerConfig, "block_options", only=_BDH)
    local_heads: int = option(0, "Heads that attend around a learned offset from each patch.", NON_NEGATIVE)
    dropout: float = same_option(LayerConfig, "dropout", help="Dropout in the layer and the projection head.")
    relu_threshold: float = same_option(LayerConfig, "relu_threshold", only=_BDH)
    activation: ActivationName | Code = same_option(LayerConfig, "activation", only=_BDH)
    top_k: int | None = same_option(LayerConfig, "top_k", only=_BDH)
    use_cls_token: bool = option(False, "The summary is a token of its own, or else the mean of the patches.")
    projection_hidden_dim: int = option(512, "The projection head's hidden width.", POSITIVE)
    projection_dim: int = option(384, "Its output width; in distillation, the teacher's.", POSITIVE)
    projection_batch_norm: bool = option(False, "Batch norm on its hidden layer.")
    fused_kernels: bool = same_option(LayerConfig, "fused_kernels", only=_BDH)
    dtype: DType = same_option(LayerConfig, "dtype")
    chip: Chip | None = None  # these two as in `LayerConfig`
    loss_scaled: bool = False

    def unused(self) -> Iterator[Unused]:
        if self.activation != "top_k":
            yield "top_k", "vision.activation is not top_k"
        if self.block is None:
            yield "block_options", "there is no vision.block"

    def validate(self) -> None:
        check_own_parts(self.layer_options())
        if self.local_heads > self.n_head:
            raise Error(f"vision.local_heads ({self.local_heads}) must not exceed vision.n_head ({self.n_head})")
        if self.type == "vit" and self.embed_dim % self.n_head:
            raise Error(f"vision.n_head ({self.n_head}) must divide vision.embed_dim ({self.embed_dim})")
        if self.patch_embed_mode == "identity" and self.embed_dim != (pixels := self.patch_size**2 * self.in_channels):
            raise Error(f"vision.patch_embed_mode=identity needs vision.embed_dim to be a patch's {pixels} values")

    @property
    def recurrent(self) -> bool:
        """Whether any number of rounds can be run."""
        return self.type == "bdh" and self.share_weights

    @property
    def grid(self) -> int:
        return math.ceil(self.image_size / self.patch_size)

    def layer_arguments(self) -> dict[str, PyTree]:
        shared = {name: getattr(self, name) for name in fields(EncoderConfig).keys() & fields(LayerConfig).keys()}
        return {"n_embd": self.embed_dim, "chip": self.chip, "loss_scaled": self.loss_scaled, **shared}

    def layer_options(self) -> LayerConfig:
        return _VisionLayerConfig(**self.layer_arguments(), attention=self.attention_mode)

    def layer(self, rounds: int = 1) -> BDHLayer:
        return BDHLayer(**self.layer_arguments(), n_layer=rounds, attention=self.attention_mode)


class _VisionLayerConfig(BidirectionalConfig):
    prefix = EncoderConfig.prefix


class Rollout(NamedTuple):
    """How many steps to run. Only `steps` may be traced, so that drawing it compiles nothing."""

    steps: Array | int
    least: int
    most: int
    backprop: int = 0  # the last steps that carry gradient; 0 means all

    @classmethod
    def of(cls, steps: int) -> "Rollout":
        return cls(steps, steps, steps)


class Mode(NamedTuple):
    """The circumstances of a forward pass."""

    rollout: Rollout
    train: bool = False
    rows: Array | None = None  # (B,) numbers in the global batch, for dropout
    whole_batch: bool = False  # whether the loss needs all rows at once, so that only recomputing can save memory


class Features(NamedTuple):
    summary: Array  # (B, d)
    patches: Array  # (B, h, w, d)


class Encoder(nn.Module):
    config: EncoderConfig

    def setup(self) -> None:
        c = self.config
        conv = c.patch_embed_mode == "conv"
        self.stem = stem.ConvStem(c.patch_size, c.embed_dim, c.dtype) if conv else Dense(c.embed_dim, c.dtype)
        self.positions = stem.LearnedPositions(c.grid, c.embed_dim)
        if c.recurrent:
            self.layer = c.layer()
        elif c.type == "bdh":
            self.layers: list[BDHLayer | TransformerBlock] = [
                c.layer().clone(share_weights=True) for _ in range(c.steps)
            ]
        else:
            hidden = c.mlp_internal_dim_multiplier * c.embed_dim
            self.layers = [TransformerBlock(c.n_head, hidden, c.dropout, c.dtype) for _ in range(c.steps)]
        self.locality = [LocalBias(c.n_head, c.local_heads) for _ in range(1 if c.recurrent else c.steps)]
        if c.use_cls_token:
            self.cls = self.param("cls", nn.initializers.normal(1.0), (c.embed_dim,))

    def __call__(self, images: Array, mode: Mode) -> Features:
        """Normalized images (B, H, W, C), of any size."""
        return self.refine(self.embed(images), mode)

    def embed(self, images: Array) -> Array:
        """(B, H, W, C) to (B, h, w, d)."""
        c = self.config
        patches = images if c.patch_embed_mode == "conv" else stem.patchify(images, c.patch_size)
        patches = patches if c.patch_embed_mode == "identity" else self.stem(patches)
        if c.pos_encoding == "learned2d":
            return patches + self.positions(*patches.shape[1:3])
        if c.pos_encoding == "sine_cosine2d":
            return patches + stem.sine_cosine(stem.cell_centres(*patches.shape[1:3]), c.embed_dim, c.grid)
        return patches

    def refine(self, patches: Array, mode: Mode, context: Array | None = None) -> Features:
        """Runs the layer over the patches, and over `context` tokens (B, T, d) that they may look at."""
        rows, height, width, depth = patches.shape
        parts = [patches.reshape(rows, -1, depth), *([] if context is None else [context])]
        if self.config.use_cls_token:
            parts.append(jnp.broadcast_to(self.cls, (rows, 1, depth)))
        v = jnp.concatenate(parts, 1)
        biases = self.biases(height, width, v.shape[1] - height * width)
        if self.config.type == "vit":
            v = layer_norm(self._roll_out(v, mode, biases))
        else:
            v = self._roll_out(layer_norm(v), mode, biases)
        own = v[:, : height * width]
        return Features(v[:, -1] if self.config.use_cls_token else own.mean(1), own.reshape(patches.shape))

    def biases(self, height: int, width: int, others: int) -> list[Array | None]:
        """Of each layer's attention, on a grid with `others` tokens after it."""
        return [bias(height, width, others) if self.config.local_heads else None for bias in self.locality]

    def _roll_out(self, first: Array, mode: Mode, biases: list[Array | None]) -> Array:
        def step(round: Array | int, layer: BDHLayer | TransformerBlock, v: Array, bias: Array | None) -> Array:
            place = {"inputs": first, "first_round": round} if isinstance(layer, BDHLayer) else {}
            return layer(v, train=mode.train, rows=mode.rows, bias=bias, **place)[0]  # type: ignore[arg-type]

        v, rollout = first, mode.rollout
        recompute = mode.train and mode.whole_batch and self._too_large_to_keep(v, rollout.backprop or rollout.most)
        for left in range(rollout.most, 0, -1):  # a short rollout skips the early steps
            if left == rollout.backprop and left < rollout.most:
                # The gradient jumps over the steps before this one, so the patch embedding still learns.
                v = stop_gradient(v) + (first - stop_gradient(first))
            index = 0 if self.config.recurrent else rollout.most - left
            layer = self.layer if self.config.recurrent else self.layers[index]
            own = functools.partial(step, (rollout.most if rollout.least == rollout.most else rollout.steps) - left)
            own = nn.remat(own) if recompute else own
            if left <= rollout.least:
                v = own(layer, v, biases[index])
            elif not stock.has_stock_block(
                self.config.layer_options()
            ):  # both branches of a cond would have to add the same losses
                v = jnp.where(left <= rollout.steps, own(layer, v, biases[index]), v)
            else:
                v = nn.cond(left <= rollout.steps, own, lambda _, v, bias: v, layer, v, biases[index])
        return v

    @nn.nowrap
    def _too_large_to_keep(self, v: Array, rounds: int) -> bool:
        chip, (rows, tokens, _) = self.config.chip or current_chip(), v.shape
        rows //= jax.sharding.get_abstract_mesh().shape.get(DATA_AXIS, 1)
        options = dataclasses.replace(self.config.layer_options(), n_layer=rounds)
        return chip.memory is not None and rows * activation_bytes(options, tokens) > _BATCH_SHARE * chip.memory


class Projection(nn.Module):
    """LN, dense, GELU, dropout, dense; on tokens (B, T, d)."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, tokens: Array, mode: Mode) -> Array:
        c = self.config
        hidden = Dense(c.projection_hidden_dim, c.dtype)(layer_norm(tokens))
        if c.projection_batch_norm:
            hidden = nn.BatchNorm(not mode.train, momentum=0.9)(hidden)
        hidden = jax.nn.gelu(hidden)
        if mode.train and c.dropout:
            rows = jnp.arange(len(tokens)) if mode.rows is None else mode.rows
            places = jnp.arange(tokens.shape[1])[None]
            seeds = dropout.make_seeds(self.make_rng("dropout"), rows, places, 1, c.projection_hidden_dim)
            hidden *= dropout.keep_factor(seeds.tokens[..., None], seeds.neurons, c.dropout)
        return Dense(c.projection_dim, c.dtype)(hidden)
