"""Run folders of every released format open, give the same outputs, and resume."""

import functools
import json
import operator
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from bdh.config.options import walk
from bdh.runs.kinds import KINDS
from bdh.training.checkpoints import FORMAT_VERSION
from bdh.training.run_folder import RunFolder
from tests.helpers import DATA, assert_close
from tests.training.stored_runs import EXPORTS, FOLDERS, outputs, resumed_losses

RUNS = [(folder, name) for folder, names in FOLDERS.items() for name in names]


@pytest.fixture
def expected(folder, name):
    if name.startswith("pickle") and sys.version_info[:2] != (3, 11):
        pytest.skip("a pickle loads only on the Python that made it")
    shutil.copytree(DATA / folder, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_every_format_has_stored_runs():
    assert {f"format_{version}" for version in range(1, FORMAT_VERSION + 1)} <= set(FOLDERS)


@pytest.mark.parametrize(("folder", "name"), RUNS)
def test_a_stored_run_gives_the_same_outputs(name, expected):
    assert_close(outputs(name), np.array(expected[name]["outputs"]))


@pytest.mark.parametrize(("folder", "name"), [("format_1_code", name) for name in EXPORTS])
def test_a_stored_export_gives_the_same_outputs(name, expected):
    assert_close(outputs(name), np.array(expected[EXPORTS[name]]["outputs"]))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("folder", "name"),
    [run if run[1] in ("language", "custom") else pytest.param(*run, marks=pytest.mark.slow) for run in RUNS],
)
def test_a_stored_run_resumes_to_the_same_losses(name, expected):
    stored = Path(name, "metrics.jsonl").read_text()
    assert_close(resumed_losses(name, name), np.array(expected[name]["losses"]), 1e-3)
    assert Path(name, "metrics.jsonl").read_text().startswith(stored)


@pytest.mark.parametrize(("folder", "name"), RUNS)
def test_the_migration_gives_a_stored_config_every_key(folder, name):
    """So that no later change of a default reaches an old run."""
    config = RunFolder(DATA / folder / name).stored_config()
    for key, _, _ in walk(KINDS[config["kind"]].schema):
        functools.reduce(operator.getitem, key.split("."), config)
    assert "presets" not in vars(RunFolder(DATA / folder / name).identity())
