import concurrent.futures
import gzip
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import bdh
from bdh.language.text import corpus, documents, records, windows
from bdh.language.text.config import DatasetConfig
from bdh.language.tokenizers import read_tokenizer
from tests.helpers import TEXT, tiny

POEM = "Žluťoučký kůň 🐉\nsecond line\n\nlast"


def prepared(path=None, **options):
    return corpus.prepare(DatasetConfig(**{"type": "files", "path": path, "cache_dir": "cache", **options}))


def text_of(path=None, **options):
    found = prepared(path, **options)
    return found.tokenizer.decode(np.concatenate([found.train, found.valid]))


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["a.txt", "A.TXT.GZ"])
def test_the_same_text_gives_the_same_tokens_however_saved(encoding, newline, name):
    data = POEM.replace("\n", newline).encode(encoding)
    write(name, gzip.compress(data) if name.endswith("GZ") else data)
    assert text_of(name) == POEM
    assert prepared(name).fingerprint == prepared(type="text", text=POEM).fingerprint


def test_other_encodings_and_raw_bytes():
    write("old.txt", b"plain\r\nagain\r\ncaf\xe9")
    with pytest.raises(bdh.Error, match=r"old.txt, line 3, byte 17: not valid utf-8; set dataset.encoding"):
        prepared("old.txt")
    assert text_of("old.txt", encoding="cp1252") == "plain\nagain\ncafé"
    data = b"\xef\xbb\xbf\r\n" + bytes(range(256)) * 600
    raw = prepared(write("any.bin", data), encoding="raw", tokenizer={"type": "byte"})
    assert raw.train.tobytes() + raw.valid.tobytes() == data
    with pytest.raises(bdh.Error, match="zero byte"):
        prepared(write("wide.txt", "no mark".encode("utf-16-le")))


RECORDS = ['one, "two"; {three}', "line\nbreak\tand tab", "ü" * 200_000]
QUOTED = ['"' + record.replace('"', '""') + '"' for record in RECORDS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n\n".join(json.dumps({"id": 1, "text": text}) for text in RECORDS)),
        ("a.JSON", json.dumps([{"Text": text} for text in RECORDS], indent=1)),
        ("nan.json", json.dumps([{"score": float("nan"), "text": text} for text in RECORDS])),
        ("strings.json", json.dumps(RECORDS)),
        ("lines.json", "\n".join(json.dumps({"text": text}) for text in RECORDS)),
        ("a.csv", "id,text\n" + "".join(f"1,{text}\n\n,\n" for text in QUOTED)),
        ("a.CSV", "\ufeffPoems, collected\r\n\r\n TEXT ;id\r\n" + "".join(f"{text};1\r\n" for text in QUOTED)),
        ("title.csv", "Text\nid,text\n" + "".join(f"1,{text}\n" for text in QUOTED)),
        ("tabs.csv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in QUOTED)),
        ("a.tsv", "text\n" + "\n".join(QUOTED)),
    ],
    ids=lambda value: value[:10],
)
def test_record_formats(name, content):
    assert text_of(write(name, content)) == "".join(record + "\n" for record in RECORDS)
    assert prepared(name).starts.tolist() == [0, 20, 39]


def test_tab_separated_text_may_have_bare_quotes():
    assert (
        text_of(write("a.tsv", 'id\ttext\n1\t"Hello," she said\n2\tit is 5" long\n'))
        == '"Hello," she said\nit is 5" long\n'
    )


def test_a_json_array_is_streamed_across_blocks():
    texts = [f"record {number} é\\" * 50 for number in range(3000)]
    assert text_of(write("big.json", json.dumps([{"text": text} for text in texts]))) == "\n".join(texts) + "\n"


def test_parquet_fields_templates_and_caps(monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table({"Q": ["{a}", "two", "three"], "a": [1, None, 3]}), "a.parquet")
    assert text_of("a.parquet", text_fields=["q", "a"], field_separator="|") == "{a}|1\ntwo|\nthree|3\n"
    assert text_of("a.parquet", template="{{{Q}}} = {a}", max_records=1) == "{{a}} = 1\n"
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(bdh.Error, match=r"\[parquet\]"):
        prepared("a.parquet", text_fields=["a"])


def test_null_records_are_counted_aloud(capsys):
    assert text_of(write("a.jsonl", '{"text": null}\nnull\n{"text": "kept"}\n')) == "kept\n"
    assert "a.jsonl: skipped 2 records" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', "line 3: malformed JSON"),
        ("a.jsonl", '\n{"body": "b", "id": 1}\n{"body": "c"}', "line 2: no field 'text'; the fields are 'body', 'id'"),
        ("a.jsonl", "[1, 2]", "line 1: a record must be a JSON object"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: malformed JSON"),
        ("a.json", '[{"text": "a"},\n\n{"text" "b"}, {"text": "long enough to go on"}]', "line 3: malformed JSON"),
        ("a.csv", "A title\nid;body\n1;a", "line 2: no field 'text'; the fields are 'id', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d', "line 4: malformed row (3 fields under a header of 2)"),
        ("a.csv", 'id,text\n1,"never closed\n2,b', "line 2: malformed row"),
        ("a.parquet", "not parquet", "not a readable Parquet file"),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-20], "cannot be read"),
        ("a.txt", "", "holds no text"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files_are_named_with_the_place(name, content, message):
    with pytest.raises(bdh.Error) as caught:
        prepared(write(name, content))
    assert name in str(caught.value)
    assert message in str(caught.value)
    assert not list(Path("cache").rglob("*.bin"))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")])
def test_an_oversized_record_is_refused(name, start, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 1000)
    with pytest.raises(bdh.Error, match="limit of 1,000 characters"):
        prepared(write(name, start + "x" * 5000))


def test_folders_globs_and_validation_files():
    for name in ["d/b.txt", "d/a.txt", "d/sub [1]/c.txt", "d/.DS_Store", "d/.git/x.txt", "d/Thumbs.db", "d/z.md"]:
        write(name, Path(name).stem * 2)
    assert text_of("d") == "aa\nbb\ncc\nzz"
    assert text_of("d/**/*.txt") == "aa\nbb\ncc"
    assert text_of("d/sub [1]") == "cc"
    split = prepared("d", validation_files=["d/b.txt"])
    assert [split.tokenizer.decode(part) for part in (split.train, split.valid)] == ["aa\ncc\nzz", "bb"]


def test_the_cache_is_reused_until_the_source_changes(monkeypatch):
    assert text_of(write("a.txt", "first text")) == "first text"
    with monkeypatch.context() as patch:
        patch.setattr(documents, "file_pieces", None)
        assert text_of("a.txt", train_split_ratio=0.5) == "first text"
    times = os.stat("a.txt")
    os.utime(write("b.txt", "other text"), ns=(times.st_atime_ns, times.st_mtime_ns))
    os.replace("b.txt", "a.txt")
    assert text_of("a.txt") == "other text"
    [tokens] = Path("cache").rglob("tokens.bin")
    tokens.write_bytes(b"torn")
    assert text_of("a.txt") == "other text"


def test_interrupted_and_concurrent_preparations_leave_a_good_cache(monkeypatch):
    write("a.txt", TEXT * 500)
    whole = documents.file_pieces

    def interrupted(*arguments):
        yield from whole(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(documents, "file_pieces", interrupted)
        prepared("a.txt")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert len({found.fingerprint for found in pool.map(prepared, ["a.txt"] * 3)}) == 1
    assert text_of("a.txt") == TEXT * 500
    assert len(list(Path("cache").rglob("tokens.bin"))) == 1


def test_a_vocabulary_is_written_if_absent_and_read_if_present():
    options = {"tokenizer": {"vocab_path": "vocab.json"}}
    prepared(write("a.txt", "abc"), **options)
    assert json.loads(Path("cache/vocab.json").read_text())["chars"][4:] == ["a", "b", "c"]
    write(
        "cache/vocab.json",
        '{"chars": ["\\u0000", "\\u0001", "\\u0002", "\\u0003", "é", "a"], "bos": 1, "eos": 2, "pad": 0, "unk": 3}',
    )
    assert prepared(write("b.txt", "aéb" * 9), **options).train[:3].tolist() == [5, 4, 6]
    assert json.loads(Path("cache/vocab.json").read_text())["chars"][4:] == ["é", "a"]
    write("cache/vocab.json", '{"chars": ["0", "1", "2", "a"], "bos": 1, "eos": 2, "pad": 0, "unk": null}')
    assert prepared("b.txt", **options).tokenizer.chars[3:] == ["a", "é", "b"]
    with pytest.raises(bdh.Error, match="it has no 'bos'"):
        read_tokenizer(Path(write("bad.json", '{"chars": []}')))


def test_more_characters_than_sixteen_bits_hold():
    text = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    assert text_of(type="text", text=text) == text


def byte_level_bpe(**settings):
    """A tokenizer.json whose ids 0 to 93 are "!" to "~". It spells a space Ġ and a line break Ċ."""
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    merges = ["h e", "Ġ t", "Ġt he", "Ġ Ġ", "Ċ Ċ", "ĠĠ ĊĊ", "Ġ d", "Ġ l", "i n"]
    vocab = {token: index for index, token in enumerate([*alphabet, *(pair.replace(" ", "") for pair in merges)])}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model}
    return write("tokenizer.json", json.dumps(definition | settings))


def test_a_pretrained_tokenizer_merges_but_neither_truncates_nor_pads():
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"direction": "Right", "strategy": {"Fixed": 9}, "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    tokenizer = read_tokenizer(Path(byte_level_bpe(truncation=truncation, padding=padding)))
    assert tokenizer.encode("he the in!").tolist() == [256, 258, 220, 264, 0]


def test_a_pretrained_tokenizer_sees_no_seam_between_pieces():
    text = (TEXT + "  \n\n  " + POEM) * 60
    found = prepared(write("a.txt", text), tokenizer={"type": "pretrained", "name": byte_level_bpe()})
    ids = np.concatenate([found.train, found.valid])
    assert ids.tolist() == found.tokenizer.encode_pieces([text])[0].tolist()
    assert found.tokenizer.byte_lengths()[ids].sum() == len(text.encode())
    reopened = read_tokenizer(Path(write("vocab.json", found.tokenizer.to_json())))
    assert "".join(map(reopened.decoder(), reopened.encode(POEM).tolist())) == POEM


@pytest.mark.hub
def test_gpt2s_tokenizer_trains_and_samples(hub_model):
    tokenizer = {"type": "pretrained", "name": hub_model("openai-community/gpt2")}
    run = bdh.train(tiny({"dataset.tokenizer": tokenizer, "training.block_size": 96, "training.max_iters": 4}), "run")
    lm = bdh.load("run")
    assert lm.tokenizer.encode("Hello world").tolist() == [15496, 995]
    assert run.metrics["valid"]["loss"] < np.log(50257)
    assert len(lm.generate("Hello", max_tokens=3)) > len("Hello")


def test_the_default_corpus_is_the_standard_library():
    found = prepared(type="python_stdlib")
    assert 3e6 < len(found.train) < 6e6
    assert "import " in found.tokenizer.decode(found.train[:20000])


def test_shuffled_windows_cover_the_text_and_depend_on_the_seed_alone():
    tokens = np.arange(1000)
    first, again, other = (
        [window["tokens"] for window in windows.shuffled(tokens, 10, seed)[:200]] for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(first[:100], first[100:])
    assert len(np.unique(first[:100])) >= 990


def test_carried_rows_continue_and_reset_where_a_document_starts():
    found = corpus.Corpus(np.arange(20), np.arange(2), np.array([0, 7, 20]), None, "")
    steps = windows.continuing(found, 4, 2)[:8].batch(2)
    tokens, targets, reset = (
        np.concatenate([step[name] for step in steps], 1) for name in ("tokens", "targets", "reset")
    )
    np.testing.assert_array_equal(tokens, [np.arange(16), (10 + np.arange(16)) % 20])
    np.testing.assert_array_equal(targets, (tokens + 1) % 20)
    np.testing.assert_array_equal(reset, np.isin(tokens, [0, 7]))


def test_parallel_files_give_the_papers_stream_in_both_directions():
    for language in ("en", "de", "cs"):
        write(f"train.{language}", "".join(f"{language} {line} ž\r\n" for line in range(40)))
    options = {"type": "parallel", "languages": ("en", "de", "cs")}
    pairs = re.findall(r"<F:(..)>\1 (\d+) ž<T:(..)>\3 \2 ž", text := text_of("train.{language}", **options))
    assert "".join(f"<F:{a}>{a} {line} ž<T:{b}>{b} {line} ž" for a, line, b in pairs) == text
    assert [int(line) for _, line, _ in pairs] == list(range(40))
    assert {a + b for a, _, b in pairs} == {"ende", "deen", "encs", "csen"}

    write("train.de", "only\n")
    with pytest.raises(bdh.Error, match=r"train.de ends after 1 lines, but .*train.en goes on"):
        prepared("train.{language}", **options)
    with pytest.raises(bdh.Error, match=r"train\.fr"):
        prepared("train.{language}", type="parallel", languages=("en", "fr"))
