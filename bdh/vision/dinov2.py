"""DINOv2 (Oquab et al., arXiv 2304.07193) as a Flax module that reads Hugging Face checkpoints."""

import dataclasses
import json
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import Array

from bdh.errors import Error, first_line
from bdh.layer.chips import DType, product_dtype
from bdh.layer.products import einsum
from bdh.runtime.download import model_file
from bdh.vision.encoder import Features
from bdh.vision.stem import Dense, patchify


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Named as in the checkpoint's config.json."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    patch_size: int
    image_size: int
    mlp_ratio: int = 4
    layer_norm_eps: float = 1e-6


def bicubic_weights(source: int, target: int) -> np.ndarray:
    """(target, source): PyTorch's bicubic resize, with a = −3/4 and clamped edges. JAX's has a = −1/2."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    x, a = np.abs(centres[:, None] - taps), -0.75
    kernel = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    weights = np.zeros((target, source), np.float32)
    np.add.at(weights, (np.arange(target)[:, None], taps.clip(0, source - 1).astype(int)), kernel)
    return weights


class _Block(nn.Module):
    architecture: Architecture
    dtype: DType

    @nn.compact
    def __call__(self, x: Array) -> Array:
        a, dtype = self.architecture, product_dtype(self.dtype)
        width, heads = a.hidden_size, a.num_attention_heads

        def norm(name: str, x: Array) -> Array:
            return nn.LayerNorm(a.layer_norm_eps, use_fast_variance=False, name=name)(x)

        def dense(name: str, features: int, x: Array) -> Array:
            return Dense(features, self.dtype, name=name)(x)

        normed = norm("norm1", x)
        q, k, v = (dense(name, width, normed).reshape(*x.shape[:2], heads, -1) for name in ("query", "key", "value"))
        weights = jax.nn.softmax(einsum("bihk,bjhk->bhij", q, k, dtype) / math.sqrt(width // heads))
        attended = einsum("bhij,bjhk->bihk", weights, v, dtype).reshape(x.shape)
        x += self.param("layer_scale1", nn.initializers.ones, (width,)) * dense("dense", width, attended)
        hidden = jax.nn.gelu(dense("fc1", int(a.mlp_ratio * width), norm("norm2", x)), approximate=False)
        return x + self.param("layer_scale2", nn.initializers.ones, (width,)) * dense("fc2", width, hidden)


class Dinov2(nn.Module):
    architecture: Architecture
    dtype: DType = "auto"

    @nn.compact
    def __call__(self, images: Array) -> Features:
        """Normalized RGB images (B, H, W, 3) whose sides are multiples of the patch size."""
        a = self.architecture
        width, side = a.hidden_size, a.image_size // a.patch_size
        patches = Dense(width, self.dtype, name="projection")(patchify(images, a.patch_size))
        table = self.param("position_embeddings", nn.initializers.zeros, (1 + side * side, width))
        rows, columns = (bicubic_weights(side, length) for length in patches.shape[1:3])
        patches += jnp.einsum(
            "iy,jx,yxd->ijd", rows, columns, table[1:].reshape(side, side, width), precision="highest"
        )
        cls = jnp.broadcast_to(
            self.param("cls_token", nn.initializers.zeros, (width,)) + table[0], (len(images), 1, width)
        )
        x = jnp.concatenate([cls, patches.reshape(len(images), -1, width)], 1)
        for index in range(a.num_hidden_layers):
            x = _Block(a, self.dtype, name=f"block{index}")(x)
        x = nn.LayerNorm(a.layer_norm_eps, use_fast_variance=False, name="layernorm")(x)
        return Features(x[:, 0], x[:, 1:].reshape(patches.shape))


def load_dinov2(name: str, dtype: DType = "auto") -> tuple[Dinov2, dict[str, Any]]:
    """The module and its parameters, from a hub name or a folder with config.json and model.safetensors."""
    try:
        stored = json.loads(model_file(name, "config.json").read_bytes())
        if stored.get("model_type") != "dinov2" or stored.get("use_swiglu_ffn"):
            raise Error(f"{name} is not a small, base or large DINOv2 without registers, which are the teachers known")
        fields = [field.name for field in dataclasses.fields(Architecture) if field.name in stored]
        architecture = Architecture(**{field: stored[field] for field in fields})
        tensors = safetensors.numpy.load_file(model_file(name, "model.safetensors"))
        tensors = {key.removeprefix("dinov2."): value.astype(np.float32) for key, value in tensors.items()}
        return Dinov2(architecture, dtype), _convert(tensors, architecture.num_hidden_layers)
    except (ValueError, TypeError, KeyError, AttributeError, safetensors.SafetensorError) as error:
        raise Error(f"the teacher {name} cannot be read: {type(error).__name__}: {first_line(error)}") from error


def _convert(tensors: dict[str, np.ndarray], layers: int) -> dict[str, Any]:
    def dense(name: str) -> dict[str, np.ndarray]:
        weight = tensors[f"{name}.weight"]
        kernel = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
        return {"kernel": np.ascontiguousarray(kernel), "bias": tensors[f"{name}.bias"]}

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    def block(at: str) -> dict[str, Any]:
        return {
            **{name: dense(f"{at}.attention.attention.{name}") for name in ("query", "key", "value")},
            "dense": dense(f"{at}.attention.output.dense"),
            **{name: dense(f"{at}.mlp.{name}") for name in ("fc1", "fc2")},
            **{name: norm(f"{at}.{name}") for name in ("norm1", "norm2")},
            **{name: tensors[f"{at}.{name}.lambda1"] for name in ("layer_scale1", "layer_scale2")},
        }

    return {
        "projection": dense("embeddings.patch_embeddings.projection"),
        "position_embeddings": tensors["embeddings.position_embeddings"][0],
        "cls_token": tensors["embeddings.cls_token"][0, 0],
        **{f"block{index}": block(f"encoder.layer.{index}") for index in range(layers)},
        "layernorm": norm("layernorm"),
    }
