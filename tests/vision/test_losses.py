import jax
import numpy as np
import pytest
from scipy import special

from bdh.vision import probes
from bdh.vision.encoder import Features
from bdh.vision.objectives import losses

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
sigreg = jax.jit(losses.sigreg, static_argnums=2)


def test_sigreg_has_its_known_values():
    assert sigreg(RNG.standard_normal((256, 8, 64), np.float32), KEY, 256) == pytest.approx(1.05, abs=0.1)
    assert sigreg(np.zeros((256, 8, 64), np.float32), KEY, 256) == pytest.approx(0.402 * 256, rel=2e-3)


def test_lejepa_follows_its_formula():
    z = 3 * RNG.standard_normal((20, 3, 1), np.float32)  # in one dimension every direction is ±1
    t = 3 * np.arange(17) / 16
    target, waves = np.exp(-(t**2) / 2), np.exp(1j * z * t).mean(0)
    expected = 20 * (np.abs(waves - target) ** 2 @ (target * np.r_[3, [6] * 15, 3] / 16)).mean()
    loss, metrics = jax.jit(losses.lejepa_loss, static_argnums=3)(z, KEY, 0.02, 4)
    assert metrics["sigreg"] == pytest.approx(expected, rel=1e-4)
    assert loss == pytest.approx(0.98 * z.var(1).mean() + 0.02 * expected, rel=1e-4)


def test_distillation_terms_follow_their_formulas():
    student, teacher = (Features(RNG.normal(1, 2, (3, 6)), RNG.normal(1, 2, (3, 4, 6))) for _ in range(2))

    def normed(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    s, t = (special.softmax(unit(x) @ unit(x).swapaxes(1, 2) / 0.5, -1) for x in (student.patches, teacher.patches))
    expected = {
        "patch_mse": np.mean((normed(student.patches) - normed(teacher.patches)) ** 2),
        "cls_mse": np.mean((normed(student.summary) - normed(teacher.summary)) ** 2),
        "cls_cosine": 1 - (unit(student.summary) * unit(teacher.summary)).sum(-1).mean(),
        "rel": special.rel_entr(t, s).sum(-1).mean(),
    }
    config = losses.DistillLossConfig(cls_mse_weight=1, rel_weight=1, rel_tau=0.5)
    terms = jax.jit(losses.distill_terms, static_argnums=3)(student, teacher, KEY, config)
    assert jax.tree.map(float, terms) == pytest.approx(expected, rel=1e-4)


def test_probes_find_classes_that_are_there_and_none_that_are_not():
    def split(count, separation):
        labels = np.arange(count) % 3
        return probes.Labelled(
            (separation * np.eye(8)[labels] + RNG.normal(50, 1, (count, 8))).astype(np.float32), labels
        )

    for accuracy in (probes.ridge_accuracy, probes.knn_accuracy):
        assert accuracy(split(300, 8), split(300, 8)) > 0.98
        assert accuracy(split(300, 0), split(300, 0)) < 0.45
    assert probes.effective_rank(split(300, 0).features) > 7.9
    assert probes.effective_rank(np.outer(RNG.random(50), RNG.random(8))) < 1.01
