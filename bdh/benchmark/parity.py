"""The part of `bdh check` that needs the device: parity with plain autodiff on the CPU, and a short training.

It runs as a process of its own, which leaves the device free for the benchmark, and prints a line of JSON for each row.
"""

import contextlib
import dataclasses
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import bdh
from bdh.runtime import process
from bdh.runtime.config import RuntimeConfig

_SIZES: dict[str, Any] = {
    "vocab_size": 64,
    "n_layer": 2,
    "n_embd": 64,
    "n_head": 2,
    "mlp_internal_dim_multiplier": 8,
    "block_size": 32,
}
MODELS: dict[str, dict[str, Any]] = {
    **{scheme: {"rotary_embedding": scheme} for scheme in ("rope", "alibi", "rope_alibi", "pope")},
    "shifted keys": {"rotary_embedding": "rope_alibi", "shifted_heads": 1},
    "delta, gated": {"memory": "delta", "decay": "gated"},
    "learned decay": {"decay": "learned"},
}
# The largest relative error, in the Euclidean norm. In 16 bits, neurons near their threshold switch.
_TOLERANCES = {"float32": 5e-3, "bfloat16": 0.2, "float16": 0.08}
STEPS = 200


class Row(NamedTuple):
    check: str
    result: str
    passed: bool


def _results(config: bdh.BDHConfig, device: jax.Device) -> list[np.ndarray]:
    """Logits, state and gradients of a second call, with dropout, padding and resets."""
    rng, model = np.random.default_rng(0), bdh.BDH(config)
    tokens, mask, reset = rng.integers(64, size=(2, 80)), rng.random((2, 80)) < 0.9, rng.random((2, 80)) < 0.02

    def run() -> Any:
        variables = model.init(jax.random.key(0), tokens[:, :1])

        def loss(params: Any) -> Any:
            bound: Any = model.bind({**variables, "params": params}, rngs={"dropout": jax.random.key(1)})
            logits, state = bound(tokens, bound(tokens[::-1])[1], mask=mask, reset=reset, train=True)
            logits *= mask[..., None]
            return jnp.sin(logits).mean(), (logits, state.rho)

        gradients, (logits, rho) = jax.grad(loss, has_aux=True)(variables["params"])
        return [logits, rho, jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradients)])]

    with jax.default_device(device):
        return jax.device_get(jax.jit(run)())


def parity(device: jax.Device) -> Iterator[Row]:
    for name, options in MODELS.items():
        config = bdh.BDHConfig(**_SIZES | options)
        reference = dataclasses.replace(config, fused_kernels=False, dtype="float32")
        expected = _results(reference, jax.devices("cpu")[0])
        for dtype, tolerance in _TOLERANCES.items():
            actual = _results(dataclasses.replace(config, dtype=dtype), device)  # type: ignore[arg-type]
            errors = [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(actual, expected, strict=True)]
            result = "off by {:.1e} in logits, {:.1e} in ρ, {:.1e} in gradients".format(*errors)
            yield Row(f"{name}, {dtype}", result, all(error < tolerance for error in errors))


def training(backend: str) -> Iterator[Row]:
    changes = {"training": {"max_iters": STEPS, "log_frequency": 1}, "dataset.train_split_ratio": 0.998}
    config, began = bdh.load_config("base", changes, {"runtime.backend": backend}), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        run = bdh.train(config, folder)
    first, last = run.history[0]["loss"], run.metrics["valid"]["loss"] or math.inf
    result = (
        f"loss from {first:.2f} to {last:.2f} in {time.monotonic() - began:.0f} s; {run.state.skipped} steps skipped"
    )
    yield Row(f"{STEPS} steps of base", result, last < 0.6 * first)


def main(backend: str) -> None:
    device = process.start(RuntimeConfig(backend=backend))[0]
    for rows in (parity(device), training(backend)):
        for row in rows:
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
