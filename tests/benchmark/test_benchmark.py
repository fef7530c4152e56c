import re

import pytest

from bdh.benchmark import cases
from bdh.cli import main
from tests.helpers import assert_close, official


def test_the_pytorch_baseline_gives_the_official_logits_and_loss():
    torch = pytest.importorskip("torch")
    from bdh.benchmark import torch_baseline

    golden, weights = official(""), {name: torch.tensor(array) for name, array in official().items()}
    tokens, targets, layers = torch.tensor(golden["tokens"]).long(), torch.tensor(golden["targets"]).long(), 3
    assert_close(torch_baseline.logits(weights, tokens, layers).numpy(), golden["logits"])
    assert_close(torch_baseline.loss(weights, tokens, targets, layers, 0).numpy(), golden["loss"])


def test_the_table_has_speeds_ratios_and_failures(capsys, monkeypatch):
    case = cases.Case(cases.Sight(224), ("gather", "map_coordinates", "absent"), "glimpses")
    monkeypatch.setitem(cases.CASES, "glimpses", case)
    assert main(["benchmark", "--cases=glimpses", "--repeats=1"]) == 0
    table = capsys.readouterr().out
    ours, direct = (float(speed.replace(",", "")) for speed in re.findall(r"([\d,.]+) glimpses/s", table))
    assert float(re.findall(r"([\d.]+)×", table)[-1]) == pytest.approx(ours / direct, rel=0.03)
    assert "failed: AttributeError" in table
    assert main(["benchmark", "--cases=huge"]) == 2
