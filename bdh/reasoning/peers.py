"""The memory of a board: a token reads from its peers, a_t = Σ_s ⟨x_t, x_s⟩ v_s, and from no other token."""

import abc
import math
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from bdh.errors import Error
from bdh.layer.context import Context, State
from bdh.layer.memory.base import Memory

Heads = Float[Array, "H B T features"]

# Sudoku's tokens lie along these axes after the batch's: band, row, stack, column, digit. A group spans some of them.
_SPANS = ((5,), (3, 4), (1, 2), (2, 4))  # one cell; one digit in a row, in a column, and in a box


class Peers(Memory):
    scores: str = "hebbian"  # or "flat", or "softmax"

    def initial_state(self) -> None:
        return None

    def step(self, *arguments: object) -> NoReturn:  # type: ignore[override]
        raise Error("a board's tokens have no order, so they are read all at once")

    def make_variables(self) -> None:
        """It has none."""

    def weights(self, products: Array, axis: int, allowed: Array | bool = True) -> Array:
        """From ⟨x_t, x_s⟩, with the peers s along `axis`."""
        if self.scores == "softmax":
            return jax.nn.softmax(products / math.sqrt(self.neurons), axis, where=jnp.asarray(allowed))
        return allowed * (jnp.ones_like(products) if self.scores == "flat" else products)

    @abc.abstractmethod
    def read(self, head: int, query: Array, key: Array, value: Array) -> Float[Array, "B T features"]:
        """Of one head."""

    def __call__(self, x: Heads, v: Float[Array, "B T d"], state: State, context: Context) -> tuple[Heads, State]:
        return jnp.stack([self.read(head, own, own, v) for head, own in enumerate(jnp.unstack(x))]), state


class Groups(Peers):
    """Sudoku: the eight rivals of a digit in a cell. The heads take the four kinds of group in turn."""

    def read(self, head: int, query: Array, key: Array, value: Array) -> Array:
        span = _SPANS[head % 4]
        order = [*(axis for axis in range(6) if axis not in span), *span, 6]

        def by_group(tokens: Array) -> Float[Array, "groups 9 features"]:
            return tokens.reshape(-1, 3, 3, 3, 3, 9, tokens.shape[-1]).transpose(order).reshape(-1, 9, tokens.shape[-1])

        queries = by_group(query)
        products = _gram(queries) if key is query else queries @ by_group(key).mT
        read = _mixed(self.weights(products, -1, ~jnp.eye(9, dtype=bool)), by_group(value))
        shape = np.array([len(value), 3, 3, 3, 3, 9, -1])[order]
        return read.reshape(shape).transpose(np.argsort(order).tolist()).reshape(value.shape)


class Neighbours(Peers):
    """Mazes: the four cells beside a cell. The walls at the edge read nonsense, which nothing uses."""

    def read(self, head: int, query: Array, key: Array, value: Array) -> Array:
        side = math.isqrt(value.shape[1])
        shifts = (-side, -1, 1, side)
        weights = self.weights(jnp.stack([(query * jnp.roll(key, shift, 1)).sum(-1) for shift in shifts]), 0)
        return sum(own[..., None] * jnp.roll(value, shift, 1) for own, shift in zip(weights, shifts, strict=True))  # type: ignore[return-value]


class Everyone(Peers):
    """No masks."""

    def read(self, head: int, query: Array, key: Array, value: Array) -> Array:
        if self.scores == "hebbian":
            return query @ (key.mT @ value) - (query * key).sum(-1, keepdims=True) * value
        return self.weights(query @ key.mT, -1, ~jnp.eye(value.shape[1], dtype=bool)) @ value


# A batch of 9 × 9 products is slow as a product. As a sum of nine terms it is one fused loop.
def _summed(weights: Float[Array, "G 9 9"], values: Float[Array, "G 9 features"]) -> Float[Array, "G 9 features"]:
    return sum(weights[:, :, peer, None] * values[:, None, peer] for peer in range(9))  # type: ignore[return-value]


_mixed, _gram = jax.custom_vjp(_summed), jax.custom_vjp(lambda x: x @ x.mT)
_mixed.defvjp(
    lambda weights, values: (_summed(weights, values), (weights, values)),
    lambda kept, g: ((g @ kept[1].mT).astype(kept[0].dtype), _summed(kept[0].mT, g).astype(kept[1].dtype)),
)
_gram.defvjp(lambda x: (x @ x.mT, x), lambda x, g: (_summed(g + g.mT, x),))
