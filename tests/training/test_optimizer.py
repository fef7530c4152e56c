import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bdh
from bdh.training.zclip import zclip
from tests.helpers import assert_close

SCHEDULES = [
    ({"type": "constant"}, lambda t: 0.5),
    ({"type": "constant", "initial_lr": 0.2}, lambda t: 0.2),
    ({"type": "cosine"}, lambda t: 0.25 * (1 + math.cos(math.pi * min(t, 40) / 40))),
    ({"type": "cosine", "min_lr": 0.1, "num_iters": 8}, lambda t: 0.1 + 0.2 * (1 + math.cos(math.pi * min(t, 8) / 8))),
    ({"type": "cosine", "num_iters": 8, "restart": True}, lambda t: 0.25 * (1 + math.cos(math.pi * (t % 9) / 8))),
    ({"type": "linear", "final_lr": 0.1, "num_iters": 20}, lambda t: 0.5 - 0.4 * min(t, 20) / 20),
    ({"type": "exponential", "gamma": 0.9}, lambda t: 0.5 * 0.9**t),
    ({"type": "step"}, lambda t: 0.5 * 0.1 ** (t // 40)),
    ({"type": "step", "gamma": 0.5, "step_size": 7}, lambda t: 0.5 * 0.5 ** (t // 7)),
]


def rates(table):
    schedule = bdh.make_schedule({"learning_rate": 0.5, "lr_schedule": table}, total_steps=40, model_size=16)
    assert float(schedule(3)) == pytest.approx(float(jax.jit(schedule)(3)))
    return schedule(np.arange(50))


@pytest.mark.parametrize(("table", "formula"), SCHEDULES)
@pytest.mark.parametrize("warmup", [None, 5])
def test_schedules_follow_their_formulas(table, formula, warmup):
    expected = [formula(t) * min(1, (t + 1) / (warmup or 1)) for t in range(50)]
    np.testing.assert_allclose(rates({**table, "warmup_steps": warmup}), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("table", "warmup", "size"), [({}, 40, 16), ({"warmup_steps": 6, "model_size": 4}, 6, 4)])
def test_noam(table, warmup, size):
    expected = [0.5 * size**-0.5 * min((t + 1) ** -0.5, (t + 1) * warmup**-1.5) for t in range(50)]
    np.testing.assert_allclose(rates({"type": "noam", **table}), expected, rtol=1e-5)


def test_a_gamma_near_one_keeps_its_precision():
    schedule = bdh.make_schedule({"learning_rate": 1, "lr_schedule": {"type": "exponential", "gamma": 0.9999999}}, 10)
    assert float(schedule(10_000_000)) == pytest.approx(math.exp(-1), rel=1e-5)


def random_tree(seed):
    rng = np.random.default_rng(seed)
    shapes = {"embed": (5, 4), "encoder": (2, 4, 6), "encoder_v": (2, 4, 6), "decoder": (12, 4)}
    return {name: jnp.asarray(rng.normal(size=shape), jnp.float32) for name, shape in shapes.items()}


def descend(tx, steps=3):
    params = random_tree(0)
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(steps):
        updates, state = update(jax.tree.map(lambda g: g * 3**step, random_tree(step + 1)), state, params)  # noqa: B023
        params = optax.apply_updates(params, updates)
    return updates


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        ({}, optax.identity()),
        ({"grad_clip_norm": 2}, optax.clip_by_global_norm(2)),
        ({"grad_clip_value": 0.3}, optax.clip(0.3)),
    ],
)
def test_the_chain_is_a_clip_and_then_adamw(clip, expected):
    options = {"learning_rate": 0.1, "weight_decay": 0.2, "b1": 0.8, "b2": 0.9, "eps": 1e-3}
    assert_close(
        descend(bdh.make_optimizer(options | clip, 10)), descend(optax.chain(expected, optax.adamw(**options)))
    )


@pytest.mark.parametrize("labelled", [True, False])
def test_muon_orthogonalizes_the_matrices_whatever_their_names_and_leaves_the_rest_to_adamw(labelled):
    options, shapes = {"learning_rate": 1.0, "weight_decay": 0}, jax.tree.map(np.shape, random_tree(0))
    matrices = ["encoder", "decoder"] if labelled else [name for name, shape in shapes.items() if len(shape) == 3]
    labels = {name: "matrix" if name in matrices else "default" for name in shapes} if labelled else None
    muon = descend(bdh.make_optimizer({**options, "type": "muon"}, 10, labels=labels), 1)
    adamw = descend(bdh.make_optimizer(options, 10), 1)
    assert 0 < len(matrices) < len(shapes)
    for name in shapes.keys() - matrices:
        np.testing.assert_array_equal(muon[name], adamw[name])
    for name in matrices:
        values = np.linalg.svd(muon[name], compute_uv=False) / (0.2 * max(muon[name].shape) ** 0.5)
        assert values.min() > 0.6
        assert values.max() < 1.25


def test_zclip_shrinks_a_spike_and_nothing_else():
    tx, norms = zclip(), np.random.default_rng(0).uniform(0.9, 1.1, 25)
    state, update = tx.init(None), jax.jit(tx.update)
    for norm in norms:
        passed, state = update(jnp.array([norm]), state)
        assert passed[0] == pytest.approx(norm)
    assert update(jnp.array([1.05]), state)[0][0] == pytest.approx(1.05)
    clipped, state = update(jnp.array([50.0]), state)
    expected = norms.mean() + norms.std() * 2.5**2 / ((50 - norms.mean()) / norms.std())
    assert clipped[0] == pytest.approx(expected, rel=1e-5)
    assert state.mean == pytest.approx(0.97 * norms.mean() + 0.03 * expected, rel=1e-5)


@pytest.mark.parametrize(
    ("key", "bound", "bad"),
    [
        ("learning_rate", "> 0", 0),
        ("weight_decay", ">= 0", -1),
        ("grad_clip_norm", "> 0", 0),
        ("grad_clip_value", "> 0", -1),
    ],
)
def test_checks_have_their_exact_messages(key, bound, bad):
    for value in (bad, math.nan, math.inf):
        with pytest.raises(bdh.Error, match=f"^optimizer.{key} must be {bound}$"):
            bdh.make_optimizer({key: value}, 10)
