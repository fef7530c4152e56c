"""The interface of a decay, and the products of a chunk under one."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from bdh.layer.positions import Scheme, Timeline
from bdh.layer.products import Products

Scale = Float[Array, "H K 1"] | Float[Array, "H 1 1"] | float  # what multiplies ρ


class Factors(NamedTuple):
    """How much of one thing reaches another within a chunk: zero across padding and documents."""

    pairs: Float[Array, "... T T"]  # an earlier token s reaching token t
    read: Float[Array, "... T 1"]  # the incoming ρ reaching token t
    write: Float[Array, "... T 1"]  # token s reaching the outgoing ρ
    keep: Float[Array, "... 1 1"]  # the incoming ρ reaching the outgoing one


def factors(timeline: Timeline, elapsed: Factors | None) -> Factors:
    """exp(−elapsed) wherever the two are connected, or 1 there without `elapsed`.

    Each is the decay over a whole span: splitting γ^(t−s) into γ^t · γ^−s would overflow within a hundred tokens.
    """
    real, reset, _, document = (field[..., None] for field in timeline)
    first, last = (document - reset)[..., :1, :], document[..., -1:, :]
    earlier = jnp.tri(document.shape[-2], k=-1, dtype=bool)
    connected = Factors(
        pairs=earlier & real.mT & (document == document.mT),
        read=document == first,
        write=real & (document == last),
        keep=last == first,
    )
    if elapsed is None:
        return Factors(*(mask.astype(jnp.float32) for mask in connected))
    spans = zip(connected, elapsed, strict=True)
    return Factors(*(jnp.where(mask, jnp.exp(-jnp.where(mask, span, 0)), 0) for mask, span in spans))


def spans(start: Float[Array, "... 1 1"], times: Float[Array, "... T 1"], end: Float[Array, "... 1 1"]) -> Factors:
    """The differences of a clock that reads `start` at the incoming ρ, `times` at the tokens, and `end` after."""
    return Factors(pairs=times - times.mT, read=times - start, write=end - times, keep=end - start)


class DecayedChunk(NamedTuple):
    """A chunk's three products. A decay that differs among neurons has gone into the first three fields."""

    products: Float[Array, "H ... T T"]  # ⟨q_t, k_s⟩
    queries: Float[Array, "H ... T K"]
    keys: Float[Array, "H ... T K"]
    factors: Factors
    multiply: Products
    learned: bool = False  # whether the factors have a gradient

    def scores(self) -> Float[Array, "H ... T T"]:
        """γ^(t−s) ⟨q_t, k_s⟩ for s < t, else 0."""
        return self.factors.pairs.astype(self.products.dtype) * checkpoint_name(self.products, "scores")

    def read(self, rho: Float[Array, "H ... K d"]) -> Float[Array, "H ... T d"]:
        """What each token gets from the incoming ρ. For float16, that is scaled into range."""
        multiply, largest = self.multiply, 1.0
        if not multiply.has_range:
            largest = jax.lax.stop_gradient(jnp.maximum(abs(rho).max((-2, -1), keepdims=True), 1))  # type: ignore[assignment]
        recalled = multiply(self.queries, multiply.rounded(rho / largest), narrow=multiply.has_range)
        return self._scaled(self.factors.read * largest, recalled)

    def written(self, values: Float[Array, "#H ... T d"]) -> Float[Array, "H ... K d"]:
        """What the chunk adds to ρ, of which `factors.keep` is left."""
        scaled = self._scaled(self.factors.write, values)
        return self.multiply(self.keys, scaled, "aTb", narrow=self.multiply.has_range).astype(jnp.float32)

    def _scaled(self, factors: Float[Array, "... T 1"], rows: Array) -> Array:
        return self.multiply.scale_rows(factors, rows) if self.learned else factors.astype(rows.dtype) * rows


def by_head(values: Float[Array, "H ..."], axes: int) -> Float[Array, "H ..."]:
    """With axes of one after the first, until it has this many."""
    return values.reshape(len(values), *[1] * (axes - values.ndim), *values.shape[1:])


class Decay(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """`slopes` are each head's rate, −log γ; a decay with parameters starts from them."""

    scheme: Scheme
    slopes: tuple[float, ...] | None
    neurons: int
    width: int

    def step(self, v: Float[Array, " d"]) -> tuple[Scale, Scale]:
        """What multiplies ρ before the token reads it, and after the token has written."""
        raise NotImplementedError

    def chunk(
        self,
        queries: Float[Array, "H ... T K"],
        keys: Float[Array, "H ... T K"],
        v: Float[Array, "1 ... T d"],
        timeline: Timeline,  # (1, ..., T)
        multiply: Products,
    ) -> DecayedChunk:
        raise NotImplementedError
