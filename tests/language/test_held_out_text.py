"""Held-out text never trains, and a tokenizer loses none."""

import json

import numpy as np
import pytest

import bdh
from bdh.language.text.packing import PackedDocuments
from bdh.training.lineage import Lineage
from tests.helpers import TEXT
from tests.language.test_text import byte_level_bpe, prepared, text_of, write

BOOK = "".join(f"Дракон {count} sleeps on {count * count} coins.\n" for count in range(90))


def sides(path, **options):
    found = prepared(path, **options)
    return found.tokenizer.decode(found.train), found.tokenizer.decode(found.valid)


@pytest.mark.parametrize(
    "names",
    [
        "wiki.train.txt wiki.valid.txt wiki.test.txt",
        "train/a.txt Val/a.txt TEST/a.txt",
        "Stories-train.txt Stories-validation.txt Stories-test.txt",
        "en/train_00.txt en/dev_00.txt en/test_00.txt",
        "corpus.txt valid.txt test.txt",
        "data.txt data_val.txt data_test.txt",
    ],
)
@pytest.mark.parametrize("path", ["d", "d/**/*.txt"])
def test_splits_go_by_their_names(names, path):
    for name, text in zip(names.split(), ("aaa\n", "bbb\n", "ccc\n"), strict=True):
        write(f"d/{name}", text)
    assert sides(path) == ("aaa\n", "bbb\n")
    assert text_of(f"d/{names.split()[2]}") == "ccc\n"
    assert sorted(text_of(path, lineage=Lineage(rules=1)).split()) == ["aaa", "bbb", "ccc"]


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        ("data.jsonl", "prepare.py run.sh README.md LICENSE-MIT"),
        ("license_plates.txt notice_001.txt", "prepare.py NOTICE.txt"),
        ("README.md requirements.txt test.py train.py", ""),
        ("a_driving_test.txt the_last_train.txt", ""),
    ],
)
def test_a_folder_gives_its_data_and_no_more(kept, dropped):
    for name in (*kept.split(), *dropped.split()):
        write(f"d/{name}", json.dumps({"text": name}) if name.endswith("jsonl") else f"{name}\n")
    assert text_of("d").split() == kept.split()


def test_copies_stay_on_one_side():
    write("d/book.txt", BOOK)
    alone = sides("d")
    write("d/book (copy).txt", "\ufeff" + BOOK.replace("\n", "\r\n"))
    assert sides("d") == sides("d") == alone
    with pytest.raises(bdh.Error, match=r"held\.txt would validate, but it has the text of .*book"):
        prepared("d", validation_files=[write("held.txt", BOOK)])
    write("d/other.txt", TEXT)
    assert sides("d", validation_files=["held.txt"]) == (TEXT, BOOK)


@pytest.mark.parametrize("tokenizer", ["char", "byte", "subword", "pretrained"])
def test_every_tokenizer_validates_on_the_same_text(tokenizer):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    file = byte_level_bpe(added_tokens=[{"id": 265, "content": "</s>", "special": True, **flags}])
    options = {"tokenizer": {"type": tokenizer, "name": file if tokenizer == "pretrained" else None, "vocab_size": 330}}
    text = BOOK + "\0\1\2\3" + TEXT + BOOK[:900]
    cut = int(0.9 * len(text))
    assert sides(write("a.txt", text), **options) == (text[:cut], text[cut:])
    write("a.jsonl", "".join(json.dumps({"text": line, "a": "yes"}) + "\n" for line in (BOOK + TEXT).splitlines()))
    ends = np.cumsum([len(line) + 5 for line in (BOOK + TEXT).splitlines()])
    found = prepared("a.jsonl", answer_field="a", **options)
    assert (found.starts < len(found.train)).sum() == (ends <= int(0.9 * ends[-1])).sum()


def llama_like(**model):
    vocabulary = ["<unk>", "</s>", "▁", "\n", *"abcdefghijklmnopqrstuvwxyz", "▁m"]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    back = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "decoder": {"type": "Sequence", "decoders": [back, {"type": "Fuse"}, strip]},
        "model": {"type": "BPE", "merges": ["▁ m"], "vocab": {each: n for n, each in enumerate(vocabulary)}, **model},
    }
    return {"type": "pretrained", "name": write("llama.json", json.dumps(definition))}


def test_no_space_goes_before_a_record():
    write("a.jsonl", '{"text": "a mill"}\n{"text": " the fox"}\n' * 5)
    assert text_of("a.jsonl", tokenizer=llama_like()) == "a mill\n the fox\n" * 5


@pytest.mark.parametrize("model", [{}, {"unk_token": "<unk>"}], ids=["dropped", "unknown"])
def test_a_tokenizer_that_loses_text_is_refused(model):
    with pytest.raises(bdh.Error, match=r"loses text: 'while \{"):
        prepared(write("a.txt", "while { go }\n" * 9), tokenizer=llama_like(**model))


def test_every_answer_validates_however_long_its_question():
    write("train.jsonl", json.dumps({"text": "short", "a": "yes"}))
    write("held.jsonl", "".join(json.dumps({"text": "?" * length, "a": "no"}) + "\n" for length in (2, 40, 3)))
    corpus = prepared("train.jsonl", validation_files=["held.jsonl"], answer_field="a")
    rows = list(PackedDocuments(corpus, 16).validation(2))
    assert "".join(corpus.tokenizer.decode(row["targets"][row["answers"]]) for row in rows) == "no\2" * 3
    with pytest.raises(bdh.Error, match=r"has 44 tokens.*block_size to at least 6"):
        PackedDocuments(corpus, 5)


def test_what_was_skipped_is_said_each_time(capsys):
    write("a.jsonl", '{"text": "some words"}\n{"text": null}\n')
    for fresh in (True, False):
        prepared("a.jsonl")
        said = capsys.readouterr().err
        assert "skipped 1 records" in said and ("Tokenizing" in said) == fresh


SAYINGS = [f"The dragon numbered {count:03} sleeps on its own coins." for count in range(40)]


def write_records(name, texts):
    return write(name, "".join(json.dumps({"text": text, "answer": "so"}) + "\n" for text in texts))


@pytest.mark.parametrize("options", [{}, {"answer_field": "answer"}, {"tokenizer": {"type": "subword"}}])
def test_copies_of_a_record_stay_on_one_side(options):
    write_records("twice.jsonl", SAYINGS * 2)
    write_records("once.jsonl", SAYINGS)
    assert sides("twice.jsonl", **options) == sides("once.jsonl", **options)

    write_records("d/train.jsonl", SAYINGS[:30])
    write_records("d/valid.jsonl", SAYINGS[25:])
    for text, wanted in zip(sides("d", **options), (SAYINGS[:25], SAYINGS[25:]), strict=True):
        assert [saying for saying in SAYINGS if saying in text] == wanted


def test_copies_of_a_sentence_pair_stay_on_one_side():
    for language in ("en", "de"):
        write(f"train.{language}", "\n".join(SAYINGS[:30]))
        write(f"valid.{language}", "\n".join([SAYINGS[0], *SAYINGS[30:]]))
    train, valid = sides(
        "train.{language}", type="parallel", languages=("en", "de"), validation_files=("valid.{language}",)
    )
    assert [saying for saying in SAYINGS if saying in train] == SAYINGS[1:30] and SAYINGS[0] in valid


def test_records_that_recur_within_training_or_are_short_all_stay():
    texts = [*SAYINGS[:5], *SAYINGS[:5], "yes", *SAYINGS[5:], "yes"]
    assert "".join(sides(write_records("d.jsonl", texts))).splitlines() == texts


def test_validation_files_that_hold_the_training_records_are_refused():
    write_records("d/train.jsonl", SAYINGS)
    write_records("d/valid.jsonl", SAYINGS[::-1])
    with pytest.raises(bdh.Error, match="40 of 40 training records are in the validation files"):
        sides("d")
