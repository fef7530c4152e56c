"""The vision encoder: patches, then the language model's layer again and again, looking both ways."""

import dataclasses
import math
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree

from bdh.config import POSITIVE, Check, Code, Options, option, same_option
from bdh.config.options import fields
from bdh.core import dropout
from bdh.core.chips import current_chip
from bdh.core.kernels import layer_norm
from bdh.core.layer import BDHLayer
from bdh.core.options import ActivationName, BidirectionalOptions, LayerOptions
from bdh.core.planning import activation_bytes
from bdh.core.types import DATA_AXIS, DType
from bdh.vision import stem
from bdh.vision.stem import Dense

_BATCH_SHARE = 0.2  # of an accelerator's memory, that one call may keep for the backward pass


@dataclasses.dataclass(frozen=True)
class EncoderConfig(Options):
    prefix = "vision."

    image_size: int = option(224, "The side of a view, in pixels.", POSITIVE)
    patch_size: int = option(16, "The side of a patch.", POSITIVE)
    in_channels: int = option(3, "3 for colour, 1 for grey.", Check(lambda x: x in (1, 3), "1 or 3"))
    patch_embed_mode: Literal["linear", "conv"] = option("linear", "One projection, or a convolutional stem.")
    pos_encoding: Literal["learned2d", "sine_cosine2d", "none"] = option("learned2d", "How a patch knows its place.")
    embed_dim: int = option(256, "The width d.", POSITIVE)
    steps: int = option(6, "Rounds of the layer.", POSITIVE)
    n_head: int = same_option(LayerOptions, "n_head")
    mlp_internal_dim_multiplier: int = same_option(LayerOptions, "mlp_internal_dim_multiplier", default=4)
    attention_mode: Literal["row_l1", "softmax"] = option("row_l1", "row_l1 is linear in the number of patches.")
    dropout: float = same_option(LayerOptions, "dropout", help="Dropout in the layer and the projection head.")
    relu_threshold: float = same_option(LayerOptions, "relu_threshold")
    activation: ActivationName | Code = same_option(LayerOptions, "activation")
    top_k: int | None = same_option(LayerOptions, "top_k")
    use_cls_token: bool = option(True, "The summary is a token of its own, or else the mean of the patches.")
    projection_hidden_dim: int = option(512, "The projection head's hidden width.", POSITIVE)
    projection_dim: int = option(384, "Its output width; in distillation, the teacher's.", POSITIVE)
    projection_batch_norm: bool = option(False, "Batch norm on its hidden layer.")
    fused_kernels: bool = same_option(LayerOptions, "fused_kernels")
    dtype: DType = same_option(LayerOptions, "dtype")

    def validate(self) -> None:
        self.layer_options()

    @property
    def grid(self) -> int:
        return math.ceil(self.image_size / self.patch_size)

    def layer_arguments(self) -> dict[str, PyTree]:
        shared = {name: getattr(self, name) for name in fields(EncoderConfig).keys() & fields(LayerOptions).keys()}
        return {"n_embd": self.embed_dim, **shared}

    def layer_options(self) -> LayerOptions:
        return _VisionLayerOptions(**self.layer_arguments())

    def layer(self, rounds: int = 1) -> BDHLayer:
        return BDHLayer(**self.layer_arguments() | {"n_layer": rounds}, attention=self.attention_mode)


class _VisionLayerOptions(BidirectionalOptions):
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
        self.layer = c.layer()
        if c.use_cls_token:
            self.cls = self.param("cls", nn.initializers.normal(1.0), (c.embed_dim,))

    def __call__(self, images: Array, mode: Mode) -> Features:
        """Normalized images (B, H, W, C), of any size."""
        return self.refine(self.embed(images), mode)

    def embed(self, images: Array) -> Array:
        """(B, H, W, C) to (B, h, w, d)."""
        c = self.config
        patches = self.stem(images if c.patch_embed_mode == "conv" else stem.patchify(images, c.patch_size))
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
        v = self._roll_out(layer_norm(jnp.concatenate(parts, 1)), mode)
        own = v[:, : height * width]
        return Features(v[:, -1] if self.config.use_cls_token else own.mean(1), own.reshape(patches.shape))

    def _roll_out(self, first: Array, mode: Mode) -> Array:
        def step(layer: BDHLayer, v: Array) -> Array:
            return layer(v, train=mode.train, rows=mode.rows)[0]

        v, rollout = first, mode.rollout
        if mode.train and mode.whole_batch and self._too_large_to_keep(v, rollout.backprop or rollout.most):
            step = nn.remat(step)  # type: ignore[assignment]
        for left in range(rollout.most, 0, -1):  # a short rollout skips the early steps
            if left == rollout.backprop and left < rollout.most:
                # The gradient jumps over the steps before this one, so the patch embedding still learns.
                v = stop_gradient(v) + (first - stop_gradient(first))
            if left <= rollout.least:
                v = step(self.layer, v)
            else:
                v = nn.cond(left <= rollout.steps, step, lambda _, v: v, self.layer, v)
        return v

    @nn.nowrap
    def _too_large_to_keep(self, v: Array, rounds: int) -> bool:
        chip, (rows, tokens, _) = current_chip(), v.shape
        rows //= jax.sharding.get_abstract_mesh().shape.get(DATA_AXIS, 1)
        options = dataclasses.replace(self.config.layer_options(), n_layer=rounds)
        return chip.memory is not None and rows * activation_bytes(options, chip, tokens) > _BATCH_SHARE * chip.memory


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
            noise = dropout.make_noise(self.make_rng("dropout"), rows, places, 1, c.projection_hidden_dim)
            hidden *= dropout.keep_factor(noise.tokens[..., None], noise.neurons, c.dropout)
        return Dense(c.projection_dim, c.dtype)(hidden)
