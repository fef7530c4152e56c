import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.layer import dropout, positions
from tests.helpers import assert_close


def test_dropout_bits_are_unbiased_and_uncorrelated():
    def bits(key, layer):
        noise = dropout.make_seeds(jax.random.key(key), jnp.arange(8), jnp.tile(jnp.arange(128), (8, 1)), 2, 256)
        noise = dropout.for_layer(noise, layer)
        return np.asarray(dropout.keep_factor(noise.tokens[..., None, None], noise.neurons, 0.25))

    base = bits(0, 0)
    assert set(np.unique(base)) == {0, np.float32(4 / 3)}
    assert base.mean() == pytest.approx(1, abs=0.004)
    for other in [bits(1, 0), bits(0, 1), *(np.roll(base, 1, axis) for axis in range(4))]:
        assert abs(np.corrcoef(base.ravel(), other.ravel())[0, 1]) < 0.007


def test_rotation_angles_stay_exact():
    frequencies = positions.default_frequencies(positions.SCHEMES["rope"], 64)
    times = np.array([[10, 10_000_000, 2_000_000_000]])
    exact = 2 * np.pi * (times[..., None] * np.asarray(frequencies, np.longdouble) % 1).astype(float)
    rotation = positions.make_rotation(jnp.array(times), frequencies)
    np.testing.assert_allclose(rotation, [np.cos(exact), np.sin(exact)], atol=2e-6)


def test_default_slopes_are_burn_dragons():
    np.testing.assert_allclose(positions.default_slopes(4), [1, 0.840896, 0.707107, 0.594604], rtol=1e-5)


@pytest.mark.parametrize(("attention", "tokens"), [("row_l1", 5), ("row_l1", 40), ("softmax", 5)])
def test_bidirectional_attention_follows_its_formula_on_both_paths(attention, tokens):
    v = jax.random.normal(jax.random.key(0), (2, tokens, 8))
    layers = [bdh.BDHLayer(n_embd=8, n_head=2, attention=attention, fused_kernels=fused) for fused in (False, True)]
    variables = jax.tree.map(lambda w: 15 * w, jax.jit(layers[0].init)(jax.random.key(1), v))

    def norm(a):
        return (a - a.mean(-1, keepdims=True)) / jnp.sqrt(a.var(-1, keepdims=True) + 1e-5)

    def formula(variables, v):
        w = variables["params"]
        x = jax.nn.relu(v[:, None] @ w["encoder"])
        scores = x @ x.mT / 4
        scores = jax.nn.softmax(scores) if attention == "softmax" else scores / (scores.sum(-1, keepdims=True) + 1e-6)
        y = jax.nn.relu(norm(scores @ v[:, None]) @ w["encoder_v"]) * x
        return norm(v + norm((y @ w["decoder"]).sum(1))), None

    def result(apply):
        return jax.jit(jax.value_and_grad(lambda *both: jnp.sin(apply(*both)[0]).sum(), (0, 1)))(variables, v)

    expected = result(formula)
    for layer in layers:
        assert_close(result(layer.apply), expected)


def test_wrong_shapes_are_named():
    model = bdh.BDH(bdh.BDHConfig(vocab_size=9, n_layer=1, n_embd=8, mlp_internal_dim_multiplier=2))
    tokens = np.zeros((2, 3), int)
    variables = jax.jit(model.init)(jax.random.key(0), tokens)
    with pytest.raises(bdh.Error, match="tokens must be integers of shape"):
        model.apply(variables, tokens[0])
    with pytest.raises(bdh.Error, match=r"state.rho has shape \(3,"):
        model.apply(variables, tokens, model.initial_state(3))
    with pytest.raises(bdh.Error, match="mask has shape"):
        model.apply(variables, tokens, mask=np.ones(3, bool))
    with pytest.raises(bdh.Error, match="turns them in pairs"):
        bdh.BDHConfig(n_embd=12, n_head=4, mlp_internal_dim_multiplier=1)
