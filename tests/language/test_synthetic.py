"""The generated tasks, each solved from its text alone by the rule that defines it."""

from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.language.data import open_rows
from bdh.runs.configs import compose
from tests import numpy_bdh

SMALL = {
    "model": {"n_layer": 1, "n_embd": 32, "n_head": 1, "mlp_internal_dim_multiplier": 2, "alibi_slopes": [0.0]},
    "dataset": {"symbols": 16, "pairs": 4, "max_records": 64},
    "training": {"block_size": 16, "batch_size": 16, "max_iters": 150, "eval_frequency": 0},
    "optimizer": {"type": "adamw", "learning_rate": 0.02},
    "runtime.mesh": {"data": 1, "neuron": 1},
}


def rows_of(length=40, **dataset):
    return open_rows(compose([{"dataset": dataset, "training.block_size": length}]))


def examples(**options):
    """For each, its text, the places of its answers, and those."""
    data = rows_of(**options)
    for row in data.stream(0, 1)[:50]:
        text, targets = (data.tokenizer.decode(row[name]) for name in ("tokens", "targets"))
        places = np.flatnonzero(row["answers"])
        yield text, places, "".join(targets[place] for place in places)


@pytest.mark.parametrize("distance", [None, 0, 9])
def test_recall_asks_for_each_keys_value_once(distance):
    counts, orders = set(), set()
    for text, places, answers in examples(type="recall", pairs=(2, 8), symbols=20, distance=distance):
        count = len(places)
        stored = dict(zip(text[: 2 * count : 2], text[1 : 2 * count : 2], strict=True))
        asked = [text[place] for place in places]
        assert sorted(asked) == sorted(stored)
        assert len(stored) == count
        assert not set(stored) & set(stored.values())
        assert answers == "".join(map(stored.get, asked))
        assert distance is None or places[0] == 2 * count + distance
        counts.add(count)
        orders.add(asked == list(stored))
    assert (counts, orders) == ({2, 8}, {True, False})


def test_selective_copying_leaves_out_the_blanks():
    for text, places, answers in examples(type="selective_copy", copied=5):
        assert answers == text[: text.index("?")].replace(".", "")
        assert places.tolist() == list(range(35, 40))


def test_induction_repeats_what_followed_the_first_mark():
    for text, places, answers in examples(type="induction"):
        first, *later = (place for place, char in enumerate(text) if char == "?")
        assert (places.tolist(), answers) == (later, 4 * text[first + 1])


def test_the_running_sum_never_shows_its_answers():
    for text, _, answers in examples(type="running_sum", symbols=3):
        assert answers == "".join(str(sum(map(int, text[: end + 1])) % 3) for end in range(40))


def test_examples_follow_from_the_seed_and_validation_has_others():
    data = rows_of(type="recall")
    first, again, other = ({row["tokens"].tobytes() for row in data.stream(seed, 1)[:200]} for seed in (0, 0, 1))
    assert first == again
    assert len(first | other | {row["tokens"].tobytes() for row in data.validation(1)}) == 400 + 512


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset.pairs": 20}, "block_size of at least 79"),
        ({"dataset.symbols": 10}, "symbols of at least 16"),
        ({"training.carry_state": True}, "whole examples"),
    ],
)
def test_an_impossible_task_is_refused(changes, message):
    with pytest.raises(bdh.Error, match=message):
        bdh.train(bdh.load_config("recall", changes), "run")
    assert not Path("run").exists()


@pytest.mark.thorough
def test_shifted_keys_learn_recall_and_only_answers_count():
    config = bdh.load_config("recall", SMALL, {"model.shifted_heads": 1})
    final, lm = bdh.train(config, "run").metrics["valid"], bdh.load("run")
    rows = list(open_rows(compose([config])).validation(1))
    logits = np.asarray(lm.model.apply(lm.variables, np.stack([row["tokens"] for row in rows]))[0])
    nats, hits = [], []
    for row, own in zip(rows, logits, strict=True):
        text = np.append(row["tokens"], row["targets"][-1])
        nats += list(numpy_bdh.surprise(np.vstack([own, own[-1:]]), text)[1:][row["answers"]])
        hits += list((own.argmax(-1) == row["targets"])[row["answers"]])
    assert len(nats) == 64 * 4
    assert (final["loss"], final["accuracy"]) == pytest.approx((np.mean(nats), np.mean(hits)), rel=1e-3)
    assert final["accuracy"] > 0.9  # guessing among the values that are left gives about 0.6

    with pytest.raises(bdh.Error, match="content of the dataset"):
        bdh.train(bdh.load_config(config, {"dataset.pairs": 3}), "run")
    with pytest.raises(bdh.Error, match="vocabulary is not that of"):
        bdh.evaluate("run", sources=[{"dataset.symbols": 18}])
