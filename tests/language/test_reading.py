"""Scoring after a context, states to go on from, and stop strings, against the float64 recurrence."""

import functools
import itertools

import jax
import numpy as np
import pytest

import bdh
from bdh.language import reading
from bdh.language.stopping import Stopper
from bdh.language.tokenizers import CharTokenizer
from bdh.language.trained import LanguageModel
from bdh.runs.configs import compose
from tests import numpy_bdh
from tests.helpers import TEXT, TINY, assert_close

SLOPES, CHARS = [0.3, 0.02], ["\0", "\1", "\2", *sorted(set(TEXT))]


@functools.cache
def untrained(seed=0, **model):
    layer = {"rotary_embedding": "rope_alibi", "alibi_slopes": SLOPES, "vocab_size": len(CHARS), **model}
    config = compose([TINY, {"model": layer}])
    variables = jax.jit(bdh.BDH(config.model).init)(jax.random.key(seed), np.zeros((1, 1), int))
    variables = {**variables, "params": jax.tree.map(lambda w: 10 * w, variables["params"])}
    return LanguageModel(config, variables, CharTokenizer(CHARS), 0)


def logits_of(text):
    ids = [CHARS.index(char) for char in text]
    return numpy_bdh.forward([numpy_bdh.weights_of(untrained())], ids, n_layer=1, slopes=SLOPES).logits, ids


def nats(context, text):
    return numpy_bdh.surprise(*logits_of(context + text))[len(context) :]


@pytest.mark.thorough
def test_lists_of_any_lengths_score_only_their_continuations():
    pairs = [(TEXT[:size], TEXT[size : size + length]) for size in (1, 300, 7) for length in (40, 1, 256, 3)]
    scores = untrained().score([text for _, text in pairs], context=[context for context, _ in pairs])
    for pair, score in zip(pairs, scores, strict=True):
        assert_close(score.losses, nats(*pair))
        assert score.bits_per_byte == pytest.approx(nats(*pair).mean() / np.log(2), rel=1e-4)
    assert_close(untrained().score("3 eggs", context="").losses, nats("\n", "3 eggs"))
    assert_close(untrained().score(["3 eggs"])[0].losses, nats("3", " eggs"))
    assert [len(each.losses) for each in untrained().score("eggs", ["3 ", "4 "])] == [4, 4]
    assert untrained().score([]) == []


def test_greedy_says_whether_every_token_was_the_likeliest():
    text = "3 dragons"
    for _ in range(3):
        text += CHARS[logits_of(text)[0][-1].argmax()]
    other = "a" if text[-1] != "a" else "e"
    assert [each.greedy for each in untrained().score([text[9:], text[9:-1] + other], text[:9])] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((["a", "e"], ["a"] * 3), "2 texts but 3 contexts"), (("", "a"), "one token"), (([1],), "list of strings")],
)
def test_what_cannot_be_scored(arguments, message):
    with pytest.raises(bdh.Error, match=message):
        untrained().score(*arguments)


@pytest.mark.thorough
@pytest.mark.parametrize("shifted", [0, 1])
def test_a_state_stands_for_its_text_any_number_of_times(shifted):
    lm, before = untrained(shifted_heads=shifted) if shifted else untrained(), TEXT[:150]
    state = lm.read(before[70:], state=lm.read(before[:70]))
    state.save("state.safetensors")
    whole = lm.generate(before + "3 ", 20, seed=1)
    for each in (state, state, lm.load_state("state.safetensors")):
        assert before + lm.generate("3 ", 20, state=each, seed=1) == whole
        assert_close(lm.score("eggs", "3 ", state=each).losses, lm.score(before + "3 eggs").losses[-4:])
    assert before + "".join(lm.stream(max_tokens=20, state=state)) == lm.generate(before, 20)
    assert not np.allclose(lm.score("eggs", "3 ", state=state).losses, lm.score("eggs", "3 ").losses, rtol=1e-3)


def test_another_models_state_is_refused():
    state = untrained().read("3 eggs")
    state.save("state.safetensors")
    with pytest.raises(bdh.Error, match="this model's read"):
        untrained(1).generate(state=state)
    with pytest.raises(bdh.Error, match="not a state that these weights have read"):
        untrained(1).load_state("state.safetensors")
    with pytest.raises(bdh.Error, match="cannot be read"):
        untrained().load_state("absent")


def test_generation_ends_before_the_first_stop_string():
    lm, prompts = untrained(), ["3 eggs", "7"]
    whole = [text.removeprefix(prompt) for prompt, text in zip(prompts, lm.generate(prompts, 60), strict=True)]
    stops = [whole[0][14:19], whole[1][30:33], "3 eggs"]  # the first spans two bursts, and the last is in a prompt
    ends = [min(text.index(stop) for stop in stops if stop in text) for text in whole]
    expected = [prompt + text[:end] for prompt, text, end in zip(prompts, whole, ends, strict=True)]
    assert lm.generate(prompts, 60, stop=stops) == expected
    assert "".join(lm.stream(prompts[0], -1, stop=stops)) == expected[0]
    with pytest.raises(bdh.Error, match="not empty"):
        lm.generate(stop=[""])


def test_however_a_text_is_cut_it_stops_at_the_same_place():
    rng = np.random.default_rng(0)
    for _ in range(500):
        text, *stops = ("".join(rng.choice(list("abc"), size)) for size in (12, 4, 2))
        edges, stopper = [0, *sorted(rng.integers(13, size=3)), 12], Stopper(stops)
        given = "".join(stopper.feed(text[start:end]) for start, end in itertools.pairwise(edges)) + stopper.finish()
        assert given == text[: min([12, *(text.index(stop) for stop in stops if stop in text)])]


def test_a_long_list_goes_in_batches_that_change_no_text(monkeypatch):
    lm, prompts, sizes = untrained(), ["3 eggs"] * 6, []
    expected, read = lm.generate(prompts, 8), lm._sampler.read
    monkeypatch.setattr(reading, "_MOST_ROWS", 2)
    monkeypatch.setattr(lm._sampler, "read", lambda *given: sizes.append(len(given[1])) or read(*given))
    assert lm.generate(prompts, 8) == expected
    assert (sizes, len(set(expected))) == ([2, 2, 2], 6)
