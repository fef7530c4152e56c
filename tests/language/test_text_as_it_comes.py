"""Text as other tools leave it, and `bdh data`."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import xopen

import bdh
from bdh import logs
from bdh.cli import main
from bdh.runtime import encodings
from tests.language.test_text import POEM, prepared, text_of, write


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("path", ["snapshot/a.jsonl", "snapshot/*.jsonl", "snapshot", "latest"])
def test_a_link_has_the_format_of_its_name_or_else_of_its_target(path):
    for name in ("blobs/9f2c", "b.jsonl"):
        write(name, jsonl({"text": "one"}))
    Path("snapshot").mkdir()
    os.symlink("../blobs/9f2c", "snapshot/a.jsonl")
    os.symlink("b.jsonl", "latest")
    assert text_of(path) == "one\n"


@pytest.mark.parametrize("suffix", encodings.COMPRESSED)
def test_compressed_records_and_a_download_that_was_unpacked_under_its_name(suffix):
    with xopen.xopen(f"a.jsonl{suffix}", "w", threads=0) as file:
        file.write(jsonl({"text": POEM}))
    assert text_of(f"a.jsonl{suffix}") == text_of(write(f"b.JSONL{suffix}", jsonl({"text": POEM}))) == POEM + "\n"
    whole = Path(f"a.jsonl{suffix}").read_bytes()
    for damaged in (whole[:-9], whole[:20] + bytes(30) + whole[50:]):
        with pytest.raises(bdh.Error, match=f"c.txt{suffix} cannot be read"):
            prepared(write(f"c.txt{suffix}", damaged))


def test_text_that_begins_as_bzip2_does_is_text():
    assert text_of(write("a.txt", "BZh, said the bee")) == "BZh, said the bee"


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_tar_file_is_called_an_archive(compress):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.add(write("a.txt", POEM))
    with pytest.raises(bdh.Error, match="books is a tar archive; unpack it"):
        prepared(write("books", compress(data.getvalue())))


def test_line_ends_are_the_same_wherever_a_block_ends():
    rng = random.Random(0)
    for _ in range(300):
        lines = ["x" * rng.randrange(1, 5) for _ in range(8)]
        text = encodings.Text(
            io.StringIO("".join(line + rng.choice(["\n", "\r", "\r\n", "\r\r\n"]) for line in lines), "")
        )
        size = rng.randrange(3, 9)
        text.read = lambda read=text.read, size=size: read(size)
        assert list(text.lines(100)) == [line + "\n" for line in lines]


@pytest.mark.parametrize("offset", [3, 9000])
def test_a_zero_byte_is_text_at_any_offset(offset):
    assert text_of(write("a.txt", text := "x" * offset + "\0\x1b\x0c log")) == text


def test_a_stray_carriage_return_shifts_no_pair():
    write("t.en", "a\nb\rb\nc\u2028c\n")
    write("t.de", "A\rB\rC\r")
    options = {"type": "parallel", "languages": ("en", "de"), "target_language": "de"}
    assert text_of("t.{language}", **options) == "<F:en>a<T:de>A<F:en>b b<T:de>B<F:en>c\u2028c<T:de>C"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"one\n2\ttwo\n3\tthree"\n', '"one\ntwo\nthree"\n'),
        ("a.tsv", 'id\ttext\n1\t"one\nline more"\n2\t"two"\n', "one\nline more\ntwo\n"),
        ("a.csv", "id, text\n1, one\n2, two\n", "one\ntwo\n"),
        ("a.csv", "text ; id\none ; 1\ntwo ; 2\n", "one\ntwo\n"),
        ("a.csv", "id,text\n1,  indented\n", "  indented\n"),
        ("a.jsonl", '{"text": "one"}\n{"text": NaN}\n{"id": 3}\n{"text": "two"}', "one\ntwo\n"),
        ("array.jsonl", '[\n {"text": "one"},\n {"text": "two"}\n]', "one\ntwo\n"),
        ("columns.json", '{"id": {"0": 7, "5": 8}, "text": {"0": "one", "5": "two"}}', "one\ntwo\n"),
        ("lists.json", '{"id": [7, 8], "text": ["one", "two"]}', "one\ntwo\n"),
        ("index.json", '{"0": {"text": "one"}, "5": {"text": "two"}}', "one\ntwo\n"),
        ("split.json", '{"columns": ["id", "text"], "index": [0, 5], "data": [[7, "one"], [8, "two"]]}', "one\ntwo\n"),
        ("table.json", '{"schema": {"fields": []}, "data": [{"text": "one"}, {"text": "two"}]}', "one\ntwo\n"),
        ("lone.json", '{"text": "one", "tags": ["a", "b"]}', "one\n"),
    ],
)
def test_tables_as_other_tools_write_them(name, content, expected):
    assert text_of(write(name, content)) == expected


def test_a_field_may_be_missing_from_records_or_files_but_not_from_all():
    write("d/1.jsonl", jsonl({"q": "a"}))
    write("d/2.jsonl", jsonl({"q": "b"}, {"q": "c", "hint": "!"}))
    assert text_of("d", template="{q}{hint}") == "a\nb\nc!\n"
    with pytest.raises(bdh.Error, match="no field 'hnit'"):
        prepared("d", template="{q}{hnit}", max_records=1)


def test_dotted_names_reach_inside():
    records = [{"Pair": {"en": "door", "de": ["Tür"]}, "a.b": "!", "score": float("nan")}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    for path in ("a.parquet", write("a.jsonl", jsonl(*records)), write("a.json", json.dumps(records[0]))):
        assert text_of(path, template="{pair.en}={pair.de.0}{a.b}{score}") == "door=Tür!\n"
        assert text_of(path, text_fields=["pair.en"]) == "door\n"
        with pytest.raises(bdh.Error, match=r"no field 'pair\.fr'"):
            prepared(path, text_fields=["pair.fr"])


@pytest.mark.parametrize(("role", "content"), [("role", "content"), ("from", "value")])
def test_a_chat_in_running_text_has_a_line_a_turn(role, content):
    chat = {"talk": [{role: "human", content: 'Say "hi"'}, {role: "gpt", content: "hi"}]}
    for path in (write("a.jsonl", jsonl(chat)), write("a.json", json.dumps(chat))):
        assert text_of(path, text_fields=["talk"]) == 'human: Say "hi"\ngpt: hi\n'


@pytest.mark.parametrize("options", [{}, {"answer_field": "a"}])
def test_half_an_emoji_is_replaced_and_counted(options, capsys):
    path = write("a.jsonl", jsonl({"text": "cut \ud83d", "a": "b"}, {"text": "\ude00 \U0001f600", "a": "b"}))
    assert [char for char in text_of(path, **options) if ord(char) > 127] == ["\ufffd", "\ufffd", "\U0001f600"]
    assert "a.jsonl: 2 halves of characters" in capsys.readouterr().err


def test_a_prompt_with_a_missing_field_is_counted(capsys):
    prepared(write("a.jsonl", jsonl({"text": "why", "a": "b"}, {"a": "c"})), answer_field="a")
    assert "1 records have a null or missing field" in capsys.readouterr().err


def test_a_backslash_and_an_n_get_a_hint(capsys):
    logs._said.clear()
    prepared(write("a.jsonl", jsonl({"q": "a"})), template="{q}\\n", field_separator="\\t")
    assert capsys.readouterr().err.count("quote the value as $'") == 2


def test_what_describes_a_data_set_is_left_out_and_named(capsys):
    logs._said.clear()
    for folder, name, content in (("set", "a.jsonl", jsonl({"text": "one"})), ("code", "a.py", "one\n")):
        for each, text in {
            name: content,
            "README.md": "read\n",
            "License": "free\n",
            "dataset_info.json": "{}",
        }.items():
            write(f"{folder}/{each}", text)
    assert text_of("set") == text_of("set/*") == "one\n"
    assert "License, README.md, dataset_info.json" in capsys.readouterr().err
    assert (text_of("code"), text_of("set/README.md")) == ("free\nread\none\n", "read\n")


def test_brackets_that_exist_are_no_pattern():
    for name in ("n [24]/x [1]/a.txt", "n [24]/b [v2] end.txt", "n [24]/c.txt", "n 2/d.txt"):
        write(name, Path(name).name[0] * 2 + "\n")
    assert text_of("n [24]/**/*.txt") == "bb\ncc\naa\n"
    assert [text_of(path) for path in ("*/x [1]/*", "n [24]/b [v2]*", "n [12]/*")] == ["aa\n", "bb\n", "dd\n"]
    assert len(prepared("n [24]", validation_files=["n [24]/c*"]).valid) == 3


def test_nanogpts_token_files():
    ids = np.arange(200, dtype="<u2")
    options = {"validation_files": [write("val.bin", ids[:9].tobytes())], "tokenizer": {"type": "byte"}}
    found = prepared(write("train.bin", ids.tobytes()), **options)
    assert (found.train.tolist(), found.valid.tolist()) == (ids.tolist(), ids[:9].tolist())
    for kind in ("char", "subword"):
        with pytest.raises(bdh.Error, match=r"train\.bin holds token ids.*name their tokenizer"):
            prepared("train.bin", tokenizer={"type": kind})
    with pytest.raises(bdh.Error, match="such as 50256, but the tokenizer has only 256"):
        prepared(write("gpt.bin", np.array([1, 50256], "<u2").tobytes()), **options)
    for dtype in ("<u4", "<i8"):
        assert prepared(write("wide.bin", ids.astype(dtype).tobytes()), **options).train.tolist() == ids.tolist()
    assert text_of(write("text.bin", POEM)) == POEM


@pytest.mark.parametrize("tokenizer", ["char", "byte", "subword"])
def test_bdh_data_shows_each_split_exactly(tokenizer, capsysbinary):
    write("d/train.txt", (POEM + "\x1b\n") * 40)
    write("d/valid.txt", POEM)
    options = {"type": "files", "path": "d", "validation_files": "d/valid.txt", "tokenizer.type": tokenizer}
    command = ["data", *(f"--config.dataset.{key}={value}" for key, value in options.items())]
    for split in ("train", "valid"):
        assert main([*command, f"--show={split}"]) == 0
        assert capsysbinary.readouterr().out == Path(f"d/{split}.txt").read_bytes()
    assert main(command) == 0
    train, valid, vocabulary, example = capsysbinary.readouterr().out.decode().splitlines()
    assert train.endswith("train.txt") and valid.endswith("valid.txt") and "Žluťoučký kůň 🐉\\nsecond" in example
    assert tokenizer != "byte" or (valid.split()[1], vocabulary.split()[1]) == (str(len(POEM.encode())), "256")
    assert main([*command, "--show=test"]) == 2
