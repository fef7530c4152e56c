"""The tuned path: the function of `plain.py`, in time and memory linear in the length.

It works on one head at a time, with all tokens in one matrix, so that a CPU sees plain 2-D
products and no transposes. On accelerators `vmap` joins the heads into batched products.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bdh.core import kernels, positions
from bdh.core.kernels import gram, layer_norm, product
from bdh.core.numerics import ROW_EPSILON
from bdh.core.types import Round, Settings, Surroundings, Timeline, Weights, density_samples

_UNROLLED_CHUNKS = 4  # more chunks than this go through a scan, which keeps compile time flat
_ROW_BUDGET = 1 << 30  # bytes of activations that a row may keep for the backward pass


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the work is cut. No field changes the result."""

    chunk: int
    batch_heads: bool
    recompute: bool  # whether the backward pass makes the N-wide arrays anew


def activation_bytes(tokens: int, width: int, heads: int, neurons: int, layers: int) -> int:
    """Roughly what the backward pass keeps: four N-wide and two d-wide arrays a head."""
    return 4 * tokens * layers * heads * (4 * neurons + 2 * width)


def make_plan(platform: str, chunk: int | None, tokens: int, width: int, neurons: int, row_bytes: int) -> Plan:
    # Scores within a chunk cost chunk·(N + d) a token and the state costs 2·N·d, so chunks about
    # as long as d balance the two while keeping the products large.
    automatic = max(128, width) if platform == "cpu" else max(512, width)
    if neurons >= 4 * width and tokens <= 2 * automatic:  # with N ≫ d, one square of scores beats two and a state
        automatic = tokens
    return Plan(chunk or automatic, platform != "cpu" or tokens == 1, row_bytes > _ROW_BUDGET)


def layer(weights: Weights, v: Array, rho: Array | None, around: Surroundings, s: Settings, plan: Plan) -> Round:
    """One layer: v (B, T, d) and ρ (B, H, K, d) to their next values."""
    flat = v.reshape(-1, v.shape[-1])
    noise = around.noise

    def head(own: tuple[Weights, Array | None, Array | None, Array | None]) -> Round:
        w, rho, slope, neuron_seeds = own
        seeds = None if noise is None or neuron_seeds is None else (noise.tokens.reshape(-1, 1), neuron_seeds)
        x = kernels.relu(product(flat, w.encoder, s.dtype) - s.threshold)
        x_rows = x.reshape(*v.shape[:2], -1)
        if s.attention == "causal":
            a, rho = _causal_attention(x_rows, v, rho, around._replace(slopes=slope), s, plan.chunk)
        else:
            a = _bidirectional_attention(x_rows, v, s)
        drive = product(layer_norm(checkpoint_name(a.reshape(flat.shape), "a")), w.encoder_v, s.dtype) - s.threshold
        y = kernels.gate(drive, x, seeds, s.dropout)
        firing = [(density_samples(each.reshape(x_rows.shape), 1) > 0).sum(-1, jnp.float32) for each in (x, y)]
        return Round(product(y, w.decoder, s.dtype), rho, jnp.stack(firing, -1))

    keep_sums = jax.checkpoint_policies.save_only_these_names("scores", "a")  # narrow, and dear to make
    run = jax.checkpoint(head, policy=keep_sums) if plan.recompute else head
    by_head = (weights, None if rho is None else rho.swapaxes(0, 1), around.slopes, noise and noise.neurons)
    if plan.batch_heads or plan.recompute:  # a loop holds one head's recomputed arrays at a time
        stacked, rho, counts = jax.vmap(run)(by_head) if plan.batch_heads else jax.lax.map(run, by_head)
        update, rho, firing = stacked.sum(0), None if rho is None else rho.swapaxes(0, 1), counts.sum(0)
    else:
        heads = [run(_take(by_head, h)) for h in range(len(weights.encoder))]
        updates, states, counts = zip(*heads, strict=True)
        update, firing = functools.reduce(jnp.add, updates), functools.reduce(jnp.add, counts)
        rho = jax.tree.map(lambda *each: jnp.stack(each, 1), *states)
    return Round(layer_norm(flat + layer_norm(s.sum_over_shards(update))).reshape(v.shape), rho, firing)


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _causal_attention(
    x: Array, v: Array, rho: Array | None, around: Surroundings, s: Settings, chunk: int
) -> tuple[Array, Array]:
    """One head: x (B, T, N), v (B, T, d), ρ (B, K, d). Scores within a chunk, ρ between chunks."""
    rows, timeline, rotation = len(x), around.timeline, around.rotation
    if rows == 1:  # a batch axis of one makes XLA copy operands into other layouts
        x, v, rho, timeline, rotation = _take((x, v, rho, timeline, rotation), 0)
    if rotation is not None and s.scheme != "pope":
        q = kernels.turn_pairs(x, rotation)
    else:
        q = positions.rotate(x, rotation, s.scheme)

    def step(rho: Array | None, piece: tuple[Array, Array, Timeline]) -> tuple[Array, Array]:
        q, v, timeline = piece
        gamma = positions.decay(timeline, around.slopes)
        k, v = jax.lax.stop_gradient((q, v)) if s.detach else (q, v)
        a = product(gamma.pairs * checkpoint_name(gram(q, s.dtype, s.detach), "scores"), v, s.dtype)
        written = product(k, gamma.write * v, s.dtype, "aTb")  # pruned after the last chunk, if unused
        if rho is None:
            return written, a
        return gamma.keep * rho + written, a + gamma.read * product(q, rho, s.dtype)

    time, length = q.ndim - 2, q.shape[-2]
    whole = (q, v, timeline)

    def cut(start: int, stop: int) -> Any:
        return jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, start, stop, axis=time), whole)

    def chunks_first(leaf: Array) -> Array:
        return jnp.moveaxis(leaf.reshape(*leaf.shape[:time], -1, chunk, *leaf.shape[time + 1 :]), time, 0)

    pieces, done = [], 0
    if length // chunk > _UNROLLED_CHUNKS:
        done = length // chunk * chunk
        start = jnp.zeros((*q.shape[:time], q.shape[-1], v.shape[-1])) if rho is None else rho
        rho, scanned = jax.lax.scan(step, start, jax.tree.map(chunks_first, cut(0, done)))
        pieces.append(jnp.moveaxis(scanned, 0, time).reshape(*v.shape[:time], done, -1))
    for first in range(done, length, chunk):
        rho, piece = step(rho, cut(first, min(first + chunk, length)))
        pieces.append(piece)
    assert rho is not None
    return s.sum_over_shards(jnp.concatenate(pieces, time)), rho.reshape(rows, *rho.shape[-2:])


def _bidirectional_attention(x: Array, v: Array, s: Settings) -> Array:
    """One head: x (B, T, N), v (B, T, d)."""
    tokens, width = v.shape[1:]
    if s.attention == "softmax":
        scores = s.sum_over_shards(gram(x, s.dtype)) / s.neurons**0.5
        return product(jax.nn.softmax(scores), v, s.dtype)
    # With x ≥ 0 the scores are their own absolute values, so both sums are linear and may be reordered.
    if tokens * (s.neurons + width) > 2 * s.neurons * width:
        heard = product(x, product(x, v, s.dtype, "aTb"), s.dtype)
        total = jnp.sum(x * x.sum(1, keepdims=True), -1, keepdims=True)
    else:
        scores = gram(x, s.dtype)
        heard, total = product(scores, v, s.dtype), scores.sum(-1, keepdims=True)
    return s.sum_over_shards(heard) / (s.sum_over_shards(total) + ROW_EPSILON * s.neurons**0.5)
