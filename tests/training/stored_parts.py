"""Users' own code, as the stored runs have it. It shows what the release's docs allowed, so it never changes."""

import dataclasses
import linecache

import flax.linen as nn
import grain
import jax.numpy as jnp
import numpy as np

import bdh

SOURCE = """import flax.linen as nn
import jax
import jax.numpy as jnp

import bdh

POWER = 2


def raised(drive):
    return jax.nn.relu(drive) ** POWER


class Gated(bdh.Memory):
    floor: float = 0.0

    def initial_state(self):
        return {"rho": jnp.zeros((self.heads, self.neurons, self.width)), "count": 0}

    @nn.compact
    def step(self, state, x, v, position):
        gate = self.floor + (1 - self.floor) * jax.nn.sigmoid(nn.Dense(self.heads)(v))
        mixer = bdh.param(self, "mixer", nn.initializers.orthogonal(), (self.width, self.width), role="matrix")
        a = jnp.einsum("hn,hnd->hd", x, state["rho"]) @ mixer + jnp.cos(position + state["count"]) * v
        return a, {"rho": gate[:, None, None] * state["rho"] + x[..., None] * v, "count": state["count"] + 1}


class Hooked(bdh.BDH):
    def setup(self):
        super().setup()
        self.gain = bdh.param(self, "gain", nn.initializers.ones, (self.config.n_embd,), role="no_decay")
        self.second = bdh.BDHLayer(n_embd=self.config.n_embd, n_head=1, dropout=0.2)

    def embedded(self, tokens, mask):
        return super().embedded(tokens, mask)[..., ::-1]

    def features(self, tokens, state=None, **options):
        v, state = super().features(tokens, state, **options)
        alone, _ = self.second(v.reshape(-1, 1, v.shape[-1]), train=options.get("train", False))
        return self.gain * alone.reshape(v.shape), state

    def readout(self, v):
        return v @ self.embed.T
"""


def in_a_cell(source, with_lines=True):
    """Runs code as a notebook's kernel does: without a file, and with its lines in the cache alone."""
    names, filename = {"__name__": "__main__"}, f"<cell-{hash((source, with_lines))}>"
    if with_lines:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), names)
    return names


class Sparse(bdh.LanguageTask):
    def loss(self, variables, batch, context):
        outputs = super().loss(variables, batch, context)
        _, _, activity = self.model.apply(variables, batch["tokens"], method="inspect")
        return dataclasses.replace(outputs, loss=outputs.loss + self.config.task["weight"] * activity.x.mean())


class Summer(nn.Module):
    @nn.compact
    def __call__(self, bits, train=False, rows=None):
        v = self.param("encoder", nn.initializers.normal(1.0), (2, 8))[bits]  # which declares no role
        v, _ = bdh.BDHLayer(n_embd=8, n_head=2, n_layer=2, dropout=0.1)(v, train=train, rows=rows)
        return nn.Dense(1)(v[:, -1])[:, 0]


class Summing(bdh.Task):
    def init(self, key):
        return Summer().init(key, jnp.zeros((1, 5), int))

    def loss(self, variables, batch, context):
        guess = Summer().apply(variables, batch, context.train, context.rows, rngs={"dropout": context.key})
        return jnp.square(guess - batch.sum(1)).mean()

    def train_data(self):
        return grain.MapDataset.source(np.random.default_rng(0).integers(2, size=(24, 5)))
