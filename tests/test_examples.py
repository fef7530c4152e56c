"""The notebooks, the paper's scripts and the README's examples, at a tiny size."""

import gzip
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import bdh
from tests.helpers import ROOT, TINY, TINY_VISION

pytestmark = pytest.mark.slow

SHORT = {"training": {"max_iters": 2, "eval_frequency": 0}, "runtime.mesh": {"data": 1, "neuron": 1}}
LANGUAGE = TINY | {"model": TINY["model"] | {"n_layer": 2}}
WORDS = [("dogs", "road"), ("cats", "water"), ("guitars", "wall"), ("men", "door")]
NOTEBOOKS = {  # options, and the pictures to expect
    "train_and_sample": (LANGUAGE, 1),
    "look_inside": (LANGUAGE, 3),
    "vision_and_saccades": (TINY_VISION | SHORT, 4),
    "your_own_task": (SHORT, 1),
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_its_pictures(path):
    (changes, pictures), notebook = NOTEBOOKS[path.stem], nbformat.read(path, 4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source = f"CHANGES = {changes!r}"
    nbclient.execute(notebook, cwd=".", timeout=1200)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in data for data in shown) >= pictures
    assert any("parameters; run folder" in data.get("text/plain", "") for data in shown)


def test_the_papers_scripts_publish_results(monkeypatch):
    sentences = [f"{n} {noun} by the {place}." for n in range(40) for noun, place in WORDS]
    for name in [f"{split}.{language}.gz" for split in ("train", "val") for language in ("en", "de", "fr", "cs")]:
        Path(name).write_bytes(gzip.compress("\n".join(sentences[:: 1 if "train" in name else 19]).encode()))
    monkeypatch.syspath_prepend(ROOT / "experiments/paper")
    monkeypatch.setattr(sys, "argv", ["script", "--size=test", "--data=.", "--out=out"])
    for script in sorted(set(ROOT.glob("experiments/paper/*.py")) - {ROOT / "experiments/paper/common.py"}):
        runpy.run_path(str(script))
        assert json.loads(Path("out", f"{script.stem}.json").read_text())


def test_the_readmes_examples_run(monkeypatch, capsys):
    readme, real = (ROOT / "README.md").read_text("utf-8"), bdh.load_config
    Path("language.json").write_text(json.dumps(LANGUAGE))
    Path("vision.json").write_text(json.dumps(TINY_VISION))
    commands = re.findall(r"^(?:python experiments|bdh )[^#\n]*", readme, re.MULTILINE)
    for command in commands:
        words = [re.sub("(experiments|configs)/", f"{ROOT}/\\g<0>", word) for word in shlex.split(command)]
        tiny = ["-c", "vision.json"] if "vision" in command else ["-c", "language.json"] if "train" in command else []
        subprocess.run([sys.executable, *(["-m", "bdh"] if words[0] == "bdh" else []), *words[1:], *tiny], check=True)
    assert Path("runs/first/report.html").exists()

    monkeypatch.setattr(bdh, "load_config", lambda *sources: real(*sources, LANGUAGE), raising=False)
    [example] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})
    assert re.search("^class ", capsys.readouterr().out, re.MULTILINE)
