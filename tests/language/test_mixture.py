"""Several data sets in one run."""

import base64
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors

import bdh
from bdh.cli import main
from bdh.language.data import open_rows
from bdh.runs import configs
from tests.helpers import TEXT, TINY, assert_identical
from tests.training.test_recipes import OWN

PARTS = {
    "eggs": {"type": "text", "text": TEXT, "weight": 3},
    "upper": {"type": "text", "text": TEXT[:500].upper(), "weight": 1},
    "greek": {"type": "text", "text": "αβγδ " * 8, "weight": 0},
}
MIXED = {**TINY, "dataset": {"type": "mixture", "parts": PARTS}}


def rows_of(changes=None):
    return open_rows(configs.compose([MIXED, changes or {}]))


def texts(rows, seed, count, batch=4):
    return [rows.tokenizer.decode(row["tokens"]) for row in rows.stream(seed, batch)[:count]]


def test_each_part_has_its_share_in_an_order_that_the_seed_decides():
    rows = rows_of()
    drawn = texts(rows, 0, 400)
    assert sum(text.isupper() for text in drawn) == 100 and "α" not in "".join(drawn)
    assert drawn == texts(rows_of(), 0, 400) != texts(rows, 1, 400)
    assert rows.tokenizer.decode(rows.tokenizer.encode("αG g")) == "αG g"


def test_shares_count_tokens_and_not_padding():
    Path("qa.jsonl").write_text("".join(json.dumps({"text": f"Q{n:03}?", "answer": "YES"}) + "\n" for n in range(99)))
    rows = rows_of({"dataset.parts.upper": None, "dataset.parts.qa": {"path": "qa.jsonl", "answer_field": "answer"}})
    counts = np.zeros(2)
    for row in rows.stream(0, 4)[:1000]:
        counts[int(row["answers"].all())] += row["mask"].sum()
    assert counts[0] / counts.sum() == pytest.approx(0.25, abs=0.005)


def test_a_row_that_carries_its_state_reads_on_in_one_part():
    drawn = texts(rows_of({"training.carry_state": True}), 0, 20)
    assert "".join(drawn[0::4]) == TEXT[:80] and "".join(drawn[3::4]) == TEXT[:80].upper()
    with pytest.raises(bdh.Error, match="weights that give whole rows"):
        rows_of({"training.carry_state": True}).stream(0, 2)


def test_subwords_are_learned_from_all_parts_that_train():
    tokenizer = rows_of({"dataset.tokenizer.type": "subword"}).tokenizer
    assert [len(tokenizer.encode(word)) for word in (" dragons", " DRAGONS", "αβ")] == [1, 1, 4]


def test_each_part_is_validated_as_it_is_alone():
    run = bdh.train(bdh.load_config(MIXED, {"training.eval_batches": 1}), "run")
    lm, valid = bdh.load("run"), run.metrics["valid"]
    for name, part in PARTS.items():
        tail = part["text"][int(0.9 * len(part["text"])) :]
        losses = [lm.score(tail[start : start + 17]).losses for start in range(0, len(tail) - 1, 16)]
        assert valid[f"{name}/loss"] == pytest.approx(np.concatenate(losses).mean(), 1e-4)
    assert valid["loss"] == pytest.approx(0.75 * valid["eggs/loss"] + 0.25 * valid["upper/loss"])
    assert all("greek/loss" in line for line in run.history if line["split"] == "valid")
    assert bdh.evaluate("run")["greek/loss"] == pytest.approx(valid["greek/loss"], 1e-6)
    Path("greek.txt").write_text(PARTS["greek"]["text"], encoding="utf-8")
    assert bdh.evaluate("run", data="greek.txt")["trained_on"] is False

    bdh.save(lm, "m.safetensors")
    with safetensors.safe_open("m.safetensors", "numpy") as file:
        assert b"hatch" not in base64.b64decode(json.loads(file.metadata()["bdh"])["files"]["config.json"])
    with pytest.raises(bdh.Error, match="does not keep its author's data"):
        bdh.evaluate("m.safetensors")
    with pytest.raises(bdh.Error, match="cannot resume"):
        bdh.train({"dataset.parts.upper.weight": 2}, "run")


def test_flags_reach_the_parts_and_data_counts_the_passes(capsys):
    Path("2024").write_text("x" * 1778)
    Path("mixed.json").write_text(json.dumps(MIXED))
    flags = ["--config.dataset.parts.new.path=2024", "--config.dataset.parts.new.weight=4"]
    assert main(["data", "-c", "mixed.json", *flags, "--config.training.max_iters=100"]) == 0
    shown = capsys.readouterr().out  # 100 steps of 64 tokens, half of them from 1,600
    assert "new: 50.0% of the tokens; the run reads it 2.00 times" in shown and "greek: validates only" in shown


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eggs.wieght": 1}, "did you mean dataset.parts.eggs.weight"),
        ({"eggs.weight": -1}, "parts.eggs: .*weight must be >= 0"),
        ({"eggs.weight": 0, "upper.weight": 0}, "a weight above 0"),
        ({"eggs.tokenizer.type": "byte"}, "one tokenizer"),
        ({"eggs.type": "recall"}, "parts.eggs.type must be one of"),
        ({"more.path": "absent.txt"}, "parts.more: .*absent.txt"),
        ({"more": {**PARTS["eggs"], "train_split_ratio": 0.5}}, "trains on what another validates on"),
    ],
)
def test_a_mistake_names_its_part(changes, message):
    with pytest.raises(bdh.Error, match=message):
        rows_of({"dataset.parts": changes})


def test_a_strangers_part_fetches_nothing(_language_run):
    config = bdh.load_config(MIXED, {"dataset.parts.far": {"type": "shakespeare", "url": "http://127.0.0.1:9/x"}})
    bdh.save(bdh.load(_language_run), "run")
    Path("run/config.json").write_text(config.to_json())
    with pytest.raises(bdh.Error, match=r"dataset\.parts\.far\.url=.* would fetch"):
        bdh.evaluate("run")


@pytest.mark.slow
def test_a_killed_run_with_an_own_optimizer_an_average_and_a_mixture_ends_the_same():
    Path("own.py").write_text(OWN)
    changes = {"optimizer.type": "own.py:signs", "optimizer.ema": 0.9, "training.max_iters": 300}
    Path("all.json").write_text(json.dumps(MIXED | changes | {"training.checkpoint_frequency": 20}))
    command = [sys.executable, "-m", "bdh", "train", "-c", "all.json"]
    with subprocess.Popen([*command, "--workdir=run"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(Path("run/checkpoints").glob("[2-9][0-9]")):
            time.sleep(0.01)
        process.kill()
    assert bdh.load("run").step < 300
    for folder in ("run", "unbroken"):
        bdh.train("all.json", folder)
    for raw in (False, True):
        assert_identical(bdh.load("run", raw=raw).variables, bdh.load("unbroken", raw=raw).variables)
    assert Path("run/metrics.jsonl").read_bytes() == Path("unbroken/metrics.jsonl").read_bytes()
