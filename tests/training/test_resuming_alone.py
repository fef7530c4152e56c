"""A run resumes from its folder's own config."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.cli import main
from tests.helpers import DATA, TINY, assert_close
from tests.training import regression


def stored(folder, name, place="my run"):
    shutil.copytree(DATA / folder, ".", dirs_exist_ok=True)
    Path(name).rename(place)
    return np.array(json.loads(Path("expected.json").read_text())[name]["losses"])


def losses(place="my run"):
    lines = map(json.loads, Path(place, "metrics.jsonl").read_text().splitlines())
    return np.array([line["loss"] for line in lines if line["split"] == "train"])


@pytest.mark.thorough
@pytest.mark.parametrize(("command", "name"), [("train", "language"), ("vision", "mae"), (None, "language")])
def test_the_folder_and_a_longer_length_are_enough(command, name):
    expected = stored("format_1", name)
    if command:
        assert main([command, "--workdir=my run", "--config.training.max_iters=4"]) == 0
    else:
        bdh.train({"training.max_iters": 4}, "my run")
    assert_close(losses(), expected, 1e-3)
    assert bdh.train(workdir="my run").state.step == 4


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--config.model.n_layer=3"], "model.n_layer was 1, is 3"),
        (["--config.training.max_iters=1"], "may only grow"),
        (["--config.dataset.text=" + "other text " * 20], "the content of the dataset"),
        (["-c", "base"], "optimizer.type was 'adamw', is 'muon'"),
        (["-c", "vision/base"], "it is a language run"),
    ],
)
def test_a_command_that_disagrees_is_refused_with_one_that_resumes(flags, reason, capsys):
    stored("format_1", "language")
    before = Path("my run/config.json").read_text()
    assert main(["train", "--workdir=my run", *flags]) == 2
    message = capsys.readouterr().err
    assert reason in message
    assert Path("my run/config.json").read_text() == before
    assert main(shlex.split(message.partition("its own config: bdh ")[2].splitlines()[0])) == 0


def test_stored_code_needs_trust_and_an_own_task_needs_python(capsys):
    stored("format_1_code", "file")
    assert main(["train", "--workdir=my run"]) == 2
    assert "--trust_code" in capsys.readouterr().err
    assert main(["train", "--workdir=my run", "-c", "base"]) == 2
    assert "my run' --trust_code\n" in capsys.readouterr().err
    assert main(["train", "--workdir=task"]) == 2
    assert "task=your_task)" in capsys.readouterr().err


def test_a_key_without_effect_may_change_and_is_kept_as_set():
    regression.train({"training.max_iters": 2})
    bdh.train({"optimizer.lr_schedule.gamma": 0.5}, "run", task=regression.Regression())
    assert json.loads(Path("run/config.json").read_text())["optimizer"]["lr_schedule"]["gamma"] == 0.5


@pytest.mark.thorough
def test_without_a_checkpoint_only_a_bare_command_takes_the_folders_config():
    bdh.train(bdh.load_config(TINY, {"training.max_iters": 2, "seed": 7}), "run")
    first = losses("run")
    shutil.rmtree("run/checkpoints")
    bdh.train(workdir="run")
    assert losses("run").tolist() == first.tolist()
    shutil.rmtree("run/checkpoints")
    bdh.train({**TINY, "training.max_iters": 2}, "run")
    assert json.loads(Path("run/config.json").read_text())["seed"] == 0
