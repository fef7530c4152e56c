import json
import re
import runpy
from pathlib import Path

import pytest

import bdh
from bdh.cli import main
from tests.helpers import ROOT, TINY

EXTENDING = (ROOT / "docs" / "extending.md").read_text("utf-8")
BLOCK, STATEFUL, RULE, CHUNK, MODEL, LOSS, NNX, TASK = re.findall(r"```python\n(.*?)```", EXTENDING, re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_is_current():
    rendered = runpy.run_path(ROOT / "docs" / "make_config_reference.py")["render"]()
    assert (ROOT / "docs" / "config.md").read_text("utf-8") == rendered, "run python docs/make_config_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings], f"{path}#{anchor}"


@pytest.mark.thorough
def test_the_example_task_learns():
    names = {"__name__": "example"}
    exec(TASK, names)
    assert names["run"].metrics["valid"]["accuracy"] > 0.9


@pytest.mark.slow
def test_the_commands_take_the_example_task_by_name():
    source = TASK.partition("\nconfig =")[0].replace("(bdh.Task):", "(bdh.Task):\n    def __init__(self, depth): ...\n")
    Path("majority.py").write_text(source)
    sweep, evaluate = re.findall(r"^bdh (.*runs/depth.*)", EXTENDING, re.MULTILINE)
    assert main([*sweep.split(), "--config.training.max_iters=2"]) == main(evaluate.split()) == 0


@pytest.mark.thorough
def test_the_example_loss_makes_x_sparser(monkeypatch):
    names, config = {"__name__": "example"}, bdh.load_config(TINY)
    monkeypatch.setattr(bdh, "load_config", lambda *_: config, raising=False)
    exec(LOSS.replace("0.1 *", "100 *"), names)
    assert names["run"].metrics["valid"]["x_density"] < bdh.train(config).metrics["valid"]["x_density"] - 0.05


@pytest.mark.thorough
def test_the_layer_trains_inside_nnx():
    names = {"__name__": "example"}
    exec(NNX, names)
    assert abs(names["gradients"]["layer"]["encoder_v"][...]).max() > 0


@pytest.mark.slow
def test_the_tutorial_goes_from_a_variant_to_a_table(capsys):
    tutorial = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", tutorial, re.DOTALL):
        Path(name).write_text(code)
    Path("tiny.json").write_text(json.dumps(TINY))
    for command in re.findall(r"^bdh (.*)", tutorial.replace("\\\n", ""), re.MULTILINE):
        capsys.readouterr()
        assert main([*command.split(), *["-c", "tiny.json"] * command.startswith("sweep")]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if r"$\pm$" in line]
    assert [row.split()[0] for row in rows] == ["--", "mine.py:Gated"]
    assert Path("curves.png").exists()


@pytest.mark.thorough
def test_the_new_block_goes_from_an_empty_file_to_a_comparison(capsys):
    opening = EXTENDING[: EXTENDING.index("### ")]
    Path("mine.py").write_text(BLOCK)
    Path("tiny.json").write_text(json.dumps(TINY))
    losses = []
    for command in re.findall(r"^bdh (.*)", opening, re.MULTILINE):
        assert main([*command.split(), *["-c", "tiny.json"] * command.startswith("train")]) == 0
        printed = capsys.readouterr().out
        losses += [json.loads(printed)["loss"]] if command.startswith("evaluate") else []
    mine, stock = losses
    assert mine != stock
    assert max(losses) < 3  # an untrained model has 3.4
    assert bdh.load("runs/mine", trust_code=True).model.config.block_options == {"scale": 0.5}


@pytest.mark.thorough
def test_the_examples_state_chunk_activation_and_model_work():
    Path("mine.py").write_text(BLOCK + STATEFUL + RULE + CHUNK + MODEL)
    names = runpy.run_path("mine.py")
    parts = {f"model.{key}": names["config"].model[key] for key in ("activation", "type")}
    run = bdh.train(
        bdh.load_config(TINY, parts, {"model.memory": names["Chunked"], "training.carry_state": True}), "run"
    )
    assert run.metrics["valid"]["loss"] < run.history[0]["loss"] - 0.3
    assert type(bdh.load("run", trust_code=True).model).__name__ == "Tied"


@pytest.mark.thorough
def test_the_examples_of_changing_a_model_run(_language_run):
    page = (ROOT / "docs" / "analysis.md").read_text("utf-8").partition("## Changing a model")[2]
    names = {"bdh": bdh, "lm": bdh.load(_language_run), "text": "3 dragons"}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert not names["activity"].x[:, 1, :, 7].any()
    assert bdh.load("halved").score("3 dragons").loss == names["lm"].score("3 dragons").loss
