"""When a saccade model stops looking: once it is sure enough of a class. How sure, it learns from rewards."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

_GAIN = 4.0  # so that two parameters can travel far enough in a short run


class Stopping(nn.Module):
    @nn.compact
    def __call__(
        self, logits: Float[Array, "K R classes"], uniform: Float[Array, "K R"] | float = 0.5
    ) -> tuple[Bool[Array, "K R"], Float[Array, " R"]]:
        """Which glimpses are taken, and the log-probability of stopping just there. By default, the likelier."""
        slope, bar = _GAIN * self.param("rule", nn.initializers.zeros, (2,)) + jnp.array([1.0, 3.0])
        best, second = jnp.unstack(jax.lax.top_k(jax.lax.stop_gradient(logits), 2)[0], axis=-1)
        urge = slope * (best - second - bar)
        stops = uniform < jax.nn.sigmoid(urge)
        taken = jnp.cumsum(stops, 0) - stops == 0
        log_prob = jax.nn.log_sigmoid(jnp.where(stops, urge, -urge))
        return taken, jnp.sum((log_prob * taken)[:-1], 0)  # after the last glimpse there is no choice


def held(values: Float[Array, "K R ..."], taken: Bool[Array, "K R"]) -> Float[Array, "K R ..."]:
    """Each rollout's last taken glimpse stands in for those after it."""
    return values[jnp.cumsum(taken, 0) - 1, jnp.arange(taken.shape[1])]
