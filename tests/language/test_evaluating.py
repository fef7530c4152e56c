"""What a model is scored on, and what a model made from it may validate on."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.cli import main
from tests.helpers import TEXT, tiny
from tests.language.test_text import write

NEW = "9 eggs hatch from 1 dragon.\n" * 3
SHORT = {"training": {"max_iters": 2, "eval_frequency": 0}}


def on(path, **changes):
    return tiny({**SHORT, "dataset": {"type": "files", "text": None, "path": path}} | changes)


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("trained"))
        bdh.train(on(write("data.txt", TEXT)), "run")
        assert main(["export", "--workdir=run", "--format=native", "--output=model.safetensors"]) == 0
        bdh.grow("run", "grown", 4)
    return folder


@pytest.fixture(autouse=True)
def own(_trained):
    """The run's last validation."""
    shutil.copytree(_trained, ".", dirs_exist_ok=True)
    return json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])


def test_all_of_the_given_text_is_scored(capsys):
    lm = bdh.load("run")
    windows = lm.score([NEW[start : start + 17] for start in range(0, len(NEW) - 1, 16)])
    assert main(["evaluate", "--workdir=run", write("test.txt", NEW)]) == 0
    record = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert record["loss"] == pytest.approx(np.concatenate([each.losses for each in windows]).mean(), rel=1e-4)
    assert (Path(record["data"]).name, record["scored"], record["trained_on"]) == ("test.txt", len(NEW) - 1, False)

    stored = json.loads(Path("run/config.json").read_text())
    stored["dataset"] |= {"max_records": 1, "validation_files": ["data.txt"]}
    Path("run/config.json").write_text(json.dumps(stored))
    assert bdh.evaluate("run", sources=[{"dataset.path": "./test.txt"}]) == record


@pytest.mark.parametrize("model", ["run", "model.safetensors", "grown"])
def test_trained_text_is_scored_only_when_asked_for(model, own):
    record = bdh.evaluate(model, data=write("elsewhere/renamed.txt", TEXT))
    assert record["loss"] == pytest.approx(own["loss"], rel=1e-4) and "the last 10% of" in record["data"]
    write("elsewhere/more.txt", NEW)
    with pytest.raises(bdh.Error, match=r"has trained on .*renamed\.txt"):
        bdh.evaluate(model, data="elsewhere")
    with pytest.raises(bdh.Error, match=r"has trained on .*data\.txt|does not keep"):
        bdh.evaluate(model, sources=[{"dataset.train_split_ratio": 0.1}])
    write("data.txt", NEW * 9)
    with pytest.raises(bdh.Error, match=r"have changed since the run|does not keep"):
        bdh.evaluate(model)


def test_it_says_when_it_scores_trained_text():
    record = bdh.evaluate("run", data="data.txt", include_trained=True)
    assert (record["scored"], record["trained_on"]) == (len(TEXT) - 1, True)


@pytest.mark.parametrize("parent", ["run", "model.safetensors", "grown", "unrecorded"])
def test_a_parents_text_does_not_validate_its_child(parent):
    shutil.copytree("run", "unrecorded", ignore=shutil.ignore_patterns("data.json"))
    for changes in (
        {"dataset.train_split_ratio": 0.5},
        {"dataset.path": write("new.txt", NEW), "dataset.validation_files": [write("copy.txt", TEXT)]},
    ):
        config = bdh.load_config(on("data.txt"), {"training.init_from": parent, **changes})
        with pytest.raises(bdh.Error, match="has trained on text that would validate"):
            bdh.train(config, "child")
    assert not Path("child").exists()


def test_a_merge_knows_what_both_parents_trained_on():
    bdh.train(on("data.txt", **{"dataset.train_split_ratio": 0.99}), "greedy")
    with pytest.raises(bdh.Error, match="has trained on"):
        bdh.evaluate(bdh.merge("run", "greedy", "both"))


def test_a_fine_tune_learns_new_characters_and_a_score_refuses_them():
    text = "".join(np.random.default_rng(0).choice(list("абвгдежзик"), 600))
    for attempt in (lambda: bdh.load("run").score(text), lambda: bdh.evaluate("run", data=write("ru.txt", text))):
        with pytest.raises(bdh.Error, match="not in the vocabulary"):
            attempt()
    run = bdh.train(on("ru.txt", **{"training.init_from": "run", "optimizer.learning_rate": 1e-9}), "child")
    assert run.metrics["valid"]["loss"] > math.log(10)
    parent, child = bdh.load("run"), bdh.load("child")
    assert child.tokenizer.decode(child.tokenizer.encode(text + TEXT)) == text + TEXT
    old = parent.variables["params"]["embed"]
    np.testing.assert_allclose(child.variables["params"]["embed"][: len(old)], old, atol=1e-6)
    assert bdh.train({"training.max_iters": 3}, "child").metrics["valid"]["step"] == 3


def test_subwords_reach_across_the_end_of_a_prompt():
    bdh.train(on("data.txt", **{"dataset.tokenizer": {"type": "subword", "vocab_size": 400}}), "words")
    lm = bdh.load("words")
    whole = lm.score("3 dragons hatch").losses
    for cut in (9, 10, 12):
        np.testing.assert_allclose(lm.score("3 dragons hatch"[cut:], "3 dragons hatch"[:cut]).losses, whole[-1:], 1e-4)
    words = [text for token in range(lm.tokenizer.vocab_size) if (text := lm.tokenizer.decode([token]))[:1] == " "]
    best = min(zip(map(float, lm.score(words, context="3 dragons")), words, strict=True))[1]
    assert best != " " and lm.generate("3 dragons ", 1, temperature=0) == "3 dragons" + best
    lm.variables["params"]["lm_head"] *= 0  # the lowest allowed id wins, and that is a lone space
    assert len(lm.generate("3 dragons ", 1, temperature=0)) == len("3 dragons ") + 1


def test_pruning_reads_no_validation_text(monkeypatch):
    read = []
    monkeypatch.setattr("bdh.analysis.resizing.activity", lambda lm, text: read.append(text) or np.ones((2, 8)))
    bdh.prune("run", "half", multiplier=1)
    assert read == [TEXT[: int(0.9 * len(TEXT))]]


def test_a_new_model_destroys_no_results():
    shutil.rmtree("run/checkpoints")
    before = Path("run/metrics.jsonl").read_text()
    for command in (["grow", "grown", "--multiplier=6"], ["merge", "grown", "grown"]):
        assert main([*command, "--workdir=run"]) == 2
    assert Path("run/metrics.jsonl").read_text() == before
