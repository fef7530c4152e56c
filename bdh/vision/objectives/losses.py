"""The objectives' formulas, as pure functions of features."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bdh.config import NON_NEGATIVE, POSITIVE, Options, option
from bdh.errors import Error
from bdh.layer.kernels import layer_norm
from bdh.vision.encoder import Features

_KNOTS = 17


@dataclasses.dataclass(frozen=True)
class DistillLossConfig(Options):
    prefix = "mode.loss."

    patch_mse_weight: float = option(1.0, "Squared error of layer-normed patch tokens.", NON_NEGATIVE)
    cls_mse_weight: float = option(0.0, "The same on the summary.", NON_NEGATIVE)
    cls_cosine_weight: float = option(1.0, "1 − cosine on the summary.", NON_NEGATIVE)
    rel_weight: float = option(0.0, "KL divergence of the similarities among patch tokens.", NON_NEGATIVE)
    rel_tau: float = option(0.07, "Their temperature.", POSITIVE)
    rel_sample_tokens: int | None = option(None, "How many tokens that term draws; all by default.", POSITIVE)

    def validate(self) -> None:
        if not any(self.weights.values()):
            raise Error("mode.loss needs at least one weight above 0")

    @property
    def weights(self) -> dict[str, float]:
        return {term: getattr(self, f"{term}_weight") for term in ("patch_mse", "cls_mse", "cls_cosine", "rel")}


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-12)


def cosine_distance(a: Array, b: Array) -> Array:
    return 1 - jnp.sum(_unit(a) * _unit(b), -1)


def distill_terms(student: Features, teacher: Features, key: Array, config: DistillLossConfig) -> dict[str, Array]:
    """The terms whose weight is not zero, unweighted."""

    def normed_mse(s: Array, t: Array) -> Array:
        return jnp.mean(jnp.square(layer_norm(s) - layer_norm(t)))

    def relations(patches: Array) -> Array:
        tokens = patches.reshape(len(patches), -1, patches.shape[-1])
        tokens = _unit(tokens[:, jax.random.permutation(key, tokens.shape[1])[: config.rel_sample_tokens]])
        return jax.nn.log_softmax(tokens @ tokens.mT / config.rel_tau)

    def divergence(s: Array, t: Array) -> Array:
        return jnp.sum(jnp.exp(t) * (t - s), -1).mean()

    terms = {
        "patch_mse": lambda: normed_mse(student.patches, teacher.patches),
        "cls_mse": lambda: normed_mse(student.summary, teacher.summary),
        "cls_cosine": lambda: 1 - jnp.sum(_unit(student.summary) * _unit(teacher.summary), -1).mean(),
        "rel": lambda: divergence(relations(student.patches), relations(teacher.patches)),
    }
    return {name: term() for name, term in terms.items() if config.weights[name]}


def sigreg(z: Array, key: Array, directions: int) -> Array:
    """How far z (B, V, k) is from a standard normal: the Epps–Pulley statistic along random directions."""
    t = np.linspace(0, 3, _KNOTS, dtype=np.float32)
    target = np.exp(-(t**2) / 2)
    weights = target * np.where((t == 0) | (t == 3), 1, 2) * t[1]
    u = jnp.einsum("bvk,ak->bva", z, _unit(jax.random.normal(key, (directions, z.shape[-1]))), precision="highest")
    # The knots are evenly spaced, so each e^(i·t·u) is the one before it times e^(i·t₁·u).
    step_cos, step_sin = jnp.cos(t[1] * u), jnp.sin(t[1] * u)
    cos, sin, total = step_cos, step_sin, jnp.zeros(())
    for knot in range(1, _KNOTS):  # at t = 0 the error is zero
        total += weights[knot] * jnp.mean(jnp.square(cos.mean(0) - target[knot]) + jnp.square(sin.mean(0)))
        cos, sin = cos * step_cos - sin * step_sin, sin * step_cos + cos * step_sin
    return len(z) * total


def lejepa_loss(z: Array, key: Array, weight: float, directions: int) -> tuple[Array, dict[str, Array]]:
    """(1 − λ)·invariance + λ·SIGReg for the projected views z (B, V, k) (arXiv 2511.08544)."""
    invariance, regularizer = jnp.square(z - z.mean(1, keepdims=True)).mean(), sigreg(z, key, directions)
    metrics = {"invariance": invariance, "sigreg": regularizer, "embedding_std": z.std(0).mean()}
    return (1 - weight) * invariance + weight * regularizer, metrics


def masked_mse(guess: Array, truth: Array, mask: Array) -> Array:
    """The mean over images of the squared error where mask (B, H, W, 1) holds."""
    errors = jnp.where(mask, jnp.square(guess - truth), 0).mean(-1).sum((1, 2))
    return jnp.mean(errors / jnp.maximum(mask.sum((1, 2, 3)), 1))
