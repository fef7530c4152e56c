import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import bdh
from bdh.cli import main
from tests.helpers import TEXT, assert_close, assert_identical, official, tiny

GOLDEN = official("")


def imported(file, *flags):
    assert main(["import", file, "--workdir=imported", *flags]) == 0
    return bdh.load("imported")


@pytest.mark.thorough
def test_imported_weights_generate_evaluate_fine_tune_and_export_exactly(capsys):
    safetensors.numpy.save_file(official(), "in.safetensors")
    data = ["--config.dataset.type=text", f"--config.dataset.text={TEXT}", "--config.training.block_size=32"]
    lm = imported("in.safetensors", "--n_layer=3")
    assert_close(jax.jit(lm.model.apply)(lm.variables, GOLDEN["tokens"])[0], GOLDEN["logits"])
    assert len(lm.generate("To be", max_tokens=5)) == 10

    capsys.readouterr()
    assert main(["evaluate", "--workdir=imported", *data]) == 0
    before = json.loads(capsys.readouterr().out)["loss"]
    tuning = [
        *data,
        "--config.training.max_iters=10",
        "--config.generation.max_tokens=0",
        "--config.runtime.mesh.data=1",
    ]
    tuning += ["--config.runtime.mesh.neuron=1", "--config.optimizer.lr_schedule.warmup_steps=0"]
    assert main(["train", "--workdir=tuned", "--config.training.init_from=imported", *tuning]) == 0
    assert json.loads(Path("tuned/metrics.jsonl").read_text().splitlines()[-1])["loss"] < before - 1
    assert main(["train", "--workdir=imported"]) == 2
    assert "training.init_from" in capsys.readouterr().err

    assert main(["export", "--workdir=imported", "--output=out.safetensors"]) == 0
    exported = safetensors.numpy.load_file("out.safetensors")
    assert {name: array.shape for name, array in exported.items()} == {n: a.shape for n, a in official().items()}
    assert_identical(exported, official())


@pytest.mark.thorough
def test_a_char_model_makes_the_round_trip_with_its_vocabulary():
    bdh.train(tiny({"model.rotary_embedding": "rope", "training.max_iters": 1}), "run")
    assert main(["export", "--workdir=run", "--output=out.safetensors"]) == 0
    before, after = bdh.load("run"), imported("out.safetensors")
    assert_identical(after.variables, before.variables)
    assert (after.model.config.n_layer, after.tokenizer.chars) == (1, before.tokenizer.chars)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_safetensors(dtype):
    weights = {f"_orig_mod.{name}": array.astype(dtype) for name, array in official().items()}
    safetensors.numpy.save_file(weights, "half.bin")
    params = imported("half.bin", "--n_layer=3").variables["params"]
    np.testing.assert_array_equal(params["lm_head"], weights["_orig_mod.lm_head"].astype(np.float32))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pytorch_files_load_and_never_run_code(capsys):
    torch = pytest.importorskip("torch")
    weights = {name: torch.tensor(array) for name, array in official().items()}
    torch.save({"model": weights, "extra": Payload()}, "bad.pt")
    assert main(["import", "bad.pt", "--n_layer=3", "--workdir=imported"]) == 2
    assert "would run code" in capsys.readouterr().err
    assert os.listdir() == ["bad.pt"]
    halves = {f"_orig_mod.{name}": tensor.bfloat16() for name, tensor in weights.items()}
    torch.save({"state_dict": {**halves, "_orig_mod.lm_gate": torch.zeros(32, 1)}, "step": 7}, "good.pt")
    assert_close(imported("good.pt", "--n_layer=3").variables, bdh.from_official(official())[1], 2**-8)


def test_unusable_files_are_refused_and_leave_no_folder(capsys, monkeypatch):
    whole = safetensors.numpy.save(official())
    few = {**official(), "embed.weight": np.zeros((65, 32), "f"), "lm_head": np.zeros((32, 65), "f")}
    monkeypatch.setitem(sys.modules, "torch", None)
    for data, flags, message in [
        (whole, [], "give --n_layer"),
        (whole, ["--n_layer=0"], "n_layer must be > 0"),
        (whole, ["--n_layer=3", "--config.model.n_embd=64"], "these weights make it 32"),
        (whole[:-100], ["--n_layer=3"], "damaged safetensors"),
        (safetensors.numpy.save(few), ["--n_layer=3"], "has 65 tokens"),
        (b"<html>", ["--n_layer=3"], "neither a safetensors nor a PyTorch file"),
        (b"\x80\x02", ["--n_layer=3"], ".[torch]"),
    ]:
        Path("weights").write_bytes(data)
        assert main(["import", "weights", "--workdir=imported", *flags]) == 2
        assert message in capsys.readouterr().err
        assert os.listdir() == ["weights"]


def test_a_model_that_the_official_code_cannot_run_is_refused_with_all_reasons(capsys):
    options = ["model.rotary_embedding=rope_alibi", "model.relu_threshold=0.1"]
    safetensors.numpy.save_file(official(), "in.safetensors")
    imported("in.safetensors", "--n_layer=3", *(f"--config.{option}" for option in options))
    assert main(["export", "--workdir=imported", "--output=out.safetensors"]) == 2
    assert f"cannot serve {' or '.join(options)}" in capsys.readouterr().err
    assert not Path("out.safetensors").exists()
