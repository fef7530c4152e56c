"""Presets give way to users' choices, and a run keeps those that it began with.

tests/data/presets.json has each edition's presets, as they differ from the built-in defaults. Before a release that
adds an edition or a preset, record it with `python -m tests.config.test_presets`.
"""

import copy
import json
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.api import configs, presets
from bdh.cli import main
from bdh.config import to_dict
from bdh.config.files import preset_names
from bdh.config.layers import flatten
from tests.helpers import DATA, assert_close
from tests.training.stored_runs import CONFIGS

RECORDED = json.loads((DATA / "presets.json").read_text())


def differences(config):
    values, defaults = (flatten(json.loads(json.dumps(to_dict(each)))) for each in (config, type(config)()))
    return {key: value for key, value in values.items() if value != defaults[key]}


@pytest.mark.parametrize("edition", range(1, presets.EDITION + 1))
def test_each_edition_of_the_presets_is_as_it_was_released(edition):
    run = types.SimpleNamespace(has_checkpoint=lambda: True, stored_config=dict)
    run.identity = lambda: types.SimpleNamespace(presets=edition)
    for name, values in RECORDED[str(edition)].items():
        assert differences(configs.composed([name], resumed=run).config) == values, "see bdh/api/presets.py"


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["library", "command"])
def test_a_released_run_resumes_by_what_started_it(how):
    shutil.copytree(DATA / "format_1" / "language", "run")
    sources = [*CONFIGS["language"], {"training.max_iters": 4}]
    if how == "library":
        config = copy.deepcopy(bdh.load_config(*sources))
        assert config.optimizer.type == "muon"
        bdh.train(config, "run")
    else:
        for index, source in enumerate(sources):
            Path(f"{index}.json").write_text(json.dumps(source))
        assert (
            main(["train", "--workdir=run", "-c", "configs/base.py", *(f"-c{index}.json" for index in range(4))]) == 0
        )
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    expected = json.loads((DATA / "format_1" / "expected.json").read_text())["language"]["losses"]
    assert_close(np.array([line["loss"] for line in lines if line["split"] == "train"]), np.array(expected), 1e-3)
    assert json.loads(Path("run/run.json").read_text())["presets"] == 1


def test_a_users_own_choice_is_not_taken_for_the_presets():
    shutil.copytree(DATA / "format_1" / "language", "run")
    with pytest.raises(bdh.Error, match=r"optimizer\.type was 'adamw', is 'muon'"):
        bdh.train(bdh.load_config(*CONFIGS["language"], {"optimizer.type": "muon"}), "run")


@pytest.mark.parametrize(
    ("changes", "shifted", "span"),
    [
        ({"model.n_head": 8, "model.memory": "delta"}, 1, 100),
        ({"model.n_head": 1}, 0, 100),
        ({"model.alibi_slopes": [1, 1, 0, 0]}, 1, None),
        ({"model.rotary_embedding": "rope"}, 0, None),
        ({"model.rotary_embedding": "rope_alibi", "model.shifted_heads": 2}, 2, None),
        ({"model.type": "transformer"}, 0, 100),
        ({"model.memory": "bdh.benchmark.stepwise:Decaying"}, 0, None),
        ({"training.init_from": str(DATA / "format_1" / "language")}, 0, None),
    ],
)
def test_the_bases_departures_give_way(changes, shifted, span):
    edited = bdh.load_config()
    edited.update_from_flattened_dict(changes)
    for source in (changes, edited)[: 1 if "training.init_from" in changes else 2]:
        model = configs.compose([source]).model
        assert model.shifted_heads == shifted
        assert model.memory_span == span or model.alibi_slopes


def test_the_bases_batch_still_splits_in_three():
    assert bdh.load_config({"training.grad_accum_steps": 3}).training.batch_size == 12
    assert bdh.load_config({"training.grad_accum_steps": 2}).training.batch_size == 4


def test_a_departure_that_the_user_asks_for_is_never_dropped():
    with pytest.raises(bdh.Error, match=r"transformer cannot serve model\.shifted_heads=1"):
        bdh.load_config({"model.type": "transformer", "model.shifted_heads": 1})


@pytest.mark.parametrize("name", ["official", "paper", "large", "small"])
def test_the_accelerators_presets_have_the_papers_layer(name):
    assert configs.compose([name]).model.departures() == []


if __name__ == "__main__":
    RECORDED[str(presets.EDITION)] = {name: differences(configs.compose([name])) for name in preset_names()}
    (DATA / "presets.json").write_text(json.dumps(RECORDED) + "\n")
