"""What a run records beside its metrics: costs, provenance, Weights & Biases, and a profile."""

import gzip
import importlib.metadata
import json
import re
import signal
import subprocess
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import bdh
from bdh.training import costs, stopwatch
from bdh.training.trainer import Trainer
from tests.helpers import tiny
from tests.training.regression import Regression, train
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


@pytest.mark.parametrize("together", [1, 4])
def test_seconds_and_speed_are_those_of_the_steps_alone_however_they_are_dispatched(together, monkeypatch, capsys):
    """On a made-up clock, compiling takes 100 s, a batch of validation 50 s, and a step 2 s once it is awaited."""
    spans, dispatch, validate = [], Trainer.dispatch, Trainer.validate

    class Awaited(dict):
        def __getitem__(self, name):
            spans.append(2)
            return super().__getitem__(name)

    def slow_dispatch(*arguments):
        spans.append(0 if spans else 100)
        state, by_step = dispatch(*arguments)
        return state, [Awaited(metrics) for metrics in by_step]

    monkeypatch.setattr(Trainer, "dispatch", slow_dispatch)
    monkeypatch.setattr(Trainer, "validate", lambda *arguments: spans.append(50) or validate(*arguments))
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(monotonic=lambda: sum(spans)))
    train({"runtime.steps_per_dispatch": together})
    assert lines("run/costs.jsonl")[-1]["seconds"] == 20 * 2
    assert set(re.findall(r"(\S+) \w+/s", capsys.readouterr().err)) == {"4"}  # examples, in batches of 8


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
