"""Where tokens stand in time, and the rotation R_t and decay γ that follow from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bdh.core.types import Rotation, Scheme, Timeline

BASE = 65536.0


class Decay(NamedTuple):
    """Every factor of γ that a stretch of tokens needs; zero across padding and documents."""

    pairs: Array  # (..., T, T) token t hearing an earlier token s
    read: Array  # (..., T, 1) token t hearing the incoming ρ
    write: Array  # (..., T, 1) token s reaching the outgoing ρ
    keep: Array  # (..., 1, 1) the incoming ρ reaching the outgoing one


def timeline_of(shape: tuple[int, ...], mask: Array | None, reset: Array | None) -> Timeline:
    real = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask, bool)
    reset = jnp.zeros(shape, bool) if reset is None else jnp.asarray(reset, bool) & real
    clock = jnp.cumsum(real, -1, dtype=jnp.int32) - real
    return Timeline(real, reset, clock, jnp.cumsum(reset, -1, dtype=jnp.int32))


def advance(timeline: Timeline, start: Array) -> tuple[Array, Array]:
    """Positions (B, T) of the tokens of rows that begin at `start` (B,), and the positions (B,) after."""
    origin = jax.lax.cummax(jnp.where(timeline.reset, timeline.clock, 0), axis=1)
    positions = timeline.clock + jnp.where(timeline.document > 0, -origin, start[:, None])
    return positions, positions[:, -1] + timeline.real[:, -1]


def decay(timeline: Timeline, slope: Array | None) -> Decay:
    """The factors for γ = exp(−slope), or 1 without a slope.

    Each is a power of γ over a distance that is never negative: splitting γ^(t−s) into
    γ^t · γ^−s would overflow within a hundred tokens.
    """
    real, reset, clock, document = (field[..., None] for field in timeline)
    first_clock, first_document = clock[..., :1, :], (document - reset)[..., :1, :]
    last_clock, last_document = (clock + real)[..., -1:, :], document[..., -1:, :]

    def power(distance: Array, connected: Array) -> Array:
        if slope is None:
            return connected.astype(jnp.float32)
        return jnp.where(connected, jnp.exp(-slope * jnp.maximum(distance, 0)), 0.0)

    earlier = jnp.tri(clock.shape[-2], k=-1, dtype=bool)
    return Decay(
        pairs=power(clock - clock.mT, earlier & real.mT & (document == document.mT)),
        read=power(clock - first_clock, document == first_document),
        write=power(last_clock - clock, real & (document == last_document)),
        keep=power(last_clock - first_clock, last_document == first_document),
    )


def default_slopes(n_head: int) -> tuple[float, ...]:
    return tuple(2.0 ** (-head / n_head) for head in range(n_head))


def default_frequencies(scheme: Scheme, neurons: int) -> Array:
    """Turns per token, (N,). Under RoPE the two neurons of a pair share theirs."""
    index = np.arange(neurons)
    exponent = index if scheme == "pope" else index // 2 * 2
    return jnp.asarray(BASE ** (-exponent / neurons) / (2 * np.pi), jnp.float32)


def make_rotation(positions: Array, frequencies: Array) -> Rotation:
    """Tables for positions (B, T) and frequencies (N,), as exact at any position as at the first.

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


def key_width(scheme: Scheme, neurons: int) -> int:
    return 2 * neurons if scheme == "pope" else neurons


def rotate(x: Array, rotation: Rotation | None, scheme: Scheme) -> Array:
    """R_t x_t: activations (..., T, N) to keys (..., T, K)."""
    if rotation is None:
        return x
    if scheme == "pope":
        size = jax.nn.softplus(x)
        return jnp.stack([size * rotation.cos, size * rotation.sin], -1).reshape(*x.shape[:-1], -1)
    quarter_turn = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * rotation.cos + quarter_turn * rotation.sin
