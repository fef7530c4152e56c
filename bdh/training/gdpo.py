"""GDPO (arXiv 2601.05242): group-relative policy optimization that normalizes each reward on its own."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

from bdh.config import NON_NEGATIVE, POSITIVE, PROBABILITY, Options, option, table
from bdh.config.layers import report_unused
from bdh.errors import Error

logger = logging.getLogger(__name__)

_LARGEST = 1e30  # rewards are clipped to this, which leaves room to add and subtract them


@dataclasses.dataclass(frozen=True)
class HardGate(Options):
    prefix = "mode.gdpo.hard_gate."

    type: Literal["off", "fixed", "percentile"] = option("percentile", "What hard must reach for easy to count.")
    threshold: float = option(0.0, "The fixed bar.", only=("fixed",))
    quantile: float = option(0.5, "The bar within each group.", PROBABILITY, only=("percentile",))

    def __str__(self) -> str:
        fixed, percentile = f"fixed(threshold={self.threshold:.4f})", f"percentile(quantile={self.quantile:.3f})"
        return {"off": "off", "fixed": fixed, "percentile": percentile}[self.type]


@dataclasses.dataclass(frozen=True)
class GDPOConfig(Options):
    """The options of `gdpo_advantages` and `gdpo_loss`; in a run, the `mode.gdpo` table.

    Attributes:
        enabled: whether the saccade model trains its gaze with GDPO. The two functions do not read it.
        group_size: the saccade model's rollouts of each image. The functions take it from their arguments' shape.
        hard_weight: the weight of the hard reward's advantage.
        easy_weight: the weight of the easy reward's.
        policy_weight: the factor on the loss.
        policy_clip_range: the probability ratio is clipped to 1 ± this; 0 gives plain REINFORCE.
        norm_epsilon: added to each variance.
        decoupled: false sums the raw rewards before one normalization, as GRPO does.
        hard_gate: what the hard reward must reach for the easy one to count. It takes a dict, whose "type" is
            "off", "fixed" (with "threshold") or "percentile" (with "quantile", within each group).

    Example:
        >>> config = GDPOConfig(group_size=4, hard_gate={"type": "fixed", "threshold": 0.25})
        >>> config.hard_gate.threshold, config.policy_clip_range
        (0.25, 0.2)
    """

    prefix = "mode.gdpo."

    enabled: bool = option(False, "Whether the saccade model trains its gaze so.")
    group_size: int = option(1, "Rollouts of each image.", POSITIVE)
    hard_weight: float = option(1.0, "Of the hard reward's advantage.", NON_NEGATIVE)
    easy_weight: float = option(1.0, "Of the easy reward's.", NON_NEGATIVE)
    policy_weight: float = option(1.0, "Of the policy loss.", NON_NEGATIVE)
    policy_clip_range: float = option(0.2, "The ratio is clipped to 1 ± this; 0 gives plain REINFORCE.", NON_NEGATIVE)
    norm_epsilon: float = option(1e-6, "Added to each variance.", NON_NEGATIVE)
    decoupled: bool = option(True, "False sums the raw rewards before one normalization, as GRPO does.")
    hard_gate: HardGate = table(HardGate)

    def validate(self) -> None:
        if self.enabled and self.group_size == 1:
            logger.warning(
                "GDPO is enabled with a group_size of 1, whose advantage is always 0; the policy will not learn"
            )


def _harmless(rewards: Float[ArrayLike, "B G"]) -> Float[Array, "B G"]:
    """NaN and −∞ become the group's worst finite reward, and +∞ its best."""
    rewards = jax.lax.stop_gradient(jnp.asarray(rewards, jnp.float32))
    finite, clipped = jnp.isfinite(rewards), jnp.clip(rewards, -_LARGEST, _LARGEST)
    worst = jnp.min(clipped, -1, keepdims=True, where=finite, initial=_LARGEST)
    best = jnp.max(clipped, -1, keepdims=True, where=finite, initial=-_LARGEST)
    stand_in = jnp.where(finite.any(-1, keepdims=True), jnp.where(rewards > 0, best, worst), 0)
    return jnp.where(finite, clipped, stand_in)


def _normalize(x: Float[Array, "B G"], axis: int | None, epsilon: float) -> Float[Array, "B G"]:
    """(x − mean)/√(variance + ε), exactly 0 where x is constant, and without overflow."""
    x -= x.min(axis, keepdims=True)
    scale = jnp.maximum(x.max(axis, keepdims=True), 1)
    centred = x / scale - jnp.mean(x / scale, axis, keepdims=True)
    variance = jnp.mean(centred * centred, axis, keepdims=True) + epsilon / scale / scale
    return jnp.where(variance > 0, centred * jax.lax.rsqrt(variance), 0)


def passes_gate(hard: Float[ArrayLike, "B G"], gate: HardGate) -> Bool[Array, "B G"]:
    """True where the easy reward counts."""
    hard = _harmless(hard)
    if gate.type == "off":
        return jnp.ones(hard.shape, bool)
    if gate.type == "fixed":
        return hard >= gate.threshold
    # Nothing lies between two neighbours in rank, so reaching the interpolated quantile is reaching the upper one.
    rank = int(np.ceil(gate.quantile * (hard.shape[-1] - 1) - 1e-9))
    return hard >= jnp.sort(hard, -1)[:, rank, None]


def gdpo_advantages(
    hard: Float[ArrayLike, "B G"], easy: Float[ArrayLike, "B G"], config: GDPOConfig
) -> Float[Array, "B G"]:
    """Turns two rewards for each of G rollouts of B inputs into advantages.

    A = z_batch(hard_weight · z_group(hard) + easy_weight · z_group(gate · easy)), where z subtracts the mean and
    divides by the standard deviation. NaN and −∞ count as their group's worst finite reward, and +∞ as its best.

    Args:
        hard: the main reward, which also opens the gate.
        easy: a reward that counts only where the gate is open. It should be non-negative, since the gate zeroes it.
        config: the weights, the gate and the normalization.

    Returns:
        The advantages, through which no gradient passes.

    Example:
        >>> advantages = gdpo_advantages([[0, 2, 4, 6]], [[1, 2, 3, 4]], GDPOConfig(group_size=4))
        >>> [round(value, 4) for value in advantages[0].tolist()]
        [-1.1789, -0.7248, 0.5826, 1.3211]
    """
    hard, easy = jnp.asarray(hard, jnp.float32), jnp.asarray(easy, jnp.float32)
    if hard.ndim != 2 or hard.shape != easy.shape or not hard.size:
        raise Error(f"hard and easy must have one shape (batch, group), not {hard.shape} and {easy.shape}")
    report_unused(config)
    easy = jnp.where(passes_gate(hard, config.hard_gate), _harmless(easy), 0)
    hard, epsilon = _harmless(hard), config.norm_epsilon
    if not config.decoupled:
        return _normalize(config.hard_weight * hard + config.easy_weight * easy, -1, epsilon)
    mixed = config.hard_weight * _normalize(hard, -1, epsilon) + config.easy_weight * _normalize(easy, -1, epsilon)
    return _normalize(mixed, None, epsilon)


def _ratio(new: Float[ArrayLike, "*rollouts"], old: Float[ArrayLike, "*rollouts"]) -> Float[Array, "*rollouts"]:
    change = jnp.asarray(new, jnp.float32) - jax.lax.stop_gradient(jnp.asarray(old, jnp.float32))
    return jnp.exp(jnp.clip(jnp.where(jnp.isnan(change), 0, change), -20, 20))


def gdpo_loss(
    log_prob: Float[ArrayLike, "*rollouts"],
    old_log_prob: Float[ArrayLike, "*rollouts"],
    advantages: Float[ArrayLike, "*rollouts"],
    config: GDPOConfig,
) -> Float[Array, ""]:
    """The clipped policy loss, −policy_weight · mean(min(r · A, clip(r, 1 − ε, 1 + ε) · A)).

    r is exp(log_prob − old_log_prob) and ε is `policy_clip_range`. With ε = 0 the mean is of log_prob · A.

    Args:
        log_prob: of each rollout under the current policy. It must score a detached action, or its gradient is zero.
        old_log_prob: of the same actions, under the policy that drew them.
        advantages: A, from `gdpo_advantages`.
        config: gives `policy_weight` and `policy_clip_range`.

    Returns:
        A scalar to minimize, whose gradient reaches `log_prob` alone.

    Example:
        >>> round(float(gdpo_loss(0.3, 0.0, 1.0, GDPOConfig())), 4)
        -1.2
    """
    advantages, reach = jax.lax.stop_gradient(jnp.asarray(advantages, jnp.float32)), config.policy_clip_range
    if reach == 0:
        log_prob = jnp.asarray(log_prob, jnp.float32)
        return -config.policy_weight * jnp.mean(jnp.where(jnp.isfinite(log_prob), log_prob, 0) * advantages)
    ratio = _ratio(log_prob, old_log_prob)
    return (
        -config.policy_weight
        * jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - reach, 1 + reach) * advantages).mean()
    )


def _correlation(hard: Float[Array, "B G"], easy: Float[Array, "B G"]) -> Float[Array, ""]:
    """Within groups, since only differences there make an advantage; the mean of those in which both vary."""
    products = _normalize(_harmless(hard), -1, 0) * _normalize(_harmless(easy), -1, 0)
    return products.mean(-1).sum() / jnp.maximum(products.any(-1).sum(), 1)


def policy_metrics(
    hard: Float[Array, "B G"],
    easy: Float[Array, "B G"],
    *,
    advantages: Float[Array, "B G"],
    log_prob: Float[Array, "B G"],
    old_log_prob: Float[Array, "B G"],
    config: GDPOConfig,
) -> Mapping[str, Float[Array, ""]]:
    return {
        "hard_reward": hard.mean(),
        "easy_reward": easy.mean(),
        "reward_correlation": _correlation(hard, easy),
        "gate_pass_rate": passes_gate(hard, config.hard_gate).mean(),
        "advantage_size": jnp.abs(advantages).mean(),
        "advantage_spread": advantages.std(),
        "log_prob": log_prob.mean(),
        "ratio_clip_rate": jnp.mean(jnp.abs(_ratio(log_prob, old_log_prob) - 1) > (config.policy_clip_range or np.inf)),
    }
