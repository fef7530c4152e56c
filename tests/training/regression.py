"""A task of a user's own, small enough to compile in a moment."""

import os
import signal
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np

import bdh

POINTS = np.random.default_rng(0).normal(size=(37, 3)).astype(np.float32)
SLOPE = np.array([1, -2, 3], np.float32)


class Regression(bdh.Task):
    def __init__(self, poisoned=(), valid_slope=SLOPE):
        self.poisoned, self.valid_slope = jnp.array([-1, *poisoned]), valid_slope

    def init(self, key):
        return {"params": {"w": 0.1 * jax.random.normal(key, (3,))}, "seen": {"calls": jnp.zeros(())}}

    def loss(self, variables, batch, context):
        error = batch["x"] @ variables["params"]["w"] - batch["y"]
        if not context.train:
            return bdh.Outputs(jnp.mean(error**2), {"x": batch["x"].mean()})
        error += 0.01 * jax.vmap(jax.random.normal)(context.row_keys())
        error *= jnp.where(jnp.isin(context.step, self.poisoned), jnp.nan, 1)
        calls = {"seen": {"calls": variables["seen"]["calls"] + 1}}
        return bdh.Outputs(jnp.mean(error**2), carry=context.carry + context.rows, updates=calls)

    def initial_carry(self, rows):
        return jnp.zeros(rows, jnp.int32)

    def train_data(self):
        return grain.MapDataset.source([{"x": x, "y": x @ SLOPE} for x in POINTS])

    def valid_data(self):
        return grain.MapDataset.source([{"x": x, "y": x @ self.valid_slope} for x in POINTS[:19]])


def train(changes=None, workdir="run", task=None, sinks=()):
    training = {"batch_size": 8, "max_iters": 20, "log_frequency": 1, "eval_frequency": 5, "checkpoint_frequency": 5}
    optimizer = {"learning_rate": 0.3, "weight_decay": 0, "lr_schedule": None}
    config = bdh.load_config({"training": training, "optimizer": optimizer}, changes or {})
    return bdh.train(config, workdir, task=task or Regression(), sinks=sinks)


def lines(run, split):
    return [record for record in run.history if record["split"] == split]


def saved(workdir="run"):
    return sorted(os.listdir(Path(workdir, "checkpoints")), key=lambda name: (len(name), name))


class Signal(bdh.Sink):
    def __init__(self, step, number=signal.SIGINT):
        self.step, self.number = step, number

    def on_record(self, record):
        if (record["split"], record["step"]) == ("valid", self.step):  # the loop waits here, so this is exact
            os.kill(os.getpid(), self.number)
