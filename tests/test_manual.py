"""Each page's commands and Python, in their order, with tiny models and data."""

import glob
import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import bdh
from bdh.cli import main
from tests.helpers import LANGUAGE, ROOT, TEXT, TINY, TINY_VISION, official

pytestmark = pytest.mark.slow

SHORT = {"training": {"max_iters": 2, "batch_size": 2}, "runtime": TINY["runtime"]}
SMALLER = {  # for the first word that a new run's command has
    "init_from=runs/encoder": SHORT,
    "init_from=runs/first": {**SHORT, "training.block_size": 64},
    "init_from": {**SHORT, "dataset": LANGUAGE["dataset"], "training.block_size": 16, "generation.max_tokens": 0},
    "digit_sums": {**SHORT, "dataset.path": "mnist.npz", "vision.embed_dim": 8},
    "bdh vision": {**TINY_VISION, **SHORT, "vision": {**TINY_VISION["vision"], "n_head": 4}},
    "sudoku": {**SHORT, "training.rounds": 1, "training.eval_rounds": [2], "dataset.validation_size": 4},
    "recall": SHORT,
    "--workdir=runs/first": {},
    "train --workdir=runs/wsd": {},
    "": LANGUAGE,
}
# These install, time the machine, or need other machines or another project's files. Each has tests of its own.
ELSEWHERE = ("pip ", "unshare ", "python experiments/", "bdh check", "bdh benchmark", "HOST:PORT", "-c config/")
ON_THEIR_OWN = ("config", "extending", "tutorial")  # see test_docs.py
EXAMPLE = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    for language, code in EXAMPLE.findall(page.read_text("utf-8")):
        lines = code.replace("\\\n", "").splitlines() if language == "sh" else [code]
        yield from ((language, line) for line in lines if not any(each in line for each in ELSEWHERE))


def write_inputs(text):
    rng = np.random.default_rng(0)
    records = "".join(json.dumps({"question": f"{n}?", "answer": f"{n} eggs"}) + "\n" for n in range(40))
    files = {"qa.jsonl": records, "corpus/a/qa.jsonl": records, "notes/a.txt": TEXT, "test.txt": "7 eggs hatch.\n" * 20}
    for name, content in {**files, "puzzles.txt": "".join(re.findall(r"[.\d]{81}", text))}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    for name in ["photo.jpg", *(f"photos/{kind}/{number}.jpg" for kind in ("cat", "dog") for number in range(20))]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(name)
    np.savez("mnist.npz", x_train=rng.integers(256, size=(48, 28, 28), dtype=np.uint8), y_train=np.arange(48) % 10)
    if "model.pt" in text:
        torch = pytest.importorskip("torch")
        torch.save({name: torch.tensor(array) for name, array in official().items()}, "model.pt")
    if "runs/first" in text:
        bdh.train(bdh.load_config(LANGUAGE), "runs/first")


def run(command):
    words = shlex.split(re.sub(r"(max_iters=\d+)00\b", r"\1", command), comments=True)[1:]
    smaller = next(changes for word, changes in SMALLER.items() if word in command)
    if smaller and words[0] in ("train", "vision", "sweep"):
        Path("smaller.json").write_text(json.dumps(smaller))
        words += ["-c", "smaller.json"]
    assert main([each for word in words for each in glob.glob(word) or [word]]) == 0, command


PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if page.stem not in ON_THEIR_OWN and any(examples(page))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_examples_run(page):
    write_inputs(page.read_text("utf-8"))
    names = {"bdh": bdh, "jax": jax, "np": np, "Path": Path}
    for language, code in examples(page):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("example.toml").write_text(code)
            run("bdh data -c example.toml")
        else:
            run(code)
