"""Memory rules as users write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import bdh


class Decaying(bdh.Memory):
    rate: float = 0.1

    def initial_state(self):
        return jnp.zeros((self.heads, self.neurons, self.width))

    def step(self, state, x, v, position):
        return jnp.einsum("hn,hnd->hd", x, state), jnp.exp(-self.rate) * (state + x[..., None] * v)


class Chunked(Decaying):
    def chunk(self, state, x, v, positions):
        times = jnp.arange(len(x))
        ages = times[:, None] - times
        scores = jnp.einsum("thn,shn->hts", x, x) * jnp.where(ages > 0, jnp.exp(-self.rate * abs(ages)), 0)
        a = jnp.einsum("hts,sd->thd", scores, v)
        a += jnp.einsum("t,thn,hnd->thd", jnp.exp(-self.rate * times), x, state)
        written = jnp.einsum("s,shn,sd->hnd", jnp.exp(-self.rate * (len(x) - times)), x, v)
        return a, jnp.exp(-self.rate * len(x)) * state + written


class Elaborate(bdh.Memory):
    """Parameters of its own, its position, and a state that is a tree, starts off zero and has an integer."""

    def initial_state(self):
        return {"sums": (jnp.full((self.heads, self.neurons, self.width), 0.1), 0), "peak": -jnp.inf}

    @nn.compact
    def step(self, state, x, v, position):
        rho, count = state["sums"]
        gate = jax.nn.sigmoid(nn.Dense(self.heads, name="encoder")(v))
        gain = bdh.param(self, "gain", nn.initializers.ones, (self.width,), role="no_decay")
        peak = jnp.maximum(state["peak"], v[0])
        a = jnp.einsum("hn,hnd->hd", x, rho) * gain + jnp.cos(position + count) * peak * v
        return a, {"sums": (gate[:, None, None] * rho + x[..., None] * v, count + 2), "peak": peak}
