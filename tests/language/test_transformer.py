import functools

import jax
import numpy as np
import pytest

import bdh
from bdh.language.transformer import ModelConfig, make_model
from tests.helpers import assert_close, tiny

TOKENS = np.random.default_rng(0).integers(11, size=(2, 14))


@functools.cache
def made(n_layer=2):
    options = {"n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 4, "rotary_embedding": "rope_alibi"}
    model = make_model(ModelConfig(type="transformer", n_layer=n_layer, **options), 11, 5)
    variables = jax.tree.map(lambda w: w if w.ndim == 1 else 15 * w, jax.jit(model.init)(jax.random.key(0), TOKENS))
    return functools.partial(jax.jit(model.apply), variables)


def test_the_cache_gives_what_one_call_gives():
    apply = made()
    first, state = apply(TOKENS[:, :3])
    second, state = apply(TOKENS[:, 3:], state)
    assert_close((np.concatenate([first, second], 1), state), apply(TOKENS))


def test_a_token_is_heard_only_later_and_within_the_window():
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
