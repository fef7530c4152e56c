"""What sparsity gains in sampling, for runs of the `sparse` preset's shape.

    python experiments/benchmarks/sparse_sampling.py DENSE_RUN SPARSE_RUN

Only a large model skips its silent neurons. So each run is also timed with 64 copies of every neuron, which changes
neither its logits nor its densities. The runs take turns.
"""

import statistics
import sys
import time
from dataclasses import replace

import jax.numpy as jnp

import bdh
from bdh.language.trained import LanguageModel

TOKENS, TURNS = 64, 5


def with_copies(run, copies):
    lm = bdh.load(run)
    multiplier = copies * lm.model.config.mlp_internal_dim_multiplier
    config = replace(lm._config, model=replace(lm._config.model, mlp_internal_dim_multiplier=multiplier))
    layer, frequencies = lm.variables["params"]["layer"], lm.variables["constants"]["layer"]["frequencies"]
    wide = {name: matrix.repeat(copies, 1 if name == "decoder" else 2) for name, matrix in layer.items()}
    constants = {"layer": {"frequencies": jnp.repeat(frequencies, copies)}}
    variables = {"params": {**lm.variables["params"], "layer": wide}, "constants": constants}
    return LanguageModel(config, variables, lm.tokenizer, lm.step)


def speed(lm):
    start = time.perf_counter()
    lm.generate("\n", TOKENS)
    return TOKENS / (time.perf_counter() - start)


for copies in (64, 1):
    models = {run: with_copies(run, copies) for run in sys.argv[1:]}
    _, *turns = ([speed(lm) for lm in models.values()] for _ in range(1 + TURNS))
    for run, speeds in zip(models, zip(*turns, strict=True), strict=True):
        print(f"{run} × {copies}: {statistics.median(speeds):.0f} tokens/s, {min(speeds):.0f} to {max(speeds):.0f}")
