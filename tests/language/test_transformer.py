import functools

import jax
import numpy as np
import pytest

import bdh
from bdh.language.architectures import ModelConfig, make_model
from tests.helpers import assert_close, tiny
from tests.numpy_bdh import layer_norm, rope_matrix

pytestmark = pytest.mark.thorough

TOKENS = np.random.default_rng(0).integers(11, size=(2, 14))


@functools.cache
def made(n_layer=2):
    options = {"n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 4, "rotary_embedding": "rope_alibi"}
    model = make_model(ModelConfig(type="transformer", n_layer=n_layer, **options), 11, 5)
    variables = jax.tree.map(lambda w: w if w.ndim == 1 else 15 * w, jax.jit(model.init)(jax.random.key(0), TOKENS))
    return functools.partial(jax.jit(model.apply), variables)


def reference_logits(params, tokens, *, rotary, slopes, window):
    """GPT-2's forward pass for one row, a query at a time, in float64."""
    v = params["embed"][tokens]
    for block in (params[name] for name in sorted(params) if name.startswith("blocks_")):
        projected = (layer_norm(v) * block["attention_gain"]) @ block["attention_in"]
        queries, keys, values = (part.reshape(len(v), len(slopes), -1) for part in np.split(projected, 3, -1))
        attended, size = np.zeros_like(values), values.shape[-1]
        for t, head in np.ndindex(len(v), len(slopes)):
            visible = np.arange(max(0, t - window), t + 1)
            scores = [queries[t, head] @ rope_matrix(rotary * (s - t), size) @ keys[s, head] for s in visible]
            weights = np.exp(np.array(scores) / np.sqrt(size) - slopes[head] * (t - visible))
            attended[t, head] = weights @ values[visible, head] / weights.sum()
        v = v + attended.reshape(v.shape) @ block["attention_out"]
        hidden = (layer_norm(v) * block["mlp_gain"]) @ block["mlp_in"]
        gelu = hidden / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (hidden + 0.044715 * hidden**3)))
        v = v + gelu @ block["mlp_out"]
    return (layer_norm(v) * params["gain"]) @ params["lm_head"]


@pytest.mark.parametrize(
    ("options", "rotary", "slopes", "window"),
    [
        ({"rotary_embedding": "rope"}, True, [0, 0], 5),
        ({"rotary_embedding": "alibi", "window": 20}, False, [1, 0.5**0.5], 20),
        ({"rotary_embedding": "rope_alibi", "alibi_slopes": (0.3, 0.02), "window": 3}, True, [0.3, 0.02], 3),
    ],
    ids=["rope", "alibi", "rope_alibi"],
)
def test_the_logits_are_those_of_a_numpy_transformer(options, rotary, slopes, window):
    config = ModelConfig(type="transformer", n_layer=2, n_embd=16, n_head=2, mlp_internal_dim_multiplier=3, **options)
    model, rng = make_model(config, vocab_size=11, block_size=5), np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"]
    params = jax.tree.map(lambda leaf: rng.normal(leaf.ndim == 1, 0.3, leaf.shape), shapes)  # gains lie around 1
    expected = np.stack([reference_logits(params, row, rotary=rotary, slopes=slopes, window=window) for row in TOKENS])

    apply = functools.partial(jax.jit(model.apply), {"params": params})
    assert_close(apply(TOKENS)[0], expected, 1e-5)
    assert_close(apply(TOKENS[:, 7:], apply(TOKENS[:, :7])[1])[0], expected[:, 7:], 1e-5)


def test_the_cache_gives_what_one_call_gives():
    apply = made()
    first, state = apply(TOKENS[:, :3])
    second, state = apply(TOKENS[:, 3:], state)
    assert_close((np.concatenate([first, second], 1), state), apply(TOKENS))


def test_a_token_is_attended_to_only_later_and_within_the_window():
    changed = TOKENS.copy()
    changed[:, 4] = (changed[:, 4] + 1) % 11
    differs = (made(1)(changed)[0] != made(1)(TOKENS)[0]).any((0, 2))
    assert np.flatnonzero(differs).tolist() == [4, 5, 6, 7, 8, 9]


def test_padding_is_skipped_and_a_reset_starts_afresh():
    apply, (_, earlier) = made(), made()(TOKENS)
    mask, reset = (np.tile(np.isin(np.arange(14), places), (2, 1)) for places in ([0, 2, 3, 7, 13], [3]))
    logits, state = apply(TOKENS, earlier, mask=mask, reset=reset)
    fresh, fresh_state = apply(TOKENS[:, [3, 7, 13]])
    assert_close(logits[:, [3, 7, 13]], fresh)
    assert_close(apply(TOKENS, state), apply(TOKENS, fresh_state))


def test_it_trains_samples_and_reports_on_the_same_loop():
    run = bdh.train(tiny({"model.type": "transformer", "training.carry_state": True, "training.max_iters": 40}), "run")
    assert run.metrics["valid"]["loss"] < run.history[0]["loss"] - 1
    assert len(bdh.load("run").generate("3 dr", max_tokens=40)) == 44
    assert "no neurons or synapses" in bdh.analyze("run").read_text()
    with pytest.raises(bdh.Error, match="not a Transformer"):
        bdh.analysis.read(bdh.load("run"), "3 dragons")
