import flax.linen as nn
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
