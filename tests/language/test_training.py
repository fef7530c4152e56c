import json
import math
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import bdh
from bdh.language import loss
from bdh.runs.evaluating import evaluate
from tests.helpers import TEXT, TINY, assert_close, assert_identical, tiny
from tests.training.test_loop import Signal

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(
    "changes",
    [{}, {"training.carry_state": True, "optimizer.type": "muon", "runtime.mesh": {"data": 2, "neuron": 2}}],
    ids=["windows", "carry on a mesh"],
)
def test_an_interrupted_run_equals_an_unbroken_one_bit_for_bit(changes):
    config = tiny(changes)
    assert config.model.dropout > 0
    unbroken = bdh.train(config, "unbroken")
    with pytest.raises(KeyboardInterrupt):
        bdh.train(config, "broken", sinks=[Signal(4, signal.SIGINT)])
    assert bdh.load("broken").step == 5
    shutil.move("broken", "moved")
    assert_identical(bdh.train(config, "moved").state, unbroken.state)
    assert Path("moved/metrics.jsonl").read_bytes() == Path("unbroken/metrics.jsonl").read_bytes()


def test_path_micro_batches_and_mesh_change_nothing_even_with_dropout_and_carry():
    def losses(changes):
        run = bdh.train(tiny({"training.carry_state": True, **changes}))
        return np.array([record["loss"] for record in run.history])

    expected = losses({"model.fused_kernels": False})
    assert_close(losses({"training.grad_accum_steps": 2, "runtime.mesh": {"data": 2, "neuron": 2}}), expected)
    assert not np.allclose(losses({"model.fused_kernels": False, "model.dropout": 0.0}), expected, rtol=1e-4)


def test_the_last_validation_covers_every_token_once():
    run = bdh.train(tiny({"training.eval_batches": 1}), "run")
    model, valid = bdh.load("run"), TEXT[int(len(TEXT) * 0.9) :]
    windows = [model.score(valid[start : start + 17]).losses for start in range(0, len(valid) - 1, 16)]
    expected = np.concatenate(windows).mean()
    final = run.metrics["valid"]
    assert final["loss"] == pytest.approx(expected, rel=1e-5)
    assert final["loss"] < run.history[0]["loss"] - 0.5
    assert final["bits_per_byte"] == pytest.approx(expected / math.log(2), rel=1e-5)
    assert final["perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)
    assert final["second_half_loss"] == pytest.approx(np.concatenate([each[8:] for each in windows]).mean(), rel=1e-5)
    scored = {
        "data": "the last 10% of dataset.text",
        "scored": sum(map(len, windows)),
        "unit": "tokens",
        "trained_on": False,
    }
    assert evaluate("run", "latest", [{"runtime": TINY["runtime"]}]) == {**final, "split": "eval", **scored}


def test_data_is_known_by_content_not_by_path():
    def train(name, text, steps):
        Path(name).write_text(text)
        return bdh.train(tiny({"dataset": {"type": "files", "path": name}, "training.max_iters": steps}), "run")

    train("a.txt", TEXT, 1)
    assert train("b.txt", TEXT, 2).state.step == 2
    with pytest.raises(bdh.Error, match="content of the dataset"):
        train("b.txt", TEXT.replace("17", "71"), 3)


def test_fine_tuning_keeps_the_model_and_the_vocabulary():
    parent = bdh.train(tiny(), "parent")
    changes = {"dataset": {"type": "text", "text": TEXT[::-1]}, "optimizer.learning_rate": 1e-12}
    changes |= {"training": {"init_from": "parent", "max_iters": 1, "block_size": 16}, "generation.max_tokens": 0}
    child = bdh.train(bdh.load_config("base", changes), "child")
    assert_close(child.state.params, parent.state.params, 1e-6)
    assert json.loads(Path("child/vocab.json").read_text()) == json.loads(Path("parent/vocab.json").read_text())
    with pytest.raises(bdh.Error, match=r"init_from.*shape"):
        bdh.train(bdh.load_config(changes, {"model.n_embd": 32}), "wide")
    assert not Path("wide").exists()


def test_a_large_vocabulary_never_holds_all_logits(monkeypatch):
    rng = np.random.default_rng(0)
    head, v, targets = rng.normal(size=(4, 500)), rng.normal(size=(2, 203, 4)), rng.integers(500, size=(2, 203))

    def measure():
        def mean(head, v):
            return loss.predictions(lambda v: v @ head, v, targets, 500).losses.mean()

        compiled = jax.jit(jax.value_and_grad(mean, (0, 1))).lower(head, v).compile()
        return compiled(head, v), compiled.memory_analysis().temp_size_in_bytes

    expected, _ = measure()
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", 8000)
    result, work_space = measure()
    assert_close(result, expected, 1e-5)
    assert work_space < 4 * targets.size * 500 / 3


def test_a_short_run_logs_its_ends_says_what_its_warm_up_cost_and_can_be_used(capsys):
    changes = {"training": {"max_iters": 6, "log_frequency": 100}, "optimizer.lr_schedule.warmup_steps": 5}
    run = bdh.train(tiny(changes), "run")
    assert [line["step"] for line in run.history if line["split"] == "train"] == [1, 6]
    share = max((step + 1) / 5 * (1 + np.cos(np.pi * step / 6)) / 2 for step in range(5))
    assert f"reaches only {share:.0%} of its learning rate" in capsys.readouterr().err

    lm = bdh.load(run)
    assert repr(lm).startswith("<BDH language model of") and len(lm.generate("3")) == 257
    assert next(lm.stream("龍")) == "龍" and "not in the vocabulary" in capsys.readouterr().err
    Path("other.txt").write_text("4 dragons hatch")
    assert "epoch" in bdh.evaluate(run) and "epoch" not in bdh.evaluate(run, data="other.txt")
    with pytest.raises(bdh.Error, match="not a dict"):
        bdh.load({})
