import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.language.stepping import BURST, make_stepper
from bdh.layer.shortcuts import burst, sparse
from tests.helpers import assert_close


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("scheme", "rows", "skip", "dtype", "shifted"),
    [
        *[(scheme, 2, False, "float32", 0) for scheme in ("rope", "alibi", "rope_alibi", "pope")],
        *[(scheme, 1, True, "float32", 0) for scheme in ("rope", "alibi", "rope_alibi", "pope")],
        ("rope_alibi", 2, False, "bfloat16", 0),
        ("rope_alibi", 2, False, "float32", 1),
        ("pope", 1, True, "float32", 2),
    ],
)
def test_bursts_give_a_plain_calls_logits_and_state(scheme, rows, skip, dtype, shifted, monkeypatch):
    monkeypatch.setattr(burst, "_SKIP_FROM", 0 if skip else 1 << 30)
    monkeypatch.setattr(sparse, "_TILE", 5)
    shape = {"vocab_size": 11, "n_layer": 2, "n_embd": 16, "n_head": 2, "mlp_internal_dim_multiplier": 3}
    options = {**shape, "rotary_embedding": scheme, "relu_threshold": 0.01, "shifted_heads": shifted}
    general = bdh.BDH(bdh.BDHConfig(**options, fused_kernels=False))
    text = np.random.default_rng(0).integers(11, size=(rows, 7 + BURST + 5))
    variables = jax.jit(general.init)(jax.random.key(0), text)
    expected, after = jax.jit(general.apply)(variables, text)
    _, state = jax.jit(general.apply)(variables, text[:, :7])

    stepper, seen = make_stepper(bdh.BDH(bdh.BDHConfig(**options, dtype=dtype))), []

    @jax.jit
    def follow_text(weights, state, first, count):
        def pick(index, logits):
            jax.debug.callback(seen.append, logits, ordered=True)
            return jnp.take(text, first + index + 1, 1, mode="clip")

        return stepper.burst(weights, state, jnp.asarray(text)[:, first], count, pick)[0]

    for first, count in [(7, 5), (12, BURST)]:
        state = follow_text(stepper.arrange(variables, rows), state, first, count)
    jax.effects_barrier()
    assert_close((np.stack(seen, 1), state), (expected[:, 7:], after), 1e-4 if dtype == "float32" else 0.05)


@pytest.mark.parametrize("vector", [np.zeros(300), np.ones(300), np.eye(300)[-1], -np.eye(300)[0]])
def test_skipping_is_exact_when_no_neuron_or_every_neuron_fires(vector):
    matrix = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    vectors = jnp.asarray(vector[None], jnp.float32)
    weighted = sparse.weighted_rows(vectors, jnp.asarray(matrix)[None, None], 0, jnp.float32)
    np.testing.assert_allclose(weighted[0], vector @ matrix, atol=1e-4)
    products = sparse.row_products(jnp.ones((1, 4)), jnp.asarray(matrix)[None], vectors, jnp.float32)
    np.testing.assert_allclose(products[0], (vector != 0) * matrix.sum(1), atol=1e-5)
