"""An edit to the block's file is what runs, everywhere. Each test edits a copy of the package, and runs this file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.language.stepping import make_stepper
from bdh.layer.chips import Chip
from bdh.layer.shortcuts import burst
from tests.helpers import ROOT, assert_close

MEMORY = "        a, state = self.memory("
EDITS = {
    "gate": ("block.py", MEMORY, "        x = x * x.mean(0)\n" + MEMORY),
    "half": ("block.py", MEMORY, "        x = x.at[..., : self.neurons // 2].set(0)\n" + MEMORY),
    "sum": ("block.py", "self.encoder_v)) * x", "self.encoder_v)) + x"),
    "rms": ("kernels.py", "wide - wide.mean(-1, keepdims=True)", "wide"),
}
SIZES = {"n_layer": 2, "n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 3, "dropout": 0.0}
TOKENS = np.random.default_rng(0).integers(11, size=(2, 9))


def reference(edit, params, v, causal=True):
    def norm(a):
        a = a if edit == "rms" else a - a.mean(-1, keepdims=True)
        return a / jnp.sqrt((a * a).mean(-1, keepdims=True) + 1e-5)

    def turned(x):
        pairs = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * np.outer(range(9), 65536.0 ** -np.arange(0, 1, 1 / 6)))
        return jnp.concatenate([pairs.real, pairs.imag], -1)

    v = norm(v) if causal else v
    for _ in range(2):
        x = jnp.maximum(v[:, None] @ params["encoder"], 0)
        x = {"gate": x * x.mean(1, keepdims=True), "half": x * (np.arange(12) >= 6)}.get(edit, x)
        scores = jnp.tril(turned(x) @ turned(x).mT, -1) if causal else jax.nn.softmax(x @ x.mT / np.sqrt(12))
        gate = jnp.maximum(norm(scores @ v[:, None]) @ params["encoder_v"], 0)
        v = norm(v + norm(((gate + x if edit == "sum" else gate * x) @ params["decoder"]).sum(1)))
    return v


def check_everywhere(edit):
    def make(**options):
        return bdh.BDH(bdh.BDHConfig(vocab_size=11, **SIZES, **options))

    variables = jax.jit(make().init)(jax.random.key(0), TOKENS)
    params = jax.tree.map(lambda w: 15 * w, variables["params"])
    variables = {**variables, "params": params}

    def with_gradients(logits_of):
        return jax.jit(jax.grad(lambda p: (jnp.sin(logits := logits_of(p)).sum(), logits), has_aux=True))(params)

    gradients, expected = with_gradients(lambda p: reference(edit, p["layer"], p["embed"][TOKENS]) @ p["lm_head"])
    unedited = reference("", params["layer"], params["embed"][TOKENS]) @ params["lm_head"]
    assert np.abs(expected - unedited).max() > 0.02 * np.abs(expected).max()
    for model in (make(), make(chip=Chip("some", "gpu", "float32", 10**10))):
        actual = with_gradients(lambda p, model=model: model.apply({**variables, "params": p}, TOKENS, train=True)[0])
        assert_close(actual, (gradients, expected), 1e-3)
    assert_close(jax.jit(lambda: make().apply(variables, TOKENS, method="inspect")[0])(), expected)

    burst._SKIP_FROM, stepper, seen = 0, make_stepper(make()), []

    def pick(index, logits):
        jax.debug.callback(seen.append, logits[0], ordered=True)
        return jnp.take(TOKENS[:1], index + 1, 1, mode="clip")

    stepper.burst(stepper.arrange(variables, 1), make().initial_state(1), jnp.asarray(TOKENS[:1, 0]), 9, pick)
    jax.effects_barrier()
    assert_close(np.stack(seen), expected[0])

    v, layer = 3 * params["embed"][TOKENS], bdh.BDHLayer(**SIZES, attention="softmax")
    assert_close(jax.jit(layer.apply)({"params": params["layer"]}, v)[0], reference(edit, params["layer"], v, False))


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_training_sampling_analysis_and_vision(edit):
    name, before, after = EDITS[edit]
    file = Path(shutil.copytree(ROOT / "bdh", "bdh"), "layer", name)
    assert file.read_text("utf-8").count(before) == 1
    file.write_text(file.read_text("utf-8").replace(before, after), "utf-8")
    subprocess.run(
        [sys.executable, __file__, edit], env={**os.environ, "PYTHONPATH": f".{os.pathsep}{ROOT}"}, check=True
    )


if __name__ == "__main__":
    check_everywhere(sys.argv[1])
