"""The built-in memory rules, decays and activations, against a recurrence that shares no code with them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.layer import planning
from bdh.layer.chips import Chip
from bdh.layer.context import Plan
from tests.helpers import assert_close
from tests.numpy_bdh import layer_norm, rope_matrix

pytestmark = pytest.mark.thorough

TOKENS = np.random.default_rng(0).integers(11, size=(2, 21))
MASK = np.random.default_rng(1).random(TOKENS.shape) < 0.75
RESET = MASK & (np.random.default_rng(2).random(TOKENS.shape) < 0.15)

VARIANTS = {
    "delta": {"memory": "delta", "rotary_embedding": "rope_alibi"},
    "learned": {"decay": "learned", "rotary_embedding": "rope", "activation": "gelu"},
    "gated": {"decay": "gated", "rotary_embedding": "alibi", "activation": "identity"},
    "delta learned": {"memory": "delta", "decay": "learned", "rotary_embedding": "pope", "share_weights": False},
    "delta gated": {"memory": "delta", "decay": "gated", "rotary_embedding": "rope", "activation": "top_k", "top_k": 5},
    "unshared": {"share_weights": False, "rotary_embedding": "alibi", "activation": "top_k", "top_k": 3},
    "shifted": {"shifted_heads": 1, "rotary_embedding": "rope_alibi"},
    "shifted delta": {"shifted_heads": 1, "memory": "delta", "decay": "gated", "rotary_embedding": "alibi"},
    "all shifted": {"shifted_heads": 2, "decay": "learned", "rotary_embedding": "pope"},
}
each_variant = pytest.mark.parametrize("name", VARIANTS)


def make(name, **changes):
    options = {"n_layer": 2, "n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 3, "block_size": 6}
    options |= {"relu_threshold": 0.05, "dropout": 0.25, "alibi_slopes": (0.7, 0.05)}
    return bdh.BDH(bdh.BDHConfig(vocab_size=11, **options | VARIANTS[name] | changes))


@functools.cache
def variables_of(name):
    """With every parameter moved, so that gates depend on the input and rates differ among neurons."""
    variables, rng = jax.jit(make(name).init)(jax.random.key(0), TOKENS[:1, :1]), np.random.default_rng(0)
    moved = jax.tree.map(lambda w: np.float32(w + 0.3 * rng.standard_normal(w.shape)), variables["params"])
    return {**jax.device_get(variables), "params": moved}


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def reference(config, params, tokens):
    """One document in float64, in the notation of the delta rule's papers: S maps keys to values."""
    params, n = jax.tree.map(lambda w: np.asarray(w, float), params), config.neurons
    scheme = config.rotary_embedding

    def activation(z):
        if config.activation == "gelu":
            return z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
        if config.activation == "top_k":
            return np.maximum(z, 0) * np.isin(np.arange(n), np.argsort(z)[-config.top_k :])
        return z if config.activation == "identity" else np.maximum(z, 0)

    def key(x, t):
        if scheme == "pope":
            return (np.log1p(np.exp(x)) * np.exp(1j * t * 65536.0 ** (-np.arange(n) / n))).view(float)
        return x if scheme == "alibi" else rope_matrix(t, n) @ x

    states, logits = np.zeros((config.n_layer, config.n_head, config.n_embd, len(key(np.ones(n), 0)))), []
    previous = np.zeros_like(states[:, :, 0])
    for t, token in enumerate(tokens):
        v = layer_norm(params["embed"][token])
        for layer, by_head in enumerate(states):
            w, update = params["layer"] if config.share_weights else params["layer"][f"layer_{layer}"], 0
            for h, s in enumerate(by_head):
                x = activation(v @ w["encoder"][h] - config.relu_threshold)
                q = key(x, t)
                q = k = q / np.sqrt(q @ q + 1e-6) if config.memory == "delta" else q
                if h >= config.n_head - config.shifted_heads:
                    k, previous[layer, h] = previous[layer, h].copy(), q
                if config.decay == "gated":
                    s *= sigmoid(-v @ w["memory"]["decay"]["kernel"][h] - w["memory"]["decay"]["bias"][h])
                if config.memory == "delta":
                    a, beta = s @ q, sigmoid(v @ w["memory"]["beta_kernel"][h] + w["memory"]["beta_bias"][h])
                    s[:] = s @ (np.eye(len(k)) - beta * np.outer(k, k)) + beta * np.outer(v, k)
                else:
                    a = s @ q
                    s += np.outer(v, k)
                if config.decay == "learned":
                    rates = 4 * sigmoid(w["memory"]["decay"]["logits"][h])
                    s *= np.exp(-rates.repeat(len(k) // len(rates)))
                elif config.decay == "fixed" and "alibi" in scheme:
                    s *= np.exp(-config.alibi_slopes[h])
                update += (activation(layer_norm(a) @ w["encoder_v"][h] - config.relu_threshold) * x) @ w["decoder"][h]
            v = layer_norm(v + layer_norm(update))
        logits.append(v @ params["lm_head"])
    return np.array(logits), states.swapaxes(-1, -2)


@each_variant
def test_a_variant_computes_its_recurrence_with_state_padding_and_resets(name):
    model, variables = make(name), variables_of(name)
    apply, everything = jax.jit(model.apply), np.ones_like(MASK)
    first, earlier = apply(variables, TOKENS, model.initial_state(2), mask=everything, reset=~everything)
    logits, state = apply(variables, TOKENS, earlier, mask=MASK, reset=RESET)
    for row, tokens in enumerate(TOKENS):
        documents = np.split(np.append(tokens, tokens[MASK[row]]), len(tokens) + np.flatnonzero(RESET[row][MASK[row]]))
        expected = [reference(model.config, variables["params"], document) for document in documents]
        assert len(documents) > 1
        assert_close(np.concatenate([first[row], logits[row][MASK[row]]]), np.vstack([each for each, _ in expected]))
        assert_close(state.rho[row], expected[-1][1])


def results(model, variables):
    def loss(params):
        options = {"reset": RESET, "train": True, "rngs": {"dropout": jax.random.key(5)}}
        logits, state = model.apply({**variables, "params": params}, TOKENS, **options)
        return jnp.sin(logits).mean() + 0.01 * jnp.square(state.rho).mean(), (logits, state)

    return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])


@functools.cache
def general_results(name):
    return results(make(name, fused_kernels=False, block_size=32), variables_of(name))


@each_variant
def test_the_hand_written_gradients_are_autodiffs(name):
    assert_close(results(make(name), variables_of(name)), general_results(name), 3e-4)


@pytest.mark.parametrize(("name", "fused"), [("delta learned", False), ("delta learned", True), ("shifted", True)])
def test_layers_and_heads_may_loop_and_recompute(name, fused, monkeypatch):
    monkeypatch.setattr(planning, "make_plan", lambda *_: Plan(chunk=32, for_cpu=fused, recompute=True))
    assert_close(results(make(name, fused_kernels=fused), variables_of(name)), general_results(name), 3e-4)


@pytest.mark.parametrize(
    ("name", "shape"), [("learned", (2, 2)), ("gated", (1, 2)), ("delta gated", (2, 1)), ("shifted", (2, 2))]
)
def test_a_mesh_changes_nothing(name, shape):
    expected = general_results(name)
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("data", "neuron"))):
        actual = results(make(name), variables_of(name))
    assert not actual[1][1].rho.sharding.is_fully_replicated
    assert_close(actual, expected, 3e-4)


@pytest.mark.parametrize("memory", ["hebbian", "delta"])
@pytest.mark.parametrize("decay", ["fixed", "learned", "gated"])
def test_every_chunk_agrees_with_its_step(memory, decay):
    bdh.testing.check_memory(memory, decay=decay, rotary_embedding="rope_alibi", length=40 if decay == "learned" else 7)


@pytest.mark.parametrize("memory", ["hebbian", "delta"])
def test_with_shifted_keys_too(memory):
    bdh.testing.check_memory(memory, shifted_heads=1, rotary_embedding="rope_alibi", length=7)


@pytest.mark.parametrize("options", [{"window": 3, "shifted_heads": 1, "rotary_embedding": "rope_alibi"}, {}])
def test_softmax_too(options):
    bdh.testing.check_memory("softmax", length=7, **options)


@pytest.mark.parametrize("name", ["delta learned", "gated", "all shifted"])
def test_an_accelerator_cuts_the_work_otherwise_to_the_same_result(name):
    chip = Chip("some", "gpu", "float32", 10**10)
    assert_close(results(make(name, chip=chip), variables_of(name)), general_results(name), 3e-4)


@pytest.mark.parametrize(("name", "length"), [("delta", 260), ("learned", 131)])
def test_an_accelerators_long_chunk_is_halved_to_the_same_result(name, length):
    tokens, variables = np.random.default_rng(0).integers(11, size=(1, length)), variables_of(name)

    def computed(**changes):
        def loss(params):
            logits, _ = make(name, n_layer=1, **changes).apply({**variables, "params": params}, tokens)
            return jnp.square(logits).mean(), logits[0]

        return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    whole = {"block_size": length, "chip": Chip("some", "gpu", "float32", 10**10)}
    gradients, logits = computed(**whole)
    assert_close(logits, reference(make(name, n_layer=1).config, variables["params"], tokens[0])[0], 3e-4)
    assert_close(gradients, computed(fused_kernels=False)[0], 3e-4)
    for found, exact in zip(*map(jax.tree.leaves, (computed(**whole, dtype="bfloat16")[0], gradients)), strict=True):
        assert np.linalg.norm(found - exact) < 0.2 * np.linalg.norm(exact)


def test_the_span_of_memory_gives_slopes_at_any_head_count():
    def slopes(n_head, **options):
        return bdh.BDHConfig(n_head=n_head, rotary_embedding="alibi", memory_span=256, **options).slopes

    assert slopes(1) == (0.25,)
    assert slopes(2) == (1, 1 / 256)
    assert slopes(4) == pytest.approx((1, 0.540, 0.0850, 1 / 256), rel=1e-3)
    assert slopes(2, alibi_slopes=(0.5, 0.1)) == (0.5, 0.1)


@pytest.mark.parametrize(("name", "slopes"), [("learned", (3.99, 0.0)), ("gated", (30.0, 0.0))])
def test_the_steepest_decay_does_not_overflow_in_a_long_chunk(name, slopes):
    model = make(name, alibi_slopes=slopes, block_size=128, n_layer=1, activation="relu")
    tokens, start = np.tile(TOKENS[:1], 6), jax.jit(model.init)(jax.random.key(0), TOKENS[:1, :1])
    params = {**variables_of(name)["params"]}
    params["layer"] = {**params["layer"], "memory": start["params"]["layer"]["memory"]}

    def loss(params):
        logits, _ = model.apply({**start, "params": params}, tokens)
        return jnp.sin(logits).sum(), logits[0]

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(logits, reference(model.config, params, tokens[0])[0], 1e-3)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("decay", ["learned", "gated"])
def test_a_decay_with_parameters_starts_as_the_fixed_one(decay):
    config = bdh.BDHConfig(
        vocab_size=11,
        n_layer=1,
        n_embd=8,
        n_head=2,
        mlp_internal_dim_multiplier=3,
        rotary_embedding="rope_alibi",
        alibi_slopes=(0.7, 0.05),
    )
    models = [bdh.BDH(config), bdh.BDH(dataclasses.replace(config, decay=decay))]
    fixed, other = (jax.jit(model.init_with_output)(jax.random.key(0), TOKENS)[0][0] for model in models)
    assert_close(other, fixed)


@pytest.mark.parametrize("activation", ["gelu", "top_k", jnp.tanh])
def test_bidirectional_attention_takes_the_activation(activation):
    function = {"gelu": jax.nn.gelu, "top_k": lambda z: jax.nn.relu(z) * (z >= np.sort(z)[..., -2:-1])}
    function, v = function.get(activation, activation), np.random.default_rng(0).normal(size=(40, 8))
    layer = bdh.BDHLayer(n_embd=8, n_head=2, attention="row_l1", activation=activation)
    w = jax.tree.map(lambda w: 15 * np.asarray(w), jax.jit(layer.init)(jax.random.key(1), v[None])["params"])
    x = np.asarray(function(v @ w["encoder"]))
    scores = x @ x.mT / 4
    a = scores / (np.abs(scores).sum(-1, keepdims=True) + 1e-6) @ v
    update = (np.asarray(function(layer_norm(a) @ w["encoder_v"])) * x @ w["decoder"]).sum(0)
    assert_close(layer.apply({"params": w}, v[None])[0][0], layer_norm(v + layer_norm(update)))
