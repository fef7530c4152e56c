"""What a run records beside its metrics: costs, provenance, Weights & Biases, and a profile."""

import gzip
import importlib.metadata
import json
import signal
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

import bdh
from bdh.training import costs
from bdh.training.events import End, Item, Start
from bdh.training.sinks import costs as costs_sink
from tests.helpers import tiny
from tests.training.regression import Regression
from tests.training.test_loop import Signal

pytestmark = pytest.mark.thorough


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_costs_add_up_over_a_resume_and_each_start_is_noted():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    with pytest.raises(KeyboardInterrupt):
        bdh.train(tiny(), "run", sinks=[Signal(4, signal.SIGINT)])
    bdh.train(tiny(), "run")
    spent, starts = lines("run/costs.jsonl"), lines("run/starts.jsonl")
    assert [(line["step"], line["tokens"]) for line in spent] == [(step, 64 * step) for step in range(1, 13)]
    assert spent[-1]["flops"] == 12 * spent[0]["flops"]
    assert spent[-1]["seconds"] > 0
    assert [start["step"] for start in starts] == [0, 5]
    assert starts[0]["packages"]["jax"] == jax.__version__
    assert (starts[0]["bdh"], starts[0]["device"][:7]) == (importlib.metadata.version("bdh"), "1 × cpu")
    head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert starts[0]["working_directory_git"] == {"commit": head, "modified": False}


def test_flops_are_the_products_of_both_passes_however_the_batch_is_split():
    def flops(name, changes):
        stock = {"model": {"shifted_heads": 0, "fused_kernels": False}, "optimizer.type": "adamw"}
        bdh.train(bdh.load_config(tiny(stock), {"training.max_iters": 1}, changes), name)
        return lines(f"{name}/costs.jsonl")[0]["flops"]

    # Multiply-adds a token: three matrices, scores and values over 16 tokens, and the readout. Reading ρ is extra.
    least = 6 * 64 * (3 * 16 * 32 + 16 * 32 + 16 * 2 * 16 + 16 * 30)
    alone = flops("alone", {})
    assert least <= alone <= least + 6 * 64 * 16 * 32 * 1.3
    assert flops("split", {"runtime.mesh.data": 2, "training.grad_accum_steps": 2}) == pytest.approx(alone, rel=0.1)


def test_convolutions_count():
    images, kernel = np.ones((2, 3, 8, 8), np.float32), np.ones((5, 3, 2, 2), np.float32)
    traced = jax.make_jaxpr(lambda a, b: jax.lax.conv(a, b, (2, 2), "VALID"))(images, kernel)
    assert costs.cost_of(traced.jaxpr).flops == 2 * (2 * 5 * 4 * 4) * (3 * 2 * 2)


def test_seconds_leave_out_compiling_and_validation(monkeypatch):
    sink = costs_sink.CostsSink(epath.Path("costs.jsonl"), {}, {"step": 10, "seconds": 7.0})
    sink.on_start(Start("", 10, 14, ""))
    for split, step, moment in [
        ("train", 11, 90),
        ("train", 12, 92),
        ("valid", 12, 150),
        ("train", 13, 170),
        ("train", 14, 172),
    ]:
        monkeypatch.setattr(costs_sink.time, "monotonic", lambda moment=moment: moment)
        sink.on_item(Item(split, step, 1, 1, 1, {}))
    sink.on_end(End(14, "finished"))
    assert lines("costs.jsonl") == [{"step": 14, "seconds": 7 + 4 * 2}]


def test_a_profile_holds_the_chosen_steps(capsys):
    config = tiny({"training.profile_steps": [3, 5]})
    bdh.train(config, "run", task=Regression())
    [trace] = Path("run/profile").rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert {int(event["args"]["step_num"]) for event in events if "step_num" in event.get("args", {})} == {3, 4, 5}
    bdh.train(tiny({"training.profile_steps": 99}), "late", task=Regression())
    assert "profile_steps is ignored" in capsys.readouterr().err


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_offline(monkeypatch):
    import wandb

    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path("home").resolve()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        run = bdh.train(tiny({"training.wandb_project": "dragons", "generation.max_tokens": 5}), "run")
    finally:
        wandb.teardown()
    [log] = Path("run/wandb").glob(f"offline-*/run-{Path('run/wandb_id.txt').read_text()}.wandb")
    for text in ("dragons", "valid/loss", repr(run.metrics["valid"]["loss"]), "block_size"):
        assert text.encode() in log.read_bytes()
    [sample] = Path("run/wandb").glob("offline-*/files/media/html/*")
    assert "<pre>3 dragons" in sample.read_text()
