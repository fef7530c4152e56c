import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.language.config import LanguageConfig
from bdh.language.sampling import Choice, GenerationConfig, Sampler, choose
from bdh.language.tokenizers import ByteTokenizer, CharTokenizer
from bdh.language.trained import LanguageModel
from tests.helpers import official


@pytest.fixture(scope="module")
def lm():
    model, variables = bdh.from_official(official(), n_layer=3)
    return LanguageModel(LanguageConfig(model=model.config), variables, ByteTokenizer(), 0)


@pytest.fixture(scope="module")
def likeliest(lm):
    """The next token after a context, recomputed from nothing."""
    apply = jax.jit(lm.model.apply)
    return lambda ids: int(apply(lm.variables, np.pad(ids, (0, 200 - len(ids)))[None])[0][0, len(ids) - 1].argmax())


def sample(lm, prompts, **options):
    bursts = lm._sampler.tokens(lm.variables, [list(prompt) for prompt in prompts], GenerationConfig(**options))
    return np.concatenate(list(bursts), 1).tolist()


PROMPTS = [b"T", b"To be or not to be, that is the question. " * 3, b"What light"]


def test_greedy_sampling_equals_recomputing_the_whole_prefix(lm, likeliest):
    for prompt, tokens in zip(PROMPTS, sample(lm, PROMPTS, max_tokens=37, temperature=0), strict=True):
        assert tokens == [likeliest([*prompt, *tokens[:done]]) for done in range(37)]


@pytest.mark.parametrize("window", [1, 6])
def test_a_sliding_state_never_holds_more_than_its_window(lm, likeliest, window):
    strategy = {"type": "sliding", "window": window}
    for prompt, tokens in zip(
        PROMPTS, sample(lm, PROMPTS, max_tokens=20, temperature=0, context_strategy=strategy), strict=True
    ):
        held = list(prompt[-window:])
        for token in tokens:
            held = held if len(held) <= window else held[-((window + 1) // 2) :]
            assert token == likeliest(held)
            held.append(token)


def test_seeds_streams_and_batches(lm):
    text = lm.generate("To be", max_tokens=40, seed=1)
    assert text.startswith("To be")
    assert text == "".join(lm.stream("To be", max_tokens=40, seed=1))
    assert text != lm.generate("To be", max_tokens=40, seed=2)
    assert text.startswith(lm.generate("To be", max_tokens=7, seed=1))
    first, second, empty = lm.generate(["To be", "To be", ""], max_tokens=40, seed=1)
    assert first == text != second
    assert len(empty) == 40
    assert lm.generate("To be", max_tokens=0) == "To be"
    assert len(list(itertools.islice(lm.stream(max_tokens=-1), 30))) == 30
    with pytest.raises(bdh.Error, match="temperature"):
        lm.generate("To be", temprature=1)


def test_any_prompt_and_length_reuse_the_same_programs(lm):
    sampler = Sampler(lm.model, lm.tokenizer)
    for prompt, count, temperature in [("", 3, 1), ("a" * 64, 50, 0.5), ("b" * 300, 17, 0)]:
        sampler.generate(lm.variables, [prompt], GenerationConfig(max_tokens=count, temperature=temperature))
    assert (sampler._read._cache_size(), sampler._burst._cache_size()) == (1, 1)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (Choice(1, None, None), [0.1, 0.4, 0.2, 0.3]),
        (Choice(0.5, None, None), np.array([1, 16, 4, 9]) / 30),
        (Choice(0, None, None), [0, 1, 0, 0]),
        (Choice(1, 2, None), [0, 4 / 7, 0, 3 / 7]),
        (Choice(1, 99, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Choice(1, None, 1e-6), [0, 1, 0, 0]),
    ],
)
def test_temperature_top_k_and_top_p(choice, expected):
    logits, draws = jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3])), np.arange(20000) / 20000
    shares = np.bincount(jax.jit(jax.vmap(lambda draw: choose(draw, logits, choice)))(draws), minlength=4) / 20000
    np.testing.assert_allclose(shares, expected, atol=1e-4)
    np.testing.assert_array_equal(shares == 0, np.array(expected) == 0)


def test_special_tokens_are_never_sampled_and_strange_prompts_warn(lm, capsys):
    sampler = Sampler(lm.model, CharTokenizer("\0\1\2\3ab", unk=3))
    [text] = sampler.generate(lm.variables, ["aé"], GenerationConfig(max_tokens=100, temperature=100))
    assert set(text) == {"a", "b"}
    assert "'é' are not in the vocabulary" in capsys.readouterr().err


def test_a_stream_never_splits_a_character():
    tokenizer = ByteTokenizer()
    assert list(map(tokenizer.decoder(), tokenizer.encode("é🐉").tolist())) == ["", "é", "", "", "", "🐉"]


@pytest.mark.thorough
def test_scoring_carries_the_state_through_a_long_text(lm):
    text = "Now is the winter of our discontent. " * 9
    ids = lm.tokenizer.encode(text)
    logits, _ = jax.jit(lm.model.apply)(lm.variables, ids[None, :-1])
    expected = -np.asarray(jax.nn.log_softmax(logits[0]))[np.arange(len(ids) - 1), ids[1:]]
    score = lm.score(text)
    np.testing.assert_allclose(score.losses, expected, atol=1e-3)
    assert score.loss == pytest.approx(expected.mean(), rel=1e-5)


def test_top_k_ranks_only_its_candidates_and_picks_as_a_full_sort_would():
    rng = np.random.default_rng(0)
    logits, uniforms = np.round(rng.normal(size=5000), 1).astype(np.float32), rng.random(200, np.float32)
    choice = Choice(np.float32(0.7), np.float32(20), None)
    pick = jax.jit(jax.vmap(lambda uniform: choose(uniform, logits, choice, candidates=64)))
    best = np.argsort(-logits, kind="stable")[:20]
    running = np.cumsum(np.exp(logits[best] / 0.7))
    assert pick(uniforms).tolist() == best[np.searchsorted(running / running[-1], uniforms)].tolist()
    assert "stablehlo.sort" not in pick.lower(uniforms).as_text()
