"""Run folders of every released format open, give the same outputs, and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bdh.training.checkpoints import FORMAT_VERSION
from tests.helpers import DATA, assert_close
from tests.training.stored_runs import NAMES, outputs, resumed_losses


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format {}".format)
def expected(request):
    shutil.copytree(DATA / f"format_{request.param}", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_gives_the_same_outputs(name, expected):
    assert_close(outputs(name), np.array(expected[name]["outputs"]))


@pytest.mark.parametrize(
    "name", [name if name in ("language", "custom") else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_a_stored_run_resumes_to_the_same_losses(name, expected):
    stored = Path(name, "metrics.jsonl").read_text()
    assert_close(resumed_losses(name, name), np.array(expected[name]["losses"]), 1e-3)
    assert Path(name, "metrics.jsonl").read_text().startswith(stored)
