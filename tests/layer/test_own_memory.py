"""`bdh.Memory` from `initial_state` and `step` alone, and `bdh.testing.check_memory`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from tests.helpers import assert_close
from tests.layer.rules import Chunked, Decaying, Elaborate
from tests.layer.test_parts import MASK, RESET, TOKENS
from tests.numpy_bdh import layer_norm

pytestmark = pytest.mark.thorough


def make(**options):
    return bdh.BDH(
        bdh.BDHConfig(
            vocab_size=11, n_layer=2, n_embd=8, n_head=2, mlp_internal_dim_multiplier=3, dropout=0.25, **options
        )
    )


def init(model):
    return jax.tree.map(lambda w: w + 0.3 * np.float32(np.sin(np.arange(w.size) ** 2).reshape(w.shape)), _init(model))


def _init(model):
    return jax.device_get(jax.jit(model.init)(jax.random.key(0), TOKENS[:1, :1]))


def results(model, variables, tokens=TOKENS, **flags):
    def loss(params):
        options = {"train": True, "rngs": {"dropout": jax.random.key(5)}, **flags}
        logits, state = model.apply({**variables, "params": params}, tokens, **options)
        logits *= flags.get("mask", np.ones(tokens.shape))[..., None]
        return jnp.sin(logits).mean() + 0.01 * jnp.square(jax.tree.leaves(state.rho)[-1]).mean(), (logits, state)

    return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])


@pytest.mark.parametrize(
    ("rule", "tokens", "flags"),
    [
        (Decaying, TOKENS, {"mask": MASK, "reset": RESET}),
        (Decaying, np.tile(TOKENS[:1], 7)[:, :136], {}),  # long enough for spans of blocks
        (Chunked, TOKENS, {}),
        (Chunked, TOKENS[:, :20], {"mask": MASK[:, :20] | (np.arange(20) < 10), "reset": np.eye(2, 20, 5, bool)}),
    ],
    ids=["steps", "long", "chunks", "broken chunks"],
)
def test_the_hebbian_rule_written_by_a_user_is_the_stock_model(rule, tokens, flags):
    stock = make(rotary_embedding="alibi", alibi_slopes=(0.3, 0.3))
    variables = init(stock)
    own = results(make(memory=rule, memory_options={"rate": 0.3}, block_size=5), variables, tokens, **flags)
    assert_close(own, results(stock, variables, tokens, **flags), 3e-4)


def elaborate_reference(params, tokens):
    params = jax.tree.map(lambda w: np.asarray(w, float), params)
    w, own, v = params["layer"], params["layer"]["memory"], layer_norm(params["embed"][tokens])
    for _ in range(2):
        x, rho, a = np.maximum(v @ w["encoder"], 0), np.full((2, 12, 8), 0.1), []
        for t in range(len(v)):
            a.append((x[:, t, None] @ rho)[:, 0] * own["gain"] + np.cos(3 * t) * v[: t + 1, 0].max() * v[t])
            gate = 1 / (1 + np.exp(-v[t] @ own["encoder"]["kernel"] - own["encoder"]["bias"]))
            rho = gate[:, None, None] * rho + x[:, t, :, None] * v[t]
        y = np.maximum(layer_norm(np.stack(a, 1)) @ w["encoder_v"], 0) * x
        v = layer_norm(v + layer_norm((y @ w["decoder"]).sum(0)))
    return v @ params["lm_head"]


def test_parameters_and_a_tree_of_state_survive_padding_resets_and_a_split():
    model = make(memory=Elaborate)
    variables, apply = init(model), jax.jit(model.apply)
    first, state = apply(variables, TOKENS[:, :9], mask=MASK[:, :9], reset=RESET[:, :9])
    second, state = apply(variables, TOKENS[:, 9:], state, mask=MASK[:, 9:], reset=RESET[:, 9:])
    for row, logits in enumerate(np.concatenate([first, second], 1)):
        documents = np.split(TOKENS[row][MASK[row]], np.flatnonzero(RESET[row][MASK[row]]))
        expected = [elaborate_reference(variables["params"], each) for each in documents if len(each)]
        assert_close(logits[MASK[row]], np.concatenate(expected))
        assert state.rho["sums"][1][row].tolist() == [2 * len(documents[-1])] * 2


def test_data_parallel_devices_give_the_gradients_of_plain_autodiff():
    variables = init(make(memory=Elaborate))
    expected = results(make(memory=Elaborate, fused_kernels=False), variables, TOKENS[:, :8])
    assert np.abs(expected[0]["layer"]["memory"]["encoder"]["kernel"]).max() > 1e-4
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices()[:2], (2, 1)), ("data", "neuron"))):
        actual = results(make(memory=Elaborate), variables, TOKENS[:, :8])
    assert not actual[1][0].sharding.is_fully_replicated
    assert_close(actual, expected, 3e-4)


def test_training_never_keeps_a_state_for_every_token():
    model = bdh.BDH(
        bdh.BDHConfig(vocab_size=11, n_layer=1, n_embd=64, n_head=1, mlp_internal_dim_multiplier=4, memory=Decaying)
    )
    tokens, state_bytes = np.zeros((1, 512), np.int32), 4 * 256 * 64
    gradient = jax.jit(jax.grad(lambda variables: model.apply(variables, tokens)[0].sum()))
    compiled = gradient.lower(jax.eval_shape(model.init, jax.random.key(0), tokens)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * state_bytes / 4


def test_a_new_step_does_not_get_its_parents_chunk():
    class Forgetful(Chunked):
        def step(self, state, x, v, position):
            return super().step(0 * state, x, v, position)

    model = make(memory=Forgetful, fused_kernels=False)
    logits, _ = jax.jit(model.apply)(init(model), np.array([[1, 2, 3], [4, 5, 3]]))
    assert_close(logits[0, -1], logits[1, -1])


def test_parameters_may_come_from_setup():
    class Scaled(Decaying):
        def setup(self):
            self.scale = nn.Dense(self.width)
            self.shift = self.param("shift", nn.initializers.zeros, (self.width,))

        def step(self, state, x, v, position):
            return super().step(state, x, self.scale(v) + self.shift, position)

    bdh.testing.check_memory(Scaled, length=2)
    own = _init(make(memory=Scaled, share_weights=False))["params"]["layer"]["layer_1"]["memory"]
    assert jax.tree.map(np.shape, own) == {"scale": {"kernel": (8, 8), "bias": (8,)}, "shift": (8,)}


def spoiled(change):
    class Spoiled(Chunked):
        def chunk(self, state, x, v, positions):
            return change(functools.partial(Chunked.chunk, self), state, x, v, positions)

    return Spoiled


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chunk, s, x, v, p: chunk(s, x, v + 0.01 * v.mean(0), p), "not causal: token 0|not causal: token 1"),
        (lambda chunk, s, x, v, p: (1.01 * chunk(s, x, v, p)[0], chunk(s, x, v, p)[1]), "differs from step in a:"),
        (lambda chunk, s, x, v, p: (chunk(s, x, v, p)[0], s), "in the state:"),
        (lambda chunk, s, x, v, p: chunk(s, x, jax.lax.stop_gradient(v), p), "in the gradient for v"),
        (lambda chunk, s, x, v, p: chunk(jax.lax.stop_gradient(s), x, v, p), "in the gradient for the state"),
        (lambda chunk, s, x, v, p: chunk(s, x * (p[0] == 0), v, p), "after 5 others, differs"),
    ],
    ids=["future", "reading", "state", "gradient", "state's gradient", "later"],
)
def test_check_memory_finds_a_wrong_chunk(change, message):
    with pytest.raises(AssertionError, match=message):
        bdh.testing.check_memory(spoiled(change), length=4)


def test_check_memory_passes_right_rules_and_finds_ignored_flags_and_nan():
    bdh.testing.check_memory(Chunked, rate=0.4, heads=3, length=4)
    bdh.testing.check_memory(Elaborate(width=4), length=4)

    class Careless(Chunked):
        def chunk(self, state, x, v, positions, mask=None, reset=None):
            return super().chunk(state, x, v, positions)

    class Rooted(Decaying):
        def step(self, state, x, v, position):
            return super().step(state, jnp.sqrt(x), v, position)

    with pytest.raises(AssertionError, match="with padding, differs"):
        bdh.testing.check_memory(Careless, length=4)
    with pytest.raises(AssertionError, match="the gradient for x is not finite"):
        bdh.testing.check_memory(Rooted, length=4)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"step": lambda self, s, x, v, p: (s, x @ s[0])}, r"must return \(a, state\) with a of shape \(2, 8\)"),
        ({"step": lambda self, s, x, v, p: (x @ s[0], s[0])}, r"like the initial one, float32\[2, 12, 8\]"),
        ({"initial_state": nn.compact(lambda self: self.param("s", nn.initializers.ones, 3))}, "may not use param"),
        ({"step": bdh.Memory.step}, "must define step"),
    ],
)
def test_a_mistake_in_a_rule_is_named(methods, message):
    with pytest.raises(bdh.Error, match=message):
        jax.eval_shape(make(memory=type("Mine", (Decaying,), methods)).init, jax.random.key(0), TOKENS)
