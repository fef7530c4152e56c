"""The interface of a decay, and the products of a chunk under one."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Float

from bdh.layer.kernels import Products
from bdh.layer.positions import Scheme, Timeline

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

    products: Float[Array, "H T T"]  # ⟨q_t, k_s⟩
    queries: Float[Array, "H T K"]
    keys: Float[Array, "H T K"]
    factors: Factors
    multiply: Products

    def scores(self) -> Float[Array, "H T T"]:
        """γ^(t−s) ⟨q_t, k_s⟩ for s < t, else 0."""
        return self.factors.pairs * self.products

    def read(self, rho: Float[Array, "H K d"]) -> Float[Array, "H T d"]:
        """What each token gets from the incoming ρ."""
        return self.multiply.scale_rows(self.factors.read, self.multiply(self.queries, rho))

    def write(self, rho: Float[Array, "H K d"], values: Float[Array, "*H T d"]) -> Float[Array, "H K d"]:
        """ρ after the chunk."""
        values = self.multiply.scale_rows(self.factors.write, values)
        return self.factors.keep * rho + self.multiply(self.keys, values, "aTb")


class Decay(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """`slopes` are each head's rate, −log γ; a decay with parameters starts from them."""

    scheme: Scheme
    slopes: Float[Array, " H"] | tuple[float, ...] | None
    neurons: int
    width: int

    placement: ClassVar[PartitionSpec] = PartitionSpec()  # of its parameters

    def step(self, v: Float[Array, " d"]) -> tuple[Scale, Scale]:
        """What multiplies ρ before the token reads it, and after the token has written."""
        raise NotImplementedError

    def chunk(
        self,
        queries: Float[Array, "H T K"],
        keys: Float[Array, "H T K"],
        v: Float[Array, "T d"],
        timeline: Timeline,
        multiply: Products,
    ) -> DecayedChunk:
        raise NotImplementedError
