"""Downloads, with the real clients against servers on loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
import urllib.parse
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import bdh
from bdh.runtime.download import download
from tests.helpers import TEXT, serving
from tests.language.test_text import text_of


def test_shakespeare_is_downloaded_once():
    with serving(lambda path: (200, {}, TEXT.encode())) as url:
        assert text_of(type="shakespeare", url=url) == TEXT
    assert text_of(type="shakespeare", url=url) == Path("cache/input.txt").read_text() == TEXT


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((200, {}, b"other"), "does not match"),
        ((200, {"Content-Length": 99}, b"right"), "5 bytes read, 94 more"),
        ((404, {}, b""), "404"),
    ],
)
def test_a_bad_download_leaves_nothing(response, message, monkeypatch):
    monkeypatch.setattr("bdh.runtime.download._RETRIES", 0)
    checksum = "sha256:" + hashlib.sha256(b"right").hexdigest()
    with serving(lambda path: response) as url, pytest.raises(bdh.Error, match=message):
        download(url, Path("file"), checksum)
    assert os.listdir() == []
    with serving(lambda path: (200, {}, b"right")) as url:
        assert download(url, Path("file"), checksum).read_bytes() == b"right"


def test_a_download_is_tried_again():
    answers = iter([(503, {}, b""), (200, {}, b"right")])
    with serving(lambda path: next(answers)) as url:
        assert download(url, Path("new/file")).read_bytes() == b"right"


def test_a_url_may_name_a_file():
    Path("a b.txt").write_text(TEXT)
    assert text_of(type="shakespeare", url=Path("a b.txt").resolve().as_uri()) == TEXT


def parquet(**columns):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({name: [value] for name, value in columns.items()}), data)
    return data.getvalue()


REPOSITORIES = {
    "zwhe99/DeepMath-103K": {
        "data/train-00001-of-00002.parquet": parquet(question="2+2?", final_answer="4"),
        "data/train-00000-of-00002.parquet": parquet(question="{1}+1?", final_answer="2"),
    },
    "starhopp3r/TinyChat": {"tinychat.txt": b"hello\nthere\n"},
    "Salesforce/Webscale-RL": {
        "data/part-0.parquet": parquet(pretrain_text="T", domain="D", persona="P", question="Q", answer="A")
    },
    "suayptalha/Poetry-Foundation-Poems": {"PoetryFoundationData.csv": b',Title,Poem,Poet\n0,Egg,"a\r\r\nb",X\n'},
    "mine/notes": {"train.jsonl": b'{"text": "learn"}\n', "held.jsonl": b'{"text": "check"}\n'},
    "mine/xet": {"train.jsonl": b'{"text": "chunked"}\n'},
    "mine/odd": {"part [1]/a.jsonl": b'{"text": "learn"}\n', "part 1/a.jsonl": b'{"text": "other"}\n'},
}


def hub(path):
    parts = urllib.parse.unquote(urllib.parse.urlparse(path).path).strip("/").split("/")
    if parts[0] == "api" and "tree" in parts:
        files = REPOSITORIES["/".join(parts[2:4])]
        listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        return 200, {}, json.dumps(listing).encode()
    data = REPOSITORIES.get("/".join(parts[1:3]), {}).get("/".join(parts[5:]))
    if data is None:
        return 404, {"X-Error-Code": "EntryNotFound"}, b""
    checksum = hashlib.sha256(data).hexdigest()
    xet = {"X-Xet-Hash": "b" * 64, "X-Xet-Refresh-Route": "/unused"} if parts[2] == "xet" else {}
    return 200, {"X-Repo-Commit": "a" * 40, "ETag": f'"{checksum}"', **xet}, data


READ_ALL = """
import json, sys
import bdh
from bdh.language.text.config import DatasetConfig
from bdh.language.text.corpus import prepare
from huggingface_hub import file_download
# Xet's own protocol is not imitated. The client files what it brings under the Xet hash, which is no SHA-256.
file_download.xet_get = lambda incomplete_path, **_: incomplete_path.write_text('{"text": "chunked"}\\n')
for options in json.loads(sys.argv[1]):
    try:
        found = prepare(DatasetConfig(cache_dir="cache", **options))
        print(json.dumps(found.tokenizer.decode([*found.train, *found.valid])))
    except bdh.Error as error:
        print(json.dumps(str(error)))
"""


def test_every_hub_type_online_and_then_offline():
    cases = [
        ({"type": "deep_math"}, "Question:\n{1}+1?\n\nAnswer:\n2\nQuestion:\n2+2?\n\nAnswer:\n4\n"),
        ({"type": "tiny_chat", "max_records": 1}, "hello\n"),
        ({"type": "webscale_rl"}, "Context:\nT\n\nDomain: D\nPersona: P\n\nQuestion: Q\nAnswer: A\n"),
        ({"type": "poetry_foundation"}, "Egg\n\na\nb\n\n\n"),
        (
            {"type": "hugging_face", "repo_id": "mine/notes", "revision": "v1", "validation_files": ["held.jsonl"]},
            "learn\ncheck\n",
        ),
        ({"type": "hugging_face", "repo_id": "mine/xet"}, "chunked\n"),
        ({"type": "hugging_face", "repo_id": "mine/odd", "train_files": ["part [1]/*.jsonl"]}, "learn\n"),
    ]
    bad = [{"type": "hugging_face", "repo_id": "mine/absent"}]

    def read(url, options, **more):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": url, "HF_HOME": "home", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-c", READ_ALL, json.dumps(options)]
        output = subprocess.run(command, env=environment | more, stdout=subprocess.PIPE, text=True, check=True).stdout
        return [json.loads(line) for line in output.splitlines()]

    options, expected = map(list, zip(*cases, strict=True))
    with serving(hub) as url:
        *texts, absent = read(url, options + bad)
    assert texts == expected
    assert next(Path("cache").glob("hub/*--xet/snapshots/*/train.jsonl")).resolve().name == "b" * 64
    assert "the download of mine/absent" in absent
    assert read(url, options, HF_HUB_OFFLINE="1") == expected
