"""Blocks of one's own, softmax in the memory's place, and `check_model`, against NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.layer import stock
from bdh.layer.chips import Chip
from tests.helpers import assert_close
from tests.layer.blocks import Highway, Normalized, TokenShift
from tests.layer.test_parts import MASK, RESET, TOKENS
from tests.numpy_bdh import layer_norm, rope_matrix

SIZES = {"vocab_size": 11, "n_layer": 2, "n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 3, "dropout": 0.0}
SLOPES = np.array([0.7, 0.05])


def made(**options):
    model = bdh.BDH(bdh.BDHConfig(**SIZES | options, rotary_embedding="rope_alibi", alibi_slopes=tuple(SLOPES)))
    variables, rng = jax.device_get(jax.jit(model.init)(jax.random.key(0), TOKENS[:1, :1])), np.random.default_rng(0)
    moved = jax.tree.map(lambda w: np.float32(w + 0.3 * rng.standard_normal(w.shape)), variables["params"])
    return model, {**variables, "params": moved}


def stock_update(w, v, window=None, power=1):
    """With a `window`, softmax attention takes the place of the Hebbian sum."""
    x, ages = np.maximum(v @ w["encoder"], 0), np.subtract.outer(range(len(v)), range(len(v)))
    keys = np.stack([x[:, t] ** power @ rope_matrix(t, 12).T for t in range(len(v))], 1)
    scores, decay = keys @ keys.mT, np.exp(-SLOPES[:, None, None] * abs(ages)) * (ages > 0)
    weights = scores * decay
    if window:
        weights = np.exp(scores / np.sqrt(12)) * decay * (ages <= window)
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    y = np.maximum(layer_norm(weights @ v) @ w["encoder_v"], 0) * x
    return (y @ w["decoder"]).sum(0)


def stock_round(w, v, window=None, gate=1):
    return layer_norm(v + gate * layer_norm(stock_update(w, v, window)))


def gate_of(w, v):
    return 1 / (1 + np.exp(-v @ w["Dense_0"]["kernel"] - w["Dense_0"]["bias"]))


ROUNDS = {
    "highway": lambda w, v, first, _: gate_of(w, v) * stock_round(w, v + 0.5 * first) + (1 - gate_of(w, v)) * v,
    "token shift": lambda w, v, _, round: stock_round(w, v + (2 * round - 1) * np.vstack([np.ones(8), v[:-1]])),
    "softmax": lambda w, v, *_: stock_round(w, v, window=5),
}
OPTIONS = {
    "highway": {"block": Highway, "block_options": {"scale": 0.5}},
    "token shift": {"block": TokenShift, "share_weights": False},
    "softmax": {"memory": "softmax", "window": 5, "block_size": 6},
}


def reference(name, params, tokens):
    """The logits, and v before each round."""
    params = jax.tree.map(lambda w: np.asarray(w, float), params)
    vs = [layer_norm(params["embed"][tokens])]
    for round in range(2):
        vs.append(ROUNDS[name](params["layer"].get(f"layer_{round}", params["layer"]), vs[-1], vs[0], round))
    return vs[-1] @ params["lm_head"], vs[:-1]


@pytest.mark.parametrize("name", OPTIONS)
def test_it_computes_its_equations_across_a_split_with_padding_and_resets(name):
    model, variables = made(**OPTIONS[name])
    apply, halves = jax.jit(model.apply), (slice(10), slice(10, 20))
    state, pieces = model.initial_state(2), []
    for half in halves:
        logits, state = apply(variables, TOKENS[:, half], state, mask=MASK[:, half], reset=RESET[:, half])
        pieces.append(logits)
    for tokens, logits, mask, reset in zip(TOKENS, np.hstack(pieces), MASK[:, :20], RESET[:, :20], strict=True):
        documents = filter(len, np.split(tokens[:20][mask], np.flatnonzero(reset[mask])))
        assert_close(logits[mask], np.vstack([reference(name, variables["params"], each)[0] for each in documents]))


def results(model, variables):
    def loss(params):
        (logits, _), changed = model.apply({**variables, "params": params}, TOKENS, train=True, mutable="losses")
        added = bdh.added_losses(changed)["open"]
        return jnp.sin(logits).mean() + 1e3 * added, (added, logits)

    return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])


@pytest.mark.thorough
def test_an_added_loss_is_a_mean_over_rounds_and_rows_however_the_work_is_cut():
    model, variables = made(**OPTIONS["highway"], fused_kernels=False)
    expected, params = results(model, variables), variables["params"]
    gates = [gate_of(params["layer"], v) for row in TOKENS for v in reference("highway", params, row)[1]]
    assert expected[1][0] == pytest.approx(1e-3 * np.mean(gates), rel=1e-4)
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices()[:2], (2, 1)), ("data", "neuron"))):
        assert_close(results(made(**OPTIONS["highway"])[0], variables), expected, 3e-4)
    recomputing = made(**OPTIONS["highway"], chip=Chip("cramped", "gpu", "float32", 1))[0]
    assert_close(results(recomputing, variables), expected, 3e-4)
    for dtype, tolerance in {"bfloat16": 0.2, "float16": 0.05}.items():
        rounded = results(
            made(**OPTIONS["highway"], dtype=dtype, chip=Chip("some", "gpu", dtype, 10**10))[0], variables
        )
        for got, wanted in zip(jax.tree.leaves(rounded), jax.tree.leaves(expected), strict=True):
            assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model", [TokenShift, bdh.BDHLayer(8, block=Highway, memory="softmax", window=3)], ids=["class", "layer"]
)
def test_check_model_passes_a_sound_model(model):
    assert bdh.testing.check_model(model, length=6) is None


def spoiled(change):
    class Spoiled(bdh.Block):
        def initial_state(self):
            return jnp.zeros(self.width)

        @nn.compact
        def __call__(self, v, state, context):
            return super().__call__(*change(self, v, state, context), context)

    return Spoiled


def careless_sum(mask):
    def change(block, v, state, context):
        sums = state.own[:, None] + jnp.cumsum(v * mask(context)[..., None], 1)
        return v + sums, state._replace(own=sums[:, -1])

    return spoiled(change)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("block", "message"),
    [
        (spoiled(lambda b, v, s, c: (v + b.param("gate", nn.initializers.zeros, ()) * v[:, ::-1], s)), "the future:"),
        (Normalized, "sees the future in training"),
        (spoiled(lambda b, v, s, c: (jnp.cumsum(v, 1), s)), "in pieces of 1"),
        (careless_sum(lambda context: jnp.ones_like(context.mask)), "changed by padding"),
        (careless_sum(lambda context: context.mask), "across a reset"),
        (spoiled(lambda b, v, s, c: (v + 0 * nn.Dense(8, name="idle")(v), s)), "no gradient to layer/idle/bias"),
    ],
    ids=["behind a gate", "in training", "split", "padding", "reset", "gradient"],
)
def test_check_model_finds_each_fault(block, message):
    with pytest.raises(AssertionError, match=message):
        bdh.testing.check_model(block, length=4, n_layer=1, n_head=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda self, v, state, context: v, r"must return \(v, state\)"),
        (lambda self, v, state, context: (v, state._replace(own=v)), "must return a state.own like None"),
        (lambda self, v, state, context: self.add_loss("all", v) or (v, state), "needs a scalar for all"),
    ],
)
def test_a_mistake_in_a_block_is_named(call, message):
    with pytest.raises(bdh.Error, match=message):
        made(block=type("Mine", (bdh.Block,), {"__call__": call}))


def test_the_recorded_digest_is_that_of_the_source():
    assert stock.source_digest() == stock.DIGEST, "if the shortcuts still compute the block, record the new digest"


def test_a_replaced_method_counts_as_an_edit(monkeypatch):
    assert stock.departures(bdh.BDHConfig()) == []
    monkeypatch.setattr(bdh.Block, "norm", lambda self, vectors: vectors)
    with pytest.raises(bdh.Error, match=r"merging cannot serve an edited bdh\.Block"):
        stock.refuse(bdh.BDHConfig(), "merging")
