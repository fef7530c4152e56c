"""Where tokens stand in time, and the rotation R_t that each position scheme makes of it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

BASE = 65536.0


class Tokens(NamedTuple):
    """Where the tokens of a call stand. A flag is None if the caller gave none."""

    positions: Int[Array, "*rows T"]
    mask: Bool[Array, "*rows T"] | None  # false on padding
    reset: Bool[Array, "*rows T"] | None  # true where a document starts


class Timeline(NamedTuple):
    """Each token's place within one call."""

    real: Bool[Array, "*rows T"]  # false on padding
    reset: Bool[Array, "*rows T"]  # true where a document starts
    clock: Int[Array, "*rows T"]  # real tokens before this one
    document: Int[Array, "*rows T"]  # documents started so far, this token included


def timeline_of(shape: tuple[int, ...], mask: Array | None, reset: Array | None) -> Timeline:
    if mask is None and reset is None:  # XLA would take seconds to fold the sums of constants
        clock = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        return Timeline(jnp.ones(shape, bool), jnp.zeros(shape, bool), clock, jnp.zeros_like(clock))
    real = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask, bool)
    reset = jnp.zeros(shape, bool) if reset is None else jnp.asarray(reset, bool) & real
    clock = jnp.cumsum(real, -1, dtype=jnp.int32) - real
    return Timeline(real, reset, clock, jnp.cumsum(reset, -1, dtype=jnp.int32))


def advance(timeline: Timeline, start: Int[Array, " B"]) -> tuple[Int[Array, "B T"], Int[Array, " B"]]:
    """The positions of the tokens of rows that begin at `start`, and the positions after them."""
    origin = jax.lax.cummax(jnp.where(timeline.reset, timeline.clock, 0), axis=1)
    positions = timeline.clock + jnp.where(timeline.document > 0, -origin, start[:, None])
    return positions, positions[:, -1] + timeline.real[:, -1]


class Rotation(NamedTuple):
    """Cosine and sine of every token's angle at every neuron."""

    cos: Float[Array, "... N"]
    sin: Float[Array, "... N"]


def make_rotation(positions: Int[Array, "..."], frequencies: Float[Array, " N"]) -> Rotation:
    """Tables that are as exact at any position as at the first.

    A float32 product position · frequency loses the whole angle after a few million tokens. Here a
    turn is 2³² integer units, so that overflow discards exactly the whole turns.
    """
    units = jax.lax.stop_gradient(frequencies) % 1.0 * 2.0**32
    whole = jnp.floor(units)
    time = positions.astype(jnp.uint32)[..., None]

    def sine(lead: Array) -> Array:
        wrapped = jax.lax.bitcast_convert_type(time * whole.astype(jnp.uint32) + lead, jnp.int32)
        return jnp.sin((wrapped.astype(jnp.float32) + time.astype(jnp.float32) * (units - whole)) * (2 * np.pi / 2**32))

    # The cosine leads by a quarter turn. Out of a loop the tables are stored; else XLA recomputes them at each use.
    return Rotation(*jax.lax.map(sine, np.array([2**30, 0], np.uint32)))


def rope(x: Float[Array, "... N"], rotation: Rotation) -> Float[Array, "... N"]:
    """Turns each pair of neurons."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)])  # swapping neighbours in any other way takes copies
    partner = jnp.where(jnp.arange(x.shape[-1]) % 2 == 0, -padded[..., 2:], padded[..., :-2])
    return x * rotation.cos + partner * rotation.sin


@jax.custom_vjp
def tuned_rope(x: Float[Array, "... N"], rotation: Rotation) -> Float[Array, "... N"]:
    """The same, with the turn back as its gradient."""
    return rope(x, rotation)


tuned_rope.defvjp(
    lambda x, rotation: (rope(x, rotation), rotation),
    lambda rotation, g: (rope(g, Rotation(rotation.cos, -rotation.sin)), None),
)


def pope(x: Float[Array, "... N"], rotation: Rotation) -> Float[Array, "... 2*N"]:
    """A neuron gives the length of a pair, and the position alone its angle."""
    size = jax.nn.softplus(x)
    return jnp.stack([size * rotation.cos, size * rotation.sin], -1).reshape(*x.shape[:-1], -1)


class Scheme(NamedTuple):
    """All that the code knows of a value of `rotary_embedding`."""

    rotate: Callable[[Array, Rotation], Array] | None
    decays: bool
    neurons_a_frequency: int = 1  # neighbours that turn together
    keys_a_neuron: int = 1

    def rotation(self, positions: Int[Array, "..."], frequencies: Float[Array, " N"]) -> Rotation | None:
        return None if self.rotate is None else make_rotation(positions, frequencies)

    def keys(self, x: Float[Array, "... N"], rotation: Rotation | None, tuned: bool = False) -> Float[Array, "... K"]:
        """R_t x_t."""
        if self.rotate is None or rotation is None:
            return x
        return (tuned_rope if tuned and self.rotate is rope else self.rotate)(x, rotation)


SchemeName = Literal["rope", "alibi", "rope_alibi", "pope"]

SCHEMES: dict[str, Scheme] = {
    "rope": Scheme(rope, decays=False, neurons_a_frequency=2),
    "alibi": Scheme(None, decays=True),
    "rope_alibi": Scheme(rope, decays=True, neurons_a_frequency=2),
    "pope": Scheme(pope, decays=False, keys_a_neuron=2),
}


def default_slopes(n_head: int) -> tuple[float, ...]:
    return tuple(2.0 ** (-head / n_head) for head in range(n_head))


def spanning_slopes(n_head: int, span: float) -> tuple[float, ...]:
    """From 1 to 1 / span. The square keeps half of the heads on the last few tokens, which predict the most."""
    places = np.linspace(0, 1, n_head) if n_head > 1 else [0.5]
    return tuple(float(span ** -(place**2)) for place in places)


def default_frequencies(scheme: Scheme, neurons: int) -> Float[Array, " N"]:
    """Turns a token. A scheme that does not rotate stores RoPE's, so that its weights can be tuned with those."""
    group = scheme.neurons_a_frequency if scheme.rotate else 2
    return jnp.asarray(BASE ** (-(np.arange(neurons) // group * group) / neurons) / (2 * np.pi), jnp.float32)
