import re
from pathlib import Path
from unittest import mock

import jax
import pytest

from bdh.benchmark import cases, check, parity, report, workloads
from bdh.cli import main
from bdh.layer import chips, positions
from bdh.runtime import process
from tests.helpers import assert_close, official


def test_the_pytorch_baseline_gives_the_official_logits():
    torch = pytest.importorskip("torch")
    from bdh.pytorch.torch_bdh import BDH, Options

    golden, weights = official(""), {name: torch.tensor(array) for name, array in official().items()}
    heads, width, neurons = weights["encoder"].shape
    model = BDH(Options(256, 3, width, heads, neurons))
    named = {f"blocks.0.{name}": weights[name] for name in ("encoder", "encoder_v", "decoder")}
    named |= {"embed.weight": weights["embed.weight"], "lm_head.weight": weights["lm_head"].T}
    model.load_state_dict(model.state_dict() | named)
    assert_close(model(torch.tensor(golden["tokens"]).long())[0].detach().numpy(), golden["logits"])


@pytest.mark.parametrize("capability", ["7.5", "8.0", "9.0"])
def test_pytorch_gets_our_dtype_and_as_many_gpus(capability, monkeypatch):
    torch = pytest.importorskip("torch")
    gpus = [mock.Mock(platform="gpu", compute_capability=capability, memory_stats=lambda: {"bytes_limit": 1})] * 4
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= "8")
    monkeypatch.setattr(process, "start", lambda _: gpus)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    [ours] = workloads.start_jax("gpu")
    assert workloads.torch_dtype("cuda") == getattr(torch, chips.chip_of(ours).dtype)


@pytest.mark.slow
def test_the_table_has_speeds_ratios_and_failures(capsys, monkeypatch):
    case = cases.Case(cases.Glimpses(224), ("gather", "map_coordinates", "absent"), "glimpses")
    monkeypatch.setitem(cases.CASES, "glimpses", case)
    assert main(["benchmark", "--cases=glimpses", "--repeats=1"]) == 0
    table = capsys.readouterr().out
    ours, direct = (float(speed.replace(",", "")) for speed in re.findall(r"([\d,.]+) glimpses/s", table))
    assert float(re.findall(r"([\d.]+)×", table)[-1]) == pytest.approx(ours / direct, rel=0.03)
    assert "failed: AttributeError" in table
    assert main(["benchmark", "--cases=huge"]) == 2


def test_ours_is_compared_with_the_faster_baseline_and_with_the_peak():
    flops = 6 * (4 * (3 * 256 * 1024 + 2 * 256 * 1024) + 256 * 256)
    speeds = {
        "tuned": 300,
        "autodiff": 250,
        "highway": 240,
        "torch_eager": 200,
        "torch_compiled": 100,
        "matmul": 600 * flops,
    }
    answers = {name: [{"first_seconds": 1}, {"speed": speed, "peak_bytes": 2e9}] for name, speed in speeds.items()}
    rows = list(report._rows("small", [report.Contender(name, None, None, answers[name]) for name in speeds]))
    assert rows[0] == ["small", "tuned", "300 tokens/s", "1.50×", "50%", "2.00 GB", "1.0 s"]
    assert [row[3] for row in rows[1:5]] == ["1.20×", "1.25×", "1.50×", "3.00×"]


def test_check_writes_its_file_even_when_a_check_fails(monkeypatch, capsys):
    monkeypatch.setattr(check, "_checks", lambda backend: [("rope", "close", True), ("pope", "far", False)])
    monkeypatch.setattr(report, "find_machine", lambda backend: report.Machine("gpu", "1", "Some GPU"))
    monkeypatch.setattr(report, "measure", lambda cases, *_: " ".join(cases))
    assert main(["check", "--output=out.md"]) == 2
    assert "1 of the checks failed, such as pope" in capsys.readouterr().err
    page = Path("out.md").read_text()
    assert all(part in page for part in ("## 1 × Some GPU", "| pope | far | **no** |", "small official"))
    assert main(["check", "--output=out.md"]) == 2
    assert "exists" in capsys.readouterr().err


@pytest.mark.slow
def test_the_parity_check_passes_here_and_notices_a_wrong_path(monkeypatch):
    monkeypatch.setattr(parity, "MODELS", {"rope_alibi": parity.MODELS["rope_alibi"]})
    assert [row.passed for row in parity.parity(jax.devices()[0])] == [True] * 3
    monkeypatch.setattr(positions, "tuned_rope", lambda x, *_: x)
    jax.clear_caches()
    assert [row.passed for row in parity.parity(jax.devices()[0])] == [False] * 3
    jax.clear_caches()
