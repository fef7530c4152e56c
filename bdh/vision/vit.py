"""The baseline: a vision transformer's block, to stand where a round of the BDH layer does."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.layer import dropout
from bdh.layer.chips import DType, product_dtype
from bdh.layer.kernels import layer_norm
from bdh.layer.products import product
from bdh.vision.stem import Dense


class TransformerBlock(nn.Module):
    """Pre-norm attention and a GELU MLP, called as `BDHLayer` is."""

    heads: int
    hidden: int
    dropout: float
    dtype: DType

    @nn.compact
    def __call__(
        self, v: Float[Array, "B T d"], *, train: bool, rows: Array | None, bias: Float[Array, "H T T"] | None
    ) -> tuple[Float[Array, "B T d"], None]:
        (batch, length, width), dtype = v.shape, product_dtype(self.dtype)
        projected = Dense(3 * width, self.dtype, name="qkv")(layer_norm(v)).reshape(batch, length, 3, self.heads, -1)
        query, key, value = jnp.unstack(projected.transpose(2, 0, 3, 1, 4))
        scores = product(query, key, dtype, "abT") / query.shape[-1] ** 0.5
        read = product(jax.nn.softmax(scores if bias is None else scores + bias), value, dtype)
        v += Dense(width, self.dtype, name="out")(read.swapaxes(1, 2).reshape(v.shape))

        hidden = jax.nn.gelu(Dense(self.hidden, self.dtype, name="up")(layer_norm(v)))
        if train and self.dropout:
            rows = jnp.arange(batch) if rows is None else rows
            seeds = dropout.make_seeds(self.make_rng("dropout"), rows, jnp.arange(length)[None], 1, self.hidden)
            hidden *= dropout.keep_factor(seeds.tokens[..., None], seeds.neurons, self.dropout)
        return v + Dense(width, self.dtype, name="down")(hidden), None
