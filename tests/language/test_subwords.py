import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.language.text import subwords
from bdh.language.tokenizers import parse_tokenizer
from tests.helpers import TEXT, tiny
from tests.language.test_text import prepared, write

SUBWORDS = {"type": "subword", "vocab_size": 320}


def test_any_text_comes_back_exactly():
    learned = prepared(type="text", text=TEXT, tokenizer=SUBWORDS).tokenizer
    tokenizer, rng = parse_tokenizer(learned.to_json(), Path("vocab.json")), np.random.default_rng(0)
    parts = [
        " ",
        "  ",
        "\n",
        "\t",
        "\r",
        "\0",
        "▁",
        "ﬁ",
        "é",
        "e\u0301",
        "\u00a0",
        "🐉",
        "dragons",
        "<unk>",
        "</s>",
        "<0x41>",
    ]
    for text in ["", *("".join(parts[index] for index in rng.integers(len(parts), size=12)) for _ in range(200))]:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == "".join(map(tokenizer.decoder(), ids.tolist())) == text
        assert tokenizer.byte_lengths()[ids].sum() == len(text.encode())
        assert not set(ids.tolist()) & set(tokenizer.unused)
    assert len(tokenizer.encode(" dragons hatch from")) == 3


def test_nothing_is_learned_from_the_validation_text():
    tokenizer = prepared(type="text", text=TEXT + " wyvern" * 40, tokenizer=SUBWORDS).tokenizer
    assert (len(tokenizer.encode(" dragons")), len(tokenizer.encode("wyv"))) == (1, 3)


def test_a_large_corpus_is_sampled_throughout(monkeypatch):
    monkeypatch.setattr(subwords, "SAMPLE", 500)
    tokenizer = prepared(write("a.txt", " wyvern\n" * 20_000 + " dragon\n" * 20_000), tokenizer=SUBWORDS).tokenizer
    assert len(tokenizer.encode(" wyvern dragon")) == 2


def test_too_small_a_vocabulary_says_how_large_it_must_be():
    with pytest.raises(bdh.Error, match=r"vocab_size must be at least 2\d\d"):
        prepared(type="text", text=TEXT, tokenizer={"type": "subword", "vocab_size": 260})


@pytest.mark.thorough
def test_a_run_keeps_its_vocabulary(monkeypatch):
    changes = {"dataset": {"tokenizer": SUBWORDS, "cache_dir": "cache"}, "training.max_iters": 2}
    bdh.train(tiny(changes), "run")
    assert json.loads(Path("run/vocab.json").read_text())["type"] == "subword"
    shutil.rmtree("cache")
    monkeypatch.delattr(subwords, "learn")
    assert bdh.train(tiny({**changes, "training.max_iters": 3}), "run").state.step == 3
    assert len(bdh.load("run").score(" dragons hatch from").losses) == 2


def test_a_small_corpus_is_learned_from_whole():
    tokenizer = prepared(type="text", text="A title\n" + " wyvern\n" * 100, tokenizer=SUBWORDS).tokenizer
    assert len(tokenizer.encode(" wyvern")) == 1
