"""The notebooks and the README's examples, at a tiny size."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import bdh
from bdh.cli import main
from tests.helpers import LANGUAGE, ROOT, TINY_VISION

pytestmark = pytest.mark.slow

SHORT = {"training": {"max_iters": 2, "eval_frequency": 0}, "runtime.mesh": {"data": 1, "neuron": 1}}
NOTEBOOKS = {  # options, and the pictures to expect
    "train_and_sample": (LANGUAGE, 1),
    "look_inside": (LANGUAGE, 3),
    "vision_and_saccades": (TINY_VISION | SHORT, 4),
    "your_own_layer": (LANGUAGE, 1),
    "your_own_task": (SHORT, 1),
    "reasoning": (SHORT | {"training.rounds": 1, "training.eval_rounds": [2], "dataset.validation_size": 4}, 1),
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
    block, example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})
    assert re.search("^class ", capsys.readouterr().out, re.MULTILINE)

    Path("mine.py").write_text(block)
    assert main([*re.search("with: bdh (.*)", block)[1].split(), "-c", "language.json", "--workdir=mine"]) == 0
    assert "Dense_0" in bdh.load("mine", trust_code=True).variables["params"]["layer"]
