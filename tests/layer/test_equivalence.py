"""One function, however it is evaluated: by autodiff, tuned, token by token, or in any split."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.layer import planning
from bdh.layer.context import Plan
from tests.helpers import assert_close

SCHEMES = ["rope", "alibi", "rope_alibi", "pope"]
ROWS, LENGTH, VOCABULARY = 2, 23, 11
PLANS = [(4, False, True), (8, False, False), (4, True, True)]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)
each_path = pytest.mark.parametrize("fused", [False, True], ids=["autodiff", "tuned"])


def make(scheme, **changes):
    options = {"n_layer": 2, "n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 3, "block_size": 8}
    options |= {"relu_threshold": 0.05, "dropout": 0.25, "alibi_slopes": (0.7, 0.05)}
    return bdh.BDH(bdh.BDHConfig(vocab_size=VOCABULARY, rotary_embedding=scheme, **options | changes))


@functools.cache
def inputs(scheme, seed=0):
    rng = np.random.default_rng([seed, SCHEMES.index(scheme)])
    tokens = rng.integers(VOCABULARY, size=(ROWS, LENGTH))
    variables = jax.jit(make(scheme).init)(jax.random.key(seed), tokens)
    return {**variables, "params": jax.tree.map(lambda w: 15 * w, variables["params"])}, tokens


@functools.cache
def applied(model):
    return jax.jit(model.apply, static_argnames="train")


def reference(config, variables, tokens):
    """The recurrence for one row, in float64, sharing no code with the product."""
    params = jax.tree.map(lambda w: np.asarray(w, np.float64), variables["params"])
    encoder, encoder_v, decoder = (params["layer"][name] for name in ("encoder", "encoder_v", "decoder"))
    scheme, n = config.rotary_embedding, encoder.shape[-1]

    def norm(v):
        return (v - v.mean()) / np.sqrt(v.var() + 1e-5)

    def key(x, t):
        if scheme == "alibi":
            return x
        if scheme == "pope":
            return (np.log1p(np.exp(x)) * np.exp(1j * t * 65536.0 ** (-np.arange(n) / n))).view(np.float64)
        return (x.view(np.complex128) * np.exp(1j * t * 65536.0 ** (-np.arange(0, n, 2) / n))).view(np.float64)

    rho = np.zeros((config.n_layer, config.n_head, n * (1 + (scheme == "pope")), config.n_embd))
    logits = []
    for t, token in enumerate(tokens):
        v = norm(params["embed"][token])
        for layer in range(config.n_layer):
            update = 0
            for h in range(config.n_head):
                x = np.maximum(v @ encoder[h] - config.relu_threshold, 0)
                a = key(x, t) @ rho[layer, h]
                gamma = np.exp(-config.alibi_slopes[h]) if "alibi" in scheme else 1
                rho[layer, h] = gamma * (rho[layer, h] + np.outer(key(x, t), v))
                update += (np.maximum(norm(a) @ encoder_v[h] - config.relu_threshold, 0) * x) @ decoder[h]
            v = norm(v + norm(update))
        logits.append(v @ params["lm_head"])
    return np.array(logits), rho


@each_scheme
@each_path
def test_the_model_computes_the_recurrence(scheme, fused):
    model = make(scheme, fused_kernels=fused)
    for seed in range(3):
        variables, tokens = inputs(scheme, seed)
        logits, state = applied(model)(variables, tokens)
        for row in range(ROWS):
            assert_close((logits[row], state.rho[row]), reference(model.config, variables, tokens[row]))
        assert state.position.tolist() == [LENGTH] * ROWS


def outputs_and_gradients(model, variables, tokens, cuts=(), stepwise=False, **flags):
    """With dropout on, and a loss that reads every logit and the final state."""
    options = {"train": True, "rngs": {"dropout": jax.random.key(5)}}

    def loss(params):
        def read(state, span):
            tokens, flags = span
            return model.apply({**variables, "params": params}, tokens, state, **flags, **options)[::-1]

        if stepwise:
            columns = jax.tree.map(lambda array: array.T[..., None], (tokens, flags))
            state, logits = jax.lax.scan(read, model.initial_state(len(tokens)), columns)
            logits = logits[:, :, 0].swapaxes(0, 1)
        else:
            state, parts = None, []
            for start, stop in itertools.pairwise([0, *cuts, LENGTH]):
                state, part = read(state, jax.tree.map(lambda array: array[:, start:stop], (tokens, flags)))  # noqa: B023
                parts.append(part)
            logits = jnp.concatenate(parts, 1)
        return jnp.sin(logits).mean() + 0.01 * jnp.square(state.rho).mean(), (logits, state)

    return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])


@functools.cache
def general_result(scheme):
    return outputs_and_gradients(make(scheme, fused_kernels=False), *inputs(scheme))


@pytest.mark.thorough
@each_scheme
@pytest.mark.parametrize("way", ["unrolled chunks", "scanned chunks", "token by token", "split", "general split"])
def test_every_evaluation_gives_the_general_values_and_gradients(scheme, way):
    cuts = sorted(np.random.default_rng(SCHEMES.index(scheme)).choice(range(1, LENGTH), 2, replace=False))
    model = make(scheme, block_size=3 if way == "scanned chunks" else 8, fused_kernels=way != "general split")
    result = outputs_and_gradients(model, *inputs(scheme), cuts if "split" in way else (), way == "token by token")
    assert_close(result, general_result(scheme))


@pytest.mark.thorough
@each_scheme
@pytest.mark.parametrize("plan", [Plan(*fields) for fields in PLANS])
def test_other_plans_are_the_same_function(scheme, plan, monkeypatch):
    monkeypatch.setattr(planning, "make_plan", lambda *_: plan)
    assert_close(outputs_and_gradients(make(scheme), *inputs(scheme)), general_result(scheme))


@pytest.mark.thorough
@each_scheme
def test_a_row_alone_gives_what_it_gives_in_a_batch(scheme):
    variables, tokens = inputs(scheme)
    options = {"train": True, "rngs": {"dropout": jax.random.key(5)}, "rows": jnp.array([1])}
    alone = applied(make(scheme, block_size=4))(variables, tokens[1:], **options)
    assert_close(alone, jax.tree.map(lambda leaf: leaf[1:], general_result(scheme)[1]))


@each_scheme
@each_path
def test_no_token_affects_an_earlier_one(scheme, fused):
    variables, tokens = inputs(scheme)
    apply = applied(make(scheme, fused_kernels=fused))
    before, _ = apply(variables, tokens)
    for place in range(1, LENGTH):
        changed = tokens.copy()
        changed[:, place] = (changed[:, place] + 1) % VOCABULARY
        after, _ = apply(variables, changed)
        np.testing.assert_array_equal(after[:, :place], before[:, :place])
        assert not np.allclose(after[:, place], before[:, place])


@pytest.mark.thorough
@each_scheme
@each_path
def test_padding_is_skipped_and_a_reset_starts_afresh(scheme, fused):
    variables, tokens = inputs(scheme)
    model = make(scheme, fused_kernels=fused)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        mask, reset = rng.random(tokens.shape) < 0.7, rng.random(tokens.shape) < 0.12
        _, earlier = applied(model)(variables, tokens)
        logits, state = applied(model)(variables, np.where(mask, tokens, -100), earlier, mask=mask, reset=reset)
        for row in range(ROWS):
            real = np.concatenate([tokens[row], tokens[row][mask[row]]])
            documents = np.split(real, LENGTH + np.flatnonzero(reset[row][mask[row]]))
            expected = [reference(model.config, variables, document) for document in documents]
            assert_close(logits[row][mask[row]], np.concatenate([each for each, _ in expected])[LENGTH:])
            assert_close(state.rho[row], expected[-1][1])
            assert state.position[row] == len(documents[-1])


@pytest.mark.thorough
def test_gradients_agree_with_masks_and_resets():
    variables, tokens = inputs("rope_alibi")
    rng = np.random.default_rng(0)
    flags = {"mask": rng.random(tokens.shape) < 0.8, "reset": rng.random(tokens.shape) < 0.1}
    expected = outputs_and_gradients(make("rope_alibi", fused_kernels=False), variables, tokens, **flags)
    assert_close(outputs_and_gradients(make("rope_alibi", block_size=3), variables, tokens, **flags), expected)


@pytest.mark.thorough
@each_scheme
def test_positions_are_as_accurate_after_two_billion_tokens(scheme):
    variables, tokens = inputs(scheme)
    model = make(scheme)
    late = model.initial_state(ROWS)._replace(position=jnp.array([10_000_000, 2**31 - 5]))
    assert_close(applied(model)(variables, tokens, late)[0], applied(model)(variables, tokens)[0])


def test_steep_decay_does_not_overflow_in_a_long_chunk():
    variables, tokens = inputs("alibi")
    model = make("alibi", alibi_slopes=(30.0, 1.0), block_size=256)
    long = np.tile(tokens[:1], 13)
    assert_close(applied(model)(variables, long)[0][0], reference(model.config, variables, long[0])[0])


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(2, 1), (1, 3), (2, 2)])
@each_path
def test_a_mesh_changes_nothing(shape, fused):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    scheme = "pope" if shape == (1, 3) else "rope_alibi"
    (variables, tokens), expected = jax.device_get(inputs(scheme)), general_result(scheme)
    with jax.set_mesh(jax.sharding.Mesh(devices, ("data", "neuron"))):
        result = outputs_and_gradients(make(scheme, fused_kernels=fused), variables, tokens)
    assert not result[1][1].rho.sharding.is_fully_replicated
    assert_close(result, expected)


@pytest.mark.thorough
@each_path
def test_bfloat16_products_keep_float32_results_nearby(fused):
    result = outputs_and_gradients(make("rope", dtype="bfloat16", fused_kernels=fused), *inputs("rope"))
    gradients, (logits, state) = result
    assert {leaf.dtype.name for leaf in jax.tree.leaves((gradients, logits, state.rho))} == {"float32"}
    exact_gradients, (exact_logits, _) = general_result("rope")
    assert 1e-4 < np.abs(logits - exact_logits).mean() < 0.03
    for rounded, exact in zip(jax.tree.leaves(gradients), jax.tree.leaves(exact_gradients), strict=True):
        assert np.corrcoef(rounded.ravel(), exact.ravel())[0, 1] > 0.95


@pytest.mark.thorough
def test_training_needs_memory_linear_in_the_length():
    model = bdh.BDH(dataclasses.replace(make("rope").config, block_size=None, n_layer=1))
    variables, _ = inputs("rope")

    def work_space(length):
        gradient = jax.jit(jax.grad(lambda variables, tokens: model.apply(variables, tokens)[0].sum()))
        return gradient.lower(variables, np.zeros((1, length), np.int32)).compile().memory_analysis().temp_size_in_bytes

    assert work_space(20480) < 11 * work_space(2048)


@pytest.mark.thorough
def test_detached_attention_keeps_the_values_and_passes_no_gradient_back_in_time():
    variables, tokens = inputs("rope_alibi")
    plain, fused = (
        outputs_and_gradients(make("rope_alibi", detach_attention=True, fused_kernels=fused), variables, tokens)
        for fused in (False, True)
    )
    assert_close(fused, plain)
    assert_close(plain[1], general_result("rope_alibi")[1])

    model = make("rope_alibi", detach_attention=True)
    last = jax.jit(jax.grad(lambda all: model.apply(all, np.array([[1, 2, 3]]))[0][0, -1, 0]))(variables)
    assert np.flatnonzero(last["params"]["embed"].any(1)).tolist() == [3]
