import jax
import numpy as np
import pytest

import bdh
from bdh.training.gdpo import passes_gate

CONFIG = bdh.GDPOConfig(group_size=4)
advantages = jax.jit(bdh.gdpo_advantages, static_argnums=2)


def normalized(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-6)


def test_the_worked_examples():
    result = bdh.gdpo_advantages([[0, 2, 4, 6]], [[1, 2, 3, 4]], CONFIG)
    np.testing.assert_allclose(result, [[-1.1789, -0.7248, 0.5826, 1.3211]], atol=1e-4)
    assert bdh.gdpo_loss(0.3, 0.0, 1.0, CONFIG) == pytest.approx(-1.2)
    assert bdh.gdpo_loss(0.3, 0.0, -1.0, CONFIG) == pytest.approx(np.exp(0.3))
    assert bdh.gdpo_loss(0.3, 9.0, 2.0, bdh.GDPOConfig(policy_clip_range=0, policy_weight=0.5)) == pytest.approx(-0.3)
    assert jax.grad(bdh.gdpo_loss)(0.3, 0.0, 1.0, CONFIG) == 0  # the clip acts


@pytest.mark.parametrize(
    ("gate", "text", "bar"),
    [
        ({"type": "off"}, "off", lambda hard: -np.inf),
        ({"type": "fixed", "threshold": 0.25}, "fixed(threshold=0.2500)", lambda hard: 0.25),
        ({}, "percentile(quantile=0.500)", lambda hard: np.quantile(hard, 0.5, -1, keepdims=True)),
        ({"quantile": 0.3}, "percentile(quantile=0.300)", lambda hard: np.quantile(hard, 0.3, -1, keepdims=True)),
    ],
)
@pytest.mark.parametrize("scale", [0.002, 50])
def test_advantages_follow_the_formula(gate, text, bar, scale):
    hard, easy = scale * np.random.default_rng(0).integers(-3, 4, (2, 9, 5))  # with ties
    options = {"group_size": 5, "hard_weight": 0.5, "easy_weight": 2, "hard_gate": gate}
    config, gated = bdh.GDPOConfig(**options), np.where(hard >= bar(hard), easy, 0)
    assert str(config.hard_gate) == text
    np.testing.assert_array_equal(passes_gate(hard, config.hard_gate), hard >= bar(hard))
    expected = normalized(0.5 * normalized(hard) + 2 * normalized(gated), None)
    np.testing.assert_allclose(advantages(hard, easy, config), expected, atol=1e-4)
    summed = advantages(hard, easy, bdh.GDPOConfig(**options, decoupled=False))
    np.testing.assert_allclose(summed, normalized(0.5 * hard + 2 * gated), atol=1e-4)


@pytest.mark.parametrize("epsilon", [1e-6, 0])
def test_constant_non_finite_and_huge_rewards_stay_finite(epsilon):
    config = bdh.GDPOConfig(group_size=4, norm_epsilon=epsilon)
    nan, inf = np.nan, np.inf
    rewards = np.float32(
        [
            [0.1] * 4,
            [3e37] * 4,
            [nan] * 4,
            [inf, -inf, inf, nan],
            [nan, 1, 2, inf],
            [-3e38, 0, 1e29, 3e38],
            [0, 1e20, 2e20, 3e20],
        ]
    )
    result = np.asarray(advantages(rewards, np.abs(rewards), config))
    assert np.isfinite(result).all()
    assert np.abs(result[:4]).max() < 1e-5
    assert result[4, 0] == result[4, 1] < 0 < result[4, 2] == result[4, 3]
    assert (np.diff(result[6]) > 0).all()

    def loss(log_prob, rewards):
        return bdh.gdpo_loss(log_prob, rewards[::-1], bdh.gdpo_advantages(rewards, rewards, config), config)

    value, (by_policy, by_reward) = jax.jit(jax.value_and_grad(loss, (0, 1)))(rewards, rewards)
    assert np.isfinite(value)
    assert np.isfinite(by_policy).all()
    assert not by_reward.any()


def test_a_group_of_one_warns_and_wrong_shapes_are_refused(capsys):
    config = bdh.GDPOConfig(enabled=True)
    assert "group_size of 1" in capsys.readouterr().err
    assert not advantages(np.float32([[1], [5]]), np.float32([[2], [3]]), config).any()
    with pytest.raises(bdh.Error, match=r"\(batch, group\)"):
        bdh.gdpo_advantages([1, 2], [1, 2], CONFIG)
