"""Translations, answers and chats: whole documents in rows, with the loss on the answers alone."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.language.data import open_rows
from bdh.runs.configs import compose
from tests.helpers import TINY, tiny

PAIRS = [(f"{count} Drachen", f"{count} dragon{'s' * (count % 4)}") for count in range(30)]


def rows_of(length=64, **dataset):
    layer = {"dataset": {"type": "files", "tokenizer.type": "byte", **dataset}, "training.block_size": length}
    return open_rows(compose([layer]))


def documents(rows):
    """Each as text, with the counted bytes in brackets and $ for the end token."""
    found = []
    for row in rows:
        assert not (row["answers"] & ~row["mask"]).any()
        ids, counted = np.append(row["tokens"], row["targets"][-1]), np.append(False, row["answers"])
        for token, counts, first in zip(ids, counted, [*row["reset"], False], strict=True):
            found += [""] * int(first and bool(token))
            if token:
                found[-1] += ("[{}]" if counts else "{}").format("$" if token == 255 else chr(token))
    return [document.replace("][", "") for document in found]


def everything(data):
    return documents([*data.epoch(), *data.validation(4)])


def write_records(records, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


@pytest.fixture
def parallel():
    for language, lines in zip(("de", "en"), zip(*PAIRS, strict=True), strict=True):
        Path(f"text.{language}").write_text("\n".join([*lines[:5], "", *lines[5:]]))
    return {"type": "parallel", "path": "text.{language}", "languages": ["en", "de"], "answers_only": True}


def test_every_translation_is_whole_in_one_row_and_one_split(parallel):
    data = rows_of(80, **parallel, target_language="en")
    assert everything(data) == [f"<F:de>{german}<T:en>[{english}\n]" for german, english in PAIRS]
    assert (len(documents(data.epoch())), len(data.epoch()), len(data.validation(4))) == (27, 14, 4)
    assert sorted(documents(data.stream(3, 2)[:14])) == sorted(documents(data.epoch()))
    assert {document[:6] for document in everything(rows_of(**parallel))} == {"<F:de>", "<F:en>"}


def test_a_document_that_is_too_long_is_cut_or_refused(parallel, capsys):
    assert everything(rows_of(24, **parallel, target_language="en"))[0] == "<F:de>0 Drachen<T:en>[0 dr]"
    assert "are cut to training.block_size" in capsys.readouterr().err
    with pytest.raises(bdh.Error, match="no training document has an answer within"):
        rows_of(8, **parallel)


@pytest.mark.thorough
def test_the_validation_loss_is_that_of_each_answer_after_its_own_prompt(parallel):
    changes = {"dataset": {**parallel, "target_language": "en", "train_split_ratio": 0.8}, "training.block_size": 80}
    run, lm = bdh.train(tiny(changes), "run"), bdh.load("run")
    scores = [lm.score(f"{english}\n", f"<F:de>{german}<T:en>") for german, english in PAIRS[24:]]
    assert run.metrics["valid"]["loss"] == pytest.approx(np.concatenate([each.losses for each in scores]).mean(), 1e-4)


def test_prompts_and_answers(capsys):
    path = write_records([{"q": german, "a": english} for german, english in [*PAIRS, ("unanswered", None)]])
    found = everything(rows_of(path=path, text_fields=["q"], answer_field="a"))
    assert found == [f"{german}\n[{english}$]" for german, english in PAIRS]
    assert "skipped 1 records without an answer" in capsys.readouterr().err
    assert everything(rows_of(path=path, template="Q: {q} A: ", answer_field="A"))[0] == "Q: 0 Drachen A: [0 dragon$]"
    with pytest.raises(bdh.Error, match="follows the prompt by itself"):
        rows_of(path=path, template="{q}{a}", answer_field="a")


@pytest.mark.parametrize("style", ["openai", "sharegpt", "csv"])
def test_chats_count_the_assistants_turns(style):
    said = [("system", "be brief"), ("user", "hi"), ("assistant", "ho"), ("user", "and?"), ("assistant", "no")]
    chat = [{"role": role, "content": text} for role, text in said]
    if style == "sharegpt":
        chat = [{"from": {"user": "Human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in said]
    path = write_records([{"chat": chat}] * 10)
    if style == "csv":
        with open(path := "data.csv", "w", newline="") as file:
            csv.writer(file).writerows([["id", "chat"], *[[1, json.dumps(chat)]] * 10])
    expected = "system:\nbe brief\nuser:\nhi\nassistant:\n[ho$]\nuser:\nand?\nassistant:\n[no$]"
    assert everything(rows_of(100, path=path, chat_field="chat")) == [expected] * 10


def test_a_broken_chat_names_its_line():
    path = write_records([{"chat": [{"role": "assistant", "content": "a"}]}, {"chat": [{"role": "user"}]}])
    with pytest.raises(bdh.Error, match=r"line 2.*needs a role and a text"):
        rows_of(path=path, chat_field="chat")


def test_running_text_can_mark_the_ends_of_its_records():
    data = rows_of(7, path=write_records([{"text": "abc"}] * 10), end_token=True)
    assert data.epoch()[0]["tokens"].tolist() == [*b"abc\n", 255, *b"ab"]


@pytest.mark.thorough
def test_a_fine_tuned_model_answers_and_stops():
    bdh.train(tiny({"training.max_iters": 2}), "parent")
    path = write_records([{"text": "3 dragons", "answer": "7 eggs."}] * 40)
    changes = {"dataset": {"type": "files", "path": path, "answer_field": "answer"}, "model.dropout": 0.0}
    changes |= {"training": {"init_from": "parent", "block_size": 20, "max_iters": 80, "eval_frequency": 0}}
    bdh.train(bdh.load_config(TINY, changes, {"optimizer.learning_rate": 0.03}), "tuned")
    lm = bdh.load("tuned")
    assert lm.generate("3 dragons\n", 50, temperature=0) == "3 dragons\n7 eggs."
    assert "".join(lm.stream("3 dragons\n", -1, temperature=0)) == "3 dragons\n7 eggs."
