import bdh
import flax.linen as nn
import jax
import jax.numpy as jnp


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
