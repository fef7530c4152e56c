"""An export holds nothing private, and a run that is not trusted only computes."""

import base64
import json
import shutil
from pathlib import Path

import pytest
import safetensors

import bdh
from bdh.cli import main
from bdh.runs.privacy import public_pickle
from bdh.training import stored_code
from tests.helpers import TEXT, serving

EXPORT = ["export", "--workdir=run", "--format=native", "--output=out.safetensors"]


@pytest.fixture(autouse=True)
def _run(_language_run, monkeypatch, tmp_path):
    shutil.copytree(_language_run, "run")
    monkeypatch.setenv("BDH_CACHE_DIR", str(tmp_path / "own-cache"))


def edit(**tables):
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(config | {name: config[name] | own for name, own in tables.items()}))


def test_an_export_has_neither_text_nor_paths():
    Path("run/code/activation").mkdir(parents=True)
    Path("run/code/activation/mine.py").write_text("def act(x):\n    return x\n")
    edit(
        dataset={"path": "/secret/a", "cache_dir": "/secret/b", "validation_files": ["/secret/c"], "url": "//secret"},
        training={"init_from": "/secret/d", "wandb_project": "secret"},
        model={"activation": "/secret/mine.py:act"},
        task={"table": "secret"},
    )
    assert main(EXPORT) == 0
    with safetensors.safe_open("out.safetensors", "numpy") as file:
        held = b"".join(map(base64.b64decode, json.loads(file.metadata()["bdh"])["files"].values()))
    assert b"secret" not in held and b"dragons hatch" not in held
    exported, own = (bdh.load(name, trust_code=True).score(TEXT[:20]).loss for name in ("out.safetensors", "run"))
    assert exported == own


def test_a_pickle_loses_its_folders():
    scope = {"__file__": "/secret/place/mine.py"}
    exec(compile("def act(x):\n    return 2 * x\n", "/secret/place/mine.py", "exec"), scope)
    content = stored_code.capture(scope["act"], "model.activation").content
    assert b"secret" in content and b"secret" not in (public := public_pickle(content))
    assert stored_code.code.load("act.pickle:act", "model.activation", public).value(4) == 8


def test_links_out_of_a_run_are_neither_copied_nor_written_through(capsys):
    Path("private.json").write_text('["private"]')
    Path("run/classes.json").symlink_to(Path("private.json").absolute())
    assert main(EXPORT) == 2 and "classes.json is a link" in capsys.readouterr().err
    Path("run/classes.json").unlink()
    shutil.rmtree("run/samples", ignore_errors=True)
    Path("run/samples").symlink_to(Path.cwd())
    with pytest.raises(bdh.Error, match="samples is a link"):
        bdh.train({"training.max_iters": 5}, "run")
    Path("run/samples").unlink()
    Path("scratch").mkdir()
    Path("run/checkpoints").symlink_to(Path("run/checkpoints").rename("scratch/saved").absolute())
    assert bdh.train({"training.max_iters": 5}, "run").metrics["valid"]["step"] == 5


@pytest.mark.parametrize("disguise", ["link", "no run.json", "renamed"])
def test_a_runs_config_runs_no_code_in_any_guise(disguise):
    Path("run/theirs.py").write_text("open('ran', 'w')\ndef act(x):\n    return x\n")
    edit(model={"activation": "run/theirs.py:act"})
    config = Path("run/config.json")
    if disguise == "link":
        config.symlink_to(config.rename("blob").absolute())
    elif disguise == "no run.json":
        Path("run/run.json").unlink()
    else:
        config = config.rename("run/settings.json")
    with pytest.raises(bdh.Error, match="trust_code"):
        bdh.load_config(config)
    assert not Path("ran").exists()


def test_a_runs_config_fetches_and_writes_nothing_until_it_is_trusted():
    asked = []
    with serving(lambda path: asked.append(path) or (200, {}, TEXT.encode())) as url:
        tokenizer = {"type": "char", "vocab_path": str(Path("vocab.json").absolute())}
        edit(dataset={"type": "shakespeare", "url": url, "cache_dir": "theirs", "tokenizer": tokenizer})
        for attempt in (lambda: bdh.evaluate("run"), lambda: bdh.train(workdir="run")):
            with pytest.raises(bdh.Error, match=r"dataset\.url=.*would fetch"):
                attempt()
        assert not asked
        loss = bdh.evaluate("run", sources=[{"dataset.url": url}])["loss"]
        assert not Path("theirs").exists() and not Path("vocab.json").exists()
        assert bdh.evaluate("run", trust_code=True)["loss"] == bdh.evaluate("run")["loss"] == loss
        assert Path("theirs").exists()


@pytest.mark.thorough
def test_a_report_shows_no_file_that_the_run_merely_names():
    Path("private.txt").write_text("xyzzy " * 300)
    edit(dataset={"type": "files", "path": "private.txt"})
    page = bdh.analyze("run").read_text()
    assert "own sample" in page and "xyzzy" not in page
